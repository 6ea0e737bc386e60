"""What each rank holds, and which splits are refused. Threads stand in for the processes of ranks here."""

from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.messages import CoreInfo, SamplingParams
from tailrace_engine.models.registry import load_model
from tailrace_engine.parallel.sharding import split_model
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.step_plan import NewRow, Span, StepPlan
from tailrace_kernels import load_kernels
from tests.support.checkpoints import VOCABULARY, save_random_decoder
from tests.support.families import gemmas, save_family
from tests.support.fp8_checkpoints import save_fp8
from tests.support.ranks import on_each_rank

CPU = torch.device("cpu")
PROMPT = list(range(150, 250, 3))


def prompt_logprobs(model, kernels):
    info = CoreInfo("cpu", kernels.name, VOCABULARY, 64, 1, 64, kernels.block_size, 4, 0)
    info.kv_specs = tuple(group.spec for group in model.kv_groups)
    blocks = {group: [1, 2, 3, 4] for group in range(len(info.kv_specs))}
    row = NewRow(0, PROMPT, blocks, len(PROMPT), SamplingParams(max_tokens=1), prompt_logprobs_from=0)
    plan = StepPlan(new_rows=[row], spans=[Span(0, 0, len(PROMPT), samples=True)])
    return [
        token.logprobs[0] for token in ModelRunner(model, kernels, info).launch(plan)().prompt_logprobs[0]
    ]


@pytest.mark.parametrize(
    ("family", "fp8"),
    [("qwen2", None), ("qwen3", None), ("mistral", "dynamic"), ("llama", "weights only"), ("gpt2", None)]
    + [(name, None) for name in gemmas.CONFIGS],
)
def test_every_family_is_sharded_correctly(tmp_path, family, fp8):
    sizes = {} if family == "gpt2" else {"head_dim": 16, "sliding_window": 9, "intermediate_size": 128}
    if family in gemmas.CONFIGS:
        folder = save_family(tmp_path / "model", family)
    else:
        folder = save_random_decoder(tmp_path / "model", family, **sizes)
    if fp8:
        save_fp8(folder, folder := tmp_path / "fp8", fp8)
    kernels = load_kernels("reference", CPU, torch.float32)
    first, second = on_each_rank(folder, 2, lambda shard: prompt_logprobs(shard, kernels))
    assert first == second
    assert first == pytest.approx(prompt_logprobs(load_model(folder, kernels, 64), kernels), abs=1e-4)


@pytest.mark.parametrize("stages", range(1, 6))
def test_every_layer_is_in_one_stage_and_every_stage_has_one(model, stages):
    shards = split_model(Path(model), EngineConfig(pipeline_parallel=stages))
    assert [layer for shard in shards for layer in shard.layers] == list(range(5))
    assert len(shards) == stages
    assert all(shard.layers for shard in shards)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pipeline_parallel": 6}, "--pipeline-parallel is 6, but the model has only 5 layers"),
        ({"tensor_parallel": 3}, "4 attention heads and 2 KV heads evenly: use 1 or 2 or 4"),
        ({"tensor_parallel": 0}, "--tensor-parallel must be at least 1"),
        ({"pipeline_parallel": 2, "device": "cuda:99"}, "cuda:99, but torch"),
    ],
)
def test_an_impossible_split_is_refused_with_the_reason(model, options, reason):
    with pytest.raises(TailraceError, match=reason):
        Engine(EngineConfig(model=model, **options))


def test_a_model_that_transformers_runs_is_refused(tmp_path):
    with pytest.raises(TailraceError, match="split only Llama"):
        split_model(save_random_decoder(tmp_path, "gemma2", head_dim=16), EngineConfig(pipeline_parallel=2))


def test_what_only_a_later_rank_can_find_wrong_is_reported_by_rank_0(tmp_path):
    weights = save_random_decoder(tmp_path, "llama") / "model.safetensors"
    save_file(load_file(weights) | {"model.layers.1.extra.weight": torch.ones(1)}, weights)
    children = set(psutil.Process().children())
    with pytest.raises(TailraceError, match=r"rank 1 failed: .*does not use.*layers\.1\.extra"):
        Engine(EngineConfig(model=str(tmp_path), device="cpu", pipeline_parallel=2))
    assert set(psutil.Process().children()) <= children
