"""Check the `messages` of a chat body, and put them in the form that chat templates expect."""

from typing import Any

from tailrace.openai_format.failures import FieldError
from tailrace.openai_format.fields import Fields, convert
from tailrace.safe_text import excerpt

# A chat template would pass over these, and the model answer a conversation with a part missing.
_UNREAD_MESSAGE_FIELDS = ("audio", "function_call", "images")


def read_messages(fields: Fields) -> list[dict[str, Any]]:
    messages = fields.require("messages", list[dict[str, Any]])
    if not messages:
        raise FieldError("messages", "is empty")
    return [_message(message, f"messages[{number}]") for number, message in enumerate(messages)]


def _message(message: dict[str, Any], place: str) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise FieldError(f"{place}.role", "must be a string")
    if unread := next(filter(message.get, _UNREAD_MESSAGE_FIELDS), None):
        raise FieldError(f"{place}.{unread}", "is not supported: send content and tool_calls", "unsupported")
    may_be_empty = role == "assistant" or message.get("tool_calls")
    if isinstance(content, list):
        for number, part in enumerate(convert(f"{place}.content", content, list[dict[str, Any]])):
            if (kind := part.get("type", "text")) == "image_url":
                _check_image(part.get("image_url"), f"{place}.content[{number}].image_url")
            elif kind not in ("text", "refusal"):
                problem = f"has a part of type '{excerpt(str(kind))}': only text and image_url are supported"
                raise FieldError(f"{place}.content", problem, "unsupported")
    elif not isinstance(content, str) and not (content is None and may_be_empty):
        raise FieldError(f"{place}.content", "must be a string or a list of parts")
    # Clients send a reply back with its empty fields, and a template may only ask whether a key is there.
    given = {name: value for name, value in message.items() if value not in (None, []) or name == "content"}
    return given | {"role": "system" if role == "developer" else role}


def _check_image(image: object, place: str) -> None:
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str) or url[:5].lower() != "data:":
        problem = "must hold the image itself, as data:image/png;base64,...: a URL or path is never opened"
        raise FieldError(place, problem)
