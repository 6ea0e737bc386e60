"""Which documents a schema lets the model write, natively and through the gateway's formats."""

import decimal
import enum
import json
import math
import pathlib
import uuid
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from transformers import AutoTokenizer

from tailrace.api.endpoints import parse_call
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import StructuredOutputs
from tailrace_engine.sampling.grammar_sandbox import compile_grammar, load_tokenizer
from tests.support.checkpoints import EOS, VOCABULARY
from tests.support.engines import ask
from tests.support.validation import HELLO, read

TEXT, UUID4 = {"type": "string"}, "3f2b8a1e-5c4d-4e6f-9a7b-0c1d2e3f4a5b"
NOT_FROM_ZERO = {"type": "string", "pattern": "^(?!0)[0-9]{3}$"}


def having(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, TEXT), **keywords}


@pytest.fixture(scope="module")
def admits(rig, tiny_model):
    vocabulary = load_tokenizer(f"{tiny_model}/tokenizer.json", VOCABULARY, frozenset([EOS]))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def admits(request, document, progress=()):
        if isinstance(request, dict):
            request = ask("a", structured_outputs=StructuredOutputs(json=request))
        matcher = compile_grammar(vocabulary, read(rig, request, progress).params.grammar.text)
        assert not matcher.is_error(), matcher.get_error()
        token_ids = tokenizer.encode(json.dumps(document), add_special_tokens=False)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    return admits


A, AB, ABC = (dict.fromkeys(names, "") for names in ("a", "ab", "abc"))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (having("a"), A, AB),
        (having(), {}, A),
        (having("a", additionalProperties=True), AB, {"a": 1}),
        ({"type": "object"}, AB, []),
        (having("a", required=["a", "b"]), AB, ABC),
        ({"items": {"$ref": "#/$defs/x"}, "$defs": {"x": having("a")}}, [A], [AB]),
        ({"allOf": [{"$ref": "#/$defs/x"}, having("b")], "$defs": {"x": having("a")}}, AB, ABC),
        (having("a", anyOf=[having("b"), having("c")]), AB, ABC),
        ({"allOf": [{"properties": {"x": having(name)}} for name in "ab"]}, {"x": AB}, {"x": ABC}),
        (
            {"properties": {"properties": {"const": {"properties": {}}}}},
            {"properties": {"properties": {}}},
            A,
        ),
        ({"type": "string", "format": "uuid4"}, UUID4, UUID4.replace("-4e", "-1e")),
        ({"type": "string", "format": "new"}, "a", 1),
        ({"propertyNames": TEXT, "additionalProperties": TEXT}, AB, {"a": 1}),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": TEXT}, AB, ABC),
        ({"propertyNames": {"pattern": "^[ab]$"}}, AB, ABC),
        (NOT_FROM_ZERO, "123", "12"),
        ({"type": "string", "pattern": r"^(.)\1$"}, "aa", 1),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"items": TEXT, "uniqueItems": True}, ["a"], [1]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, -(2**62), 2**64),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 2**63}, 2**62, 0),
        ({"type": "integer", "minimum": 2**64}, 2**65, ""),
        ({"type": "number", "minimum": -1.797e308, "maximum": 1.797e308}, 6.02e23, ""),
        ({"type": "number", "minimum": 5e-324, "maximum": math.inf}, 0.5, 0),
        ({"type": "integer", "multipleOf": 2**40}, 2**41, ""),
        ({"type": "string", "minLength": 2.0, "maxLength": 2**63 - 1}, "ab", "a"),
        ({"type": "string", "pattern": "^[^[]+$"}, "a]", "a["),
        ({"type": "string", "pattern": r"^{[^]{,2}\p{L}}\Z"}, "{12a}", "{123a}"),
        ({"type": "string", "pattern": "^[[:alpha:]]$"}, "b", "1"),
        ({"propertyNames": {"pattern": "^[^[]+$"}}, A, {"[": ""}),
        ({"patternProperties": {"^a": TEXT, "b$": TEXT}}, {"ax": "", "xb": "", "xax": 1}, {"xb": 1}),
        (
            {"patternProperties": {"^a.": TEXT, ".b$": {"type": "null"}, "^c$": {"type": "integer"}}},
            {"ax": "", "xb": None, "c": 1},
            {"c": ""},
        ),
        ({"type": "number", "default": math.inf, "examples": [math.nan]}, 1, None),
        ({"enum": [1, math.inf]}, 1, None),
        ({"$ref": "#/components/schemas/P", "components": {"schemas": {"P": having("a")}}}, A, AB),
        ({"$ref": "#/x/0", "x": [{"properties": {"a": {"$ref": "#/x/0"}}}]}, {"a": {}}, {"a": {"b": 1}}),
        ({"unevaluatedProperties": having("a")}, {"x": A}, {"x": AB}),
    ],
    ids=str,
)
def test_a_schema_admits_what_it_describes_and_no_invented_key(admits, schema, valid, invalid):
    assert admits(schema, valid)
    assert not admits(schema, invalid)


def test_a_strict_schema_keeps_within_bounds_that_are_too_wide_to_follow(admits):
    request = formatted({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, strict=True)
    assert (admits(request, 1.5), admits(request, 1e39)) == (True, False)


def test_an_output_that_began_under_an_open_schema_can_go_on(admits):
    assert admits(having("a"), AB, [msgspec.msgpack.encode({"v": 1})])


class Colour(enum.StrEnum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Order(pydantic.BaseModel):
    id: pydantic.UUID4
    file: pathlib.Path
    data: bytes
    host: pydantic.IPvAnyAddress
    stock: dict[Colour, int]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    old: int = pydantic.Field(deprecated=True)


def chat(**fields):
    return parse_call("/v1/chat/completions", {"model": "m", "messages": HELLO} | fields).requests[0]


def formatted(schema, strict):
    wanted = {"name": "x", "schema": schema, "strict": strict}
    return chat(response_format={"type": "json_schema", "json_schema": wanted})


def calling(strict, **schemas):
    functions = [{"name": name, "parameters": each, "strict": strict} for name, each in schemas.items()]
    return chat(tools=[{"type": "function", "function": f} for f in functions], tool_choice="required")


def test_what_pydantic_writes_is_accepted(admits):
    order = {"id": UUID4, "file": "a", "data": "b", "host": "::1", "stock": {"red": 1}}
    order |= {"pet": {"kind": "dog"}, "old": 1}
    assert admits(formatted(Order.model_json_schema(), strict=True), order)
    assert not admits(formatted(Order.model_json_schema(), strict=True), order | {"stock": {"blue": 1}})
    loose = pydantic.TypeAdapter(tuple[decimal.Decimal, set[int], dict[uuid.UUID, int]]).json_schema()
    assert admits(loose, ["1.5", [1], {UUID4: 1}])


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-1.5", "-."),
        (
            r"^(?!\.)(?!.*\.\.)([a-z0-9_'+\-\.]*)[a-z0-9_+-]@([a-z][a-z\-]*\.)+[a-z]{2,}$",
            "a.b@c.de",
            "a..b@c.de",
        ),
    ],
)
def test_the_lookaheads_of_decimals_and_email_addresses_are_enforced(admits, pattern, valid, invalid):
    request = formatted({"type": "string", "pattern": pattern}, strict=True)
    assert (admits(request, valid), admits(request, invalid)) == (True, False)


def test_a_tool_with_no_properties_gets_no_arguments(admits):
    assert admits(calling(False, now=having()), {"name": "now", "arguments": {}})
    assert not admits(calling(False, now=having()), {"name": "now", "arguments": {"type": "object"}})


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (NOT_FROM_ZERO, "(?!0)"),
        ({"format": "new"}, "'new'"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"patternProperties": {"^a": TEXT, "b$": {}}}, "overlap"),
    ],
)
def test_only_a_strict_schema_is_refused_for_a_rule_that_cannot_be_enforced(rig, rule, name):
    def problem(request):
        request.sampling.max_tokens = 1
        try:
            error = rig.one(request).error
        except RequestError as refusal:
            error = refusal
        return error and error.message

    schemas = {"first": having("bystander"), "get_code": {"properties": {"code": rule}}}
    assert problem(formatted(rule, strict=False)) is None
    assert problem(calling(False, **schemas)) is None
    assert name in problem(formatted(rule, strict=True))
    message = problem(calling(True, **schemas))
    assert (name in message, "get_code" in message, "bystander" in message) == (True, True, False)
