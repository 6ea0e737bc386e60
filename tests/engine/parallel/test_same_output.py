"""A split model against the whole one, on the bare engine with real ranks."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Pooling, Request
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_engine.lora.manager import LoraManager
from tests.support.checkpoints import save_random_adapter, save_random_decoder
from tests.support.engines import Rig, Stream, ask, content, split
from tests.support.images import greedy, look, noise, save_random_smolvlm
from tests.support.traffic import FEATURES, random_requests

DRAWN = {"temperature": 1, "seed": 5, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}
TIGHT = {"kv_cache_tokens": 320, "max_step_tokens": 33, "max_seqs": 7}


def assert_close(results, expected):
    for result, reference in zip(results, expected, strict=True):
        assert result.error is None
        pairs = [(result.prompt_logprobs, reference.prompt_logprobs)]
        for ours, theirs in zip(result.outputs, reference.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids
            pairs.append((ours.logprobs, theirs.logprobs))
        for ours, theirs in pairs:
            if theirs is not None:
                assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_parallel": 2, "preemption": "swap", "swap_tokens": 320},
        {"pipeline_parallel": 3, "preemption": "recompute", "cuda_graphs": True},
    ],
    ids=str,
)
def test_stages_give_the_same_bits_with_every_option_preempted_cached_and_resumed(rig, options):
    requests = random_requests(random.Random(1), 2 * len(FEATURES), FEATURES, [0, 3])
    expected = list(map(content, rig.run(requests)))
    with split(rig, **TIGHT | options) as core:
        results = rig.run(requests, core)
        assert list(map(content, results)) == expected
        assert core.load().preemptions
        assert any(result.usage.cached_tokens for result in results)

        streams = [Stream(request, priority=number % 3) for number, request in enumerate(requests)]
        while not all(stream.finished for stream in streams):
            rig.serve(streams, core, steps=150)
            core.reset_prefix_cache()
        assert [content(stream.merged()) for stream in streams] == expected


def test_stages_serve_adapters_embeddings_pooling_and_drafts_with_the_same_bits(model, tmp_path):
    for seed, name in enumerate("abc"):
        save_random_adapter(model, tmp_path / name, r=4 + seed)
    lora = tuple(f"{name}={tmp_path / name}" for name in "abc")
    prompt, rows = list(range(40, 90)), np.random.default_rng(0).normal(size=(40, 64)).astype(np.float32)
    requests = [
        *(replace(ask(prompt, **DRAWN), lora=name) for name in ["a", "b", None, "c", "a", "b"]),
        replace(ask([], **DRAWN), prompt_token_ids=None, prompt_embeds=rows),
        ask([7, 8] * 20, max_tokens=30, allowed_token_ids=[7, 8], logprobs=1),
    ]
    pooled = Request(inputs=["Paris is", "the lazy dog " * 9], task="embed", pooling=Pooling(type="mean"))
    options = {"model": model, "device": "cpu", "threads": 1, "lora": lora, "max_loras": 2, **TIGHT}
    drafting = {"ngram_speculation": True, "speculation_backoff": False}
    whole, staged = (
        Engine(EngineConfig(**options)),
        Engine(EngineConfig(**options | drafting, pipeline_parallel=2)),
    )
    try:
        (*results, vectors), (*expected, reference) = (
            e.generate([*requests, pooled]) for e in (staged, whole)
        )
    finally:
        staged._core.runner.close()
    assert list(map(content, results)) == list(map(content, expected))
    assert len({str(result.outputs) for result in results[:3]}) == 3
    assert np.array_equal(vectors.pooled, reference.pooled)
    assert staged._core.load().accepted_tokens


@pytest.mark.slow
def test_tensor_parallel_ranks_agree_within_rounding_and_batching_changes_no_bit(tmp_path):
    """Four ranks share two KV heads, and neither the MLP nor the vocabulary divides evenly."""
    sizes = {"intermediate_size": 150, "vocab_size": 387, "attention_bias": True, "mlp_bias": True}
    rig = Rig(str(save_random_decoder(tmp_path, "llama", **sizes)))
    requests = random_requests(random.Random(2), 6, FEATURES[:4] + FEATURES[9:11], [2])
    with split(rig, tensor_parallel=4, run_ahead=True) as core:
        together = rig.run(requests, core)
        assert_close(together, rig.run(requests))
        assert content(rig.one(requests[0], core)) == content(together[0])
        assert core.runner.kv.shape[2] == 1  # KV head
        with pytest.raises(TailraceError, match="adapters do not work with --tensor-parallel"):
            LoraManager(EngineConfig(tensor_parallel=4, lora=("a=/nowhere",)), core.info)


@pytest.mark.slow
def test_both_splits_together_read_images_with_preemption_drafts_and_stored_kv(tmp_path):
    save_random_smolvlm(tmp_path)
    rig = Rig(str(tmp_path))
    requests = [
        look(noise(1), "and", noise(2), sampling=greedy(20, prompt_logprobs=0)),
        ask("Paris is", max_tokens=90, ignore_eos=True, logprobs=0),
        look(noise(3), sampling=greedy(90)),
    ]
    options = {"kv_cache_tokens": 256, "max_step_tokens": 40, "preemption": "swap", "swap_tokens": 512}
    options |= {
        "kv_host_bytes": 2**24,
        "kv_load": "always",
        "ngram_speculation": True,
        "speculation_backoff": False,
    }
    with split(rig, pipeline_parallel=2, tensor_parallel=2, cuda_graphs=True, **options) as core:
        expected = rig.run(requests)
        assert_close(rig.run(requests, core), expected)
        core.scheduler.kv.reset_prefix_cache()
        assert_close(rig.run(requests, core), expected)
        load = core.load()
        assert min(load.preemptions, load.drafted_tokens, load.attached(TransferCounts).loaded) > 0
