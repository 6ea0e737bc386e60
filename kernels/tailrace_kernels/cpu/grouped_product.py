"""Multiplies float32 rows by panels of quantized weights.

A few rows decode each line in registers. More rows share a slab of lines, decoded once into the first-level
cache. Either way a sum adds the same float32 terms in the order of the inputs, as `product_tile` does, so a
row's bits depend on neither its batch nor the tile.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tailrace_kernels.cpu.compiler import numba_type, read_job
from tailrace_kernels.cpu.grouped_codes import LAYOUTS, advance, decode_slice
from tailrace_kernels.cpu.pointers import (
    Bytes,
    Floats,
    Int32s,
    Int64s,
    address_of,
    call,
    emit_prefetch,
    intrinsic,
)
from tailrace_kernels.cpu.vectors import (
    FLOAT,
    LANES,
    broadcast,
    load_vector,
    multiply_add,
    splat,
    store,
    store_vector,
)

CACHE_LINE = 64
SLAB_LINES = 128
AHEAD_BYTES = 2048
SLAB_PREFETCHES = 8  # for each slice of 16 lines


class Panel(NamedTuple):
    """Where a panel is and how to read it. The panels of one matrix may differ in all of this."""

    scales: Bytes
    codes: Bytes
    slice_bytes: int  # the panel's size, scales included, over its number of 16-line slices
    groups: Int32s
    kernels: Int64s  # its `slab_decoder`, and then its `decoding_tile` for each number of rows


def most_decoding_rows(tile_rows: int) -> int:
    """The sums of more rows than this would leave too few registers for decoding."""
    return tile_rows // 3


def _emit_sums(
    builder: Any,
    shape: tuple[int, int, int],
    x: Any,
    slices: Any,
    lines: Callable[[Any], Iterator[Any]],
    out: Any,
) -> None:
    """Add `x` times the `lines` of each slice to `out`, whose rows are two panels wide."""
    rows, tile_rows, columns = shape
    places = [advance(builder, out, row, 2 * columns) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, load_vector(builder, at, FLOAT, columns)) for at in places]
    with cgutils.for_range(builder, slices) as loop:
        left = advance(builder, x, loop.index, tile_rows * LANES)
        totals = [builder.load(each) for each in sums]
        for k, line in enumerate(lines(loop.index)):
            for row in range(rows):
                factor = broadcast(builder, builder.load(advance(builder, left, row * LANES + k)), columns)
                totals[row] = multiply_add(builder, factor, line, totals[row])
        for total, each in zip(totals, sums, strict=True):
            builder.store(total, each)
    for at, each in zip(places, sums, strict=True):
        store_vector(builder, at, builder.load(each))


@intrinsic(prefer_literal=True)
def _add_decoded(
    typing_context: Any,
    panel: Any,
    x: Any,
    slices: Any,
    out: Any,
    rows: Any,
    tile: Any,
    width: Any,
    kind: Any,
) -> Any:
    layout, columns = LAYOUTS[kind.literal_value], width.literal_value
    most_bytes = LANES * layout.line_bytes(columns) + layout.group_bytes(columns)
    prefetches = -(-most_bytes // CACHE_LINE)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        scales, codes, slice_bytes, groups, _ = cgutils.unpack_tuple(builder, values[0])

        def lines(index: Any) -> Iterator[Any]:
            # The prefetches outrun the codes, so that they have covered the next panel's scales by the end.
            ahead = advance(builder, codes, builder.mul(index, slice_bytes))
            for k, line in enumerate(decode_slice(builder, layout, columns, scales, codes, groups, index)):
                for each in range(k * prefetches // LANES, (k + 1) * prefetches // LANES):
                    emit_prefetch(builder, advance(builder, ahead, AHEAD_BYTES + each * CACHE_LINE))
                yield line

        shape = rows.literal_value, tile.literal_value, columns
        _emit_sums(builder, shape, values[1], values[2], lines, values[3])

    return types.void(panel, x, types.int64, out, rows, tile, width, kind), emit


@intrinsic(prefer_literal=True)
def _add_slab(typing_context: Any, arguments: Any, rows: Any, tile: Any, width: Any) -> Any:
    columns = width.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x, slices, slab, out, ahead, step = cgutils.unpack_tuple(builder, values[0])

        def lines(index: Any) -> Iterator[Any]:
            start = advance(builder, slab, index, LANES * columns)
            upcoming = advance(builder, ahead, builder.mul(index, step), SLAB_PREFETCHES)
            for k in range(LANES):
                if k % (LANES // SLAB_PREFETCHES) == 0:
                    emit_prefetch(builder, upcoming)
                    upcoming = advance(builder, upcoming, step)
                yield load_vector(builder, advance(builder, start, k, columns), FLOAT, columns)

        _emit_sums(builder, (rows.literal_value, tile.literal_value, columns), x, slices, lines, out)

    return types.void(arguments, rows, tile, width), emit


@intrinsic(prefer_literal=True)
def _store_slice(typing_context: Any, panel: Any, index: Any, out: Any, width: Any, kind: Any) -> Any:
    layout, columns = LAYOUTS[kind.literal_value], width.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        scales, codes, _, groups, _ = cgutils.unpack_tuple(builder, values[0])
        for k, line in enumerate(decode_slice(builder, layout, columns, scales, codes, groups, values[1])):
            store_vector(builder, advance(builder, values[2], k, columns), line)

    return types.void(panel, types.int64, out, width, kind), emit


@intrinsic(prefer_literal=True)
def _slab_on_stack(typing_context: Any, columns: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slab = cgutils.alloca_once(builder, ir.ArrayType(FLOAT, SLAB_LINES * columns.literal_value))
        slab.align = CACHE_LINE
        return builder.bitcast(slab, FLOAT.as_pointer())

    return numba_type(Floats)(columns), emit


def decoding_tile(rows: int, tile_rows: int, columns: int, layout: int) -> Callable[..., int]:
    """Add `rows` rows times one whole panel to `out`."""

    def decode_and_add(panel: int, x: Floats, slices: int, out: Floats) -> int:
        _add_decoded(read_job(panel, Panel), x, slices, out, rows, tile_rows, columns, layout)
        return 0

    return decode_and_add


def slab_decoder(columns: int, layout: int) -> Callable[..., int]:
    """Decode `slices` slices of a panel, from the `first`, into `[lines, columns]`."""

    def decode(address: int, first: int, slices: int, slab: Floats) -> int:
        panel = read_job(address, Panel)
        for index in range(slices):
            _store_slice(panel, first + index, slab + index * LANES * columns, columns, layout)
        return 0

    return decode


def slab_tile(rows: int, tile_rows: int, columns: int) -> Callable[..., int]:
    """Add `rows` rows times a slab to `out`, while prefetching from `ahead` in steps of `step` bytes."""

    def add_slab(x: Floats, slices: int, slab: Floats, out: Floats, ahead: Bytes, step: int) -> int:
        _add_slab((x, slices, slab, out, ahead, step), rows, tile_rows, columns)
        return 0

    return add_slab


def block_product(tile_rows: int, columns: int) -> Callable[..., int]:
    """Multiply `rows` rows, packed in full tiles, by two panels, into `[rows, 2 * columns]`.

    The panels' `Panel`s are at `panels` and `distance` bytes after it. `tiles` are the `slab_tile`s.
    """
    decoding_rows = most_decoding_rows(tile_rows)

    def multiply_panels(
        x: Floats, rows: int, depth: int, panels: Bytes, distance: int, sums: Floats, tiles: Int64s
    ) -> int:
        slab, row_tiles = _slab_on_stack(columns), (rows + tile_rows - 1) // tile_rows
        for at in range(0, rows * 2 * columns, LANES):
            store(sums + at, splat(0.0))
        for half in range(2):
            address, out = address_of(panels) + half * distance, sums + half * columns
            panel = read_job(address, Panel)
            if rows <= decoding_rows:
                call(panel.kernels[rows], (address, x, depth // LANES, out))
                continue
            step = panel.slice_bytes // (row_tiles * SLAB_PREFETCHES) + 1
            for start in range(0, depth, SLAB_LINES):
                slices = min(SLAB_LINES, depth - start) // LANES
                call(panel.kernels[0], (address, start // LANES, slices, slab))
                ahead = panel.codes + (start + SLAB_LINES) // LANES * panel.slice_bytes
                for first in range(0, rows, tile_rows):
                    left, target = x + (first * depth + start * tile_rows), out + first * 2 * columns
                    call(tiles[min(tile_rows, rows - first)], (left, slices, slab, target, ahead, step))
                    ahead = ahead + slices * SLAB_PREFETCHES * step
        return 0

    return multiply_panels


def row_reader(columns: int) -> Callable[..., int]:
    """Decode the matrix's rows at `indices` into `[count, inputs]`."""
    panel_bytes = 8 * len(Panel._fields)

    def read_rows(panels: int, indices: Int64s, count: int, inputs: int, out: Floats) -> int:
        slab = _slab_on_stack(columns)
        for row in range(count):
            address, column = panels + indices[row] // columns * panel_bytes, indices[row] % columns
            for start in range(0, inputs, LANES):
                call(read_job(address, Panel).kernels[0], (address, start // LANES, 1, slab))
                for k in range(min(LANES, inputs - start)):
                    out[row * inputs + start + k] = slab[k * columns + column]
        return 0

    return read_rows
