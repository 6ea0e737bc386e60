import random

import pytest

from tailrace.api.endpoints import parse_call
from tailrace.api.responses.events import EventWriter
from tailrace.wire.errors import RequestError
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Output, Result, ToolCall, Usage
from tests.support.api_types import valid_response, valid_response_events
from tests.support.gateway import response_body

PATH, IMAGE = "/v1/responses", "data:image/png;base64,AAAA"
TOOL = {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": True}
THOUGHT, ANSWER, ARGUMENTS = "Let me  think\n🙂", "Unquestionably 漢字漢字漢字漢字漢字 so. ", '{"a": [1, 2]}'


def parse(**fields):
    return parse_call(PATH, {"model": "m", "input": "hi"} | fields)


def deltas(seed, finish_reason="stop"):
    generator = random.Random(seed)

    def pieces(text):
        cuts = sorted(generator.sample(range(1, len(text)), generator.randrange(len(text))))
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    outputs = [Output(reasoning=piece) for piece in pieces(THOUGHT)]
    outputs += [Output(text=piece) for piece in pieces(ANSWER)]
    for index in range(2):
        parts = [ToolCall(index=index, arguments=piece) for piece in pieces(ARGUMENTS)]
        parts[0].name = "f"
        outputs += [Output(tool_calls=[part]) for part in parts]
    usage = Usage(prompt_tokens=9, completion_tokens=5, cached_tokens=4, reasoning_tokens=2)
    last = Result(outputs=[Output(finish_reason=finish_reason)], finished=True, usage=usage)
    return [*(Result(outputs=[output]) for output in outputs), last]


def written(writer, results):
    return [event for delta in results for event in writer.add(0, delta)]


def test_logprobs_that_come_after_the_last_text_are_kept():
    def output(token, **fields):
        return Output(token_ids=[1], logprobs=Logprobs([0], [1], [1], [-0.5], [1], [token]), **fields)

    writer = parse(include=["message.output_text.logprobs"]).stream_writer("id", 1)
    pieces = [output("a", text="ab"), output("b", finish_reason="stop")]
    written(writer, [*(Result(outputs=[piece]) for piece in pieces), Result(finished=True)])
    [part] = writer.whole()["output"][0]["content"]
    assert [entry["token"] for entry in part["logprobs"]] == ["a", "b"]


def test_items_become_the_chat_that_chat_completions_would_send():
    items = [
        {"role": "developer", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "?"}, {"type": "input_image", "image_url": IMAGE}],
        },
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "2"}]},
    ]
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in "ab"]
    messages = [
        {"role": "system", "content": "Rules."},
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "?"}, {"type": "image_url", "image_url": {"url": IMAGE}}],
        },
        {"role": "assistant", "content": "Wait.", "reasoning": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "b", "content": "2"},
    ]
    schema = {"name": "n", "schema": {"type": "array"}, "strict": True}
    function = {name: value for name, value in TOOL.items() if name != "type"}
    chat = {
        "model": "m",
        "messages": messages,
        "tools": [{"type": "function", "function": function}],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "reasoning_effort": "low",
        "max_tokens": 7,
    }
    call = parse(
        input=items,
        instructions="Rules.",
        tools=[TOOL],
        text={"format": {"type": "json_schema", **schema}},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=7,
        include=["reasoning.encrypted_content"],
        truncation="auto",
        user="u",
        stream_options={"include_obfuscation": False},
    )
    assert call.requests == parse_call("/v1/chat/completions", chat).requests


@pytest.mark.parametrize(
    "choice",
    [
        "none",
        "required",
        {"type": "function", "name": "f"},
        {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
    ],
)
@pytest.mark.parametrize(("finish_reason", "status"), [("stop", "completed"), ("length", "incomplete")])
def test_events_are_valid_and_add_up_to_the_response(choice, finish_reason, status):
    writer = parse(tools=[TOOL], tool_choice=choice, text={"format": {"type": "json_object"}}).stream_writer(
        "r", 1
    )
    events = valid_response_events(written(writer, deltas(0, finish_reason)) + writer.finish())
    thought, message, first, second = output = events[-1]["response"]["output"]
    assert (events[-1]["type"], second["status"], first["status"]) == (
        f"response.{status}",
        status,
        "completed",
    )
    assert (thought["content"][0]["text"], message["content"][0]["text"]) == (THOUGHT, ANSWER)
    assert first["call_id"] != second["call_id"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item, text in zip(output, [THOUGHT, ANSWER, ARGUMENTS, ARGUMENTS], strict=True):
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text


def test_a_background_stream_is_the_same_however_it_was_cut_and_when_replayed():
    head = parse().head("r", 1) | {"background": True}
    writers = [EventWriter(head, True) for _ in range(20)]
    first, *others = [w.queued() + written(w, deltas(seed)) for seed, w in enumerate(writers)]
    assert others == [valid_response_events(first)] * 19
    again = EventWriter(head, True)
    assert again.queued() + [event for some in again.replay(writers[0].items) for event in some] == first


def test_reasoning_comes_back_from_its_encrypted_content_alone():
    result = Result(outputs=[Output(reasoning=THOUGHT, text="a")], finished=True)
    body = response_body(parse(include=["reasoning.encrypted_content"]), [result])
    thought, message = valid_response(body)["output"]
    del thought["content"]
    assert body["store"] is False
    assert parse(input=[thought, message]).requests[0].messages[0]["reasoning"] == THOUGHT
    foreign = thought | {"encrypted_content": "gAAAAAB"}
    assert parse(input=[foreign, message]).requests[0].messages == [{"role": "assistant", "content": "a"}]


def test_a_failure_keeps_its_output_so_far():
    writer = parse().stream_writer("r", 1)
    events = written(writer, [Result(outputs=[Output(text="half")])])
    events += writer.end_with(writer.failed(RequestError("too_large", "why")))
    response = valid_response_events(events)[-1]["response"]
    assert response["error"] == {"code": "invalid_prompt", "message": "why"}
    assert response["output"] == writer.items


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "never opened"),
        ({"input": [{"type": "reasoning", "encrypted_content": "tailrace.1.é"}]}, "damaged"),
        ({"input": [{"type": ["message"]}]}, r"input\[0\]"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": []}, "input is empty"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True, "store": False}, "needs store"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"n": 2}, "n is not"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, named):
    with pytest.raises(RequestError, match=named):
        parse(**fields)
