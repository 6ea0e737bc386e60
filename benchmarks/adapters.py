"""What several LoRA adapters in one batch cost: `python -m benchmarks.adapters`."""

import asyncio
import statistics
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from benchmarks import workloads
from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from benchmarks.targets.through_redis import start_worker
from benchmarks.workloads import Job
from tailrace import AsyncClient, TailraceError
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine.checkpoint.files import resolve
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions
from tests.support.checkpoints import save_random_adapter


async def tokens_per_second(client: AsyncClient, jobs: list[Job], names: list[str] | list[None]) -> float:
    """Serve the jobs, each on the next adapter of `names` in rotation. None is the base model."""
    requests = [replace(job.request({}), lora=names[n % len(names)]) for n, job in enumerate(jobs)]
    started = time.perf_counter()
    results = await asyncio.gather(*map(client.result, await client.submit_many(requests)))
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started)


async def load_beside_a_stream(client: AsyncClient, folders: list[Path], job: Job) -> None:
    """Load each adapter and use it once, while another request streams."""
    moments: list[float] = []
    request_id = await client.submit(job.request({}))
    streaming = asyncio.Event()

    async def read() -> None:
        async for _ in client.follow(request_id):
            moments.append(time.perf_counter())
            streaming.set()

    reading = asyncio.create_task(read())
    await streaming.wait()
    started = time.perf_counter()
    for folder in folders:
        [reply] = await client.call("load_adapter", {"name": folder.name, "source": str(folder)}, timeout=300)
        if reply.error:
            raise TailraceError(reply.error.message)
        await tokens_per_second(client, [Job(job.prompt_token_ids[:1], 1)], [folder.name])
    ended = time.perf_counter()
    await reading
    gaps = [1000 * (b - a) for a, b in pairwise(moments) if a < ended] or [0.0]
    print(
        f"loading and first use: {(ended - started) / len(folders):.2f} s each; a stream beside them had "
        f"{statistics.median(gaps):.0f} ms between tokens, and {max(gaps):.0f} ms at most"
        + ("" if moments[-1] > ended else ", but it ended first")
    )


async def benchmark(
    *,
    workload: str = "mixed",
    adapters: Positive = 4,
    rank: Positive = 16,
    repeats: Positive = 3,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
) -> None:
    """Serve a workload through Redis, in turn on the base model and spread over random adapters.

    Parameters
    ----------
    workload
        A named workload, or a JSONL file.
    adapters
        How many adapters share the batch.
    rank
        The rank of each adapter, which covers every linear module of every layer.
    repeats
        How many rounds to run on the base model, and as many on the adapters.
    """
    checkpoint = resolve(engine.model, engine.revision)
    tokens = workloads.ordinary_tokens(checkpoint.read_json("config.json")["vocab_size"])
    names = [f"adapter-{number}" for number in range(adapters)]
    print(f"{checkpoint.name} on {describe_machine()}; {adapters} adapters of rank {rank}; {workload}")

    async def measure(client: AsyncClient, folders: list[Path]) -> None:
        await tokens_per_second(client, workloads.generate(workloads.WARM_UP, tokens, 0), [None])
        await load_beside_a_stream(client, folders, Job([tokens[0]], 64 * adapters))
        ratios = []
        for jobs in workloads.rounds(workload, tokens, range(1, 1 + repeats)):
            base = await tokens_per_second(client, jobs, [None])
            adapted = await tokens_per_second(client, jobs, names)  # Adapters share no cached blocks.
            ratios.append(adapted / base)
            print(f"tokens/s: base {base:.1f}, adapters {adapted:.1f}", flush=True)
        print(f"adapters keep {statistics.median(ratios):.2f} of the base model's throughput")

    with TemporaryDirectory() as root, PrivateRedis() as redis, start_worker(engine, redis.url) as worker:
        folders = [Path(root, name) for name in names]
        for seed, folder in enumerate(folders):
            save_random_adapter(checkpoint.folder, folder, seed, r=rank, lora_alpha=1)
        async with AsyncClient(redis.url) as client:
            await worker.unless_it_exits(measure(client, folders))


if __name__ == "__main__":
    run_command(benchmark)
