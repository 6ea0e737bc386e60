"""Checks of the operations on a KV cache. None depends on how a back end lays out a block."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace_kernels.interface import HeadNorms, Kernels, RaggedBatch
from tailrace_kernels.self_check.bench import Bench

LONG_CONTEXT = 2500
"""Enough for several splits of some hundreds of tokens."""

_LONGEST_WINDOW = 4096  # A context is made to pass any window up to this one.
_CHUNK = 70  # This is more than a tile of queries.
_SHORT_CONTEXT = 37
_FP8_STEP = 0.125  # Two nearly equal values may round to neighbouring FP8 values.


@dataclass(frozen=True)
class Cache:
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.kv_heads} KV heads of {self.head_size} in {str(self.dtype).removeprefix('torch.')}"

    def allocate(self, kernels: Kernels, blocks: int, layers: int = 1) -> Tensor:
        """Every bit is set, which is a NaN in each type, and no slot that was never written may be read."""
        exact = self.dtype == kernels.dtype
        kv = kernels.allocate_kv(layers, blocks, self.kv_heads, self.head_size, exact=exact)
        kv.view(torch.uint8).fill_(255)
        return kv


class _Sequences:
    """Sequences whose blocks are scattered over a cache. Block 0 is none of theirs."""

    def __init__(self, lengths: Sequence[int], block_size: int) -> None:
        self.lengths, self._block_size = lengths, block_size
        counts = [-(-length // block_size) for length in lengths]
        self.blocks = 1 + sum(counts)
        order = 1 + torch.randperm(self.blocks - 1, generator=torch.Generator().manual_seed(0))
        self._table = torch.nn.utils.rnn.pad_sequence(
            list(torch.split(order.int(), counts)), batch_first=True
        )

    def batch(self, queries: dict[int, int]) -> RaggedBatch:
        """A step over the last so many tokens of each of these sequences."""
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
    """It also checks that `store_kv` writes what attention reads."""

    cache: Cache
    heads: int
    scale: float
    window: int
    causal: bool
    softcap: float

    def __str__(self) -> str:
        extras = [f"window {self.window}"] * bool(self.window) + ["not causal"] * (not self.causal)
        extras += [f"soft cap {self.softcap}"] * bool(self.softcap)
        return f"attention ({', '.join([f'{self.heads} heads', str(self.cache), *extras])})"

    def run(self, bench: Bench) -> None:
        cache, size = self.cache, self.cache.head_size
        longest = max(LONG_CONTEXT, self.window + _CHUNK if self.window <= _LONGEST_WINDOW else 0)
        lengths = longest, _SHORT_CONTEXT, LONG_CONTEXT // 4, 1
        # Keys and values are ones that the cache holds exactly, so an FP8 cache needs no wider tolerance.
        contents = bench.normal(sum(lengths), 2 * cache.kv_heads * size).to(cache.dtype).float()
        # Scores spread enough for a wrong scale or cap to show, but not so much that a few keys decide.
        spread = min(max(1.0, self.softcap / 12), 4.0) / (self.scale * size**0.5)
        queries = bench.normal(len(lengths), _CHUNK, self.heads, size, spread=spread)

        ours, theirs = (_Sequences(lengths, each.block_size) for each in (bench.kernels, bench.reference))
        kv = cache.allocate(bench.kernels, ours.blocks)[0]
        bench.kernels.store_kv(bench.activations(contents), size, kv, bench.on_device(ours.whole()).slots)
        plain_kv = cache.allocate(bench.reference, theirs.blocks)[0]
        bench.reference.store_kv(contents, size, plain_kv, theirs.whole().slots)

        steps = {
            "a mixed step": {1: _SHORT_CONTEXT, 0: _CHUNK, 2: 1, 3: 1},
            "a decode step": {3: 1, 2: 1, 1: 1, 0: 1},
            "a lone decode": {0: 1},
            "a lone chunk": {2: 3},
        }
        last_tokens: dict[int, tuple[str, Tensor]] = {}
        for step, counts in steps.items():
            given = torch.cat([queries[row, -count:] for row, count in counts.items()])
            batch = bench.on_device(ours.batch(counts))
            found = self._attend(bench.kernels, bench.activations(given), kv, batch)
            expected = self._attend(bench.reference, given, plain_kv, theirs.batch(counts))
            bench.expect_close(f"the result of {step}", found, expected)
            for row, results in zip(counts, torch.split(found, list(counts.values())), strict=True):
                earlier_step, earlier = last_tokens.setdefault(row, (step, results[-1]))
                bench.expect_invariant(f"in {earlier_step} and in {step}", earlier, results[-1])

    def _attend(self, kernels: Kernels, queries: Tensor, kv: Tensor, batch: RaggedBatch) -> Tensor:
        return kernels.attention(
            queries, kv, batch, self.scale, window=self.window, causal=self.causal, softcap=self.softcap
        )


@dataclass(frozen=True)
class Store:
    """The cache must end up as it does when `store_kv` is given the reference's keys and values alone."""

    cache: Cache
    heads: int
    rotates: bool
    norm_epsilon: float | None = None  # None if heads are not normalized

    def __str__(self) -> str:
        return f"{'rotate_and_store' if self.rotates else 'store_kv'} ({self.heads} heads, {self.cache})"

    def run(self, bench: Bench) -> None:
        kernels, cache, size = bench.kernels, self.cache, self.cache.head_size
        lengths = kernels.block_size + 3, 1
        qkv = bench.normal(sum(lengths), (self.heads + 2 * cache.kv_heads) * size, spread=2)
        angles = torch.rand(max(lengths), size // 2, generator=bench.generator) * 2 * torch.pi
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        weights = bench.normal(2, size, spread=0.3, mean=1)

        def store(own: Kernels, kv: Tensor, batch: RaggedBatch) -> Tensor:
            given, query_weight, key_weight = (
                values.to(own.device, own.dtype, copy=True) for values in (qkv, *weights)
            )
            if not self.rotates:
                return own.store_kv(given, size, kv, batch.slots)
            epsilon = self.norm_epsilon
            norms = None if epsilon is None else HeadNorms(query_weight, key_weight, epsilon)
            return own.rotate_and_store(given, cos_sin.to(own.device), kv, batch, norms)

        ours, theirs = (_Sequences(lengths, each.block_size) for each in (kernels, bench.reference))
        batch, plain_batch = bench.on_device(ours.whole()), theirs.whole()
        kv, wanted_kv = (cache.allocate(kernels, ours.blocks)[0] for _ in range(2))
        plain_kv = cache.allocate(bench.reference, theirs.blocks)[0]
        queries = store(kernels, kv, batch), store(bench.reference, plain_kv, plain_batch)
        bench.expect_close("the block of queries", *queries)

        contents = plain_kv.flatten(0, 1)[plain_batch.slots].flatten(1)
        kernels.store_kv(bench.activations(contents), size, wanted_kv, batch.slots)
        found, expected = kv.cpu().float(), wanted_kv.cpu().float()
        bench.expect_equal("the map of unwritten slots", found.isnan(), expected.isnan())
        tolerance = _FP8_STEP if cache.dtype.itemsize == 1 else None
        bench.expect_close("the cache", found.nan_to_num(), expected.nan_to_num(), tolerance)


@dataclass(frozen=True)
class BlockMoves:
    cache: Cache
    layers: int

    def __str__(self) -> str:
        return f"gather_blocks and scatter_blocks ({self.layers} layers, {self.cache})"

    def run(self, bench: Bench) -> None:
        kernels = bench.kernels
        kv = self.cache.allocate(kernels, 5, self.layers)
        as_bytes = kv.view(torch.uint8)
        # No type reads bytes below 120 as a NaN, whose bits a copy might change.
        before = torch.randint(120, as_bytes.shape, generator=bench.generator, dtype=torch.uint8)
        as_bytes.copy_(before)
        sources, targets = torch.tensor([3, 1]), torch.tensor([0, 4])
        dense = kernels.gather_blocks(kv, sources.to(kernels.device))
        bench.expect_equal("the copy", dense.view(torch.uint8), before[:, sources])
        kernels.scatter_blocks(kv, targets.to(kernels.device), dense)
        bench.expect_equal("the cache", as_bytes, before.index_copy(1, targets, before[:, sources]))
