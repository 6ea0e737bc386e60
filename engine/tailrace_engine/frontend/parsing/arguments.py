"""Reads the notations in which models write a call's arguments. What is malformed raises `ValueError`."""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

from tailrace_engine.frontend.structured_outputs.closed_objects import resolve

GEMMA_QUOTE = '<|"|>'
_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.+-]++")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]]++")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]++|\\.)*+)'", re.DOTALL)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_AS_JSON_ESCAPE = {"\\'": "'", '"': '\\"', "\\x": "\\u00"}
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


# Models write line breaks in strings unescaped.
_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


class Cursor:
    """A position in the whole text of a block of calls. White space between items is skipped."""

    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    @property
    def at_end(self) -> bool:
        self.match(_SPACE)
        return self.position == len(self.text)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self.text, self.position)):
            raise ValueError(f"expected {pattern.pattern}")
        self.position = match.end()
        return match

    def accept(self, mark: str) -> bool:
        if self.at_end or not self.text.startswith(mark, self.position):
            return False
        self.position += len(mark)
        return True

    def expect(self, mark: str) -> None:
        if not self.accept(mark):
            raise ValueError(f"expected {mark}")

    def until(self, mark: str) -> str:
        start, end = self.position, self.text.index(mark, self.position)
        self.position = end + len(mark)
        return self.text[start:end]

    def json(self) -> Any:
        self.match(_SPACE)
        value, self.position = _DECODER.raw_decode(self.text, self.position)
        return value

    def literal(self) -> Any:
        """A value as JSON, Python or Gemma writes it."""
        if self.accept(GEMMA_QUOTE):
            return self.until(GEMMA_QUOTE)
        if self.accept("{"):
            return self.pairs(":", "}")
        if self.accept("["):
            items = []
            while not self.accept("]"):
                items.append(self.literal())
                self.accept(",")
            return items
        if self.text.startswith("'", self.position):
            inside = self.match(_SINGLE_QUOTED)[1]
            inside = _ESCAPE_OR_QUOTE.sub(lambda found: _AS_JSON_ESCAPE.get(found[0], found[0]), inside)
            return _DECODER.decode(f'"{inside}"')
        if self.text.startswith('"', self.position):
            return self.json()
        word = self.match(_WORD)[0]
        return _CONSTANTS[word] if word in _CONSTANTS else _DECODER.decode(word)

    def pairs(self, separator: str, closing: str) -> dict[str, Any]:
        pairs = {}
        while not self.accept(closing):
            is_quoted = self.text.startswith(("'", '"', GEMMA_QUOTE), self.position)
            key = self.literal() if is_quoted else self.match(_BARE_KEY)[0].strip()
            self.expect(separator)
            pairs[key] = self.literal()
            self.accept(",")
        return pairs


def typed_value(text: str, key: str, parameters: dict[str, Any]) -> Any:
    """Tagged formats write a string without quotes, so only the schema tells `7` from `"7"`."""
    properties = parameters.get("properties")
    is_listed = isinstance(properties, dict) and key in properties
    schema = parameters["properties"][key] if is_listed else parameters.get("additionalProperties")
    types = _types_of(schema, parameters, set())
    with suppress(ValueError, RecursionError):
        cursor = Cursor(text)
        value = cursor.literal()
        is_allowed = "string" not in types or _JSON_TYPES.get(type(value), set()) & types
        if cursor.at_end and not isinstance(value, str) and is_allowed:
            return value
    return text


def _types_of(schema: Any, root: dict[str, Any], seen: set[int]) -> set[str]:
    if not isinstance(schema, dict) or id(schema) in seen:
        return set()
    seen.add(id(schema))
    declared = schema.get("type")
    types = {
        name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)
    }
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    if any(isinstance(value, str) for value in listed):
        types.add("string")
    branches = [resolve(schema.get("$ref"), root)]
    for keyword in ("anyOf", "oneOf", "allOf"):
        branches += schema[keyword] if isinstance(schema.get(keyword), list) else ()
    return types.union(*(_types_of(branch, root, seen) for branch in branches))
