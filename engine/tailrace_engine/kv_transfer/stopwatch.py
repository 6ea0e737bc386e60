"""Keeps measuring what loading and recomputing cost."""

import math
from collections import deque
from statistics import median_low

from tailrace_engine.kv_transfer.messages import Timings
from tailrace_engine.messages import CoreInfo
from tailrace_engine.step_plan import Span

_SAMPLES = 5


def timed_prefill_tokens(info: CoreInfo) -> int:
    """The smallest prefill that is timed. A smaller one would make recomputing seem too slow."""
    return max(2, info.max_step_tokens // 4)


class Stopwatch:
    """Each timing is the median of the last few, so that one hiccup changes nothing and three do."""

    def __init__(self, info: CoreInfo, seconds_per_token: float) -> None:
        self._block_size, self._least_prefill = info.block_size, timed_prefill_tokens(info)
        self.loads: deque[float] = deque(maxlen=_SAMPLES)
        self.round_trips: deque[float] = deque(maxlen=_SAMPLES)
        self._recomputes = deque([seconds_per_token * info.block_size], _SAMPLES)
        self._steps: deque[float] = deque(maxlen=_SAMPLES)

    def stepped(self, spans: list[Span], seconds: float) -> None:
        tokens = sum(span.count for span in spans)
        if 2 * len(spans) > tokens:
            self._steps.append(seconds)
        elif tokens >= self._least_prefill:
            self._recomputes.append(seconds / tokens * self._block_size)

    def read(self) -> Timings:
        return Timings(
            load=median_low(self.loads or [math.inf]),
            recompute=median_low(self._recomputes),
            round_trip=median_low(self.round_trips or [0.0]),
            step=median_low(self._steps or [0.0]),
        )
