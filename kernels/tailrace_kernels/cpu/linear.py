"""The matrix product, with a norm fused into its input and bias and activation into its output."""

from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Bytes, Floats, Int64s, call, is_null, prefetch
from tailrace_kernels.cpu.rowwise import add_and_rms_factor
from tailrace_kernels.cpu.vectors import (
    LANES,
    NO_GELU,
    Vector,
    gelu,
    load,
    load_some,
    silu,
    store,
    store_some,
)

ROW_BLOCK_BYTES = 256 << 10  # This much packed input stays in the L2 cache while the weights stream past.
MIN_BLOCK_TILES = 8
STREAM_AHEAD_BYTES = 768


class LinearJob(NamedTuple):
    x: Floats
    residual: Floats  # or null
    norm_weight: Floats  # or null
    epsilon: float
    bias: Floats  # or null
    out: Floats
    rows: int
    width: int  # of `out`
    gated: int
    gelu: int
    block_rows: int
    scratch: Floats  # a row block's sums for each thread
    packed_x: Floats  # [tiles, depth / 16, tile_rows, 16]
    weights: Bytes
    output_scales: Floats  # or null
    inputs: int
    depth: int
    panel_bytes: int
    tile_rows: int
    columns: int
    pieces: int
    products: Int64s  # a `block_product` and its tiles, or 0 and the `product_tile` for each number of rows


def rows_per_block(rows: int, depth: int, tile_rows: int, threads: int) -> int:
    """The height of a row block: whole tiles, split evenly among the fewest blocks that each fit in L2.

    With enough rows each thread gets blocks of its own, so its rows stay in its cache from kernel to kernel.
    """
    tiles = -(-rows // tile_rows)
    blocks = -(-tiles // max(MIN_BLOCK_TILES, ROW_BLOCK_BYTES // (4 * depth * tile_rows)))
    if tiles >= threads * MIN_BLOCK_TILES:
        blocks = -(-blocks // threads) * threads
    return -(-tiles // blocks) * tile_rows


def piece_count(rows: int, tile_rows: int, tasks: int, threads: int) -> int:
    """The number of tasks into which each of `tasks` is cut by rows, so that the threads end together."""
    return 2 if rows > tile_rows and tasks % threads else 1


@inlined
def tiles_of_piece(task: int, pieces: int, tiles: int) -> tuple[int, int]:
    piece = task % pieces
    return tiles * piece // pieces, tiles * (piece + 1) // pieces


@inlined
def prefetch_results(out: Floats, rows: int, stride: int, columns: int) -> None:
    """A store that missed the cache would hold up those of the next tile."""
    for row in range(rows):
        for at in range(0, columns, LANES):
            prefetch(out + (row * stride + at))


def pack_input(address: int, task: int, thread: int) -> int:
    """Pack one tile of input rows, applying any norm exactly as `rowwise.normalize` does."""
    job = read_job(address, LinearJob)
    first = task * job.tile_rows
    for row in range(first, min(job.rows, first + job.tile_rows)):
        source, factor = job.x + row * job.inputs, 1.0
        if not is_null(job.norm_weight):
            residual = job.residual + row * job.inputs
            source, factor = residual, add_and_rms_factor(source, residual, job.inputs, job.epsilon)
        packed = job.packed_x + (first * job.depth + (row - first) * LANES)
        for at in range(0, job.inputs, LANES):
            values = load_some(source + at, job.inputs - at, 0.0)
            if not is_null(job.norm_weight):
                values = values * factor * load_some(job.norm_weight + at, job.inputs - at, 0.0)
            store(packed + at * job.tile_rows, values)
    return 0


@inlined
def scale_and_bias(sums: Floats, scales: Floats, bias: Floats, column: int, count: int) -> Vector:
    values = load(sums)
    if not is_null(scales):
        values = values * load(scales + column)
    if not is_null(bias):
        values = values + load_some(bias + column, count, 0.0)
    return values


def multiply(address: int, task: int, thread: int) -> int:
    """Multiply one row block by two panels: neighbours or, if gated, a gate panel and its up panel."""
    job = read_job(address, LinearJob)
    span = job.columns if job.gated else 2 * job.columns
    spans = (job.width + span - 1) // span
    block, index = divmod(task // job.pieces, spans)
    span_bytes = job.panel_bytes if job.gated else 2 * job.panel_bytes
    weights = job.weights + index * span_bytes
    second_panel = spans * job.panel_bytes if job.gated else job.panel_bytes

    start = block * job.block_rows
    height = min(job.block_rows, job.rows - start)
    tiles = (height + job.tile_rows - 1) // job.tile_rows
    # Each tile prefetches a share of the next task's panels. A product of very few rows is bound by memory,
    # so it only prefetches a little way ahead in its own panels.
    is_short = 3 * job.rows <= job.tile_rows
    upcoming = weights + STREAM_AHEAD_BYTES if is_short else job.weights + (index + 1) % spans * span_bytes
    share = job.panel_bytes // tiles
    sums, by_block = job.scratch + thread * job.block_rows * 2 * job.columns, job.products[0]
    if by_block:
        x = job.packed_x + start * job.depth
        call(by_block, (x, height, job.depth, weights, second_panel, sums, job.products))
    first_tile, end_tile = tiles_of_piece(task, job.pieces, tiles)
    for tile in range(first_tile, end_tile):
        first = start + tile * job.tile_rows
        rows = min(job.tile_rows, job.rows - first)
        if not by_block:
            prefetch_results(job.out + (first * job.width + index * span), rows, job.width, span)
            x, ahead = job.packed_x + first * job.depth, upcoming + tile * share
            call(job.products[rows], (x, job.depth, weights, second_panel, sums, ahead, share))
        elif tile:
            sums = sums + job.tile_rows * 2 * job.columns
        for column in range(index * span, min(job.width, (index + 1) * span), LANES):
            count = job.width - column
            for row in range(rows):
                source = sums + (row * 2 * job.columns + column - index * span)
                values = scale_and_bias(source, job.output_scales, job.bias, column, count)
                if job.gated:
                    up = scale_and_bias(
                        source + job.columns, job.output_scales, job.bias, job.width + column, count
                    )
                    values = silu(values) * up
                elif job.gelu != NO_GELU:
                    values = gelu(values, job.gelu)
                store_some(job.out + ((first + row) * job.width + column), count, values)
    return 0
