"""An input file as text and as lines, whatever encoding and line ends it was saved with."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.requests import DEFAULT_LIMITS

MAX_LINE_LENGTH = DEFAULT_LIMITS.max_entry_bytes
CODE_FENCE = re.compile(r"\s*```\w*\s*")

# A byte that cannot be decoded reads as a surrogate, and a line feed in the wrong byte order as U+0A00.
_UNDECODED = re.compile("[\ud800-\udfff\u0a00]")
_DOS_END_OF_FILE = "\x1a"
_ADVICE = (
    "give its --encoding, such as cp1252 or utf-16-le; if it is zip, zstd or a spreadsheet, "
    "unpack it or export it as CSV"
)


class Line(NamedTuple):
    """`text` is without its line `end`. `error` says why the line is unusable, and `text` may then be cut."""

    number: int
    text: str
    error: RequestError | None = None
    end: str = "\n"


@contextmanager
def open_text(file: BinaryIO, encoding: str | None) -> Iterator[TextIO]:
    """The file from its start, with line ends as they are. A byte order mark overrides `encoding`."""
    file.seek(0)
    detected = json.detect_encoding(file.read(4))
    if not encoding or detected in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = detected.removesuffix("-sig")
    file.seek(0)
    try:
        text_file = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
    except LookupError:
        problem = f"--encoding '{excerpt(encoding)}' is unknown; one that exists is cp1252"
        raise TailraceError(problem) from None
    try:
        yield text_file
    except UnicodeError:
        raise TailraceError(f"it is not {encoding} text: {_ADVICE}") from None
    finally:
        if not file.closed:
            text_file.detach()


def read_text(path: Path) -> str:
    """A small file, whole."""
    with open_text(io.BytesIO(path.read_bytes()), None) as text_file:
        text = text_file.read()
    if _UNDECODED.search(text) or "\0" in text:
        raise TailraceError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text.removeprefix("\ufeff")


def read_lines(file: BinaryIO, encoding: str | None) -> Iterator[Line]:
    """A Markdown code fence around the whole file, as when it was copied from a chat, is left out."""
    lines = dropwhile(is_blank, _all_lines(file, encoding))
    if (first := next(lines, None)) and not CODE_FENCE.fullmatch(first.text):
        yield from chain([first], lines)
        return
    held: list[Line] = []  # A fence closes the file only if nothing but blank lines follows it.
    for line in lines:
        if not is_blank(line):
            yield from held
            held = []
        if held or CODE_FENCE.fullmatch(line.text):
            held.append(line)
        else:
            yield line


def is_blank(line: Line) -> bool:
    return not line.error and not line.text.strip()


def _all_lines(file: BinaryIO, encoding: str | None) -> Iterator[Line]:
    with open_text(file, encoding) as text_file:
        number = 1
        try:
            while text := text_file.readline(MAX_LINE_LENGTH + 1):
                yield checked_line(number, text, text_file.encoding)
                while len(text) > MAX_LINE_LENGTH and not text.endswith(("\n", "\r")):
                    text = text_file.readline(MAX_LINE_LENGTH + 1)
                number += 1
        except UnicodeError:
            problem = f"at or after line {number}: it is not {text_file.encoding} text: {_ADVICE}"
            raise TailraceError(problem) from None


def checked_line(number: int, text: str, encoding: str) -> Line:
    error = None
    if len(text) > MAX_LINE_LENGTH:
        error = RequestError("too_large", f"it is longer than {MAX_LINE_LENGTH} characters")
    elif _UNDECODED.search(text):
        error = RequestError("invalid_request", f"it is not {encoding} text: {_ADVICE}")
    elif "\0" in text:
        error = RequestError("invalid_request", f"it has a NUL character: remove that, or {_ADVICE}")
    end = text[len(text.rstrip("\r\n")) :] or "\n"
    # Files that were joined have a byte order mark at the start of each.
    return Line(number, text.lstrip("\ufeff").rstrip("\r\n" + _DOS_END_OF_FILE), error, end)
