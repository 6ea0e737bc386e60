"""The input's columns, kept in a temporary file from when they are read until the output is written."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tailrace.batch.inputs.arrow_rows import python_values
from tailrace.batch.inputs.cells import as_text

# These are what Arrow raises for values that do not fit a type.
MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)

_CHUNK_ROWS, _CHUNK_BYTES = 1024, 2**22
# An object with more fields than this is a map with keys of its own, and not a record.
_MAX_FIELDS = 256

# A chunk is an Arrow batch, or a list with a dict of cells for each row.
Chunk = Any


class InputColumns:
    """A column whose values have no one type becomes text. With `infers_types` off, all of JSON's do."""

    def __init__(self, infers_types: bool) -> None:
        self._infers_types = infers_types
        # The file has no name, so nothing but this object can have written what is unpickled from it.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def add(self, cells: Any) -> None:
        """`cells` is one row's dict, or an Arrow batch."""
        pickle.dump(cells, self._file, pickle.HIGHEST_PROTOCOL)

    def schema(self) -> Any:
        """The columns of all files, by name. Metadata, such as pandas' index, is kept if the files agree."""
        types: dict[str, Any] = {}
        changed: set[str] = set()
        first, is_uniform = None, True
        for chunk in self._chunks():
            if isinstance(chunk, list):
                found = {name: self._inferred(chunk, name) for name in _names(chunk)}
                is_uniform = False
            else:
                found = {field.name: field.type for field in chunk.schema}
                first = chunk.schema if first is None else first
                is_uniform = is_uniform and chunk.schema.equals(first)
            for name, kind in found.items():
                if types.setdefault(name, kind) != kind:
                    types[name] = _unified(types[name], kind)
                    changed.add(name)
        if is_uniform:
            return first
        # A wider type may still not hold every value, as a double does not hold a large integer.
        for chunk in self._chunks() if changed else ():
            for name in changed:
                try:
                    _column(chunk, name, types[name])
                except MISFITS:
                    types[name] = pa.string()
        return pa.schema(
            {name: kind if _can_be_stored(kind) else pa.string() for name, kind in types.items()}
        )

    def batches(self, schema: Any, num_rows: int) -> Iterator[tuple[int, list[Any]]]:
        """The first `num_rows` rows, as each batch's length and columns."""
        for chunk in self._chunks():
            if count := min(len(chunk), num_rows):
                yield count, [_column(chunk[:count], field.name, field.type) for field in schema]
                num_rows -= count

    def _chunks(self) -> Iterator[Chunk]:
        self._file.seek(0)
        rows: list[dict[str, Any]] = []
        start = 0
        while self._file.peek(1):
            item = pickle.load(self._file)
            if is_row := isinstance(item, dict):
                rows.append(item)
            if rows and (not is_row or len(rows) == _CHUNK_ROWS or self._file.tell() - start > _CHUNK_BYTES):
                yield rows
                rows, start = [], self._file.tell()
            if not is_row:
                yield item
        if rows:
            yield rows

    def _inferred(self, rows: list[dict[str, Any]], name: str) -> Any:
        values = [row.get(name) for row in rows]
        # Arrow would take `true` among numbers for 1.
        if self._infers_types and {bool, float} - set(map(type, values)):
            with suppress(*MISFITS):
                if _is_small(kind := pa.infer_type(values)):
                    pa.array(values, kind)
                    return kind
        return pa.string()


def _names(rows: list[dict[str, Any]]) -> list[str]:
    return list({name: None for row in rows for name in row})


def _column(chunk: Chunk, name: str, kind: Any) -> Any:
    if isinstance(chunk, list):
        values = [row.get(name) for row in chunk]
    elif name not in chunk.schema.names:
        return pa.nulls(len(chunk), kind)
    elif chunk[name].type == kind:
        return chunk[name]
    elif kind == pa.string():
        values = python_values(chunk[name], name)
    else:
        return chunk[name].cast(kind)
    return text_column(values) if kind == pa.string() else pa.array(values, kind)


def text_column(values: list[Any]) -> Any:
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def _unified(one: Any, other: Any) -> Any:
    with suppress(*MISFITS):
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        if _is_small(kind := pa.unify_schemas(schemas, promote_options="permissive").field(0).type):
            return kind
    return pa.string()


def _children(kind: Any) -> list[Any]:
    return [kind.field(index).type for index in range(kind.num_fields)]


def _is_small(kind: Any) -> bool:
    return kind.num_fields <= _MAX_FIELDS and all(map(_is_small, _children(kind)))


def _can_be_stored(kind: Any) -> bool:
    """Parquet has no struct without fields."""
    return kind != pa.struct([]) and all(map(_can_be_stored, _children(kind)))
