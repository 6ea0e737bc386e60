"""Reads an upload's form as it arrives, and passes its file on to the storage a part at a time."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from tailrace.api.errors import FieldError
from tailrace.api.fields import Fields
from tailrace.gateway.bodies import check_type
from tailrace.gateway.config import GatewayOptions
from tailrace.safe_text import excerpt
from tailrace.storage.files import FileRecord, Files, FileWriter
from tailrace.storage.objects import StorageError, off_loop
from tailrace.wire.errors import RequestError

Purpose = Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"]
ExpirySeconds = Annotated[int, msgspec.Meta(ge=3600, le=30 * 24 * 3600)]

_SILENCE_SECONDS = 60
_MAX_OTHER_BYTES = 2**16  # of a form, beside its file
_HAND_OVER_BYTES = 2**20
_MAX_FILENAME_LENGTH = 1024


async def receive_file(
    request: Request, tenant: str | None, files: Files, options: GatewayOptions
) -> FileRecord:
    check_type(request, "multipart/form-data")
    form = _Form(request.headers["content-type"], options.max_file_bytes)
    writer = FileWriter(files, tenant, files.new_id(), options.storage_quota_bytes)
    form.check_size((length := int(request.headers.get("content-length", 0))) - _MAX_OTHER_BYTES)
    try:
        if length:
            await off_loop(writer.reserve, min(length, options.max_file_bytes))
        stream = request.stream()
        while (piece := await _next_piece(stream)) is not None:
            form.feed(piece)
            if len(form.content) >= _HAND_OVER_BYTES:
                await off_loop(writer.write, form.take_content())
        filename, purpose, seconds = form.finish(options.file_expiry_seconds)
        await off_loop(writer.write, form.take_content())
        return await off_loop(writer.commit, filename, purpose, seconds)
    except Exception:
        with suppress(StorageError):  # The sweep deletes what is left.
            await off_loop(files.delete, tenant, writer.id)
        raise


def parse_upload_fields(fields: Fields) -> tuple[str, int | None]:
    """The file's purpose, and the seconds for which the caller wants it kept."""
    purpose = fields.require("purpose", Purpose)
    seconds = fields.take("expires_after[seconds]", ExpirySeconds)
    if fields.take("expires_after[anchor]", Literal["created_at"]) and seconds is None:
        raise FieldError("expires_after[seconds]", "is required")
    fields.refuse_the_rest()
    return purpose, seconds


async def _next_piece(stream: Any) -> bytes | None:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            piece: bytes | None = await anext(stream, None)
            return piece
    except TimeoutError:
        raise RequestError("body_timeout", f"the upload was silent for {_SILENCE_SECONDS} s") from None


class _Form:
    """The fields may come before or after the file."""

    def __init__(self, content_type: str, max_file_bytes: int) -> None:
        self.content = bytearray()
        self._max_file_bytes = max_file_bytes
        self._num_bytes = self._num_file_bytes = 0
        self._fields: dict[str, bytearray] = {}
        self._filename: str | None = None
        self._header_name, self._header_value, self._disposition = bytearray(), bytearray(), b""
        self._field: bytearray | None = None  # None while the part is the file
        self._has_ended = False
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise _not_a_form("its Content-Type has no boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._add_data,
                    "on_end": lambda: setattr(self, "_has_ended", True),
                },
            )
        except FormParserError as error:
            raise _not_a_form(str(error)) from None

    def check_size(self, num_file_bytes: int) -> None:
        if num_file_bytes > self._max_file_bytes:
            problem = f"the file is larger than the limit of {self._max_file_bytes} bytes"
            raise RequestError("body_too_large", problem)

    def feed(self, piece: bytes) -> None:
        try:
            self._parser.write(piece)
        except FormParserError as error:
            raise _not_a_form(str(error)) from None
        self.check_size(self._num_file_bytes)
        self._num_bytes += len(piece)
        if self._num_bytes - self._num_file_bytes > _MAX_OTHER_BYTES:
            raise _not_a_form(f"it has over {_MAX_OTHER_BYTES} bytes outside the field `file`")

    def take_content(self) -> bytes:
        data = bytes(self.content)
        self.content.clear()
        return data

    def finish(self, max_seconds: int) -> tuple[str, str, int]:
        """The file's name, its purpose, and the seconds for which it is kept."""
        if not self._has_ended:
            raise _not_a_form("it ends before its last boundary")
        if self._filename is None:
            raise FieldError("file", "is required")
        if len(self._filename) > _MAX_FILENAME_LENGTH:
            raise FieldError("file", f"has a name of over {_MAX_FILENAME_LENGTH} characters")
        given = {name: value.decode(errors="replace") or None for name, value in self._fields.items()}
        purpose, seconds = parse_upload_fields(Fields(given, {}, from_form=True))
        return self._filename, purpose, min(seconds or max_seconds, max_seconds)

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_part(self) -> None:
        parameters, self._disposition = parse_options_header(self._disposition)[1], b""
        name = parameters.get(b"name", b"").decode(errors="replace")
        if name in self._fields or (name == "file" and self._filename is not None):
            raise FieldError(excerpt(name), "is given twice")
        if name != "file":
            self._field = self._fields[name] = bytearray()
        elif b"filename" in parameters:
            self._field, self._filename = None, parameters[b"filename"].decode(errors="replace") or "upload"
        else:
            raise FieldError("file", "must be a file and not text: with curl, write -F file=@NAME")

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._field is None:
            self.content += data[start:end]
            self._num_file_bytes += end - start
        else:
            self._field += data[start:end]


def _not_a_form(problem: str) -> RequestError:
    return RequestError("invalid_request", f"the body is not a valid form: {excerpt(problem, 200)}")
