"""Finds marks in text that arrives in pieces, in time that is linear in the text."""

import re
from functools import lru_cache

# This goes inside text that only spells a mark, so that it is not read as one. No decoded text has it.
BREAK = "\udfff\udffe"


@lru_cache(256)
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """A pattern for the whole marks, their proper prefixes, and the length of the longest."""
    whole = re.compile("|".join(map(re.escape, marks)) or "(?!)")
    prefixes = frozenset(mark[:cut] for mark in marks for cut in range(1, len(mark)))
    return whole, prefixes, max(map(len, prefixes), default=0)


class Scanner:
    """What it reads, joined up, does not depend on how the text was cut. No mark may start with another."""

    def __init__(self) -> None:
        self.has_ended = False
        self.cut_by: str | None = None  # the stop string that ended the output, or "" for a limit
        self._text, self._position = "", 0

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._position, self.has_ended = self._text[self._position :] + text, 0, is_last

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._text)

    def was_cut_before(self, closing: str) -> bool:
        """Whether the model had more to write. A stop string that is the `closing` mark cuts nothing off."""
        return self.cut_by is not None and not (closing and closing in self.cut_by)

    def unread(self, text: str) -> None:
        self._text, self._position = text + self._text[self._position :], 0

    def read_until(self, *marks: str) -> tuple[str, str | None]:
        """The text before the next mark, and that mark. Text that may yet become a mark stays unread."""
        whole, prefixes, longest = _patterns(marks)
        text, start = self._text, self._position
        tail = () if self.has_ended else range(max(start, len(text) - longest), len(text))
        end = next((place for place in tail if text[place:] in prefixes), len(text))
        if (match := whole.search(text, start)) and match.start() < end:
            self._position = match.end()
            return text[start : match.start()], match[0]
        self._position = end
        return text[start:end], None

    def read_space(self) -> str:
        start = self._position
        while self._text[self._position : self._position + 1].isspace():
            self._position += 1
        return self._text[start : self._position]

    def read_mark(self, *marks: str) -> str | None:
        """The mark that comes next, or "" if none does. None means that more text is needed to tell."""
        for mark in marks:
            if self._text.startswith(mark, self._position):
                self._position += len(mark)
                return mark
        left = len(self._text) - self._position
        may_come = any(left < len(mark) and mark.startswith(self._text[self._position :]) for mark in marks)
        return None if may_come and not self.has_ended else ""
