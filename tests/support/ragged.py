"""Random ragged batches for any back end: scattered blocks, NaN in every spare slot, prefill beside decode.

A back end's cache layout is its own, so a case fills the cache through `rotate_and_store`. The same case
run on two back ends gives results that can be compared, whatever their block sizes.
"""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from tailrace_kernels.interface import RaggedBatch, SamplingBatch

NEVER_WRITTEN_BLOCK = 0


def random_lengths(seed, sequences=5, longest=100):
    """`(cached, new)` token counts, which take turns at decode, whole prefill and a later prefill chunk."""
    rng = random.Random(seed)
    lengths = []
    for index in range(sequences):
        context = rng.randint(2, longest)
        new = (1, context, rng.randint(1, context - 1))[index % 3]
        lengths.append((context - new, new))
    rng.shuffle(lengths)
    return lengths


def rotary_table(positions, head_size):
    frequencies = 10_000.0 ** -(torch.arange(0, head_size, 2) / head_size)
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass
class PagedCache:
    """One layer's cache, full of NaN, with shuffled blocks and table rows set aside for each sequence."""

    layer_kv: torch.Tensor
    block_table: torch.Tensor
    rows: list[int]
    block_size: int

    @classmethod
    def scattered(cls, kernels, context_lengths, kv_heads, head_size, seed=0, value_size=0, allocate=None):
        rng = random.Random(seed)
        needed = [-(-length // kernels.block_size) for length in context_lengths]
        blocks = sum(needed) + 4
        free = rng.sample(range(NEVER_WRITTEN_BLOCK + 1, blocks), blocks - 1)
        rows = rng.sample(range(len(needed) + 2), len(needed))
        table = torch.full((len(needed) + 2, max(needed) + 1), NEVER_WRITTEN_BLOCK, dtype=torch.int32)
        for row, count in zip(rows, needed, strict=True):
            table[row, :count] = torch.tensor([free.pop() for _ in range(count)])
        kv = (
            allocate(2, blocks)
            if allocate
            else kernels.allocate_kv(2, blocks, kv_heads, head_size, value_size)
        )
        return cls(kv.fill_(torch.nan)[1], table, rows, kernels.block_size)

    def batch(self, spans):
        """The step that computes positions `start:end` of each `(sequence, start, end)`."""
        tokens = [(self.rows[sequence], p) for sequence, start, end in spans for p in range(start, end)]
        rows, positions = torch.tensor(tokens, dtype=torch.int64).reshape(-1, 2).unbind(dim=1)
        blocks = self.block_table[rows, positions // self.block_size].long()
        query_lengths = [end - start for _, start, end in spans]
        device = self.layer_kv.device

        def int32(values):
            return torch.as_tensor(values).to(device, torch.int32)

        return RaggedBatch(
            query_starts=int32([0, *accumulate(query_lengths)]),
            context_lengths=int32([end for _, _, end in spans]),
            rows=int32([self.rows[sequence] for sequence, _, _ in spans]),
            block_table=int32(self.block_table),
            positions=int32(positions),
            slots=(blocks * self.block_size + positions % self.block_size).to(device),
            max_query_length=max(query_lengths),
            max_context_length=max(end for _, _, end in spans),
        )


class AttentionCase:
    """Random projections for sequences of `(cached, new)` tokens."""

    def __init__(self, lengths, *, heads=4, kv_heads=2, head_size=16, value_size=0, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.heads, self.kv_heads, self.head_size, self.seed = heads, kv_heads, head_size, seed
        self.value_size, self.scale = value_size or head_size, head_size**-0.5
        self.context_lengths = [cached + new for cached, new in lengths]
        self.cached_spans = [(s, 0, cached) for s, (cached, _) in enumerate(lengths) if cached]
        self.new_spans = [(s, cached, cached + new) for s, (cached, new) in enumerate(lengths)]
        width = (heads + kv_heads) * head_size + kv_heads * self.value_size
        self.qkv = [torch.randn(length, width, generator=generator) for length in self.context_lengths]
        self.cos_sin = rotary_table(max(self.context_lengths), head_size)

    def empty_cache(self, kernels):
        return PagedCache.scattered(
            kernels, self.context_lengths, self.kv_heads, self.head_size, self.seed, self.value_size
        )

    def store(self, kernels, cache, spans):
        """Write the spans' keys and values. Returns their queries and their batch."""
        batch = cache.batch(spans)
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in spans])
        qkv, cos_sin = qkv.to(kernels.device, kernels.dtype), self.cos_sin.to(kernels.device)
        queries = kernels.rotate_and_store(
            qkv, cos_sin, batch.positions, cache.layer_kv, batch.slots, value_size=self.value_size
        )
        return queries, batch

    def prepare(self, kernels):
        """`(queries, layer_kv, batch)` for the new tokens, with every token's keys and values stored."""
        cache = self.empty_cache(kernels)
        if self.cached_spans:
            self.store(kernels, cache, self.cached_spans)
        queries, batch = self.store(kernels, cache, self.new_spans)
        return queries, cache.layer_kv, batch

    def attend(self, kernels, **options):
        """The new tokens' attention, `[tokens, heads * value_size]`."""
        return kernels.attention(*self.prepare(kernels), self.scale, value_size=self.value_size, **options)


class LatentCase:
    """Random queries and keys for latent attention. Each is a latent part followed by a rotary part."""

    def __init__(self, context_lengths, *, heads, latent_size, rotary_size, seed=0):
        generator, size = torch.Generator().manual_seed(seed), latent_size + rotary_size
        self.context_lengths, self.sizes, self.scale = context_lengths, (latent_size, rotary_size), size**-0.5
        self.queries = [torch.randn(length, heads, size, generator=generator) for length in context_lengths]
        self.keys = [torch.randn(length, size, generator=generator) for length in context_lengths]

    def filled_cache(self, kernels, seed=0):
        def allocate(layers, blocks):
            return kernels.latent.allocate(layers, blocks, *self.sizes)

        cache = PagedCache.scattered(kernels, self.context_lengths, 1, 0, seed, allocate=allocate)
        slots = cache.batch([(s, 0, length) for s, length in enumerate(self.context_lengths)]).slots
        keys = torch.cat(self.keys).to(kernels.device, kernels.dtype)
        kernels.latent.store(*keys.split(self.sizes, dim=1), cache.layer_kv, slots)
        return cache

    def attend(self, kernels, cache, spans):
        queries = torch.cat([self.queries[sequence][start:end] for sequence, start, end in spans])
        parts = queries.to(kernels.device, kernels.dtype).split(self.sizes, dim=2)
        return kernels.latent.attention(*parts, cache.layer_kv, cache.batch(spans), self.scale)

    def exact(self, spans):
        results = []
        for sequence, start, end in spans:
            for position in range(start, end):
                keys = self.keys[sequence][: position + 1].double()
                weights = (self.queries[sequence][position].double() @ keys.T * self.scale).softmax(dim=1)
                results.append((weights @ keys[:, : self.sizes[0]]).flatten())
        return torch.stack(results)


def sampling_batch(rows, *, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0, seed=0, position=0, device=None):
    """Each setting is one value for all rows, or one for each."""

    def column(value, dtype):
        return torch.as_tensor(value, dtype=dtype, device=device).expand(rows).contiguous()

    temperatures = column(temperature, torch.float32)
    return SamplingBatch(
        temperatures=temperatures,
        min_p=column(min_p, torch.float32),
        top_k=column(top_k, torch.int32),
        top_p=column(top_p, torch.float32),
        seeds=column(seed, torch.int64),
        positions=column(position, torch.int32),
        all_greedy=not temperatures.any(),
    )
