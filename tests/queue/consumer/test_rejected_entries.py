import pytest

from tailrace.consumer import Commit
from tailrace.wire.messages import Failure, Result
from tailrace.wire.requests import WireLimits
from tests.support.consumers import BODY
from tests.support.raw_queue import KEYS


@pytest.mark.parametrize("first_is", ["unseen", "running", "finished"])
async def test_an_id_runs_once_and_a_duplicate_is_notified_too(queue, one, first_is):
    await queue.add("r", BODY, notify="first")
    claims = await one.take() if first_is != "unseen" else []
    if first_is == "finished":
        await one.finish(claims.pop())
    await queue.add("r", BODY, notify="second", priority=3)
    claims += await one.take()
    if first_is != "finished":
        assert await queue.notices("second") == []
        await one.finish(claims.pop())

    assert claims == []
    assert len(await queue.finished("r")) == 1
    assert await queue.notices("first") == await queue.notices("second") == [("r", "finished")]
    assert (await queue.dead(), await queue.redis.xlen(KEYS.requests)) == ([], 0)


@pytest.mark.parametrize(("first_is", "blobs_left"), [("running", 1), ("finished", 0), ("dead", 1)])
async def test_a_duplicates_blob_is_deleted_unless_the_first_needs_it(queue, one, first_is, blobs_left):
    async def submit():
        await queue.redis.set(KEYS.blob("r", 1), b"tensor", nx=True, ex=60)
        await queue.add("r", BODY, aux1_ref="")
        return await one.take()

    [claim] = await submit()
    if first_is != "running":
        error = Failure("failed", "why") if first_is == "dead" else None
        await one.commit([Commit(claim, "finish", Result(finished=True, error=error))])
    assert await submit() == []
    assert await queue.redis.exists(KEYS.blob("r", 1)) == blobs_left


@pytest.mark.parametrize("first_has_finished", [False, True])
@pytest.mark.parametrize("second", [{"body": {"prompt": "other"}}, {"body": BODY, "tenant": "other"}])
async def test_the_same_id_with_other_bytes_is_a_conflict(queue, one, first_has_finished, second):
    await queue.add("r", BODY)
    [claim] = await one.take()
    if first_has_finished:
        await one.finish(claim)
    await queue.add("r", notify="second", **second)
    assert await one.take() == []
    assert await queue.notices("second") == [("r", "conflict")]
    assert "conflict" in (await queue.dead())[0]["reason"]
    if not first_has_finished:
        await one.finish(claim)
    assert await queue.finished("r") == [{"finished": True}]


@pytest.mark.parametrize("bad_id", ["", "a b", "x" * 129, "é", b"\xff\x1b[2J", "a{b}", "a\n"])
async def test_an_entry_with_no_usable_id_goes_to_the_dead_stream(queue, one, bad_id):
    await queue.add(bad_id, b"\x1b" * 100_000)
    assert await one.take() == []
    [entry] = await queue.dead()
    assert "id is not" in entry["reason"]
    assert entry["excerpt"].isprintable()
    assert len(entry["excerpt"]) < 2000
    assert await queue.redis.xlen(KEYS.requests) == 0
    assert await queue.keys_without_expiry() == {"requests", "dead"}


async def test_an_oversized_entry_with_no_usable_id_is_dead_without_its_payload(queue, make_holder):
    await queue.add("a b", b"x" * 2000)
    await make_holder(limits=WireLimits(max_entry_bytes=1000)).take()
    [(dead_id, fields)] = await queue.redis.xrange(KEYS.dead)
    assert b"limit is 1000" in fields[b"excerpt"]
    assert not await queue.redis.exists(KEYS.dead_payload(dead_id.decode()))


async def test_the_dead_stream_and_its_payloads_are_capped(queue, make_holder):
    await queue.add_many([f"bad {n}" for n in range(40)], BODY)
    await make_holder(dead_length=5).take()
    assert len(await queue.dead()) == 5
    assert len(await queue.keys_like("dead:*")) == 5
