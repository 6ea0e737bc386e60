"""Rounds floats to the codes of `integer_formats`: a product's inputs as it runs, and weights at load."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.integer_formats import (
    CUBIC4,
    CUBIC_CURVE,
    CUBIC_SLOPE,
    EIGHT_BITS,
    FOUR_BITS,
    TRAILER_BYTES,
    ZERO_POINTS,
)
from tailrace_kernels.cpu.pointers import BYTE, INT32, Bytes, Floats, Int32s, call_llvm, intrinsic, is_null
from tailrace_kernels.cpu.tiles import SQUARE, transpose_square
from tailrace_kernels.cpu.vectors import (
    LANES,
    VECTOR,
    Vector,
    broadcast,
    fma,
    lane_max,
    lane_sum,
    load,
    load_some,
    load_vector,
    maximum,
    splat,
    store,
    store_vector,
    where,
)

ROUNDER = 1.5 * 2**23  # Adding it to a small float32 leaves the nearest integer in the low bits.
SMALLEST = 2.0**-80  # A group's largest size is taken to be at least this, so that its inverse is finite.
TRAILER_WORDS = TRAILER_BYTES // 4
_WORDS = ir.VectorType(INT32, LANES)


@intrinsic
def _size(typing_context: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.fabs.v{LANES}f32", VECTOR.llvm, list(values))

    return VECTOR(vector), emit


@intrinsic
def _store_low_bytes(typing_context: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        low = builder.trunc(builder.bitcast(values[1], _WORDS), ir.VectorType(BYTE, LANES))
        store_vector(builder, values[0], low)

    return types.void(pointer, vector), emit


@intrinsic
def _store_int32(typing_context: Any, pointer: Any, number: Any) -> Any:
    """Store a float32 as an integer. NaN becomes 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        whole = call_llvm(builder, "llvm.fptosi.sat.i32.f32", INT32, [values[1]])
        builder.store(whole, builder.bitcast(values[0], INT32.as_pointer()))

    return types.void(pointer, types.float32), emit


@intrinsic
def _set_code(typing_context: Any, line: Any, vector: Any, shift: Any) -> Any:
    """Put each lane's low byte into its word of a line, `shift` bits up. A shift of 0 starts the line."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        codes = builder.and_(builder.bitcast(values[1], _WORDS), _WORDS([255] * LANES))
        shift = builder.trunc(values[2], INT32)
        is_first = builder.icmp_signed("==", shift, INT32(0))
        earlier = builder.select(is_first, _WORDS(None), load_vector(builder, values[0], INT32, LANES))
        store_vector(builder, values[0], builder.or_(earlier, builder.shl(codes, broadcast(builder, shift))))

    return types.void(line, vector, types.int64), emit


@inlined
def _round_group(x: Floats, count: int, group: int, offset_factor: int, out: Floats) -> None:
    sizes = splat(SMALLEST)
    for at in range(0, group, LANES):
        sizes = maximum(_size(load_some(x + at, count - at, 0.0)), sizes)
    largest = lane_max(sizes)
    inverse, sums = np.float32(127) / largest, splat(0.0)
    for at in range(0, group, LANES):
        shifted = load_some(x + at, count - at, 0.0) * inverse + ROUNDER
        _store_low_bytes(out + at // 4, shifted)
        sums = sums + (shifted - ROUNDER)
    # A NaN or an infinity makes the sum NaN. The scale then carries that to every output of the row.
    total = lane_sum(sums)
    out[group // 4] = largest * np.float32(1 / 127) + total * np.float32(0)
    _store_int32(out + (group // 4 + 1), total * np.float32(offset_factor))


@inlined
def round_row(
    x: Floats, inputs: int, group: int, offset_factor: int, tile: Floats, row: int, rows: int
) -> None:
    """Round `x` into one row of a tile of `rows`."""
    words = group // 4 + TRAILER_WORDS
    out = tile + row * words
    for at in range(0, inputs, group):
        # Constant sizes let the usual groups be unrolled.
        if group == 64 and at + 64 <= inputs:
            _round_group(x + at, 64, 64, offset_factor, out)
        elif group == 32 and at + 32 <= inputs:
            _round_group(x + at, 32, 32, offset_factor, out)
        else:
            _round_group(x + at, inputs - at, group, offset_factor, out)
        out = out + rows * words


@inlined
def in_order(x: Floats, order: Int32s, inputs: int, scratch: Floats) -> Floats:
    """The inputs in the order of a matrix's columns."""
    if is_null(order):
        return x
    for at in range(inputs):
        scratch[at] = x[order[at]]
    return scratch


class WeightJob(NamedTuple):
    """A task rounds 16 rows of `weights`. It turns them on their side, so that each is one lane."""

    weights: Floats  # [rows, depth]
    depth: int
    panels: Bytes
    panel_bytes: int
    columns: int
    output_scales: Floats
    scratch: Floats  # [threads, depth + 16, 16]


@inlined
def _transposed(job: WeightJob, task: int, thread: int) -> tuple[Floats, Vector, Bytes, int]:
    """The task's weights as `[depth, 16]`, each row's largest size, and their panel and first column."""
    square = job.scratch + thread * (job.depth + LANES) * LANES
    weights = square + SQUARE
    for at in range(0, job.depth, LANES):
        for row in range(LANES):
            store(square + row * LANES, load(job.weights + ((task * LANES + row) * job.depth + at)))
        transpose_square(square, weights + at * LANES)
    largest, broken = splat(SMALLEST), splat(0.0)
    for at in range(job.depth):
        values = load(weights + at * LANES)
        largest, broken = maximum(_size(values), largest), fma(values, 0.0, broken)
    panel, column = divmod(task * LANES, job.columns)
    return weights, largest + broken, job.panels + panel * job.panel_bytes, column


def round_to_eight_bits(address: int, task: int, thread: int) -> int:
    job = read_job(address, WeightJob)
    weights, largest, panel, column = _transposed(job, task, thread)
    store(job.output_scales + task * LANES, largest / 127.0)
    inverse = splat(127.0) / largest
    for at in range(job.depth):
        codes = load(weights + at * LANES) * inverse + (ROUNDER + 128)
        _set_code(panel + 4 * (at // 4 * job.columns + column), codes, at % 4 * 8)
    return 0


GROUP, CODE_BYTES, GROUP_BYTES = FOUR_BITS.group, FOUR_BITS.code_bytes, FOUR_BITS.group_bytes
LOWEST_LEVEL = -float(ZERO_POINTS[CUBIC4])
HIGHEST_LEVEL = 7 * (CUBIC_SLOPE + CUBIC_CURVE * 7**2)
USUAL_SCALE = 112.0  # of the group with a row's largest weight, which leaves the search room below 127
TRIALS, FIRST_TRIAL, TRIAL_SPACING = 10, 0.85, 0.03


@inlined
def _clamp(values: Vector, lowest: float, highest: float) -> Vector:
    values = maximum(values, lowest)
    return where(values < highest, values, highest)


@inlined
def _nearest_step(values: Vector) -> Vector:
    """The step, from -8 to 7, whose level is nearest to each value, by a fit of the cubic's inverse."""
    values = _clamp(values, LOWEST_LEVEL, HIGHEST_LEVEL)
    squares = values * values
    return fma(fma(fma(squares, 1.9174e-9, -1.8009e-5), squares, 0.1598), values, ROUNDER) - ROUNDER


@inlined
def _best_scale(weights: Floats) -> Vector:
    """Of a few whole scales that put a group's peak near the lowest level, the one with least error."""
    peak = splat(SMALLEST)
    for at in range(GROUP):
        values = load(weights + at * LANES)
        peak = where(_size(values) > _size(peak), values, peak)
    best, least = splat(1.0), splat(np.inf)
    for trial in range(TRIALS):
        inverse = splat(LOWEST_LEVEL * (FIRST_TRIAL + trial * TRIAL_SPACING)) / peak
        products, squares = splat(0.0), splat(SMALLEST)
        for at in range(GROUP):
            values = load(weights + at * LANES)
            step = _nearest_step(values * inverse)
            level = fma(fma(step * step, CUBIC_CURVE, CUBIC_SLOPE), step, ROUNDER) - ROUNDER
            products, squares = fma(level, values, products), fma(level, level, squares)
        scale = _clamp(products / squares, -127.0, 127.0) + ROUNDER - ROUNDER
        scale = where(_size(scale) < 1.0, 1.0, scale)
        error = scale * (
            scale * squares - products * 2.0
        )  # less the weights' squares, which all trials share
        best, least = where(error < least, scale, best), where(error < least, error, least)
    return best


def round_to_four_bits(address: int, task: int, thread: int) -> int:
    job = read_job(address, WeightJob)
    weights, largest, panel, column = _transposed(job, task, thread)
    unit = largest / (-LOWEST_LEVEL * USUAL_SCALE)
    store(job.output_scales + task * LANES, unit)
    per_unit = splat(1.0) / unit
    for _ in range(job.depth // GROUP):
        for at in range(GROUP):
            store(weights + at * LANES, load(weights + at * LANES) * per_unit)
        scale = _best_scale(weights)
        _store_low_bytes(panel + (CODE_BYTES * job.columns + column), scale + ROUNDER)
        inverse = splat(1.0) / scale
        for at in range(GROUP):
            codes = _nearest_step(load(weights + at * LANES) * inverse) + (ROUNDER + 8)
            _set_code(panel + 4 * (at // 8 * job.columns + column), codes, at % 4 * 8 + at // 4 % 2 * 4)
        weights, panel = weights + GROUP * LANES, panel + GROUP_BYTES * job.columns
    return 0


WEIGHT_ROUNDERS = {EIGHT_BITS: round_to_eight_bits, FOUR_BITS: round_to_four_bits}
