"""Fills the cache of compiled CPU kernels. Test processes that all started cold would each compile them."""

import torch

from tailrace_kernels.cpu.backend import CpuKernels

if __name__ == "__main__":
    kernels = CpuKernels()
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        kernels.linear(torch.ones(1, 64), kernels.pack(torch.full((64, 64), 1 / 3, dtype=dtype)))
    for quantization in "w8a8", "int4":
        kernels = CpuKernels(quantization=quantization)
        kernels.linear(torch.ones(1, 64), kernels.pack(torch.ones(64, 64)))
