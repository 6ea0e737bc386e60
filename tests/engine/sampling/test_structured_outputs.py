import gc
import json
import re
import shutil
import threading

import jsonschema
import msgspec
import psutil
import pydantic
import pytest
from transformers import AutoTokenizer

from tailrace.wire.messages import StructuredOutputs
from tailrace_engine.core import grammars
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.sampling import grammar_compiler, grammar_sandbox
from tests.support.checkpoints import BOS, END_OF_TURN, EOS, VOCABULARY
from tests.support.engines import Rig, ask, content

SHORT_TEXT = {"type": "string", "maxLength": 8}
SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -17, "maximum": 342},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"enum": ["red", "grün", "日本", 3, None, 'a "quote"']},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "array", "items": SHORT_TEXT, "minItems": 1, "maxItems": 3},
    {
        "type": "object",
        "properties": {"name": SHORT_TEXT, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
        "required": ["name"],
        "additionalProperties": False,
    },
    {
        "anyOf": [
            {"type": "null"},
            {"type": "array", "prefixItems": [{"const": 1}, SHORT_TEXT], "items": False},
        ]
    },
    {
        "$defs": {
            "node": {
                "type": "object",
                "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}},
                "required": ["next"],
                "additionalProperties": False,
            }
        },
        "$ref": "#/$defs/node",
    },
]


def constrained(n=1, max_tokens=300, sampling=None, **constraint):
    options = {"temperature": 1, "seed": 1} | (sampling or {})
    return ask(
        "Answer:", n=n, max_tokens=max_tokens, structured_outputs=StructuredOutputs(**constraint), **options
    )


def test_200_sampled_outputs_over_10_schemas_are_valid(rig):
    results = rig.run([constrained(n=20, max_tokens=900, json=schema) for schema in SCHEMAS])
    for schema, result in zip(SCHEMAS, results, strict=True):
        assert [output.finish_reason for output in result.outputs] == ["stop"] * 20
        assert len({output.text for output in result.outputs}) > 1
        for output in result.outputs:
            jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2,4}"}, r"\d{3}-[a-c]{2,4}"),
        ({"choice": ["yes", 'n"o', "a|b", "🙂", "x\ny", "\x7f"]}, r'yes|n"o|a\|b|🙂|x\ny|\x7f'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | "b"'}, "SELECT [ab]"),
        ({"grammar": "root ::= " + " | ".join(f'"é{n}"' for n in range(600))}, r"é\d+"),
        ({"json": '{"const": "as text"}'}, r'\s*"as text"\s*'),
    ],
)
def test_each_kind_of_constraint_holds(rig, constraint, pattern):
    for output in rig.one(constrained(n=8, **constraint)).outputs:
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


def test_a_struct_or_a_pydantic_model_is_a_schema(rig):
    class Switch(msgspec.Struct, forbid_unknown_fields=True):
        on: bool

    class Lamp(pydantic.BaseModel, extra="forbid"):
        lit: bool

    switch, lamp = rig.run([constrained(json=Switch), constrained(json=Lamp)])
    assert msgspec.json.decode(switch.text, type=Switch).on in (True, False)
    assert Lamp.model_validate_json(lamp.text).lit in (True, False)


def test_min_tokens_holds_under_a_grammar_but_never_masks_every_token(rig):
    eager = {"min_tokens": 6, "logit_bias": {EOS: 100}}
    can_go_on, cannot = rig.run(
        [constrained(regex="X+", sampling=eager), constrained(regex="XY", sampling=eager)]
    )
    assert (can_go_on.text, cannot.text) == ("XXXXXX", "XY")
    assert cannot.outputs[0].finish_reason == "stop"


def test_a_grammar_that_other_options_leave_no_token_for_is_the_caller_s_mistake(rig):
    requests = [
        constrained(regex="AB", sampling=s) for s in ({"allowed_token_ids": [35]}, {"bad_words": ["B"]})
    ]
    assert [result.error.code for result in rig.run(requests)] == ["invalid_request"] * 2


def test_beams_keep_to_a_grammar_that_has_fewer_sentences_than_beams(rig):
    request = ask(
        "Answer:", max_tokens=9, beam_width=6, structured_outputs=StructuredOutputs(choice=["X", "YZ"])
    )
    endings = sorted((output.text, output.token_ids[-1]) for output in rig.one(request).outputs)
    assert endings == [("X", EOS), ("X", END_OF_TURN), ("YZ", EOS), ("YZ", END_OF_TURN)]


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "(unclosed"},
        {"regex": r"[^\s\S]"},
        {"grammar": "start: missing"},
        {"json": {"type": "nonsense"}},
        {"json": {"not": {}}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": {"$ref": "#/nowhere"}},
        {"grammar": "root ::= ("},
        {"regex": "a" * 5000 + "("},
        # Chains that overflow llguidance's stack.
        {"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + "r15000: /a/"},
        {"json": {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}},
    ],
    ids=lambda constraint: str(constraint)[:40],
)
def test_a_bad_grammar_fails_alone(rig, constraint):
    neighbours = [
        ask("Hello", max_tokens=9),
        constrained(regex="[a-z]{5}"),
        constrained(max_tokens=5, json={}),
    ]
    failed, *fine = rig.run([constrained(n=2, **constraint), *neighbours])
    assert failed.error.code == "invalid_request"
    assert "structured_outputs" in failed.error.message
    assert not any(result.error for result in fine)
    assert fine[0].text == rig.one(neighbours[0]).text
    assert content(fine[1]) == content(rig.one(neighbours[1]))


def serve_until_released(rig, slow, quick, release):
    """Runs both kinds together, and sets `release` once the quick ones have finished."""
    core = rig.core()
    live = [
        rig.frontend.process_inputs(r, core.info, seed=0, priority=0, arrival_ms=0, progress=[])
        for r in slow + quick
    ]
    by_key = {generation.key: generation for generation in live}
    for generation in live:
        core.add(generation.core_request)
    while core.has_work:
        step = core.step()
        for update in step.updates:
            by_key[update.key].process_output(update, step, core)
        if all(generation.finished for generation in live[len(slow) :]):
            release.set()
    return [generation.take_output()[0] for generation in live]


def test_a_grammar_that_takes_long_to_compile_stalls_nobody_else(rig, monkeypatch):
    release, compile_grammar = threading.Event(), grammar_compiler.compile_grammar

    def slow_for_one(tokenizer, text):
        assert "SLOW" not in text or release.wait(60)
        return compile_grammar(tokenizer, text)

    monkeypatch.setattr(grammar_compiler, "compile_grammar", slow_for_one)
    quick = [constrained(regex="[a-z]{20}"), ask("Hello", max_tokens=20)]
    assert serve_until_released(rig, [constrained(regex="SLOW")], quick, release)[0].text == "SLOW"


def test_many_samples_with_slow_masks_stall_no_other_grammar(rig, monkeypatch):
    release, branch, slow_matchers = threading.Event(), grammars._branch, []

    def slow_for_eight_samples(matcher, continuations):
        assert matcher not in slow_matchers or release.wait(60)
        states = [state._replace(is_slow=len(continuations) == 8) for state in branch(matcher, continuations)]
        slow_matchers.extend(state.matcher for state in states if state.is_slow)
        return states

    monkeypatch.setattr(grammars, "_branch", slow_for_eight_samples)
    slow, quick = constrained(n=8, regex="XYZ"), constrained(regex="[a-z]{20}")
    assert [result.error for result in serve_until_released(rig, [slow], [quick], release)] == [None, None]


@pytest.fixture
def compiled(monkeypatch):
    texts, compile_grammar = [], grammar_compiler.compile_grammar
    monkeypatch.setattr(
        grammar_compiler, "compile_grammar", lambda *given: texts.append(1) or compile_grammar(*given)
    )
    return texts


def test_equal_grammars_compile_once_and_a_long_repeat_takes_no_memory(rig, compiled):
    requests = [constrained(max_tokens=4, regex="[AB]X{240000}") for _ in range(8)]
    rig.one(constrained(regex="warm"))
    before = psutil.Process().memory_info().rss
    results = rig.run(requests) + rig.run(requests)
    assert {result.text[1:] for result in results} == {"XXX"}
    assert len(compiled) == 2
    assert psutil.Process().memory_info().rss - before < 50 << 20


def test_large_grammars_take_turns_within_one_budget_and_small_ones_do_not_wait(rig, monkeypatch):
    def measured(self, text, *_):
        return grammar_sandbox.to_llguidance(text, False), 100 << 20 if len(text) > 5000 else 0

    monkeypatch.setattr(grammar_sandbox.Sandbox, "check", measured)
    in_use, admit = [], grammars.Grammars._admit

    def watched(self, *given):
        admitted = admit(self, *given)
        in_use.append(sorted(each.size >> 20 for each in self._grammar_of.values()))
        return admitted

    monkeypatch.setattr(grammars.Grammars, "_admit", watched)
    large = [constrained(max_tokens=30, choice=[letter * 5000]) for letter in "ABCDE"]
    too_many, small = constrained(n=2, choice=["F" * 5000]), constrained(regex="small")
    *served, refused, quick = rig.run([*large, too_many, small])
    assert [result.text for result in served] == [letter * 30 for letter in "ABCDE"]
    assert (refused.error.code, quick.text) == ("too_large", "small")
    assert max(map(sum, in_use)) == 200  # Each has a copy for its sequence besides the original.
    assert [0, 100, 100] in in_use


def test_dropping_a_matcher_s_caches_changes_no_output(rig, monkeypatch):
    request = constrained(n=2, json=SCHEMAS[7])
    expected = content(rig.one(request))
    for name in "_GROWTH_SECONDS", "_LEAST_GROWTH_SECONDS":
        monkeypatch.setattr(grammars, name, -1)
    assert content(rig.one(request)) == expected


def test_text_that_a_grammar_dictates_comes_in_the_tokenizer_s_own_tokens(rig, tiny_model):
    text = "The quick brown fox jumps over the lazy dog, and then the dog runs after the fox into the forest"
    expected = AutoTokenizer.from_pretrained(tiny_model).encode(text, add_special_tokens=False)
    assert [each.token_ids[:-1] for each in rig.one(constrained(n=4, choice=[text])).outputs] == [
        expected
    ] * 4


def test_a_grammar_that_compiles_for_too_long_is_refused(rig, monkeypatch):
    monkeypatch.setattr(grammar_sandbox, "CPU_SECONDS", 1)
    assert "too complex" in rig.one(constrained(regex="a?" * 100_000)).error.message


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "integer", "multipleOf": 999983}},
        {"grammar": r'start: "a" %json {"items": {"multiple\u004ff": 999983, "type": "integer"}}'},
    ],
    ids=["json", "lark"],
)
def test_a_short_but_costly_grammar_never_compiles_in_the_core(rig, monkeypatch, compiled, constraint):
    monkeypatch.setattr(grammar_sandbox, "CPU_SECONDS", 0.3)
    assert "too complex" in rig.one(constrained(**constraint)).error.message
    assert not compiled


def test_grammars_share_one_sandbox_which_is_replaced_if_it_dies(tiny_model):
    earlier = set(psutil.Process().children())
    sandbox = grammar_sandbox.Sandbox(f"{tiny_model}/tokenizer.json", VOCABULARY, frozenset([EOS]))
    (first,) = set(psutil.Process().children()) - earlier
    assert all(sandbox.check(f'start: "{letter}"', False)[1] < 1 << 20 for letter in "ab")
    assert set(psutil.Process().children()) - earlier == {first}
    first.kill()
    assert sandbox.check('start: "c"', False)[0].startswith('start: "c"')
    del sandbox
    assert set(psutil.Process().children()) <= earlier


def test_a_cached_error_keeps_no_sequence_alive(rig):
    def sequences_after_refusals():
        for _ in range(5):
            assert rig.one(constrained(grammar="start: undefined_rule")).error.code == "invalid_request"
        gc.collect()
        return sum(type(each) is Sequence for each in gc.get_objects())

    before = sequences_after_refusals()
    assert sequences_after_refusals() <= before


def test_a_tokenizer_may_have_tokens_that_its_model_lacks(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    source = 'start: special_token "a"\n%import tailrace.special_token'
    choice, special = Rig(str(folder)).run([constrained(choice=["yes"]), constrained(grammar=source)])
    assert (choice.error, choice.text) == (None, "yes")
    assert (special.outputs[0].token_ids[0], special.text) == (BOS, "a")
