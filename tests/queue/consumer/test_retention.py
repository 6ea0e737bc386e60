"""What stays in Redis for a request that waits, is refused or is dead."""

import numpy as np
import pytest

from tailrace import AsyncClient, Request, WireLimits
from tailrace.consumer import Commit
from tailrace.wire.errors import RequestError
from tests.support.consumers import BODY, ids
from tests.support.raw_queue import KEYS

WEEK, YEAR = 7 * 24 * 3600, 365 * 24 * 3600
MIB = 2**20


async def fail(holder, *claims):
    for claim in claims:
        await holder.load(claim)
    lasts = [await holder.error_result(claim, RequestError("failed", "why")) for claim in claims]
    await holder.commit([Commit(claim, "finish", last) for claim, last in zip(claims, lasts, strict=True)])


async def kept_bytes(queue):
    keys = await queue.keys_like("dead:*") | await queue.keys_like("blob:*")
    return sum([await queue.redis.strlen(key) for key in keys])


async def ids_with_payloads(queue):
    entries = await queue.redis.xrange(KEYS.dead)
    return [
        f[b"id"].decode() for at, f in entries if await queue.redis.exists(KEYS.dead_payload(at.decode()))
    ]


@pytest.mark.parametrize("max_queue_length", [None, 5])
async def test_a_clients_blob_lasts_as_long_as_its_request_with_no_worker_up(
    redis_url, queue, one, max_queue_length
):
    limits = WireLimits(max_entry_bytes=1000)
    async with AsyncClient(redis_url, limits=limits, max_queue_length=max_queue_length) as client:
        await client.submit(Request(prompt_token_ids=np.arange(999)), id="r")
    assert await queue.redis.ttl(KEYS.blob("r", 1)) > 10 * YEAR
    await one.finish(*await one.take())
    assert not await queue.keys_like("blob:*")


async def test_any_producers_blob_lasts_once_a_worker_has_seen_it_and_a_week_after_it_dies(queue, one):
    await queue.redis.set(KEYS.blob("r", 1), b"tensor", ex=60)
    await queue.add("r", BODY, aux1_ref="")
    await one.take(slots=0)
    assert await queue.redis.ttl(KEYS.blob("r", 1)) > 10 * YEAR
    await fail(one, *await one.take())
    assert WEEK - 600 < await queue.redis.ttl(KEYS.blob("r", 1)) <= WEEK


@pytest.mark.parametrize("fate", ["oversized", "trimmed", "refused"])
async def test_a_request_that_cannot_be_retried_leaves_no_blob_or_payload(queue, make_holder, fate):
    one = make_holder(limits=WireLimits(max_entry_bytes=50_000))
    await queue.redis.set(KEYS.blob("r", 1), b"tensor", ex=60)
    size, fields = 60_000 if fate == "oversized" else 20_000, {"odd": 1} if fate == "refused" else {}
    await queue.add("r", {"prompt": "x" * size}, aux1_ref="", **fields)
    if fate == "trimmed":
        await one.take(slots=0)
        await queue.redis.xtrim(KEYS.requests, 0, approximate=False)
    await one.finish(*await one.take())
    assert "error" in (await queue.finished("r"))[-1]
    assert await kept_bytes(queue) == 0


async def test_a_conflict_that_is_dropped_takes_its_own_blob_and_not_the_first_requests(queue, make_holder):
    one = make_holder(dead_bytes=0)
    for number in (1, 2):
        await queue.redis.set(KEYS.blob("r", number), b"tensor", ex=60)
    await queue.add("r", BODY, aux1_ref="")
    await queue.add("r", BODY, aux1_ref="", aux2_ref="")
    await one.take(slots=0)
    assert len(await queue.dead()) == 1
    assert await queue.keys_like("blob:*") == {KEYS.blob("r", 1).encode()}
    assert await queue.redis.ttl(KEYS.blob("r", 1)) > 10 * YEAR


async def test_a_cancel_holds_though_its_key_expired_before_any_worker_came(queue, one):
    await queue.redis.xadd(KEYS.requests, {"id": "cancelled", "json": "{}"}, id="1000-0")
    for request_id, entry_id in (("cancelled", "2000-0"), ("submitted-long-after", "2000-1")):
        await queue.redis.xadd(KEYS.cancels, {"id": request_id}, id=entry_id)
    await queue.add("submitted-long-after", BODY)
    errors = {claim.id: claim.terminal_error and claim.terminal_error.code for claim in await one.take()}
    assert errors == {"cancelled": "cancelled", "submitted-long-after": None}


async def test_large_failures_stay_within_the_default_budget_and_push_out_no_small_one(queue, one):
    await queue.add("small", BODY)
    await queue.add("medium", {"prompt": "x" * 100_000})
    await fail(one, *await one.take())
    for number in range(10, 30):
        await queue.add(f"large{number}", {"prompt": "x" * 3 * MIB})
        await fail(one, *await one.take())
        assert await kept_bytes(queue) <= 32 * MIB
    assert len(await queue.dead()) == 22
    assert await ids_with_payloads(queue) == ["small", "medium", *(f"large{n}" for n in range(21, 30))]


async def test_blobs_and_unusable_entries_count_towards_the_budget(queue, make_holder):
    one = make_holder(dead_bytes=100_000)
    for number in range(5):
        await queue.redis.set(KEYS.blob(f"r{number}", 1), b"x" * 30_000, ex=60)
        await queue.add(f"r{number}", BODY, aux1_ref="")
    await fail(one, *await one.take())
    assert await ids_with_payloads(queue) == ["r3", "r4"]
    assert len(await queue.keys_like("blob:*")) == 2
    await queue.add_many(["bad id"] * 9, {"prompt": "x" * 20_000})
    assert ids(await one.take()) == []
    assert 60_000 < await kept_bytes(queue) <= 100_000
