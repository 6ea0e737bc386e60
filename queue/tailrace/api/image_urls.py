"""The places in a body where an image is given by its URL, and must be fetched before a worker sees it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.api.errors import FieldError


class ImageUrl(NamedTuple):
    """`holder[key]` is the URL, until a data URL replaces it. Errors call the place `field`."""

    field: str
    holder: Any
    key: str | int

    @property
    def url(self) -> str:
        return str(self.holder[self.key])


def is_http_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def check_image_source(source: object, field: str) -> None:
    if not (is_data_url(source) or is_http_url(source)):
        forms = "must be the image itself in base64, as data:image/png;base64,..., or an http or https URL"
        raise FieldError(field, f"{forms}: a path or a file is never opened")


def find_image_urls(messages: list[dict[str, Any]] | None) -> list[ImageUrl]:
    """Those of a chat, in order. The parts need not be valid, since a worker checks them."""
    return [
        place
        for number, message in enumerate(messages or ())
        if isinstance(parts := message.get("content"), list)
        for index, part in enumerate(parts)
        if isinstance(part, dict)
        for place in _urls_of(part, f"messages[{number}].content[{index}]")
    ]


def _urls_of(part: dict[str, Any], field: str) -> Iterator[ImageUrl]:
    kind = part.get("type")
    if kind == "video" and isinstance(frames := part.get("video"), list):
        yield from (
            ImageUrl(f"{field}.video[{n}]", frames, n) for n, f in enumerate(frames) if is_http_url(f)
        )
    elif kind in ("image", "image_url"):
        holder, key = (part[kind], "url") if isinstance(part.get(kind), dict) else (part, kind)
        if is_http_url(holder.get(key)):
            yield ImageUrl(f"{field}.{kind}", holder, key)
