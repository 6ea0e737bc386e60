"""How throughput grows with workers: many on a SIMULATED model, and two with real weights."""

import os
import signal
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from datetime import datetime
from statistics import median
from typing import Literal

import psutil

from benchmarks.command_line import Positive, run_command
from benchmarks.figures import summarize
from benchmarks.processes import NewProcesses
from benchmarks.report import describe_machine
from benchmarks.steady_fleet import POLL_SECONDS, SteadyFleet, ready_worker
from benchmarks.targets.through_redis import stream_all
from benchmarks.workloads import WARM_UP, Shape, generate, ordinary_tokens
from tailrace import AsyncClient, TailraceError
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import DEFAULT_MODEL

SIMULATED_PROMPT_TOKENS, SIMULATED_OUTPUT_TOKENS = 64, 32
REAL_TOKENS = (16, 48)  # (prompt tokens, output tokens)


async def simulated(model: str, workers: int, step_seconds: float, sequences: int, seconds: float) -> None:
    """Workers join one by one, under a backlog. Throughput is taken at each doubling."""
    print(f"The model is simulated: a step of up to {sequences} sequences sleeps {1000 * step_seconds:g} ms.")
    speeds: list[float] = []
    joins: list[float] = []
    with NewProcesses() as processes, PrivateRedis() as server:
        async with SteadyFleet(
            server.url,
            model,
            step_seconds=step_seconds,
            sequences=sequences,
            prompt=SIMULATED_PROMPT_TOKENS,
            output=SIMULATED_OUTPUT_TOKENS,
        ) as fleet:
            # A larger fleet turns its backlog over sooner, and some of it must outlast a worker's joining.
            fleet.add_readers(sequences * max(1, workers // 4))
            for count in range(1, workers + 1):
                fleet.add_readers(sequences)
                joins.append(await join_seconds(fleet, await fleet.add_worker()))
                if count.bit_count() > 1 and count < workers:
                    continue
                await fleet.run_for(seconds / 4)
                tokens, cpu = fleet.tokens, processes.cpu_seconds() + sum(os.times()[:2])
                took = await fleet.run_for(seconds)
                speeds.append((fleet.tokens - tokens) / took)
                cores = (processes.cpu_seconds() + sum(os.times()[:2]) - cpu) / took
                print(
                    f"{count} simulated: {speeds[-1]:,.0f} tokens/s, "
                    f"{speeds[-1] / (count * speeds[0]):.3f} of linear, {cores:.2f} cores busy",
                    flush=True,
                )
    print(f"ready to first token of the backlog: median {median(joins):.3f} s, longest {max(joins):.3f} s")


async def join_seconds(fleet: SteadyFleet, name: str) -> float:
    """Time from a worker's `ready` log line to its first token for a request that was already waiting."""
    ready_ms = 1000 * datetime.fromisoformat(fleet.workers[name].logged("ready")[0]["timestamp"]).timestamp()
    while not (
        served := [
            last.metrics for last in fleet.ended.values() if last.metrics and last.metrics.worker == name
        ]
    ):
        await fleet.run_for(POLL_SECONDS)
    first = min(served, key=lambda metrics: metrics.first_token_ms)
    if first.arrival_ms > ready_ms:
        raise TailraceError(f"the first request that {name} served was not waiting when it joined")
    return (first.first_token_ms - ready_ms) / 1000


async def real(model: str, requests: int, sequences: int, repeats: int) -> None:
    """The same burst goes to one worker and to both, in turn. Redis and the client share their cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise TailraceError("--part real needs two cores")
    tokens = ordinary_tokens(resolve(model).read_json("config.json")["vocab_size"])
    options = {"threads": 1, "device": "cpu", "max_seqs": sequences, "kv_cache_tokens": 256 * sequences}
    async with AsyncExitStack() as stack:
        url = stack.enter_context(PrivateRedis()).url
        client = await stack.enter_async_context(AsyncClient(url))

        async def speed(shape: Shape, seed: int) -> float:
            jobs = generate(shape, tokens, seed)
            return summarize(jobs, await stream_all(client, jobs, {}), {}).tokens_per_second

        workers = []
        for core in cores:
            workers.append((await stack.enter_async_context(ready_worker(url, model, **options))).pid)
            pin(workers[-1], core)
        for seed, other in enumerate(workers):
            with stopped(other):
                await speed(WARM_UP, seed)
        shape, ratios = Shape(requests, REAL_TOKENS, REAL_TOKENS), []
        for repeat in range(repeats):
            with stopped(workers[repeat % 2]):
                one = await speed(shape, 2 * repeat)
            two = await speed(shape, 2 * repeat + 1)
            ratios.append(two / one)
            print(f"real weights: one worker {one:.1f} tokens/s, two {two:.1f}, {two / one:.2f}x", flush=True)
    print(f"two one-core workers against one: median {median(ratios):.2f}x")


def pin(pid: int, core: int) -> None:
    parent = psutil.Process(pid)
    for process in (parent, *parent.children()):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})


@contextmanager
def stopped(idle_worker: int) -> Iterator[None]:
    os.kill(idle_worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(idle_worker, signal.SIGCONT)


async def benchmark(
    *,
    part: tuple[Literal["simulated", "real"], ...] = ("simulated", "real"),
    model: str = DEFAULT_MODEL,
    sequences: Positive = 16,
    workers: Positive = 16,
    step_ms: Positive = 50,
    window_ms: Positive = 4000,
    requests: Positive = 64,
    repeats: Positive = 3,
) -> None:
    """Time a fleet as it grows. It needs Linux.

    Parameters
    ----------
    sequences
        Each worker's --max-seqs.
    workers
        How far the simulated fleet grows.
    step_ms
        How long a simulated step sleeps.
    window_ms
        How long each size of the simulated fleet is timed.
    requests
        Requests in each burst, with real weights.
    repeats
        Pairs of bursts, with real weights.
    """
    print(describe_machine())
    if "simulated" in part:
        await simulated(model, workers, step_ms / 1000, sequences, window_ms / 1000)
    if "real" in part:
        await real(model, requests, sequences, repeats)


if __name__ == "__main__":
    run_command(benchmark)
