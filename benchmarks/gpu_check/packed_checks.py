"""Products with quantized weights that stay packed: their errors, their bits in any batch, and their time."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Bench, Figures
from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.experts import Choice, Expert, PackedExperts
from tailrace_kernels.quantization import Matrix
from tests.support.experts import exact_mixture, random_choice
from tests.support.grouped_matrices import FORMATS

_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3}  # of a row's error, over the row's length
_ROW_COUNTS = [1, 16, 17, 32, 33, 64, 65, 300, 1025]  # They reach every choice of tiles.
_MIXTURES = {  # experts, experts for a token, hidden size and inner size, and the formats of real checkpoints
    "gpt-oss-20b": ((32, 4, 2880, 2880), ["mxfp4"]),
    "qwen3-30b": ((128, 8, 2048, 768), ["awq", "nvfp4", "fp8-by-block"]),
}


def _error(found: Tensor, exact: Tensor, dtype: str) -> float:
    worst = float(((found.to(exact) - exact).norm(dim=1) / exact.norm(dim=1)).max())
    assert worst <= _TOLERANCES[dtype], f"in {dtype}, a row is off by {worst:.1%} of its length"
    return worst


def products(bench: Bench, name: str) -> Figures:
    """A matrix whose sums are cut into segments, and one with partial tiles, against float64."""
    figures = {}
    for dtype, shape in bench.size(
        [("bfloat16", (4096, 14336)), ("float16", (4096, 14336)), ("bfloat16", (1000, 1040))],
        tiny=[("float16", (20, 144))],
    ):
        kernels, matrix = bench.kernels(dtype), FORMATS[name](*shape)
        packed, wide = kernels.pack(matrix), matrix.widened().to(bench.device).double()
        x = bench.random(kernels.dtype, bench.size(2100, tiny=2), shape[1])
        together = kernels.linear(x, packed)
        for rows in bench.size(_ROW_COUNTS, tiny=[1]):
            alone = kernels.linear(x[-rows:], packed)
            assert torch.equal(alone, together[-rows:]), f"in {dtype}, {rows} rows have other bits alone"
        ids = torch.randint(shape[0], (len(x),), device=bench.device, dtype=torch.int32)
        figures[f"{shape[0]} by {shape[1]}, {dtype}"] = {
            "linear": _error(together, x.double() @ wide.T, dtype),
            "embed": _error(kernels.embed(ids, packed), wide[ids], dtype),
        }
    return figures


def experts(bench: Bench, name: str) -> Figures:
    """A few tokens against float64, and then among more and more others."""
    kernels, (count, hidden, inner) = bench.kernels(), bench.size((8, 2880, 768), tiny=(2, 32, 16))
    make = FORMATS[name]
    ups = [make(2 * inner, hidden) for _ in range(count)]
    first, second = torch.arange(2 * inner).chunk(2)  # The halves of one matrix share an activation order.
    layer = [Expert(up.select_rows(first), up.select_rows(second), make(hidden, inner)) for up in ups]
    packed = kernels.experts.pack(count, layer.__getitem__, "silu")
    x = bench.random(kernels.dtype, bench.size(2100, tiny=2), hidden)
    choice = Choice(*(each.to(bench.device) for each in random_choice(len(x), count, 2)))
    together = kernels.experts.apply(x, packed, choice)
    for rows in bench.size(_ROW_COUNTS, tiny=[1]):
        alone = kernels.experts.apply(x[-rows:], packed, Choice(*(each[-rows:] for each in choice)))
        assert torch.equal(alone, together[-rows:]), f"{rows} tokens have other bits alone"
    exact = exact_mixture(x[:4].cpu(), layer, "silu", Choice(*(each[:4] for each in choice)))
    return {"error": _error(together[:4], exact, bench.size("bfloat16", tiny="float16"))}


def experts_speed(bench: Bench) -> Iterator[Figures]:
    """One layer's experts, in microseconds by the number of tokens, beside the same layer in 16 bits."""
    kernels = bench.kernels()
    for model, (sizes, names) in bench.size(_MIXTURES, tiny={"tiny": ((2, 1, 32, 16), ["mxfp4"])}).items():
        count, top_k, hidden, inner = sizes
        shapes = (inner, hidden), (hidden, inner)
        kinds = {"16 bits": [bench.random(kernels.dtype, *shape) * shape[1] ** -0.5 for shape in shapes]}
        kinds |= {name: [FORMATS[name](*shape) for shape in shapes] for name in names}
        layers = {kind: _alike_experts(kernels, count, *matrices) for kind, matrices in kinds.items()}
        figures: Figures = {}
        for tokens in bench.size([1, 64, 256, 8192], tiny=[1]):
            x, times = bench.random(kernels.dtype, tokens, hidden), figures.setdefault(f"{tokens} tokens", {})
            # Calls choose different experts, so that the weights do not stay in the L2 cache.
            scores = bench.random(torch.float32, 20, tokens, count).topk(top_k)
            choices = itertools.cycle(list(map(Choice, scores.indices.int(), scores.values)))
            for kind, layer in layers.items():
                times[kind] = round(1e6 * bench.seconds(partial(_apply, kernels, x, layer, choices)), 1)
        yield {model: figures}


def _alike_experts(kernels: Kernels, count: int, up: Matrix, down: Matrix) -> PackedExperts:
    return kernels.experts.pack(count, lambda _: Expert(up, up, down), "silu")


def _apply(kernels: Kernels, x: Tensor, layer: PackedExperts, choices: Iterator[Choice]) -> Tensor:
    return kernels.experts.apply(x, layer, next(choices))
