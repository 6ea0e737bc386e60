"""Requests of every kind come and go at random, with a small KV cache, with drafts in flight."""

import random

import pytest
from msgspec.structs import replace

from tailrace.wire.messages import StructuredOutputs
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.runner.startup import start_runner
from tests.engine.speculation.oracle import Oracle
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import ask, content
from tests.support.traffic import FEATURES, random_requests

FEW_TOKENS = {"temperature": 1.0, "allowed_token_ids": [1, 70, 71, 72]}  # so n-grams repeat, and ends come
MORE_FEATURES = [
    FEW_TOKENS | {"min_tokens": 3, "n": 2},
    FEW_TOKENS | {"stop_token_ids": [72], "min_tokens": 3, "frequency_penalty": 0.3},
    {"temperature": 1.0, "min_tokens": 3, "structured_outputs": StructuredOutputs(regex="(ab|ba){2,30}")},
    {"temperature": 1.0, "stop": "cc", "structured_outputs": StructuredOutputs(regex="(ab|c){3,9}")},
]


@pytest.fixture(scope="module")
def traffic(tiny_model):
    generator = random.Random(0)
    requests = random_requests(generator, 32, FEATURES + MORE_FEATURES, logprobs=[None, 2])
    for length in 150, 176, 191:  # these reach the end of the context
        prompt = generator.choices(range(3, VOCABULARY), k=length)
        requests.append(ask(prompt, temperature=1, ignore_eos=True, max_tokens=192 - length))
    for pair in [70, 71], [72, 73], [74, 75]:  # half of these n-gram drafts are right, however steps fall
        requests.append(ask(pair * 8, temperature=100, allowed_token_ids=pair, max_tokens=60))
    requests = [
        replace(r, output="final", sampling=replace(r.sampling, seed=n)) for n, r in enumerate(requests)
    ]
    options = {"device": "cpu", "kv_cache_tokens": 8192, "threads": 1, "ngram_speculation": False}
    plain = Engine(EngineConfig(model=tiny_model, **options))
    return requests, plain.generate(requests)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(6))
def test_arrivals_aborts_and_preemptions_change_no_bit(tiny_model, near_model, traffic, monkeypatch, seed):
    generator, (requests, expected) = random.Random(seed), traffic
    way = [{"draft_model": near_model}, {"ngram_speculation": True}, {}][seed % 3]
    if not way:
        monkeypatch.setattr("tailrace_engine.startup.start_proposer", lambda *_: Oracle(*traffic, wrong=0.1))
    if seed % 2:  # the scheduler's side of a pipeline, on one runner
        monkeypatch.setattr("tailrace_engine.startup._start_runner", _with_stages)
    config = EngineConfig(
        model=tiny_model,
        device="cpu",
        threads=1,
        max_model_len=192,
        kv_cache_tokens=generator.choice([192, 320, 1024]),
        draft_kv_cache_tokens=generator.choice([100, 192, 1024]),
        max_step_tokens=generator.choice([16, 33, 512]),
        max_seqs=generator.choice([3, 7, 64]),
        preemption=generator.choice(["swap", "recompute"]),
        run_ahead=generator.random() < 0.5,
        cuda_graphs=generator.random() < 0.5,
        kv_host_bytes=generator.choice([None, 2**22]),
        kv_load="always",
        speculative_tokens=generator.choice([3, 15, 40]),
        speculation_backoff=False,
        **way,
    )
    engine, results, aborted = Engine(config), {}, set()
    to_come = generator.sample(range(len(requests)), len(requests))
    live = []
    while to_come or live:
        if to_come and generator.random() < 0.3:
            number = to_come.pop()
            engine.add(str(number), requests[number], priority=generator.randrange(3))
            live.append(str(number))
        if live and generator.random() < 0.02:
            aborted.add(victim := generator.choice(live))
            engine.abort(victim)
        results.update(engine.step())
        live = [name for name in live if name not in results]
    for name in results.keys() - aborted:
        assert content(results[name]) == content(expected[int(name)])
    assert len(results) == len(requests) > len(aborted)
    while engine.has_work:
        engine.step()
    load = engine._core.load()
    assert load.free_blocks == engine._core.info.kv_blocks
    assert 0 < load.accepted_tokens < load.drafted_tokens


def _with_stages(checkpoint, config):
    runner = start_runner(checkpoint, config)
    runner.info = replace(runner.info, stages=3)
    return runner
