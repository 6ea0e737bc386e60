"""Loaded KV gives the bits that computing it gives, and is found only by what would compute the same."""

import importlib.metadata
import random

import pytest

import tailrace
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import StructuredOutputs
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.kv_transfer import transfers
from tailrace_engine.kv_transfer.messages import TransferCounts
from tests.support.checkpoints import save_random_decoder, save_random_llama
from tests.support.engines import Rig, Stream, content
from tests.support.kv_stores import BLOCK, sampled, through, tokens
from tests.support.traffic import FEATURES, random_requests

PROMPT = tokens(10 * BLOCK + 5)
SMALL_BUFFER = 6 * 8192  # three of the tiny model's blocks each way


def mixed_requests():
    return [
        sampled(PROMPT),
        sampled(PROMPT[: 6 * BLOCK], n=3),
        sampled(
            PROMPT[:50] + tokens(60, seed=1),
            structured_outputs=StructuredOutputs(regex="[a-z]{9}"),
            ignore_eos=False,
        ),
        sampled(tokens(90, seed=2), beam_width=3, temperature=0, seed=None, logprobs=None),
        sampled(tokens(70, seed=3), prompt_logprobs=2),
        sampled([5, 6]),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"run_ahead": True, "cuda_graphs": True, "kv_buffer_bytes": SMALL_BUFFER},
        {"ngram_speculation": True, "speculation_backoff": False, "max_step_tokens": 23},
        {"draft_model": "itself", "speculation_backoff": False},
        {"kv_cache_tokens": 14 * BLOCK, "preemption": "recompute"},
        {"kv_cache_tokens": 14 * BLOCK, "preemption": "swap", "run_ahead": True},
    ],
    ids=["plain", "run-ahead", "speculation", "draft", "recompute", "swap"],
)
def test_a_second_engine_loads_what_the_first_saved(rig, store, options, monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 2 * 8192)
    if "draft_model" in options:
        options = options | {"draft_model": rig.checkpoint.folder}
    expected = list(map(content, rig.run(mixed_requests())))
    first, second = (rig.core(**through(store.url), **options) for _ in range(2))
    assert list(map(content, rig.run(mixed_requests(), first))) == expected
    second.runner.kv.fill_(float("nan"))
    results = rig.run(mixed_requests(), second)
    assert list(map(content, results)) == expected
    assert results[0].usage.cached_tokens == 10 * BLOCK
    assert results[4].usage.cached_tokens == 0  # every position is scored
    assert second.load().attached(TransferCounts).failures == second.load().attached(TransferCounts).lost == 0
    assert second.load().accepted_tokens or "draft_model" not in options


@pytest.mark.parametrize("seed", range(4))
def test_a_crowded_engine_that_is_interrupted_gives_the_same_output(rig, seed):
    generator = random.Random(seed)
    requests = random_requests(generator, 12, FEATURES, [None, 2])
    core = rig.core(
        kv_host_bytes=2**22,
        kv_load="always",
        kv_buffer_bytes=SMALL_BUFFER,
        kv_cache_tokens=20 * BLOCK,
        max_seqs=generator.choice([4, 7]),
        max_step_tokens=33,
        preemption=generator.choice(["swap", "recompute"]),
        run_ahead=bool(seed % 2),
    )
    streams = [Stream(request, generator.randrange(3)) for request in requests]
    rig.serve(streams, core, steps=30)
    core.scheduler.kv.reset_prefix_cache()
    core.runner.kv.fill_(float("nan"))
    rig.serve(streams, core)
    assert [content(stream.merged()) for stream in streams] == list(map(content, rig.run(requests)))
    assert core.load().attached(TransferCounts).loaded


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("mistral", {"sliding_window": 24}), ("olmo", {})],
    ids=["window", "transformers"],
)
def test_other_decoders_load_too(store, tmp_path, model_type, settings):
    rig = Rig(str(save_random_decoder(tmp_path, model_type, **settings)))
    cold, loaded = (rig.one(sampled(PROMPT), rig.core(**through(store.url))) for _ in range(2))
    assert loaded.usage.cached_tokens == 10 * BLOCK
    assert loaded.outputs[0].token_ids == cold.outputs[0].token_ids


def test_requests_that_arrive_together_load_their_prefix_once(rig, store):
    rig.one(sampled(PROMPT), rig.core(**through(store.url)))
    core = rig.core(**through(store.url))
    results = rig.run([sampled([*PROMPT, 3 + number], n=2) for number in range(5)], core)
    assert {result.usage.cached_tokens for result in results} == {10 * BLOCK}
    assert (core.load().attached(TransferCounts).loaded, core.load().attached(TransferCounts).saved) == (
        10 * BLOCK,
        0,
    )
    assert core.load().computed_tokens < 5 * 2 * BLOCK


@pytest.mark.parametrize(("capacity", "found"), [(40, 10), (20, 0)])
def test_host_memory_keeps_what_the_cache_dropped_up_to_its_bound(rig, tiny_model, capacity, found):
    options = {"kv_cache_tokens": 12 * BLOCK, "kv_host_bytes": capacity * 8192, "kv_load": "always"}
    engine = Engine(EngineConfig(model=tiny_model, device="cpu", ngram_speculation=False, **options))
    for prompt in PROMPT, tokens(11 * BLOCK + 1, seed=1), tokens(11 * BLOCK + 1, seed=2):
        engine.generate([sampled(prompt)])
    (again,) = engine.generate([sampled(PROMPT)])
    assert again.usage.cached_tokens == found * BLOCK
    assert content(again) == content(rig.one(sampled(PROMPT)))


def test_a_request_far_back_in_a_batch_loads_what_was_saved_while_it_waited(rig):
    core = rig.core(kv_cache_tokens=12 * BLOCK, kv_host_bytes=2**21, kv_load="always")
    between = [tokens(10 * BLOCK + 5, seed) for seed in range(1, 9)]
    first, *_, last = rig.run(map(sampled, [PROMPT, *between, PROMPT]), core)
    assert last.usage.cached_tokens == 10 * BLOCK
    assert content(last) == content(first)


@pytest.mark.parametrize("library", ["tailrace", "torch", "transformers"])
def test_nothing_is_shared_across_versions_of_the_code_that_computes(rig, store, library, monkeypatch):
    rig.one(sampled(PROMPT), rig.core(**through(store.url)))
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name) + "1" * (name == library))
    monkeypatch.setattr("tailrace.__version__", tailrace.__version__ + "1" * (library == "tailrace"))
    assert rig.one(sampled(PROMPT), rig.core(**through(store.url))).usage.cached_tokens == 0


def test_nothing_is_shared_across_models_layouts_salts_or_queues(rig, store, tmp_path):
    def cached(rig, salt=None, **options):
        core = rig.core(**through(store.url) | options)
        return rig.one(sampled(PROMPT, cache_salt=salt), core).usage.cached_tokens

    assert cached(rig) == 0
    assert cached(Rig(str(save_random_llama(tmp_path, seed=1)))) == 0
    assert cached(rig, quantization="int8") == 0
    assert cached(rig, kv_cache_dtype="float16") == 0
    assert cached(rig, kernels="reference") == 0
    assert cached(rig, kernels="reference", dtype="bfloat16") == 0
    assert cached(rig, kernels="reference", dtype="float16") == 0
    assert cached(rig, kernels="reference", dtype="bfloat16") == 10 * BLOCK
    assert cached(rig, salt="other") == 0
    assert cached(rig, **through(store.url, queue="other")) == 0
    assert cached(rig) == 10 * BLOCK


def test_after_a_reset_only_engines_of_the_same_epoch_share(rig, store):
    one, two, three = (rig.core(**through(store.url)) for _ in range(3))
    rig.one(sampled(PROMPT), one)
    one.reset_prefix_cache("call")
    two.reset_prefix_cache("call")
    three.reset_prefix_cache()
    found = [rig.one(sampled(PROMPT), core).usage.cached_tokens for core in (one, two, three)]
    assert found == [0, 10 * BLOCK, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_host_bytes": 100}, "from one block, 8192"),
        ({"kv_host_bytes": 2**60}, "to the free memory"),
        ({"kv_host_bytes": 2**20, "kv_buffer_bytes": 9000}, "must hold two blocks"),
        ({"kv_host_bytes": 2**20, "prefix_caching": False}, "need the prefix cache"),
        ({"kv_host_bytes": 2**20, **through("redis://127.0.0.1:1")}, "give only one"),
    ],
)
def test_options_that_cannot_work_are_refused(rig, options, message):
    with pytest.raises(TailraceError, match=message):
        rig.core(**options)
