"""Writes the input's columns and the answers as Parquet or CSV, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tailrace.batch.inputs.arrow_rows import python_values
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.output import OutputFile
from tailrace.batch.tables.answers import AnswerColumns
from tailrace.batch.tables.input_columns import InputColumns, text_column

_ROW_GROUP_BYTES = 2**25
# A spreadsheet runs a cell that begins like this as a formula, also with the full-width signs of East Asia.
_FORMULA = r"^([\t\r]|[\s\p{Z}]*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}])"
_NUMBER = r"^ *[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)? *$"


class OutputTable:
    """`keep` takes the input's cells as they are read."""

    def __init__(self, file_format: str) -> None:
        self._format = file_format
        self._input = InputColumns(infers_types=file_format == "parquet")
        self.keep = self._input.add

    def close(self) -> None:
        self._input.close()

    def write(
        self,
        file: BinaryIO,
        journal: OutputFile,
        num_rows: int,
        reader: TableReader,
        json_schema: dict[str, Any] | None,
    ) -> None:
        input_schema, rows = self._input.schema(), journal.in_input_order()
        answers = AnswerColumns(input_schema.names, reader, json_schema, journal.has_reasoning())
        schema = pa.schema([*input_schema, *answers.schema], input_schema.metadata)

        def batches() -> Iterator[Any]:
            for count, columns in self._input.batches(input_schema, num_rows):
                start = 0
                for added in answers.batches(rows, count):
                    kept = [column.slice(start, added.num_rows) for column in columns]
                    yield pa.record_batch(kept + added.columns, schema=schema)
                    start += added.num_rows

        if self._format == "parquet":
            _write_parquet(file, schema, batches())
        else:
            _write_csv(file, schema, batches(), "\t" if self._format == "tsv" else ",")


def _write_parquet(file: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    with pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _write_csv(file: BinaryIO, schema: Any, batches: Iterable[Any], delimiter: str) -> None:
    """Arrow puts all text in quotes, so a spreadsheet that splits at semicolons finds no formula either."""
    names = _without_formulas(pa.array(schema.names, pa.string())).to_pylist()
    for index, batch in enumerate(batches):
        columns = list(map(_csv_column, batch.columns, schema.names))
        options = pyarrow.csv.WriteOptions(include_header=not index, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.record_batch(columns, names=names), file, options)


def _csv_column(column: Any, name: str) -> Any:
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or kind in (pa.float32(), pa.float64()):
        return column
    return _without_formulas(column if kind == pa.string() else text_column(python_values(column, name)))


def _without_formulas(texts: Any) -> Any:
    """An apostrophe makes a cell text. A number with a sign is no formula, and stays as it is."""
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
