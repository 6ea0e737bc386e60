"""`WorkerMetrics` counts a step's tokens together. Here each gap is worked out alone, to compare."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_engine.messages import BeamMove, RequestUpdate, StepOutput, TokenLogprobs
from tailrace_worker.monitoring.metrics import Attempt, WorkerMetrics


class FreshClaim:
    progress_length, host_arrival_ms = 0, 0


UPDATES = {
    "prefill": ([{}], 0),
    "token": ([{"token_id": 0}], 1),
    "two samples": ([{"token_id": 4}] * 2, 2),
    "three beams": ([{}, {}, {"beam_round": [BeamMove(0, TokenLogprobs([4], [0.0], 1))] * 3}], 3),
}
STEP = st.tuples(st.integers(0, 3000), st.dictionaries(st.integers(0, 3), st.sampled_from(list(UPDATES))))


@settings(max_examples=50, deadline=None)
@given(st.lists(STEP, max_size=12))
def test_every_gap_between_tokens_is_counted_once_across_pauses(steps):
    metrics, moments, now_ms, tokens = WorkerMetrics(), {key: [] for key in range(4)}, 1, 0
    attempts = {key: Attempt(FreshClaim()) for key in moments}
    for milliseconds, kinds in steps:
        now_ms += milliseconds
        updates = [RequestUpdate(key, 0, **u) for key, kind in kinds.items() for u in UPDATES[kind][0]]
        metrics.record_step(StepOutput(updates, None, finished_ms=now_ms), attempts)
        for key, kind in kinds.items():
            tokens += UPDATES[kind][1]
            moments[key] += [now_ms] * bool(UPDATES[kind][1])

    gaps = [(later - earlier) / 1000 for sampled in moments.values() for earlier, later in pairwise(sampled)]
    firsts = [sampled[0] / 1000 for sampled in moments.values() if sampled]
    assert metrics.generated_tokens == tokens
    for histogram, values in ((metrics.between_tokens_seconds, gaps), (metrics.first_token_seconds, firsts)):
        *buckets, count, total = histogram.family("name", "").samples
        assert (count.value, total.value) == (len(values), pytest.approx(sum(values)))
        for bucket in buckets:
            assert bucket.value == sum(value <= float(bucket.labels["le"]) for value in values)
