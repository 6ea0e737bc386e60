import anthropic.types
import pytest

from tailrace.api.endpoints import parse_call
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Output, Result, ToolCall, Usage
from tests.support.api_types import valid, valid_message_events
from tests.support.gateway import HELLO, response_body

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "f", "input_schema": {"type": "object"}, **CACHED}


def parse(**fields):
    return parse_call("/v1/messages", {"model": "m", "max_tokens": 9, "messages": HELLO} | fields)


def test_blocks_become_the_chat_that_chat_completions_would_send():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    reply = [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"k": 1}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": True, **CACHED}
    call = parse(
        system=[{"type": "text", "text": "Rules.", **CACHED}],
        messages=[
            *HELLO,
            {"role": "user", "content": [image]},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
        ],
        tools=[TOOL],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 5},
        stop_sequences=["END"],
        top_k=3,
        metadata={"user_id": "u"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        **CACHED,
    )
    url = {"url": "data:image/png;base64,AAAA"}
    calls = [{"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"k":1}'}}]
    chat = {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Rules."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "hello there"}, {"type": "image_url", "image_url": url}],
            },
            {"role": "assistant", "content": "Wait.", "reasoning": "hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "Error: no"},
            {"role": "user", "content": "So?"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_effort": "medium",
        "thinking_token_budget": 5,
        "stop": ["END"],
        "top_k": 3,
        "max_tokens": 9,
    }
    assert call.requests == parse_call("/v1/chat/completions", chat).requests


def test_a_last_assistant_message_is_continued_and_thinking_is_off_unless_asked_for():
    [request] = parse(messages=[*HELLO, {"role": "assistant", "content": "{"}]).requests
    assert (request.chat_template_kwargs["continue_final_message"], request.reasoning_effort) == (
        True,
        "none",
    )


@pytest.mark.parametrize(
    ("output", "reason", "last_block"),
    [
        (Output(finish_reason="stop"), "end_turn", {"text": ""}),
        (Output(text="a", finish_reason="stop", stop_reason="END"), "stop_sequence", {"text": "a"}),
        (Output(tool_calls=[ToolCall(name="f", arguments='{"k": 1}')]), "tool_use", {"input": {"k": 1}}),
        (
            Output(tool_calls=[ToolCall(name="f", arguments='{"k')], finish_reason="length"),
            "max_tokens",
            {"input": {}},
        ),
    ],
)
def test_each_ending_is_valid_whole_and_streamed(output, reason, last_block):
    result = Result(outputs=[output], finished=True, usage=Usage(prompt_tokens=9, cached_tokens=4))
    body = valid(anthropic.types.Message, response_body(parse(), [result]))
    assert (body["stop_reason"], body["stop_sequence"]) == (reason, output.stop_reason)
    assert body["content"][-1].items() >= last_block.items()
    assert (body["usage"]["input_tokens"], body["usage"]["cache_read_input_tokens"]) == (5, 4)
    writer = parse(stream=True).stream_writer("r", 0)
    assert valid_message_events(writer.add(0, result) + writer.finish())[-2]["delta"]["stop_reason"] == reason


def test_thinking_that_is_omitted_comes_back_in_its_signature():
    result = Result(outputs=[Output(reasoning="hm", text="a")], finished=True)
    content = response_body(parse(thinking={"type": "adaptive", "display": "omitted"}), [result])["content"]
    assert content[0]["thinking"] == ""
    [request] = parse(messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO]).requests
    assert request.messages[1]["reasoning"] == "hm"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "names 'g'"),
        ({"system": [{"type": "image", "source": {"type": "url", "url": "x"}}]}, "never opened"),
        ({"system": [{"type": "document", "source": {"type": "base64"}}]}, "base64"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
        ({"container": "c"}, "container"),
        ({"messages": []}, "messages is empty"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, named):
    with pytest.raises(RequestError, match=named):
        parse(**fields)
