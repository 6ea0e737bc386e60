"""Renders a request's messages and tools with the model's chat template, and tokenizes the result."""

import inspect
import json
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from string import ascii_letters
from typing import Any

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request
from tailrace.wire.tools import read_tool_use
from tailrace_engine.frontend.chat.control_tokens import ControlTokens
from tailrace_engine.frontend.chat.conventions import (
    call_conventions,
    chat_template,
    effort_arguments,
    reads_content,
    reads_tools,
    with_reasoning_fields,
)
from tailrace_engine.frontend.chat.fallbacks import without_losses
from tailrace_engine.frontend.chat.messages import (
    LINE_BREAK,
    ImageParts,
    Message,
    read_message,
    refuse_tensors,
    text_part,
    with_lines_joined,
)
from tailrace_engine.frontend.errors import invalid, unsupported
from tailrace_engine.frontend.tokenizer import Tokenizer

_ALLOWED_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
_PROSE_FIELDS = ("content", "reasoning", "reasoning_content", "thinking")
# transformers passes a template only plain data, so this macro shadows its `strftime_now` with a table.
_CLOCK_MACRO = """\
{% macro strftime_now(format) %}
  {% for text in format.split("%%") %}
    {% set parts = text.split("%") %}
    {{- ("" if loop.first else "%") ~ parts[0] -}}
    {% for part in parts[1:] %}
      {% set width = 1 if part[:1] in arrival_directives else 2 %}
      {{- arrival_directives.get(part[:width], "%" ~ part[:width]) ~ part[width:] -}}
    {% endfor %}
  {% endfor %}
{% endmacro %}
"""
_HOW_TO_CALL = (
    '\nTo call a tool, reply with only this line of JSON: {"name": its name, "arguments": {its arguments}}'
    "\nIf no tool is needed, just answer."
)
_DIRECTIVES = [flag + letter for flag in ("", "-", "_", "0", "^") for letter in ascii_letters]


class ChatPrompt:
    """One request's chat. The constructor validates it.

    Without `takes_parts`, the template gets each message's content as one string.
    `verbatim` is for progress whose `input_rules` are 0: no message is rewritten, and nothing is escaped.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        arrival_ms: int,
        images: ImageParts | None = None,
        *,
        takes_parts: bool = False,
        verbatim: bool = False,
    ) -> None:
        self._tokenizer, self._pretrained = tokenizer, tokenizer.pretrained
        self._tools, self._takes_parts, self._verbatim = request.tools or None, takes_parts, verbatim
        template = chat_template(tokenizer, self._tools)
        self._takes_strings = not takes_parts or reads_content(tokenizer, template, as_parts=False)
        if not request.messages:
            raise invalid("messages is empty")
        refuse_tensors(request.tools, "tools")
        refuse_tensors(request.chat_template_kwargs, "chat_template_kwargs")
        self._arguments, self._clock = self._read_arguments(request), _stopped_clock(template, arrival_ms)
        self._arguments = effort_arguments(request.reasoning_effort, template) | self._arguments
        self._control = _control_tokens(tokenizer, template, self._takes_parts)
        self._separator = str(10**18 + secrets.randbelow(10**18))  # No template filter changes digits.
        messages = [
            read_message(each, f"messages[{n}]", images, verbatim) for n, each in enumerate(request.messages)
        ]
        if self._tools and not reads_tools(template):
            listing = _tools_as_text(
                request, messages, bool(call_conventions(tokenizer, template).written_call)
            )
            *before, last = messages[0]["content"]
            messages[0]["content"] = [*before, text_part(last["text"] + listing)]
        if not verbatim:
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
            messages = list(map(with_reasoning_fields, messages))
            if any(each.get("tool_calls") for each in messages):
                messages = list(map(call_conventions(tokenizer, template).apply, messages))
            messages = without_losses(messages, self._try_to_render)
        self._messages = messages

    def text(self) -> str:
        """The prompt with nothing escaped, which serves to estimate its length."""
        return self._render(self._messages)

    def escaped_text(self) -> str:
        """The prompt for `encode`, in which only the template's control tokens have their names whole."""
        if self._verbatim:
            return self.text()
        messages = [self._escaped(self._shaped(message)) for message in self._messages]
        tools, arguments = self._control.all_names.escape([self._tools, self._arguments], self._separator)
        inputs: list[Any] = [messages, tools, arguments]
        text = self._apply(*inputs)
        # A template that edits a string may form a name in it. Escaping every initial prevents that, but may
        # change what else the template does, so it is used only if a trial shows that the names differ.
        trial, names_in = self._control.escape_initials(inputs, "0"), self._control.all_names.pattern.findall
        if trial == inputs or names_in(self._apply(*trial)) == names_in(text):
            return text
        return self._apply(*self._control.escape_initials(inputs, self._separator))

    def encode(self, escaped_text: str) -> list[int]:
        if self._verbatim:
            return self._tokenizer.encode(escaped_text, "messages", add_special_tokens=False)
        return self._control.encode(escaped_text, self._separator)

    def _read_arguments(self, request: Request) -> dict[str, Any]:
        given = request.chat_template_kwargs or {}
        # The other arguments of `apply_chat_template` would let a request bring its own template.
        reserved = (
            inspect.signature(self._pretrained.apply_chat_template).parameters.keys() - _ALLOWED_ARGUMENTS
        )
        if refused := sorted(reserved & given.keys()):
            raise invalid(f"chat_template_kwargs may not set {refused[0]}")
        return {"add_generation_prompt": not given.get("continue_final_message"), **given}

    def _escaped(self, message: Message) -> Message:
        prose = _PROSE_FIELDS if message["role"] in ("system", "assistant") else ()
        escaped: Message = {}
        for key, value in message.items():
            names = self._control.turn_names if key in prose else self._control.all_names
            escaped |= names.escape({key: value}, self._separator)
        return escaped

    def _shaped(self, message: Message) -> Message:
        """Only the template of a model that reads images takes lists of parts."""
        # A template would take one empty part for some content, and Qwen3-VL's then adds a line break.
        if self._takes_parts and not (self._takes_strings and message["content"] == [text_part("")]):
            return with_lines_joined(message)
        return message | {"content": "\n".join(p["text"] for p in message["content"] if p is not LINE_BREAK)}

    def _try_to_render(self, messages: list[Message]) -> str | None:
        with suppress(RequestError):
            return self._render(messages)
        return None

    def _render(self, messages: list[Message]) -> str:
        return self._apply(list(map(self._shaped, messages)), self._tools, self._arguments)

    def _apply(self, messages: list[Message], tools: Any, arguments: dict[str, Any]) -> str:
        try:
            text: str = self._pretrained.apply_chat_template(
                messages, tools, tokenize=False, **arguments | self._clock
            )
        except Exception as error:  # A template is a program, and may raise anything.
            problem = str(error).replace(self._separator, "")[:200]
            raise invalid(f"the chat template refused messages: {problem}") from None
        # The JSON text of a call's arguments may spell half a surrogate pair, which becomes U+FFFD here.
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _stopped_clock(template: str, arrival_ms: int) -> dict[str, Any]:
    """Template arguments that stop its clock at the request's arrival, so every attempt renders alike."""
    if "strftime_now" not in template:
        return {}
    arrival = datetime.fromtimestamp(arrival_ms / 1000, UTC)
    directives = {directive: arrival.strftime(f"%{directive}") for directive in _DIRECTIVES}
    directives["s"] = str(arrival_ms // 1000)  # The C library's `%s` assumes the local time zone.
    return {"chat_template": _CLOCK_MACRO + template, "arrival_directives": directives}


def _tools_as_text(request: Request, messages: list[Message], has_call_format: bool) -> str:
    """A model that may choose to call is told how, unless it has a form of its own."""
    use, has_format = read_tool_use(request), request.sampling and request.sampling.structured_outputs
    if not (use or has_call_format or has_format or any(message.get("tool_calls") for message in messages)):
        raise unsupported("tools: this model's chat template has no place for them")
    chooses = use and not use.is_forced and not (has_format and request.tool_choice is None)
    how = _HOW_TO_CALL if chooses and not has_call_format else ""
    return f"\n\nTools: {json.dumps(request.tools, ensure_ascii=False, default=str)}{how}"


@lru_cache(16)
def _control_tokens(tokenizer: Tokenizer, template: str, takes_parts: bool) -> ControlTokens:
    def render(*turns: tuple[str, str]) -> str:
        messages = [
            {"role": role, "content": [text_part(text)] if takes_parts else text} for role, text in turns
        ]
        with suppress(Exception):  # A template may raise anything, as some do for a system message.
            return str(
                tokenizer.pretrained.apply_chat_template(messages, chat_template=template, tokenize=False)
            )
        return ""

    return ControlTokens(tokenizer, template, render)
