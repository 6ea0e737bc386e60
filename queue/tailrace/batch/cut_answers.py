"""Structured output that a token limit or a stop string ended, and that may lack the rest of its format."""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import msgspec

from tailrace.messages import StructuredOutputs


def has_format(text: str, constraint: StructuredOutputs) -> bool | None:
    """None if that cannot be told. An answer may end just at its limit, with no room for EOS."""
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
    """By the library that held the model to the format. Python's `re` has another syntax, and backtracks."""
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
