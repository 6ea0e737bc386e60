"""LoRA in two launches for each linear layer, shrink and expand, however many adapters a step has.

The kernels find a step's adapters and tokens in tables at fixed addresses, and the grids follow from the
number of tokens alone, so a CUDA graph can capture them. Sums have a fixed order, for batch invariance.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.lora import Lora, LoraGroup, LoraLimits, term_table, tile_table
from tailrace_kernels.staging import stage
from tailrace_kernels.triton.alignment import dense

_TOKENS, _RANKS, _SPAN = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)
_SPLITS = tl.constexpr(4)  # The inputs are split, so that a few tokens still give many programs.


class TritonLora(Lora):
    def __init__(self, limits: LoraLimits, device: torch.device) -> None:
        self._limits, self._device = limits, device
        self._most_terms = max(map(len, limits.columns))
        shape = limits.adapters, len(limits.columns), self._most_terms, 4
        self._terms = torch.zeros(shape, dtype=torch.int64, device=device)
        # The first row starts with the number of tiles that follow it.
        shape_of_tiles = 1 + self._most_tiles(limits.tokens), 1 + _TOKENS.value
        self._tiles = torch.zeros(shape_of_tiles, dtype=torch.int32, device=device)
        # Every matrix of an adapter, and every row of one, starts at a multiple of this many values.
        self._alignment = math.gcd(8, *limits.inputs, *(count for terms in limits.columns for count in terms))

    def assign(self, groups: list[LoraGroup]) -> None:
        terms = term_table(groups).swapaxes(0, 1)[:, : len(self._limits.columns), : self._most_terms]
        if len(groups) > self._limits.adapters or terms[..., 1].max() > self._limits.rank:
            raise ValueError(
                f"a step takes {self._limits.adapters} adapters of rank {self._limits.rank} at most"
            )
        tiles = tile_table(groups, _TOKENS.value)
        tiles = np.vstack([np.full_like(tiles[0], len(tiles)), tiles])
        self._terms[: len(terms)].copy_(stage(terms, np.int64, self._device), non_blocking=True)
        self._tiles[: len(tiles)].copy_(stage(tiles, np.int32, self._device), non_blocking=True)

    def add(self, out: Tensor, x: Tensor, product: int) -> None:
        columns, tiles = self._limits.columns[product], self._most_tiles(len(x))
        rank_tiles = triton.cdiv(self._limits.rank, _RANKS.value)
        shape = tiles, len(columns), rank_tiles, _SPLITS.value, _TOKENS.value, _RANKS.value
        shrunk = x.new_empty(shape, dtype=torch.float32)
        shared = shrunk, self._terms[0, product], self._terms.stride(0), self._tiles, rank_tiles, x.shape[1]
        options = {"ALIGNMENT": self._alignment, "maxnreg": 128, "enable_fp_fusion": True}
        _lora_shrink_kernel[tiles, len(columns), _SPLITS.value](dense(x), *shared, **options)
        grid = tiles, len(columns), triton.cdiv(max(columns), _SPAN.value)
        _lora_expand_kernel[grid](out, *shared, out.shape[1], **options)

    def _most_tiles(self, tokens: int) -> int:
        """Each adapter may leave one of its tiles partly filled."""
        return min(tokens, tokens // _TOKENS.value + self._limits.adapters)


@triton.jit
def _locate(
    shrunk: tl.tensor, terms: tl.tensor, adapter_stride: tl.tensor, tiles: tl.tensor, rank_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, its term, and its first `[_TOKENS, _RANKS]` tile of `shrunk`."""
    tile, rows = tiles + (1 + tl.program_id(0)) * (1 + _TOKENS), tl.arange(0, _TOKENS)[:, None]
    term = terms + tl.load(tile) * adapter_stride + tl.program_id(1) * 4
    first_row = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * rank_tiles * _SPLITS * _TOKENS
    own = shrunk + (first_row + rows).to(tl.int64) * _RANKS + tl.arange(0, _RANKS)[None, :]
    return tl.load(tile + 1 + rows).to(tl.int64), term, own


@triton.jit
def _down_matrix(term: tl.tensor, like: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    address = tl.load(term).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(address, 2 * ALIGNMENT)  # in bytes, of which a value has at least two


@triton.jit(do_not_specialize=["adapter_stride", "rank_tiles"], do_not_specialize_on_alignment=["terms"])
def _lora_shrink_kernel(
    x: tl.tensor,
    shrunk: tl.tensor,  # float32 [tiles, terms, rank_tiles, _SPLITS, _TOKENS, _RANKS]
    terms: tl.tensor,
    adapter_stride: tl.tensor,
    tiles: tl.tensor,
    rank_tiles: tl.tensor,
    INPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """The grid is (tiles, terms, splits)."""
    if tl.program_id(0) >= tl.load(tiles):
        return
    EACH: tl.constexpr = (INPUTS + _SPLITS * _SPAN - 1) // (_SPLITS * _SPAN) * _SPAN
    tokens, term, target = _locate(shrunk, terms, adapter_stride, tiles, rank_tiles)
    down, rank = _down_matrix(term, x, ALIGNMENT), tl.load(term + 1).to(tl.int32)
    for first in range(0, rank, _RANKS):
        ranks = (first + tl.arange(0, _RANKS))[None, :]
        total = tl.zeros([_TOKENS, _RANKS], tl.float32)
        for start in range(0, EACH, _SPAN):
            inputs = tl.program_id(2) * EACH + start + tl.arange(0, _SPAN)
            across, along = inputs[None, :], inputs[:, None]
            a = tl.load(x + tokens * INPUTS + across, mask=(tokens >= 0) & (across < INPUTS), other=0.0)
            b = tl.load(down + ranks * INPUTS + along, mask=(ranks < rank) & (along < INPUTS), other=0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        tl.store(target + (first * _SPLITS + tl.program_id(2) * _RANKS) * _TOKENS, total)


@triton.jit(do_not_specialize=["adapter_stride", "rank_tiles"], do_not_specialize_on_alignment=["terms"])
def _lora_expand_kernel(
    out: tl.tensor,
    shrunk: tl.tensor,
    terms: tl.tensor,
    adapter_stride: tl.tensor,
    tiles: tl.tensor,
    rank_tiles: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """The grid is (tiles, terms, spans of a term's columns)."""
    if tl.program_id(0) >= tl.load(tiles):
        return
    tokens, term, source = _locate(shrunk, terms, adapter_stride, tiles, rank_tiles)
    rank = tl.load(term + 1).to(tl.int32)
    first_column = tl.multiple_of(tl.load(term + 2).to(tl.int32), ALIGNMENT)
    count = tl.multiple_of(tl.load(term + 3).to(tl.int32), ALIGNMENT)
    if (rank == 0) | (tl.program_id(2) * _SPAN >= count):
        return
    up = _down_matrix(term, out, ALIGNMENT) + rank * INPUTS
    columns = (tl.program_id(2) * _SPAN + tl.arange(0, _SPAN))[None, :]
    total = tl.zeros([_TOKENS, _SPAN], tl.float32)
    for first in range(0, rank, _RANKS):
        a = tl.zeros([_TOKENS, _RANKS], tl.float32)
        for split in tl.static_range(_SPLITS):
            a += tl.load(source + (first * _SPLITS + split * _RANKS) * _TOKENS)
        ranks = (first + tl.arange(0, _RANKS))[:, None]
        b = tl.load(up + ranks * count + columns, mask=(ranks < rank) & (columns < count), other=0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    target, inside = out + tokens * WIDTH + first_column + columns, (tokens >= 0) & (columns < count)
    tl.store(target, tl.load(target, mask=inside, other=0.0).to(tl.float32) + total, mask=inside)
