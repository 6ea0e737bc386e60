"""Reads a request's `tools` and `tool_choice`, which have OpenAI's form."""

from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request

T = TypeVar("T")
FunctionName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]


class Function(msgspec.Struct):
    name: FunctionName
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    function: Function


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], msgspec.Meta(min_length=1)]


class _AllowedChoice(msgspec.Struct):
    allowed_tools: _AllowedTools


class ToolUse(NamedTuple):
    functions: dict[str, dict[str, Any] | None]  # the parameters of each function that may be called
    strict_names: frozenset[str] = frozenset()
    is_forced: bool = False
    parallel: bool = True


def read_tool_use(request: Request) -> ToolUse | None:
    """None if no function can be called. A tool that is no function is only shown to the model."""
    functions = {}
    for tool in request.tools or ():
        with suppress(msgspec.ValidationError, UnicodeError):
            function = msgspec.convert(tool.get("function", tool), Function)
            functions[function.name] = function
    mode, names = _read_choice(
        "auto" if request.tool_choice is None else request.tool_choice, list(functions)
    )
    if mode == "none" or (mode == "auto" and not names):
        return None
    if not functions:
        raise _invalid("needs tools, and there are none")
    if unknown := [name for name in names if name not in functions]:
        raise _invalid(f"names '{excerpt(unknown[0])}', which is not in tools")
    return ToolUse(
        {name: functions[name].parameters for name in names},
        frozenset(name for name in names if functions[name].strict),
        is_forced=mode != "auto",
        parallel=request.parallel_tool_calls is not False and mode != "named",
    )


def _read_choice(given: str | dict[str, Any], all_names: list[str]) -> tuple[str, list[str]]:
    """The mode, which is none, auto, required or named, and the functions that may be called."""
    if isinstance(given, str):
        if given not in ("none", "auto", "required"):
            raise _invalid(f"must be none, auto, required or a named function, not '{excerpt(given)}'")
        return given, all_names
    match given.get("type", "function"):
        case "function":
            return "named", [_convert(given, Tool).function.name]
        case "allowed_tools":
            allowed = _convert(given, _AllowedChoice).allowed_tools
            return allowed.mode, [tool.function.name for tool in allowed.tools]
    raise RequestError("unsupported", "tool_choice may only be of type function or allowed_tools")


def _convert(choice: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(choice, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _invalid(f"is not valid: {excerpt(str(error), 200)}".replace("`$", "`tool_choice")) from None


def _invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", f"tool_choice {problem}")
