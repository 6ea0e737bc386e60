"""Writes a schema, regex, list of choices or grammar in llguidance's Lark syntax."""

import json
import re

from llguidance import LLMatcher

from tailrace.wire.messages import StructuredOutputs
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.frontend.structured_outputs.json_schema import for_llguidance
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import Grammar

_FIELD = "sampling.structured_outputs"
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"  # Without a bound, a model may write only white space.
# This import defines the rule `special_token`, since a grammar's author may not know the tokenizer.
_SPECIAL_TOKEN_IMPORT = re.compile(r"^%import tailrace\.special_token$", re.MULTILINE)
_JSON_RULE = re.compile(r"^([\w-]+): *%json +(\{.*\}) *$", re.MULTILINE)


def unmatched_token_ids(tokenizer: Tokenizer) -> set[int]:
    """The tokens that are special to llguidance, so that no regex matches them. <tool_call> is one."""
    return {
        token_id
        for token_id, token in tokenizer.pretrained.added_tokens_decoder.items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }


def build_grammar(
    constraint: StructuredOutputs, max_bytes: int, special_token_ids: list[int], closes_objects: bool
) -> Grammar:
    kinds = [kind for kind in constraint.__struct_fields__ if getattr(constraint, kind) is not None]
    if len(kinds) != 1:
        raise invalid(f"{_FIELD} takes exactly one of json, regex, choice and grammar")
    kind, value = kinds[0], getattr(constraint, kinds[0])
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if (size := len(text.encode())) > max_bytes:
            raise too_large(f"{_FIELD}.{kind} has {size} bytes, and the limit is {max_bytes}")
        if value in ("", []):
            raise ValueError("it is empty")
        if kind == "json":
            schema = json.loads(text)
            schema = for_llguidance({} if schema is True else schema, closes_objects)
            if not isinstance(schema, dict) or not isinstance(schema["x-guidance"], dict):
                raise ValueError("a schema must be an object, and so must its x-guidance")
            schema["x-guidance"].setdefault("whitespace_pattern", _WHITESPACE)
            text = f"start: %json {_as_json(schema)}"
        elif kind == "choice":
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
            # JSON leaves DEL as it is, and Lark refuses that.
            text = "start: " + choices.replace("\x7f", r"\u007f")
        elif kind == "regex":
            text = json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
        else:
            text = _SPECIAL_TOKEN_IMPORT.sub(special_token_rule(special_token_ids), text, count=1)
            text = _JSON_RULE.sub(lambda rule: _json_rule(rule, closes_objects), text)
        return Grammar(text, is_source=kind == "grammar")
    except (RecursionError, TypeError, ValueError) as error:
        raise invalid(f"{_FIELD}.{kind}: {' '.join(str(error).split())[:300]}") from None


def _json_rule(rule: re.Match[str], closes_objects: bool) -> str:
    """A Lark rule that is a schema and nothing else follows the same rules as `json` does."""
    try:
        return f"{rule[1]}: %json {_as_json(for_llguidance(json.loads(rule[2]), closes_objects))}"
    except json.JSONDecodeError:
        return rule[0]
    except ValueError as error:
        raise ValueError(f"in {rule[1]}: {error}") from None


def _as_json(schema: object) -> str:
    """JSON has no infinity or NaN. Any that remain are in annotations such as `default`, and become null."""
    finite = json.loads(json.dumps(schema), parse_constant=lambda _: None)
    text = json.dumps(finite, ensure_ascii=False)
    text.encode()  # An escape in a schema's text may have spelled a lone surrogate.
    return text


def special_token_rule(token_ids: list[int]) -> str:
    """The sorted IDs are written as ranges, since a model may have hundreds in a row."""
    among = set(token_ids)
    firsts = [token_id for token_id in token_ids if token_id - 1 not in among]
    lasts = [token_id for token_id in token_ids if token_id + 1 not in among]
    ranges = ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
    return f"special_token: <[{ranges}]>" if ranges else 'special_token: ""'
