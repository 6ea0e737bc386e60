"""What a step costs on this device, and so which drafts are worth their place in it."""

import time

import numpy as np
import numpy.typing as npt

from tailrace_engine.messages import SamplingParams
from tailrace_engine.step_plan import NewRow, Runner, Span, StepPlan

_LEAST_GAIN = 1.03  # A smaller gain would be lost in the error of the estimates.
_ROUNDS = 4  # The first round pays for graph capture, and the quickest counts.


class StepCosts:
    """A step's seconds by its tokens: interpolated between measured sizes, and proportional past them."""

    def __init__(self, seconds_by_size: dict[int, float]) -> None:
        self._sizes = np.array(list(seconds_by_size))
        # Noise only adds time, so a larger step bounds a smaller one, and a smaller one a larger.
        seconds = np.minimum.accumulate(np.array(list(seconds_by_size.values()))[::-1])[::-1]
        self._seconds = np.minimum.accumulate(seconds / self._sizes) * self._sizes

    @classmethod
    def measure(cls, runners: list[Runner], largest: int) -> list["StepCosts"]:
        """Times steps that write only the null block, to which a new runner's tables point.

        The runners take turns, as they will in use, so that a busy moment of the host slows them alike.
        """
        sizes = sorted({min(2**power, largest) for power in range(largest.bit_length() + 1)})
        timings = [dict.fromkeys(sizes, float("inf")) for _ in runners]
        row = NewRow(0, [0], {}, 1, SamplingParams(max_tokens=1))
        for size in sizes * _ROUNDS:
            for runner, seconds in zip(runners, timings, strict=True):
                started = time.perf_counter()
                runner.launch(StepPlan(new_rows=[row], spans=[Span(0, 0, 1, samples=True)] * size))()
                seconds[size] = min(seconds[size], time.perf_counter() - started)
        return list(map(cls, timings))

    @property
    def token_seconds(self) -> float:
        """The cost of one more token in a large step."""
        return float(self._seconds[-1] / self._sizes[-1])

    def seconds(self, tokens: npt.ArrayLike) -> npt.NDArray[np.float64]:
        measured = np.interp(np.asarray(tokens), self._sizes, self._seconds)
        return np.asarray(np.maximum(measured, np.multiply(tokens, self.token_seconds)))

    def best(self, busy: int, slots: npt.ArrayLike, gains: npt.ArrayLike, extra: npt.ArrayLike = 0.0) -> int:
        """Which choice, from 1, gives a step of `busy` tokens the most tokens a second. 0 if none helps.

        Each adds `slots` to the step and `extra` seconds besides, and is expected to bring `gains` tokens.
        """
        rates = np.add(busy, gains) / (self.seconds(np.add(busy, slots)) + np.asarray(extra))
        if not len(rates) or rates.max() < _LEAST_GAIN * busy / self.seconds(busy):
            return 0
        return int(rates.argmax()) + 1
