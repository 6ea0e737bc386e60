import json

import anthropic
import openai
import pytest

from tests.support.api_types import named_events, valid, valid_message_events
from tests.support.gateway import HELLO, KEYS, checked
from tests.support.scripted_model import HERMES, script

LOOP = script(HERMES.thinking % "Ask 🙂" + "Wait." + HERMES.calls([("f", {"city": "Oslo"})]), "Wet. END no")
CALL = {
    "model": "scripted",
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    "thinking": {"type": "enabled", "budget_tokens": 100},
    "messages": [{"role": "user", "content": LOOP}],
}


@pytest.fixture
def client(gateway):
    options = {"base_url": gateway.url, "max_retries": 0, "http_client": gateway.http(None)}
    with anthropic.Anthropic(auth_token=KEYS["ada"], **options) as client:
        yield client


def test_the_client_streams_a_tool_loop(client, http):
    with client.messages.stream(**CALL, max_tokens=500) as stream:
        started = next(iter(stream)).message.usage
        first = stream.get_final_message()
    thought, text, use = first.content
    assert (thought.thinking, text.text, use.input) == ("Ask 🙂", "Wait.", {"city": "Oslo"})
    assert first.stop_reason == "tool_use"
    count = checked(client.messages.count_tokens(**CALL)).input_tokens
    assert count == started.input_tokens + started.cache_read_input_tokens
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "wet"}]}
    messages = [*CALL["messages"], {"role": "assistant", "content": first.content}, result]
    last = checked(
        client.messages.create(**CALL | {"messages": messages}, max_tokens=500, stop_sequences=[" END"])
    )
    assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("Wet.", "stop_sequence", " END")
    with http.stream("POST", "/v1/messages?beta=true", json=CALL | {"stream": True}) as raw:
        assert valid_message_events(list(map(json.loads, named_events(raw))))[-1] == {"type": "message_stop"}


def test_the_tool_runner_goes_on_without_a_thread(client):
    @anthropic.beta_tool
    def f(city: str) -> str:
        """Tell the weather."""
        return "wet"

    runner = client.beta.messages.tool_runner(**CALL | {"tools": [f]}, max_tokens=500, stream=True)
    assert [stream.get_final_message().stop_reason for stream in runner] == ["tool_use", "end_turn"]


def test_errors_have_anthropics_shape(gateway, client):
    cases = [
        (client, {"max_tokens": 10**6, "stream": True}, "invalid_request_error", "prompt is too long"),
        (client, {"model": "none"}, "not_found_error", "does not exist"),
        (client.with_options(auth_token="wrong"), {}, "authentication_error", "not known"),
    ]
    for caller, fields, kind, words in cases:
        with pytest.raises(anthropic.APIStatusError, match=words) as caught:
            caller.messages.create(**{"model": "scripted", "messages": HELLO, "max_tokens": 1} | fields)
        body = valid(anthropic.types.ErrorResponse, caught.value.body)
        assert (body["error"]["type"], body["request_id"]) == (kind, caught.value.request_id)


def test_an_error_after_the_headers_is_an_event_that_each_client_raises(fleet):
    gateway, openai_client = fleet.gateway("--queue=idle", "--keep-alive-seconds=0.05", "--drain-seconds=0")
    options = {"base_url": gateway.url, "auth_token": KEYS["ada"], "http_client": gateway.http(None)}
    with anthropic.Anthropic(**options) as client:
        message = client.messages.create(model="idle", messages=HELLO, max_tokens=1, stream=True)
        response = openai_client.responses.create(model="idle", input="a", stream=True)
        gateway.process.terminate()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(message)
        with pytest.raises(openai.APIError, match="is stopping"):
            list(response)
