"""However a request is batched, chunked, cached, preempted or resumed, its output has the same bits."""

import random

import pytest

from tailrace_engine.config import EngineConfig
from tailrace_engine.runner.startup import start_runner
from tailrace_engine.startup import start_core
from tests.support.engines import Rig, Stream, ask, content
from tests.support.traffic import FEATURES, random_requests, run_alone


def random_core(rig, generator, **options):
    return rig.core(
        kv_cache_tokens=generator.choice([192, 320, 4096]),
        max_step_tokens=generator.choice([5, 16, 33, 512]),
        max_seqs=generator.choice([2, 7, 64]),
        preemption=generator.choice(["swap", "recompute"]),
        prefix_caching=generator.random() < 0.8,
        run_ahead=generator.random() < 0.5,
        threads=generator.choice([1, 2, 3]),
        **options,
    )


@pytest.mark.parametrize("seed", range(3))
def test_every_logprob_of_the_vocabulary_is_the_same_under_any_schedule(tiny_model, seed):
    rig, generator = Rig(tiny_model, max_logprobs=-1), random.Random(seed)
    requests = random_requests(generator, 8, FEATURES[:2], logprobs=[-1])
    expected = run_alone(rig, requests)
    for _ in range(3):
        assert list(map(content, rig.run(requests, random_core(rig, generator)))) == expected


def test_a_float16_kv_cache_gives_the_same_output_crowded_swapped_forked_and_resumed(rig):
    generator, half = random.Random(0), {"kv_cache_dtype": "float16"}
    requests = [
        ask(
            list(range(10, 50 + 9 * n)),
            max_tokens=40,
            ignore_eos=True,
            logprobs=2,
            n=2,
            temperature=1,
            seed=n,
        )
        for n in range(4)
    ]
    alone = rig.core(prefix_caching=False, **half)
    expected = [content(rig.one(request, alone)) for request in requests]
    assert expected[0] != content(rig.one(requests[0]))
    cramped = rig.core(kv_cache_tokens=192, max_step_tokens=33, preemption="swap", **half)
    assert list(map(content, rig.run(requests, cramped))) == expected
    assert cramped.load().preemptions
    streams = [Stream(request) for request in requests]
    rig.serve(streams, alone, steps=15)
    rig.serve(streams, random_core(rig, generator, **half))
    assert [content(stream.merged()) for stream in streams] == expected


def test_decoding_and_prefilling_give_a_token_the_same_logprobs(rig):
    prompt = list(range(10, 40))
    decoded = rig.one(ask(prompt, max_tokens=150, temperature=1, ignore_eos=True, logprobs=20)).outputs[0]
    scored = rig.one(ask(prompt + decoded.token_ids, max_tokens=0, prompt_logprobs=20))
    assert scored.prompt_logprobs[len(prompt) :] == decoded.logprobs


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(4))
def test_mixed_features_give_the_same_output_through_crashes_and_any_schedule(rig, seed):
    generator = random.Random(seed)
    requests = random_requests(generator, 2 * len(FEATURES), FEATURES, logprobs=[None, 0, 3])
    expected = run_alone(rig, requests)
    streams, attempts = [Stream(request, generator.choice([0, 1])) for request in requests], 0
    while not all(stream.finished for stream in streams):
        rig.serve(streams, random_core(rig, generator), steps=generator.randint(1, 12) + attempts)
        attempts += 1
    assert attempts > 4
    assert [content(stream.merged()) for stream in streams] == expected


def test_a_resumed_request_prefills_its_committed_tokens_and_keeps_its_first_metrics(rig):
    prompt = list(range(50, 90))
    stream = Stream(ask(prompt, max_tokens=30, ignore_eos=True))
    first = rig.core()
    rig.one(ask(prompt, max_tokens=1), first)
    rig.serve([stream], first, steps=20)
    second = rig.core()
    rig.serve([stream], second, steps=10)
    result = stream.merged()
    assert second.load().computed_tokens == 40 + 29
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.usage.cached_tokens) == (
        40,
        30,
        32,
    )


@pytest.mark.parametrize("options", [{}, {"n": 2}, {"beam_width": 2}])
def test_an_engine_with_a_shorter_context_ends_a_resumed_request_cleanly(rig, options):
    stream = Stream(ask([7] * 10, ignore_eos=True, **options))
    rig.serve([stream], rig.core(), steps=30)
    rig.serve([stream], rig.core(max_model_len=20))
    assert {output.finish_reason for output in stream.merged().outputs} == {"length"}


@pytest.mark.parametrize("prompt_length", [16, 17, 33, 150])
def test_prompt_logprobs_agree_cold_cached_chunked_and_preempted(rig, prompt_length):
    request = ask([7 + number % 50 for number in range(prompt_length)], max_tokens=40, prompt_logprobs=2)
    roomy = rig.core()
    cold = rig.one(request, roomy)
    assert len(cold.prompt_logprobs) == prompt_length
    assert content(rig.one(request, roomy)) == content(cold)
    cramped = rig.core(kv_cache_tokens=prompt_length + 48, max_step_tokens=3, preemption="recompute")
    neighbour = ask([5] * 15, max_tokens=prompt_length + 30, ignore_eos=True)
    assert content(rig.run([neighbour, request], cramped)[1]) == content(cold)
    assert cramped.load().preemptions


def test_output_is_unchanged_when_the_cache_starts_full_of_nan(rig):
    requests = random_requests(random.Random(0), 8, FEATURES[:4], logprobs=[2])
    # Speculation would overwrite the null block's NaN when it times its steps.
    config = EngineConfig(device="cpu", kv_cache_tokens=2048, ngram_speculation=False)
    runner = start_runner(rig.checkpoint, config)
    runner.kv.fill_(float("nan"))
    poisoned = rig.run(requests, start_core(rig.checkpoint, config, runner))
    assert list(map(content, poisoned)) == run_alone(rig, requests)
