"""A chat's tools and tool choice. The worker holds and parses the calls; here they are only checked."""

from hashlib import sha256
from typing import Any

from tailrace.api.errors import FieldError
from tailrace.api.fields import convert
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request
from tailrace.wire.tools import Tool, read_tool_use


def set_tools(
    request: Request, tools: list[dict[str, Any]], choice: str | dict[str, Any], parallel: bool
) -> None:
    """Takes them in the form of chat completions. If none can be called, the model is not shown any."""
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise FieldError("tools", "may only be of type function", "unsupported")
    if len({tool.function.name for tool in convert("tools", tools, list[Tool])}) < len(tools):
        raise FieldError("tools", "has two functions of the same name")
    try:
        use = read_tool_use(Request(tools=tools, tool_choice=choice))
    except RequestError as error:
        raise FieldError("tool_choice", error.message.removeprefix("tool_choice "), error.code) from None
    if use is None:
        return
    if request.sampling and (constraint := request.sampling.structured_outputs) and constraint.grammar:
        raise FieldError("tools", "cannot be used with a grammar, unless tool_choice is none", "unsupported")
    # `parallel_tool_calls` is always sent, so a worker that parses no calls refuses the request. One that
    # does repeats the field in the result, by which a reader tells that the calls have been parsed.
    request.tools, request.tool_choice, request.parallel_tool_calls = tools, choice, parallel


def tool_call_id(call_id: str, choice_index: int, index: int) -> str:
    """The id is not random, so that a durable stream is the same when it is replayed."""
    return f"call_{sha256(f'{call_id} {choice_index} {index}'.encode()).hexdigest()[:24]}"
