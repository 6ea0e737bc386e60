"""The inner loops of attention: a few rows by a few vectors of sums, held in registers.

Each sum adds its terms in one fixed order, whatever the shape of the tile. Its vectors are neighbouring
blocks of keys, or neighbouring slices of values, so that one broadcast of a query or a weight feeds them all.

Tiles prefetch the blocks that are `BLOCKS_AHEAD` later in `offsets`. The tiles that read the same blocks take
turns at that, so that memory is asked for a steady trickle: bit `n` of `due` gives a tile the `n`th of
`TURNS` shares. In the other shares it asks for lines that it is reading anyway, which saves a branch.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from tailrace_kernels.cpu.kv_layout import element_at, load_elements
from tailrace_kernels.cpu.machine import WIDE_TILE, Tile
from tailrace_kernels.cpu.pointers import INT64, Floats, Int64s, emit_prefetch, intrinsic
from tailrace_kernels.cpu.tiles import CACHE_LINE, SQUARE
from tailrace_kernels.cpu.vectors import (
    FLOAT,
    LANES,
    VECTOR,
    broadcast,
    load_vector,
    multiply_add,
    store_vector,
)

TILE_ROWS = 6
BLOCKS_AHEAD = TURNS = 4
_loop: Any = cgutils.for_range
_variable: Any = cgutils.alloca_once_value


def tile_vectors(product_tile: Tile) -> int:
    """Six rows of four vectors take 24 of AVX-512's 32 registers, and six of one take 12 of AVX2's 16."""
    return 4 if product_tile == WIDE_TILE else 1


class _Sums:
    """Emits the code for a tile of sums, whose place in memory is `[vectors, rows, 16]` with a stride."""

    def __init__(self, builder: Any, out: Any, stride: Any, rows: int, vectors: int) -> None:
        self._builder = builder
        starts = [builder.gep(out, [builder.mul(stride, INT64(n))]) for n in range(vectors)]
        self._sums = [[_variable(builder, VECTOR.llvm(None)) for _ in starts] for _ in range(rows)]
        self._cells = [
            (total, builder.gep(start, [INT64(row * LANES)]))
            for row, totals in enumerate(self._sums)
            for total, start in zip(totals, starts, strict=True)
        ]

    def load(self) -> None:
        for total, cell in self._cells:
            self._builder.store(load_vector(self._builder, cell, FLOAT, LANES), total)

    def store(self, *, adds: bool = False) -> None:
        builder = self._builder
        for total, cell in self._cells:
            sums = builder.load(total)
            if adds:
                sums = builder.fadd(sums, load_vector(builder, cell, FLOAT, LANES))
            store_vector(builder, cell, sums)

    def add_outer_product(self, left: Any, right: list[Any]) -> None:
        """Add `left[row * 16]` times the vectors `right` to each row."""
        builder = self._builder
        for row, totals in enumerate(self._sums):
            factor = broadcast(builder, builder.load(builder.gep(left, [INT64(row * LANES)])))
            for total, vector in zip(totals, right, strict=True):
                builder.store(multiply_add(builder, factor, vector, builder.load(total)), total)


def _block(builder: Any, cache: Any, offsets: Any, index: int) -> Any:
    return builder.gep(cache, [builder.load(builder.gep(offsets, [INT64(index)]))])


def _to_prefetch(builder: Any, cache: Any, offsets: Any, index: int, due: Any, turn: int) -> Any:
    is_due = builder.icmp_unsigned("!=", builder.and_(due, INT64(1 << turn)), INT64(0))
    return builder.select(is_due, *(_block(builder, cache, offsets, index + n) for n in (BLOCKS_AHEAD, 0)))


@intrinsic(prefer_literal=True)
def _score_blocks(typing_context: Any, arguments: Any, rows: Any, vectors: Any, itemsize: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        queries, stride, slices, cache, offsets, due, out = cgutils.unpack_tuple(builder, values[0])
        width, size = vectors.literal_value, itemsize.literal_value
        run = CACHE_LINE // (LANES * size)  # So many rows of a square share a cache line.
        blocks = [_block(builder, cache, offsets, n) for n in range(width)]
        ahead = [_to_prefetch(builder, cache, offsets, n, due, n) for n in range(width)]
        with _loop(builder, slices) as part:
            sums = _Sums(builder, out, stride, rows.literal_value, width)
            left = builder.gep(queries, [builder.mul(part.index, stride)])
            with _loop(builder, INT64(LANES // run)) as line:
                for within in range(run):
                    k = builder.add(builder.mul(line.index, INT64(run)), INT64(within))
                    at = builder.add(builder.mul(part.index, INT64(SQUARE)), builder.mul(k, INT64(LANES)))
                    for upcoming in ahead[within::run]:
                        emit_prefetch(builder, element_at(builder, upcoming, at, size))
                    keys = [load_elements(builder, element_at(builder, b, at, size), size) for b in blocks]
                    sums.add_outer_product(builder.gep(left, [k]), keys)
            with builder.if_else(builder.icmp_signed("==", part.index, INT64(0))) as (first, later):
                with first:
                    sums.store()
                with later:
                    sums.store(adds=True)

    return types.void(arguments, rows, vectors, itemsize), emit


@intrinsic(prefer_literal=True)
def _weigh_slices(typing_context: Any, arguments: Any, rows: Any, vectors: Any, itemsize: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        weights, stride, positions, cache, offsets, due, out = cgutils.unpack_tuple(builder, values[0])
        width, size = vectors.literal_value, itemsize.literal_value
        line = CACHE_LINE // size
        sums = _Sums(builder, out, stride, rows.literal_value, width)
        sums.load()
        with _loop(builder, builder.udiv(builder.add(positions, INT64(LANES - 1)), INT64(LANES))) as block:
            listed = builder.gep(offsets, [block.index])
            squares = _block(builder, cache, listed, 0)
            turns = range(max(1, width * LANES // line))
            ahead = [_to_prefetch(builder, cache, listed, 0, due, turn) for turn in turns]
            left = builder.gep(weights, [builder.mul(block.index, stride)])
            rest = builder.sub(positions, builder.mul(block.index, INT64(LANES)))
            count = builder.select(builder.icmp_signed("<", rest, INT64(LANES)), rest, INT64(LANES))
            with _loop(builder, count) as k:
                # The squares are read side by side, but prefetched in order of address, which memory prefers.
                for turn, upcoming in enumerate(ahead):
                    at = builder.add(builder.mul(k.index, INT64(width * LANES)), INT64(turn * line))
                    emit_prefetch(builder, element_at(builder, upcoming, at, size))
                row = element_at(builder, squares, builder.mul(k.index, INT64(LANES)), size)
                starts = [element_at(builder, row, INT64(n * SQUARE), size) for n in range(width)]
                right = [load_elements(builder, start, size) for start in starts]
                sums.add_outer_product(builder.gep(left, [k.index]), right)
        sums.store()

    return types.void(arguments, rows, vectors, itemsize), emit


def score_tile(rows: int, vectors: int, itemsize: int) -> Callable[..., int]:
    """Queries `[slices, rows, 16]` times the keys at `cache + offsets[block]`, into `[blocks, rows, 16]`.

    Each 16-element slice is summed separately to round less, because some models' scores are huge and close.
    """

    def scores(
        queries: Floats,
        stride: int,
        slices: int,
        cache: Floats,
        offsets: Int64s,
        positions: int,
        due: int,
        out: Floats,
    ) -> int:
        block, blocks = 0, (positions + LANES - 1) // LANES
        while block < blocks:
            turns, cells = due >> block % TURNS, out + block * stride
            arguments = queries, stride, slices, cache, offsets + block, turns, cells
            if vectors == 4 and blocks - block >= 4:
                _score_blocks(arguments, rows, 4, itemsize)
                block += 4
            elif vectors == 4 and blocks - block >= 2:
                _score_blocks(arguments, rows, 2, itemsize)
                block += 2
            else:
                _score_blocks(arguments, rows, 1, itemsize)
                block += 1
        return 0

    return scores


def value_tile(rows: int, vectors: int, itemsize: int) -> Callable[..., int]:
    """Add weights `[blocks, rows, 16]` times exactly `positions` values to `[slices, rows, 16]`."""
    square = SQUARE * itemsize // 4

    def values(
        weights: Floats,
        stride: int,
        slices: int,
        cache: Floats,
        offsets: Int64s,
        positions: int,
        due: int,
        out: Floats,
    ) -> int:
        index = 0
        while index < slices:
            turns, cells = due >> index % TURNS, out + index * stride
            arguments = weights, stride, positions, cache + index * square, offsets, turns, cells
            if vectors == 4 and slices - index >= 4:
                _weigh_slices(arguments, rows, 4, itemsize)
                index += 4
            elif vectors == 4 and slices - index >= 2:
                _weigh_slices(arguments, rows, 2, itemsize)
                index += 2
            else:
                _weigh_slices(arguments, rows, 1, itemsize)
                index += 1
        return 0

    return values
