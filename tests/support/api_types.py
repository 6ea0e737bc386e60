"""Check bodies and events against the types of OpenAI's and Anthropic's own packages."""

import json
from functools import cache

import anthropic.types
import openai.types.responses
from pydantic import TypeAdapter

_adapter = cache(TypeAdapter)


def valid(kind, body):
    _adapter(kind).validate_python(json.loads(json.dumps(body)), strict=True)
    return body


def valid_response(body):
    return valid(openai.types.responses.Response, body)


def valid_response_events(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [valid(openai.types.responses.ResponseStreamEvent, event) for event in events]


def valid_message_events(events):
    return [valid(anthropic.types.RawMessageStreamEvent, event) for event in events]


def named_events(response):
    """The data of each event of a raw stream, as text. Each must be named for its type."""
    name = None
    for line in response.iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            data = line.removeprefix("data: ")
            assert json.loads(data)["type"] == name
            yield data
