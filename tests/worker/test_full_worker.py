"""What a full worker costs Redis. The model is the stand-in."""

import asyncio
import time

from tailrace.redis_io.connection import connect
from tailrace_worker.worker import FULL_BACKOFF_SECONDS, MAX_IDLE_SECONDS
from tests.support.raw_queue import RawQueue, token_request
from tests.support.redis import RedisServer, eventually
from tests.support.workers import ENDLESS


async def test_a_full_worker_does_not_claim_for_each_arrival(start_worker):
    with RedisServer() as server:
        queue = RawQueue(connect(server.url))
        await start_worker(url=server.url, max_seqs=1, stand_in_step_seconds=0.2).ready()
        await queue.add_many(["running", "waiting"], token_request([5], ENDLESS))
        await queue.started("running")

        started = time.monotonic()
        await queue.redis.config_resetstat()
        for number in range(200):
            await queue.add(f"r{number}", token_request([6], 1))
            await asyncio.sleep(0.004)
        await eventually(lambda: queue.state("r199"))
        scripts = (await queue.redis.info("commandstats"))["cmdstat_evalsha"]["calls"]
        await queue.redis.aclose()

    # Besides claims for arrivals, each idle wait and each step brings a claim and a commit.
    # The last term is the heartbeat.
    most_in_a_second = 1 / FULL_BACKOFF_SECONDS + 2 / MAX_IDLE_SECONDS + 2 / 0.2 + 1
    assert scripts <= 20 + most_in_a_second * (time.monotonic() - started)
