"""Attention in the 8B model's shape, on scattered blocks."""

import warnings
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_check.bench import Bench, Figures
from tailrace_kernels.interface import Kernels
from tests.support.ragged import PagedCache

_SDPA_BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def _shape(bench: Bench) -> tuple[int, int, int, int]:
    """Heads, KV heads, head size and context."""
    return bench.size((32, 8, 128, 2048), tiny=(2, 1, 16, 4))


def _paged(bench: Bench, kernels: Kernels, contexts: list[int], new: int) -> Callable[[], Tensor]:
    heads, kv_heads, head_size, _ = _shape(bench)
    cache = PagedCache.scattered(kernels, contexts, kv_heads, head_size)
    batch = cache.batch([(sequence, context - new, context) for sequence, context in enumerate(contexts)])
    queries = bench.random(kernels.dtype, len(contexts) * new, heads, head_size)
    return partial(kernels.attention, queries, cache.layer_kv.normal_(), batch, head_size**-0.5)


def decode(bench: Bench) -> Figures:
    kernels, sequences = bench.kernels(), bench.size(64, tiny=1)
    _, kv_heads, head_size, context = _shape(bench)
    seconds = bench.seconds(_paged(bench, kernels, [context] * sequences, new=1))
    speed = sequences * context * 2 * kv_heads * head_size * kernels.dtype.itemsize / seconds
    return {
        "microseconds": round(1e6 * seconds, 1),
        "gb_per_second": round(speed / 1e9, 1),
        "targets": {"share of copy bandwidth": bench.target(speed / bench.bandwidth, ">=", 0.8)},
    }


def long_context(bench: Bench) -> Figures:
    """Microseconds to decode. Beside short contexts, a long one should add no more than it takes alone."""
    kernels = bench.kernels()
    long, short = bench.size(([32768], [256] * 63), tiny=([8], [2]))
    batches = {"63 short": short, "one of 32k alone": long, "one of 32k among 63 short": long + short}
    return {
        name: round(1e6 * bench.seconds(_paged(bench, kernels, contexts, new=1)), 1)
        for name, contexts in batches.items()
    }


def prefill(bench: Bench) -> Figures:
    """Each of torch's fused back ends is tried on grouped and on repeated keys, and the fastest counts."""
    kernels, sequences = bench.kernels(), bench.size(4, tiny=1)
    heads, kv_heads, head_size, context = _shape(bench)
    ours, theirs = bench.seconds(_paged(bench, kernels, [context] * sequences, new=context)), {}
    queries = bench.random(kernels.dtype, sequences, heads, context, head_size)
    for key_heads in kv_heads, heads:
        keys, values = bench.random(kernels.dtype, 2, sequences, key_heads, context, head_size)
        attend = partial(
            scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=key_heads < heads
        )
        for back_end in _SDPA_BACK_ENDS:
            with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
                try:
                    attend()
                except RuntimeError:  # it does not take these inputs on this device
                    continue
                theirs[f"{back_end.name}, {key_heads} key heads"] = bench.seconds(attend)
    operations = 2 * sequences * heads * head_size * context * (context + 1)
    return {
        "microseconds": round(1e6 * ours, 1),
        "tflops": round(operations / ours / 1e12, 1),
        "sdpa_microseconds": {name: round(1e6 * seconds, 1) for name, seconds in theirs.items()},
        "targets": {"speed over the fastest SDPA's": bench.target(min(theirs.values()) / ours, ">=", 0.8)},
    }
