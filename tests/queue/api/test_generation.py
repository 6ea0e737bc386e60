"""Chat and completions without a gateway or a worker, on outputs that a small model would not write."""

import json

import pytest
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import CompletionCreateParams
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import CompletionCreateParams as ChatParams

from tailrace import Logprob, Logprobs, Output, RedisAccessError, RequestError, Result
from tailrace.api.endpoints import parse_call
from tailrace.api.errors import error_response
from tailrace.wire.messages import Failure, ToolCall, Usage
from tailrace.wire.results import Merger
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, response_body


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "say")]


def chat(**fields):
    return parse_call(CHAT, {"model": "m", "messages": HELLO, **fields})


def last_delta(text, **fields):
    return Result(outputs=[Output(text=text, finish_reason="stop", **fields)], finished=True, usage=Usage())


def delta(**fields):
    output = Output(text="raw", token_ids=[5], **{"content": ""} | fields)
    return Result(outputs=[output], parallel_tool_calls=True)


def whole(deltas):
    merger = Merger()
    for one in deltas:
        merger.add(one)
    return [merger.snapshot()]


DELTAS = [
    replace(delta(reasoning="Hm"), prompt_token_ids=[1, 2]),
    delta(reasoning="m.", reasoning_offset=2, content="Well."),
    delta(),
    delta(tool_calls=[ToolCall(name="add", arguments='{"a"')]),
    delta(tool_calls=[ToolCall(offset=4, arguments=": 1}"), ToolCall(index=1, name="say", arguments="{}")]),
    replace(delta(finish_reason="stop"), finished=True, usage=Usage(completion_tokens=6, reasoning_tokens=2)),
]


def test_the_parsed_fields_are_the_same_streamed_and_whole():
    call = chat(tools=TOOLS, stream_options={"include_usage": True})
    response = ChatCompletion.model_validate(response_body(call, whole(DELTAS)), strict=True)
    writer, state = call.stream_writer("r", 0), ChatCompletionStreamState()
    for chunk in [*(chunk for one in DELTAS for chunk in writer.add(0, one)), *writer.finish()]:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    for completion in (response, state.current_completion_snapshot):
        [choice] = completion.choices
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hmm.", "Hmm.", "Well.")
        calls = [(one.function.name, one.function.arguments) for one in message.tool_calls]
        assert (calls, choice.finish_reason) == ([("add", '{"a": 1}'), ("say", "{}")], "tool_calls")
        assert completion.usage.completion_tokens_details.reasoning_tokens == 2

    # With logprobs, a response that is not streamed is built from deltas too.
    accumulator = chat(tools=TOOLS, logprobs=True).response_writer("r", 0)
    assert accumulator.takes_deltas
    for one in DELTAS:
        accumulator.add(0, one)
    assert ChatCompletion.model_validate_json(b"".join(accumulator.finish().body)) == response
    assert "Hm" not in str(response_body(chat(include_reasoning=False), whole(DELTAS)))


@pytest.mark.parametrize(
    ("choice", "form", "content"),
    [("auto", "So.\n<tool_call>%s</tool_call>", "So."), ("required", "%s", None)],
)
def test_calls_are_read_from_the_text_only_for_a_request_of_the_first_release(choice, form, content):
    call, text = chat(tools=TOOLS, tool_choice=choice), form % '{"name": "add", "arguments": {"a": 1}}'
    stored = [*(Result(outputs=[Output(text=character)]) for character in text), last_delta("")]
    writer, state = call.stream_writer("r", 0), ChatCompletionStreamState()
    for chunk in (chunk for one in stored for chunk in writer.add(0, one)):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    response = ChatCompletion.model_validate(response_body(call, whole(stored)), strict=True)
    for [one] in (response.choices, state.current_completion_snapshot.choices):
        calls = [(each.function.name, each.function.arguments) for each in one.message.tool_calls]
        assert (one.message.content, calls, one.finish_reason) == (
            content,
            [("add", '{"a": 1}')],
            "tool_calls",
        )

    parsed = replace(last_delta(text), parallel_tool_calls=call.requests[0].parallel_tool_calls)
    assert response_body(call, [parsed])["choices"][0]["message"]["content"] == text


def test_token_ids_are_where_vllm_has_them():
    fields = {"model": "m", "return_token_ids": True}
    for call in (chat(**fields), parse_call(COMPLETIONS, fields | {"prompt": "x"})):
        assert call.requests[0].return_prompt_token_ids
        is_chat, writer = call.requests[0].messages is not None, call.stream_writer("r", 0)
        chunks = [chunk for one in DELTAS for chunk in writer.add(0, one)]
        for bodies in (chunks, [response_body(call, whole(DELTAS))]):
            choices = [body["choices"][0] for body in bodies]
            prompts = [holder.get("prompt_token_ids") for holder in (bodies if is_chat else choices)]
            assert prompts == [[1, 2]] + [None] * (len(bodies) - 1)
            assert [token_id for choice in choices for token_id in choice.get("token_ids", ())] == [5] * 6


@pytest.mark.parametrize(
    ("path", "params", "refused"),
    [
        (CHAT, ChatParams, {"audio", "moderation", "web_search_options"}),
        (COMPLETIONS, CompletionCreateParams, set()),
    ],
)
def test_the_fields_that_openais_client_can_send_are_taken_or_refused_by_name(path, params, refused):
    body = {"model": "m", **({"messages": HELLO} if path == CHAT else {"prompt": "x"})}
    usual = {
        **dict.fromkeys(["frequency_penalty", "presence_penalty", "seed", "top_logprobs"], 0),
        **dict.fromkeys(["n", "best_of", "temperature", "top_p", "max_tokens", "max_completion_tokens"], 1.0),
        **dict.fromkeys(["echo", "stream", "store", "parallel_tool_calls"], False),
        **dict.fromkeys(["functions", "tools", "stop"], ()),
        **dict.fromkeys(["function_call", "tool_choice", "reasoning_effort"], "none"),
        **dict.fromkeys(["user", "safety_identifier", "prompt_cache_key", "service_tier"], "auto"),
        "logit_bias": {"5": -100},
        "logprobs": False if path == CHAT else 0,
        "metadata": {"a": "b"},
        "modalities": ["text"],
        "prediction": {"type": "content", "content": "x"},
        "prompt_cache_options": {},
        "prompt_cache_retention": "24h",
        "response_format": {"type": "text"},
        "stream_options": {"include_obfuscation": False},
        "suffix": "",
        "verbosity": "medium",
    }
    names = params.__args__[0].__annotations__.keys()
    usual = json.loads(json.dumps({name: usual[name] for name in names & usual.keys()}))
    assert len(parse_call(path, dict.fromkeys(names) | usual | body).requests) == 1
    for name in refused | (names - usual.keys() - body.keys()):
        with pytest.raises(RequestError, match=f"{name} is not supported"):
            parse_call(path, body | {name: {"some": "value"}})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"messages": [HELLO[0] | {"function_call": {"name": "add"}}]}, "messages[0].function_call"),
        ({"return_tokens_as_token_ids": True}, "return_tokens_as_token_ids"),
        ({"thinking_token_budget": -1}, "thinking_token_budget"),
        ({"response_format": {"type": "json_object", "schema": {"required": ["a"]}}}, "response_format"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {"const": 1}}}}, "response_format"),
        ({"n": 0}, "n"),
        ({"n": True}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"priority": -1}, "priority"),
        ({"durable": True}, "durable"),
        ({"echo": True}, "echo"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"guided_grammar": 'start: "a"', "tools": TOOLS}, "tools"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    with pytest.raises(RequestError) as refusal:
        chat(**fields)
    status, body = error_response(refusal.value)
    assert (status, body["error"]["param"]) == (400, param)


def test_defaults_fill_in_only_the_fields_that_an_endpoint_has_and_a_body_lacks():
    defaults = {"model": "m", "seed": 1, "max_tokens": 2, "dimensions": 3}
    [request] = parse_call(CHAT, {"messages": HELLO, "seed": None, "max_tokens": 0}, defaults).requests
    assert (request.sampling.seed, request.sampling.max_tokens) == (1, 0)
    assert parse_call("/v1/embeddings", {"input": "a"}, defaults).requests[0].pooling.dimensions == 3


def test_vllms_fields_that_ask_for_nothing_change_nothing():
    call = chat(request_id="r", return_token_ids=False, return_tokens_as_token_ids=False)
    assert vars(call) == vars(chat())


@pytest.mark.parametrize(
    "fields", [{"prompt": ["x"] * 1025}, {"prompt": ["x"] * 1000, "guided_regex": "a" * 20_000}]
)
def test_a_small_body_cannot_become_a_flood_of_requests(fields):
    with pytest.raises(RequestError, match="too_large: prompt"):
        parse_call(COMPLETIONS, {"model": "m", **fields})


@pytest.mark.parametrize("scoring", [{"echo": True, "logprobs": 20}, {"prompt_logprobs": 20}])
def test_a_small_body_cannot_become_a_huge_response(scoring):
    body = {"model": "m", "prompt": "word " * 8000}
    for fields in (scoring | {"n": 8}, {"n": 128}, {"n": 128, "echo": True}):
        parse_call(COMPLETIONS, body | fields)
    with pytest.raises(RequestError, match="too_large: n is too high"):
        parse_call(COMPLETIONS, body | scoring | {"n": 128})


def test_choices_that_begin_out_of_order_reach_the_client_in_order():
    writer, state = chat(n=2).stream_writer("r", 0), ChatCompletionStreamState()
    for delta in (last_delta("second", index=1), last_delta("first")):
        for chunk in writer.add(0, delta):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    assert [choice.message.content for choice in state.get_final_completion().choices] == ["first", "second"]


def test_text_offsets_stay_in_step_after_a_character_in_several_tokens():
    logprobs = Logprobs()
    for token in ("a", " \ufffd", "\ufffd", "\ufffd", "本", " is"):
        logprobs.append({7: Logprob(-1, 1, token)})
    call = parse_call(COMPLETIONS, {"model": "m", "prompt": "x", "logprobs": 0})
    (choice,) = response_body(call, [last_delta("a 日本 is", logprobs=logprobs)])["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2, 3, 4]


def test_logprobs_are_finite_and_a_broken_character_has_no_bytes():
    logprobs = Logprobs()
    logprobs.append({7: Logprob(float("-inf"), 9, "\ufffd"), 8: Logprob(-0.5, 1, "é")})
    response = response_body(chat(logprobs=True, top_logprobs=1), [last_delta("", logprobs=logprobs)])
    top = [{"token": "é", "logprob": -0.5, "bytes": [195, 169]}]
    expected = {"token": "\ufffd", "logprob": -9999, "bytes": None, "top_logprobs": top}
    assert response["choices"][0]["logprobs"]["content"] == [expected]


@pytest.mark.parametrize(
    ("error", "status"),
    [(RedisAccessError("hidden"), 503), (KeyError("hidden"), 500), (Failure("later_code", "why"), 500)],
)
def test_a_failure_inside_is_a_server_error_that_gives_nothing_away(error, status):
    given_status, body = error_response(error)
    assert (given_status, body["error"]["type"]) == (status, "server_error")
    assert "hidden" not in json.dumps(body)
