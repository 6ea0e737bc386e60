"""Turns what happens to requests into metrics and spans, once a step and once a request."""

import time
from collections.abc import Callable

from tailrace.consumer import Claim
from tailrace.messages import Result
from tailrace_engine.core_messages import StepOutput
from tailrace_engine.open_request import OpenRequest
from tailrace_worker.monitoring.attempt import Attempt
from tailrace_worker.monitoring.metrics import WorkerMetrics

SpanWriter = Callable[[Attempt, str, Result | None], None]


class Recorder:
    """Each claim is `claimed`, then perhaps `started`, and last either `ended` or `released`."""

    def __init__(self, write_spans: SpanWriter | None = None) -> None:
        self.metrics = WorkerMetrics()
        self._write_spans = write_spans
        self._by_claim: dict[Claim, Attempt] = {}
        self._by_key: dict[int, Attempt] = {}
        # The requests that got a token in the latest step that gave any, and when that ended.
        self._drawing: set[int] = set()
        self._drew_ms = 0

    def claimed(self, claim: Claim) -> None:
        attempt = self._by_claim[claim] = Attempt(claim, time.time_ns() // 1_000_000)
        if claim.verdict:
            return
        if attempt.is_resumed:
            self.metrics.resumes += 1
        else:
            self.metrics.queue_seconds.observe(_seconds(claim.host_arrival_ms, attempt.claimed_ms))

    def started(self, claim: Claim, request: OpenRequest) -> None:
        attempt = self._by_key[request.key] = self._by_claim[claim]
        attempt.request = request

    def stepped(self, step: StepOutput) -> None:
        """Requests that drew in the last step too have all waited equally long, and are counted together."""
        keys = [update.key for update in step.updates if update.token_id is not None]
        if len(keys) < len(step.updates):
            keys += [update.key for update in step.updates for _ in update.beam_round or ()]
        if not keys:
            return
        self.metrics.generated_tokens += len(keys)
        drawing, now_ms = set(keys), step.finished_ms
        steady = len(drawing)
        for key in drawing ^ self._drawing:
            steady -= key in drawing
            if attempt := self._by_key.get(key):
                if key in drawing:
                    self._joined_batch(attempt, now_ms)
                else:
                    attempt.paused_ms = self._drew_ms
        self.metrics.between_tokens_seconds.observe(_seconds(self._drew_ms, now_ms), steady)
        self._drawing, self._drew_ms = drawing, now_ms

    def ended(self, claim: Claim, last: Result) -> None:
        outcome, metrics = last.error.code if last.error else "finished", self.metrics
        request = self._leave(claim, outcome, last).request
        metrics.outcomes[outcome if outcome in metrics.outcomes else "failed"] += 1
        if last.usage and last.metrics and last.metrics.first_scheduled_ms:
            metrics.prompt_tokens += last.usage.prompt_tokens
            metrics.cached_tokens += last.usage.cached_tokens
        if request and last.metrics and not last.error:
            metrics.request_seconds.observe(_seconds(claim.arrival_ms, last.metrics.finish_ms))
            metrics.n.observe(request.n)
            metrics.longest_output.observe(request.longest_sample_tokens)

    def released(self, claim: Claim, reason: str) -> None:
        self._leave(claim, reason, None)
        self.metrics.releases[reason] += 1

    def _joined_batch(self, attempt: Attempt, now_ms: int) -> None:
        if attempt.first_token_ms:
            self.metrics.between_tokens_seconds.observe(_seconds(attempt.paused_ms, now_ms))
            return
        attempt.first_token_ms = now_ms
        if not attempt.is_resumed:
            self.metrics.first_token_seconds.observe(_seconds(attempt.claim.host_arrival_ms, now_ms))

    def _leave(self, claim: Claim, outcome: str, last: Result | None) -> Attempt:
        attempt = self._by_claim.pop(claim)
        if attempt.request:
            del self._by_key[attempt.request.key]
        if self._write_spans:
            self._write_spans(attempt, outcome, last)
        return attempt


def _seconds(start_ms: int, end_ms: int) -> float:
    """A clock may be set back between the two moments."""
    return max(0, end_ms - start_ms) / 1000
