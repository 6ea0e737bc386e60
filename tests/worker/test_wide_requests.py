"""Requests with many samples spread over workers and hold up no tenant. The model is the stand-in."""

import json
from collections import Counter

import pytest

from tailrace.control.status import queue_status
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.redis import eventually
from tests.support.scraping import scrape
from tests.support.stand_in import expected_tokens
from tests.support.step_gate import StepGate

NAMES = [f"wide{number}" for number in range(64)]
TOKENS = 10
# JSON may spell a key with escapes, and then only a worker can tell that the request is wide.
SPELLINGS = pytest.mark.parametrize("key", ['"n"', r'"\u006e"'], ids=["plain", "hidden"])


async def flood(queue, key):
    body = json.dumps(token_request([5], TOKENS, n=16, temperature=1)).replace('"n"', key)
    for name in NAMES:
        await queue.add(name, json=body, tenant="flooder")


async def holders(queue):
    states = [await queue.state(name) for name in NAMES]
    return Counter(state["worker"] for state in states if state.get("status") == "running")


@SPELLINGS
async def test_64_requests_of_16_samples_spread_over_two_workers_and_the_rest_wait(queue, start_worker, key):
    with StepGate() as first_gate, StepGate() as second_gate:
        workers = [
            start_worker(name, gate=gate, max_seqs=64, lease_seconds=600)
            for name, gate in (("one", first_gate), ("two", second_gate))
        ]
        for worker in workers:
            await worker.ready()
        await flood(queue, key)

        async def is_even():
            status = await queue_status(queue.redis, KEYS)
            return status.waiting == 56 and await holders(queue) == {"one": 4, "two": 4}

        await eventually(is_even)
        assert scrape(workers[0].url)["queue_waiting_requests 0"] == 56
        for gate in first_gate, second_gate:
            await gate.blocks_in_use()
            gate.open()
        await queue.emptied()
    for name in NAMES:
        entries = await queue.finished(name)
        assert joined(entries, "token_ids", index=15) == expected_tokens([5], TOKENS)
        assert entries[-1]["metrics"]["attempts"] == 1
    if key == '"n"':
        assert [worker.logged("released") for worker in workers] == [[], []]


@SPELLINGS
async def test_a_flood_of_wide_requests_delays_another_tenant_by_one_request_at_most(
    queue, start_worker, key
):
    async def four_run():
        return await holders(queue) == {"one": 4} and await queue.redis.zcard(KEYS.waiting) == 60

    async def is_claimed():
        return (await queue.state("other"))["status"] == "running"

    await flood(queue, key)
    with StepGate() as gate:
        start_worker(gate=gate, max_seqs=64, lease_seconds=600)
        await eventually(four_run, seconds=120)
        await queue.add("other", token_request([6], TOKENS), tenant="other")
        await eventually(lambda: queue.state("other"))
        # Requests that reached the engine during its first step start in the second.
        await gate.allow(TOKENS + 1)
        await eventually(is_claimed)
        await gate.allow_until(lambda: queue.entries("other"))
        assert await queue.redis.xlen(KEYS.requests) >= 1 + 60
