import re

import pytest

from benchmarks import adapters
from tailrace_engine import EngineConfig


@pytest.mark.slow
async def test_the_adapter_benchmark_gives_the_ratio_of_its_two_sides(tiny_model, workload_file, capsys):
    config = EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=2048)
    await adapters.benchmark(workload=workload_file, adapters=2, repeats=1, engine=config)
    printed = capsys.readouterr().out
    assert "loading and first use" in printed
    base, adapted, ratio = re.search(r"base (\S+), adapters (\S+)\nadapters keep (\S+)", printed).groups()
    assert abs(float(adapted) / float(base) - float(ratio)) < 0.02
