"""Grammars and thinking budgets, through the real engine. A random model wants to write a given text."""

import json

import pytest
from transformers import AutoTokenizer

from tailrace import RequestError, StructuredOutputs
from tailrace.wire.results import Merger
from tests.support.engines import Rig, Stream
from tests.support.reply_formats import FAMILIES, as_json, fields_of, wanting


def one_of(**choices):
    properties = {key: {"enum": values} for key, values in choices.items()}
    return {"type": "object", "properties": properties, "required": list(choices)}


WEATHER = {"properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
WEATHER["$defs"] = {"city": {"enum": ["Oslo"]}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
IN_OSLO, IN_ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
FORMAT = {"structured_outputs": StructuredOutputs(json=one_of(name=["Ada"]))}
TREE = {"type": "object", "additionalProperties": {"$ref": "#/$defs/tree"}}
ADA, OPENED = '{"name": "Ada"}', {"prefill": "<think>\n"}


def answers(rig, requests):
    streams = [Stream(request) for request in requests]
    rig.serve(streams, rig.default_core)
    return list(map(result_of, streams))


def result_of(stream):
    merger = Merger()
    for entry in stream.entries:
        merger.add(entry)
    assert merger.snapshot().error is None
    return merger.snapshot()


def readings(rig, *requests):
    return [fields_of(result.outputs[0]) for result in answers(rig, requests)]


@pytest.mark.slow(keep=6)
@pytest.mark.parametrize("marks_are_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_thinks_and_then_a_format_or_a_tool_s_schema_holds(speaker, name, marks_are_tokens):
    family, (rig, encode) = FAMILIES[name], speaker(name, marks_are_tokens)

    def after_thought(text, sampling=(), **fields):
        script = encode((family.thinking % "Hm {.").rstrip()) + encode(text)
        return wanting(script, sampling, parallel_tool_calls=False, **fields)

    call = family.calls([IN_ROME])
    formatted, typed, called, forced, strict, free = readings(
        rig,
        after_thought("No.", FORMAT),
        after_thought(family.answer % ADA, FORMAT, tools=TOOLS, tool_choice="auto"),
        after_thought(call, FORMAT, tools=TOOLS, tool_choice="auto"),
        after_thought("No.", tools=TOOLS, tool_choice="required"),
        after_thought(call.replace("Rome", "Oslo") if name in ("hermes", "llama") else call, tools=STRICT),
        after_thought(family.answer % "No.", tools=STRICT),
    )
    for reasoning, content, calls in (formatted, typed):
        assert (reasoning, json.loads(content), calls) == ("Hm {.", {"name": "Ada"}, [])
    assert called == forced == strict == ("Hm {.", "", [IN_OSLO])
    assert free == ("Hm {.", "No.", [])


def test_a_format_waits_for_reasoning_that_the_prompt_opened_and_needs_none_otherwise(speaker):
    rig, encode = speaker("hermes")
    assert readings(
        rig,
        wanting(encode(f"Hm.</think>{ADA}"), FORMAT, chat_template_kwargs=OPENED),
        wanting(encode(ADA), FORMAT),
    ) == [("Hm.", ADA, []), ("", ADA, [])]


def test_a_token_cannot_carry_text_past_the_closing_mark(speaker):
    rig, _ = speaker("{# </think> #}{{ messages[0].content }}", False)
    tokenizer = AutoTokenizer.from_pretrained(rig.checkpoint.folder)
    tokenizer.add_tokens([">No"])
    tokenizer.save_pretrained(rig.checkpoint.folder)
    script = tokenizer.encode("<think>Hm</think>No", add_special_tokens=False)
    choice = {"structured_outputs": StructuredOutputs(choice=["Yes"])}
    [(_, content, _)] = readings(
        Rig(rig.checkpoint.folder), wanting(script, choice, thinking_token_budget=20)
    )
    assert content == "Yes"


@pytest.mark.parametrize(("name", "marks_are_tokens"), [("hermes", True), ("olmo", False), ("gpt_oss", True)])
@pytest.mark.parametrize("sampling", [{}, FORMAT], ids=["free", "format"])
def test_a_budget_ends_the_reasoning_at_the_same_token_after_any_resume(
    speaker, name, marks_are_tokens, sampling
):
    rig, encode = speaker(name, marks_are_tokens)
    opening = FAMILIES[name].thinking.partition("%s")[0].rstrip()
    request = wanting(
        encode(opening) + encode("1234567"), sampling | {"max_tokens": 60}, thinking_token_budget=4
    )
    [whole] = answers(rig, [request])
    [output] = whole.outputs
    assert output.reasoning == "1234"
    assert (json.loads(output.answer) == {"name": "Ada"}) if sampling else (output.answer == "567")
    # The tokens of a closing mark that is spelled out count, but for the last.
    assert whole.usage.reasoning_tokens == 4 + (0 if marks_are_tokens else len(encode("</think>")) - 1)

    moved = Stream(request)
    while not moved.finished:
        rig.serve([moved], rig.default_core, steps=1)
    assert (result_of(moved).outputs, result_of(moved).usage.reasoning_tokens) == (
        [output],
        whole.usage.reasoning_tokens,
    )


def test_drafts_change_neither_the_budget_nor_the_format(speaker):
    rig, encode = speaker("hermes")
    # With one likely token the reasoning repeats itself, so drafts run across the end of the budget.
    sampling = FORMAT | {"logits_processors": None, "logit_bias": {encode("a")[0]: 100}}
    request = wanting([], sampling, thinking_token_budget=25, chat_template_kwargs=OPENED)
    core = rig.core(ngram_speculation=True, speculation_backoff=False)
    [output] = rig.one(request, core).outputs
    assert (output.reasoning, [output]) == ("a" * 25, rig.one(request).outputs)
    assert core.load().drafted_tokens


def test_no_effort_turns_thinking_off_where_the_template_has_no_switch(speaker):
    rig, encode = speaker("hermes")
    request = wanting(encode("Yes"), reasoning_effort="none", chat_template_kwargs=OPENED)
    assert readings(rig, request) == [("", "Yes", [])]


@pytest.mark.parametrize("several", [{"n": 2}, {"beam_width": 2}, {"n": 1, "best_of": 2}])
def test_every_sample_and_beam_is_parsed_and_held(speaker, several):
    rig, encode = speaker("hermes")
    sampling = several | FORMAT | {"logits_processors": None, "temperature": 1, "seed": 1}
    [result] = answers(rig, [wanting([], sampling, thinking_token_budget=3, chat_template_kwargs=OPENED)])
    assert [json.loads(output.answer) for output in result.outputs] == [{"name": "Ada"}] * several.get("n", 2)
    assert all(output.reasoning for output in result.outputs)
    lengths = [output.token_ids.index(*encode("</think>")) for output in result.outputs]
    assert max(lengths) <= 3
    assert sum(lengths) <= result.usage.reasoning_tokens <= 6


def test_a_caller_s_grammar_that_provides_for_reasoning_holds_all_of_the_output(speaker):
    rig, encode = speaker("olmo", False)
    whole = {"structured_outputs": StructuredOutputs(regex="<think>a</think>b")}
    assert readings(rig, wanting(encode("<think>x"), whole)) == [("a", "b", [])]
    with pytest.raises(RequestError, match="thinking_token_budget cannot be used"):
        readings(rig, wanting([], whole, thinking_token_budget=1))


@pytest.mark.parametrize(
    ("name", "constraint", "answer"),
    [
        ("llama", {"json": {"type": "object"}}, '{"name": "weather", "a": 1}'),
        ("llama", {"json": {"anyOf": [{"type": "object"}, {"type": "null"}]}}, ADA),
        ("llama", {"json": {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}}, '{"a": {}}'),
        ("llama", {"regex": "(?s:.*)"}, ADA),
        ("llama", {"choice": ["{a}", "b"]}, "{a}"),
        ("hermes", {"regex": "(?s:.*)"}, "<tool> " + ADA),
    ],
)
def test_a_call_cannot_pass_as_an_answer_in_an_open_format(speaker, name, constraint, answer):
    rig, encode = speaker(name, False)
    sampling = {"structured_outputs": StructuredOutputs(**constraint)}
    fields = {"tools": STRICT, "tool_choice": "auto", "parallel_tool_calls": False}
    texts = FAMILIES[name].calls([IN_ROME]), answer
    requests = (wanting(encode(text), sampling, **fields) for text in texts)
    assert readings(rig, *requests) == [("", "", [IN_OSLO]), ("", answer, [])]


def test_an_answer_whose_schema_looks_like_a_call_is_content(speaker):
    rig, encode = speaker("llama")
    schema = one_of(name=["weather"], parameters=[{"city": "Rome"}])
    sampling, text = (
        {"structured_outputs": StructuredOutputs(json=schema)},
        FAMILIES["llama"].calls([IN_ROME]),
    )
    [(_, content, calls)] = readings(rig, wanting(encode(text), sampling, tools=STRICT, tool_choice="auto"))
    assert (json.loads(content), calls) == (json.loads(text), [])


def test_a_strict_call_that_begins_with_its_type_is_held(speaker):
    rig, encode = speaker("llama")
    text = '{"type": "function", "name": "weather"'  # Only a grammar can make it go on.
    assert readings(rig, wanting(encode(text), tools=STRICT)) == [("", "", [IN_OSLO])]


def test_a_model_whose_template_knows_no_tools_may_answer_or_make_a_held_call(speaker):
    rig, encode = speaker("{{ messages[0].content }}")
    requests = (
        wanting(encode(text), tools=TOOLS, tool_choice="auto") for text in ("No.", '{"name": "weather"')
    )
    assert readings(rig, *requests) == [("", "No.", []), ("", "", [IN_OSLO])]


def test_a_spelled_mark_neither_starts_nor_ends_the_reasoning_before_a_format(speaker):
    rig, encode = speaker("hermes")

    def spelled(text):
        return [token_id for character in text for token_id in encode(character)]

    quoting = [*encode("<think>"), *spelled("a</think>b"), *encode(f"</think>{ADA}")]
    tag = {"structured_outputs": StructuredOutputs(regex="<[a-z]{5}>1")}
    assert readings(rig, wanting(quoting, FORMAT), wanting(spelled("<think>2"), tag)) == [
        ("a</think>b", ADA, []),
        ("", "<think>1", []),
    ]


def test_calls_in_an_unknown_form_are_refused_or_held_and_never_returned_as_markup(speaker):
    rig, encode = speaker(
        "{{ tools }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}@{{ c.function.name }} {{ c.function.arguments }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(RequestError, match="unsupported: tool_choice is auto"):
        readings(rig, wanting([], tools=TOOLS, tool_choice="auto"))
    held = wanting(encode(as_json(*IN_OSLO)), FORMAT, tools=TOOLS, tool_choice="auto")
    assert readings(rig, held) == [("", "", [IN_OSLO])]


def test_marks_for_calls_that_the_template_never_writes_are_an_unknown_form(speaker):
    rig, _ = speaker("{# <|tool_call> #}{{ tools }}{{ messages[0].content }}")
    with pytest.raises(RequestError, match="unsupported: tool_choice is auto"):
        readings(rig, wanting([], tools=TOOLS, tool_choice="auto"))
