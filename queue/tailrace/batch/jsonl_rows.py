"""Rows from JSON Lines: OpenAI's batch form, or a request of our own with an id beside its fields."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from tailrace.batch.lines import Line
from tailrace.batch.rows import Row, invalid
from tailrace.errors import RequestError
from tailrace.openai_format import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, JSON_PATHS, RERANK_PATH
from tailrace.openai_format.json_bodies import decode_body
from tailrace.safe_text import excerpt
from tailrace.wire.codec import decoding_errors

_OPENAI_FIELDS = {"method", "url", "body"}
_IMPLIED_URLS = {"messages": CHAT_PATH, "input": EMBEDDINGS_PATH, "documents": RERANK_PATH}
# As Python writes a missing or infinite number.
_NOT_A_NUMBER = re.compile(rb'": ?-?(NaN|Infinity)\s*[,}]')
_ID_VALUE = r'\s*:\s*("(?:[^"\\]|\\.){1,1024}"|-?[0-9]{1,19}(?=\s*[,}]))'
# Other objects in a request have an `id` too, so that name counts only as the row's first key.
_WRITTEN_IDS = re.compile(r'"custom_id"' + _ID_VALUE), re.compile(r'\A\s*\{\s*"id"' + _ID_VALUE)


def jsonl_rows(lines: Iterable[Line]) -> Iterator[Row]:
    for line in lines:
        if line.fault:
            yield Row(line.number, _id_in_broken_json(line.text), fault=line.fault)
        elif text := line.text.strip():
            yield _row(line.number, text)


def _row(line: int, text: str) -> Row:
    custom_id = None
    try:
        fields = _object(text.encode())
        custom_id = _take_custom_id(fields)
        if not _OPENAI_FIELDS & fields.keys():
            return Row(line, custom_id, None, fields)
        return Row(line, custom_id, *_url_and_body(fields))
    except RequestError as error:
        return Row(line, custom_id or _id_in_broken_json(text), fault=error)


def _id_in_broken_json(text: str) -> str | None:
    """The id of a row that cannot be decoded, so that its error row can be matched to it."""
    if match := _WRITTEN_IDS[0].search(text) or _WRITTEN_IDS[1].search(text):
        with suppress(RequestError), decoding_errors("JSON"):
            return str(decode_body(match[1].encode()))
    return None


def _object(data: bytes) -> dict[str, Any]:
    advice = "each row must be one whole JSON object"
    try:
        with decoding_errors("JSON"):
            fields = decode_body(data)
    except RequestError as error:
        problem = error.message.replace("the body", "it")
        if _NOT_A_NUMBER.search(data):
            advice = "JSON has no NaN or Infinity, so write null"
        raise RequestError(error.code, f"{problem}; {advice}") from None
    if not isinstance(fields, dict):
        raise invalid(f"it is no request: {advice}")
    return fields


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
