"""What a chat template expects of calls and of reasoning settings, as found by reading and trying it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from itertools import pairwise, product
from typing import Any, NamedTuple, get_args

import jinja2

from tailrace.wire.messages import ReasoningEffort
from tailrace_engine.frontend.chat.messages import Message, text_part
from tailrace_engine.frontend.errors import unsupported
from tailrace_engine.frontend.tokenizer import Tokenizer

PROBE_FUNCTION, PROBE_ARGUMENTS = "probe_function", {"key": "probe value"}
_PROBE_QUESTION = "probe question"
_REASONING_FIELDS = "reasoning", "reasoning_content", "thinking"
_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def chat_template(tokenizer: Tokenizer, tools: list[dict[str, Any]] | None) -> str:
    """A model may have several named templates, with a separate one for requests with tools."""
    with suppress(ValueError):
        if template := tokenizer.pretrained.get_chat_template(tools=tools or None):
            return str(template)
    raise unsupported("this model has no chat template: send prompt in place of messages")


@cache
def reads_tools(template: str) -> bool:
    """Whether the template uses the variable `tools`, as opposed to the word, or `message.tools`."""
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError:
        return True  # Rendering will report the syntax error.
    return any(
        token == ("name", "tools") and before != ("operator", ".") for before, token in pairwise(tokens)
    )


@lru_cache(16)
def reads_content(tokenizer: Tokenizer, template: str, *, as_parts: bool) -> bool:
    """Whether the template shows a message's text when its content is a list of parts, or else a string."""
    content = [text_part(_PROBE_QUESTION)] if as_parts else _PROBE_QUESTION
    with suppress(Exception):  # A template is a program, and may raise anything.
        text = tokenizer.pretrained.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=template, tokenize=False
        )
        return _PROBE_QUESTION in text and repr(_PROBE_QUESTION) not in text
    return False


class CallConventions(NamedTuple):
    has_short_ids: bool = False  # Mistral's templates insist on nine letters or digits.
    has_text_arguments: bool = False  # DeepSeek's take JSON text, where the others take the object.
    written_call: str = ""  # the turn in which the template writes the probe call, if it writes calls

    def apply(self, message: Message) -> Message:
        if self.has_short_ids and "tool_call_id" in message:
            message = message | {"tool_call_id": _short_id(message["tool_call_id"])}
        if message.get("tool_calls"):
            message = message | {"tool_calls": list(map(self._call, message["tool_calls"]))}
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.has_short_ids:
            call = call | {"id": _short_id(call.get("id"))}
        if self.has_text_arguments and not isinstance(arguments := call["function"]["arguments"], str):
            text = json.dumps(arguments, ensure_ascii=False, default=str)
            call = call | {"function": call["function"] | {"arguments": text}}
        return call


def _short_id(given: object) -> str:
    text = str(given)
    return text if _SHORT_ID.fullmatch(text) else sha256(text.encode(errors="replace")).hexdigest()[:9]


@lru_cache(16)
def call_conventions(tokenizer: Tokenizer, template: str) -> CallConventions:
    """The fewest changes with which the template writes a call."""
    properties = {"key": {"type": "string", "description": "a"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": PROBE_FUNCTION, "description": "a", "parameters": parameters}
    called = {"name": PROBE_FUNCTION, "arguments": PROBE_ARGUMENTS}
    calls = [{"id": "call_0123456789", "type": "function", "function": called}]
    shapes: list[Callable[[str], Any]] = [str, lambda text: [text_part(text)]]
    for shape, has_text_arguments, has_short_ids in product(shapes, (False, True), (False, True)):
        conventions = CallConventions(has_short_ids, has_text_arguments)
        reply = conventions.apply({"role": "assistant", "content": shape(""), "tool_calls": calls})
        with suppress(Exception):  # A template is a program, and may raise anything.
            text = tokenizer.pretrained.apply_chat_template(
                [{"role": "user", "content": shape(_PROBE_QUESTION)}, reply],
                [{"type": "function", "function": function}],
                chat_template=template,
                tokenize=False,
            )
            if PROBE_ARGUMENTS["key"] in (turn := text.rpartition(_PROBE_QUESTION)[2]):
                return conventions._replace(written_call=turn)
    return CallConventions()


def with_reasoning_fields(message: Message) -> Message:
    """Clients and templates have three names for an assistant's reasoning, so it is given under each."""
    text = next((value for name in _REASONING_FIELDS if (value := message.get(name))), None)
    if message["role"] != "assistant" or not isinstance(text, str):
        return message
    return message | {name: message.get(name) or text for name in _REASONING_FIELDS}


def effort_arguments(effort: str | None, template: str) -> dict[str, Any]:
    """The template variables that turn thinking on or off, and the nearest level that the template names."""
    if effort is None:
        return {}
    arguments: dict[str, Any] = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    named = [level for level in _EFFORTS if f'"{level}"' in template or f"'{level}'" in template]
    levels = named if len(named) > 1 else ["low", "medium", "high"]
    levels = [level for level in levels if level != "none" or effort == "none"]
    wanted = _EFFORTS.index(effort)
    nearest = min(reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - wanted))
    return arguments | {"reasoning_effort": nearest}
