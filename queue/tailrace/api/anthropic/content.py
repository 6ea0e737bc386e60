"""Turn Anthropic's messages, which hold blocks, into those of a chat."""

from typing import Literal

import msgspec

from tailrace.api.blocks import chat_content, chat_tool_call, image_part, unpack_reasoning, unsupported_type
from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import convert
from tailrace.api.image_urls import ImageUrl, check_image_source, is_http_url

Content = str | list[Json]


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _Thinking(msgspec.Struct):
    thinking: str
    signature: str | None = None


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Content = ""


class _Sourced(msgspec.Struct):
    source: _Source
    title: str | None = None
    context: str | None = None


def as_messages(system: Content, messages: list[Message], urls: list[ImageUrl]) -> list[Json]:
    """Messages in a row that have one role are one turn, as at Anthropic. Image URLs are added to `urls`."""
    turns: list[tuple[str, list[tuple[str, Json]]]] = (
        [("system", _placed(system, "system"))] if system else []
    )
    for index, message in enumerate(messages):
        if not turns or turns[-1][0] != message.role:
            turns.append((message.role, []))
        turns[-1][1].extend(_placed(message.content, f"messages[{index}].content"))
    chat = []
    for role, blocks in turns:
        if role == "assistant":
            chat.append(_reply(blocks))
            continue
        results = [
            _tool_result(block, field, urls) for field, block in blocks if block.get("type") == "tool_result"
        ]
        parts = _parts(
            [(field, block) for field, block in blocks if block.get("type") != "tool_result"], urls
        )
        chat += results + ([{"role": role, "content": chat_content(parts)}] if parts or not results else [])
    return chat


def _placed(content: Content, field: str) -> list[tuple[str, Json]]:
    """Each block after the name by which an error calls it."""
    if isinstance(content, str):
        return [(field, _text(content))]
    return [(f"{field}[{index}]", block) for index, block in enumerate(content)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _reply(blocks: list[tuple[str, Json]]) -> Json:
    texts, thoughts, calls = [], [], []
    for field, block in blocks:
        match kind := block.get("type"):
            case "text":
                texts.append(convert(f"{field}.text", block.get("text"), str))
            case "thinking":
                thought = convert(field, block, _Thinking)
                thoughts.append(thought.thinking or unpack_reasoning(thought.signature, f"{field}.signature"))
            case "tool_use":
                use = convert(field, block, _ToolUse)
                calls.append(chat_tool_call(use.id, use.name, msgspec.json.encode(use.input).decode()))
            case "redacted_thinking":
                pass  # Only Anthropic can read it.
            case _:
                raise unsupported_type(field, kind, "text, thinking or tool_use")
    extras = {"reasoning": "".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(texts)} | {k: v for k, v in extras.items() if v}


def _tool_result(block: Json, field: str, urls: list[ImageUrl]) -> Json:
    result = convert(field, block, _ToolResult)
    parts = _parts(_placed(result.content or [], f"{field}.content"), urls)
    content = chat_content(parts)
    if result.is_error:  # No chat template has a place for this flag.
        content = f"Error: {content}" if isinstance(content, str) else [_text("Error:"), *parts]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _parts(blocks: list[tuple[str, Json]], urls: list[ImageUrl]) -> list[Json]:
    parts = []
    for field, block in blocks:
        match kind := block.get("type"):
            case "text":
                parts.append(_text(convert(f"{field}.text", block.get("text"), str)))
            case "image":
                source = convert(field, block, _Sourced).source
                url = (
                    f"data:{source.media_type};base64,{source.data}"
                    if source.type == "base64"
                    else source.url
                )
                check_image_source(url, f"{field}.source")
                parts.append(image_part(url))
                if is_http_url(url):
                    urls.append(ImageUrl(f"{field}.source", parts[-1]["image_url"], "url"))
            case "document":
                parts += _document(block, field, urls)
            case _:
                raise unsupported_type(field, kind, "text, image, document or tool_result")
    return parts


def _document(block: Json, field: str, urls: list[ImageUrl]) -> list[Json]:
    document = convert(field, block, _Sourced)
    if (convert(f"{field}.citations", block.get("citations"), Json | None) or {}).get("enabled"):
        raise FieldError(f"{field}.citations", "is not supported: leave it out", "unsupported")
    if (source := document.source).type not in ("text", "content"):
        raise unsupported_type(f"{field}.source", source.type, "text or content")
    heading = [_text(text) for text in (document.title, document.context) if text]
    return heading + _parts(_placed(source.data or source.content, f"{field}.source.content"), urls)
