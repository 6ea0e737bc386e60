"""Strict tools with `tool_choice: auto`, through the real engine.

A logits processor makes a random model want to write a given text. The grammar's mask overrides it.
"""

import json
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tailrace.api.endpoints import parse_call
from tests.support.checkpoints import EOS, VOCABULARY, save_random_llama
from tests.support.engines import Rig
from tests.support.gateway import CHAT, HELLO, response_body

MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


class Weather(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Oslo"]


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": "loose"}}]
OSLO, LOOSE = '{"name": "Weather", "arguments": {"city": "Oslo"}}', '{"name":"loose","arguments":{"a":1}}'
IN_OSLO = "Weather", {"city": "Oslo"}


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.fixture(scope="module", params=[MARKS, []], ids=["marks are tokens", "marks are text"])
def answer(request, tmp_path_factory):
    folder = save_random_llama(tmp_path_factory.mktemp("caller"), vocab_size=VOCABULARY + len(request.param))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(request.param)
    tokenizer.save_pretrained(folder)
    rig = Rig(str(folder))

    def answer(wanted):
        """The content and the calls. Once the grammar has forced another token, the model ends at once."""
        script = tokenizer.encode(wanted, add_special_tokens=False)

        def follow_script(output, logits):
            is_on_script = len(output) < len(script) and list(output) == script[: len(output)]
            logits[script[len(output)] if is_on_script else EOS] += 1000
            return logits

        call = parse_call(CHAT, {"model": "m", "messages": HELLO, "tools": TOOLS, "temperature": 0})
        call.requests[0].sampling.logits_processors = [follow_script]
        message = response_body(call, rig.run(call.requests))["choices"][0]["message"]
        functions = [tool_call["function"] for tool_call in message.get("tool_calls", [])]
        return message["content"], [(f["name"], json.loads(f["arguments"])) for f in functions]

    return answer


@pytest.mark.parametrize(
    ("wanted", "content", "calls"),
    [
        ('Café is {"name": "Ada"}.', 'Café is {"name": "Ada"}.', []),
        (tagged(OSLO), None, [IN_OSLO]),
        (f"<think>Hm.</think>\n{tagged(OSLO)}\n{tagged(OSLO)}", None, [IN_OSLO, IN_OSLO]),
        (OSLO.replace("arguments", "parameters"), None, [IN_OSLO]),
        (f"{tagged(LOOSE)}\n{tagged(OSLO)}", None, [("loose", {"a": 1}), IN_OSLO]),
    ],
)
def test_text_and_valid_calls_are_written_as_the_model_wants(answer, wanted, content, calls):
    assert answer(wanted) == (content, calls)


@pytest.mark.parametrize(
    "wanted",
    [
        tagged(OSLO.replace("Oslo", "Rome")),
        tagged('{"name": "Weather"}'),
        '{\n  "name":"Weather", "parameters": {"town": 1}}',
    ],
)
def test_a_call_that_would_not_fit_its_schema_is_made_to(answer, wanted):
    content, [(name, arguments)] = answer(wanted)
    assert (content, name) == (None, "Weather")
    assert Weather.model_validate(arguments).city in ("Paris", "Oslo")


@pytest.mark.parametrize(
    "wanted",
    [
        tagged('{"arguments": {"town": 1}, "name": "Weather"}'),
        tagged('{"name": "\\u0057eather", "arguments": {"town": 1}}'),
        '{"name": "loose", "arguments": {"town": 1}, "name": "Weather"}',
    ],
)
def test_a_call_in_a_form_that_the_grammar_does_not_see_is_content(answer, wanted):
    assert answer(wanted) == (wanted, [])
