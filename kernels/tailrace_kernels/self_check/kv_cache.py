"""Checks of the operations on a KV cache. None depends on how a back end lays out a block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace_kernels.interface import HeadNorms, Kernels, RaggedBatch
from tailrace_kernels.self_check.harness import Harness

LONG_CONTEXT = 2500
"""A context this long spans several of Triton's splits."""

_LONGEST_WINDOW = 4096  # A context is made to pass any window up to this one.
_CHUNK = 70  # This is more than a tile of queries.
_SHORT_CONTEXT = 37
_IMAGE_TOKENS = 50  # With a lookahead, the tokens of each run of this many see each other.
_FP8_STEP = 0.125  # Two nearly equal values may round to neighbouring FP8 values.


@dataclass(frozen=True)
class Cache:
    kv_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype

    def __str__(self) -> str:
        sizes = f"{self.head_size}" + f" and {self.value_size}" * (self.value_size != self.head_size)
        return f"{self.kv_heads} KV heads of {sizes} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def width(self) -> int:
        """The elements of one token's keys and values."""
        return self.kv_heads * (self.head_size + self.value_size)

    @property
    def query_size(self) -> int:
        return self.head_size

    def store(self, kernels: Kernels, qkv: Tensor, layer_kv: Tensor, slots: Tensor) -> None:
        kernels.store_kv(qkv, self.head_size, layer_kv, slots, self.value_size)

    def allocate(self, kernels: Kernels, blocks: int) -> Tensor:
        """The cache of one layer."""
        sizes, exact = (self.kv_heads, self.head_size, self.value_size), self.dtype == kernels.dtype
        return _full_of_nan(kernels.allocate_kv(1, blocks, *sizes, exact=exact)[0])


class LatentCache(Cache):
    """It has one head. `head_size` is the latent's size, and `value_size` the rotary key's."""

    def __str__(self) -> str:
        return (
            f"latents of {self.head_size} and {self.value_size} in {str(self.dtype).removeprefix('torch.')}"
        )

    @property
    def query_size(self) -> int:
        return self.width

    def store(self, kernels: Kernels, qkv: Tensor, layer_kv: Tensor, slots: Tensor) -> None:
        kernels.latent.store(qkv[:, : self.head_size], qkv[:, self.head_size :], layer_kv, slots)

    def allocate(self, kernels: Kernels, blocks: int) -> Tensor:
        return _full_of_nan(kernels.latent.allocate(1, blocks, self.head_size, self.value_size)[0])


def _full_of_nan(cache: Tensor) -> Tensor:
    """Every bit is set, which is NaN in each type, so that reading an unwritten slot shows."""
    cache.view(torch.uint8).fill_(255)
    return cache


class _Sequences:
    """Sequences whose blocks are scattered over a cache. None of them uses block 0."""

    def __init__(self, lengths: Sequence[int], block_size: int) -> None:
        self.lengths, self._block_size = lengths, block_size
        counts = [-(-length // block_size) for length in lengths]
        self.blocks = 1 + sum(counts)
        order = 1 + torch.randperm(self.blocks - 1, generator=torch.Generator().manual_seed(0))
        self._table = torch.nn.utils.rnn.pad_sequence(
            list(torch.split(order.int(), counts)), batch_first=True
        )

    def batch(self, queries: dict[int, int]) -> RaggedBatch:
        """A step over the last `queries[row]` tokens of each listed sequence."""
        rows, counts = torch.tensor(list(queries)), torch.tensor(list(queries.values()))
        lengths = [self.lengths[row] for row in queries]
        positions = torch.cat([torch.arange(self.lengths[row])[-count:] for row, count in queries.items()])
        blocks = self._table[rows.repeat_interleave(counts), positions // self._block_size]
        return RaggedBatch(
            query_starts=torch.tensor([0, *counts.cumsum(0).tolist()], dtype=torch.int32),
            context_lengths=torch.tensor(lengths, dtype=torch.int32),
            rows=rows.int(),
            block_table=self._table,
            positions=positions.int(),
            slots=blocks.long() * self._block_size + positions % self._block_size,
            max_query_length=max(queries.values()),
            max_context_length=max(lengths),
        )

    def whole(self) -> RaggedBatch:
        return self.batch(dict(enumerate(self.lengths)))


@dataclass(frozen=True)
class Attention:
    """Checks attention, and with it that `store_kv` writes what attention reads."""

    cache: Cache
    heads: int
    scale: float
    window: int = 0
    causal: bool = True
    softcap: float = 0.0
    sinks: bool = False
    biases: int = 0  # the columns of the position bias
    lookahead: bool = False

    def __str__(self) -> str:
        extras = [f"window {self.window}"] * bool(self.window) + ["not causal"] * (not self.causal)
        extras += [f"soft cap {self.softcap}"] * bool(self.softcap) + ["sinks"] * self.sinks
        extras += ["position bias"] * bool(self.biases) + ["lookahead"] * self.lookahead
        return f"attention ({', '.join([f'{self.heads} heads', str(self.cache), *extras])})"

    def run(self, harness: Harness) -> None:
        cache, size = self.cache, self.cache.query_size
        longest = max(LONG_CONTEXT, self.window + _CHUNK if self.window <= _LONGEST_WINDOW else 0)
        lengths = longest, _SHORT_CONTEXT, LONG_CONTEXT // 4, 1
        # Keys and values are ones that the cache holds exactly, so an FP8 cache needs no wider tolerance.
        contents = harness.normal(sum(lengths), cache.width).to(cache.dtype).float()
        # Scores spread enough for a wrong scale or cap to show, but not so much that a few keys decide.
        spread = min(max(1.0, self.softcap / 12), 4.0) / (self.scale * size**0.5)
        queries = harness.normal(len(lengths), _CHUNK, self.heads, size, spread=spread)

        bias = harness.normal(self.heads, self.biases)

        ours, theirs = (_Sequences(lengths, each.block_size) for each in (harness.kernels, harness.reference))
        kv = cache.allocate(harness.kernels, ours.blocks)
        cache.store(harness.kernels, harness.activations(contents), kv, harness.on_device(ours.whole()).slots)
        plain_kv = cache.allocate(harness.reference, theirs.blocks)
        cache.store(harness.reference, contents, plain_kv, theirs.whole().slots)

        steps = {
            "a mixed step": {1: _SHORT_CONTEXT, 0: _CHUNK, 2: 1, 3: 1},
            "a decode step": {3: 1, 2: 1, 1: 1, 0: 1},
            "a lone decode": {0: 1},
            "a lone chunk": {2: 3},
        }
        last_tokens: dict[int, tuple[str, Tensor]] = {}
        for step, counts in steps.items():
            given = torch.cat([queries[row, -count:] for row, count in counts.items()])
            batch = harness.on_device(ours.batch(counts))
            found = self._attend(harness.kernels, harness.activations(given), kv, batch, bias)
            expected = self._attend(harness.reference, given, plain_kv, theirs.batch(counts), bias)
            harness.expect_close(f"the result of {step}", found, expected)
            for row, results in zip(counts, torch.split(found, list(counts.values())), strict=True):
                earlier_step, earlier = last_tokens.setdefault(row, (step, results[-1]))
                harness.expect_invariant(f"in {earlier_step} and in {step}", earlier, results[-1])

    def _attend(
        self, kernels: Kernels, queries: Tensor, kv: Tensor, batch: RaggedBatch, bias: Tensor
    ) -> Tensor:
        if isinstance(self.cache, LatentCache):
            size = self.cache.head_size
            return kernels.latent.attention(queries[..., :size], queries[..., size:], kv, batch, self.scale)
        # Some of these sinks outweigh a short context, and some a long one.
        sinks = torch.linspace(8, -2, self.heads).to(kernels.device) if self.sinks else None
        return kernels.attention(
            queries,
            kv,
            batch,
            self.scale,
            window=self.window,
            causal=self.causal,
            softcap=self.softcap,
            value_size=self.cache.value_size,
            sinks=sinks,
            position_bias=bias.to(kernels.device) if self.biases else None,
            lookahead=-batch.positions % _IMAGE_TOKENS if self.lookahead else None,
        )


@dataclass(frozen=True)
class Store:
    """The cache must end up as it does when `store_kv` is given the reference's keys and values alone."""

    cache: Cache
    heads: int
    rotary_size: int = 0  # 0 for `store_kv`
    norm_dtype: torch.dtype | None = None  # of the head norms' weights, if there are any
    norm_epsilon: float = 0.0
    value_norm: bool = False

    def __str__(self) -> str:
        return f"{'rotate_and_store' if self.rotary_size else 'store_kv'} ({self.heads} heads, {self.cache})"

    def run(self, harness: Harness) -> None:
        kernels, cache, size = harness.kernels, self.cache, self.cache.head_size
        lengths = kernels.block_size + 3, 1
        qkv = harness.normal(sum(lengths), self.heads * size + cache.width, spread=2)
        cos_sin = harness.rotary_table(max(lengths), self.rotary_size)
        weights = harness.normal(2, size, spread=0.3, mean=1)

        def store(own: Kernels, kv: Tensor, batch: RaggedBatch) -> Tensor:
            given, norms = qkv.to(own.device, own.dtype, copy=True), None
            if not self.rotary_size:
                return own.store_kv(given, size, kv, batch.slots, cache.value_size)
            if self.norm_dtype:
                query_weight, key_weight = (
                    each.to(own.device, self.norm_dtype, copy=True) for each in weights
                )
                norms = HeadNorms(query_weight, key_weight, self.norm_epsilon, self.value_norm)
            return own.rotate_and_store(
                given, cos_sin.to(own.device), batch.positions, kv, batch.slots, norms, cache.value_size, size
            )

        ours, theirs = (_Sequences(lengths, each.block_size) for each in (kernels, harness.reference))
        batch, plain_batch = harness.on_device(ours.whole()), theirs.whole()
        kv, wanted_kv = (cache.allocate(kernels, ours.blocks) for _ in range(2))
        plain_kv = cache.allocate(harness.reference, theirs.blocks)
        queries = store(kernels, kv, batch), store(harness.reference, plain_kv, plain_batch)
        harness.expect_close("the block of queries", *queries)

        stored = plain_kv.flatten(0, 1)[plain_batch.slots]
        contents = torch.cat([stored[..., :size].flatten(1), stored[..., size:].flatten(1)], dim=1)
        cache.store(kernels, harness.activations(contents), wanted_kv, batch.slots)
        found, expected = kv.cpu().float(), wanted_kv.cpu().float()
        harness.expect_equal("the map of unwritten slots", found.isnan(), expected.isnan())
        tolerance = _FP8_STEP if cache.dtype.itemsize == 1 else None
        harness.expect_close("the cache", found.nan_to_num(), expected.nan_to_num(), tolerance)


@dataclass(frozen=True)
class BlockMoves:
    block_shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        size = math.prod(self.block_shape) * self.dtype.itemsize
        return f"gather_blocks and scatter_blocks (blocks of {size} bytes)"

    def run(self, harness: Harness) -> None:
        kernels = harness.kernels
        kv = torch.empty(2, 5, *self.block_shape, dtype=self.dtype, device=kernels.device)
        as_bytes = kv.view(torch.uint8)
        # No type reads bytes below 120 as a NaN, whose bits a copy might change.
        before = torch.randint(120, as_bytes.shape, generator=harness.generator, dtype=torch.uint8)
        as_bytes.copy_(before)
        sources, targets = torch.tensor([3, 1]), torch.tensor([0, 4])
        dense = kernels.gather_blocks(kv, sources.to(kernels.device))
        harness.expect_equal("the copy", dense.view(torch.uint8), before[:, sources])
        kernels.scatter_blocks(kv, targets.to(kernels.device), dense)
        harness.expect_equal("the cache", as_bytes, before.index_copy(1, targets, before[:, sources]))
