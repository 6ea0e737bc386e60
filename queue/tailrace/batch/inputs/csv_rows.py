"""Rows from a table of prompts, as spreadsheets and people save it."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile, zip_longest
from operator import eq
from typing import Any, Literal, NamedTuple

from tailrace.batch.inputs.cells import distinct_names, loose_name
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.lines import MAX_LINE_LENGTH, Line
from tailrace.batch.inputs.rows import Row, invalid
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

_DELIMITERS = ",;\t|"
# A table of one column is read with this delimiter, since its commas and semicolons are all text.
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN_LINES = 50


class _Header(NamedTuple):
    """A header spans several lines if a cell has a line break."""

    first_line: int
    last_line: int
    delimiter: str
    cells: list[str]
    prompt_column: int


def csv_rows(lines: Iterable[Line], reader: TableReader, is_tsv: bool) -> Iterator[Row]:
    """Raises where an error leaves it unclear where the rows after it begin."""
    lines, options = iter(lines), reader.options
    top = list(islice(lines, (options.header_line or 0) + _HEADER_WITHIN_LINES))
    header = _find_header(top, _column_to_find(top, reader), options.header_line)
    titles, names = [cell.strip() for cell in header.cells], list(map(loose_name, header.cells))
    delimiter = header.delimiter if len(names) > 1 else _NO_DELIMITER
    is_tab_separated = delimiter == "\t" or (is_tsv and delimiter == _NO_DELIMITER)
    quoting = options.quoting or (None if is_tab_separated else "csv")
    keys = distinct_names(titles)
    reader.check(titles)
    columns = reader.columns(keys)
    for name in filter(None, (columns.prompt, columns.id, columns.system, columns.image)):
        if names.count(loose_name(name)) > 1:
            raise TailraceError(f"the header has the column '{excerpt(name)}' twice: rename one")
    if any(line.text.strip(_DELIMITERS + " ") for line in top if line.number < header.first_line):
        reader.note(f"the header is on line {header.first_line}; what is above it is left out")
    used = set(columns.used)
    unused = [title for title in titles if title and title not in used]
    if unused and not reader.keep:
        reader.note(f"columns that are not used: {excerpt(', '.join(unused), 200)}")

    below = chain((line for line in top if line.number > header.last_line), lines)
    for line, written in _records(below, delimiter, quoting, len(names)):
        cells = [cell.strip() for cell in written]
        if not any(cells) or _repeats_header(cells, names):
            continue
        if reader.keep:
            reader.keep({key: cell or None for key, cell in zip_longest(keys, written[: len(keys)])})
        values = {key: cell for key, cell in zip(keys, cells, strict=False) if cell}
        if reader.options.entities and columns.prompt in values:  # Offsets count the cell's spaces too.
            values[columns.prompt] = written[keys.index(columns.prompt)]
        if any(cells[len(names) :]):
            problem = f"it has {len(cells)} cells under a header of {len(names)}"
            error = invalid(f"{problem}: put quotes around text with {delimiter!r}")
            yield Row(line, values.get(columns.id or ""), error=error)
        else:
            yield reader.row(line, columns, values)


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Tables that were joined have a header each."""
    return len(cells) == len(names) > 1 and all(map(eq, map(loose_name, cells), names))


def _column_to_find(top: list[Line], reader: TableReader) -> str:
    """The column by which the header is found. Of a template's, it is the one that is seen first."""
    wanted = list(map(loose_name, reader.prompt_columns))
    if not reader.template:
        return wanted[0]
    lines = [line for line in top if reader.options.header_line in (None, line.number)]
    readings = [[_cells(line, delimiter) for delimiter in _DELIMITERS] for line in lines]
    for cells in chain.from_iterable(readings):
        if seen := next((name for name in map(loose_name, cells) if name in wanted), None):
            return seen
    # The first line is then taken for the header, so that the error can list its columns.
    widest = (max(reading, key=len) for reading in readings)
    return next(filter(None, map(loose_name, chain.from_iterable(widest))), "prompt")


def is_header(line: Line, reader: TableReader) -> bool:
    """Whether a line names a table's columns, and is not a sentence that lists the word `prompt`."""
    wanted, *more = list(map(loose_name, reader.prompt_columns)) or ["prompt"]
    if not (header := _header_at([line], wanted)):
        return False
    others = set(map(loose_name, header.cells)) - {wanted, ""}
    known = {"id", "customid", "system", loose_name(reader.options.image_column or ""), *more}
    return header.delimiter == "\t" or not others or not others.isdisjoint(known)


def _header_at(lines: list[Line], wanted: str) -> _Header | None:
    """The first record, if it has the cell `wanted`. A tab passes for white space, so the widest wins."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    first, readings = lines[0].number, []
    for delimiter in _DELIMITERS:
        cells: list[str] = next(reader := _peek(lines, delimiter), [])
        if wanted in (names := list(map(loose_name, cells))):
            last = first + reader.line_num - 1
            readings.append(_Header(first, last, delimiter, cells, names.index(wanted)))
    return max(readings, key=lambda header: len(header.cells), default=None)


def _find_header(top: list[Line], wanted: str, given_line: int | None) -> _Header:
    for start, line in enumerate(top):
        if given_line in (None, line.number) and (header := _header_at(top[start:], wanted)):
            if given_line is None and (row := _row_above(top, start, header)):
                raise TailraceError(
                    f"line {header.first_line} has the cell '{excerpt(wanted)}', but the table seems to "
                    f"begin with '{excerpt(row.text)}' on line {row.number}: name one of those columns with "
                    f"--column, or give --header-line {header.first_line} if that line is the header"
                )
            if header.last_line > header.first_line:  # This raises if the header's quote is never closed.
                next(_records(top[start:], header.delimiter, "csv", len(header.cells)))
            return header
    first = next((line.text for line in top if line.number >= (given_line or 1) and line.text.strip()), "")
    raise TailraceError(
        f"no header has a column '{excerpt(wanted)}', and the table begins with '{excerpt(first)}': name the "
        "column with --column, or give --format text for one prompt a line"
    )


def _row_above(top: list[Line], start: int, header: _Header) -> Line | None:
    """A line above `header` that is a table's row and not a title, and so shows `header` to be data."""
    if row := _table_around(top, start, header):
        return row
    above, delimiter = top[:start], header.delimiter
    rows = [line for line in above if _is_row(line, delimiter, 2)]
    if rows and _goes_on_below(rows, top[start + 1 :], header):
        return rows[0]
    if {"id", "customid"} & set(map(loose_name, header.cells)):
        return None
    width = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    if width > 1:
        # A sentence's commas add to the cells of its row, and can be told by the space after them.
        spaced = delimiter + " "
        has_sentence = spaced in top[start].text
        for line in rows:
            if _is_row(line, delimiter, width) or (has_sentence and spaced not in line.text):
                return line
        if not has_sentence:
            return None
    else:
        # A lone word may be a cell of a table with one column, or of a row that lacks its other cells.
        for other in _DELIMITERS:
            if len(rows := [line for line in above if _is_row(line, other, 2)]) > 1:
                return rows[0]
    adjacent = list(takewhile(lambda line: line.text.strip(_DELIMITERS + " "), reversed(above)))
    # A column's name is one word, and a title is several.
    return adjacent[-1] if len(adjacent) > 1 and len(adjacent[-1].text.split()) == 1 else None


def _table_around(top: list[Line], start: int, header: _Header) -> Line | None:
    """The first line of a table in which `header` is text inside one cell."""
    for delimiter in _DELIMITERS:
        reader = _peek(top, delimiter, strict=True)
        with suppress(csv.Error):  # A title may have a stray quote.
            while reader.line_num <= start:
                begins = reader.line_num
                next(reader)
            if begins < start:
                return next(line for line in top if line.text.strip())
        if delimiter != header.delimiter and _is_row(top[start], delimiter, 2):
            rows = [line for line in top[:start] if _is_row(line, delimiter, 2)]
            widths = {len(_cells(line, delimiter)) for line in rows}
            if len(rows) > 1 or len(_cells(top[start], delimiter)) in widths:
                return rows[0]
    return None


def _goes_on_below(rows: list[Line], below: list[Line], header: _Header) -> bool:
    """Whether `header` is numbered like a row, or its prompts' column has one value above and below it."""

    column = header.prompt_column

    def values(lines: list[Line]) -> set[str]:
        cells = (_cells(line, header.delimiter) for line in lines)
        return {row[column] for row in cells if len(row) > column} - {""}

    # Tables that were joined repeat their titles.
    titles = {line.text for line in rows}
    below = [line for line in below if line.text not in titles]
    return header.cells[0].strip().isdigit() or not values(rows).isdisjoint(values(below))


def _is_row(line: Line, delimiter: str, width: int) -> bool:
    """A spreadsheet pads a title with empty cells, so a row must have text after its first cell."""
    cells = _cells(line, delimiter)
    return len(cells) >= width and any(cell.strip() for cell in cells[1:])


def _cells(line: Line, delimiter: str) -> list[str]:
    return next(_peek([line], delimiter), [])


def _peek(lines: list[Line], delimiter: str, strict: bool = False) -> Any:
    """A CSV reader for finding the header, which reads only the start of a long line."""
    texts = (line.text[:65536] + "\n" for line in lines)
    return csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _records(
    lines: Iterable[Line], delimiter: str, quoting: Literal["csv", "none"] | None, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line number and its cells.

    A spreadsheet writes TSV with CSV's quotes, while scripts join cells with tabs and quote nothing. With
    no `quoting`, this raises where the two readings would give different rows.
    """
    if quoting == "none":
        yield from (_as_written(line, delimiter) for line in lines)
        return
    csv.field_size_limit(MAX_LINE_LENGTH)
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
            if quoting is None and len(record) == 1:  # No spreadsheet wrote this, so its quotes are text.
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
        if quoting is None and len(record) == 1 and 0 < len(cells) <= record[0].text.count(delimiter) < width:
            raise TailraceError(
                f"line {record[0].number}: a quote opens in one cell and closes in another; give --quoting "
                "csv if those cells are one, or --quoting none if quotes are text"
            )
        yield record[0].number, cells


def _as_written(line: Line, delimiter: str) -> tuple[int, list[str]]:
    return line.number, line.text.split(delimiter)


def _may_be_several_rows(record: list[Line], cells: list[str], delimiter: str) -> bool:
    """Where rows have delimiters, a cell of several lines can have swallowed rows only if it has one."""
    if len(record) == 1 or delimiter == _NO_DELIMITER:
        return len(record) > 1
    return any(delimiter in cell and ("\n" in cell or "\r" in cell) for cell in cells)
