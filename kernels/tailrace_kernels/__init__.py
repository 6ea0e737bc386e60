"""The operations that a model needs (`interface.Kernels`), and a folder for each back end."""

from typing import Literal, get_args

import torch

from tailrace_kernels.interface import Kernels, Quantization

__all__ = ["Kernels", "load_kernels"]


def load_kernels(
    backend: Literal["auto", "cpu", "triton", "reference"],
    device: torch.device,
    dtype: torch.dtype,
    threads: int | None = None,
    quantization: Quantization | None = None,
    *,
    deterministic: bool = False,
    fp8_kv: bool = False,
    float16_kv: bool = False,
) -> Kernels:
    """Load a back end, where `auto` follows the device. Raises ValueError for a choice that cannot work."""
    if backend == "auto":
        backend = "cpu" if device.type == "cpu" else "triton"
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if quantization not in (None, *get_args(Quantization)):
        raise ValueError(f"quantization must be int8, w8a8, int4 or unset, not {quantization!r}")
    if quantization and backend != "cpu":
        raise ValueError(
            f"{quantization} weights need the cpu back end, and this is {backend}; unset quantization"
        )
    if fp8_kv and backend != "triton":
        raise ValueError(
            f"an fp8 KV cache needs the triton back end, and this is {backend}; unset --kv-cache-dtype"
        )
    if float16_kv and backend != "cpu" and dtype != torch.float16:
        raise ValueError(
            f"the {backend} back end keeps its KV cache in the activations' type, {dtype}; unset "
            "--kv-cache-dtype, or give --dtype float16"
        )
    if deterministic and backend == "reference":
        raise ValueError("the reference back end is not batch-invariant; unset --deterministic or --kernels")

    # Back ends are imported on demand, because numba and Triton are slow to import and may be absent.
    if backend == "cpu":
        if device.type != "cpu" or dtype != torch.float32:
            raise ValueError(
                f"the cpu back end computes in float32 on the CPU, not in {dtype} on {device}; leave the "
                "dtype unset, and 16-bit weights still take 16 bits"
            )
        from tailrace_kernels.cpu.backend import CpuKernels

        return CpuKernels(threads, quantization=quantization, kv_dtype=torch.float16 if float16_kv else dtype)
    if threads is not None:
        torch.set_num_threads(threads)
    if backend == "reference":
        from tailrace_kernels.reference.backend import ReferenceKernels

        return ReferenceKernels(device, dtype)
    if backend == "triton":
        try:
            from tailrace_kernels.triton.backend import TritonKernels
        except ModuleNotFoundError as error:
            raise ValueError(f"the triton back end needs a CUDA build of torch: {error}") from error

        return TritonKernels(device, dtype, deterministic=deterministic, fp8_kv=fp8_kv)
    raise ValueError(f"the back end must be auto, cpu, triton or reference, not {backend!r}")
