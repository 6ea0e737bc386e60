"""A request that this worker cannot read is left whole for one that can."""

import msgspec
import pytest

from tailrace import TailraceError
from tailrace.consumer import Capacity, Commit
from tailrace.consumer.dead_letters import purge_dead, retry_dead
from tailrace.consumer.inspection import locate, read_dead
from tailrace.control.status import live_workers
from tailrace.routing.routes import read_route
from tailrace_engine.frontend.progress import Progress
from tests.support.consumers import BODY, ids, tokens
from tests.support.raw_queue import KEYS, joined
from tests.support.redis import eventually


def delta(version):
    return msgspec.msgpack.encode({"v": version, "unknown": b"\x00"})


async def leave_newer(kind, queue, holder, how="hand_back", **fields):
    """Adds the request `r` as a newer producer or worker would leave it."""
    if kind == "entry":
        await queue.add("r", BODY, v=2, unknown="field", **fields)
        return
    await queue.add("r", BODY, **fields)
    [claim] = await holder.take()
    await holder.append(claim, tokens(0, 5), delta(1))
    await holder.append(claim, tokens(1, 6), delta(2 if kind == "progress" else 1))
    await (holder.lapse(claim) if how == "lapse" else holder.commit([Commit(claim, how)]))
    if kind == "state":
        await queue.redis.hset(KEYS.state("r"), "v", 2)


@pytest.mark.parametrize("kind", ["entry", "progress", "state"])
async def test_a_newer_request_blocks_no_other_and_costs_no_attempt_until_it_can_be_read(
    queue, one, make_holder, monkeypatch, kind
):
    await leave_newer(kind, queue, one)
    await queue.add("behind", BODY)
    assert ids(await one.take(slots=1)) == ["behind"]
    state = await queue.state("r")
    for _ in range(3):
        claimed = await one.claim(
            one.info, Capacity(slots=9, tokens=10**9, terminal=9, takes_quarantined=True)
        )
        assert not any([claimed.claims, claimed.rejected, claimed.more, claimed.backlog])
    assert (await queue.state("r"), await queue.dead()) == (state, [])
    assert (await locate(queue.redis, KEYS, "r")).needs_newer_worker

    monkeypatch.setattr("tailrace.consumer.consumer.WIRE_VERSION", 2)
    await queue.redis.hset(KEYS.state("r"), "v", 1)  # The scripts' own version cannot be raised from here.
    [claim] = await make_holder("newer", progress_version=2).take()
    assert (claim.id, claim.attempts, claim.terminal_error) == ("r", 1, None)
    assert claim.progress_length == (0 if kind == "entry" else 2)
    assert not await queue.redis.exists(KEYS.deferred)


async def test_the_lapsed_lease_of_a_newer_state_is_left_for_a_newer_worker_to_count(queue, one):
    await leave_newer("state", queue, one, how="lapse")
    state = await queue.state("r")
    assert await one.take() == []
    assert await queue.state("r") == state
    await queue.redis.hset(KEYS.state("r"), "v", 1)
    [claim] = await eventually(one.take)
    assert (claim.attempts, claim.progress_length) == (2, 2)


@pytest.mark.parametrize("kind", ["entry", "progress"])
@pytest.mark.parametrize("code", ["cancelled", "deadline_exceeded"])
async def test_a_cancel_or_a_deadline_still_ends_a_newer_request(queue, one, kind, code):
    await leave_newer(kind, queue, one, deadline=2**52)
    assert await one.take() == []
    if code == "cancelled":
        await queue.cancel("r")
    else:
        await queue.redis.hset(KEYS.state("r"), "deadline", 1)
        await queue.redis.zadd(KEYS.deadlines, {(await queue.state("r"))["ticket"]: 1}, xx=True)
    await one.finish(*await one.take())
    entries = await queue.finished("r")
    assert (entries[-1]["error"]["code"], await queue.dead()) == (code, [])
    assert joined(entries, "token_ids") == ([] if kind == "entry" else [5, 6])
    assert not await queue.redis.exists(KEYS.deferred)


@pytest.mark.parametrize(
    ("stored", "is_left"),
    [(msgspec.msgpack.encode(Progress(v=v, cached_tokens=2)), v > 1) for v in (1, 2, 1000)]
    + [(b"damaged", False)],
)
async def test_a_newer_version_of_the_engines_progress_is_told_from_damage(queue, one, stored, is_left):
    await queue.add("r", BODY)
    await one.commit([Commit(*await one.take(), "hand_back", progress=stored)])
    assert ids(await one.take()) == ([] if is_left else ["r"])


async def test_a_newer_worker_finds_what_it_can_read_behind_many_that_it_cannot(queue, one, make_holder):
    await queue.add_many([f"later{n}" for n in range(70)], BODY, v=9)
    await leave_newer("progress", queue, one)
    assert await one.take() == []
    assert ids(await eventually(make_holder("newer", progress_version=2).take)) == ["r"]


async def test_progress_under_newer_input_rules_is_left_for_a_newer_worker(queue, one, make_holder):
    await queue.add("r", BODY)
    for progress in Progress(v=1, adapter="a", input_rules=2), Progress(v=1):
        holder = make_holder("newer", input_rules=2)
        [claim] = await eventually(holder.take)
        await holder.commit([Commit(claim, "hand_back", progress=msgspec.msgpack.encode(progress))])
        assert await one.take() == []
    assert (await locate(queue.redis, KEYS, "r")).needs_newer_worker
    assert await queue.dead() == []


async def test_a_newer_dead_letter_is_listed_and_left_whole(queue):
    dead_id = (await queue.redis.xadd(KEYS.dead, {"v": 2, "id": "r"})).decode()
    await queue.redis.set(KEYS.dead_payload(dead_id), "another form")
    [letter] = await read_dead(queue.redis, KEYS)
    with pytest.raises(TailraceError, match="has version 2"):
        await retry_dead(queue.redis, KEYS, letter, "again", await read_route(queue.redis, KEYS))
    with pytest.raises(TailraceError, match="has version 2"):
        await purge_dead(queue.redis, KEYS, letter)
    assert await queue.redis.exists(KEYS.dead_payload(dead_id))


async def test_a_newer_workers_record_hides_no_other(queue, one):
    await one.announce(one.info)
    await queue.redis.hset(KEYS.workers, "newer", f'{2**45} {{"v": 2, "name": ["another", "form"]}}')
    assert await live_workers(queue.redis, KEYS) == [one.info]
    with pytest.raises(TailraceError, match="a newer worker's record"):
        await one.check(one.info)
