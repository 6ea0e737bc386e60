import re
from pathlib import Path

import pytest

from benchmarks import pipeline
from tailrace_engine import EngineConfig
from tailrace_engine.parallel.sharding import split_model


@pytest.mark.slow
async def test_it_compares_a_pipeline_with_one_worker(tiny_model, tmp_path, capsys):
    workload = tmp_path / "jobs.jsonl"
    workload.write_text('{"prompt_token_ids": [5, 6, 7], "max_tokens": 4}\n' * 4)
    await pipeline.benchmark(model=tiny_model, workload=str(workload), repeats=1)
    printed = capsys.readouterr().out
    assert re.search(r"2 stages: [\d.]+ tokens/s, with ranks busy \d+%, \d+%\n", printed)
    assert re.search(r"against one worker: [\d.]+x", printed)


def test_two_stages_hold_tied_embeddings_once_and_at_most_65_percent_each(real_model):
    folder = Path(real_model)
    held = [pipeline.weight_bytes(folder, s) for s in split_model(folder, EngineConfig(pipeline_parallel=2))]
    stored = (folder / "model.safetensors").stat().st_size
    assert 0.999 * stored < sum(held) < stored
    assert max(held) <= 0.65 * stored
