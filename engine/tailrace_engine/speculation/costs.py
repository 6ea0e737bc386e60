"""What a step costs on this device, as timed at start."""

import math
import time

import numpy as np
import numpy.typing as npt

from tailrace_engine.messages import SamplingParams
from tailrace_engine.step_plan import NewRow, Runner, Span, StepPlan

_ROUNDS, _LEAST_ROUNDS = 4, 2  # The first round pays for graph capture, and the quickest counts.
_PATIENCE_SECONDS = 2.0  # After this, no round starts but those that must.
_COMPUTE_BOUND = 4  # A step that takes this many times as long as one token's grows with its tokens.
_LONG_CONTEXT, _LONG_TOKENS = 2048, 4  # of the step that times attention


class StepCosts:
    """A step's seconds by its tokens: interpolated between measured sizes, and proportional past them.

    Each token costs `attention_seconds` more for each position before it.
    """

    def __init__(self, seconds_by_size: dict[int, float], attention_seconds: float = 0.0) -> None:
        self.attention_seconds = attention_seconds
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
        few = min(_LONG_TOKENS, largest)
        context = min(_LONG_CONTEXT, *(runner.info.context_limit for runner in runners))
        short: list[dict[int, float]] = [{} for _ in runners]
        long = [math.inf] * len(runners)
        for runner in runners:  # The first step of all loads kernels.
            _time_step(runner, 1)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for number in range(_ROUNDS):
            if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
                break
            for size in sizes:
                for runner, seconds in zip(runners, short, strict=True):
                    seconds[size] = min(seconds.get(size, math.inf), _time_step(runner, size))
                if size >= few and all(seconds[size] > _COMPUTE_BOUND * seconds[1] for seconds in short):
                    break
            long = [min(old, _time_step(each, few, context)) for old, each in zip(long, runners, strict=True)]
        return [
            cls(seconds, max(0.0, attending - seconds[few]) / (few * context))
            for seconds, attending in zip(short, long, strict=True)
        ]

    @property
    def token_seconds(self) -> float:
        """The cost of one more token in a large step."""
        return float(self._seconds[-1] / self._sizes[-1])

    def seconds(self, tokens: npt.ArrayLike) -> npt.NDArray[np.float64]:
        measured = np.interp(np.asarray(tokens), self._sizes, self._seconds)
        return np.asarray(np.maximum(measured, np.multiply(tokens, self.token_seconds)))


def _time_step(runner: Runner, tokens: int, context: int = 0) -> float:
    """Decode some tokens at the end of a `context`. They differ, so that they go to different experts."""
    info = runner.info
    length = max(1, min(max(tokens, context), info.context_limit - 1))
    token_ids = [position % info.vocabulary_size for position in range(length)]
    row = NewRow(0, token_ids, {}, length, SamplingParams(max_tokens=1))
    spans = [
        Span(0, (length - tokens + place) % length, 1, length < info.context_limit) for place in range(tokens)
    ]
    started = time.perf_counter()
    runner.launch(StepPlan(new_rows=[row], spans=spans))()
    return time.perf_counter() - started
