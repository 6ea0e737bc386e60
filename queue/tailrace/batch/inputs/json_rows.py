"""Rows from JSON Lines or a JSON array: requests in OpenAI's batch form or Tailrace's, or a table."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, TextIO

from tailrace.api.endpoints import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    EMBEDDINGS_PATH,
    JSON_PATHS,
    RERANK_PATH,
)
from tailrace.api.fields import decode_json
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.lines import CODE_FENCE, MAX_LINE_LENGTH, Line, checked_line, is_blank, open_text
from tailrace.batch.inputs.rows import Row, invalid
from tailrace.safe_text import excerpt
from tailrace.wire.codec import decoding_errors
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Request

_OPENAI_FIELDS = {"method", "url", "body"}
_REQUEST_FIELDS = {*_OPENAI_FIELDS, *Request.__struct_fields__}
_IMPLIED_URLS = {"messages": CHAT_PATH, "input": EMBEDDINGS_PATH, "documents": RERANK_PATH}
# Python's `json` writes a missing or infinite number like this.
_NOT_A_NUMBER = re.compile(rb'": ?-?(NaN|Infinity)\s*[,}]')
_STRING_OR_NOT_A_NUMBER = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')
_ID_VALUE = r'\s*:\s*("(?:[^"\\]|\\.){1,1024}"|-?[0-9]{1,19}(?=\s*[,}]))'
# Other objects in a request have an `id` too, so that name counts only as the row's first key.
_WRITTEN_IDS = re.compile(r'"custom_id"' + _ID_VALUE), re.compile(r'\A\s*\{\s*"id"' + _ID_VALUE)
_TOKEN = re.compile(r'\\.|[][{}",\n]')
_BLOCK_CHARACTERS = 2**16


def json_rows(lines: Iterable[Line]) -> Iterator[Row]:
    """Requests, for a caller that has no options and shows no notes."""
    return (_request_row(line, fields) for line, fields in _objects(lines, _object, None))


def request_rows(lines: Iterable[Line], reader: TableReader) -> Iterator[Row]:
    reader.has_requests = True
    for position, (line, fields) in enumerate(_objects(lines, _object, reader.keep)):
        row = _request_row(line, fields)
        if not position and isinstance(fields, dict) and fields.keys() - _REQUEST_FIELDS:
            reader.note("JSONL is read as requests; to read it as a table, give --column or --template")
        yield row


def _request_row(line: Line, fields: dict[str, Any] | RequestError) -> Row:
    custom_id = None
    try:
        if isinstance(fields, RequestError):
            raise fields
        custom_id = _take_custom_id(fields)
        if not _OPENAI_FIELDS & fields.keys():
            return Row(line.number, custom_id, None, fields)
        return Row(line.number, custom_id, *_url_and_body(fields))
    except RequestError as error:
        return Row(line.number, custom_id or _id_in_broken_json(line.text), error=error)


def record_rows(read: Callable[[], Iterable[Line]], reader: TableReader) -> Iterator[Row]:
    """Objects with any fields. A row may leave out a field, so a column is missing only if all do."""
    names: dict[str, None] = {}
    missing = set(reader.missing([]))
    for _, fields in _objects(read(), _record, None):
        if isinstance(fields, dict) and not fields.keys() <= names.keys():
            names |= dict.fromkeys(fields)
            missing.intersection_update(reader.missing(list(fields)))
            if not missing:
                break
    if names:
        reader.check(list(names))
    columns_of = lru_cache(maxsize=256)(reader.columns)
    for line, fields in _objects(read(), _record, reader.keep):
        if isinstance(fields, RequestError):
            yield Row(line.number, _id_in_broken_json(line.text) if reader.uses_ids else None, error=fields)
        else:
            yield reader.row(line.number, columns_of(tuple(fields)), fields)


def _objects(
    lines: Iterable[Line], decode: Callable[[bytes], dict[str, Any]], keep: Callable[[Any], None] | None
) -> Iterator[tuple[Line, dict[str, Any] | RequestError]]:
    for line in lines:
        if not is_blank(line):
            fields = _fields(line, decode)
            if keep:
                keep(dict(fields) if isinstance(fields, dict) else {})
            yield line, fields


def _fields(line: Line, decode: Callable[[bytes], dict[str, Any]]) -> dict[str, Any] | RequestError:
    try:
        return line.error or decode(line.text.strip().encode())
    except RequestError as error:
        return error


def _id_in_broken_json(text: str) -> str | None:
    """The id of a row that cannot be decoded, so that its error row can be matched to it."""
    if match := _WRITTEN_IDS[0].search(text) or _WRITTEN_IDS[1].search(text):
        with suppress(RequestError), decoding_errors("JSON"):
            return str(decode_json(match[1].encode()))
    return None


def _object(data: bytes) -> dict[str, Any]:
    advice = "each row must be one whole JSON object"
    try:
        with decoding_errors("JSON"):
            fields = decode_json(data)
    except RequestError as error:
        problem = error.message.replace("the body", "it")
        if _NOT_A_NUMBER.search(data):
            advice = "JSON has no NaN or Infinity, so write null"
        raise RequestError(error.code, f"{problem}; {advice}") from None
    if not isinstance(fields, dict):
        raise invalid(f"it is no request: {advice}")
    return fields


def _record(data: bytes) -> dict[str, Any]:
    """A table that Python's `json` wrote has NaN for its missing values."""
    try:
        return _object(data)
    except RequestError:
        return _object(_STRING_OR_NOT_A_NUMBER.sub(lambda match: match[1] or b"null", data))


def _take_custom_id(fields: dict[str, Any]) -> str | None:
    custom_id, short = fields.pop("custom_id", None), fields.pop("id", None)
    custom_id = short if custom_id is None else custom_id
    if custom_id is None:
        return None
    if type(custom_id) not in (str, int) or custom_id == "":
        raise invalid(f"`custom_id` must be text or an integer, not '{excerpt(str(custom_id))}'")
    return str(custom_id)


def _url_and_body(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if unknown := sorted(fields.keys() - _OPENAI_FIELDS):
        raise invalid(f"`{excerpt(unknown[0])}` is unknown beside `body`: request fields go inside it")
    body, method = fields.get("body"), str(fields.get("method") or "POST")
    if not isinstance(body, dict):
        raise invalid("`body` must be an object")
    if method.strip().upper() != "POST":
        raise invalid(f"`method` must be POST, not '{excerpt(method)}'")
    implied = (url for name, url in _IMPLIED_URLS.items() if body.get(name) is not None)
    url = str(fields.get("url") or next(implied, COMPLETIONS_PATH))
    # Azure's files leave out the version.
    route = "/v1/" + url.strip().strip("/").removeprefix("v1/")
    if route not in JSON_PATHS:
        problem = f"`url` '{excerpt(url)}' is not served; {', '.join(JSON_PATHS)} are"
        raise RequestError("unsupported", problem)
    return route, body


def json_items(file: BinaryIO, encoding: str | None) -> Iterator[Line]:
    """The items of an array, or a series of indented objects, numbered from 1.

    A JSON parser would hold the whole file, or stop at the first invalid item. This only finds the items'
    ends, and raises where that cannot be done.
    """
    with open_text(file, encoding) as text_file:
        number, pieces, size = 1, [], 0
        try:
            for piece, ends_item in _pieces(text_file):
                if size <= MAX_LINE_LENGTH:
                    pieces.append(piece)
                    size += len(piece)
                if ends_item:
                    item = checked_line(number, "".join(pieces), text_file.encoding)
                    pieces, size = [], 0
                    if item.text.strip() and not CODE_FENCE.fullmatch(item.text):
                        yield item
                        number += 1
        except EOFError as what:
            raise TailraceError(f"item {number}: {what} is not closed, so the JSON is broken there") from None


def _pieces(text_file: TextIO) -> Iterator[tuple[str, bool]]:
    """The text in pieces, without the array's own brackets and commas, and whether each ends an item."""
    depth, in_array, in_string = 0, False, False
    while block := text_file.read(_BLOCK_CHARACTERS):
        if (len(block) - len(block.rstrip("\\"))) % 2:  # An escape stays in one block.
            block += text_file.read(1)
        start = 0
        for match in _TOKEN.finditer(block):
            token = match[0]
            if in_string and token == "\n":
                raise EOFError("a quote")
            if in_string or token == '"':
                in_string ^= token == '"'
            elif not depth and token in (",", "]" if in_array else "["):
                in_array ^= token != ","
                yield block[start : match.start()], True
                start = match.end()
            elif token in ("{", "["):
                if not depth:
                    yield block[start : match.start()], True
                    start = match.start()
                depth += 1
            elif token in ("}", "]") and depth and not (depth := depth - 1):
                yield block[start : match.end()], True
                start = match.end()
        yield block[start:], False
    if depth or in_array or in_string:
        raise EOFError("a quote" if in_string else "a bracket")
    yield "", True
