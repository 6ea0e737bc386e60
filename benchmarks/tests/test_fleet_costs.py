import os
import re

import pytest

from benchmarks import redis_cost, scale_out
from tailrace import TailraceError


@pytest.mark.slow
async def test_the_simulated_fleet_is_labelled_and_never_beats_its_sleep(tiny_model, capsys):
    await scale_out.benchmark(
        part=("simulated",), model=tiny_model, workers=2, sequences=2, step_ms=10, window_ms=1000
    )
    printed = capsys.readouterr().out
    assert "The model is simulated" in printed
    speeds = re.findall(r"(\d) simulated: (\d+) tokens/s", printed)
    assert [count for count, _ in speeds] == ["1", "2"]
    # Tokens sampled just before the window may be read within it.
    assert all(0 < int(speed) <= 2 * 200 * int(count) for count, speed in speeds)
    assert re.search(r"first token of the backlog: median \d", printed)


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it pins two workers to a core each")
async def test_one_worker_and_two_serve_the_same_burst(tiny_model, capsys):
    await scale_out.benchmark(part=("real",), model=tiny_model, sequences=2, requests=4, repeats=1)
    assert re.search(r"one worker [\d.]+ tokens/s, two [\d.]+, .*\n.*median \d", capsys.readouterr().out)


@pytest.mark.slow
async def test_redis_counts_bytes_for_each_token(tiny_model, capsys):
    await redis_cost.benchmark(
        model=tiny_model,
        workers=(1,),
        sequences=4,
        step_ms=5,
        prompt_tokens=8,
        output_tokens=32,
        window_ms=1000,
    )
    printed = capsys.readouterr().out
    assert "simulated" in printed
    sizes = re.findall(r"(\d+) (?:bytes in|out|in the append-only file|bytes a token|more)", printed)
    assert [int(size) > 0 for size in sizes] == [True] * 8


async def test_a_worker_that_cannot_start_ends_the_benchmark_with_the_cause():
    with pytest.raises(TailraceError, match=r"a worker did not start: .*is not a folder"):
        await scale_out.benchmark(part=("simulated",), model="./no-such-model")
