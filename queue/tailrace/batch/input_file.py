"""Opens a batch's input, decides what kind of file it is, and reads its rows."""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from typing import BinaryIO

from tailrace.batch.csv_rows import csv_rows, is_header
from tailrace.batch.json_items import json_items
from tailrace.batch.jsonl_rows import jsonl_rows
from tailrace.batch.lines import Line, is_blank, read_lines
from tailrace.batch.rows import FileFormat, InputOptions, Row, prompt_row
from tailrace.errors import TailraceError

_FORMATS: dict[str, FileFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
_TAB_SEPARATED = (".tsv", ".tab")
_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\s*(\[\s*(\{|\Z)|\{\s*\Z)")


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """A file that can be read twice, so a pipe is copied first. `-` is standard input."""
    with ExitStack() as stack:
        file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        if not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        file.seek(0)
        yield file


def read_rows(
    file: BinaryIO, name: Path, options: InputOptions, note: Callable[[str], None]
) -> Iterator[Row]:
    """A row with no id is named for its place among the rows, which blank lines do not change."""
    for place, row in enumerate(_rows(file, name, options, note), 1):
        is_named = row.custom_id is not None or row.fault is not None
        yield row if is_named else row._replace(custom_id=f"row-{place}")


def _rows(file: BinaryIO, name: Path, options: InputOptions, note: Callable[[str], None]) -> Iterable[Row]:
    first = next(dropwhile(is_blank, read_lines(file, options.encoding)), None)
    if first is None:
        return ()
    file_format = options.format or _format_of(name, first, options)
    for option in "column", "image_column", "header_line", "quoting":
        if getattr(options, option) is not None and file_format != "csv":
            raise TailraceError(f"--{option.replace('_', '-')} is for CSV, and this is read as {file_format}")
    lines = read_lines(file, options.encoding)
    if file_format == "jsonl":
        if options.system is not None or options.raw:
            raise TailraceError("--system and --raw are for CSV and text; a JSONL row has its own messages")
        if options.embed:
            raise TailraceError("--embed is for CSV and text; give a JSONL row the `url` /v1/embeddings")
        if _has_an_object_a_line(first, file, options):
            return jsonl_rows(lines)
        return (row._replace(unit="item") for row in jsonl_rows(json_items(file, options.encoding)))
    if file_format == "csv":
        return csv_rows(_all_readable(lines), options, note, name.suffix.lower() in _TAB_SEPARATED)
    return (
        prompt_row(line.number, None, line.text.strip(), options)
        for line in _all_readable(lines)
        if not is_blank(line)
    )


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


def _format_of(name: Path, first: Line, options: InputOptions) -> FileFormat:
    named = _FORMATS.get(name.suffix.lower())
    seen: FileFormat | None = None
    if _is_an_object(first) or _ARRAY_OR_INDENTED_OBJECT.match(first.text):
        seen = "jsonl"
    elif is_header(first, options):
        seen = "csv"
    if named == "text" and seen:
        raise TailraceError(
            f"it is named as text but begins as {seen}: give --format {seen} or --format text"
        )
    if found := named or seen:
        return found
    raise TailraceError("its name does not say what it holds: give --format jsonl, csv or text")


def _all_readable(lines: Iterable[Line]) -> Iterator[Line]:
    """In CSV and text, bytes that cannot be decoded mean that the whole file has another encoding."""
    for line in lines:
        if line.fault:
            raise TailraceError(f"line {line.number}: {line.fault.message}")
        yield line
