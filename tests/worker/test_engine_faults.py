"""A request or an engine that takes its worker down. The model is the stand-in."""

import pytest

from tests.support.raw_queue import token_request
from tests.support.redis import eventually
from tests.support.stand_in import HANGS, KILLS_WORKER, RAISES
from tests.support.workers import ENDLESS, assert_cut_short, assert_whole, descendants, is_running


@pytest.mark.parametrize(("token", "cause"), [(RAISES, "told to fail"), (HANGS, "--step-timeout")])
async def test_a_broken_engine_makes_the_worker_give_up_its_work_and_exit(queue, start_worker, token, cause):
    worker = await start_worker(lease_seconds=600, step_timeout=4).ready()
    [core] = descendants(worker.pid)
    await queue.add("neighbour", token_request([5], ENDLESS))
    await queue.started("neighbour")
    await queue.add("fatal", token_request([token], 5))
    assert await worker.exited() == 1
    assert cause in worker.log_text.splitlines()[-1]
    assert [(await queue.state(name))["status"] for name in ("neighbour", "fatal")] == ["waiting"] * 2
    assert not is_running(core)


async def test_poison_is_quarantined_and_dead_lettered_while_its_neighbours_complete(queue, start_worker):
    await queue.add("before", token_request([5], 100))
    await queue.add("poison", token_request([KILLS_WORKER], 5))
    await queue.add("after", token_request([6], 100))
    workers = [start_worker("w0", lease_seconds=600)]

    async def supervise():
        if workers[-1].exit_status is not None:
            await queue.lapse_all()
            workers.append(start_worker(f"w{len(workers)}", lease_seconds=600))
        return await queue.redis.xlen(queue.keys.requests) == 0

    await eventually(supervise, seconds=120)
    await assert_cut_short(queue, "poison", [KILLS_WORKER], "failed")
    await assert_whole(queue, "before", [5], 100)
    await assert_whole(queue, "after", [6], 100)
    assert [entry["id"] for entry in await queue.dead()] == ["poison"]
    assert len(workers) == 5
    assert [line["request"] for line in workers[3].logged("running a request alone")][-1] == "poison"
