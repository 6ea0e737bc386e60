"""The columns that a batch adds to a table, made from the rows of its journal."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.batch.inputs.arrow_rows import BATCH_ROWS
from tailrace.batch.inputs.cells import as_json, unused_name
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.output import OutputRow
from tailrace.batch.tables.input_columns import MISFITS, text_column
from tailrace.batch.tables.schema_types import field_types, value_type
from tailrace.safe_text import excerpt

_BATCH_ITEMS = 2**20  # characters of text, or numbers of vectors
_ENTITY = {
    "label": pa.string(),
    "text": pa.string(),
    "start": pa.int32(),
    "end": pa.int32(),
    "score": pa.float64(),
}
_TYPES = {
    "answer": pa.string(),
    "reasoning": pa.string(),
    "embedding": pa.list_(pa.float32()),
    "entities": pa.list_(pa.struct(_ENTITY)),
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
    "error": pa.string(),
    "response": pa.string(),
}
_EMBEDDING_COLUMNS = ("embedding", "prompt_tokens", "error")
_ENTITY_COLUMNS = ("entities", "prompt_tokens", "error")
_TEXT_COLUMNS = ("answer", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error")


class AnswerColumns:
    """The input's columns keep their names. A new column whose name is taken gets a number, as `error_2`."""

    def __init__(
        self,
        input_names: Sequence[str],
        reader: TableReader,
        schema: dict[str, Any] | None,
        has_reasoning: bool,
    ) -> None:
        self._note = reader.note
        # A request may ask for anything, such as several choices, so its whole response is kept too.
        for_requests, options = [name for name in _TYPES if name != "entities"], reader.options
        for_table = (
            _EMBEDDING_COLUMNS if options.embed else _ENTITY_COLUMNS if options.entities else _TEXT_COLUMNS
        )
        own_names = for_requests if reader.has_requests else for_table
        self._own = [name for name in own_names if has_reasoning or name != "reasoning"]
        fields = field_types(schema) if schema else {}
        self._is_bare_value = fields is None
        self._fields = {"value": value_type(schema or {})} if fields is None else fields

        taken = {name.casefold() for name in input_names}

        def named(name: str, kind: Any) -> Any:
            if (unused := unused_name(name, taken)) != name:
                self._note(f"the name '{excerpt(name)}' is taken, so the new column is '{excerpt(unused)}'")
            return pa.field(unused, pa.string() if kind is None else kind)

        # A schema's field `answer` takes that name from the raw text, but no field can pass for `error`.
        own = {name: named(name, _TYPES[name]) for name in self._own if name != "answer"}
        typed = [named(name, kind) for name, kind in self._fields.items()]
        if "answer" in self._own:
            own["answer"] = named("answer", _TYPES["answer"])
        self.schema = pa.schema([*typed, *(own[name] for name in self._own)])

    def batches(self, rows: Iterator[OutputRow], count: int) -> Iterator[Any]:
        """The columns for the next `count` of `rows`."""
        cells, size = [], 0
        for position, row in enumerate(islice(rows, count), 1):
            cells.append(new := _cells(row, "response" in self._own))
            size += sum(
                len(new[name])
                for name in ("answer", "reasoning", "embedding", "entities", "response")
                if new[name] is not None
            )
            if position == count or len(cells) == BATCH_ROWS or size > _BATCH_ITEMS:
                yield pa.record_batch(self._columns(cells), schema=self.schema)
                cells, size = [], 0

    def _columns(self, cells: list[dict[str, Any]]) -> list[Any]:
        values = [self._parsed(row) for row in cells] if self._fields else []
        typed = [self._typed(name, [value.get(name) for value in values], cells) for name in self._fields]
        return typed + [pa.array([row.get(name) for row in cells], _TYPES[name]) for name in self._own]

    def _parsed(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A request with a format of its own may have an answer that is not the schema's."""
        with suppress(ValueError, RecursionError):
            value = json.loads(cells.get("answer") or "") if not cells["error"] else None
            return {"value": value} if self._is_bare_value else value if isinstance(value, dict) else {}
        return {}

    def _typed(self, name: str, values: list[Any], cells: list[dict[str, Any]]) -> Any:
        if (kind := self._fields[name]) is None:
            return text_column([None if value is None else as_json(value) for value in values])
        with suppress(*MISFITS):
            return pa.array(values, kind)
        for index, value in enumerate(values):
            try:
                pa.array([value], kind)
            except MISFITS:
                problem = f"the field '{excerpt(name)}' does not fit the type {kind}, so is null"
                values[index], cells[index]["error"] = None, problem
                self._note(f"in some rows, {problem}")
        return pa.array(values, kind)


def _cells(row: OutputRow, with_response: bool) -> dict[str, Any]:
    """The body is OpenAI's response or a Tailrace result. An answer that was cut off is in its `partial`."""
    whole = row.response.body if row.response else {}
    body = whole.get("partial", whole)
    if body.get("object") == "response" or body.get("type") == "message":
        body = _as_completion(body)
    usage, [choice, *_] = body.get("usage") or {}, body.get("choices") or body.get("outputs") or [{}]
    message = choice.get("message", choice)
    [item, *_] = body.get("data") or [{}]
    vector = item.get("embedding")
    return {
        "answer": message.get("content", choice.get("text", "")) if choice else None,
        "reasoning": message.get("reasoning"),
        "embedding": np.frombuffer(base64.b64decode(vector), "<f4") if isinstance(vector, str) else vector,
        "entities": item.get("entities"),
        "finish_reason": choice.get("finish_reason"),
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "error": row.error and f"{row.error.code}: {row.error.message}",
        "response": as_json(whole) if with_response else None,
    }


def _as_completion(body: dict[str, Any]) -> dict[str, Any]:
    """What the columns need of a reply of the Responses or Messages API, in the form of a completion."""
    parts = body.get("content") or [
        part for item in body.get("output", ()) for part in item.get("content", ())
    ]
    is_thought = [part["type"] in ("reasoning_text", "thinking") for part in parts]
    texts = [part.get("text") or part.get("thinking") or "" for part in parts]
    answer = "".join(text for text, is_hidden in zip(texts, is_thought, strict=True) if not is_hidden)
    reasoning = "".join(compress(texts, is_thought))
    was_cut = body.get("status") == "incomplete" or body.get("stop_reason") == "max_tokens"
    has_calls = body.get("stop_reason") == "tool_use" or any("call_id" in i for i in body.get("output", ()))
    reason = "length" if was_cut else "tool_calls" if has_calls else "stop"
    usage = body["usage"]
    prompt_tokens = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    return {
        "choices": [{"content": answer, "reasoning": reasoning or None, "finish_reason": reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": usage["output_tokens"]},
    }
