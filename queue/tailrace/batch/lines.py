"""An input file's lines, whatever encoding and line ends it was saved with."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile
from typing import BinaryIO, NamedTuple, TextIO

from tailrace.errors import RequestError, TailraceError
from tailrace.safe_text import excerpt
from tailrace.wire.envelope import DEFAULT_LIMITS

LONGEST_LINE = DEFAULT_LIMITS.max_entry_bytes
CODE_FENCE = re.compile(r"\s*```\w*\s*")

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip: unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it",
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document: save it as CSV",
    b"PAR1": "in Parquet format: export it as JSONL",
    b"{\\rtf": "in Rich Text Format: save it as plain text",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
_DOS_END_OF_FILE = "\x1a"


class Line(NamedTuple):
    """`text` is without its line `end`. `fault` says why it cannot be used, and `text` may then be cut."""

    number: int
    text: str
    fault: RequestError | None = None
    end: str = "\n"


@contextmanager
def open_text(file: BinaryIO, encoding: str | None) -> Iterator[TextIO]:
    """From the file's start, with line ends as they are."""
    file.seek(0)
    encoding = _encoding_of(file.read(4096), encoding)
    file.seek(0)
    try:
        text_file = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise TailraceError(
            f"--encoding '{excerpt(encoding)}' is unknown; one that exists is cp1252"
        ) from None
    try:
        yield text_file
    except UnicodeError:
        raise TailraceError(_not_text(encoding)) from None
    finally:
        if not file.closed:
            text_file.detach()


def read_lines(file: BinaryIO, encoding: str | None) -> Iterator[Line]:
    """A Markdown code fence around the whole file, as when it was copied from a chat, is left out."""
    lines = dropwhile(is_blank, _all_lines(file, encoding))
    if (first := next(lines, None)) and not CODE_FENCE.fullmatch(first.text):
        yield from chain([first], lines)
        return
    held: list[Line] = []
    for line in lines:
        if not is_blank(line):
            yield from held
            held = []
        if held or CODE_FENCE.fullmatch(line.text):
            held.append(line)
        else:
            yield line


def is_blank(line: Line) -> bool:
    return not line.fault and not line.text.strip()


def _all_lines(file: BinaryIO, encoding: str | None) -> Iterator[Line]:
    with open_text(file, encoding) as text_file:
        number = 1
        try:
            while text := text_file.readline(LONGEST_LINE + 1):
                yield checked_line(number, text, text_file.encoding)
                while len(text) > LONGEST_LINE and not text.endswith(("\n", "\r")):
                    text = text_file.readline(LONGEST_LINE + 1)
                number += 1
        except UnicodeError:
            raise TailraceError(f"at or after line {number}: {_not_text(text_file.encoding)}") from None


def checked_line(number: int, text: str, encoding: str) -> Line:
    fault = None
    if len(text) > LONGEST_LINE:
        fault = RequestError("too_large", f"it is longer than {LONGEST_LINE} characters")
    elif _UNDECODED.search(text):
        fault = RequestError("invalid_request", _not_text(encoding))
    elif "\0" in text:
        problem = "it has a NUL character: remove that, or give --encoding if the file is UTF-16"
        fault = RequestError("invalid_request", problem)
    end = text[len(text.rstrip("\r\n")) :] or "\n"
    # Files that were joined have a byte order mark at the start of each.
    return Line(number, text.lstrip("\ufeff").rstrip("\r\n" + _DOS_END_OF_FILE), fault, end)


def _not_text(encoding: str) -> str:
    return f"it is not {encoding} text: save the file as UTF-8, or give --encoding, such as cp1252"


def _encoding_of(start: bytes, given: str | None) -> str:
    for signature, problem in _NOT_TEXT.items():
        if start.startswith(signature):
            raise TailraceError(f"it is {problem}")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if given:
        return given
    # UTF-16 with no mark: each ASCII character has a zero byte beside it.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
