"""The items of a JSON array, or a series of indented objects, read one at a time to keep memory flat."""

import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from tailrace.batch.lines import CODE_FENCE, LONGEST_LINE, Line, checked_line, open_text
from tailrace.errors import TailraceError

_MARK = re.compile(r'\\.|[][{}",\n]')
_BLOCK_CHARACTERS = 2**16


def json_items(file: BinaryIO, encoding: str | None) -> Iterator[Line]:
    """Each is numbered by its place. Raises where a fault leaves it unclear where the next one begins."""
    with open_text(file, encoding) as text_file:
        place, pieces, size = 1, [], 0
        try:
            for piece, ends_item in _pieces(text_file):
                if size <= LONGEST_LINE:
                    pieces.append(piece)
                    size += len(piece)
                if ends_item:
                    item = checked_line(place, "".join(pieces), text_file.encoding)
                    pieces, size = [], 0
                    if item.text.strip() and not CODE_FENCE.fullmatch(item.text):
                        yield item
                        place += 1
        except _Unclosed as error:
            raise TailraceError(f"item {place}: {error} is not closed, so the JSON is broken there") from None


class _Unclosed(Exception):
    pass


def _pieces(text_file: TextIO) -> Iterator[tuple[str, bool]]:
    """The text, less the outer brackets and the commas between items, and whether an item ends with each."""
    depth, in_array, in_string = 0, False, False
    while block := text_file.read(_BLOCK_CHARACTERS):
        if (len(block) - len(block.rstrip("\\"))) % 2:  # An escape stays in one block.
            block += text_file.read(1)
        start = 0
        for match in _MARK.finditer(block):
            mark = match[0]
            if in_string and mark == "\n":
                raise _Unclosed("a quote")
            if in_string or mark == '"':
                in_string ^= mark == '"'
            elif not depth and mark in (",", "]" if in_array else "["):
                in_array ^= mark != ","
                yield block[start : match.start()], True
                start = match.end()
            elif mark in ("{", "["):
                if not depth:
                    yield block[start : match.start()], True
                    start = match.start()
                depth += 1
            elif mark in ("}", "]") and depth and not (depth := depth - 1):
                yield block[start : match.end()], True
                start = match.end()
        yield block[start:], False
    if depth or in_array or in_string:
        raise _Unclosed("a quote" if in_string else "a bracket")
    yield "", True
