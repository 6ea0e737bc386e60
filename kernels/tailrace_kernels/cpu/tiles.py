"""The inner loop of the matrix product: a tile of sums, held in registers.

Each sum adds its terms in one fixed order, whatever the tile's shape. That is what makes the back end
batch-invariant. The left operand is always laid out `[depth / 16, rows, 16]`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tailrace_kernels.cpu.machine import WIDE_TILE
from tailrace_kernels.cpu.pointers import (
    BYTE,
    INT32,
    INT64,
    Bytes,
    Floats,
    intrinsic,
    numba_types,
    prefetch,
    prefetch_near,
)
from tailrace_kernels.cpu.vectors import (
    FLOAT,
    LANES,
    VectorType,
    broadcast,
    load_vector,
    multiply_add,
    shuffle,
    store_vector,
)
from tailrace_kernels.cpu.weights import BFLOAT16, FLOAT16, FORMATS, INT8

CACHE_LINE = 64
SQUARE = LANES * LANES
MOST_STREAMS = 8
NEAR_BYTES = 1024


def _tile_type(rows: Any, columns: Any) -> Any:
    return numba_types.UniTuple(VectorType(FLOAT, columns.literal_value), rows.literal_value)


@intrinsic(prefer_literal=True)
def _zero_tile(typing_context: Any, rows: Any, columns: Any) -> Any:
    tile = _tile_type(rows, columns)
    return tile(rows, columns), lambda context, builder, signature, values: context.get_constant_null(tile)


@intrinsic
def _store_tile(typing_context: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for row, sums in enumerate(cgutils.unpack_tuple(builder, values[2])):
            store_vector(builder, builder.gep(values[0], [builder.mul(values[1], INT64(row))]), sums)

    return types.void(pointer, types.int64, tile), emit


@intrinsic
def _add_outer_product(typing_context: Any, tile: Any, left: Any, right: Any) -> Any:
    """`tile[row] + left[row * 16] * right` for each row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = []
        for row, sums in enumerate(cgutils.unpack_tuple(builder, values[0])):
            factor = builder.load(builder.gep(values[1], [INT64(row * LANES)]))
            rows.append(multiply_add(builder, broadcast(builder, factor, sums.type.count), values[2], sums))
        return cgutils.pack_array(builder, rows)

    return tile(tile, left, right), emit


@intrinsic
def transpose_square(typing_context: Any, source: Any, target: Any) -> Any:
    """Interleaving the first eight rows with the last eight, four times over, transposes 16 by 16."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        sources, targets = ([builder.gep(at, [INT64(n * LANES)]) for n in range(LANES)] for at in values)
        rows, half = [load_vector(builder, pointer, FLOAT, LANES) for pointer in sources], LANES // 2
        orders = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(4):
            rows = [shuffle(builder, rows[n], rows[n + half], order) for n in range(half) for order in orders]
        for pointer, row in zip(targets, rows, strict=True):
            store_vector(builder, pointer, row)

    return types.void(source, target), emit


def _widen(builder: Any, pointer: Any, weight_format: int, columns: int) -> Any:
    floats = ir.VectorType(FLOAT, columns)
    if weight_format == BFLOAT16:
        pairs = load_vector(builder, pointer, INT32, columns // 2)
        low = builder.shl(pairs, broadcast(builder, INT32(16), columns // 2))
        high = builder.and_(pairs, broadcast(builder, INT32(-65536), columns // 2))
        return builder.bitcast(shuffle(builder, low, high, range(columns)), floats)
    if weight_format == FLOAT16:
        return builder.fpext(load_vector(builder, pointer, ir.HalfType(), columns), floats)
    if weight_format == INT8:
        return builder.sitofp(load_vector(builder, pointer, BYTE, columns), floats)
    return load_vector(builder, pointer, FLOAT, columns)


@intrinsic(prefer_literal=True)
def _load_weights(
    typing_context: Any, pointer: Any, panel_bytes: Any, weight_format: Any, columns: Any, panels: Any
) -> Any:
    """One line of one panel, or of two side by side, as float32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _widen(builder, values[0], weight_format.literal_value, columns.literal_value)
        if panels.literal_value == 1:
            return first
        other = builder.gep(values[0], [values[1]])
        second = _widen(builder, other, weight_format.literal_value, columns.literal_value)
        return shuffle(builder, first, second, range(2 * columns.literal_value))

    result = VectorType(FLOAT, panels.literal_value * columns.literal_value)
    return result(pointer, types.int64, weight_format, columns, panels), emit


def product_tile(rows: int, tile_rows: int, columns: int, weight_format: int) -> Callable[..., int]:
    """Multiply `rows` rows by two panels, into `[rows, 2 * columns]`.

    It also prefetches `ahead_bytes` of each of two panels at `ahead`, so that memory and arithmetic overlap.
    """
    # A few rows need both panels' sums to hide FMA latency. More would leave no registers for the weights.
    together = 2 if 3 * rows <= tile_rows else 1
    width = together * columns
    line_bytes = columns * next(dtype.itemsize for dtype, code in FORMATS.items() if code == weight_format)
    # A short tile waits on memory, which does better with a steady trickle of prefetches than with bursts.
    run = LANES if rows == tile_rows else max(1, CACHE_LINE // line_bytes)
    prefetches = together * run * line_bytes // CACHE_LINE
    # Memory serves several sequential streams faster than one, which matters until the arithmetic hides it.
    # Even streams divide the first panel, and odd streams the second.
    is_medium = together == 1 and 3 * rows <= 2 * tile_rows
    streams = min(MOST_STREAMS, LANES * line_bytes // CACHE_LINE) if is_medium else together
    # A full wide tile reads its operands from the L2 cache faster than the processor fetches them unasked.
    near_lines = line_bytes // CACHE_LINE if (rows, columns) == WIDE_TILE else 0

    def product(
        x: Floats, depth: int, weights: Bytes, panel_bytes: int, out: Floats, ahead: Bytes, ahead_bytes: int
    ) -> int:
        step = ahead_bytes * CACHE_LINE // (depth * line_bytes)
        upcoming, stream_bytes = ahead, 2 * ahead_bytes // streams
        for panel in range(2 // together):
            sums = _zero_tile(rows, width)
            left, right = x, weights + panel * panel_bytes
            if streams == 1:
                upcoming = ahead + panel * panel_bytes
            for _ in range(depth // LANES):
                for index in range(LANES // run):
                    for turn in range(prefetches):
                        stream = (index * prefetches + turn) % streams
                        prefetch(upcoming + (stream % 2 * panel_bytes + stream // 2 * stream_bytes))
                        if stream == streams - 1:
                            upcoming = upcoming + step
                    for k in range(run):
                        for each in range(near_lines):
                            prefetch_near(right + (k * line_bytes + each * CACHE_LINE + NEAR_BYTES))
                        if near_lines > 1 and k < rows:
                            prefetch_near(left + (tile_rows + k) * LANES)
                        line = _load_weights(
                            right + k * line_bytes, panel_bytes, weight_format, columns, together
                        )
                        sums = _add_outer_product(sums, left + (index * run + k), line)
                    right = right + run * line_bytes
                left = left + tile_rows * LANES
            _store_tile(out + panel * columns, 2 * columns, sums)
        return 0

    return product
