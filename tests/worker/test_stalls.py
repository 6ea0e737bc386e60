"""Stalls of a live worker count against no request, unless a request's own work causes them."""

import signal
import time
from contextlib import aclosing

import redis

from tailrace.redis_io.connection import connect
from tailrace_worker.preprocess import Preprocessor
from tests.support.consumers import Holder
from tests.support.raw_queue import KEYS, RawQueue, token_request
from tests.support.redis import RedisServer, eventually
from tests.support.step_gate import StepGate
from tests.support.workers import ENDLESS, assert_whole


async def test_six_stops_in_the_middle_of_a_prefill_do_not_quarantine_it(queue, redis_url, start_worker):
    async def attempt_is(number):
        return (await queue.state("r")).items() >= {"status": "running", "attempts": str(number)}.items()

    with StepGate() as gate:
        worker = await start_worker(gate=gate, lease_seconds=600).ready()
        await queue.add("r", token_request([5] * 100, 3))
        async with Holder(redis_url, "other") as other:
            for stop in range(1, 7):
                await eventually(lambda stop=stop: attempt_is(stop))
                worker.send_signal(signal.SIGSTOP)
                await eventually(lambda: sweep(queue, other))
                worker.send_signal(signal.SIGCONT)
        await gate.blocks_in_use()
        gate.open()
        assert (await assert_whole(queue, "r", [5] * 100, 3))["attempts"] == 7
    assert worker.logged("running a request alone") == []


async def sweep(queue, sweeper):
    """Returns whether the request has lost its lease. A commit that was on its way may have renewed it."""
    await queue.lapse_all()
    await sweeper.take(slots=0, terminal=0)
    return not await queue.redis.exists(KEYS.leases)


def block_the_event_loop_in_preparation():
    """Runs in the worker's process. Each preparation then spins for a lease, and until it has lost that."""

    open_request = Preprocessor.open

    async def open_slowly(self, claim):
        until = time.process_time() + 0.3
        with redis.Redis.from_url(self._consumer._url, protocol=2) as server:
            while not claim.terminal_error and (
                time.process_time() < until
                or server.hget(KEYS.state(claim.id), "token") == claim.token.encode()
            ):
                pass
        return await open_request(self, claim)

    Preprocessor.open = open_slowly


async def test_a_request_that_keeps_blocking_its_worker_is_dead_lettered(start_worker):
    with RedisServer() as server:
        async with aclosing(connect(server.url)) as connection, Holder(server.url, "other") as other:
            queue = RawQueue(connection)
            options = {"lease_seconds": 0.3, "before_serving": block_the_event_loop_in_preparation}
            await start_worker(url=server.url, **options).ready()
            await queue.add("r", token_request([5], ENDLESS))

            async def is_dead():
                await other.take(slots=0, terminal=0)
                return await queue.dead()

            assert "workers were lost" in (await eventually(is_dead, seconds=120))[0]["reason"]
