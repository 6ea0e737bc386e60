"""A pipeline of one-thread ranks against one one-thread worker, through Redis: speed, and weights held."""

import dataclasses
import statistics
import time
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import torch

from benchmarks import workloads
from benchmarks.command_line import Positive, run_command
from benchmarks.figures import summarize
from benchmarks.report import describe_machine
from benchmarks.targets.through_redis import through_redis
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import DEFAULT_MODEL
from tailrace_engine.layers.loader import ModelShard
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_kernels.quantization import Matrix, stack_widened
from tailrace_kernels.reference.backend import ReferenceKernels

_RANK_MODULES = {"tailrace_worker.core.main", "tailrace_engine.parallel.processes"}


class _CountingKernels(ReferenceKernels):
    """Counts the bytes of every matrix that a model keeps."""

    packed_bytes = 0

    def pack(self, *parts: Matrix) -> torch.Tensor:
        weight = stack_widened(parts)
        self.packed_bytes += weight.nbytes
        return weight


def weight_bytes(folder: Path, shard: ModelShard) -> int:
    kernels = _CountingKernels(torch.device("cpu"), torch.float32)
    load_shard(folder, kernels, 1, shard, None)
    return kernels.packed_bytes


def _ranks() -> set[psutil.Process]:
    return {p for p in psutil.Process().children(recursive=True) if _RANK_MODULES & set(p.cmdline())}


def _cpu_seconds(processes: list[psutil.Process]) -> list[float]:
    return [sum(process.cpu_times()[:2]) for process in processes]


async def benchmark(
    *, model: str = DEFAULT_MODEL, stages: Positive = 2, workload: str = "mixed", repeats: Positive = 3
) -> None:
    """Run a workload on one worker and on a pipeline, taking turns.

    Parameters
    ----------
    workload
        A name, or a JSONL file whose lines have `prompt_token_ids` and `max_tokens`.
    """
    checkpoint = resolve(model)
    whole = EngineConfig(model=model, device="cpu", threads=1, kv_cache_tokens=32768)
    split = dataclasses.replace(whole, pipeline_parallel=stages)
    folder = Path(checkpoint.folder)
    total = weight_bytes(folder, split_model(folder, whole)[0])
    print(f"{checkpoint.name} on {describe_machine()}")
    for shard in split_model(folder, split):
        assert shard.layers is not None
        layers = f"layers {shard.layers[0]} to {shard.layers[-1]}"
        print(f"stage {shard.stage}: {layers}, {weight_bytes(folder, shard) / total:.1%} of the weights")

    tokens = workloads.ordinary_tokens(checkpoint.read_json("config.json")["vocab_size"])
    ratios = []
    async with AsyncExitStack() as stack:
        sides = []
        for name, config in ("one worker", whole), (f"{stages} stages", split):
            earlier = _ranks()
            send = await stack.enter_async_context(through_redis(config))
            await send(workloads.generate(workloads.WARM_UP, tokens, 0), {})
            sides.append((name, send, sorted(_ranks() - earlier, key=lambda process: process.create_time())))
        for jobs in workloads.rounds(workload, tokens, range(repeats)):
            speeds = []
            for name, send, ranks in sides:
                before, started = _cpu_seconds(ranks), time.perf_counter()
                speeds.append(summarize(jobs, await send(jobs, {}), {}).tokens_per_second)
                seconds = time.perf_counter() - started
                busy = (f"{(b - a) / seconds:.0%}" for a, b in zip(before, _cpu_seconds(ranks), strict=True))
                print(f"{name}: {speeds[-1]:.1f} tokens/s, with ranks busy {', '.join(busy)}", flush=True)
            ratios.append(speeds[1] / speeds[0])
    print(f"{stages} stages against one worker: {statistics.median(ratios):.2f}x, median of {repeats}")


if __name__ == "__main__":
    run_command(benchmark)
