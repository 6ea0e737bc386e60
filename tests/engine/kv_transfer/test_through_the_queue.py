"""Real workers, a Redis for the queue and another for KV."""

import os
import re
import signal

import pytest

from tailrace import AsyncClient
from tests.support.engines import ask, content
from tests.support.kv_stores import BLOCK, sampled, through, tokens
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.redis import eventually
from tests.support.scraping import families, scrape
from tests.support.step_gate import StepGate
from tests.support.workers import REPOSITORY, WorkerProcess, descendants

PROMPT = tokens(10 * BLOCK + 5)
SAMPLING = {"temperature": 1.0, "seed": 5, "ignore_eos": True, "max_tokens": 100, "logprobs": 0}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("stages", [1, 2])
async def test_a_killed_workers_request_resumes_from_loaded_kv(
    queue, redis_url, store, tiny_model, rig, stages
):
    options = {"kv_redis": store.url, "kv_load": "always", "pipeline_parallel": stages, "lease_seconds": 600}
    with (
        StepGate() as gate,
        WorkerProcess(redis_url, tiny_model, gate=gate, **options) as killed,
        WorkerProcess(redis_url, tiny_model, name="survivor", **options) as survivor,
    ):
        await killed.ready()
        await survivor.ready()
        survivor.send_signal(signal.SIGSTOP)
        store.empty()
        await queue.add("moved", token_request(PROMPT, **SAMPLING))

        async def eleven_blocks_are_stored():
            return store.call("DBSIZE") >= 11 * stages and await queue.redis.exists(KEYS.progress("moved"))

        await gate.allow(BLOCK * stages)  # a token takes a step in each stage
        await gate.allow_until(eleven_blocks_are_stored)
        os.kill(descendants(killed.pid)[-1], signal.SIGKILL)
        killed.kill()
        await queue.lapse_all()
        survivor.send_signal(signal.SIGCONT)

        entries = await queue.finished("moved")
        (expected,) = rig.one(ask(PROMPT, **SAMPLING)).outputs
        assert joined(entries, "token_ids") == expected.token_ids
        logprobs = [value for entry in entries for value in entry["outputs"][0]["logprobs"]["logprobs"]]
        assert logprobs == list(expected.logprobs.logprobs)
        assert (entries[-1]["metrics"]["worker"], entries[-1]["metrics"]["attempts"]) == ("survivor", 2)
        seen = scrape(survivor.url)
        assert seen["kv_store_loaded_tokens_total"] == seen["kv_store_hit_tokens_total"] >= 10 * BLOCK
        assert seen["computed_tokens_total"] < 100 + 2 * BLOCK
        await eventually(lambda: scrape(survivor.url)["kv_store_saved_tokens_total"])

        served = {family.name + "_total" * (family.type == "counter") for family in families(survivor.url)}
        manual = (REPOSITORY / "docs/sharing-kv.md").read_text()
        listed = re.findall(r"^\| `(tailrace_\w+)` \|", manual, re.MULTILINE)
        assert {name for name in served if "kv_store" in name} == set(listed)

        async with AsyncClient(redis_url) as client:
            await client.call("reset_prefix_cache", worker="survivor")
            assert (await client.generate(sampled(PROMPT))).usage.cached_tokens == 0

        store.kill()
        await queue.add("alone", token_request(tokens(99, seed=1), 4))
        assert len(joined(await queue.finished("alone"), "token_ids")) == 4
        await eventually(lambda: survivor.logged("trouble with the KV store"))


async def test_a_worker_does_not_start_with_the_queues_redis_as_its_store(redis_url, tiny_model):
    with WorkerProcess(redis_url, tiny_model, kv_redis=redis_url) as worker:
        assert await worker.exited() == 1
        assert "names the queue's own Redis" in worker.log_text


def test_tensor_parallel_parts_load_their_own_heads_to_the_same_bits(rig, store):
    core = rig.core(**through(store.url), tensor_parallel=2, threads=1, run_ahead=True)
    try:
        store.empty()
        cold = rig.one(sampled(PROMPT), core)
        assert len({store.call("GET", key)[8:] for key in store.call("KEYS", "*")}) == 20
        core.scheduler.kv.reset_prefix_cache()
        rig.one(sampled(tokens(len(PROMPT), seed=1)), core)
        loaded = rig.one(sampled(PROMPT), core)
    finally:
        core.runner.close()
    assert (content(loaded), loaded.usage.cached_tokens) == (content(cold), 10 * BLOCK)
    assert rig.one(sampled(PROMPT), rig.core(**through(store.url))).usage.cached_tokens == 0


@pytest.mark.slow
def test_each_stage_keeps_its_own_layers_and_a_block_that_one_lacks_is_recomputed(rig, store):
    first, second = (rig.core(**through(store.url), pipeline_parallel=2) for _ in range(2))
    try:
        store.empty()
        rig.one(sampled(PROMPT[: 5 * BLOCK + 1]), first)
        earlier = set(store.call("KEYS", "*"))
        rig.one(sampled(PROMPT[: 6 * BLOCK + 1]), first)
        one_stages, _ = set(store.call("KEYS", "*")) - earlier
        rig.one(sampled(PROMPT), first)
        assert [store.call("STRLEN", key) for key in store.call("KEYS", "*")] == [8 + 4096] * 20
        store.call("SETRANGE", one_stages, 100, "damage")
        result = rig.one(sampled(PROMPT), second)
    finally:
        first.runner.close()
        second.runner.close()
    assert content(result) == content(rig.one(sampled(PROMPT)))
    assert result.usage.cached_tokens == 5 * BLOCK
    assert store.call("DBSIZE") == 20
