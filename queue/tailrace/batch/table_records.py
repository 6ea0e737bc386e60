"""Split a table's lines into records of cells.

A spreadsheet writes TSV with CSV's quotes, while scripts join cells with tabs and quote nothing.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from tailrace.batch.lines import LONGEST_LINE, Line
from tailrace.errors import TailraceError

# For a table of one column, whose commas and semicolons are all text.
NO_DELIMITER = "\x1f"


def table_records(
    lines: Iterable[Line], delimiter: str, quoting: Literal["csv", "none"] | None, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line. With no `quoting`, it raises where the two kinds would give other rows."""
    if quoting == "none":
        yield from (_as_written(line, delimiter) for line in lines)
        return
    csv.field_size_limit(LONGEST_LINE)
    # Spaces after a closing quote would be an error.
    padded_quote = re.compile(rf'(?<=[^"]") +(?={re.escape(delimiter)}|$)')
    record: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield padded_quote.sub("", line.text) + line.end

    reader = csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        record.clear()
        try:
            cells = next(reader, None)
        except csv.Error:
            if (
                quoting is None and len(record) == 1
            ):  # No spreadsheet wrote this line, so its quotes are text.
                yield _as_written(record[0], delimiter)
                continue
            raise TailraceError(
                f"line {record[0].number}: a cell that begins with a quote does not end with one; put the "
                'whole cell in quotes and write each quote inside it as "", or give --quoting none if quotes '
                "are text"
            ) from None
        if cells is None:
            return
        if quoting is None and _may_be_several_rows(record, cells, delimiter):
            raise TailraceError(
                f"line {record[0].number}: a quote opens here and closes on line {record[-1].number}; give "
                "--quoting csv if those lines are one row, or --quoting none if each is a row"
            )
        if quoting is None and len(record) == 1 and len(cells) <= record[0].text.count(delimiter) < width:
            raise TailraceError(
                f"line {record[0].number}: a quote opens in one cell and closes in another; give --quoting "
                "csv if those cells are one, or --quoting none if quotes are text"
            )
        yield record[0].number, [cell.strip() for cell in cells]


def _as_written(line: Line, delimiter: str) -> tuple[int, list[str]]:
    return line.number, [cell.strip() for cell in line.text.split(delimiter)]


def _may_be_several_rows(record: list[Line], cells: list[str], delimiter: str) -> bool:
    """A cell of several lines that swallows no delimiter has not swallowed rows, if rows have any."""
    if len(record) == 1 or delimiter == NO_DELIMITER:
        return len(record) > 1
    return any(delimiter in cell and ("\n" in cell or "\r" in cell) for cell in cells)
