"""Read a call's JSON body or form within limits of size, shape and time."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

import msgspec
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from tailrace.api.fields import decode_json
from tailrace.gateway.dispatch import in_thread
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError

T = TypeVar("T")
_LARGE_BODY_BYTES = 2**17
_UPLOAD_SECONDS = 60
_MAX_FORM_FIELDS = 64


async def read_json(request: Request, max_bytes: int) -> bytes:
    """The raw body. `decode_body` is a step of its own, so that a large body can be decoded in a thread."""
    # A web page can post any other type to loopback without the browser asking first.
    check_type(request, "application/json")
    return b"".join([piece async for piece in _read_limited(request, max_bytes)])


async def run_on_body(data: bytes, work: Callable[[], T]) -> T:
    """Work on a large body is done in a thread."""
    return work() if len(data) < _LARGE_BODY_BYTES else await in_thread(work)


def decode_body(data: bytes) -> Any:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise RequestError("invalid_request", "the body is UTF-16: send it as UTF-8")
    try:
        return decode_json(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        problem = excerpt(str(error), 200)
        raise RequestError("invalid_request", f"the body is not valid JSON in UTF-8: {problem}") from None


async def read_form(request: Request, max_bytes: int) -> dict[str, Any]:
    """A field is text, or bytes for a file, or a list if its name ends in `[]`. An empty one is unset."""
    check_type(request, "multipart/form-data")
    pieces = _read_limited(request, max_bytes)
    parser = MultiPartParser(request.headers, pieces, max_files=1, max_fields=_MAX_FORM_FIELDS)
    parser.spool_max_size = max_bytes  # An upload stays in memory, so the gateway needs no disk.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        problem = excerpt(error.message, 200)
        raise RequestError("invalid_request", f"the body is not a valid form: {problem}") from None
    fields: dict[str, Any] = {}
    try:
        for name in form:
            values = [v if isinstance(v, str) else await v.read() for v in form.getlist(name) if v != ""]
            is_list = name.endswith("[]") or len(values) > 1
            fields[name.removesuffix("[]")] = (values if is_list else values[0]) if values else None
    finally:
        await form.close()
    return fields


def check_type(request: Request, media_type: str) -> None:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise RequestError("unsupported_media_type", f"send the body with `Content-Type: {media_type}`")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError("unsupported_media_type", "send the body without a Content-Encoding")


async def _read_limited(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    def check(size: int) -> None:
        if size > max_bytes:
            raise RequestError("body_too_large", f"the body is larger than the limit of {max_bytes} bytes")

    check(int(request.headers.get("content-length", 0)))
    size, stream = 0, request.stream()
    deadline = asyncio.get_running_loop().time() + _UPLOAD_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                piece = await anext(stream, None)
        except TimeoutError:
            problem = f"the body did not arrive within {_UPLOAD_SECONDS} s"
            raise RequestError("body_timeout", problem) from None
        if piece is None:
            return
        check(size := size + len(piece))
        yield piece
