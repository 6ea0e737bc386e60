"""Earlier calls and reasoning, and reasoning settings, in templates with the demands that real ones make."""

import pytest

from tailrace import Request
from tailrace_engine.frontend.tokenizer import Tokenizer
from tests.support.reply_formats import HELLO
from tests.support.validation import read

CALLS = [
    {"id": f"call_{n}" * 4, "function": {"name": f"f{n}", "arguments": f'{{"a": "{n}"}}'}} for n in (1, 2)
]
SECOND_TURN = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    *(
        {"role": "tool", "tool_call_id": call["id"], "content": f"r{n}"}
        for n, call in ((2, CALLS[1]), (1, CALLS[0]))
    ),
]


def prompt(speaker, template, messages=HELLO, **fields):
    rig, _ = speaker(template)
    token_ids = read(rig, Request(messages=messages, **fields)).prompt_token_ids
    return Tokenizer(rig.checkpoint).pretrained.decode(token_ids)


def turns(calls):
    return "{% for m in messages %}{{ m.content }}" + calls + ";{% endfor %}"


def test_ids_are_shortened_for_a_template_that_insists(speaker):
    template = turns(
        "{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "{{ c.id if c.id | length == 9 else raise_exception('9') }}"
        ";{{ c.function.name }}{{ c.function.arguments }};{% endfor %}"
    )
    _, first, call, second, _, _, *results, _ = prompt(speaker, template, SECOND_TURN).split(";")
    assert (call, results) == ("f1{'a': '1'}", [f"r2{second}", f"r1{first}"])
    assert first != second


def test_arguments_are_text_for_a_template_that_joins_them(speaker):
    template = turns("{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}")
    assert prompt(speaker, template, SECOND_TURN) == 'hello;f1{"a": "1"}f2{"a": "2"};r2;r1;'


@pytest.mark.parametrize("check", ["", "{{ raise_exception('one') if m.tool_calls | length > 1 }}"])
def test_each_call_gets_a_turn_in_a_template_that_takes_one(speaker, check):
    call = "{% set f = m.tool_calls[0].function %}{{ f.name }}={{ f.arguments.values() | first }}"
    template = turns(f"{{% if m.tool_calls %}}{check}{call}{{% endif %}}")
    assert prompt(speaker, template, SECOND_TURN) == "hello;f1=1;r1;f2=2;r2;"


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("expected", ["reasoning_content", "thinking"])
def test_reasoning_comes_back_under_the_name_that_the_template_reads(speaker, sent, expected):
    messages = [{"role": "assistant", "content": "A", sent: "B"}]
    assert prompt(speaker, turns(f"{{{{ m.{expected} }}}}"), messages) == "AB;"


@pytest.mark.parametrize(
    ("levels", "effort", "shown"),
    [
        ("", "none", "False low"),
        ("", "medium", "True medium"),
        ("", "xhigh", "True high"),
        ("'none', 'high'", "minimal", "True high"),
        ("'none', 'high'", "none", "False none"),
        ("'low', 'medium', 'xhigh'", "high", "True xhigh"),
    ],
)
def test_an_effort_is_a_switch_and_the_nearest_level_that_the_template_names(speaker, levels, effort, shown):
    template = f"{{% set levels = [{levels}] %}}{{{{ enable_thinking }}}} {{{{ reasoning_effort }}}}"
    assert prompt(speaker, template, reasoning_effort=effort) == shown
