"""Which devices the back end supports, and what it needs to know of one to choose tiles and grids."""

from typing import NamedTuple

import torch
import triton

_OLDEST_CAPABILITY = (8, 0)
_OLDEST_WITH_FP8 = (8, 9)


class Gpu(NamedTuple):
    processors: int  # streaming multiprocessors
    is_hopper: bool
    multiplies_fp8: bool = False


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter stands for a small Hopper.
        return Gpu(processors=4, is_hopper=True, multiplies_fp8=True)
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.multi_processor_count, found.major == 9, (found.major, found.minor) >= _OLDEST_WITH_FP8)


def check_support(device: torch.device, dtype: torch.dtype) -> None:
    interpreted = triton.knobs.runtime.interpret
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"the triton back end computes in bfloat16, float16 or float32, not {dtype}")
    if device.type == "cpu" and not interpreted:
        raise ValueError("the triton back end needs a CUDA device, or TRITON_INTERPRET=1 to run on the CPU")
    if interpreted and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly; use float16 or float32 with it")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
        raise ValueError(
            f"the triton back end needs compute capability 8.0 or newer, and {device} has "
            f"{found[0]}.{found[1]}; use the reference back end or the CPU"
        )
