"""Rows from a table of prompts, as spreadsheets and people save it."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import NamedTuple

from tailrace.batch.lines import LONGEST_LINE, Line
from tailrace.batch.rows import InputOptions, Row, invalid, prompt_row
from tailrace.batch.table_records import NO_DELIMITER, table_records
from tailrace.errors import TailraceError
from tailrace.safe_text import excerpt

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50


class _Header(NamedTuple):
    """It has several lines if a cell has a line break."""

    first_line: int
    last_line: int
    delimiter: str
    cells: list[str]
    place: int  # of the column that has the prompts


def csv_rows(
    lines: Iterable[Line], options: InputOptions, note: Callable[[str], None], is_tsv: bool
) -> Iterator[Row]:
    """Raises where a fault leaves it unclear where the rows after it begin."""
    lines = iter(lines)
    top = list(islice(lines, (options.header_line or 0) + _HEADER_WITHIN_LINES))
    wanted = _name(options.column or "prompt")
    header = _find_header(top, wanted, options.header_line)
    names = list(map(_name, header.cells))
    delimiter = header.delimiter if len(names) > 1 else NO_DELIMITER
    is_tab_separated = delimiter == "\t" or (is_tsv and delimiter == NO_DELIMITER)
    quoting = options.quoting or (None if is_tab_separated else "csv")
    id_name = "customid" if "customid" in names else "id"
    image_name = None if options.image_column is None else _name(options.image_column)
    if image_name is not None and image_name not in filter(None, names):
        raise TailraceError(f"the header has no column '{excerpt(image_name)}', which --image-column names")
    used = [name for name in (wanted, id_name, image_name, None if options.embed else "system") if name]
    for name in used:
        if names.count(name) > 1:
            raise TailraceError(f"the header has the column '{excerpt(name)}' twice: rename one")
    if any(line.text.strip(_DELIMITERS + " ") for line in top if line.number < header.first_line):
        note(f"the header is on line {header.first_line}; what is above it is left out")
    unused = [cell for cell in header.cells if _name(cell) not in ("", *used)]
    if unused:
        note(f"columns that are not used: {excerpt(', '.join(unused), 200)}")

    below = chain((line for line in top if line.number > header.last_line), lines)
    for line, cells in table_records(below, delimiter, quoting, len(names)):
        if not any(cells) or (len(names) > 1 and list(map(_name, cells)) == names):
            continue
        values = dict(zip(names, cells, strict=False))
        custom_id = values.get(id_name) or None
        if any(cells[len(names) :]):
            problem = f"it has {len(cells)} cells under a header of {len(names)}"
            yield Row(line, custom_id, fault=invalid(f"{problem}: put quotes around text with {delimiter!r}"))
        else:
            image = values.get(image_name, "") if image_name else ""
            yield prompt_row(
                line, custom_id, values.get(wanted, ""), options, values.get("system", ""), image
            )


def is_header(line: Line, options: InputOptions) -> bool:
    """Whether a line names a table's columns, and is no sentence that lists the word `prompt`."""
    wanted = _name(options.column or "prompt")
    if not (header := _header_at([line], wanted)):
        return False
    others = set(map(_name, header.cells)) - {wanted, ""}
    known = {"id", "customid", "system", _name(options.image_column or "")}
    return header.delimiter == "\t" or not others or not others.isdisjoint(known)


def _name(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell).casefold()


def _header_at(lines: list[Line], wanted: str) -> _Header | None:
    """The reading with the most columns, since a tab beside a name also passes for white space."""
    csv.field_size_limit(LONGEST_LINE)
    first, readings = lines[0].number, []
    for delimiter in _DELIMITERS:
        texts = (line.text[:65536] + "\n" for line in lines)
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
        cells = next(reader, [])
        if wanted in (names := list(map(_name, cells))):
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
            if header.last_line > header.first_line:  # Raises if its quote is never closed.
                next(table_records(top[start:], header.delimiter, "csv", len(header.cells)))
            return header
    first = next((line.text for line in top if line.number >= (given_line or 1) and line.text.strip()), "")
    raise TailraceError(
        f"no header has a column '{excerpt(wanted)}', and the table begins with '{excerpt(first)}': name the "
        "column with --column, or give --format text for one prompt a line"
    )


def _row_above(top: list[Line], start: int, header: _Header) -> Line | None:
    """A line that is a row of the table and no title, which shows that `header` is a row of data."""
    if row := _table_around(top, start, header):
        return row
    above, delimiter = top[:start], header.delimiter
    rows = [line for line in above if _is_row(line, delimiter, 2)]
    if rows and _goes_on_below(rows, top[start + 1 :], header):
        return rows[0]
    if {"id", "customid"} & set(map(_name, header.cells)):
        return None
    width = max(place for place, cell in enumerate(header.cells, 1) if cell.strip())
    if width > 1:
        # The delimiters of a sentence add to the cells of its row, and have a space after them.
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
        texts = (line.text[:65536] + "\n" for line in top)
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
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

    def values(lines: list[Line]) -> set[str]:
        cells = (_cells(line, header.delimiter) for line in lines)
        return {row[header.place] for row in cells if len(row) > header.place} - {""}

    # Tables that were joined repeat their titles.
    titles = {line.text for line in rows}
    below = [line for line in below if line.text not in titles]
    return header.cells[0].strip().isdigit() or not values(rows).isdisjoint(values(below))


def _is_row(line: Line, delimiter: str, width: int) -> bool:
    """A spreadsheet pads a title with empty cells."""
    cells = _cells(line, delimiter)
    return len(cells) >= width and any(cell.strip() for cell in cells[1:])


def _cells(line: Line, delimiter: str) -> list[str]:
    return next(csv.reader([line.text[:65536]], delimiter=delimiter, skipinitialspace=True), [])
