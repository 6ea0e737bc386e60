"""What every check is given: the device, the sizes to use, and ways to time."""

import importlib.metadata
import operator
import platform
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from tailrace_kernels.staging import DeviceEvent
from tailrace_kernels.triton.backend import TritonKernels

Figures = dict[str, Any]
Size = TypeVar("Size")


class Bench:
    def __init__(self, tiny: bool, folder: str) -> None:
        if not tiny and not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} sees no GPU; --tiny tests this script without one")
        self.tiny, self.folder = tiny, Path(folder)
        self.device = torch.device("cpu") if tiny else torch.device("cuda", 0)
        torch.manual_seed(0)
        torch.set_grad_enabled(False)

    def size(self, real: Size, *, tiny: Size) -> Size:
        return tiny if self.tiny else real

    def kernels(self, dtype: str = "bfloat16", **options: bool) -> TritonKernels:
        """Triton's interpreter multiplies bfloat16 wrongly."""
        return TritonKernels(self.device, getattr(torch, self.size(dtype, tiny="float16")), **options)

    def random(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def hold_device(self) -> None:
        """Keep a GPU waiting for some 25 ms, so that what is launched meanwhile then runs with no gap."""
        if not self.tiny:
            torch.cuda._sleep(50_000_000)  # type: ignore[no-untyped-call]

    def seconds(self, work: Callable[[], object]) -> float:
        """The device's time for one call, without the host's time to launch it."""
        calls, rounds = self.size((20, 5), tiny=(1, 1))
        timings = []
        for _ in range(self.size(3, tiny=0)):
            work()
        for _ in range(rounds):
            self.hold_device()
            started = DeviceEvent(self.device)
            for _ in range(calls):
                work()
            timings.append(DeviceEvent(self.device).seconds_since(started) / calls)
        return median(timings)

    @cached_property
    def bandwidth(self) -> float:
        """Bytes read plus bytes written in a second, by a copy far larger than any cache."""
        source = self.random(torch.float32, self.size(1 << 28, tiny=1 << 10))
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    def target(self, value: float, relation: str, bound: float) -> Figures:
        met = {">=": operator.ge, "<": operator.lt}[relation](value, bound)
        return {"value": round(value, 3), "wanted": f"{relation} {bound}", "met": None if self.tiny else met}


def describe_machine(bench: Bench) -> Figures:
    figures: Figures = {
        name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")
    }
    figures |= {"python": platform.python_version(), "cuda": torch.version.cuda}
    if not bench.tiny:
        gpu = torch.cuda.get_device_properties(bench.device)
        figures |= {"gpu": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "gib": gpu.total_memory >> 30}
    return figures | {"copy_gb_per_second": round(bench.bandwidth / 1e9, 1)}
