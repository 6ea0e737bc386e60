"""What a worker claims, and how requests end early. The model is the stand-in."""

import pytest

from tailrace.control.status import now_ms
from tests.support.raw_queue import KEYS, token_request
from tests.support.redis import eventually
from tests.support.stand_in import KILLS_WORKER
from tests.support.step_gate import StepGate
from tests.support.workers import ENDLESS, assert_cut_short, assert_whole


async def test_a_full_worker_ends_waiting_requests_without_the_model_and_goes_on_by_priority(
    queue, start_worker
):
    worker = await start_worker(max_seqs=2).ready()
    await queue.add_many(["first", "second"], token_request([5], ENDLESS), priority=-1)
    await queue.started("second")
    await queue.cancel("cancelled-early")
    backlog = [f"r{n}" for n in range(600)]
    await queue.add_many(backlog, token_request([6], 1))
    fatal = token_request([KILLS_WORKER], 5)
    await queue.add_many(["cancelled-early", "cancelled-late"], fatal)
    await queue.add("overdue", fatal, deadline=await now_ms(queue.redis) + 200)
    await queue.add("urgent", token_request([7], 1), priority=-1)
    await queue.add("patient", token_request([7], 1), priority=1)
    await eventually(lambda: queue.state("patient"))
    for name in ["cancelled-late", *backlog[10:]]:
        await queue.cancel(name)

    for name in ("cancelled-early", "cancelled-late", backlog[-1]):
        assert await assert_cut_short(queue, name, [6], "cancelled") == []
    assert await assert_cut_short(queue, "overdue", [6], "deadline_exceeded") == []
    assert [(await queue.state(name))["status"] for name in ("urgent", "r0")] == ["waiting", "waiting"]

    await queue.cancel("first")
    assert await assert_cut_short(queue, "first", [5], "cancelled")
    await assert_whole(queue, "patient", [7], 1)
    finished = [line["request"] for line in worker.logged("finished") if line["outcome"] == "finished"]
    assert finished == ["urgent", *backlog[:10], "patient"]
    assert worker.exit_status is None


async def test_an_urgent_request_behind_10000_preempts_when_every_worker_is_full(queue, start_worker):
    for worker in [start_worker(name, max_seqs=1) for name in ("one", "two")]:
        await worker.ready()
    await queue.add_many("ab", token_request([5], ENDLESS))
    for name in "ab":
        await queue.started(name)
    await queue.add_many([f"r{n}" for n in range(10_000)], token_request([6], ENDLESS))
    await queue.add("urgent", token_request([7], 5), priority=-1)
    await assert_whole(queue, "urgent", [7], 5)
    assert not await queue.redis.exists(KEYS.results("r0"))
    for name in "ab":
        await queue.cancel(name)
        assert await assert_cut_short(queue, name, [5], "cancelled")


@pytest.mark.parametrize("sizes", [{"max_seqs": 1}, {"kv_cache_tokens": 8192, "max_model_len": 8192}])
async def test_preempted_work_goes_on_at_another_worker(queue, start_worker, sizes):
    first = await start_worker("first", stand_in_step_seconds=0.02, **sizes).ready()
    await queue.add("preempted", token_request([5] * 5000, 3000))
    await queue.started("preempted")
    await queue.add("urgent", token_request([7] * 4000, 4000), priority=-1)
    await eventually(lambda: first.logged("released"))
    start_worker("second", stand_in_step_seconds=0)
    metrics = await assert_whole(queue, "preempted", [5] * 5000, 3000)
    assert (metrics["worker"], metrics["attempts"]) == ("second", 1)
    assert (await queue.state("urgent")).items() >= {"status": "running", "worker": "first"}.items()


async def test_workers_share_tokens_by_weight_and_account_for_them(queue, start_worker):
    await queue.redis.hset(KEYS.weights, "late", 3)
    await queue.add_many([f"e{n}" for n in range(300)], token_request([5] * 4, 60), tenant="early")
    await queue.add_many([f"l{n}" for n in range(900)], token_request([6] * 30, 10), tenant="late")
    for name in ("one", "two"):
        start_worker(name, max_seqs=4, stand_in_step_seconds=0, accounting=True)
    await queue.emptied()
    entries = [fields for _, fields in await queue.redis.xrange(KEYS.usage)]
    assert len({fields[b"id"] for fields in entries}) == len(entries) == 1200
    tokens = {b"early": 0, b"late": 0}
    for fields in entries[:1000]:
        tokens[fields[b"tenant"]] += int(fields[b"prompt_tokens"]) + int(fields[b"completion_tokens"])
    assert tokens[b"late"] / tokens[b"early"] == pytest.approx(3, rel=0.1)


async def test_a_running_request_ends_at_its_deadline_or_by_the_cancel_key_alone(queue, start_worker):
    await start_worker().ready()
    await queue.add("cancelled", token_request([5], ENDLESS))
    await queue.started("cancelled")
    await queue.add("overdue", token_request([6], ENDLESS), deadline=await now_ms(queue.redis) + 5000)
    await queue.redis.set(KEYS.cancel("cancelled"), 1, ex=60)
    assert await assert_cut_short(queue, "cancelled", [5], "cancelled")
    assert await assert_cut_short(queue, "overdue", [6], "deadline_exceeded")
    assert await queue.keys_without_expiry() == {"requests"}


async def test_a_worker_claims_no_more_than_its_cache_can_start(queue, start_worker):
    for number, name in enumerate("abcdefgh"):
        await queue.add(name, token_request([300 + number] * 700, 300))
    await start_worker(kv_cache_tokens=2048, max_model_len=2048, stand_in_step_seconds=0.05).ready()
    await queue.started("b")
    assert [(await queue.state(name))["status"] for name in "efgh"] == ["waiting"] * 4


async def test_a_step_longer_than_the_lease_loses_nothing(queue, start_worker):
    with StepGate() as gate:
        start_worker(lease_seconds=5, gate=gate)
        await queue.add("r", token_request([5], 1))
        await gate.blocks_in_use()
        [(_, lease_end)] = await queue.redis.zrange(KEYS.leases, 0, -1, withscores=True)

        async def is_well_past():
            return await now_ms(queue.redis) > lease_end + 1000

        await eventually(is_well_past)
        gate.open()
    assert (await assert_whole(queue, "r", [5], 1))["attempts"] == 1
