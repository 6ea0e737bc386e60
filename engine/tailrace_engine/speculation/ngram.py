"""Prompt lookup: drafts that a sequence goes on as it did the last time that it ended in the same tokens."""

import sys
from itertools import cycle, islice

from tailrace_engine.core.sequence import Sequence
from tailrace_engine.speculation.proposer import Draft, Proposer
from tailrace_engine.step_plan import NewRow

LONGEST_MATCH = 16


class NgramProposer(Proposer):
    """Keeps each row's tokens as the characters of a string, which Python searches at native speed."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def set_row(self, new: NewRow) -> None:
        self._texts[new.row] = ""

    def seconds(self, sequences: list[Sequence], depth: int) -> float:
        return 0.0

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        drafts = {}
        for sequence, count in wanted.items():
            text, token_ids = self._texts[sequence.row], sequence.token_ids
            text += "".join([chr(token_id % sys.maxunicode) for token_id in token_ids[len(text) :]])
            self._texts[sequence.row] = text
            end, length = _longest_match(text)
            if length:  # A copy that reaches the end of the sequence repeats what it has copied.
                drafts[sequence] = Draft(list(islice(cycle(token_ids[end : end + count]), count)), length)
        return drafts


def _longest_match(text: str) -> tuple[int, int]:
    """The end and length of the longest earlier copy of the text's ending, and of equals the latest."""
    end, length = len(text) - 1, 0
    while length < LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
        length += 1
        end = start + length
    return end, length
