"""The tools of a chat body, and which of them may or must be called."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tailrace.messages import Request, Sampling, StructuredOutputs
from tailrace.openai_format.failures import FieldError
from tailrace.openai_format.fields import Fields, convert
from tailrace.openai_format.tool_grammars import forced_calls, text_with_calls
from tailrace.safe_text import excerpt


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    function: _Function


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], msgspec.Meta(min_length=1)]


class _AllowedChoice(msgspec.Struct):
    allowed_tools: _AllowedTools


class _Choice(NamedTuple):
    """`names` are the functions that may be called."""

    mode: str  # none, auto, required or named
    names: list[str]


@dataclass(frozen=True)
class ToolUse:
    """How to find calls in the output."""

    names: frozenset[str]
    forced: bool
    parallel: bool
    strict_names: frozenset[str] = frozenset()


def read_tools(fields: Fields, request: Request, sampling: Sampling) -> ToolUse | None:
    """Also puts the tools in `request`, and their grammar in `sampling`."""
    tools = fields.take("tools", list[dict[str, Any]], [])
    functions = _functions(tools)
    mode, names = _choice(fields.take("tool_choice", str | dict[str, Any], "auto"), list(functions))
    parallel = fields.take("parallel_tool_calls", bool, True) and mode != "named"
    if mode == "none" or (mode == "auto" and not names):
        return None
    if not tools:
        raise FieldError("tool_choice", "needs tools, and there are none")
    if unknown := [name for name in names if name not in functions]:
        raise FieldError("tool_choice", f"names '{excerpt(unknown[0])}', which is not in tools")
    if sampling.structured_outputs is not None:
        problem = "cannot be used with response_format or structured_outputs, unless tool_choice is none"
        raise FieldError("tools", problem, "unsupported")
    request.tools = tools

    if mode != "auto":
        schemas = {name: functions[name].parameters for name in names}
        strict_names = {name for name in names if functions[name].strict}
        sampling.structured_outputs = StructuredOutputs(grammar=forced_calls(schemas, parallel, strict_names))
        return ToolUse(frozenset(names), forced=True, parallel=parallel)

    request.tool_choice = "auto"
    if schemas := {name: functions[name].parameters for name in names if functions[name].strict}:
        sampling.structured_outputs = StructuredOutputs(grammar=text_with_calls(schemas))
    # In some tokenizers the marks around a call are special. And the parser must read what a grammar read.
    if sampling.skip_special_tokens is None or schemas:
        sampling.skip_special_tokens = False
    return ToolUse(frozenset(names), forced=False, parallel=parallel, strict_names=frozenset(schemas))


def _functions(tools: list[dict[str, Any]]) -> dict[str, _Function]:
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise FieldError("tools", "may only be of type function", "unsupported")
    functions = {tool.function.name: tool.function for tool in convert("tools", tools, list[_Tool])}
    if len(functions) < len(tools):
        raise FieldError("tools", "has two functions of the same name")
    return functions


def _choice(given: str | dict[str, Any], all_names: list[str]) -> _Choice:
    if isinstance(given, str):
        if given not in ("none", "auto", "required"):
            problem = f"must be none, auto, required or a named function, not '{excerpt(given)}'"
            raise FieldError("tool_choice", problem)
        return _Choice(given, all_names)
    match given.get("type", "function"):
        case "function":
            return _Choice("named", [convert("tool_choice", given, _Tool).function.name])
        case "allowed_tools":
            allowed = convert("tool_choice", given, _AllowedChoice).allowed_tools
            return _Choice(allowed.mode, [tool.function.name for tool in allowed.tools])
    raise FieldError("tool_choice", "may only be of type function or allowed_tools", "unsupported")
