"""Real workers and Redis, with a worker killed half way and one of another setting going on."""

import asyncio
import signal
from contextlib import ExitStack

import msgspec
import pytest

from tests.support.engines import ask
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.scraping import scrape
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

PROMPT = [*range(3, 30), *range(3, 12)]
COMMON = {"ignore_eos": True, "max_tokens": 600, "logprobs": 1}
REQUESTS = {
    "greedy": COMMON | {"temperature": 0, "allowed_token_ids": [7, 8, 9]},
    "sampled": COMMON | {"temperature": 0.3, "seed": 5},
}


async def step_until_each_has_more(queue, gate):
    async def lengths():
        return [await queue.redis.xlen(KEYS.results(request)) for request in REQUESTS]

    async def have_grown():
        return all(now > then for now, then in zip(await lengths(), before, strict=True))

    before = await lengths()
    await gate.allow_until(have_grown)


@pytest.mark.slow
async def test_a_request_passes_from_ngrams_to_no_speculation_to_a_draft_model(
    queue, redis_url, rig, tiny_model, near_model
):
    shared = {
        "lease_seconds": 600,
        "speculation_backoff": False,
        "speculative_tokens": 4,
        "shared_attempts": 5,
    }
    settings = {"ngram": {"ngram_speculation": True}, "plain": {}, "draft": {"draft_model": near_model}}
    with ExitStack() as stack:
        gates = {name: stack.enter_context(StepGate()) for name in ("ngram", "plain")}
        workers = {
            name: stack.enter_context(
                WorkerProcess(redis_url, tiny_model, name=name, gate=gates.get(name), **shared | options)
            )
            for name, options in settings.items()
        }
        expected = rig.run([ask(PROMPT, **sampling) for sampling in REQUESTS.values()])
        for worker in workers.values():
            await worker.ready()
        for name in "plain", "draft":
            workers[name].send_signal(signal.SIGSTOP)
        for name, sampling in REQUESTS.items():
            body = msgspec.msgpack.encode(token_request(PROMPT, **sampling))
            await queue.redis.xadd(KEYS.requests, {"id": name, "body": body})

        for name, successor in ("ngram", "plain"), ("plain", "draft"):
            for _ in range(12):
                await step_until_each_has_more(queue, gates[name])
            metrics = await asyncio.to_thread(scrape, workers[name].url)
            assert (metrics["accepted_tokens_total"] > 0) == (name == "ngram")
            workers[name].kill()
            await queue.lapse_all()
            workers[successor].send_signal(signal.SIGCONT)

        for name, result in zip(REQUESTS, expected, strict=True):
            entries, [output] = await queue.finished(name), result.outputs
            assert joined(entries, "token_ids") == output.token_ids
            parts = [part for entry in entries for part in entry.get("outputs", ())]
            assert "".join(part.get("text", "") for part in parts) == output.text
            assert parts[-1]["cumulative_logprob"] == output.cumulative_logprob
            assert (entries[-1]["metrics"]["worker"], entries[-1]["metrics"]["attempts"]) == ("draft", 3)
        metrics = await asyncio.to_thread(scrape, workers["draft"].url)
        assert 0 < metrics["accepted_tokens_total"] < metrics["drafted_tokens_total"]
