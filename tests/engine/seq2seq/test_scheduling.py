"""Cross-attention blocks are shared and counted, and no way of scheduling changes a bit of the output."""

import pytest

from tailrace_engine.kv_cache.cross_pool import CrossAttentionPool
from tailrace_engine.messages import EncoderInput
from tests.support.engines import Stream, content
from tests.support.seq2seq import request_for, sources

OPTIONS = [
    {"max_tokens": 30},
    {"temperature": 1.0, "seed": 3, "n": 3, "max_tokens": 40, "ignore_eos": True},
    {"beam_width": 3, "max_tokens": 25, "min_tokens": 20, "repetition_penalty": 1.3},
    {"beam_width": 1, "max_tokens": 35, "min_tokens": 30, "no_repeat_ngram_size": 2},
]
REQUESTS = [
    request_for(source, logprobs=2, **OPTIONS[number % len(OPTIONS)])
    for number, source in enumerate(sources(90, 1, 33, 64, 17, 96, 5, 48))
]


@pytest.fixture(scope="module", params=["bart", pytest.param("flan", marks=pytest.mark.slow)])
def alone(request, served):
    rig, _ = served(request.param)
    return rig, [content(rig.one(each)) for each in REQUESTS]


def encoder_calls(core):
    """A list that gets the lengths of each batch that the encoder is given."""
    calls, encoder = [], core.runner.model.text_encoder
    encode = encoder.encode
    encoder.encode = lambda tokens, lengths, *rest: (calls.append(lengths), encode(tokens, lengths, *rest))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_cache_tokens": 96, "preemption": "recompute", "max_step_tokens": 16},
        {"kv_cache_tokens": 96, "preemption": "swap", "swap_tokens": 999, "run_ahead": True},
        {"max_seqs": 2, "cuda_graphs": True, "max_step_tokens": 8, "prefix_caching": False},
        {
            "ngram_speculation": True,
            "speculation_backoff": False,
            "kv_host_bytes": 2**20,
            "kv_load": "always",
        },
    ],
    ids=["crowd", "recomputed", "swapped", "padded", "drafted"],
)
def test_the_same_bits_as_alone(alone, options):
    rig, expected = alone
    core = rig.core(**options)
    assert list(map(content, rig.run(REQUESTS, core))) == expected
    assert core.load().preemptions or "preemption" not in options
    assert core.scheduler.kv.cross.num_free == core.scheduler.kv.cross.size


def test_the_same_bits_when_resumed_every_few_steps(alone):
    rig, expected = alone
    streams = [Stream(request) for request in REQUESTS]
    for steps in 1, 1, 2, 5, 9, 1000:
        rig.serve(streams, rig.default_core, steps)
        rig.default_core.reset_prefix_cache()
    assert [content(stream.merged()) for stream in streams] == expected


def test_new_prompts_are_encoded_together_within_the_budget_and_once_for_all_beams(served):
    rig, _ = served("bart")
    core = rig.core(max_step_tokens=64)
    calls, requests = encoder_calls(core), [request_for(source) for source in sources(20, 30, 150, 10, 40)]
    first = rig.run(requests, core)
    assert calls == [[20, 30, 10], [150], [40]]
    again = rig.run(requests, core)
    assert len(calls) == 3
    assert [r.usage.cached_tokens for r in first + again] == [0] * 5 + [20, 30, 150, 10, 40]
    requests[0].cache_salt = "another tenant"
    assert rig.one(requests[0], core).usage.cached_tokens == 0


def test_decoder_blocks_are_not_found_under_another_source(served):
    """Both outputs are held to the same tokens, and each is resumed after the other has cached its blocks."""
    rig, _ = served("flan")
    options = {"allowed_token_ids": [9], "max_tokens": 40, "logprobs": 0}
    requests = [request_for([5, 6, last], **options) for last in (7, 8)]
    expected = [content(rig.one(request, rig.core())) for request in requests]
    core, streams = rig.core(), [Stream(request) for request in requests]
    for steps in 35, 1000:
        for stream in streams:
            rig.serve([stream], core, steps)
    assert [content(stream.merged()) for stream in streams] == expected
    assert expected[0] != expected[1]


def start(rig, core, source, priority=0, **sampling):
    request = request_for(source, **{"max_tokens": 12, "min_tokens": 11} | sampling)
    state = rig.frontend.process_inputs(
        request, core.info, seed=0, priority=priority, arrival_ms=1, progress=[]
    )
    core.add(state.core_request)
    return state.key


def test_prompts_take_blocks_by_their_length_and_an_urgent_one_takes_them_back(served):
    rig, _ = served("flan")
    core = rig.core(kv_cache_tokens=160)
    pool, (short, long, longer) = core.scheduler.kv.cross, sources(17, 100, 120)
    start(rig, core, short, n=3, temperature=1.0)
    displaced = start(rig, core, long, priority=1)
    assert core.load().token_capacity < 160 - 117
    core.step()
    assert (pool.size, pool.num_free, core.load().running) == (10, 10 - 2 - 7, 4)
    start(rig, core, longer, priority=1)
    core.step()
    assert (core.load().waiting, core.load().token_capacity) == (1, 0)
    urgent = start(rig, core, longer[1:])
    step = core.step()
    assert displaced in step.displaced
    assert urgent in [update.key for update in step.updates]
    assert pool.num_free == 0


def test_rows_are_kept_for_the_beams_that_follow_a_forced_token(served):
    rig, _ = served("bart")
    core = rig.core(max_seqs=8)
    rig.run([request_for(source) for source in sources(*range(3, 9))], core)
    assert core.load().preemptions == 0


def test_a_partly_evicted_source_is_encoded_anew_and_then_shared_whole():
    pool, (first, second) = CrossAttentionPool(4, 16, 64), (EncoderInput(d, None, 40) for d in (b"a", b"b"))
    pool.release(pool.allocate(first))
    pool.release(pool.allocate(EncoderInput(b"c", None, 17)))
    assert pool.num_encoder_tokens(first) == 40
    blocks = pool.allocate(first)
    assert (pool.num_encoder_tokens(first), pool.allocate(first)) == (0, blocks)
    assert not pool.can_allocate(second)
