import asyncio
from itertools import product

import pytest

from tailrace.consumer import Capacity
from tailrace.control.status import live_workers, queue_status
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.requests import WireLimits
from tests.support.consumers import BODY, ids, tokens
from tests.support.raw_queue import KEYS
from tests.support.redis import eventually


async def test_claims_go_by_priority_then_arrival(queue, one):
    for name, priority in [("z", 0), ("late", 5), ("y", 0), ("urgent", -3), ("x", 0), ("later", 10)]:
        await queue.add(name, BODY, priority=priority)
    assert ids(await one.take()) == ["urgent", "z", "y", "x", "late", "later"]


async def test_arrival_order_holds_where_stream_ids_differ_in_length(queue, one):
    for entry_id in ("9-9", "9-10", "10-0"):
        await queue.redis.xadd(KEYS.requests, {"json": "{}"}, id=entry_id)
    assert ids(await one.take()) == ["9-9", "9-10", "10-0"]


async def test_an_urgent_request_behind_a_backlog_is_claimed_next(queue, one, monkeypatch):
    monkeypatch.setattr("tailrace.consumer.consumer.INDEXING_SECONDS", 0)
    await queue.add_many([f"r{n}" for n in range(10_000)], BODY)
    await queue.add("urgent", BODY, priority=-1)
    assert ids(await one.take(slots=2)) == ["urgent", "r0"]


async def test_a_full_worker_claims_one_urgent_request_for_each_that_it_would_give_up(queue, one):
    for name, priority in [("equal", 0), ("a", -1), ("b", -1), ("c", -1)]:
        await queue.add(name, BODY, priority=priority)
    capacity = Capacity(running=3, preemptible=(5, 0, -1))
    claimed = await one.claim(one.info, capacity)
    assert [(claim.id, claim.priority) for claim in claimed.claims] == [("a", -1), ("b", -1)]
    assert claimed.backlog.has_work_for(capacity)
    assert not claimed.backlog.has_work_for(Capacity(running=3, preemptible=(-1,)))
    assert ids(await one.take(slots=0, preemptible=(0, 0))) == ["c"]


async def test_a_full_worker_leaves_an_urgent_request_to_one_that_has_capacity(queue, make_holder):
    full, free = (make_holder(name, affinity_seconds=600) for name in ("full", "free"))
    await free.take()
    await queue.add("urgent", BODY, priority=-1)
    capacity = Capacity(running=1, preemptible=(0,))
    claimed = await full.claim(full.info, capacity)
    assert (claimed.claims, claimed.backlog.has_work_for(capacity)) == ([], False)
    await free.take(slots=0, running=1)
    assert ids(await full.take(slots=0, preemptible=(0,))) == ["urgent"]


async def test_requests_indexed_without_a_tenant_queue_are_claimed_in_order(queue, one):
    await queue.add_many("abc", BODY)
    await one.take(slots=0)
    await queue.redis.delete(KEYS.tenant_queues, *await queue.keys_like("[st][hu][ar]*"))
    await queue.add("d", BODY)
    assert ids(await one.take()) == list("abcd")


async def test_a_claim_stays_within_the_free_slots_and_tokens(queue, one, two):
    await queue.add_many("abcdef", {"prompt": "x" * 3000})
    assert ids(await one.take(slots=0)) == []
    assert ids(await one.take(slots=2)) == ["a", "b"]
    assert ids(await two.take(tokens=1500)) == ["c", "d"]
    assert [(await queue.state(name))["status"] for name in "ace"] == ["running", "running", "waiting"]
    assert (await queue.state("c")).items() >= {"worker": "two", "attempts": "1"}.items()


async def test_racing_workers_never_share_a_request(queue, make_holder):
    names = [f"r{n}" for n in range(400)]
    await queue.add_many(names, BODY)
    shares = await asyncio.gather(*(make_holder(f"w{n}").take(slots=100) for n in range(4)))
    assert sorted(claim.id for share in shares for claim in share) == sorted(names)


async def test_one_call_indexes_a_bounded_number_of_bytes(queue, one):
    await queue.add_many("abcdef", {"prompt": "x" * 600_000})
    claimed = await one.claim(one.info, Capacity())
    assert (claimed.backlog.waiting, claimed.more) == (2, True)


async def test_a_large_entry_is_fetched_outside_lua(queue, one):
    await queue.add("large", {"prompt": "x" * 600_000})
    [claim] = await one.take()
    assert not claim.fields
    await one.load(claim)
    assert len(claim.fields[b"body"]) > 600_000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"json": "x" * 2000}, "limit is 1000"), ({f"aux{n}": "" for n in range(1, 70)}, "limit is 64")],
)
async def test_an_entry_past_a_limit_is_deleted_when_first_seen(queue, make_holder, fields, cause):
    one = make_holder(limits=WireLimits(max_entry_bytes=1000))
    await queue.add("large", notify="batch", **fields)
    [claim] = await one.take(slots=0)
    assert await queue.redis.xlen(KEYS.requests) == 0
    await one.finish(claim)
    [last] = await queue.finished("large")
    assert last["error"]["code"] == "too_large"
    assert cause in last["error"]["message"]
    assert await queue.notices("batch") == [("large", "too_large")]


BAD_NUMBERS = ["soon", "", "1.5", "nan", "inf", "0x10", "9" * 30, "-" + "9" * 15]
BAD_LABELS = [b"", b"\xff\xfe", b"x" * 257]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *product(["priority", "deadline", "result_ttl"], BAD_NUMBERS),
        *product(["tenant", "affinity"], BAD_LABELS),
    ],
)
async def test_a_malformed_field_fails_only_its_own_request(queue, one, field, value):
    await queue.add("bad", BODY, **{field: value})
    await queue.add("good", BODY)
    for claim in await one.take():
        await one.finish(claim)
    error = (await queue.finished("bad"))[-1]["error"]
    assert (error["code"], field in error["message"]) == ("invalid_request", True)
    assert "error" not in (await queue.finished("good"))[-1]


async def test_blobs_are_measured_before_they_are_fetched_and_deleted_at_the_end(queue, make_holder):
    one = make_holder(limits=WireLimits(max_blob_bytes=10))
    for name, size in [("fits", 5), ("large", 6)]:
        for number in (1, 2):
            await queue.redis.set(KEYS.blob(name, number), b"x" * size, ex=60)
        await queue.add(name, BODY, aux1_ref="", aux2_ref="")
    fits, large = await one.take()
    assert (await one.load(fits)).blobs == {1: b"xxxxx", 2: b"xxxxx"}
    with pytest.raises(RequestError, match=r"too_large.*12 bytes"):
        await one.load(large)
    await one.finish(fits)
    assert not await queue.redis.exists(KEYS.blob("fits", 1), KEYS.blob("fits", 2))


async def test_a_blob_is_fetched_in_ranges_and_is_missing_if_it_expires_meanwhile(queue, one, monkeypatch):
    blob, replies = bytes(range(251)) * 10_000, []
    await queue.redis.set(KEYS.blob("r", 1), blob, ex=60)
    await queue.add("r", BODY, aux1_ref="")
    [claim] = await one.take()

    async def getrange(key, start, end):
        replies.append(await queue.redis.getrange(key, start, end))
        if len(replies) == 4:
            await queue.redis.delete(key)
        return replies[-1]

    monkeypatch.setattr(one._redis, "getrange", getrange)
    assert (await one.load(claim)).blobs == {1: blob}
    assert max(map(len, replies)) <= 2**20
    assert (await one.load(claim)).blobs == {1: None}


async def test_a_claim_gets_just_the_progress_that_was_there_when_it_was_made(queue, one, monkeypatch):
    monkeypatch.setattr("tailrace.consumer.consumer.PROGRESS_PAGE", 2)
    await queue.add("r", BODY)
    [first] = await one.take()
    for offset in range(3):
        await one.append(first, tokens(offset, 5), b"%d" % offset)
    await one.lapse(first)
    [second] = await one.take()
    await queue.redis.rpush(KEYS.progress("r"), b"a later owner's")
    assert (await one.load(second)).progress == [b"0", b"1", b"2"]
    await queue.redis.delete(KEYS.progress("r"))
    with pytest.raises(RequestError, match="progress was deleted"):
        await one.load(second)


async def test_an_indexed_entry_that_was_trimmed_ends_as_failed(queue, one):
    await queue.add("trimmed", json="{}")
    await one.take(slots=0)
    await queue.redis.xtrim(KEYS.requests, maxlen=0, approximate=False)
    [claim] = await one.take()
    await one.finish(claim)
    [(_, fields)] = await queue.redis.xrange(KEYS.results("trimmed"))
    assert b'"code":"failed"' in fields[b"json"]
    assert "trimmed" in (await queue.dead())[0]["reason"]


async def test_the_backlog_is_counted_right_after_deletes(queue, one):
    await queue.add_many("abcde", BODY)
    _, second, _ = await one.take(slots=3)
    await one.finish(second)
    await queue.redis.xdel(KEYS.requests, await queue.add("deleted", BODY))
    await queue.add("unseen", BODY)
    status = await queue_status(queue.redis, KEYS)
    assert (status.waiting, status.running, status.dead) == (3, 2, 0)


async def test_workers_leave_no_consumers_or_pending_entries_behind(queue, make_holder):
    await queue.add_many("abcde", BODY)
    for number in range(5):
        await make_holder(f"w{number}").take(slots=1)
        await queue.add(f"more{number}", BODY)
    [group] = await queue.redis.xinfo_groups(KEYS.requests)
    assert (group["name"], group["consumers"], group["pending"]) == (b"workers", 1, 0)


async def test_resetting_the_group_runs_nothing_twice(queue, one, two):
    await queue.add_many("ab", BODY)
    assert ids(await one.take(slots=1)) == ["a"]
    await queue.redis.xgroup_destroy(KEYS.requests, "workers")
    assert ids(await two.take()) == ["b"]
    assert await queue.redis.xlen(KEYS.requests) == 2


async def test_a_worker_with_another_model_is_refused_until_the_first_has_lapsed(queue, make_holder):
    first, other = make_holder("first"), make_holder("other", model="other-model")
    await first.announce(first.info)
    with pytest.raises(TailraceError, match=r"serves model .*worker first.* not other-model"):
        await other.check(other.info)
    assert await live_workers(queue.redis, KEYS) == [first.info]
    await first.withdraw(first.info)

    killed = make_holder("killed", lease_seconds=0.05)
    await other.announce(other.info)
    killed.info.model = "other-model"
    await killed.announce(killed.info)

    async def is_forgotten():
        await other.announce(other.info)
        return await queue.redis.hlen(KEYS.workers) == 1

    await eventually(is_forgotten)
    assert await live_workers(queue.redis, KEYS) == [other.info]
