"""Whatever is drafted, the output has the bits of the plain engine's."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from tailrace.wire.messages import Request, Sampling, StructuredOutputs
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.speculation import speculator
from tests.engine.speculation.oracle import Oracle, core_with
from tests.support.checkpoints import save_random_adapter, save_random_decoder
from tests.support.engines import Rig, Stream, ask, content
from tests.support.images import greedy, look, noise
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.traffic import FEATURES, random_requests

PROMPT = list(range(40, 75))
LONG = {"max_tokens": 70, "ignore_eos": True, "logprobs": 2}
SCHEDULES = [
    {},
    {"run_ahead": True, "cuda_graphs": True},
    {"kv_cache_tokens": 256, "max_step_tokens": 33, "preemption": "swap", "run_ahead": True},
    {"kv_cache_tokens": 192, "max_seqs": 7, "preemption": "recompute", "speculative_tokens": 3},
]


@pytest.fixture(autouse=True)
def patient_masks(monkeypatch):
    monkeypatch.setattr(speculator, "_LEAST_MASK_SECONDS", 30)


@pytest.fixture(scope="module")
def mixed(rig):
    requests = random_requests(random.Random(3), 2 * len(FEATURES), FEATURES, logprobs=[None, 2])
    return requests, rig.run(requests)


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("way", ["oracle", "ngram", "draft"])
def test_with_every_sampling_option_and_schedule(rig, mixed, near_model, way, schedule):
    requests, expected = mixed
    options = {"ngram": {"ngram_speculation": True}, "draft": {"draft_model": near_model}}.get(way, {})
    core = core_with(rig, None if options else Oracle(*mixed, wrong=0.2), **options | schedule)
    assert list(map(content, rig.run(requests, core))) == list(map(content, expected))
    load = core.load()
    assert (way != "ngram") <= load.accepted_tokens < load.drafted_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"structured_outputs": StructuredOutputs(regex="([a-f]{3}-[0-9]{2} ){9}")},
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "bad_words": ["the"], "min_tokens": 40},
        {"stop": ["e ", "zz"], "min_tokens": 25},
        {"stop_token_ids": list(range(300, 384)), "min_tokens": 25},
    ],
)
def test_right_drafts_are_all_accepted_under_grammars_penalties_and_stops(rig, options):
    requests = [ask(PROMPT, temperature=1, seed=4, max_tokens=70, logprobs=1, **options)]
    expected = rig.run(requests)
    core, stream = core_with(rig, Oracle(requests, expected)), Stream(requests[0])
    rig.serve([stream], core)
    assert content(stream.merged()) == content(expected[0])
    assert len(stream.entries) <= 3 + expected[0].usage.completion_tokens // 16 < 10
    assert core.load().accepted_tokens >= 20


def test_a_request_resumes_after_any_step_with_the_other_setting(rig):
    requests = [ask(PROMPT, temperature=1, seed=9, n=2, stop="zq", **LONG)]
    expected = rig.run(requests)
    cores = [core_with(rig, Oracle(requests, expected, wrong=0.3)), rig.default_core]
    stream, turn = Stream(requests[0]), 0
    while not stream.finished:
        rig.serve([stream], cores[turn % 2], steps=3)
        turn += 1
    assert turn > 2
    assert content(stream.merged()) == content(expected[0])


@pytest.mark.parametrize("run_ahead", [False, True])
def test_the_prefix_cache_never_holds_a_rejected_token(rig, run_ahead):
    requests = [ask(PROMPT, temperature=1, seed=2, **LONG)]
    expected = rig.run(requests)
    tokens = PROMPT + expected[0].outputs[0].token_ids
    for steps in range(2, 12):  # each ends with the KV of other rejected tokens in its blocks
        core = core_with(rig, Oracle(requests, expected, wrong=0.15), run_ahead=run_ahead, max_seqs=2)
        rig.serve([Stream(requests[0])], core, steps=steps)
        again = rig.one(ask(tokens, max_tokens=1, logprobs=5), core)
        assert again.usage.cached_tokens >= 32
        assert content(again) == content(rig.one(ask(tokens, max_tokens=1, logprobs=5)))
    assert again.usage.cached_tokens >= 64
    assert core.load().accepted_tokens < core.load().drafted_tokens


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2"])
def test_with_sliding_windows_learned_positions_and_the_transformers_path(tmp_path, family):
    window = {} if family == "gpt2" else {"sliding_window": 21, "head_dim": 16}
    rig = Rig(str(save_random_decoder(tmp_path, family, **window)))
    requests = [ask(PROMPT, temperature=1, seed=1, **LONG)]
    expected = rig.run(requests)
    core = core_with(rig, Oracle(requests, expected, wrong=0.2))
    [result] = rig.run(requests, core)
    assert result.outputs[0].token_ids == expected[0].outputs[0].token_ids
    assert family == "gemma2" or content(result) == content(expected[0])
    assert core.load().accepted_tokens > 30


def test_with_adapters_embeddings_hidden_states_and_int8(tiny_model, near_model, tmp_path):
    save_random_adapter(tiny_model, tmp_path, r=4, lora_alpha=1)
    embeddings = np.random.default_rng(0).normal(size=(20, 64)).astype(np.float32)
    requests = [
        replace(ask(PROMPT, **LONG), lora="a"),
        Request(prompt_embeds=embeddings, sampling=Sampling(temperature=0, **LONG)),
        replace(ask(PROMPT, **LONG), return_hidden_states=True),
    ]
    options = {"model": tiny_model, "device": "cpu", "kv_cache_tokens": 1024, "quantization": "int8"}
    options |= {"lora": (f"a={tmp_path}",), "speculation_backoff": False}
    expected = Engine(EngineConfig(**options)).generate(requests)
    engine = Engine(EngineConfig(**options, draft_model=near_model))
    results = engine.generate(requests)
    assert list(map(content, results)) == list(map(content, expected))
    assert np.array_equal(results[2].hidden_states, expected[2].hidden_states)
    assert engine._core.load().accepted_tokens


def test_with_an_image(tiny_vision_model):
    rig, request = Rig(tiny_vision_model), look(noise(1), sampling=greedy(40))
    core = core_with(rig, None, draft_model=tiny_vision_model)
    assert content(rig.one(request, core)) == content(rig.one(request))
    assert core.load().drafted_tokens


@pytest.mark.slow
@quiet_interpreter
def test_on_the_triton_kernels(rig):
    requests = [ask(PROMPT[:13], max_tokens=6, ignore_eos=True)]  # its drafts cross into a new block
    expected = rig.run(requests)
    options = {"kernels": "triton", "device": DEVICE.type, "dtype": "float32", "kv_cache_tokens": 64}
    core = core_with(rig, Oracle(requests, expected), **options, max_seqs=1, max_step_tokens=4)
    assert rig.run(requests, core)[0].outputs == expected[0].outputs
    assert core.load().accepted_tokens == 4  # six tokens in two steps


def test_a_dead_end_past_one_samples_stop_string_does_not_fail_the_others(rig):
    """Only `x` and `y` may be sampled, and neither may follow `y`. Each sample stops at its first `y`."""
    x, y = (
        rig.one(ask(letter, max_tokens=0, prompt_logprobs=0)).prompt_logprobs.token_ids[-1] for letter in "xy"
    )
    options = {"allowed_token_ids": [x, y], "bad_words": ["yx", "yy"], "stop": "y", "logit_bias": {x: 2}}
    requests = [ask(PROMPT, temperature=2, seed=seed, n=4, max_tokens=30, **options) for seed in range(4)]
    expected = rig.run(requests)
    assert [result.error for result in expected] == [None] * 4
    core = core_with(rig, Oracle(requests, expected))
    assert list(map(content, rig.run(requests, core))) == list(map(content, expected))
    assert core.load().accepted_tokens
