"""Rows from Parquet, and the cells of any Arrow column as Python values."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.batch.inputs.cells import distinct_names
from tailrace.batch.inputs.columns import Columns, TableReader
from tailrace.batch.inputs.rows import Row
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

BATCH_ROWS, BATCH_BYTES = 1024, 2**22
# Arrow keeps a period as its ordinal, which only pandas can read.
_PERIOD = "pandas.period"


def parquet_rows(file: BinaryIO, reader: TableReader, partitions: Mapping[str, Any]) -> Iterator[Row]:
    """Only the columns that the prompts need are read, unless the output has the others too."""
    try:
        parquet = _opened(file)
        stored = parquet.schema_arrow.names
        added = {name: value for name, value in partitions.items() if name not in stored}
        reader.check([*stored, *added])
        columns = reader.columns([*stored, *added])
        if periods := [name for name in _unread_periods(parquet) if name in columns.used]:
            raise TailraceError(f"the column '{excerpt(periods[0])}' has pandas' periods: install pandas")
        wanted = None if reader.keep else [name for name in columns.used if name in stored] or stored[:1]
        line = 1
        for batch in parquet.iter_batches(_batch_rows(parquet.metadata), columns=wanted, use_threads=False):
            for name, value in added.items():
                batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
            if reader.keep:
                names = distinct_names(batch.schema.names)
                reader.keep(batch if names == batch.schema.names else batch.rename_columns(names))
            cells = {name: python_values(batch[name], name) for name in columns.used}
            yield from rows_of(cells, line, columns, reader)
            line += batch.num_rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise TailraceError(f"it cannot be read as Parquet: {excerpt(str(error), 200)}") from None


def _opened(file: BinaryIO) -> Any:
    # With a buffer and no reading ahead, memory holds a page of each column and not a whole row group.
    open_file = partial(pq.ParquetFile, file, buffer_size=2**16, pre_buffer=False)
    if _unread_periods(parquet := open_file()) and find_spec("pandas"):
        pa.array(import_module("pandas").array([], "period[D]"))  # This makes pandas register its types.
        return open_file()
    return parquet


def _unread_periods(parquet: Any) -> list[str]:
    """A type that is not registered is only named in its field's metadata."""
    mark = b"ARROW:extension:name", _PERIOD.encode()
    return [field.name for field in parquet.schema_arrow if mark in (field.metadata or {}).items()]


def rows_of(cells: dict[str, list[Any]], first: int, columns: Columns, reader: TableReader) -> Iterator[Row]:
    for line, values in enumerate(zip(*cells.values(), strict=True), first):
        yield Row(*reader.row(line, columns, dict(zip(cells, values, strict=True)))[:5], "row")


def python_values(column: Any, name: str) -> list[Any]:
    """A float32 of 0.1 is 0.1 here, although widening it would give 0.10000000149011612."""
    if getattr(column.type, "extension_name", None) == _PERIOD:
        periods = column.type.to_pandas_dtype().__from_arrow__(column)
        return [None if is_null else str(cell) for cell, is_null in zip(periods, periods.isna(), strict=True)]
    as_digits = _replaced(column.type, lambda kind: pa.string() if kind == pa.float32() else kind)
    if as_digits != column.type:
        widened = _replaced(column.type, lambda kind: pa.float64() if kind == pa.float32() else kind)
        column = column.cast(as_digits).cast(widened)
    try:
        try:
            return list(column.to_pylist(maps_as_pydicts="strict"))
        except (ValueError, OverflowError, KeyError):
            # Python has no nanoseconds, no year after 9999, and no dict with a key twice.
            kind = _replaced(column.type, lambda kind: pa.string() if pa.types.is_temporal(kind) else kind)
            return list(column.cast(kind).to_pylist())
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise TailraceError(
            f"the column '{excerpt(name)}' cannot be read: {excerpt(str(error), 200)}"
        ) from None


def _replaced(kind: Any, replace: Callable[[Any], Any]) -> Any:
    """The type with `replace` applied to it, or to the types inside its lists and structs."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_replaced(field.type, replace)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = _replaced(kind.value_type, replace)
        return kind if inner == kind.value_type else pa.large_list(inner)
    return replace(kind)


def _batch_rows(metadata: Any) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=1)
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(int(row_bytes), 1)))
