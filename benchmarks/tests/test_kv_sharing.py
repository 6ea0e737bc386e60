import pytest

from benchmarks import kv_sharing


@pytest.mark.slow
async def test_the_second_worker_loads_the_first_ones_prompt(tiny_model, capsys):
    await kv_sharing.benchmark(model=tiny_model, prompt_tokens=100, trials=1, threads=1, kv_load="always")
    trial, _, summary = capsys.readouterr().out.splitlines()
    assert trial.endswith("with 96 tokens loaded")
    assert "times sooner" in summary
