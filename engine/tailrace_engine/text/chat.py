"""A request's messages and tools, through the model's chat template."""

import inspect
import json
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import jinja2

from tailrace.errors import RequestError
from tailrace.messages import Request
from tailrace_engine.text.chat_fallbacks import without_losses
from tailrace_engine.text.chat_messages import (
    ImageParts,
    Message,
    read_message,
    refuse_tensors,
    text_part,
    with_text_content,
)
from tailrace_engine.text.control_tokens import ControlTokens, new_separator
from tailrace_engine.text.template_clock import stopped_clock
from tailrace_engine.text.tokenizer import Tokenizer

_OPEN_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
_PROSE_FIELDS = ("content", "reasoning", "reasoning_content", "thinking")


class Chat:
    """Making one checks the request.

    With `verbatim`, the messages reach the template as they are and the tokenizer reads the result as it is.
    That is how the prompt was made for progress whose `input_rules` are 0.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        arrival_ms: int,
        images: ImageParts | None = None,
        *,
        verbatim: bool = False,
    ) -> None:
        self._tokenizer, self._pretrained = tokenizer, tokenizer.pretrained
        self._tools, self._takes_parts, self._verbatim = request.tools or None, images is not None, verbatim
        template = self._template()
        if not request.messages:
            raise RequestError("invalid_request", "messages is empty")
        if request.tool_choice not in (None, "auto", "none"):
            raise RequestError(
                "unsupported", "tool_choice must be auto or none; to force a call, use a JSON Schema"
            )
        refuse_tensors(request.tools, "tools")
        refuse_tensors(request.chat_template_kwargs, "chat_template_kwargs")
        self._arguments, self._clock = self._read_arguments(request), stopped_clock(template, arrival_ms)
        self._control = _control_tokens(tokenizer, template, self._takes_parts)
        self._separator = new_separator()
        messages = [
            read_message(each, f"messages[{n}]", images, verbatim) for n, each in enumerate(request.messages)
        ]
        if self._tools and not _reads_tools(template):
            listing = _tools_as_text(request, messages)
            *before, last = messages[0]["content"]
            after = [last, text_part(listing)] if images else [text_part(last["text"] + listing)]
            messages[0]["content"] = before + after
        if not verbatim:
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
            messages = without_losses(messages, self._try_to_render)
        self._messages = messages

    def text(self) -> str:
        """The prompt as it reads, which is enough to judge its length."""
        return self._render(self._messages, self._tools, self._arguments)

    def escaped_text(self) -> str:
        """The prompt for `encode`, in which only the template's control tokens have their names whole."""
        if self._verbatim:
            return self.text()
        messages = [self._escaped(self._shaped(message)) for message in self._messages]
        tools, arguments = self._control.everywhere.escape([self._tools, self._arguments], self._separator)
        inputs: list[Any] = [messages, tools, arguments]
        text = self._apply(*inputs)
        # A template that edits a string may form a name in it. Escaping every initial prevents that, but may
        # change what else the template does, so it is used only if a trial shows that the names differ.
        trial, names_in = self._control.escape_initials(inputs, "0"), self._control.everywhere.pattern.findall
        if trial == inputs or names_in(self._apply(*trial)) == names_in(text):
            return text
        return self._apply(*self._control.escape_initials(inputs, self._separator))

    def encode(self, escaped_text: str) -> list[int]:
        if self._verbatim:
            return self._tokenizer.encode(escaped_text, "messages", add_special_tokens=False)
        return self._control.encode(escaped_text, self._separator)

    def token_ids(self) -> list[int]:
        if self._verbatim:
            messages = list(map(self._shaped, self._messages))
            arguments = self._arguments | self._clock | {"return_dict": False}
            return list(self._pretrained.apply_chat_template(messages, self._tools, **arguments))
        return self.encode(self.escaped_text())

    def _template(self) -> str:
        """A model may have several by name, and another one for requests with tools."""
        with suppress(ValueError):
            if template := self._pretrained.get_chat_template(tools=self._tools):
                return str(template)
        raise RequestError("unsupported", "this model has no chat template: send prompt in place of messages")

    def _read_arguments(self, request: Request) -> dict[str, Any]:
        given = request.chat_template_kwargs or {}
        # The rest of the method's own arguments would let a request bring its own template.
        closed = inspect.signature(self._pretrained.apply_chat_template).parameters.keys() - _OPEN_ARGUMENTS
        if refused := sorted(closed & given.keys()):
            raise RequestError("invalid_request", f"chat_template_kwargs may not set {refused[0]}")
        return {"add_generation_prompt": not given.get("continue_final_message"), **given}

    def _escaped(self, message: Message) -> Message:
        prose = _PROSE_FIELDS if message["role"] in ("system", "assistant") else ()
        escaped: Message = {}
        for key, value in message.items():
            names = self._control.of_turns if key in prose else self._control.everywhere
            escaped |= names.escape({key: value}, self._separator)
        return escaped

    def _shaped(self, message: Message) -> Message:
        return message if self._takes_parts else with_text_content(message)

    def _try_to_render(self, messages: list[Message]) -> str | None:
        with suppress(RequestError):
            return self._render(messages, self._tools, self._arguments)
        return None

    def _render(self, messages: list[Message], tools: Any, arguments: dict[str, Any]) -> str:
        return self._apply(list(map(self._shaped, messages)), tools, arguments)

    def _apply(self, messages: list[Message], tools: Any, arguments: dict[str, Any]) -> str:
        try:
            text: str = self._pretrained.apply_chat_template(
                messages, tools, tokenize=False, **arguments | self._clock
            )
        except Exception as error:  # a template is a program, and may raise anything
            problem = str(error).replace(self._separator, "")[:200]
            raise RequestError("invalid_request", f"the chat template refused messages: {problem}") from None
        # The JSON text of a call's arguments may spell half a surrogate pair, which becomes U+FFFD here.
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _tools_as_text(request: Request, messages: list[Message]) -> str:
    """The model can only write a call if a constraint gives it the form, or earlier calls show it."""
    is_forced = request.tool_choice != "auto" and request.sampling and request.sampling.structured_outputs
    if not is_forced and not any(message.get("tool_calls") for message in messages):
        raise RequestError("unsupported", "tools: this model's chat template has no place for them")
    return f"\n\nTools: {json.dumps(request.tools, ensure_ascii=False, default=str)}"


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


@cache
def _reads_tools(template: str) -> bool:
    """The variable counts. The word in a text or a comment does not, nor does `message.tools`."""
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError:
        return True  # rendering will say what is wrong
    return any(
        token == ("name", "tools") and before != ("operator", ".") for before, token in pairwise(tokens)
    )
