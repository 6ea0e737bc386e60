import pytest

from benchmarks.batch_memory import measure


@pytest.mark.slow
async def test_a_small_run_counts_every_row_and_measures_each_process(tiny_model):
    measurement = await measure(tiny_model, rows=40, kills=0)
    assert (measurement.is_exact, measurement.ids_once) == (True, 40)
    assert min(measurement.batch_bytes, measurement.worker_bytes, measurement.redis_bytes) > 2**19
