"""Tailrace as it is deployed: the client, a private Redis and `tailrace worker`."""

import asyncio
import sysconfig
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.figures import Trace
from benchmarks.processes import Child
from benchmarks.targets import Send
from benchmarks.workloads import Job, without_default_drafts
from tailrace import AsyncClient
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, DEFAULT_QUEUE
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine import EngineConfig

TAILRACE = str(Path(sysconfig.get_path("scripts"), "tailrace"))


async def stream_all(client: AsyncClient, jobs: list[Job], sampling: dict[str, Any]) -> list[Trace]:
    requests = [job.request(sampling) for job in jobs]
    started = time.perf_counter()

    async def read(request_id: str) -> Trace:
        trace = Trace()
        async for delta in client.follow(request_id):
            trace.record(delta, started)
        return trace

    return await asyncio.gather(*map(read, await client.submit_many(requests)))


def start_worker(config: EngineConfig, redis_url: str) -> Child:
    options = {"namespace": DEFAULT_NAMESPACE, "queue": DEFAULT_QUEUE, "drain_seconds": 0}
    options |= asdict(without_default_drafts(config))
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, given in options.items()
        for value in (given if isinstance(given, tuple) else [given])
        if value is not None
    ]
    return Child([TAILRACE, "worker", *flags], {"TAILRACE_REDIS": redis_url})


@asynccontextmanager
async def through_redis(config: EngineConfig) -> AsyncIterator[Send]:
    with PrivateRedis() as redis, start_worker(config, redis.url) as worker:
        async with AsyncClient(redis.url) as client:
            yield lambda jobs, sampling: worker.unless_it_exits(stream_all(client, jobs, sampling))
