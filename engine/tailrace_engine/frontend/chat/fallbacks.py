"""Rewrites the parts of a conversation that a chat template would drop, so that they reach the model as text.

Messages here have lists of parts as their content.
"""

import json
import re
from collections.abc import Callable
from itertools import combinations, count, groupby
from typing import Any

from tailrace_engine.frontend.chat.messages import LINE_BREAK, Message, text_part
from tailrace_engine.frontend.errors import unsupported

_TAG = re.compile(r"tag[0-9]+x")
_MADE_USER = "made_user"  # This key marks a user turn that a rewrite made.


def without_losses(messages: list[Message], render: Callable[[list[Message]], str | None]) -> list[Message]:
    """Apply the fewest rewrites with which `render` shows every message. `render` gives None to refuse."""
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
    raise unsupported("this model's chat template leaves out some of messages")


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


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama's and gpt-oss's templates take one call in a turn, so each later call goes before its result."""
    rewritten: list[Message] = []
    waiting: list[dict[str, Any]] = []

    def add_turns(calls: list[dict[str, Any]]) -> None:
        rewritten.extend({"role": "assistant", "content": [text_part("")], "tool_calls": [c]} for c in calls)

    for message in _results_in_order(messages):
        if message["role"] != "tool":
            add_turns(waiting)
            waiting = []
        elif waiting and rewritten[-1]["role"] == "tool":
            add_turns([waiting.pop(0)])
        if len(calls := message.get("tool_calls") or ()) > 1:
            message, waiting = message | {"tool_calls": calls[:1]}, list(calls[1:])
        rewritten.append(message)
    add_turns(waiting)
    return rewritten


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of results into the order of their calls."""
    ordered: list[Message] = []
    places: dict[str, int] = {}
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        if is_result:
            turns.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        else:
            places = {str(call.get("id")): n for n, call in enumerate(turns[-1].get("tool_calls") or ())}
        ordered += turns
    return ordered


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
    """Few templates take a role beyond the usual four, or a system message after the first."""
    return [
        message
        if message["role"] in ("user", "assistant", "tool") or (number, message["role"]) == (0, "system")
        else _as_user(message, f"{message['role'].capitalize()}:")
        for number, message in enumerate(messages)
    ]


def _system_as_user(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    return [first | {"role": "user", _MADE_USER: True}, *rest] if first["role"] == "system" else messages


_REWRITES = (
    _one_call_a_turn,
    _text_before_calls,
    _results_as_user,
    _calls_as_text,
    _other_roles_as_user,
    _system_as_user,
)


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
