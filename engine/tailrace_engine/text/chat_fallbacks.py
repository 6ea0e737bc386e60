"""Rewrites the parts of a conversation that a chat template would drop, so that they reach the model as text.

Messages here have lists of parts as their content.
"""

import json
import re
from collections.abc import Callable
from itertools import combinations, count
from typing import Any

from tailrace.errors import RequestError
from tailrace_engine.text.chat_messages import LINE_BREAK, Message, text_part

_TAG = re.compile(r"tag[0-9]+x")
_MADE_USER = "made_user"


def without_losses(messages: list[Message], render: Callable[[list[Message]], str | None]) -> list[Message]:
    """The conversation with the fewest rewrites that `render` shows whole. It gives None for a refusal."""
    if all(
        message["role"] in ("user", "assistant") and not message.get("tool_calls") for message in messages
    ):
        return messages
    is_whole = _shows_all(messages, render)
    if is_whole or (is_whole is None and render(messages) is not None):
        return messages
    rewrites = [rewrite for rewrite in _REWRITES if rewrite(messages) != messages]
    for chosen in (chosen for size in range(len(rewrites)) for chosen in combinations(rewrites, size + 1)):
        rewritten = messages
        for rewrite in chosen:
            rewritten = rewrite(rewritten)
        if _shows_all(rewritten := _with_user_turns_joined(rewritten), render):
            return rewritten
    if is_whole is None:
        return messages  # The template's own refusal says more than ours could.
    raise RequestError("unsupported", "this model's chat template leaves out some of messages")


def _shows_all(messages: list[Message], render: Callable[[list[Message]], str | None]) -> bool | None:
    """Render the conversation with a numbered tag in place of each text, and look for the tags."""
    numbers = count()

    def tag() -> str:
        return f"tag{next(numbers)}x"

    def tagged_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = {"value": tag()} if isinstance(call["function"]["arguments"], dict) else tag()
        return call | {"function": call["function"] | {"name": tag(), "arguments": arguments}}

    tagged = []
    for message in messages:
        parts = [text_part(tag()) if _is_visible(part) else part for part in message["content"]]
        tagged.append(message | {"content": parts})
        if message.get("tool_calls"):
            tagged[-1]["tool_calls"] = list(map(tagged_call, message["tool_calls"]))
    if (text := render(tagged)) is None:
        return None
    return {f"tag{number}x" for number in range(next(numbers))} <= set(_TAG.findall(text))


def _text_before_calls(messages: list[Message]) -> list[Message]:
    """Some templates show a turn's calls in place of its text."""
    rewritten = []
    for message in messages:
        if message.get("tool_calls") and _has_content(message):
            rewritten.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": [text_part("")]}
        rewritten.append(message)
    return rewritten


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Each call becomes a line in the form that a forced call has."""
    rewritten = []
    for message in map(dict, messages):
        if message.get("tool_calls"):
            calls = message.pop("tool_calls")
            functions = ({key: call["function"].get(key) for key in ("name", "arguments")} for call in calls)
            lines = "\n".join(json.dumps(each, ensure_ascii=False, default=str) for each in functions)
            before = [*message["content"], LINE_BREAK] if _has_content(message) else []
            message["content"] = [*before, text_part(lines)]
        rewritten.append(message)
    return rewritten


def _results_as_user(messages: list[Message]) -> list[Message]:
    """Each result names its function, since results need not come in the order of the calls."""
    rewritten, names = [], {}
    for message in messages:
        for call in message.get("tool_calls") or ():
            names[str(call.get("id"))] = call["function"].get("name")
        if message["role"] == "tool":
            name = message.get("name") or names.get(str(message.get("tool_call_id"))) or "a tool"
            message = _as_user(message, f"Result of {name}:")
        rewritten.append(message)
    return rewritten


def _other_roles_as_user(messages: list[Message]) -> list[Message]:
    """These are the roles that few templates know, and system messages after the first."""
    return [
        message
        if message["role"] in ("user", "assistant", "tool") or (number, message["role"]) == (0, "system")
        else _as_user(message, f"{message['role'].capitalize()}:")
        for number, message in enumerate(messages)
    ]


def _system_as_user(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    return [first | {"role": "user", _MADE_USER: True}, *rest] if first["role"] == "system" else messages


_REWRITES = _text_before_calls, _results_as_user, _calls_as_text, _other_roles_as_user, _system_as_user


def _as_user(message: Message, heading: str) -> Message:
    parts = [text_part(heading), LINE_BREAK, *message["content"]]
    return message | {"role": "user", "content": parts, _MADE_USER: True}


def _with_user_turns_joined(messages: list[Message]) -> list[Message]:
    """Many templates insist that the user and the assistant take turns."""
    joined: list[Message] = []
    follows_made_user = False
    for message in map(dict, messages):
        is_made = message.pop(_MADE_USER, False)
        follows_user = bool(joined) and joined[-1]["role"] == message["role"] == "user"
        if follows_user and (is_made or follows_made_user) and not message.get("tool_calls"):
            joined[-1]["content"] += [LINE_BREAK, *message["content"]]
        else:
            joined.append(message | {"content": list(message["content"])})
        follows_made_user = is_made
    return joined


def _is_visible(part: dict[str, str]) -> bool:
    return part is not LINE_BREAK and bool(part.get("text"))


def _has_content(message: Message) -> bool:
    return any(part.get("text") != "" for part in message["content"])
