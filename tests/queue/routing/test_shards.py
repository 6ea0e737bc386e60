"""Shards, with consumers that the tests drive call by call."""

import asyncio
import json
from collections import Counter

import pytest
from redis.crc import key_slot

from tailrace import QueueFullError, RequestError, RequestFailedError, TailraceError, WaitTimeoutError
from tailrace.consumer import Capacity, Commit
from tailrace.redis_io.keys import QueueKeys
from tailrace.routing.routes import read_layout
from tailrace.routing.shards import MOST_SHARDS, ensure_shards, shard_names
from tailrace.wire.messages import Result
from tests.support.consumers import fail
from tests.support.raw_queue import RawQueue
from tests.support.redis import eventually
from tests.support.shards import CHAT, ids_on


@pytest.mark.parametrize("queue", ["default", "chat", "a.b:c-2"])
@pytest.mark.parametrize("shards", [2, 3, 7, MOST_SHARDS])
def test_each_shard_falls_in_its_own_part_of_the_slots(queue, shards):
    slots = [key_slot(QueueKeys(queue=name).requests.encode()) for name in shard_names(queue, shards)]
    assert sorted(slot * shards // 16384 for slot in slots) == list(range(shards))


async def test_any_client_reads_cancels_and_resends_by_id(make_client, make_holder, redis):
    holder = await make_holder(shards=3)
    ids = [id for shard in range(3) for id in ids_on(shard, 3, 2)]
    await make_client().submit_many(["Hi"] * 6, ids=ids, notify="all")
    other = make_client()
    await other.submit_many(["Hi"] * 6, ids=ids)
    await other.cancel(ids[3])
    claims = await holder.take()
    assert sorted(claim.id for claim in claims) == sorted(ids)
    for claim in claims:
        await holder.finish(claim)

    assert (await other.result(ids[5], timeout=30)).finished
    with pytest.raises(RequestFailedError, match="cancelled"):
        await other.result(ids[3], timeout=30)
    with pytest.raises(RequestError, match="conflict"):
        await other.submit("Another", id=ids[4])
    second = RawQueue(redis, (await read_layout(redis, CHAT)).shards[1])
    assert dict(await second.notices("all")) == {ids[2]: "finished", ids[3]: "cancelled"}


async def test_the_most_urgent_is_taken_first_whatever_its_shard(make_client, make_holder):
    holder, client = await make_holder(shards=3), make_client()
    priorities = {0: [5, 1, 9], 1: [0, 6, 7], 2: [2, 3, 8]}
    for shard, wanted in priorities.items():
        for id, priority in zip(ids_on(shard, 3, 3), wanted, strict=True):
            await client.submit("Hi", id=id, priority=priority)
    assert [claim.priority for claim in await holder.take(slots=5)] == [0, 1, 2, 3, 5]
    await client.submit("Hi", id="late", priority=-1)
    assert [claim.priority for claim in await holder.take(slots=2)] == [-1, 6]


@pytest.mark.parametrize("slots", [1, 6])
async def test_shards_of_equal_priority_take_turns(make_client, make_holder, slots):
    holder, client = await make_holder(shards=3), make_client()
    for shard, count in enumerate([60, 12, 12]):
        await client.submit_many(["Hi"] * count, ids=ids_on(shard, 3, count))
    claims = [claim for _ in range(18 // slots) for claim in await holder.take(slots=slots)]
    served = Counter(claim.prefix for claim in claims)
    assert len(served) == 3
    assert max(served.values()) - min(served.values()) <= 2


async def test_an_event_on_any_shard_ends_the_wait(make_client, make_holder, monkeypatch):
    monkeypatch.setattr("tailrace.consumer.consumer.LONGEST_BLOCK_MS", 0)
    monkeypatch.setattr("tailrace.consumer.shards.POLL_SECONDS", 1000)
    holder, client = await make_holder(shards=3), make_client()
    for shard in range(3):
        await holder.take()
        event = asyncio.create_task(holder.wait_for_event())
        id = await client.submit("Hi", id=ids_on(shard, 3, 1)[0])
        assert await asyncio.wait_for(event, 8) is False
        assert [claim.id for claim in await holder.take()] == [id]


async def test_a_node_that_hangs_holds_up_no_other_shard(cluster, make_client, make_holder, redis):
    holder, client = await make_holder(shards=3, patience=0.5), make_client()
    ids = [ids_on(shard, 3, 1)[0] for shard in range(3)]
    await client.submit_many(["Hi"] * 3, ids=ids)
    claims = []

    async def holds_all():
        """On a busy machine a healthy node is late too, and its claims come with a later call."""
        claims.extend(await holder.take())
        return len(claims) == len(ids)

    await eventually(holds_all)
    later = await client.submit("Hi", id=ids_on(1, 3, 2)[1])
    shards = (await read_layout(redis, CHAT)).shards
    node = cluster.nodes[key_slot(shards[2].requests.encode()) * 3 // 16384]
    node.call("CLIENT", "PAUSE", 60_000, "WRITE")
    try:
        await holder.commit([Commit(claim, "append", None, b"progress") for claim in claims])
        await holder.commit([Commit(claim, "finish", Result(finished=True)) for claim in claims])
        for id in ids[:2]:
            assert (await client.result(id, timeout=30)).finished
        assert [claim.id for claim in await eventually(holder.take)] == [later]
    finally:
        node.call("CLIENT", "UNPAUSE")
    assert (await client.result(ids[2], timeout=30)).finished


async def test_a_shard_with_no_worker_is_named(make_client, make_holder, tailrace):
    holder, client = await make_holder(shards=3, chosen=[0, 1]), make_client()
    await holder.announce(holder.info)
    id = await client.submit("Hi", id=ids_on(2, 3, 1)[0])
    name = (await tailrace("shards", "chat")).split()[2]
    assert not await holder.take()
    with pytest.raises(WaitTimeoutError, match=f"'{name}' has no live worker"):
        await client.result(id, timeout=0)
    assert [worker.name for worker in (await client.status()).workers] == ["one"]
    assert f"{name}: 1 waiting, 0 running, 0 dead, no live worker" in await tailrace("status")
    assert json.loads(await tailrace("status", "--json"))["shards"][name]["waiting"] == 1
    rows = [line.split() for line in (await tailrace("top")).splitlines()]
    assert [row[:2] for row in rows[3:7]] == [["chat", "1"], *(["shard", str(n)] for n in range(3))]
    assert [row[-1] for row in rows[4:7]] == ["1", "1", "0"]
    assert (await holder.depths()).keys() == {0, 1}


async def test_another_number_of_shards_is_refused(make_holder, tailrace, redis):
    await make_holder(shards=3)
    for shards in (1, 4):
        with pytest.raises(TailraceError, match=f"has 3 shards, not {shards}"):
            await make_holder(shards=shards)
    with pytest.raises(TailraceError, match="from 0 to 2, not 3"):
        await make_holder(chosen=[3])
    assert "from 1 to 64" in await tailrace("shards", "new", "65")
    assert "no room" in await tailrace("shards", "n" * 128, "2")

    plain = await make_holder("plain")
    await plain.announce(plain.info)
    assert "live workers" in await tailrace("shards", "plain", "2")
    await plain.withdraw(plain.info)
    await ensure_shards(redis, plain.keys, 2)
    with pytest.raises(TailraceError, match="now has 2 shards, not 1"):
        await plain.announce(plain.info)


async def test_a_worker_restores_the_shards_that_redis_lost(cluster, make_holder, redis):
    holder = await make_holder(shards=3)
    before = await read_layout(redis, CHAT)
    cluster.empty()
    await holder.announce(holder.info)
    assert await read_layout(redis, CHAT) == before


async def test_a_request_from_before_the_shards_runs_once_and_is_found(make_client, make_holder):
    id = await make_client().submit("Hi", id=ids_on(2, 3, 1)[0])
    holder, client = await make_holder(shards=3), make_client()
    await client.submit("Hi", id=id)
    (claim,) = await holder.take()
    await holder.finish(claim)
    assert (await client.result(id, timeout=30)).finished


async def test_a_full_shard_refuses_a_whole_batch(make_client, redis):
    await ensure_shards(redis, CHAT, 3)
    client = make_client(max_queue_length=2, full_queue_seconds=0)
    await client.submit_many(["Hi"] * 3, ids=ids_on(0, 3, 1) + ids_on(1, 3, 2))
    with pytest.raises(QueueFullError, match="chat:shard1"):
        await client.submit_many(["Hi"] * 2, ids=ids_on(0, 3, 1, "s") + ids_on(1, 3, 1, "s"))
    assert (await client.status()).waiting == 3


async def test_dead_entries_are_listed_and_retried_across_shards(make_holder, tailrace, redis):
    holder = await make_holder(shards=3)
    shards = (await read_layout(redis, CHAT)).shards
    (id,), (new_id,) = ids_on(1, 3, 1), ids_on(2, 3, 1)
    await redis.set(shards[1].blob(id, 1), b"tensor", ex=60)
    await RawQueue(redis, shards[1]).add(id, {"prompt": "Hi"}, aux1_ref="")
    await RawQueue(redis, shards[2]).add("no id", {})
    (claim,) = await holder.take()
    await asyncio.sleep(0.005)  # Entries of two shards are ordered only to the millisecond.
    await fail(holder, claim)
    assert await tailrace("inspect", id) == f"{id}@{shards[1].queue}: dead, 1 attempt: why"
    rejected, failed = (line.split()[0] for line in (await tailrace("dead")).splitlines())
    assert "no id" in await tailrace("dead", "show", rejected)
    assert await tailrace("dead", "retry", failed, "--new-id", new_id) == new_id
    (claim,) = await holder.take()
    assert (claim.prefix, (await holder.load(claim)).blobs) == (shards[2].prefix, {1: b"tensor"})


async def test_a_damaged_route_is_named(make_client, redis):
    await redis.hset(CHAT.route, "shards", '{"v":2}')
    with pytest.raises(TailraceError, match="route is damaged, or is of a later"):
        await make_client().submit("Hi")


async def test_a_claim_with_no_room_takes_nothing(make_client, make_holder):
    holder = await make_holder(shards=3)
    await make_client().submit_many(["Hi"] * 9, priority=4)
    claimed = await holder.claim(holder.info, Capacity())
    assert (claimed.claims, claimed.more, claimed.backlog.waiting, claimed.backlog.priority) == (
        [],
        False,
        9,
        4,
    )
