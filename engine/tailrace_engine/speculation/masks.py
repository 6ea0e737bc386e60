"""A grammar's masks at the positions of guessed tokens."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from tailrace_engine.grammar import Grammars
from tailrace_engine.grammar_matcher import Matcher
from tailrace_engine.scheduling.sequence import Sequence

Masks = dict[Sequence, list[bytes]]


class MasksAhead:
    """Computes them in a thread of its own. A step goes on with those that are done in time."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, "grammar-ahead")
        self._job: Future[None] | None = None

    def after_each(self, guesses: dict[Sequence, list[int]], seconds: float) -> Masks:
        """The mask after each guess, up to the first that the grammar rules out."""
        masks: Masks = {sequence: [] for sequence in guesses}
        if guesses and (self._job is None or self._job.done()):
            work = [(self._grammars.copy_matcher(s), guesses[s], masks[s]) for s in guesses]
            self._job = self._thread.submit(_follow, work, time.monotonic() + seconds)
            wait([self._job], seconds)
        return {sequence: done.copy() for sequence, done in masks.items()}


def _follow(work: list[tuple[Matcher, list[int], list[bytes]]], deadline: float) -> None:
    for matcher, token_ids, masks in work:
        for token_id in token_ids:
            if time.monotonic() > deadline or not matcher.try_consume_tokens([token_id]):
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
