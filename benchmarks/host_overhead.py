"""What the host code costs: the real client, Redis, worker, frontend and scheduler, on a STAND-IN model."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass
from statistics import median

from redis.asyncio import Redis

from benchmarks import redis_echo, stand_in_worker
from benchmarks.command_line import Positive, run_command
from benchmarks.figures import summarize
from benchmarks.processes import Child, NewProcesses
from benchmarks.targets.through_redis import stream_all
from benchmarks.workloads import Job, Shape, generate
from tailrace import AsyncClient
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import CONSUMER_GROUP, QueueKeys
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine.config import DEFAULT_MODEL

_SHORT_JOB_TOKENS = 32
_SUBMIT_BATCH = 2000


@dataclass
class Rig:
    client: AsyncClient
    redis: Redis
    processes: NewProcesses
    streams: int

    def jobs(self, count: int, output_tokens: int, seed: int) -> list[Job]:
        return generate(
            Shape(count, (16, 16), (output_tokens, output_tokens)), stand_in_worker.PROMPT_TOKENS, seed
        )


async def streaming(rig: Rig, tokens_each: int, repeats: int) -> None:
    speeds, tokens_per_delivery = [], []
    for repeat in range(repeats):
        jobs = rig.jobs(rig.streams, tokens_each, repeat)
        traces = await stream_all(rig.client, jobs, {})
        figures = summarize(jobs, traces, {})
        speeds.append(figures.tokens_per_second)
        tokens_per_delivery.append(figures.output_tokens / sum(len(trace.deliveries) for trace in traces))
    print(
        f"{rig.streams} streams of {tokens_each} tokens: {median(speeds):,.0f} tokens/s, "
        f"{median(tokens_per_delivery):.1f} tokens in a delivery"
    )


async def idle_first_token(rig: Rig, trips: int) -> None:
    """Time a first token and a bare Redis round trip in turn, each after every process has gone idle."""
    bare, first_token = [], []
    for number, job in enumerate(rig.jobs(trips, 1, seed=0)):
        await asyncio.sleep(0.005)
        bare.append(await redis_echo.round_trip_seconds(rig.redis, number))
        await asyncio.sleep(0.005)
        first_token.append((await stream_all(rig.client, [job], {}))[0].deliveries[0])
    print(
        f"idle worker's first token: {1000 * median(first_token):.2f} ms; bare round trip: "
        f"{1000 * median(bare):.2f} ms; ratio {median(first_token) / median(bare):.2f}"
    )


async def cost_per_token(rig: Rig, backlog: int, requests: int) -> tuple[float, float]:
    """CPU seconds of the worker and Redis, and wall seconds, while the queue is kept at its length."""
    stream, request = QueueKeys().requests, rig.jobs(1, _SHORT_JOB_TOKENS, seed=0)[0].request({})
    length = backlog + rig.streams

    async def top_up() -> int:
        missing = max(0, length - await rig.redis.xlen(stream))
        for start in range(0, missing, _SUBMIT_BATCH):
            await rig.client.submit_many([request] * min(_SUBMIT_BATCH, missing - start))
        return missing

    async def serve(count: int) -> int:
        ended = 0
        while ended < count:
            await asyncio.sleep(0.01)
            ended += await top_up()
        return ended

    await top_up()
    # Indexing is paid once for each request, so the burst that fills the queue is left out.
    filled_at_ms = 1000 * (await rig.redis.time())[0] + 1000
    while await _indexed_until_ms(rig.redis, stream) < filled_at_ms:
        await serve(1)
    await top_up()
    cpu_before, started = rig.processes.cpu_seconds(), time.perf_counter()
    tokens = await serve(requests) * _SHORT_JOB_TOKENS
    return (rig.processes.cpu_seconds() - cpu_before) / tokens, (time.perf_counter() - started) / tokens


async def _indexed_until_ms(redis: Redis, stream: str) -> int:
    (group,) = (
        group for group in await redis.xinfo_groups(stream) if group["name"] == CONSUMER_GROUP.encode()
    )
    return int(group["last-delivered-id"].partition(b"-")[0])


async def backlogs(rig: Rig, short: int, long: int, requests: int) -> None:
    costs = []
    for backlog in (short, long):
        cpu, wall = await cost_per_token(rig, backlog, requests)
        print(
            f"backlog of {backlog:,}: {1e6 * cpu:.1f} us of CPU and {1e6 * wall:.1f} us of wall time a token"
        )
        costs.append((cpu, wall))
    (short_cpu, short_wall), (long_cpu, long_wall) = costs
    print(
        f"long against short: CPU ratio {long_cpu / short_cpu:.2f}, wall ratio {long_wall / short_wall:.2f}"
    )


async def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    streams: Positive = 256,
    tokens_each: Positive = 512,
    repeats: Positive = 3,
    trips: Positive = 300,
    short_backlog: Positive = 100,
    long_backlog: Positive = 100_000,
    backlog_requests: Positive = 5000,
) -> None:
    """Time the host code around a stand-in model that costs nothing. Only the model's tokenizer is used."""
    print("The model is a stand-in that costs nothing. These are figures of the host code only.")
    with NewProcesses() as processes, PrivateRedis() as server:
        environment = {"TAILRACE_REDIS": server.url}
        async with AsyncClient(server.url) as client, aclosing(connect(server.url)) as redis:
            rig = Rig(client, redis, processes, streams)
            await redis_echo.prepare(redis)
            with Child.module(
                stand_in_worker.__name__, model, str(streams), environment=environment
            ) as worker:
                await worker.unless_it_exits(stream_all(client, rig.jobs(streams, 16, seed=-1), {}))
                await worker.unless_it_exits(streaming(rig, tokens_each, repeats))
                with Child.module(redis_echo.__name__, environment=environment) as echo:
                    await echo.unless_it_exits(redis_echo.round_trip_seconds(redis, -1))
                    await worker.unless_it_exits(idle_first_token(rig, trips))
                await worker.unless_it_exits(backlogs(rig, short_backlog, long_backlog, backlog_requests))


if __name__ == "__main__":
    run_command(benchmark)
