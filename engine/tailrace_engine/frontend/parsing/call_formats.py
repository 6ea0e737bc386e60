"""The ways in which model families write tool calls."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tailrace.wire.tools import ToolUse
from tailrace_engine.frontend.parsing.arguments import GEMMA_QUOTE, Cursor, typed_value
from tailrace_engine.frontend.parsing.scanner import BREAK

Calls = Iterator[tuple[Any, Any]]  # names and arguments, not checked yet
JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
LINE_HEAD = '{"name": "NAME", "KEY": '
PYTHON_TAG = "<|python_tag|>"
_NAME = re.compile(r"\s*+([\w.:-]++)")
_JSON_STRING = ('"', '"', "\\\\", '\\"')


class CallFormat(NamedTuple):
    """Calls come in blocks, from `opening` to `closing`, or to the end of the output if that is empty."""

    opening: str
    closing: str
    read: Callable[[Cursor, ToolUse], Calls]  # reads the next calls in a block
    # A block does not close inside a value. Each entry is a value's opening, its closing and its escapes.
    quotes: tuple[tuple[str, ...], ...] = (_JSON_STRING,)
    inner_marks: str = ""  # other marks that may be special tokens
    # Under a grammar, arguments are JSON. The opening is followed by `first`, then each `call` with
    # `separator` between them, then `last`.
    call: str = JSON_CALL
    first: str = ""
    separator: str = ""
    last: str = ""

    @property
    def marks(self) -> str:
        return " ".join([self.opening, self.closing, self.inner_marks, *sum(self.quotes, ())])

    @property
    def is_json(self) -> bool:
        return self.read is _read_json


def read_calls(form: CallFormat, block: str, use: ToolUse, is_cut: bool = False) -> list[tuple[str, str]]:
    """Each call's name and its arguments as JSON. Empty unless the whole block is calls to known tools.

    A block that `is_cut` gives the calls that were whole before the cut.
    """
    if is_cut and form.read is _read_glm:
        return []  # Only the block's closing shows that GLM's name and arguments have ended.
    cursor, calls = Cursor(block), list[tuple[str, str]]()
    try:
        while not cursor.at_end:
            is_json = block.startswith(("{", "["), cursor.position)
            calls += (_checked(*call, use) for call in (_read_json if is_json else form.read)(cursor, use))
    except (ValueError, RecursionError):
        return calls if is_cut else []
    return calls


def may_start_call(block: str, use: ToolUse) -> bool:
    """False for the text that follows an opening mark which the model has only mentioned."""
    text = block.lstrip()
    starts = "{", "[", "<", "call:", *use.functions
    return any(text.startswith(start) or start.startswith(text) for start in starts)


def json_call_opening(name: str) -> str:
    """The start of a JSON call to `name`, as a regex that means the same in Python and in a grammar.

    Llama often begins with the call's type, as the tools in its prompt do.
    """
    return rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{re.escape(name)}"'


def _checked(name: Any, arguments: Any, use: ToolUse) -> tuple[str, str]:
    if not isinstance(name, str) or name not in use.functions or not isinstance(arguments, dict):
        raise ValueError("not a call to one of the tools")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).replace(BREAK, "")
    # A lone surrogate cannot be encoded, so it is written as the escape that it came as.
    return name, text.encode(errors="backslashreplace").decode()


def _read_json(cursor: Cursor, use: ToolUse) -> Calls:
    is_list = cursor.accept("[")
    while not cursor.at_end:
        start, call = cursor.position, cursor.json()
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            raise ValueError("not a call")
        if name in use.strict_names and not re.compile(json_call_opening(name)).match(cursor.text, start):
            raise ValueError("not in the form that the grammar holds to the schema")
        arguments = call.get("arguments", call.get("parameters", {}))
        yield name, json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (is_list and cursor.accept(",")):
            break
    if is_list:
        cursor.expect("]")
    cursor.accept(";")


def _read_mistral(cursor: Cursor, use: ToolUse) -> Calls:
    name = cursor.match(_NAME)[1]
    if cursor.accept("[CALL_ID]"):
        cursor.match(_NAME)
    cursor.expect("[ARGS]")
    yield name, cursor.json()
    cursor.accept("[TOOL_CALLS]")


# DeepSeek's marks are spelled with full-width bars and low blocks.
_BAR = "\uff5c"
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = (
    f"<{_BAR}tool {words}{_BAR}>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DSML = f"{_BAR}DSML{_BAR} "
_DEEPSEEK_HEAD = re.compile(rf"{_CALL_BEGIN}(?:function{_SEP}(?=\w))?([\w.:-]++)\s*+(?:{_SEP}|```json)")


def _read_deepseek(cursor: Cursor, use: ToolUse) -> Calls:
    yield cursor.match(_DEEPSEEK_HEAD)[1], cursor.json()
    cursor.accept("```")
    cursor.expect(_CALL_END)


def _read_dsml(cursor: Cursor, use: ToolUse) -> Calls:
    cursor.expect(f'<{_DSML}invoke name="')
    name, arguments = cursor.until('">'), {}
    while cursor.accept(f'<{_DSML}parameter name="'):
        key, is_string = cursor.until('" string="'), cursor.until('">') == "true"
        text = cursor.until(f"</{_DSML}parameter>")
        arguments[key] = text if is_string else json.loads(text)
    cursor.expect(f"</{_DSML}invoke>")
    yield name, arguments


def _read_qwen_tags(cursor: Cursor, use: ToolUse) -> Calls:
    cursor.expect("<function=")
    name, arguments = cursor.until(">"), {}
    while cursor.accept("<parameter="):
        key, text = cursor.until(">"), cursor.until("</parameter>").removeprefix("\n").removesuffix("\n")
        arguments[key] = typed_value(text, key, use.functions.get(name) or {})
    cursor.expect("</function>")
    yield name, arguments


def _read_glm(cursor: Cursor, use: ToolUse) -> Calls:
    name, arguments = cursor.match(_NAME)[1], {}
    while cursor.accept("<arg_key>"):
        key = cursor.until("</arg_key>").strip()
        cursor.expect("<arg_value>")
        arguments[key] = typed_value(cursor.until("</arg_value>"), key, use.functions.get(name) or {})
    yield name, arguments


def _read_gemma(cursor: Cursor, use: ToolUse) -> Calls:
    cursor.expect("call:")
    name = cursor.match(_NAME)[1]
    cursor.expect("{")
    yield name, cursor.pairs(":", "}")


def _read_python(cursor: Cursor, use: ToolUse) -> Calls:
    name = cursor.match(_NAME)[1]
    cursor.expect("(")
    yield name, cursor.pairs("=", ")")


def _read_harmony(cursor: Cursor, use: ToolUse) -> Calls:
    name = cursor.match(_NAME)[1]
    cursor.until("<|message|>")
    yield name, cursor.json()


HERMES = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _read_json,
    inner_marks=PYTHON_TAG,
    first="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    last="\n</tool_call>",
)
HARMONY = CallFormat(
    "to=functions.",
    "<|call|>",
    _read_harmony,
    inner_marks="<|start|><|channel|><|constrain|><|message|><|end|><|return|>",
    call="NAME <|constrain|>json<|message|>ARGUMENTS",
)
_MISTRAL = CallFormat("[TOOL_CALLS]", "", _read_mistral, inner_marks="[ARGS][CALL_ID]")
_DEEPSEEK = CallFormat(
    _CALLS_BEGIN, _CALLS_END, _read_deepseek, inner_marks=_CALL_BEGIN + _SEP + _CALL_END, last=_CALLS_END
)
# Each format has a sign that tells it from the others that read the same blocks. The first that fits is used.
FORMATS = [
    ("", HERMES),
    ("", HERMES._replace(read=_read_qwen_tags, quotes=(_JSON_STRING, ("<parameter=", "</parameter>")))),
    (
        "",
        HERMES._replace(
            read=_read_glm,
            quotes=(_JSON_STRING, ("<arg_value>", "</arg_value>")),
            inner_marks="<arg_key></arg_key>",
        ),
    ),
    ("[ARGS]", _MISTRAL._replace(call="NAME[ARGS]ARGUMENTS", separator="[TOOL_CALLS]")),
    ("", _MISTRAL._replace(first="[", separator=", ", last="]")),
    (
        "```json",
        _DEEPSEEK._replace(
            call=f"{_CALL_BEGIN}function{_SEP}NAME\n```json\nARGUMENTS\n```{_CALL_END}", separator="\n"
        ),
    ),
    ("", _DEEPSEEK._replace(call=f"{_CALL_BEGIN}NAME{_SEP}ARGUMENTS{_CALL_END}")),
    (
        "",
        CallFormat(
            f"<{_DSML}calls>",
            f"</{_DSML}calls>",
            _read_dsml,
            quotes=(_JSON_STRING, (f"<{_DSML}parameter", f"</{_DSML}parameter>")),
            first="\n",
            separator="\n",
            last=f"\n</{_DSML}calls>",
        ),
    ),
    (
        "",
        CallFormat(
            "<|tool_call>",
            "<tool_call|>",
            _read_gemma,
            quotes=(_JSON_STRING, (GEMMA_QUOTE, GEMMA_QUOTE)),
            separator="<tool_call|><|tool_call>",
            last="<tool_call|>",
        ),
    ),
    (
        "",
        CallFormat(
            "<function_calls>",
            "</function_calls>",
            _read_python,
            quotes=(_JSON_STRING, ("'", "'", "\\\\", "\\'")),
            separator="\n",
            last="</function_calls>",
        ),
    ),
    ("", HARMONY),
]
