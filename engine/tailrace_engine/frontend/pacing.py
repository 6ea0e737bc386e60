"""Rate limits for output that is costly to send."""

import time

from tailrace_engine.messages import SamplingParams

_CUMULATIVE_SECONDS = 1.0
_FREE_VALUES = 16_384
_COPIES = 3


class Interval:
    """Lets something happen at most once in so many seconds."""

    def __init__(self, seconds: float, *, first_at_once: bool = False) -> None:
        self._seconds = seconds
        self._due = 0.0 if first_at_once else time.monotonic() + seconds

    def has_passed(self) -> bool:
        """A true answer starts the next interval."""
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + self._seconds
        return True


class CumulativePacer:
    """Spaces out the entries of `output: "cumulative"`, each of which repeats all of the output.

    Entries come at most once a second, and together hold at most a few times the values of the newest one.
    """

    def __init__(self, params: SamplingParams, *, resumes: bool) -> None:
        self._values_per_token = 1 if params.logprobs is None else 2 + params.logprobs
        self._interval = Interval(_CUMULATIVE_SECONDS, first_at_once=not resumes)
        self._sent: int | None = None if resumes else 0

    def is_due(self, output_tokens: int, other_values: int = 0) -> bool:
        """A true answer counts the entry as sent."""
        size = self._values_per_token * output_tokens + other_values
        allowed = _FREE_VALUES + _COPIES * size
        if self._sent is None:  # Earlier attempts may have sent an entry of each smaller size.
            self._sent = min(allowed, size * (size - 1) // 2)
        if self._sent + size > allowed or not self._interval.has_passed():
            return False
        self._sent += size
        return True
