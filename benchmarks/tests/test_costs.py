import re

import pytest

from benchmarks import host_overhead, sampling_costs
from tailrace_engine import EngineConfig


@pytest.mark.slow
async def test_the_sampling_benchmark_counts_a_forked_prompt_once(tiny_model, workload_file, capsys):
    config = EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=2048)
    await sampling_costs.benchmark(workload=workload_file, repeats=1, prompt_tokens=256, engine=config)
    printed = capsys.readouterr().out
    assert re.findall(r"through Redis, (.*):", printed) == ["greedy", "top-p", "logprobs 5"]
    assert re.search(r"at 400, .* at 4000; ratio \d", printed)
    assert 1 <= float(re.search(r"the prompt was computed (\S+) times", printed)[1]) < 1.1


@pytest.mark.slow
async def test_the_host_benchmark_gives_each_figure_and_labels_its_stand_in(tiny_model, capsys):
    await host_overhead.benchmark(
        model=tiny_model,
        streams=4,
        tokens_each=8,
        repeats=1,
        trips=3,
        short_backlog=2,
        long_backlog=50,
        backlog_requests=200,
    )
    lines = capsys.readouterr().out.splitlines()
    assert "stand-in" in lines[0]
    assert [line.partition(":")[0] for line in lines[1:]] == [
        "4 streams of 8 tokens",
        "idle worker's first token",
        "backlog of 2",
        "backlog of 50",
        "long against short",
    ]
