"""Every Prometheus metric of a worker. The event loop records, and a scrape reads from another thread."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

import structlog
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tailrace.consumer import Claim
from tailrace.control.status import QueueDepth, WorkerInfo
from tailrace.wire.errors import ErrorCode
from tailrace.wire.messages import Result
from tailrace_engine.frontend.output_processor import RequestState
from tailrace_engine.frontend.pacing import Interval
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_engine.messages import CoreInfo, Load, StepOutput

SECONDS_BETWEEN_WARNINGS = 10.0


@dataclass(slots=True, eq=False)
class Attempt:
    """One request's time on this worker. Moments are this host's Unix milliseconds, or 0 until then."""

    claim: Claim
    request: RequestState | None = None
    claimed_ms: int = 0
    first_token_ms: int = 0
    stalled_ms: int = 0  # of the request's latest token that was followed by a step without one

    @property
    def is_resumed(self) -> bool:
        return self.claim.progress_length > 0


SpanWriter = Callable[[Attempt, str, Result | None], None]


class Histogram:
    """Unlike prometheus-client's histogram, this takes no lock, and counts a whole batch in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [*bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, name: str, meaning: str) -> Metric:
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts.copy()), strict=True)
        return HistogramMetricFamily(name, meaning, buckets=list(buckets), sum_value=self._sum)


class WorkerMetrics:
    """Every label's values exist from the start, so that `rate` sees a first error and no dict grows."""

    def __init__(self, write_spans: SpanWriter | None = None) -> None:
        self.outcomes = dict.fromkeys(["finished", *get_args(ErrorCode)], 0)
        self.releases = dict.fromkeys(["hand_back", "acquit", "abandon", "lease_lost"], 0)
        self.resumes = self.generated_tokens = self.prompt_tokens = self.cached_tokens = 0
        self.queue_seconds = Histogram(_one_two_five(-3, 3))
        self.first_token_seconds = Histogram(_one_two_five(-3, 3))
        self.between_tokens_seconds = Histogram(_one_two_five(-3, 1))
        self.request_seconds = Histogram(_one_two_five(-2, 3))
        self.n = Histogram([2**power for power in range(8)])
        self.longest_output = Histogram(_one_two_five(0, 4))
        self.heartbeat_at: float | None = None  # by `time.monotonic`, and None until the worker serves
        self._write_spans = write_spans
        self._tokens_at_heartbeat = self._kv_store_failures = 0
        self._kv_store_warnings = Interval(SECONDS_BETWEEN_WARNINGS, first_at_once=True)
        # The keys of the requests that got a token in the latest step that gave any, and that step's end.
        self._decoding: set[int] = set()
        self._decoded_ms = 0

    def start(self) -> None:
        self.heartbeat_at = time.monotonic()

    def record_claim(self, attempt: Attempt) -> None:
        attempt.claimed_ms = time.time_ns() // 1_000_000
        if attempt.claim.terminal_error:
            return
        if attempt.is_resumed:
            self.resumes += 1
        else:
            self.queue_seconds.observe(_seconds(attempt.claim.host_arrival_ms, attempt.claimed_ms))

    def record_step(self, step: StepOutput, by_key: Mapping[int, Attempt]) -> None:
        """Requests that also got a token in the previous step have the same gap, and are counted together."""
        keys = [update.key for update in step.updates if update.token_id is not None]
        if len(keys) < len(step.updates):
            keys += [update.key for update in step.updates for _ in update.beam_round or ()]
        if not keys:
            return
        self.generated_tokens += len(keys)
        decoding, now_ms = set(keys), step.finished_ms
        num_steady = len(decoding)
        for key in decoding ^ self._decoding:
            num_steady -= key in decoding
            if attempt := by_key.get(key):
                if key in decoding:
                    self._record_joining_token(attempt, now_ms)
                else:
                    attempt.stalled_ms = self._decoded_ms
        self.between_tokens_seconds.observe(_seconds(self._decoded_ms, now_ms), num_steady)
        self._decoding, self._decoded_ms = decoding, now_ms

    def _record_joining_token(self, attempt: Attempt, now_ms: int) -> None:
        """The token is the request's first on this worker, or its first after a stall."""
        if attempt.first_token_ms:
            self.between_tokens_seconds.observe(_seconds(attempt.stalled_ms, now_ms))
            return
        attempt.first_token_ms = now_ms
        if not attempt.is_resumed:
            self.first_token_seconds.observe(_seconds(attempt.claim.host_arrival_ms, now_ms))

    def record_finish(self, attempt: Attempt, last: Result) -> None:
        outcome = last.error.code if last.error else "finished"
        self.outcomes[outcome if outcome in self.outcomes else "failed"] += 1
        if last.usage and last.metrics and last.metrics.first_scheduled_ms:
            self.prompt_tokens += last.usage.prompt_tokens
            self.cached_tokens += last.usage.cached_tokens
        if attempt.request and last.metrics and not last.error:
            self.request_seconds.observe(_seconds(attempt.claim.arrival_ms, last.metrics.finish_ms))
            self.n.observe(attempt.request.n)
            self.longest_output.observe(attempt.request.longest_sample_tokens)
        if self._write_spans:
            self._write_spans(attempt, outcome, last)

    def record_release(self, attempt: Attempt, reason: str) -> None:
        self.releases[reason] += 1
        if self._write_spans:
            self._write_spans(attempt, reason, None)

    def record_heartbeat(self, worker: WorkerInfo, core: CoreInfo, load: Load) -> None:
        """Put the latest rates in `worker`, and log the KV store's failures, since the core has no log."""
        now, tokens = time.monotonic(), self.generated_tokens
        assert self.heartbeat_at is not None
        worker.tokens_per_second = round((tokens - self._tokens_at_heartbeat) / (now - self.heartbeat_at), 1)
        worker.kv_cache_usage = round(_kv_cache_usage(core, load), 4)
        self.heartbeat_at, self._tokens_at_heartbeat = now, tokens
        store = load.attached(TransferCounts)
        if store and store.failures > self._kv_store_failures and self._kv_store_warnings.has_passed():
            structlog.get_logger().warning(
                "trouble with the KV store", worker=worker.name, reason=store.problem
            )
            self._kv_store_failures = store.failures

    def families(self) -> Iterator[Metric]:
        yield _by_label("tailrace_requests", "Requests that ended here.", "outcome", self.outcomes)
        yield _by_label("tailrace_releases", "Requests that left unfinished.", "reason", self.releases)
        for name, meaning, value in (
            ("resumes", "Requests claimed with earlier progress.", self.resumes),
            ("generated_tokens", "Tokens sampled.", self.generated_tokens),
            ("prompt_tokens", "Prompt tokens of ended requests that had been scheduled.", self.prompt_tokens),
            ("cached_tokens", "Prompt tokens that the prefix cache had.", self.cached_tokens),
        ):
            yield CounterMetricFamily(f"tailrace_{name}", meaning, value)
        for name, meaning, histogram in (
            ("queue_time_seconds", "From arrival to the claim.", self.queue_seconds),
            ("time_to_first_token_seconds", "From arrival to the first token.", self.first_token_seconds),
            ("time_between_tokens_seconds", "Between a request's tokens.", self.between_tokens_seconds),
            ("request_duration_seconds", "From arrival to an end with no error.", self.request_seconds),
            ("request_n", "Outputs that a request asked for.", self.n),
            ("request_longest_output_tokens", "Tokens in a request's longest sample.", self.longest_output),
        ):
            yield histogram.family(f"tailrace_{name}", meaning)


def engine_families(worker: WorkerInfo, core: CoreInfo, load: Load) -> Iterator[Metric]:
    labels = {"worker": worker.name, "model": worker.model, "revision": worker.revision}
    info = GaugeMetricFamily("tailrace_worker_info", "What the worker serves.", labels=[*labels, "device"])
    info.add_metric([*labels.values(), worker.device], 1)
    yield info
    for name, meaning, value in (
        ("sequences_running", "Sequences in the batch.", load.running),
        ("sequences_waiting", "Sequences that the engine holds outside the batch.", load.waiting),
        ("sequences_limit", "The most sequences in a batch.", core.max_seqs),
        ("kv_cache_capacity_tokens", "Size of the KV cache.", core.kv_cache_tokens),
        ("kv_cache_usage_ratio", "Share of the KV cache that sequences hold.", _kv_cache_usage(core, load)),
    ):
        yield GaugeMetricFamily(f"tailrace_{name}", meaning, value)
    for name, meaning, value in (
        ("computed_tokens", "Tokens run through the model.", load.computed_tokens),
        ("preemptions", "Times a sequence lost its blocks.", load.preemptions),
        ("drafted_tokens", "Draft tokens that the model checked.", load.drafted_tokens),
        ("accepted_tokens", "Draft tokens that were accepted.", load.accepted_tokens),
    ):
        yield CounterMetricFamily(f"tailrace_{name}", meaning, value)
    if counts := load.attached(TransferCounts):
        yield from _kv_store_families(counts)


def _kv_store_families(counts: TransferCounts) -> Iterator[Metric]:
    for name, meaning, value in (
        ("queried_tokens", "Tokens looked up in the KV store.", counts.queried),
        ("hit_tokens", "Tokens that a lookup found.", counts.hit),
        ("loaded_tokens", "Tokens loaded into the KV cache.", counts.loaded),
        ("declined_tokens", "Tokens found, but quicker to recompute.", counts.declined),
        ("lost_tokens", "Tokens that a load lacked: missing, damaged or late.", counts.lost),
        ("saved_tokens", "Tokens added to the store.", counts.saved),
        ("failures", "Lookups, loads and saves that failed or were late.", counts.failures),
    ):
        yield CounterMetricFamily(f"tailrace_kv_store_{name}", meaning, value)
    for name, meaning, rate in (
        ("load", "The measured rate of loading.", counts.load_rate),
        ("recompute", "The measured rate of prefill.", counts.recompute_rate),
    ):
        yield GaugeMetricFamily(f"tailrace_kv_store_{name}_tokens_per_second", meaning, rate)


def queue_families(depths: Mapping[int, QueueDepth]) -> Iterator[Metric]:
    """Each shard has its own series, because workers may serve overlapping sets of shards."""
    for name, meaning, field in (
        ("waiting_requests", "Requests that no worker holds.", "waiting"),
        ("running_requests", "Requests that a worker holds.", "running"),
        ("dead_entries", "Entries in the dead stream.", "dead"),
        ("oldest_wait_seconds", "Age of the oldest waiting request.", "oldest_wait_seconds"),
    ):
        family = GaugeMetricFamily(f"tailrace_queue_{name}", meaning, labels=["shard"])
        for shard, depth in depths.items():
            family.add_metric([str(shard)], getattr(depth, field))
        yield family


def _kv_cache_usage(core: CoreInfo, load: Load) -> float:
    return 1 - load.free_blocks / core.kv_blocks


def _by_label(name: str, meaning: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _one_two_five(lowest_power: int, highest_power: int) -> list[float]:
    """Bucket bounds of 1, 2 and 5 times each power of ten."""
    return [float(f"{digit}e{power}") for power in range(lowest_power, highest_power + 1) for digit in "125"]


def _seconds(start_ms: int, end_ms: int) -> float:
    """Never negative, though a clock may be set back between the two moments."""
    return max(0, end_ms - start_ms) / 1000
