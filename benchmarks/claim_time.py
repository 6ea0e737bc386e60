"""Redis's time to claim one request, by the length of the backlog and the number of tenants."""

import random
from contextlib import AsyncExitStack, aclosing
from statistics import median
from typing import Any

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from tailrace.consumer import Capacity, Commit, Consumer, QueuePolicy
from tailrace.control.status import WorkerInfo
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.messages import Result, Usage
from tailrace.wire.requests import WireLimits
from tests.support.redis import RedisServer

WORKERS, AFFINITIES, ROUNDS = 4, 64, 5
WORKER = WorkerInfo(name="benchmark", model="none", revision="")
LAST = Result(finished=True, usage=Usage(prompt_tokens=100, completion_tokens=100))


class Case:
    """A queue whose backlog is kept at one length, with plain XADD."""

    def __init__(self, redis: Any, url: str, waiting: int, tenants: int, has_affinity: bool) -> None:
        self.waiting, self.tenants, self.has_affinity = waiting, tenants, has_affinity
        self.microseconds: list[float] = []
        self._redis, self._random = redis, random.Random(0)
        self.keys = QueueKeys(queue=f"{waiting}-{tenants}-{has_affinity}")
        # The workers are equally loaded, so none defers to another. Their load reports must outlast a round.
        policy = QueuePolicy(affinity_seconds=600)
        self.consumers = [Consumer(url, self.keys, policy, WireLimits()) for _ in range(WORKERS)]

    async def add(self, count: int) -> None:
        """Add requests, and return once a claim has indexed them."""
        async with self._redis.pipeline(transaction=False) as pipeline:
            for _ in range(count):
                fields = {"json": '{"prompt":"hello"}', "tenant": self._random.randrange(self.tenants)}
                if self.has_affinity:
                    fields["affinity"] = self._random.randrange(AFFINITIES)
                pipeline.xadd(self.keys.requests, fields)
            await pipeline.execute()
        for consumer in self.consumers:
            while (await consumer.claim(WORKER, Capacity(running=1))).more:
                pass

    async def measure(self, claims: int) -> None:
        for _ in range(claims):
            consumer = self._random.choice(self.consumers)
            before = await self._script_microseconds()
            [claim] = (await consumer.claim(WORKER, Capacity(slots=1, tokens=1))).claims
            self.microseconds.append(await self._script_microseconds() - before)
            await consumer.commit([Commit(claim, "finish", LAST, tokens=200)])
            await self.add(1)

    async def _script_microseconds(self) -> float:
        return float((await self._redis.info("commandstats"))["cmdstat_evalsha"]["usec"])


async def benchmark(
    *,
    waiting: tuple[Positive, ...] = (100, 100_000),
    tenants: tuple[Positive, ...] = (1, 1000),
    claims: Positive = 500,
) -> None:
    """Four consumers claim one indexed request at a time. No model runs. The cases take turns."""
    async with AsyncExitStack() as stack:
        url = stack.enter_context(RedisServer()).url
        redis = await stack.enter_async_context(aclosing(connect(url)))
        cases = [Case(redis, url, w, t, a) for a in (False, True) for t in tenants for w in waiting]
        for case in cases:
            for consumer in case.consumers:
                stack.push_async_callback(consumer.close)
            for added in range(0, case.waiting, 10_000):
                await case.add(min(10_000, case.waiting - added))
        for _ in range(ROUNDS):
            for case in cases:
                await case.measure(-(-claims // ROUNDS))
    print(f"Microseconds in Redis for each claim, on {describe_machine()}\n")
    print("| Affinity | Tenants | Waiting | Median | p99 |\n| --- | --- | --- | --- | --- |")
    for case in cases:
        times = sorted(case.microseconds)
        cells = f"{'yes' if case.has_affinity else 'no'} | {case.tenants:,} | {case.waiting:,}"
        print(f"| {cells} | {median(times):.0f} | {times[len(times) * 99 // 100]:.0f} |")


if __name__ == "__main__":
    run_command(benchmark)
