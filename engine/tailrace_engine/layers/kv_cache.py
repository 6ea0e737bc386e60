"""A model's KV cache: which layer owns which part of it, and its tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import (
    FullAttentionSpec,
    HiddenStateSpec,
    KVGroup,
    KVSpec,
    LatentAttentionSpec,
    RecurrentSpec,
    SlidingWindowSpec,
)
from tailrace_kernels.interface import Kernels, RaggedBatch
from tailrace_kernels.staging import upload


def self_attention_spec(kv_heads: int, head_size: int, window: int, value_size: int = 0) -> KVSpec:
    """A `window` of 0 means the whole context, and a `value_size` of 0 means `head_size`."""
    sizes = kv_heads, head_size, value_size or head_size
    return SlidingWindowSpec(*sizes, window) if window else FullAttentionSpec(*sizes)


class KVLayout:
    """Collects the specs that a model's layers declare, and groups the equal ones."""

    def __init__(self) -> None:
        self._num_layers: dict[KVSpec, int] = {}

    @property
    def groups(self) -> list[KVGroup]:
        return [KVGroup(*each) for each in self._num_layers.items()]

    def declare(self, spec: KVSpec, *, takes_space: bool = True) -> tuple[int, int]:
        """Add a layer, and return its group and its index in that group's cache."""
        index = self._num_layers.get(spec, 0)
        self._num_layers[spec] = index + takes_space
        return list(self._num_layers).index(spec), index


def allocate_caches(
    kernels: Kernels, groups: Sequence[KVGroup], blocks: Sequence[int], *, exact: bool = False
) -> list[Tensor]:
    """An uninitialized `[layers, blocks, ...]` tensor for each group."""

    def allocate(spec: KVSpec, layers: int, count: int) -> Tensor:
        if isinstance(spec, RecurrentSpec):
            return kernels.recurrent.allocate(layers, count, spec.floats)
        if isinstance(spec, LatentAttentionSpec):
            return kernels.latent.allocate(layers, count, spec.latent_size, spec.rotary_size)
        if isinstance(spec, HiddenStateSpec):
            shape = layers, count, kernels.block_size * spec.size
            return torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        return kernels.allocate_kv(layers, count, spec.kv_heads, spec.head_size, spec.value_size, exact=exact)

    return [allocate(*group, count) for group, count in zip(groups, blocks, strict=True)]


def scratch_batch(kernels: Kernels, lengths: Sequence[int], spans: Sequence[range] = ()) -> RaggedBatch:
    """A step outside the scheduler, in which sequences of `lengths` own consecutive blocks from block 0.

    `spans` has the positions that the step computes of each sequence, which by default are all of them.
    """
    size, device = kernels.block_size, kernels.device
    blocks = -(-np.array(lengths) // size)
    first_blocks = blocks.cumsum() - blocks
    table = np.minimum(first_blocks[:, None] + np.arange(blocks.max()), blocks.sum() - 1)
    steps = [(row, len(span), span.stop) for row, span in enumerate(spans or map(range, lengths)) if span]
    rows, counts, ends = np.array(steps).T.copy()
    query_starts = np.append(0, counts.cumsum())
    positions = np.arange(query_starts[-1]) + (ends - query_starts[1:]).repeat(counts)
    return RaggedBatch(
        query_starts=upload(query_starts, np.int32, device),
        context_lengths=upload(ends, np.int32, device),
        rows=upload(rows, np.int32, device),
        block_table=upload(table, np.int32, device),
        positions=upload(positions, np.int32, device),
        slots=upload((first_blocks[rows] * size).repeat(counts) + positions, np.int64, device),
        max_query_length=int(counts.max()),
        max_context_length=int(ends.max()),
    )
