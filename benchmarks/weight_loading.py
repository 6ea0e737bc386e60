"""How fast a decoder's weights go from their files to the kernels' layout on a device, and in what memory."""

import os
import resource
import time
from pathlib import Path

import torch

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import DEFAULT_MODEL
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_engine.runner.backend import start_kernels
from tailrace_kernels.staging import DeviceEvent


def evict(folder: Path) -> None:
    """Drop a checkpoint's files from the page cache."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # A page that is not yet written would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts it in KiB.


def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    device: str = "auto",
    tensor_parallel: Positive = 1,
    cold: bool = False,
    repeats: Positive = 3,
) -> None:
    """Time loading a model, or the first rank's shard of it.

    Parameters
    ----------
    cold
        Read from the disk each time, and not from the page cache.
    """
    config = EngineConfig(model=model, device=device, tensor_parallel=tensor_parallel)
    checkpoint = resolve(model)
    folder, kernels = Path(checkpoint.folder), start_kernels(checkpoint, config)
    shard = split_model(folder, config)[0]
    gigabytes = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / tensor_parallel / 1e9
    card = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "the CPU"
    print(f"{checkpoint.name} to {card}, {'cold' if cold else 'cached'}, on {describe_machine()}")
    before = peak_gigabytes()
    load_shard(folder, kernels, 1, shard, None)  # This fills the page cache, and compiles a CPU's kernels.
    print(f"peak resident memory: {before:.3f} GB before loading, and {peak_gigabytes():.3f} GB after")
    for _ in range(repeats):
        if cold:
            evict(folder)
        started = time.perf_counter()
        load_shard(folder, kernels, 1, shard, None)
        DeviceEvent(kernels.device).wait()
        seconds = time.perf_counter() - started
        print(f"{gigabytes:.3f} GB in {seconds:.2f} s: {gigabytes / seconds:.2f} GB/s")


if __name__ == "__main__":
    run_command(benchmark)
