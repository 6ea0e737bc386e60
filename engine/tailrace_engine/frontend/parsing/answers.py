"""Parsers of an answer, which is what follows the reasoning. Each writes content and calls to a `Reply`."""

import re
from collections.abc import Callable, Generator, Iterator

from tailrace.wire.tools import ToolUse
from tailrace_engine.frontend.parsing.arguments import Cursor
from tailrace_engine.frontend.parsing.call_formats import (
    HERMES,
    LINE_HEAD,
    PYTHON_TAG,
    CallFormat,
    json_call_opening,
    may_start_call,
    read_calls,
)
from tailrace_engine.frontend.parsing.scanner import BREAK, Scanner

_FENCE = "```"
_BARE_STARTS = "{", f"{_FENCE}\n{{", f"{_FENCE}json\n{{"

Steps = Iterator[None]
"""A parser is a generator. It reads from a scanner, and yields when it needs more text."""


class Field:
    """Text as UTF-8, from which the white space next to a mark can be left out."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._space: list[str] = []

    def write(self, text: str) -> None:
        self.data += ("".join(self._space) + text).replace(BREAK, "").encode()
        self._space.clear()

    def write_trimmed(self, text: str) -> None:
        """Any white space at the end is held, until more is written or `drop_space` is called."""
        if visible := text.rstrip():
            self.write(visible)
        self._space.append(text[len(visible) :])

    def drop_space(self) -> None:
        self._space.clear()


class Reply:
    """The fields so far. They only grow, and of the calls only the last does."""

    def __init__(self) -> None:
        self.reasoning, self.content = Field(), Field()
        self.calls: list[tuple[str, bytearray]] = []
        self.is_thinking = False

    def add_calls(self, calls: list[tuple[str, str]], use: ToolUse) -> None:
        self.content.drop_space()
        for name, arguments in calls:
            if use.parallel or not self.calls:
                self.calls.append((name, bytearray(arguments.encode())))


Parser = Callable[[Scanner, Reply], Steps]


def next_mark(scanner: Scanner, *marks: str) -> Generator[None, None, str]:
    """Wait until it is known which mark comes next, if any."""
    while (mark := scanner.read_mark(*marks)) is None:
        yield
    return mark


def leading_space(scanner: Scanner) -> Generator[None, None, str]:
    pieces = [scanner.read_space()]
    while scanner.is_empty and not scanner.has_ended:
        yield
        pieces.append(scanner.read_space())
    return "".join(pieces)


def copy_until(scanner: Scanner, write: Callable[[str], None], *marks: str) -> Generator[None, None, str]:
    """Returns the mark that ended the text, or "" if the output ended first."""
    while True:
        text, mark = scanner.read_until(*marks)
        write(text)
        if mark or scanner.has_ended:
            return mark or ""
        yield


def plain_answer(scanner: Scanner, reply: Reply) -> Steps:
    yield from copy_until(scanner, reply.content.write)


def line_heads(use: ToolUse, key: str) -> dict[str, str]:
    """The function that each start of a line calls, where the arguments are under `key`."""
    return {LINE_HEAD.replace("KEY", key).replace("NAME", name): name for name in use.functions}


def json_lines(use: ToolUse, key: str, scanner: Scanner, reply: Reply) -> Steps:
    """Calls that a grammar holds to one line each, so their arguments can be passed on as they come.

    An answer that starts in another way is content, unless a call was forced.
    """
    heads = line_heads(use, key)
    while head := (yield from next_mark(scanner, *heads)):
        reply.calls.append((heads[head], arguments := bytearray()))
        # The line's last brace closes the call, and is no part of the arguments.
        while True:
            text, mark = scanner.read_until("}\n")
            text = text.removesuffix("}") if scanner.has_ended and not mark else text
            arguments += text.replace(BREAK, "").encode()
            if mark or scanner.has_ended:
                break
            yield
    if not (reply.calls or use.is_forced):
        yield from plain_answer(scanner, reply)


def blocks_or_content(form: CallFormat, use: ToolUse, scanner: Scanner, reply: Reply) -> Steps:
    """Either calls or content, where a grammar allows no mix. A mark inside the content is then only text."""
    if opening := (yield from next_mark(scanner, form.opening)):
        scanner.unread(opening)
        yield from _blocks(form, use, scanner, reply)
    else:
        yield from plain_answer(scanner, reply)


def free_answer(form: CallFormat, use: ToolUse, scanner: Scanner, reply: Reply) -> Steps:
    """Blocks of calls anywhere in the content, or Llama's bare JSON where it is the whole answer."""
    if form.is_json:
        reply.content.write_trimmed((yield from leading_space(scanner)))
        if start := (yield from next_mark(scanner, "{", PYTHON_TAG)):
            pieces = [start]
            yield from copy_until(scanner, pieces.append)
            text, is_cut = "".join(pieces), scanner.was_cut_before("")
            block = text.removeprefix(PYTHON_TAG).lstrip()
            is_cut = is_cut and (
                start == PYTHON_TAG or any(re.match(json_call_opening(name), block) for name in use.functions)
            )
            if (calls := read_calls(form, block, use, is_cut)) or is_cut:
                reply.add_calls(calls, use)
                return
            scanner.unread(text)
    yield from _blocks(form, use, scanner, reply)


def prompted_answer(use: ToolUse, scanner: Scanner, reply: Reply) -> Steps:
    """A model with no format of its own is asked for lines of JSON, and may add a fence or tags."""
    marks = HERMES.opening, *(f"\n{start}" for start in _BARE_STARTS)
    reply.content.write_trimmed((yield from leading_space(scanner)))
    start = yield from next_mark(scanner, *_BARE_STARTS)
    while start := start or (yield from copy_until(scanner, reply.content.write_trimmed, *marks)):
        if start == HERMES.opening:
            scanner.unread(start)
            yield from _blocks(HERMES, use, scanner, reply)
        elif (yield from _bare_call(start, use, scanner, reply)):
            start = yield from next_mark(scanner, *_BARE_STARTS)
            continue
        start = ""
    reply.content.write("")


def _bare_call(start: str, use: ToolUse, scanner: Scanner, reply: Reply) -> Generator[None, None, bool]:
    """Reads on from the brace that ends `start`. Returns false if what it has read is content."""
    pieces = ["{"]
    for marks in (['"name"'], [":"], [f'"{name}"' for name in use.functions]):
        pieces.append((yield from leading_space(scanner)))
        pieces.append((yield from next_mark(scanner, *marks)))
        if not pieces[-1]:
            reply.content.write_trimmed(start[:-1] + "".join(pieces))
            return False
    yield from copy_until(scanner, pieces.append)
    cursor = Cursor("".join(pieces))
    try:
        cursor.json()
    except (ValueError, RecursionError):  # A grammar holds the call from its name on, so it was cut short.
        cursor.position = len(cursor.text)
    reply.add_calls(read_calls(HERMES, cursor.text[: cursor.position], use), use)
    cursor.accept(_FENCE)
    scanner.unread(cursor.text[cursor.position :].lstrip())
    return True


def _blocks(form: CallFormat, use: ToolUse, scanner: Scanner, reply: Reply) -> Steps:
    """A block is held back until it ends, because a malformed call, or one to no known tool, is content.

    A call that was cut short is neither content nor a call.
    """
    while (yield from copy_until(scanner, reply.content.write_trimmed, form.opening)):
        block, closing = yield from _read_block(form, scanner)
        is_cut = not closing and scanner.was_cut_before(form.closing) and may_start_call(block, use)
        if (calls := read_calls(form, block, use, is_cut)) or is_cut:
            reply.add_calls(calls, use)
            yield from leading_space(scanner)
        else:
            reply.content.write_trimmed(form.opening + block + closing)
    reply.content.write("")


def _read_block(form: CallFormat, scanner: Scanner) -> Generator[None, None, tuple[str, str]]:
    """The text of a block that has just opened, and its closing if it has one."""
    pieces: list[str] = []
    quotes = {opening: rest for opening, *rest in form.quotes}
    marks = (form.closing, *quotes) if form.closing else ()
    while (mark := (yield from copy_until(scanner, pieces.append, *marks))) in quotes:
        pieces.append(mark)
        inside = None
        while inside not in (quotes[mark][0], ""):
            inside = yield from copy_until(scanner, pieces.append, *quotes[mark])
            pieces.append(inside)
    return "".join(pieces), mark
