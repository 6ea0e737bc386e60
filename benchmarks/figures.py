"""Computes a round's throughput and latencies from the times at which its tokens arrived."""

import statistics
import time
from itertools import pairwise
from typing import Any

import msgspec
import numpy

from benchmarks.workloads import Job
from tailrace import Result, TailraceError


class Trace(msgspec.Struct):
    """What the reader of one request saw. Times are seconds since the round's first request was sent."""

    deliveries: list[float] = []  # each time that tokens arrived
    ended: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def record(self, result: Result, started: float) -> None:
        self.ended = time.perf_counter() - started
        if result.error:
            raise TailraceError(f"a request failed: {result.error.message}")
        if tokens := sum(len(output.token_ids) for output in result.outputs):
            self.deliveries.append(self.ended)
            self.output_tokens += tokens
        if result.usage:
            self.prompt_tokens, self.cached_tokens = result.usage.prompt_tokens, result.usage.cached_tokens


class Figures(msgspec.Struct):
    tokens_per_second: float
    wall_seconds: float
    first_token_median_ms: float
    first_token_p99_ms: float
    between_tokens_median_ms: float
    between_tokens_p99_ms: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


def summarize(jobs: list[Job], traces: list[Trace], sampling: dict[str, Any]) -> Figures:
    """Raises unless the target did exactly the work that it was given."""
    for number, (job, trace) in enumerate(zip(jobs, traces, strict=True), 1):
        asked = len(job.prompt_token_ids), job.max_tokens * (sampling.get("n") or 1)
        if (trace.prompt_tokens, trace.output_tokens) != asked or not trace.deliveries:
            raise TailraceError(
                f"request {number} has {asked[0]} prompt tokens and asks for {asked[1]}, but the target read "
                f"{trace.prompt_tokens} and gave {trace.output_tokens} in {len(trace.deliveries)} deliveries"
            )
    wall_seconds = max(trace.ended for trace in traces)
    output_tokens = sum(trace.output_tokens for trace in traces)
    gaps = [later - earlier for trace in traces for earlier, later in pairwise(trace.deliveries)]
    return Figures(
        output_tokens / wall_seconds,
        wall_seconds,
        *_median_and_p99_ms([trace.deliveries[0] for trace in traces]),
        *_median_and_p99_ms(gaps or [0.0]),
        sum(trace.prompt_tokens for trace in traces),
        output_tokens,
        sum(trace.cached_tokens for trace in traces),
    )


def median_of(rounds: list[Figures]) -> Figures:
    """Take the median of each figure separately. Counts stay whole numbers."""
    columns: Any = zip(*map(msgspec.structs.astuple, rounds), strict=True)
    return Figures(*(type(column[0])(statistics.median(column)) for column in columns))


def _median_and_p99_ms(seconds: list[float]) -> tuple[float, float]:
    median, p99 = numpy.percentile(seconds, [50, 99])
    return 1000 * float(median), 1000 * float(p99)
