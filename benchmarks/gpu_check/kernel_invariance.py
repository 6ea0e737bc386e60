"""A token's result must have the same bits whatever else a kernel is given with it."""

import torch

from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.kernel_checks import attention_error
from tailrace_kernels.interface import PackedWeight
from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.fp8 import random_fp8_matrix
from tests.support.ragged import AttentionCase

# The sizes lie on both sides of each power of two, where the choice of tiles may change.
_ROW_COUNTS = [1, 2, *(2**power + more for power in range(3, 12) for more in (0, 1))]
_MATRICES = {  # outputs and inputs, of the 8B model but for the last
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "gate-and-up": (28672, 4096),
    "down": (4096, 14336),
    "logits": (128256, 4096),
    "uneven": (1000, 1040),
}


def attention(bench: Bench, mode: str = "default") -> Figures:
    """Contexts that are long enough to be split are prefilled together, and then computed in other ways."""
    kernels, figures = bench.kernels(deterministic=mode == "deterministic"), {}
    long, short = bench.size(([20000, 4097], [1 + n % 70 for n in range(100)]), tiny=([20], [3]))
    shapes = [(32, 8, 128, 0), (16, 8, 128, 0), (9, 3, 64, 3000)]
    for heads, kv_heads, head_size, window in bench.size(shapes, tiny=[(2, 1, 16, 0)]):
        case = AttentionCase(
            [(0, n) for n in long + short], heads=heads, kv_heads=kv_heads, head_size=head_size
        )
        cache, lengths = case.empty_cache(kernels), case.context_lengths
        queries, batch = case.store(kernels, cache, case.new_spans)
        whole = kernels.attention(queries, cache.layer_kv, batch, case.scale, window=window)
        prefilled = torch.split(whole, lengths)
        queries, last = queries.split(lengths), [(s, length - 1, length) for s, length in enumerate(lengths)]
        ends = bench.size([1, 256, 257, 512, 513, 1025, 2048, 2049, 4097, 8193, 16385, 20000], tiny=[20])
        chunk = 0, long[0] // 5, long[0] // 5 + bench.size(777, tiny=7)
        ways = {f"decoded alone at {end}": [(0, end - 1, end)] for end in ends}
        ways |= {"decoded in a batch": last, "in a chunk beside decoding rows": [*last[1:], chunk]}
        ways |= bench.size({"in a chunk alone": [chunk], "with draft tokens": [(0, 8190, 8195)]}, tiny={})
        for way, spans in ways.items():
            asked, expected = (
                torch.cat([part[s][a:b] for s, a, b in spans]) for part in (queries, prefilled)
            )
            found = kernels.attention(asked, cache.layer_kv, cache.batch(spans), case.scale, window=window)
            assert torch.equal(found, expected), f"with {heads} heads, a token has other bits {way}"

        reference = ReferenceKernels(kernels.device, kernels.dtype)
        theirs = case.empty_cache(reference)
        case.store(reference, theirs, case.new_spans)
        asked, found = (torch.stack([rows[-1] for rows in part]) for part in (queries, prefilled))
        expected = reference.attention(asked, theirs.layer_kv, theirs.batch(last), case.scale, window=window)
        figures[f"{heads} heads, {kv_heads} KV heads of {head_size}"] = attention_error(found, expected)
    return figures


def product(bench: Bench, matrix: str, kind: str) -> Figures:
    """The last rows of a batch are multiplied by themselves, so each also has another place in its tile."""
    outputs, inputs = bench.size(_MATRICES[matrix], tiny=(20, 144))
    kernels = bench.kernels(deterministic=kind != "fp8")  # FP8 products need no `--deterministic`.
    weights: dict[str, PackedWeight] = {}
    if kind == "fp8":
        for group in inputs, 128:
            weights[f"groups of {group}"] = kernels.pack(random_fp8_matrix(outputs, inputs, group))
    else:
        weights["16 bits"] = kernels.pack(bench.random(kernels.dtype, outputs, inputs) * inputs**-0.5)
    multiply = kernels.logits if matrix == "logits" else kernels.linear
    x = bench.random(kernels.dtype, bench.size(2100 if matrix == "logits" else 8191, tiny=3), inputs)
    for name, weight in weights.items():
        together = multiply(x, weight)
        assert together.isfinite().all(), f"in {name}, a result is not finite"
        for rows in bench.size(_ROW_COUNTS, tiny=[1]):
            alone = multiply(x[-rows:], weight)
            assert torch.equal(alone, together[-rows:]), f"in {name}, {rows} rows have other bits alone"
    return {}
