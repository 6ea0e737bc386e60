"""How a host's memory is divided among rows, recurrent states, windows and KV. The amount is made up."""

import functools

import pytest

from tailrace.wire.errors import TailraceError
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_engine.runner import host_memory
from tailrace_engine.runner.startup import start_runner
from tests.support.families import save_family

FREE_BYTES = 2 << 20


@pytest.fixture(autouse=True)
def small_host(monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: FREE_BYTES)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", linear_key_head_dim=64)


def start(folder, load=None, local_ranks=1, **options):
    config = EngineConfig(device="cpu", kernels="reference", max_step_tokens=32, **options)
    return start_runner(resolve(str(folder)), config, load, local_ranks)


def cache_bytes(runner):
    """Without the null blocks."""
    return sum(cache[:, 1:].nbytes for cache in runner.caches)


def test_states_and_kv_together_leave_some_memory_free(hybrid):
    assert FREE_BYTES * 0.7 < cache_bytes(start(hybrid, cpu_memory_fraction=0.7)) < FREE_BYTES * 0.9


def test_the_default_rows_of_a_rank_fit_its_share_of_the_host(hybrid, monkeypatch):
    alone = start(hybrid).info
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 8 * FREE_BYTES)
    assert start(hybrid, local_ranks=8).info == alone


def test_a_stage_with_no_attention_does_not_shrink_the_pipeline_s_cache(hybrid):
    shard = split_model(hybrid, EngineConfig(pipeline_parallel=3))[-1]
    stage = start(hybrid, functools.partial(load_shard, shard=shard, tp_group=None), max_seqs=2)
    assert [group.num_layers for group in stage.model.kv_groups] == [1, 0]
    assert stage.info.kv_blocks >= start(hybrid, max_seqs=2).info.kv_blocks


def test_default_rows_give_up_their_windows_for_the_context_that_is_asked_for(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    folder = save_family(tmp_path, "gemma3_text", **layers)
    usual = start(folder).info
    assert usual.context_limit < 700
    with pytest.raises(TailraceError, match="fewer than --max-model-len 700"):
        start(folder, max_model_len=700, max_seqs=usual.max_seqs)
    runner = start(folder, max_model_len=700)
    assert runner.info.context_limit == 700
    assert 1 < runner.info.max_seqs < usual.max_seqs
    assert cache_bytes(runner) <= FREE_BYTES / 4
