"""When drafts are verified. The step costs here are made up, so that no test depends on the clock."""

import itertools
from types import SimpleNamespace

import cloudpickle
import pytest

from tailrace_engine import startup
from tailrace_engine.messages import CoreRequest, SamplingParams
from tailrace_engine.speculation import costs
from tailrace_engine.speculation.costs import StepCosts
from tests.engine.speculation.oracle import Oracle, core_with
from tests.support.engines import ask, content
from tests.support.validation import INFO

# Reading the weights takes as long as computing eight tokens.
COSTS = {1: 1.0, 8: 1.4, 16: 2.0, 64: 8.0}


@pytest.fixture(scope="module")
def batch(rig):
    requests = [ask([5 + n] * 9, temperature=1, max_tokens=100, ignore_eos=True) for n in range(20)]
    return requests, rig.run(requests)


def run(rig, batch, count, attention_seconds=0.0, **options):
    oracle = Oracle(*batch, step_costs=StepCosts(COSTS, attention_seconds), **options)
    core = core_with(rig, oracle, speculation_backoff=True)
    rig.run(batch[0][:count], core)
    return core.load(), oracle, core


def test_good_drafts_are_verified_until_the_batch_is_large(rig, batch):
    assert run(rig, batch, 1)[0].accepted_tokens > 80
    load, oracle, _ = run(rig, batch, 20)
    assert (load.drafted_tokens, oracle.calls) == (0, 0)


def test_doubtful_drafts_are_not_verified_where_attention_is_most_of_a_step(rig, batch):
    assert run(rig, batch, 1, wrong=0.5)[0].drafted_tokens > 50
    assert run(rig, batch, 1, wrong=0.5, attention_seconds=1.0)[0].drafted_tokens == 0


def test_the_timing_tells_attention_from_the_rest_and_skips_sizes_that_only_cost_more(monkeypatch):
    clock, sizes = [0.0], set()

    def launch(plan):
        sizes.add(len(plan.spans))
        clock[0] += max(4, len(plan.spans)) + 0.001 * sum(span.start for span in plan.spans)
        assert len({plan.new_rows[0].token_ids[span.start] for span in plan.spans}) == len(plan.spans)
        return lambda: None

    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: clock[0], monotonic=lambda: 0))
    (measured,) = StepCosts.measure([SimpleNamespace(info=INFO, launch=launch)], 256)
    assert measured.attention_seconds == pytest.approx(0.001, rel=0.02)
    assert measured.seconds([1, 4, 16, 256]) == pytest.approx([4, 4, 16, 256], rel=0.02)
    assert max(sizes) == 16


def test_free_drafts_that_are_wrong_are_only_watched_until_they_come_right(rig, batch):
    load, oracle, core = run(rig, batch, 1, wrong=1.0)
    assert load.drafted_tokens * (COSTS[8] - COSTS[1]) / 7 < 0.05 * 100 * COSTS[1]  # they add under 5%
    assert oracle.calls > 90
    oracle.wrong = 0.0
    rig.run(batch[0][:1], core)
    assert core.load().accepted_tokens > 70


def test_a_costly_proposer_that_is_wrong_is_left_alone_and_tried_again_later(rig, batch):
    _, oracle, core = run(rig, batch, 1, wrong=1.0, cost=0.3)
    assert oracle.calls < 15
    oracle.wrong = 0.0
    for _ in range(2):
        rig.run(batch[0][:1], core)
    assert core.load().accepted_tokens > 70


def test_a_proposer_that_costs_as_much_as_the_model_is_never_asked(rig, batch):
    assert run(rig, batch, 1, cost=1.0)[1].calls == 0


def test_a_noisy_timing_does_not_make_drafts_look_free():
    noisy = StepCosts({1: 9.0, 2: 1.0, 4: 30.0, 8: 2.0})
    assert list(noisy.seconds([1, 2, 4, 8, 16])) == [1.0, 1.0, 2.0, 2.0, 4.0]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_drafts_stay_in_the_token_budget_and_preempt_nobody(rig, batch, run_ahead):
    requests = [ask(r.prompt_token_ids, temperature=1, max_tokens=24, ignore_eos=True) for r in batch[0][:4]]
    # The four need every block in the end, and a draft past a block's end would need one more.
    core = core_with(
        rig, Oracle(*batch, wrong=0.3), kv_cache_tokens=128, max_step_tokens=21, run_ahead=run_ahead
    )
    launch, sizes = core.runner.launch, []
    core.runner.launch = lambda plan: sizes.append(sum(span.count for span in plan.spans)) or launch(plan)
    assert list(map(content, rig.run(requests, core))) == list(map(content, rig.run(requests)))
    assert max(sizes) == 21
    assert core.load().computed_tokens == sum(sizes)
    assert core.load().accepted_tokens > 0 == core.load().preemptions


def test_the_blocks_of_rejected_drafts_are_freed_at_once(rig, batch):
    core = core_with(rig, Oracle(*batch, wrong=1.0))
    params = SamplingParams(max_tokens=50, temperature=1.0)
    core.add(CoreRequest(key=0, prompt_token_ids=[5] * 9, params=params, outputs={0: []}))
    loads = [core.step().load for _ in range(3)]
    assert loads[-1].drafted_tokens == 30
    assert [core.info.kv_blocks - load.free_blocks for load in loads] == [1, 1, 1]


def test_a_requests_own_logits_processor_sees_no_draft(rig, batch):
    core = core_with(rig, Oracle(*batch))
    processors = [cloudpickle.dumps(lambda output, logits: logits)]
    params = SamplingParams(max_tokens=9, temperature=1.0, logits_processors=processors)
    core.add(CoreRequest(key=0, prompt_token_ids=[5] * 9, params=params, outputs={0: []}))
    tokens = [update.token_id for _ in range(9) for update in core.step().updates]
    assert tokens == batch[1][0].outputs[0].token_ids[:9]
    assert core.load().drafted_tokens == 0


def test_a_host_that_is_busy_for_a_while_at_start_does_not_make_a_draft_look_cheap(
    rig, tiny_model, monkeypatch
):
    """The clock is made up: steps take a second until the target is loaded, and then three."""
    clock, pace = itertools.count(), [1.0]
    clocks = SimpleNamespace(perf_counter=lambda: next(clock) % 2 * pace[0], monotonic=lambda: 0)
    monkeypatch.setattr(costs, "time", clocks)
    start = startup._start_runner
    monkeypatch.setattr(startup, "_start_runner", lambda *given: pace.insert(0, 3.0) or start(*given))
    (speculator,) = core_with(rig, None, draft_model=tiny_model).plugins
    assert speculator.proposer.costs.seconds(1) == speculator.costs.seconds(1) == 3.0
