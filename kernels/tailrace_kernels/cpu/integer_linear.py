"""The integer product, which fuses a norm and rounding on the way in, and bias and activation after."""

from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.integer_rounding import in_order, round_row
from tailrace_kernels.cpu.linear import prefetch_results, tiles_of_piece
from tailrace_kernels.cpu.pointers import Bytes, Floats, Int32s, Int64s, call, is_null, prefetch
from tailrace_kernels.cpu.rowwise import ROWS_PER_TASK, add_and_rms_factor
from tailrace_kernels.cpu.vectors import (
    LANES,
    NO_GELU,
    Vector,
    gelu,
    load,
    load_some,
    silu,
    splat,
    store,
    store_some,
)

STREAM_AHEAD_BYTES = 4096


class IntegerJob(NamedTuple):
    x: Floats
    residual: Floats  # or null
    norm_weight: Floats  # or null
    epsilon: float
    order: Int32s  # or null
    bias: Floats  # or null
    out: Floats
    rows: int
    width: int  # of `out`
    gated: int
    gelu: int
    block_rows: int
    scratch: Floats  # for each thread, two rows of inputs or a tile of sums
    scratch_floats: int
    rounded: Floats  # [tiles, tile_rows * depth]
    weights: Bytes
    output_scales: Floats
    inputs: int
    depth: int
    group: int
    offset_factor: int
    panel_bytes: int
    tile_rows: int
    columns: int
    span: int  # the columns of `out` that a task computes: one panel's or two
    pieces: int
    products: Int64s  # the `integer_tile` for each number of rows


def round_input(address: int, task: int, thread: int) -> int:
    """Round a few rows of input, after applying any norm exactly as `rowwise.normalize` does."""
    job = read_job(address, IntegerJob)
    if task == 0:  # The first weights arrive while the input is rounded.
        for at in range(0, STREAM_AHEAD_BYTES, 4 * LANES):
            prefetch(job.weights + at)
    normalized = job.scratch + thread * job.scratch_floats
    reordered = normalized + job.scratch_floats // 2
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        source = job.x + row * job.inputs
        if not is_null(job.norm_weight):
            residual = job.residual + row * job.inputs
            factor = add_and_rms_factor(source, residual, job.inputs, job.epsilon)
            for at in range(0, job.inputs, LANES):
                values = load_some(residual + at, job.inputs - at, 0.0) * factor
                store(normalized + at, values * load_some(job.norm_weight + at, job.inputs - at, 0.0))
            source = normalized
        source = in_order(source, job.order, job.inputs, reordered)
        place = row % job.tile_rows
        tile = job.rounded + (row - place) * job.depth
        round_row(source, job.inputs, job.group, job.offset_factor, tile, place, job.tile_rows)
    return 0


@inlined
def _bias(job: IntegerJob, column: int, count: int) -> Vector:
    return splat(-0.0) if is_null(job.bias) else load_some(job.bias + column, count, 0.0)


@inlined
def _store_columns(job: IntegerJob, sums: Floats, rows: int, column: int, out: Floats) -> None:
    count, stride = job.width - column, 2 * job.columns
    scales, bias = load(job.output_scales + column), _bias(job, column, count)
    if job.gated:
        up_scales, up_bias = (
            load(job.output_scales + (job.width + column)),
            _bias(job, job.width + column, count),
        )
        for row in range(rows):
            gate = silu(load(sums + row * stride) * scales + bias)
            store(
                out + row * job.width,
                gate * (load(sums + (row * stride + job.columns)) * up_scales + up_bias),
            )
    elif job.gelu != NO_GELU:
        for row in range(rows):
            store_some(
                out + row * job.width, count, gelu(load(sums + row * stride) * scales + bias, job.gelu)
            )
    else:
        for row in range(rows):
            store_some(out + row * job.width, count, load(sums + row * stride) * scales + bias)


def multiply_rounded(address: int, task: int, thread: int) -> int:
    """Multiply a piece of a row block by one panel, by two neighbours, or by a gate panel and its up."""
    job = read_job(address, IntegerJob)
    spans, span_bytes = (job.width + job.span - 1) // job.span, job.span // job.columns * job.panel_bytes
    block, index = divmod(task // job.pieces, spans)
    weights, left = job.weights + index * span_bytes, index * job.span
    to_second = spans * job.panel_bytes if job.gated else span_bytes - job.panel_bytes
    start = block * job.block_rows
    tiles = (min(job.block_rows, job.rows - start) + job.tile_rows - 1) // job.tile_rows
    # Each tile prefetches a share of the next panels. Very few rows prefetch a little way ahead in their own.
    is_short = 3 * job.rows <= job.tile_rows
    upcoming = weights + STREAM_AHEAD_BYTES if is_short else job.weights + (index + 1) % spans * span_bytes
    for at in range(left, left + job.span, LANES):
        prefetch(job.output_scales + at)
        if job.gated:
            prefetch(job.output_scales + (job.width + at))
    share, sums = job.panel_bytes // tiles, job.scratch + thread * job.scratch_floats
    first_tile, end_tile = tiles_of_piece(task, job.pieces, tiles)
    for tile in range(first_tile, end_tile):
        first = start + tile * job.tile_rows
        rows, x = min(job.tile_rows, job.rows - first), job.rounded + first * job.depth
        out = job.out + (first * job.width + left)
        prefetch_results(out, rows, job.width, job.span)
        call(job.products[rows], (x, job.depth, weights, to_second, sums, upcoming + tile * share, share))
        for at in range(0, min(job.span, job.width - left), LANES):
            _store_columns(job, sums + at, rows, left + at, out + at)
    return 0
