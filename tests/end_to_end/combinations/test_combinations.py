"""Random combinations of features. Each gives what its request gives alone, or is refused by name."""

import random
import shutil
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tailrace import AsyncClient, Request, RequestError, Result
from tailrace.wire.messages import Failure
from tailrace.wire.results import decode_result
from tailrace_engine import Engine, EngineConfig
from tests.end_to_end.combinations import pairwise
from tests.end_to_end.combinations.reference import Reference
from tests.end_to_end.combinations.requests import ADAPTER, alphabet_of, request_for
from tests.end_to_end.combinations.watched_core import (
    EVENTS_VARIABLE,
    MASK_PATIENCE,
    STALLS_VARIABLE,
    WATCHED_CORE,
    WatchedCore,
    read_events,
)
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import Stream, content
from tests.support.heads import save_tiny_eagle3
from tests.support.raw_queue import KEYS, RawQueue
from tests.support.redis import eventually
from tests.support.workers import WorkerProcess

SETTINGS = pairwise.covering_cases(pairwise.SEED)


class Trial(NamedTuple):
    case: dict
    request: Request
    alone: Result | None  # The result from an undisturbed engine, or None if the request is refused.

    @property
    def name(self):
        return str(self.request.sampling.seed)


def settings(*, failover):
    names = ("{speculation}-{preemption}-run_ahead={run_ahead}".format(**setting) for setting, _ in SETTINGS)
    return [
        pytest.param(n, id=name) for n, name in enumerate(names) if SETTINGS[n][0]["failover"] == failover
    ]


@contextmanager
def about(trial):
    try:
        yield
    except Exception as error:
        error.add_note(f"with TAILRACE_TEST_SEED={pairwise.SEED}, request {trial.name}: {trial.case}")
        raise


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    """The adapter's folder, and PEFT's model."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_random_adapter(tiny_model, folder, r=4)


@pytest.fixture(scope="module")
def plain_options(tiny_model, adapter):
    lora = (f"{ADAPTER}={adapter[0]}",)
    return {"model": tiny_model, "device": "cpu", "threads": 1, "kv_cache_tokens": 8192, "lora": lora}


@pytest.fixture(scope="module")
def plain(plain_options):
    return Engine(EngineConfig(**plain_options, prefix_caching=False, ngram_speculation=False))


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def trials(plain, tokenizer, adapter):
    """The trials of each setting, in the order of `SETTINGS`."""
    seeds = iter(random.Random(pairwise.SEED).sample(range(2**40), 10_000))

    def trial(case):
        request = request_for(case, next(seeds), tokenizer, adapter[1].config.hidden_size)
        return Trial(case, request, None if pairwise.refusals(case) else plain.generate([request])[0])

    return [list(map(trial, cases)) for _, cases in SETTINGS]


@pytest.fixture(scope="module")
def draft_model(tiny_model, tokenizer, tmp_path_factory):
    """A draft model is not told the allowed tokens, so this one's weights favour them."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("draft") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][alphabet_of(tokenizer)] *= 20
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def head(tiny_model, tmp_path_factory):
    return save_tiny_eagle3(tiny_model, tmp_path_factory.mktemp("head"))


@pytest.fixture
def options(number, plain_options, draft_model, head):
    setting = SETTINGS[number][0]
    speculation = {"none": {"ngram_speculation": False}, "ngram": {"ngram_speculation": True}}
    speculation |= {"draft": {"draft_model": draft_model}, "head": {"draft_model": head}}
    options = plain_options | speculation[setting["speculation"]] | {"run_ahead": setting["run_ahead"]}
    if setting["preemption"] != "none":
        options |= {"preemption": setting["preemption"], "kv_cache_tokens": 1024, "swap_tokens": 8192}
    return options | {"max_seqs": 128, "speculative_tokens": 3, "speculation_backoff": False}


def test_every_pair_of_values_is_tried():
    tried = set().union(*(pairwise.pairs_tried_by(case) for _, cases in SETTINGS for case in cases))
    assert tried == pairwise.all_pairs(pairwise.FEATURES)


def test_each_request_alone_gives_what_it_asks_for(trials, plain, adapter, tokenizer):
    reference, endings = Reference(adapter[1], tokenizer), set()
    for trial in (trial for group in trials for trial in group if trial.alone):
        with about(trial):
            reference.check(*trial)
            if trial.case["adapter"]:
                assert plain.generate([replace(trial.request, lora=None)])[0].outputs != trial.alone.outputs
        endings |= {(output.finish_reason, type(output.stop_reason)) for output in trial.alone.outputs}
    assert {("stop", str), ("stop", int), ("stop", type(None))} <= endings


@pytest.mark.parametrize("number", settings(failover=False))
def test_in_one_engine(number, options, trials, monkeypatch, tmp_path):
    (events := tmp_path / "events").touch()
    monkeypatch.setattr(*MASK_PATIENCE)
    monkeypatch.setattr("tailrace_engine.engine.start_core", lambda *start: WatchedCore(*start, events))
    engine, streams = Engine(EngineConfig(**options)), {t.name: Stream(t.request) for t in trials[number]}
    for name, stream in streams.items():
        try:
            engine.add(name, stream.request)
        except RequestError as error:
            stream.entries.append(Result(finished=True, error=Failure(error.code, error.message)))
    while engine.has_work:
        for name, entry in engine.step():
            streams[name].entries.append(entry)
    check(trials[number], streams, read_events(events))


@pytest.mark.slow
@pytest.mark.parametrize("number", settings(failover=True))
async def test_through_a_killed_worker(number, options, trials, redis_url, redis_client, tmp_path):
    queue, streams = RawQueue(redis_client), {}
    served = [trial for trial in trials[number] if trial.alone]

    def start(name, **env):
        (tmp_path / name).touch()
        env[EVENTS_VARIABLE] = str(tmp_path / name)
        return WorkerProcess(
            redis_url, name=name, lease_seconds=600, core_factory=WATCHED_CORE, env=env, **options
        )

    async def all_are_half_done():
        stalled = [events for events in read_events(tmp_path / "killed").values() if "stalled" in events]
        saved = await redis_client.exists(*(KEYS.progress(trial.name) for trial in served))
        return len(stalled) == saved == len(served)

    async with AsyncClient(redis_url) as client:
        await client.submit_many([t.request for t in trials[number]], ids=[t.name for t in trials[number]])
        with start("killed", **{STALLS_VARIABLE: "1"}) as worker:
            await worker.ready()
            await eventually(all_are_half_done, seconds=120)
        await queue.lapse_all()
        with start("successor") as worker:
            await worker.ready()
            for trial in trials[number]:
                await queue.finished(trial.name)
                stored = await redis_client.xrange(KEYS.results(trial.name))
                streams[trial.name] = Stream(trial.request, entries=[decode_result(f) for _, f in stored])
            assert {line["request"] for line in worker.logged("resuming")} == {t.name for t in served}

        check(trials[number], streams, read_events(tmp_path / "successor"))
        for trial in served:
            with about(trial):
                result = await client.result(trial.name, timeout=60)
                assert content(result) == content(trial.alone)
                assert (result.metrics.worker, result.metrics.attempts) == ("successor", 2)


def check(trials, streams, events):
    for trial in trials:
        with about(trial):
            case, stream = trial.case, streams[trial.name]
            if refused := pairwise.refusals(case):
                [error] = [entry.error for entry in stream.entries]
                assert error.code == "unsupported"
                assert any(all(name in error.message for name in pairwise.REFUSED[pair]) for pair in refused)
                continue
            result = stream.merged()
            assert content(result) == content(trial.alone)
            assert np.array_equal(result.hidden_states, trial.alone.hidden_states)
            check_output_kind(case, stream.entries)

            own_events = events[trial.request.sampling.seed]
            assert own_events & {"swap", "recompute"} == {case["preemption"]} - {"none"}
            is_speculated = case["speculation"] != "none" and not pairwise.DISABLE_SPECULATION & case.items()
            assert ("drafted" in own_events) == is_speculated
    all_events = set().union(*events.values())
    assert ("accepted" in all_events) == ("drafted" in all_events)


def check_output_kind(case, entries):
    is_ranked = case["outputs"] in ("best_of", "beam_width")
    assert (len(entries) == 1) == (is_ranked or case["output"] == "final")
    if case["output"] == "cumulative":
        whole = entries[-1].outputs
        for output in (output for entry in entries for output in entry.outputs):
            assert whole[output.index].text.startswith(output.text)
            assert whole[output.index].token_ids[: len(output.token_ids)] == output.token_ids
