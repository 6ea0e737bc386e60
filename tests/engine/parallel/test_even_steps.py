"""The steps in flight share the work evenly. The model is simulated."""

import pytest

from tests.support.simulated_core import drain, make_core, make_request


def step_sizes(runner):
    return [sum(span.count for span in plan.spans) for plan in runner.plans]


@pytest.mark.parametrize("capacity", [{"seqs": 12}, {"seqs": 64, "blocks": 12}], ids=str)
def test_decoding_is_shared_out_though_more_requests_wait(capacity):
    core, runner = make_core(stages=3, budget=512, block_size=32, prefix_caching=False, **capacity)
    for key in range(30):
        core.add(make_request(key, [1] * 5, 20))
    drain(core)
    assert step_sizes(runner)[21:45] == [4] * 24


def test_one_prompt_goes_through_all_the_stages_at_once():
    core, runner = make_core(stages=3, budget=512)
    core.add(make_request(0, [1] * 90, 1))
    assert [len(core.step().updates) for _ in range(3)] == [0, 0, 1]
    assert step_sizes(runner) == [30, 30, 30]
