"""When a request with `output: "cumulative"` gets its next entry, each of which repeats all of the output."""

from tailrace_engine.timing import Interval

_INTERVAL_SECONDS = 1.0
_FREE_VALUES = 16_384
_COPIES = 3


class CumulativePace:
    """Entries come at most once a second, and together hold at most a few copies of the newest one.

    A size counts an entry's tokens and logprobs.
    """

    def __init__(self, *, resumes: bool) -> None:
        self._interval = Interval(_INTERVAL_SECONDS, first_at_once=not resumes)
        self._sent: int | None = None if resumes else 0

    def is_due(self, size: int) -> bool:
        """If so, the entry counts as sent."""
        allowed = _FREE_VALUES + _COPIES * size
        if self._sent is None:  # Earlier attempts may have sent an entry of each smaller size.
            self._sent = min(allowed, size * (size - 1) // 2)
        if self._sent + size > allowed or not self._interval.has_passed():
            return False
        self._sent += size
        return True
