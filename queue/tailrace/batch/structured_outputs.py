"""Reads the file that `--json-schema` names, and checks that an answer which was cut off has its format."""

import json
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from tailrace.batch.inputs.lines import MAX_LINE_LENGTH
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import StructuredOutputs

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_OTHER_KEYWORDS = {"properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
# OpenAI's `response_format` nests the schema under these keys.
_WRAPPERS = ("response_format", "json_schema", "schema")


def read_schema(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_LINE_LENGTH + 1)
    if len(data) > MAX_LINE_LENGTH:
        raise TailraceError(f"{path} is larger than {MAX_LINE_LENGTH} bytes, so no request can hold it")
    try:
        schema = json.loads(data)
    except UnicodeError:
        raise TailraceError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise TailraceError(f"{path} is not valid JSON: {error}") from None
    return as_schema(schema, str(path))


def as_schema(schema: Any, origin: str) -> dict[str, Any]:
    for name in _WRAPPERS:
        if isinstance(schema, dict) and name in schema and not _constrains(schema):
            schema = schema[name]
    if not isinstance(schema, dict) or not _constrains(schema):
        example = '{"type": "object", "properties": {"city": {"type": "string"}}}'
        raise TailraceError(f"{origin} is not a JSON Schema, which looks like {example}")
    return schema


def _constrains(schema: dict[str, Any]) -> bool:
    """Without this check, a sample of the wanted output would pass for a schema that allows anything."""
    kind = schema.get("type")
    return kind in _TYPES or isinstance(kind, list) or not _OTHER_KEYWORDS.isdisjoint(schema)


def has_format(text: str, constraint: StructuredOutputs) -> bool | None:
    """None if that cannot be told. A valid answer may end just at its token limit, with no room for EOS."""
    if constraint.choice is not None:
        return text in constraint.choice
    if constraint.regex is not None:
        return _matches(text, "regex", constraint.regex)
    if constraint.grammar is not None:
        return _matches(text, "grammar", constraint.grammar)
    try:
        if type(msgspec.json.decode(text)) not in (int, float):
            return True
    except (msgspec.DecodeError, RecursionError):
        return False
    # The first digits of a number are JSON too, but may be outside the schema's range.
    schema = constraint.json
    source = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    return _matches(text, "json_schema", source)


def _matches(text: str, kind: str, source: str) -> bool | None:
    """This uses llguidance, as the worker did. Python's `re` has another syntax, and backtracks."""
    if (start := _matcher(kind, source)) is None:
        return None
    matcher = start.deep_copy()
    data = list(text.encode())
    consumed = matcher.try_consume_tokens(data)
    return None if matcher.is_error() else consumed == len(data) and bool(matcher.is_accepting())


@lru_cache(maxsize=4)
def _matcher(kind: Any, source: str) -> Any:
    """None without the extra `worker`, and for a grammar that names a model's special tokens."""
    if find_spec("llguidance") is None:
        return None
    from llguidance import LLMatcher, LLTokenizer, grammar_from

    try:
        matcher = LLMatcher(LLTokenizer("byte"), grammar_from(kind, source), log_level=0)
    except ValueError:
        return None
    return None if matcher.is_error() else matcher
