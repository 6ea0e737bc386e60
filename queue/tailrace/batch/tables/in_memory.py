"""Reads rows from the tables of pandas, Polars and Arrow, and adds columns to them.

Only the columns that the prompts need are converted, so the others may hold anything.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.batch.inputs.arrow_rows import BATCH_ROWS, python_values, rows_of
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.rows import Row
from tailrace.wire.errors import TailraceError


class ArrowFrame:
    def __init__(self, table: Any) -> None:
        self._table = table

    @property
    def names(self) -> list[str]:
        return list(self._table.column_names)

    def rows(self, reader: TableReader) -> Iterator[Row]:
        columns = reader.columns(self.names)
        for start in range(0, len(self._table), BATCH_ROWS):
            cells = {name: self._values(name, start) for name in columns.used}
            yield from rows_of(cells, start + 1, columns, reader)

    def with_columns(self, schema: Any, batches: Iterable[Any]) -> Any:
        """A new table, of as many of the first rows as the batches have."""
        return self._joined(pa.Table.from_batches(list(batches), schema))

    def _values(self, name: str, start: int) -> list[Any]:
        return python_values(self._table[name].slice(start, BATCH_ROWS), name)

    def _joined(self, added: Any) -> Any:
        table = self._table.slice(0, len(added))
        for field, column in zip(added.schema, added.columns, strict=True):
            table = table.append_column(
                field, column if isinstance(table, pa.Table) else column.combine_chunks()
            )
        return table


class PolarsFrame(ArrowFrame):
    @property
    def names(self) -> list[str]:
        return list(self._table.columns)

    def _values(self, name: str, start: int) -> list[Any]:
        part = self._table[name].slice(start, BATCH_ROWS)
        return list(part) if part.dtype.is_object() else python_values(part.to_arrow(), name)

    def _joined(self, added: Any) -> Any:
        return self._table.head(len(added)).hstack(sys.modules["polars"].DataFrame(added))


class PandasFrame(ArrowFrame):
    """A named level of the index can be used like a column."""

    @property
    def names(self) -> list[str]:
        columns = list(map(str, self._table.columns))
        return columns + [
            name for name in self._table.index.names if isinstance(name, str) and name not in columns
        ]

    def _values(self, name: str, start: int) -> list[Any]:
        part, index = self._table.iloc[start : start + BATCH_ROWS], self.names.index(name)
        column = part.iloc[:, index] if index < part.shape[1] else part.index.get_level_values(name)
        if column.dtype.kind in "fc" or isinstance(column.dtype, sys.modules["pandas"].ArrowDtype):
            return python_values(pa.array(column, from_pandas=True), name)
        return [
            None if is_null else _plain(cell)
            for cell, is_null in zip(column.tolist(), column.isna(), strict=True)
        ]

    def _joined(self, added: Any) -> Any:
        pandas = sys.modules["pandas"]
        # Without these types, one failed row would turn a column of integers into floats.
        nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
        table = self._table.iloc[: len(added)].copy(deep=False)
        for name, column in added.to_pandas(types_mapper=nullable.get, integer_object_nulls=True).items():
            table[name] = column.array
        return table


def frame_of(table: Any) -> ArrowFrame:
    """Whoever has a table of pandas or Polars has imported it, so neither is imported here."""
    if isinstance(table, pa.Table | pa.RecordBatch):
        return ArrowFrame(table)
    for module, kind in ("pandas", PandasFrame), ("polars", PolarsFrame):
        if sys.modules.get(module) and isinstance(table, sys.modules[module].DataFrame):
            return kind(table)
    raise TailraceError(
        f"run_batch takes a pandas or Polars DataFrame or an Arrow Table, not a {type(table).__name__}"
    )


def _plain(cell: Any) -> Any:
    """pandas reads a Parquet file's lists as NumPy arrays."""
    if isinstance(cell, dict):
        return {key: _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple | np.ndarray):
        return list(map(_plain, cell))
    if isinstance(cell, np.floating):
        return float(str(cell))
    return cell.item() if isinstance(cell, np.integer | np.bool_) else cell
