"""Checks messages in OpenAI's chat form, and gives them the form that a chat template reads."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from tailrace.safe_text import excerpt
from tailrace.wire.messages import Request
from tailrace.wire.tensors import as_numpy
from tailrace_engine.checkpoint.vision.families import NO_IMAGES
from tailrace_engine.frontend.errors import invalid, unsupported

LINE_BREAK = {"type": "text", "text": "\n"}  # This part is dropped where parts are joined with line breaks.
Message = dict[str, Any]
ImageParts = Callable[[dict[str, Any], str], list[dict[str, str]]]
"""Takes an image or video part and its field's name, and returns the parts that the template gets for it."""


def has_images(request: Request) -> bool:
    """A video's frames count as images."""
    contents = (message.get("content") for message in request.messages or ())
    return any(_is_image(part) for content in contents if isinstance(content, list) for part in content)


def count_items(message: Message) -> int:
    """The number of parts and calls in a message that has not been checked yet, and at least one."""
    lists = (message.get("content"), message.get("tool_calls"))
    return max(1, sum(len(items) for items in lists if isinstance(items, list)))


def read_message(message: Message, field: str, images: ImageParts | None, verbatim: bool) -> Message:
    """The message with a list of parts as its content.

    With `verbatim`, the fields other than `content` and `tool_calls` are left to the template.
    """
    if not isinstance(message.get("role"), str):
        raise invalid(f"{field}.role must be a string")
    refuse_tensors({key: value for key, value in message.items() if key != "content"}, field)
    extras = {} if verbatim else message
    if unread := next(filter(extras.get, ("audio", "images")), None):
        raise unsupported(f"{field}.{unread} is not read: send it as a part of content")
    content, calls, refusal = message.get("content"), message.get("tool_calls"), extras.get("refusal")
    if not calls and extras.get("function_call"):  # This is OpenAI's older form of a call.
        calls = [{"type": "function", "function": message["function_call"]}]
    may_be_empty = calls or message["role"] == "assistant"
    if isinstance(content, str) or (content is None and may_be_empty):
        content = [text_part(content)] if content else []
    elif not isinstance(content, list):
        raise invalid(f"{field}.content must be a string or a list of parts")
    parts = []
    for number, part in enumerate(content):
        name = f"{field}.content[{number}]"
        parts += images(part, name) if images and _is_image(part) else [text_part(_part_text(part, name))]
    if refusal and isinstance(refusal, str):
        parts.append(text_part(refusal))
    message = message | {"content": parts or [text_part("")]}
    if calls:
        message["tool_calls"] = _with_parsed_arguments(calls, f"{field}.tool_calls")
    return message


def refuse_image(reason: str, part: object, field: str) -> NoReturn:
    raise unsupported(f"{field}: {reason}; send only parts of type text")


def with_lines_joined(message: Message) -> Message:
    """Some templates trim each part, which would lose a line break that is a part of its own."""
    runs: list[list[dict[str, str]]] = []
    follows_break = False
    for part in message["content"]:
        if (follows_break or part is LINE_BREAK) and "text" in part and runs and "text" in runs[-1][0]:
            runs[-1].append(part)
        else:
            runs.append([part])
        follows_break = part is LINE_BREAK
    parts = [text_part("".join(part["text"] for part in run)) if len(run) > 1 else run[0] for run in runs]
    return message | {"content": parts}


def refuse_tensors(value: object, field: str) -> None:
    """The wire format allows a tensor anywhere, but a template would print only the name of its type."""
    if (path := _path_to_tensor(value)) is not None:
        place = excerpt(field + path, 200)
        raise invalid(f"{place} is a tensor, which only an image or a video may be")


def _path_to_tensor(value: object) -> str | None:
    if isinstance(value, dict):
        for key, item in value.items():
            if (rest := _path_to_tensor(item)) is not None:
                return f".{key}{rest}"
    elif isinstance(value, list):
        for number, item in enumerate(value):
            if (rest := _path_to_tensor(item)) is not None:
                return f"[{number}]{rest}"
    return "" if isinstance(as_numpy(value), np.ndarray) else None


def _is_image(part: object) -> bool:
    return (
        isinstance(part, dict)
        and isinstance(part.get("type"), str)
        and part["type"] in ("image", "image_url", "video", "video_url")
    )


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _part_text(part: object, field: str) -> str:
    if _is_image(part):
        refuse_image(NO_IMAGES, part, field)
    if isinstance(part, dict) and str(part.get("type")) == "refusal":
        part = {"text": part.get("refusal")}
    if isinstance(part, dict) and str(part.get("type", "text")) != "text":
        raise unsupported(f"{field}: a part's type must be text, image_url, image, video_url or video")
    if not isinstance(part, dict) or not isinstance(text := part.get("text"), str):
        raise invalid(f'{field} must be {{"type": "text", "text": a string}}')
    return text


def _with_parsed_arguments(calls: Any, field: str) -> list[dict[str, Any]]:
    """OpenAI writes a call's arguments as JSON text, and templates want the object."""
    parsed = []
    try:
        for call in calls:
            arguments = call["function"].get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(RecursionError, ValueError):  # A call that was cut short stays as it is.
                    arguments = json.loads(arguments)
            parsed.append(call | {"function": call["function"] | {"arguments": arguments}})
    except (AttributeError, KeyError, TypeError):
        raise invalid(f"{field} must list calls that each have a function") from None
    return parsed
