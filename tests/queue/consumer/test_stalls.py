"""A worker that stalls, or whose Redis does, costs its requests nothing."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tailrace.consumer import Commit
from tailrace.consumer.claims import PATIENCE_MS, LapseHorizon
from tailrace.control.status import now_ms
from tests.support.consumers import BODY, ids
from tests.support.raw_queue import KEYS
from tests.support.redis import eventually


async def lose(holder, sweeper):
    """`holder` claims the only request, and its lease lapses."""
    [claim] = await holder.take()
    assert claim.terminal_error is None
    await holder.lapse(claim)
    await sweeper.take(slots=0, terminal=0)
    return claim


async def test_a_worker_that_comes_back_takes_its_loss_back_each_time(queue, one, two):
    await queue.add("r", BODY)
    for _ in range(8):
        claim = await lose(one, two)
        assert not claim.quarantined
        assert await one.commit([Commit(claim, "keep")]) == [(claim, None)]


async def test_coming_back_lifts_a_quarantine_but_pardons_no_other_loss(queue, one, two):
    await queue.add("r", BODY)
    await lose(one, two)
    stalled = await lose(one, two)
    assert await queue.redis.zcard(KEYS.quarantine) == 1
    for _ in ("once", "and after a lost reply"):
        await one.commit([Commit(stalled, "keep")])
    assert not (await lose(one, two)).quarantined
    assert (await lose(one, two)).quarantined


@pytest.mark.parametrize("is_suspect", [False, True])
async def test_a_failed_engine_or_a_blocked_process_is_not_pardoned(queue, one, two, is_suspect):
    await queue.add("r", BODY)
    for _ in range(4):
        claim = await lose(one, two)
        claim.is_suspect = is_suspect
        await one.commit([Commit(claim, "keep" if is_suspect else "abandon")])
    [claim] = await one.take()
    assert claim.terminal_error.code == "failed"


async def test_a_connected_workers_stall_is_never_the_last_straw(queue, one, two):
    await queue.add("r", BODY)
    for _ in range(3):
        await lose(two, two)
    async with one.watching():
        for _ in range(3):
            await one.commit([Commit(await lose(one, two), "keep")])
    await lose(two, two)
    [claim] = await two.take()
    assert claim.terminal_error.code == "failed"


async def test_a_request_that_hangs_whole_workers_for_good_is_still_dead_lettered(queue, two, make_holder):
    await queue.add("r", BODY)
    async with AsyncExitStack() as stack:
        for number in range(5):
            await lose(await stack.enter_async_context(make_holder(f"w{number}").watching()), two)
    await two.finish(*await two.take())
    assert [entry["id"] for entry in await queue.dead()] == ["r"]


async def test_after_a_gap_in_its_own_contact_a_worker_leaves_others_time_to_renew(
    queue, make_holder, monkeypatch
):
    holder, other = (make_holder(name, lease_seconds=0.2) for name in ("holder", "other"))
    monkeypatch.setattr(other._horizon, "_patience_ms", 600_000)
    await other.take()
    await queue.add("r", BODY)
    [claim] = await holder.take()
    lapses_at = await queue.redis.zscore(KEYS.leases, claim.ticket)
    while await now_ms(queue.redis) <= lapses_at:  # Nobody reaches Redis for a whole lease.
        await asyncio.sleep(0.02)
    for _ in range(3):
        assert await other.take() == []
    assert await holder.commit([Commit(claim, "keep")]) == []

    monkeypatch.setattr(other._horizon, "_patience_ms", 0)
    assert ids(await eventually(other.take)) == ["r"]


def test_the_horizon_waits_out_a_gap_and_moves_on_even_if_every_call_is_late():
    horizon = LapseHorizon(10_000)
    moments = [1000, 1250, 20_000, 20_000 + PATIENCE_MS - 1, 20_000 + PATIENCE_MS, 40_000, 60_000, 500]
    seen = []
    for moment in moments:
        horizon.observe(moment)
        seen.append(horizon.trusted_until - 5000)
    assert seen == [1000, 1250, 1250, 1250, 23_000, 23_000, 40_000, 500]
