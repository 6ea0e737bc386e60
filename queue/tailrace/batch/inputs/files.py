"""Decides what kind of file a batch's input is, and reads its rows."""

import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO

from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.csv_rows import csv_rows, is_header
from tailrace.batch.inputs.json_rows import json_items, record_rows, request_rows
from tailrace.batch.inputs.lines import Line, is_blank, read_lines
from tailrace.batch.inputs.rows import FileFormat, InputOptions, Row
from tailrace.wire.errors import TailraceError, require_tables_extra

_FORMATS: dict[str, FileFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_GZIP_SUFFIXES = (".gz", ".gzip")
_GZIP_START, _PARQUET_START = b"\x1f\x8b\x08", b"PAR1\x15"
_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\s*(\[\s*(\{|\Z)|\{\s*\Z)")


def named_format(name: Path) -> FileFormat | None:
    return _FORMATS.get(_unpacked(name).suffix.lower())


def with_ids(rows: Iterable[Row]) -> Iterator[Row]:
    """A row with no id is named for its position among the rows, which blank lines do not change."""
    for position, row in enumerate(rows, 1):
        is_named = row.custom_id is not None or row.error is not None
        yield row if is_named else Row(row.line, f"row-{position}", *row[2:])


def file_rows(
    file: BinaryIO, name: Path, reader: TableReader, partitions: Mapping[str, Any]
) -> Iterator[Row]:
    if not _begins_with(file, _GZIP_START):
        yield from _rows(file, _unpacked(name), reader, partitions)
        return
    with tempfile.TemporaryFile() as unpacked:
        try:
            shutil.copyfileobj(gzip.GzipFile(fileobj=file, mode="rb"), unpacked)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TailraceError(f"its gzip is damaged or cut short: {error}") from None
        yield from _rows(unpacked, _unpacked(name), reader, partitions)


def _unpacked(name: Path) -> Path:
    return name.with_suffix("") if name.suffix.lower() in _GZIP_SUFFIXES else name


def _begins_with(file: BinaryIO, start: bytes) -> bool:
    file.seek(0)
    found = file.read(len(start))
    file.seek(0)
    return found == start


def _rows(file: BinaryIO, name: Path, reader: TableReader, partitions: Mapping[str, Any]) -> Iterable[Row]:
    options = reader.options
    seen = "parquet" if _begins_with(file, _PARQUET_START) else None
    if (options.format or seen or named_format(name)) == "parquet":
        _check_options(options, "parquet")
        require_tables_extra("pyarrow", "Parquet")
        from tailrace.batch.inputs.arrow_rows import parquet_rows

        return parquet_rows(file, reader, partitions)
    first = next(dropwhile(is_blank, read_lines(file, options.encoding)), None)
    if first is None:
        return ()
    # A binary file is refused whole. Read as JSONL, it would give an error row for each of its lines.
    if first.error and "\0" in first.text and not first.text.lstrip().startswith(("{", "[")):
        raise TailraceError(f"line {first.number}: {first.error.message}")
    if first.text.startswith("{\\rtf"):
        raise TailraceError("it is in Rich Text Format: save it as plain text")
    file_format = options.format or _format_of(name, first, reader)
    _check_options(options, file_format)
    if file_format == "jsonl":
        return _json_rows(file, first, reader)
    lines = _all_readable(read_lines(file, options.encoding))
    if file_format == "csv":
        return csv_rows(lines, reader, name.suffix.lower() in (".tsv", ".tab"))
    return _text_rows(lines, reader)


def _check_options(options: InputOptions, file_format: FileFormat) -> None:
    for name in "column", "image_column", "header_line", "quoting":
        is_for_csv = name in ("header_line", "quoting")
        if getattr(options, name) is not None and (
            file_format != "csv" if is_for_csv else file_format == "text"
        ):
            kind = "CSV" if is_for_csv else "tables"
            raise TailraceError(
                f"--{name.replace('_', '-')} is for {kind}, and this is read as {file_format}"
            )


def _json_rows(file: BinaryIO, first: Line, reader: TableReader) -> Iterable[Row]:
    options = reader.options
    has_lines = _has_an_object_a_line(first, file, options)
    read = partial(read_lines if has_lines else json_items, file, options.encoding)
    as_table = "or read it as a table, with --column or --template"
    if options.column is not None or options.template is not None:
        rows = record_rows(read, reader)
    elif options.system is not None or options.raw or options.image_column is not None:
        problem = "--system, --raw and --image-column are not for requests"
        raise TailraceError(f"{problem}: give a JSONL row its own messages, {as_table}")
    elif flag := options.pooling_flag:
        url = "/v1/embeddings" if options.embed else "/v1/pooling"
        raise TailraceError(f"{flag} is not for requests: give a JSONL row the `url` {url}, {as_table}")
    else:
        rows = request_rows(read(), reader)
    return rows if has_lines else (row._replace(unit="item") for row in rows)


def _text_rows(lines: Iterable[Line], reader: TableReader) -> Iterator[Row]:
    """Text is a table whose one column is `prompt`."""
    reader.check(["prompt"])
    columns = reader.columns(["prompt"])
    for line in lines:
        if not is_blank(line):
            cells = {"prompt": line.text if reader.options.entities else line.text.strip()}
            if reader.keep:
                reader.keep(cells)
            yield reader.row(line.number, columns, cells)


def _has_an_object_a_line(first: Line, file: BinaryIO, options: InputOptions) -> bool:
    """A broken first line of JSONL is one error row, so the line after it is looked at too."""
    if _ARRAY_OR_INDENTED_OBJECT.match(first.text) and not first.text.rstrip().endswith("]"):
        return False
    if not first.text.lstrip().startswith(("[", "{")) or _is_an_object(first):
        return True
    lines = (line for line in read_lines(file, options.encoding) if not is_blank(line))
    second = next(islice(lines, 1, None), None)
    if first.text.lstrip().startswith("["):
        return second is not None and _is_an_object(second)
    return second is None or not second.text.lstrip().startswith('"')


def _is_an_object(line: Line) -> bool:
    return line.text.lstrip().startswith("{") and line.text.rstrip().endswith("}")


def _format_of(name: Path, first: Line, reader: TableReader) -> FileFormat:
    named = _FORMATS.get(name.suffix.lower())
    seen: FileFormat | None = None
    if _is_an_object(first) or _ARRAY_OR_INDENTED_OBJECT.match(first.text):
        seen = "jsonl"
    elif is_header(first, reader):
        seen = "csv"
    if named == "text" and seen:
        advice = f"give --format {seen} or --format text"
        raise TailraceError(f"it is named as text but begins as {seen}: {advice}")
    if found := named or seen:
        return found
    raise TailraceError("its name does not say what it holds: give --format jsonl, csv or text")


def _all_readable(lines: Iterable[Line]) -> Iterator[Line]:
    """In CSV and text, bytes that cannot be decoded mean that the whole file has another encoding."""
    for line in lines:
        if line.error:
            raise TailraceError(f"line {line.number}: {line.error.message}")
        yield line
