"""Puts a JSON Schema in the terms that llguidance enforces.

A rule that it cannot enforce is left out, unless the schema is strict: `"x-guidance": {"lenient": false}`.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from tailrace.safe_text import excerpt
from tailrace_engine.frontend.structured_outputs.closed_objects import Schema, close_objects, resolve

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf"),
)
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
# pydantic's decimals and zod's email addresses start with lookaheads, which are equivalent to these patterns.
_LEADING_LOOKAHEADS = {
    r"^(?!^[-+.]*$)": r"[^-+.]",
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.)*[^.]*$",
}
_REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_CLASS_OR_BRACE = re.compile(r"\\[pPux]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\d*,\d*\}|\{\d+\}|\{", re.DOTALL)
# JavaScript's and Python's regex syntax, with its equivalent in llguidance's.
_RESPELLINGS = {"[^]": r"[\s\S]", "[]": r"[^\s\S]", "{": r"\{", r"\<": "<", r"\>": ">", r"\Z": "$"}
_LONGEST_CHECKED_PATTERN = 2048
_MOST_COMPARED_PATTERNS = 6
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # the side of each
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, which must fit 64 signed bits.
_SMALLEST_BOUND = 1e-50  # llguidance's pattern for a bound nests once for each decimal place.
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_LARGEST_COUNT = 2**31 - 1


def for_llguidance(schema: Any, closes_objects: bool) -> Any:
    """Changes `schema` in place. Raises `ValueError` for a strict one with a rule that cannot be enforced."""
    if not isinstance(schema, dict) or not isinstance(options := schema.setdefault("x-guidance", {}), dict):
        return schema
    is_strict = not options.setdefault("lenient", True)
    nodes = list(_subschemas(schema))
    for node in nodes:
        _translate_keywords(node, schema)
        for rule in (
            _translate_format(node),
            _translate_patterns(node),
            _merge_overlapping_patterns(node),
            _translate_bounds(node, is_strict),
            _translate_multiple(node),
        ):
            if rule and is_strict:
                raise ValueError(f"{rule} cannot be enforced: remove it, or do not ask for strictness")
    if closes_objects:
        close_objects(schema, nodes)
    return schema


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Yields each subschema once, including those that only a `$ref` leads to."""
    unseen: list[Any] = [root]
    seen = set()
    while unseen:
        node = unseen.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, list):
            unseen += node
        elif isinstance(node, dict):
            yield node
            unseen += [node.get(key) for key in _SCHEMAS]
            unseen.append(resolve(node.get("$ref"), root))
            for key in _MAPS_OF_SCHEMAS:
                unseen += node[key].values() if isinstance(node.get(key), dict) else ()


def _translate_keywords(node: Schema, root: Schema) -> None:
    """Rewrite keywords that llguidance lacks into equivalents. It reports any that remain by name."""
    for key in _ANNOTATIONS:
        node.pop(key, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") in ({}, True):  # This is how zod writes a value that is absent.
        del node["not"]
        node["enum"] = []
    if isinstance(node.get("enum"), list):
        node["enum"] = list(filter(_is_json, node["enum"]))
    if not _is_json(node.get("const")):
        del node["const"]
        node["enum"] = []
    for key in _COUNTS:
        if isinstance(count := node.get(key), int | float):
            if count > _LARGEST_COUNT and key.startswith("max"):  # No output is that long.
                del node[key]
            elif isinstance(count, float) and count.is_integer():
                node[key] = int(count)
    if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "unevaluatedProperties" in node and not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    if "propertyNames" in node:
        _translate_property_names(node, root)


def _has_type(node: Schema, name: str) -> bool:
    types = node.get("type")
    return name in (types if isinstance(types, list) else [types])


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _translate_bounds(node: Schema, is_strict: bool) -> str | None:
    """Tightens the bounds that llguidance cannot read. Returns one that had to be left out."""
    unenforced = None
    for key, side in _BOUNDS.items():
        if not isinstance(bound := node.get(key), int | float):
            continue
        outward = bound * side
        if outward > _LARGEST_BOUND:
            # Any bound rules out exponents, so a number such as 6.02e23 is better served by none.
            if outward != math.inf and (_has_type(node, "integer") or is_strict):
                node[key] = _LARGEST_BOUND * side
            else:
                del node[key]
        elif not outward >= -_LARGEST_BOUND:
            unenforced = f"the {key} {excerpt(str(node.pop(key)))}"
        elif 0 < abs(bound) < _SMALLEST_BOUND:
            node[key] = 0 if outward > 0 else -_SMALLEST_BOUND * side
    return unenforced


def _translate_multiple(node: Schema) -> str | None:
    """Returns the rule if it had to be left out."""
    step = node.get("multipleOf")
    if not (isinstance(step, int | float) and step > 0):
        return None
    if step > _LARGEST_BOUND or _problem(json.dumps({"multipleOf": step})):
        return f"multipleOf {excerpt(str(node.pop('multipleOf')))}"
    return None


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
        return pattern if isinstance(pattern, str) and _is_enforceable(_respelled(pattern)) else None
    return None


def _translate_format(node: Schema) -> str | None:
    """Returns the rule if it had to be left out."""
    name = node.get("format")
    if not isinstance(name, str) or name in _KNOWN_FORMATS:
        return None
    del node["format"]
    may_be_text = "type" not in node or _has_type(node, "string")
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
            node["pattern"] = "^" + node["pattern"].removeprefix(start)
            node["allOf"] = [{"pattern": equivalent}]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _respelled(node["pattern"])
    if isinstance(by_pattern := node.get("patternProperties"), dict):
        node["patternProperties"] = {_respelled(pattern): each for pattern, each in by_pattern.items()}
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


def _merge_overlapping_patterns(node: Schema) -> str | None:
    """llguidance lets a key match only one pattern. Returns the rule if merging has loosened it."""
    by_pattern = node.get("patternProperties")
    if not isinstance(by_pattern, dict) or len(by_pattern) < 2 or not _overlap(list(by_pattern)):
        return None
    groups = [list(by_pattern)]
    if len(by_pattern) <= _MOST_COMPARED_PATTERNS:
        groups = []
        for pattern in by_pattern:
            met = [group for group in groups if any(_overlap([each, pattern]) for each in group)]
            groups = [group for group in groups if group not in met]
            groups.append([*(each for group in met for each in group), pattern])
    unenforced, node["patternProperties"] = None, {}
    for group in groups:
        values = [by_pattern[pattern] for pattern in group]
        if any(value != values[0] for value in values):
            unenforced = (
                f"the overlap of the patternProperties '{excerpt(group[0])}' and '{excerpt(group[-1])}'"
            )
        node["patternProperties"]["|".join(f"(?:{pattern})" for pattern in group)] = {"anyOf": values}
    return unenforced


def _overlap(patterns: list[str]) -> bool:
    schema = json.dumps({"patternProperties": dict.fromkeys(patterns, True)})
    return len(schema) <= _LONGEST_CHECKED_PATTERN and "patternProperty regexes" in _problem(schema)


def _respelled(pattern: str) -> str:
    """llguidance nests classes and has no literal brace, so it misreads patterns such as `[^[]` and `^{`."""
    if len(pattern) > _LONGEST_CHECKED_PATTERN:
        return pattern
    respelled = _CLASS_OR_BRACE.sub(lambda found: _respelled_atom(found[0]), pattern)
    return respelled if respelled != pattern and _pattern_problem(pattern) else pattern


def _respelled_atom(atom: str) -> str:
    if atom in _RESPELLINGS:
        return _RESPELLINGS[atom]
    if atom.startswith("["):
        return "[" + re.sub(r"(\\.)|[\[&~]", lambda found: found[1] or "\\" + found[0], atom[1:])
    return "{0" + atom[1:] if atom.startswith("{,") else atom


def _is_enforceable(pattern: str) -> bool:
    """A pattern that is malformed or very costly passes, so that compiling the grammar reports it."""
    if len(pattern) > _LONGEST_CHECKED_PATTERN:
        return _without_assertions(pattern) == pattern
    problem = _pattern_problem(pattern)
    return not problem or bool(re.search("fuel|too big|unclosed|unopened", problem.replace(pattern, "")))


def _pattern_problem(pattern: str) -> str:
    return _problem(json.dumps({"type": "string", "pattern": pattern}))


@lru_cache(1024)
def _problem(schema: str) -> str:
    """llguidance's error for a schema of one keyword, or an empty string. This builds no matcher."""
    grammar = LLMatcher.grammar_from_json_schema(schema)
    return LLMatcher.validate_grammar(grammar, limits=LLParserLimits(initial_lexer_fuel=20_000))


def _without_assertions(pattern: str) -> str:
    """Drop a pattern's lookarounds and word boundaries, so that it matches all that it did and more."""
    kept, depth = [], 0
    for atom in _REGEX_ATOM.findall(pattern):
        if depth or (len(atom) > 1 and atom[0] == "("):
            depth += (atom[0] == "(") - (atom == ")")
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)
