"""The device's time for matrix products and for sampling."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Bench, Figures
from tailrace_kernels.interface import Kernels, PackedWeight
from tests.support.fp8 import random_fp8_matrix
from tests.support.grouped_matrices import FORMATS
from tests.support.ragged import sampling_batch

_LAYER = {"qkv": (6144, 4096), "out": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}
_BEYOND_THE_CACHE = 150_000_000  # elements of weights, which no GPU's L2 cache holds
_PACKED = {"awq": 4, "gptq": 4, "nvfp4": 4, "fp8-by-block": 2}  # how many fit in the bytes of a plain one
_FILTERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "plain": {},
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
}


def products(bench: Bench) -> Iterator[Figures]:
    """An 8B layer's four products, in microseconds by the number of rows, and their sum over cuBLAS's."""
    usual, invariant = bench.kernels(deterministic=False), bench.kernels(deterministic=True)
    totals: dict[str, dict[str, float]] = {}
    for name, (outputs, inputs) in bench.size(_LAYER, tiny={"qkv": (20, 144)}).items():
        copies = range(bench.size(-(-_BEYOND_THE_CACHE // (outputs * inputs)), tiny=1))
        plain = [usual.pack(bench.random(usual.dtype, outputs, inputs) * inputs**-0.5) for _ in copies]
        kinds: dict[str, tuple[Kernels, list[PackedWeight]]] = {"cuBLAS": (usual, plain)}
        kinds["deterministic"] = invariant, plain
        for kind, group in ("fp8 by row", inputs), ("fp8 by block", 128):
            matrix = random_fp8_matrix(outputs, inputs, group)
            kinds[kind] = usual, [usual.pack(matrix) for _ in copies]
        for kind, factor in bench.size(_PACKED, tiny={"awq": 1}).items():
            matrix = FORMATS[kind](outputs, inputs)
            kinds[f"packed {kind}"] = usual, [usual.pack(matrix) for _ in range(factor * len(copies))]
        figures: dict[str, dict[str, float]] = {}
        for rows in bench.size([1, 64, 256, 8192], tiny=[1]):
            x, size = bench.random(usual.dtype, rows, inputs), f"{rows} rows"
            for kind, (kernels, weights) in kinds.items():
                microseconds = 1e6 * bench.seconds(partial(_multiply, kernels, x, itertools.cycle(weights)))
                figures.setdefault(size, {})[kind] = round(microseconds, 1)
                totals[size][kind] = totals.setdefault(size, {}).get(kind, 0) + microseconds
        yield {name: figures}
    yield {
        "layer's time over cuBLAS's": {
            size: {kind: round(time / times["cuBLAS"], 3) for kind, time in times.items() if kind != "cuBLAS"}
            for size, times in totals.items()
        }
    }


def _multiply(kernels: Kernels, x: Tensor, weights: Iterator[PackedWeight]) -> Tensor:
    return kernels.linear(x, next(weights))


def sampling(bench: Bench) -> Iterator[Figures]:
    """The time to sample, in microseconds, with Qwen's vocabulary."""
    kernels = bench.kernels()
    for rows in bench.size([1, 256], tiny=[1]):
        logits, figures = 3 * bench.random(torch.float32, rows, bench.size(151936, tiny=30)), {}
        for name, settings in _FILTERS.items():
            batch = sampling_batch(rows, seed=torch.arange(rows), device=bench.device, **settings)
            figures[name] = round(1e6 * bench.seconds(partial(kernels.sample, logits, batch)), 1)
        yield {f"{rows} rows": figures}
