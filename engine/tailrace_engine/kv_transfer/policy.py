"""Whether the store is worth a request's wait, and how long a wait."""

import time

from tailrace_engine.kv_transfer.messages import Kind, Timings

REST_SECONDS = 2.0
"""How long a store is left alone after a failure, and the least time between two trial loads."""

_MARGIN = 1.25  # Recomputing is surer than loading, so it wins a close call.
_LOOKUP_SHARE = 0.1  # A lookup may take this share of the time to recompute.
_SHORTEST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 10.0


class Policy:
    """`busy` says that other sequences run, so that each exchange with a connector costs a step."""

    def __init__(self, always_load: bool) -> None:
        self.timings: Timings | None = None  # It is None until the first step.
        self._always = always_load
        self._reads_from = self._saves_from = self._next_trial = 0.0

    @property
    def may_save(self) -> bool:
        return time.monotonic() >= self._saves_from

    def may_look_up(self, blocks: int, busy: bool) -> bool:
        """False during a back-off, or if even an instant load would be slower than recomputing."""
        if time.monotonic() < self._reads_from:
            return False
        if self._always or self.timings is None:
            return True
        return 2 * self.timings.step * busy < blocks * self.timings.recompute

    def may_load(self, blocks: int, busy: bool) -> bool:
        assert self.timings is not None  # They came with the lookup.
        seconds = blocks * self.timings.load + self.timings.round_trip + self.timings.step * busy
        pays = self._always or _MARGIN * seconds < blocks * self.timings.recompute
        return pays and time.monotonic() >= self._reads_from

    def take_trial(self) -> float:
        """Seconds for a load that no request waits for, if one is due. It shows a store's recovery."""
        if (now := time.monotonic()) < max(self._next_trial, self._reads_from):
            return 0.0
        self._next_trial = now + REST_SECONDS
        return _LONGEST_WAIT_SECONDS

    def lookup_seconds(self, blocks: int) -> float:
        return self.load_seconds(_LOOKUP_SHARE * blocks)

    def load_seconds(self, blocks: float) -> float:
        if self._always:
            return _LONGEST_WAIT_SECONDS
        return max(_SHORTEST_WAIT_SECONDS, blocks * self.timings.recompute if self.timings else 0.0)

    def failed(self, kind: Kind) -> None:
        """A full store refuses saves and still serves loads, so each kind backs off separately."""
        if kind == "save":
            self._saves_from = time.monotonic() + REST_SECONDS
        else:
            self._reads_from = time.monotonic() + REST_SECONDS
