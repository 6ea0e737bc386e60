"""Lark grammars that hold tool calls to their functions' schemas."""

import json
import re
from collections.abc import Container, Iterable
from typing import Any

from tailrace.wire.tools import ToolUse
from tailrace_engine.frontend.parsing.call_formats import (
    HARMONY,
    JSON_CALL,
    CallFormat,
    json_call_opening,
)
from tailrace_engine.frontend.structured_outputs.closed_objects import resolve
from tailrace_engine.frontend.structured_outputs.grammar import special_token_rule

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# With no free white space, a line break can only be the end of a call.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "TEXT: /(?s:.+)/"
_LINE_BREAK = "\n"


class ToolGrammars:
    """`special_tokens` has the IDs, by name, of the tokens that no text in a grammar matches."""

    def __init__(self, use: ToolUse, special_tokens: dict[str, int]) -> None:
        self._use, self._special_tokens = use, special_tokens

    def forced(self) -> str:
        """Lines of JSON calls, which any model can write."""
        return "\n".join([f"start: {self._series(_LINE_BREAK)}", *self._calls(JSON_CALL)])

    def lines_or_text(self, key: str) -> str:
        """Lines of JSON calls with their arguments under `key`, or the rule `answer`, which is one lexeme."""
        calls = self._calls(JSON_CALL.replace("arguments", key))
        return "\n".join([f"start: answer | {self._series(_LINE_BREAK)}", *calls])

    def lines_or_json(self, key: str) -> str:
        """Like `lines_or_text`, where the rule `answer` is a schema.

        llguidance's lexer does not go back, so a literal that starts with a brace would rule out an answer
        that starts like it. Each call is therefore one schema, and the answer must be `beside_lines`.
        """
        rules = [f"start: answer | {self._series(_LINE_BREAK)}"]
        for rule, name in zip(names := self._rule_names(), self._use.functions, strict=True):
            arguments = self._schema(name)
            schema = {"type": "object", "x-guidance": arguments.pop("x-guidance")}
            schema["properties"] = {"name": {"const": name}, key: _rebased(arguments, key)}
            schema |= {"required": ["name", key], "additionalProperties": False}
            rules.append(f"{rule}: %json {json.dumps(schema, ensure_ascii=False)}")
        return "\n".join([*rules, f"call: {' | '.join(names)}"])

    def blocks_or_answer(self, form: CallFormat) -> str:
        """Calls in the model's own format, or the rule `answer`. gpt-oss's start at the channel's name."""
        before_answer, before_calls = ("final<|message|>", "commentary ") if form is HARMONY else ("", "")
        opening = self._literal(before_calls + form.opening)
        return "\n".join(
            [f"start: {self._literal(before_answer)} answer | {opening} calls", *self._block(form)]
        )

    def strict_auto(self, form: CallFormat) -> str:
        """Any text, except that valid calls must follow the opening of a block."""
        if form.is_json:
            return self.json_in_text(self._use.strict_names)
        # Where the opening has a token, the parser reads no other spelling of it.
        token = max((name for name in self._special_tokens if name in form.opening), key=len, default="")
        if token:
            opening = f"opening: TEXT? {self._literal(token + form.opening.partition(token)[2])}"
        else:
            spelled = re.escape(form.opening).replace("\\ ", " ").replace("/", r"\/")
            opening = f"opening[lazy]: /(?s:.*){spelled}/"
        rules = [
            "start: (TEXT? special_token)* (TEXT? | opening calls)",
            opening,
            _ANY_TEXT,
            special_token_rule(sorted(id for name, id in self._special_tokens.items() if name != token)),
        ]
        return "\n".join([*rules, *self._block(form)])

    def json_in_text(self, names: Container[str]) -> str:
        """A JSON call may come with or without tags, so one to any of `names` is held from the name on."""
        rules = ["start: (TEXT? special_token | call)* TEXT?", _ANY_TEXT, "%import tailrace.special_token"]
        heads = {}
        for number, name in enumerate(filter(names.__contains__, self._use.functions)):
            rules.append(f"opening_{number}[lazy]: /(?s:.*){json_call_opening(name)}/")
            heads[name] = f'opening_{number} /, "(arguments|parameters)": /'
        return "\n".join([*rules, *self._call_rules(heads, '"}"')])

    def _block(self, form: CallFormat) -> list[str]:
        series = "call" if form is HARMONY else self._series(form.separator)
        return [
            f"calls: {self._literal(form.first)} {series} {self._literal(form.last)}",
            *self._calls(form.call),
        ]

    def _series(self, separator: str) -> str:
        return f"call ({self._literal(separator)} call)*" if self._use.parallel else "call"

    def _calls(self, written: str) -> list[str]:
        head, _, tail = written.partition("ARGUMENTS")
        heads = {name: self._literal(head.replace("NAME", name)) for name in self._use.functions}
        return self._call_rules(heads, self._literal(tail))

    def _call_rules(self, heads: dict[str, str], tail: str) -> list[str]:
        """Each schema gets a rule of its own, in which it is the root, so that its `$ref`s still resolve."""
        rules = ["call: " + " | ".join(f"call_{number}" for number in range(len(heads)))]
        for number, (name, rule) in enumerate(zip(heads, self._rule_names(heads), strict=True)):
            rules.append(f"call_{number}: {heads[name]} {rule} {tail}")
            rules.append(f"{rule}: %json {json.dumps(self._schema(name), ensure_ascii=False)}")
        return rules

    def _rule_names(self, names: Iterable[str] = ()) -> list[str]:
        """An error in a schema names its rule, so the rule is named for the function."""
        plain = (re.sub("[^a-z0-9]", "_", name.lower()) for name in names or self._use.functions)
        return [f"tool_{number}_{name}" for number, name in enumerate(plain)]

    def _schema(self, name: str) -> dict[str, Any]:
        options = _ON_ONE_LINE | {"lenient": name not in self._use.strict_names}
        return {"type": "object", **(self._use.functions[name] or _NO_PARAMETERS), "x-guidance": options}

    def _literal(self, text: str) -> str:
        names = sorted((name for name in self._special_tokens if name in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return " ".join(
            f"<[{self._special_tokens[piece]}]>" if piece in names else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )


def not_starting_with(grammar: str, starts: Iterable[str]) -> str:
    """The grammar of a regex, less the answers that would be read as calls and so escape their schemas."""
    head, _, regex = grammar.partition("start:")
    listed = " | ".join(json.dumps(start, ensure_ascii=False) for start in starts)
    return f"{head}start: ANSWER\nANSWER: {regex.strip()} & ~(({listed}) /(?s:.*)/)"


def beside_lines(grammar: str, key: str) -> str | None:
    """The grammar of a JSON Schema, with the white space that calls have, and no answer that reads as a call.

    None if the schema itself may ask for such an answer.
    """
    rule = "start: %json "
    schema = json.loads(grammar.removeprefix(rule))
    if not _forbid_key(schema, key, schema, set()):
        return None
    schema["x-guidance"].pop("whitespace_pattern", None)
    schema["x-guidance"] |= _ON_ONE_LINE
    return rule + json.dumps(schema, ensure_ascii=False)


def _forbid_key(schema: Any, key: str, root: dict[str, Any], seen: set[int]) -> bool:
    """Keep an open object from adding `key`. Returns false if the schema may ask for a name and that key."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return schema is not True
    seen.add(id(schema))
    listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        return not {"name", key} <= listed.keys()
    if key in listed or f'"{key}"' in json.dumps(
        [schema.get(word) for word in ("required", "enum", "const")]
    ):
        return False
    branches = [resolve(schema["$ref"], root)] if "$ref" in schema else []
    for keyword in ("anyOf", "oneOf", "allOf"):
        branches += schema[keyword] if isinstance(schema.get(keyword), list) else ()
    if not branches:
        schema["properties"] = listed | {key: False}
    return all(_forbid_key(branch, key, root, seen) for branch in branches)


def _rebased(schema: Any, key: str) -> Any:
    """A copy of a schema whose references hold when it is the property `key` of a call's schema."""
    if isinstance(schema, list):
        return [_rebased(item, key) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {name: _rebased(value, key) for name, value in schema.items()}
    if isinstance(target := copy.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        copy["$ref"] = f"#/properties/{key}{target[1:]}"
    return copy
