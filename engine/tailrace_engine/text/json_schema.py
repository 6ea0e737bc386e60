"""Puts a JSON Schema in the terms that llguidance enforces.

A rule that it cannot enforce is left out, unless the schema is strict: `"x-guidance": {"lenient": false}`.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from tailrace.safe_text import excerpt
from tailrace_engine.text.closed_objects import Schema, close_objects, resolve

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = ("contentSchema", "deprecated")
_KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_FORMATS_OF_ANY_TEXT = {"binary", "password", "path", "file-path", "directory-path"}
_BASE64 = "^(X{4})*(X{2}==|X{3}=)?$"
_FORMAT_PATTERNS = {
    **{
        f"uuid{version}": f"^X{{8}}-X{{4}}-{version}X{{3}}-[89ab]X{{3}}-X{{12}}$".replace("X", "[0-9a-f]")
        for version in range(1, 9)
    },
    "uuid": "^X{8}(-X{4}){3}-X{12}$".replace("X", "[0-9a-f]"),
    "base64": _BASE64.replace("X", "[A-Za-z0-9+/]"),
    "byte": _BASE64.replace("X", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
}
# Each of these formats admits every value of the known formats that stand for it.
_NARROWER_FORMATS = {
    "ipvanyaddress": ["ipv4", "ipv6"],
    "name-email": ["email"],
    "idn-email": ["email"],
    "idn-hostname": ["hostname"],
    "time-delta": ["duration"],
    **{name: ["uri"] for name in ("url", "uri-reference", "iri", "iri-reference", "multi-host-uri")},
}
# pydantic's decimals and zod's email addresses start with lookaheads, which these patterns say without any.
_LEADING_LOOKAHEADS = {
    r"^(?!^[-+.]*$)": r"[^-+.]",
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.)*[^.]*$",
}
_REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_LONGEST_CHECKED_PATTERN = 2048


def for_llguidance(schema: Any, *, closes_objects: bool) -> Any:
    """Changes `schema` in place. Raises `ValueError` for a strict one with a rule that cannot be enforced."""
    if not isinstance(schema, dict) or not isinstance(options := schema.setdefault("x-guidance", {}), dict):
        return schema
    is_strict = not options.setdefault("lenient", True)
    nodes = list(_subschemas(schema))
    for node in nodes:
        _translate_keywords(node, schema)
        for rule in _translate_format(node), _translate_patterns(node):
            if rule and is_strict:
                raise ValueError(f"{rule} cannot be enforced: remove it, or do not ask for strictness")
    if closes_objects:
        close_objects(schema, nodes)
    return schema


def _subschemas(root: Schema) -> Iterator[Schema]:
    unseen: list[Any] = [root]
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        elif isinstance(node, dict):
            yield node
            unseen += [node.get(key) for key in _SCHEMAS]
            unseen += [
                list(node[key].values()) for key in _MAPS_OF_SCHEMAS if isinstance(node.get(key), dict)
            ]


def _translate_keywords(node: Schema, root: Schema) -> None:
    """llguidance itself names any keyword that is left and that it lacks."""
    for key in _ANNOTATIONS:
        node.pop(key, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") in ({}, True):  # This is how zod writes a value that is absent.
        del node["not"]
        node["enum"] = []
    if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "unevaluatedProperties" in node and not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    if "propertyNames" in node:
        _translate_property_names(node, root)


def _translate_property_names(node: Schema, root: Schema) -> None:
    names = node["propertyNames"]
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = resolve(names["$ref"], root)
    if not (names is True or isinstance(names, dict)):
        return
    ignored = ("type", "title", "description")
    rules = {} if names is True else {key: rule for key, rule in names.items() if key not in ignored}
    values = node.get("additionalProperties", True)
    if rules and node.keys() & {"properties", "patternProperties"}:
        return
    match rules:
        case {"enum": list(listed)} if len(rules) == 1:
            node |= {"properties": dict.fromkeys(map(str, listed), values), "additionalProperties": False}
        case {"const": str(name)} if len(rules) == 1:
            node |= {"properties": {name: values}, "additionalProperties": False}
        case _ if rules:
            if (pattern := _pattern_of_names(rules)) is None:
                return
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    del node["propertyNames"]


def _pattern_of_names(rules: Schema) -> str | None:
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() <= {"pattern", "format"}:
        pattern = rules.get("pattern") or _FORMAT_PATTERNS.get(str(rules.get("format")))
        return pattern if isinstance(pattern, str) and _is_enforceable(pattern) else None
    return None


def _translate_format(node: Schema) -> str | None:
    """Returns the rule if it had to be left out."""
    name = node.get("format")
    if not isinstance(name, str) or name in _KNOWN_FORMATS:
        return None
    del node["format"]
    kinds = node.get("type", "string")
    may_be_text = "string" in (kinds if isinstance(kinds, list) else [kinds])
    # Beside a pattern, as zod writes them, a format only names what the pattern says.
    if not may_be_text or name in _FORMATS_OF_ANY_TEXT or "pattern" in node:
        return None
    if name in _FORMAT_PATTERNS:
        node["pattern"] = _FORMAT_PATTERNS[name]
    elif name in _NARROWER_FORMATS and "anyOf" not in node:
        node["anyOf"] = [{"format": narrower} for narrower in _NARROWER_FORMATS[name]]
    else:
        return f"the format '{excerpt(name)}'"
    return None


def _translate_patterns(node: Schema) -> str | None:
    """Returns a rule that cannot be enforced in full."""
    unenforced = None
    for start, equivalent in _LEADING_LOOKAHEADS.items():
        if str(node.get("pattern")).startswith(start) and "allOf" not in node:
            node["pattern"], node["allOf"] = (
                "^" + node["pattern"].removeprefix(start),
                [{"pattern": equivalent}],
            )
    if isinstance(pattern := node.get("pattern"), str) and not _is_enforceable(pattern):
        unenforced, node["pattern"] = pattern, _without_assertions(pattern)
        if not _is_enforceable(node["pattern"]):
            del node["pattern"]
    by_pattern = node.get("patternProperties")
    for pattern in list(by_pattern) if isinstance(by_pattern, dict) else ():
        if not _is_enforceable(pattern):
            unenforced, wider = pattern, _without_assertions(pattern)
            by_pattern = node["patternProperties"]
            by_pattern[wider if _is_enforceable(wider) else ""] = by_pattern.pop(pattern)
    return None if unenforced is None else f"the pattern '{excerpt(unenforced)}'"


def _is_enforceable(pattern: str) -> bool:
    """A pattern that is malformed or very costly passes, so that compiling the grammar reports it."""
    if len(pattern) > _LONGEST_CHECKED_PATTERN:
        return _without_assertions(pattern) == pattern
    return _llguidance_takes(pattern)


@lru_cache(1024)
def _llguidance_takes(pattern: str) -> bool:
    grammar = LLMatcher.grammar_from_json_schema(json.dumps({"type": "string", "pattern": pattern}))
    problem = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(initial_lexer_fuel=20_000))
    return not problem or bool(re.search("fuel|too big|unclosed|unopened", problem.replace(pattern, "")))


def _without_assertions(pattern: str) -> str:
    """The pattern less its lookarounds and word boundaries, which matches all that it did and more."""
    kept, depth = [], 0
    for atom in _REGEX_ATOM.findall(pattern):
        if depth or (len(atom) > 1 and atom[0] == "("):
            depth += (atom[0] == "(") - (atom == ")")
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)
