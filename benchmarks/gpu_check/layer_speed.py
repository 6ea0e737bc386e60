"""The device's time for experts, recurrent layers and latent attention, at the sizes of published models."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Bench, Figures
from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.experts import Choice, Expert, PackedExperts, Routing
from tests.support import scans
from tests.support.ragged import PagedCache

_MIXTURES = {  # experts, top-k, hidden size and inner size
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Qwen3-Next": (512, 10, 2048, 512),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
}
_CHOICES = 8  # Calls take turns with this many, so that a lone token's experts are not in the L2 cache.
_RECURRENT: dict[str, Any] = {  # how to make a layer, its sizes, and its tiny sizes
    "convolution of Qwen3.5": (scans.convolution, (4, 8192), (4, 16)),
    "delta net of Qwen3.5": (scans.delta_rule, (16, 32, 128, 128), (1, 2, 16, 16)),
    "scan of Nemotron 3 Nano": (scans.selective_scan, (8, 64, 128, 64), (1, 2, 16, 16)),
}


def experts(bench: Bench) -> Iterator[Figures]:
    """Tokens choose at random. The bytes are those of the weights of the experts that were chosen."""
    kernels = bench.kernels()
    for name, (count, top_k, hidden, inner) in bench.size(_MIXTURES, tiny={"tiny": (4, 2, 32, 16)}).items():
        packed = kernels.experts.pack(count, partial(_random_expert, bench, kernels, hidden, inner), "silu")
        figures = {}
        for tokens in bench.size([1, 64, 256, 8192], tiny=[2]):
            logits = bench.random(torch.float32, _CHOICES, tokens, count)
            choices = [kernels.experts.route(each, Routing(top_k)) for each in logits]
            x = bench.random(kernels.dtype, tokens, hidden)
            routing = bench.seconds(partial(kernels.experts.route, logits[0], Routing(top_k)))
            seconds = bench.seconds(partial(_apply, kernels, x, packed, itertools.cycle(choices)))
            chosen = sum(len(set(choice.experts.flatten().tolist())) for choice in choices) / _CHOICES
            figures[f"{tokens} tokens"] = {
                "routing_microseconds": round(1e6 * routing, 1),
                "microseconds": round(1e6 * seconds, 1),
                "gb_per_second": round(chosen * 3 * hidden * inner * x.itemsize / seconds / 1e9, 1),
                "tflops": round(tokens * top_k * 6 * hidden * inner / seconds / 1e12, 1),
            }
        yield {name: figures}


def _random_expert(bench: Bench, kernels: Kernels, hidden: int, inner: int, _number: int) -> Expert:
    gate, up = bench.random(kernels.dtype, 2, inner, hidden) * hidden**-0.5
    return Expert(gate, up, bench.random(kernels.dtype, hidden, inner) * inner**-0.5)


def _apply(kernels: Kernels, x: Tensor, packed: PackedExperts, choices: Iterator[Choice]) -> Tensor:
    return kernels.experts.apply(x, packed, next(choices))


def recurrent(bench: Bench) -> Iterator[Figures]:
    """Microseconds for one layer, in which each sequence reads its state and writes it back."""
    kernels = bench.kernels()
    for name, (make, sizes, tiny_sizes) in _RECURRENT.items():
        case, figures = make(*bench.size(sizes, tiny=tiny_sizes)), {}
        layer = case.layer._make(x.to(bench.device) if torch.is_tensor(x) else x for x in case.layer)
        operation = getattr(kernels.recurrent, case.operation)
        for sequences, new in bench.size([(1, 1), (64, 1), (256, 1), (1, 8192), (4, 2048)], tiny=[(2, 2)]):
            states = kernels.recurrent.allocate(1, sequences + 1, case.floats)[0].zero_()
            slots = range(1, sequences + 1)
            batch = scans.state_batch(kernels, *((new, slot, {new - 1: slot}) for slot in slots))
            rows = bench.random(kernels.dtype, sequences * new, sum(case.widths))
            inputs = rows.split_with_sizes(case.widths, dim=1)
            seconds = bench.seconds(partial(operation, *inputs, layer, states, batch))
            figures[f"{sequences} sequences of {new} new tokens"] = round(1e6 * seconds, 1)
        yield {name: figures}


def latent_attention(bench: Bench) -> Iterator[Figures]:
    """Microseconds with DeepSeek-V3's heads: all 128, and the 16 that each of eight ranks has."""
    kernels = bench.kernels()
    steps = bench.size([(1, 2048, 1), (64, 2048, 1), (1, 32768, 1), (1, 2048, 2048)], tiny=[(1, 4, 2)])
    for heads in bench.size([128, 16], tiny=[2]):
        figures = {}
        for sequences, context, new in steps:
            seconds = bench.seconds(_attend(bench, kernels, heads, [context] * sequences, new))
            figures[f"{sequences} contexts of {context}, {new} new"] = round(1e6 * seconds, 1)
        yield {f"{heads} heads": figures}


def _attend(
    bench: Bench, kernels: Kernels, heads: int, contexts: list[int], new: int
) -> Callable[[], Tensor]:
    latent, rotary = bench.size((512, 64), tiny=(32, 16))
    allocate = partial(kernels.latent.allocate, latent_size=latent, rotary_size=rotary)
    cache = PagedCache.scattered(kernels, contexts, 1, latent, allocate=allocate)
    batch = cache.batch([(sequence, context - new, context) for sequence, context in enumerate(contexts)])
    content, turned = (bench.random(kernels.dtype, len(contexts) * new, heads, n) for n in (latent, rotary))
    return partial(kernels.latent.attention, content, turned, cache.layer_kv.normal_(), batch, latent**-0.5)
