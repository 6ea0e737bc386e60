"""The items of a conversation: their ids, their one stored form, and the chat that they make."""

import re
from typing import Any, Literal

import msgspec

from tailrace.api.blocks import (
    chat_content,
    chat_tool_call,
    image_part,
    unpack_reasoning,
    unsupported_type,
)
from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import convert
from tailrace.api.image_urls import ImageUrl, check_image_source, is_http_url

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24}|[0-9a-f]{48})_i?[0-9]+")


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Json]


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(msgspec.Struct):
    call_id: str
    output: str | list[Json]


class _Text(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct):
    summary: list[_Text] | None = None
    content: list[_Text] | None = None
    encrypted_content: str | None = None


def item_id(kind: str, response_id: str, place: int | str) -> str:
    """An item's id names its response, so that a reference needs no index."""
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{place}"


def response_id_of(item_id: str) -> str | None:
    return f"resp_{match[1]}" if (match := _ITEM_ID.fullmatch(item_id)) else None


def output_text(text: str, logprobs: list[Json] | None = None) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs or []}


def parse_item(given: Json, field: str, urls: list[ImageUrl]) -> Json:
    """The item in the form in which it is listed. Its `id` is None if the caller gave none.

    The images that it gives by URL are added to `urls`.
    """
    kind = given.get("type") or ("message" if "role" in given or "id" not in given else "item_reference")
    item: Json = {"id": convert(f"{field}.id", given.get("id"), str | None), "type": kind}
    match kind:
        case "message":
            message = convert(field, given, _Message)
            content = _parse_content(message.content, f"{field}.content", urls, message.role == "assistant")
            item |= {"role": message.role, "content": content}
        case "function_call":
            item |= msgspec.structs.asdict(convert(field, given, _FunctionCall))
        case "function_call_output":
            result = convert(field, given, _FunctionOutput)
            if not isinstance(output := result.output, str):
                output = _parse_content(output, f"{field}.output", urls, is_reply=False)
            item |= {"call_id": result.call_id, "output": output}
        case "reasoning":
            reasoning = convert(field, given, _Reasoning)
            text = unpack_reasoning(reasoning.encrypted_content, f"{field}.encrypted_content")
            text = text or "".join(part.text for part in reasoning.content or ())
            item["summary"] = [{"type": "summary_text", "text": p.text} for p in reasoning.summary or ()]
            item["content"] = [{"type": "reasoning_text", "text": text}] if text else []
        case "item_reference":
            if item["id"] is None:
                raise FieldError(f"{field}.id", "is required")
        case _:
            raise unsupported_type(field, kind, f"{', '.join(_PREFIXES)} or item_reference")
    return item | {"status": "completed"}


def _parse_content(content: str | list[Json], field: str, urls: list[ImageUrl], is_reply: bool) -> list[Json]:
    given: list[Json] = [{"text": content}] if isinstance(content, str) else content
    parts = []
    for index, part in enumerate(given):
        place, kind = f"{field}[{index}]", part.get("type", "input_text")
        if kind in ("input_text", "output_text", "text", "refusal"):
            name = "refusal" if kind == "refusal" else "text"
            text = convert(f"{place}.{name}", part.get(name), str)
            parts.append(output_text(text) if is_reply else {"type": "input_text", "text": text})
        elif kind == "input_image" and not is_reply:
            url = convert(f"{place}.image_url", part.get("image_url") or "", str)
            check_image_source(url, f"{place}.image_url")
            parts.append({"type": "input_image", "image_url": url, "detail": "auto"})
            if is_http_url(url):
                urls.append(ImageUrl(f"{place}.image_url", parts[-1], "image_url"))
        else:
            raise unsupported_type(place, kind, "output_text" if is_reply else "input_text or input_image")
    return parts


def as_messages(items: list[Json]) -> list[Json]:
    """A reply's reasoning, text and calls are several items, and become one assistant's message again."""
    messages: list[Json] = []  # Until the end, a reply has its texts as lists of pieces, none of them empty.

    def reply(*unless_it_has: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        if item["type"] == "reasoning":
            if text := _joined(item["content"]) or _joined(item["summary"], "\n\n"):
                reply("content", "tool_calls").setdefault("reasoning", []).append(text)
        elif item["type"] == "function_call":
            call = chat_tool_call(item["call_id"], item["name"], item["arguments"])
            reply().setdefault("tool_calls", []).append(call)
        elif item["type"] == "function_call_output":
            content = _chat_content(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        elif item["role"] == "assistant":
            # Text that follows a call belongs to the same turn, since the call's result must come next.
            has_calls = bool(messages and messages[-1].get("tool_calls"))
            message = reply() if has_calls else reply("content")
            message["content"] += (part["text"] for part in item["content"] if part["text"])
        else:
            role = "user" if item["role"] == "user" else "system"
            messages.append({"role": role, "content": _chat_content(item["content"])})
    for message in messages:
        if message["role"] == "assistant":
            message |= {name: "".join(message[name]) for name in ("content", "reasoning") if name in message}
    return messages


def _joined(parts: list[Json], separator: str = "") -> str:
    return separator.join(part["text"] for part in parts)


def _chat_content(content: str | list[Json]) -> Any:
    if isinstance(content, str):
        return content
    return chat_content(
        [
            {"type": "text", "text": part["text"]} if "text" in part else image_part(part["image_url"])
            for part in content
        ]
    )
