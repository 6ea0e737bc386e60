import asyncio
from contextlib import ExitStack

import msgspec
import pytest

from tests.engine.speculation.heads.watching import FEW_TOKENS
from tests.support.engines import ask
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.scraping import scrape
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

PROMPT = list(range(3, 40))
COMMON = FEW_TOKENS | {"max_tokens": 300, "logprobs": 1}
REQUESTS = {"greedy": COMMON | {"temperature": 0}, "sampled": COMMON | {"seed": 5}}


@pytest.mark.slow
async def test_a_worker_with_an_mtp_layer_goes_on_where_another_was_killed(queue, redis_url, hybrid):
    options = {"mtp_speculation": True, "speculation_backoff": False, "speculative_tokens": 3}
    options |= {"lease_seconds": 600, "shared_attempts": 5, "draft_kv_cache_tokens": 1024}
    expected = hybrid.run([ask(PROMPT, **sampling) for sampling in REQUESTS.values()])
    for name, sampling in REQUESTS.items():
        body = msgspec.msgpack.encode(token_request(PROMPT, **sampling))
        await queue.redis.xadd(KEYS.requests, {"id": name, "body": body})

    async def each_has_some_tokens():
        streams = [await queue.entries(name) for name in REQUESTS]
        return all(len(joined(entries, "token_ids")) > 15 for entries in streams)

    async def assert_drafts_were_accepted(worker):
        metrics = await asyncio.to_thread(scrape, worker.url)
        assert 0 < metrics["accepted_tokens_total"] < metrics["drafted_tokens_total"]

    with ExitStack() as stack:
        gate, model = stack.enter_context(StepGate()), hybrid.checkpoint.folder
        killed = stack.enter_context(WorkerProcess(redis_url, model, name="killed", gate=gate, **options))
        await killed.ready()
        await gate.allow(20)
        await gate.allow_until(each_has_some_tokens)
        await assert_drafts_were_accepted(killed)
        killed.kill()
        await queue.lapse_all()
        successor = stack.enter_context(WorkerProcess(redis_url, model, name="successor", **options))
        await successor.ready()
        for name, result in zip(REQUESTS, expected, strict=True):
            entries, [output] = await queue.finished(name), result.outputs
            assert joined(entries, "token_ids") == output.token_ids
            parts = [part for entry in entries for part in entry.get("outputs", ())]
            assert "".join(part.get("text", "") for part in parts) == output.text
            assert parts[-1]["cumulative_logprob"] == output.cumulative_logprob
            assert (entries[-1]["metrics"]["worker"], entries[-1]["metrics"]["attempts"]) == ("successor", 2)
        await assert_drafts_were_accepted(successor)
