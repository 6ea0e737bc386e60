"""Make text that came from a user or a model fit for a message, a log or a terminal."""

import os
import re
import traceback

_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# An error's message gives a caller's value, or another library's words, only after one of these marks.
_QUOTATION = re.compile(r"""(?<!\w)b?'|["`]|: |, not | \(""")


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def excerpt(value: str | bytes, limit: int = 60) -> str:
    """One printable line of about `limit` characters, with both ends of a longer value."""
    if len(value) > limit:
        return f"{excerpt(value[: limit // 2], limit)}...{excerpt(value[-(limit // 2) :], limit)}"
    text = value if isinstance(value, str) else value.decode(errors="backslashreplace")
    return "".join(character if character.isprintable() else _escaped(character) for character in text)


def for_terminal(text: str) -> str:
    """Spell out every control character but tab and newline, so that the text cannot drive a terminal."""
    return _TERMINAL_CONTROLS.sub(lambda match: _escaped(match[0]), text)


def before_quotations(message: str) -> str:
    """The start of an error's message, up to where it may begin to quote the request."""
    start, *rest = _QUOTATION.split(message, maxsplit=1)
    return f"{start.rstrip()} ..." if rest else start


def where_raised(error: BaseException) -> str:
    """An error's type and frames without its message, which may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    places = (f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {' < '.join(places)}"
