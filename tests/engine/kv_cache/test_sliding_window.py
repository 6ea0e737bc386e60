"""Sliding-window layers free their old blocks, and nothing that a request gets depends on it."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace_engine.kv_cache.specs import CacheShape, FullAttentionSpec, SlidingWindowSpec
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_engine.runner.cache_size import cache_bytes
from tests.support.checkpoints import save_random_decoder
from tests.support.engines import Rig, Stream, ask, content
from tests.support.kv_stores import tokens
from tests.support.traffic import FEATURES, random_requests, run_alone

WINDOW, BLOCK, STEP = 24, 16, 32
MODELS = {
    "every layer": ("mistral", {}),
    "one layer of two": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    return str(
        save_random_decoder(tmp_path_factory.mktemp(family), family, sliding_window=WINDOW, **settings)
    )


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(folder)


def test_blocks_in_use_stop_growing_past_the_window(rig, folder):
    core = rig.core(max_step_tokens=STEP)
    [pool] = [
        core.scheduler.kv.pools[g] for g, spec in enumerate(core.info.kv_specs) if hasattr(spec, "window")
    ]
    launch, in_use = core.runner.launch, []
    core.runner.launch = lambda plan: in_use.append(pool.size - pool.num_free) or launch(plan)
    prompt = tokens(300)
    [output] = rig.one(ask(prompt, max_tokens=300, ignore_eos=True, logprobs=0), core).outputs

    assert max(in_use) <= (WINDOW + STEP) // BLOCK + 2  # All 600 tokens would take 38 blocks.
    assert max(in_use[-250:]) <= WINDOW // BLOCK + 2
    reference = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    logprobs = reference(torch.tensor([prompt + output.token_ids])).logits[0, 299:-1].log_softmax(-1)
    assert output.token_ids == logprobs.argmax(-1).tolist()
    assert output.cumulative_logprob == pytest.approx(logprobs.max(-1).values.sum().item(), abs=1e-2)


def test_a_later_turn_is_a_prefix_cache_hit(rig):
    core, first_turn = rig.core(max_step_tokens=STEP), tokens(200)
    rig.one(ask(first_turn, max_tokens=1), core)
    request = ask(first_turn + tokens(20, seed=1), max_tokens=8, logprobs=2)
    result = rig.one(request, core)
    assert result.usage.cached_tokens == 200 // BLOCK * BLOCK
    assert [content(result)] == run_alone(rig, [request])


@pytest.mark.parametrize(
    "options",
    [
        {"preemption": "swap", "swap_tokens": 4096, "run_ahead": True, "cuda_graphs": True},
        {"preemption": "recompute", "ngram_speculation": True, "speculation_backoff": False},
        {"kv_host_bytes": 2**22, "kv_load": "always"},
    ],
    ids=["swap", "drafts", "store"],
)
def test_a_crowded_engine_that_is_interrupted_gives_the_same_bits(rig, options):
    # Grammars compile on a thread, so the steps vary from run to run. These samples outgrow the cache in any.
    requests = [ask(tokens(8), n=7, temperature=1.0, max_tokens=4 * BLOCK, ignore_eos=True)]
    requests += random_requests(random.Random(1), len(FEATURES), FEATURES, [2])
    core = rig.core(kv_cache_tokens=12 * BLOCK, max_seqs=7, max_step_tokens=STEP, **options)
    streams = [Stream(request) for request in requests]
    rig.serve(streams, core, steps=30)
    core.scheduler.kv.reset_prefix_cache()
    for cache in core.runner.caches:
        cache.fill_(torch.nan)
    rig.serve(streams, core)
    assert [content(stream.merged()) for stream in streams] == run_alone(rig, requests)
    load = core.load()
    assert load.preemptions
    assert bool(load.drafted_tokens) == ("ngram_speculation" in options)
    assert "kv_load" not in options or load.attached(TransferCounts).loaded


def test_windowed_layers_beside_full_ones_take_memory_only_for_a_batch_of_windows():
    specs = SlidingWindowSpec(1, 1, 1, 1024), FullAttentionSpec(1, 1, 1)
    small, large = (CacheShape(specs, BLOCK, blocks, 8, 512) for blocks in (10_000, 20_000))
    assert cache_bytes(large, [5, 1]) - cache_bytes(small, [5, 1]) == 10_000
