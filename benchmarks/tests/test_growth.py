import pytest

from benchmarks.growth import JOBS, measure

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "size", "num_rows"),
    [("prompt", 200, 1), ("conversation", 2, 2), ("batch", 20, 1), ("upload", 1, 1), ("backlog", 10, 5)],
)
async def test_a_small_job_is_done_whole_and_measured(tiny_model, name, size, num_rows):
    costs = await measure(JOBS[name], size, tiny_model, calls=1)
    assert len(costs) == num_rows
    assert all(cost.cpu_seconds >= 0 and min(cost.peak, cost.before) > 1 for cost in costs.values())
