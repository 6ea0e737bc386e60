"""Grouped matrix products: each row is multiplied by the matrix of its own expert.

A pair is one token with one of its experts, and is numbered `token * top_k + place`. The pairs are sorted by
expert and cut into blocks, each of one expert. A task multiplies one block by two panels of that expert.
"""

from typing import NamedTuple

from tailrace_kernels.cpu import integer_linear
from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.integer_rounding import in_order, round_row
from tailrace_kernels.cpu.linear import MIN_BLOCK_TILES, STREAM_AHEAD_BYTES, scale_and_bias
from tailrace_kernels.cpu.pointers import Bytes, Floats, Int32s, Int64s, address_of, call
from tailrace_kernels.cpu.thread_pool import REFUSED, SPACING
from tailrace_kernels.cpu.vectors import (
    LANES,
    TANH_GELU,
    Vector,
    gelu,
    load_some,
    sigmoid,
    silu,
    splat,
    store,
    store_some,
    where,
)

IDENTITY, SILU, GELU_TANH, RELU2, CLAMPED_SWIGLU = range(5)
BLOCK_TILES = MIN_BLOCK_TILES


class Halves(NamedTuple):
    """One expert's matrix as two runs of panels: the gate's and the up's, or else its own two halves."""

    first: Bytes
    distance: int  # in bytes, from the first half to the second
    panel_bytes: int
    products: Int64s  # as in `LinearJob`
    first_scales: Floats  # or null, as are the other pointers
    second_scales: Floats
    first_bias: Floats
    second_bias: Floats
    input_order: Int32s  # This and the rest are for integer products, as in `IntegerJob`.
    group: int
    offset_factor: int
    depth: int


HALVES_WORDS = len(Halves._fields)
BLOCK_WORDS = 3  # the expert, the place of its first pair in `order`, and the number of pairs


class SortJob(NamedTuple):
    chosen: Int32s
    pairs: int
    experts: int
    tile_rows: int
    cursors: Int64s  # [experts]
    order: Int64s  # [pairs]
    block_count: Int64s
    blocks: Int64s  # [at most pairs, BLOCK_WORDS]


def sort_pairs(address: int, task: int, thread: int) -> int:
    """A counting sort. An expert with too many pairs for the cache gets several blocks of equal size."""
    job = read_job(address, SortJob)
    for expert in range(job.experts):
        job.cursors[expert] = 0
    for pair in range(job.pairs):
        if not 0 <= job.chosen[pair] < job.experts:
            return REFUSED
        job.cursors[job.chosen[pair]] += 1
    start = count = 0
    for expert in range(job.experts):
        rows, job.cursors[expert] = job.cursors[expert], start
        if rows:
            for left in range((rows - 1) // (BLOCK_TILES * job.tile_rows) + 1, 0, -1):
                block, height = job.blocks + count * BLOCK_WORDS, rows // left
                block[0], block[1], block[2] = expert, start, height
                start, rows, count = start + height, rows - height, count + 1
    job.block_count[0] = count
    for pair in range(job.pairs):
        job.order[job.cursors[job.chosen[pair]]] = pair
        job.cursors[job.chosen[pair]] += 1
    return 0


class ProductJob(NamedTuple):
    x: Floats
    stride: int
    pairs_per_row: int  # of `x`
    inputs: int
    depth: int
    out: Floats  # [pairs, width]
    width: int
    spans: int  # the panels in each half
    gated: int
    activation: int
    alpha: float
    limit: float
    halves: Int64s  # [experts, HALVES_WORDS]
    order: Int64s
    block_count: Int64s
    blocks: Int64s
    tile_rows: int
    columns: int
    threads: int
    last_tasks: Int64s  # [threads, SPACING]
    scratch: Floats  # for each thread, a block's sums and then its packed input
    scratch_floats: int


def plan_product(address: int, task: int, thread: int) -> int:
    job = read_job(address, ProductJob)
    for each in range(job.threads):
        job.last_tasks[each * SPACING] = -1
    tasks: int = job.block_count[0] * job.spans
    return tasks


@inlined
def _halves_of(job: ProductJob, block: int) -> Halves:
    halves: Halves = read_job(address_of(job.halves + job.blocks[block * BLOCK_WORDS] * HALVES_WORDS), Halves)
    return halves


@inlined
def _pack_tile(job: ProductJob, pairs: Int64s, rows: int, packed: Floats) -> None:
    for row in range(rows):
        source = job.x + pairs[row] // job.pairs_per_row * job.stride
        for at in range(0, job.inputs, LANES):
            store(packed + (at * job.tile_rows + row * LANES), load_some(source + at, job.inputs - at, 0.0))


@inlined
def _activate(job: ProductJob, x: Vector) -> Vector:
    if job.activation == SILU:
        return silu(x)
    if job.activation == GELU_TANH:
        return gelu(x, TANH_GELU)
    if job.activation == RELU2:
        return where(x < 0.0, 0.0, x * x)
    if job.activation == CLAMPED_SWIGLU:
        clamped = where(x > job.limit, job.limit, x)
        return clamped * sigmoid(clamped * job.alpha)
    return x


@inlined
def _store_row(job: ProductJob, halves: Halves, sums: Floats, start: int, out: Floats) -> None:
    """Store one row's sums from the panels that begin at column `start` of each half."""
    for column in range(start, min(job.width, start + job.columns), LANES):
        source, count = sums + (column - start), job.width - column
        values = _activate(job, scale_and_bias(source, halves.first_scales, halves.first_bias, column, count))
        shift = 0 if job.gated else job.spans * job.columns
        if count > shift:
            second = scale_and_bias(
                source + job.columns, halves.second_scales, halves.second_bias, column, count - shift
            )
            if not job.gated:
                store_some(out + (shift + column), count - shift, _activate(job, second))
            elif job.activation == CLAMPED_SWIGLU:
                second = where(second > job.limit, job.limit, where(second < -job.limit, -job.limit, second))
                values = values * (second + 1.0)
            else:
                values = values * second
        store_some(out + column, count, values)


@inlined
def _take_task(job: ProductJob, task: int, thread: int) -> tuple[bool, Bytes]:
    """Whether this thread has already packed the task's block, and the weights of its likely next task.

    A thread's tasks are neighbours, so it packs a block once. It goes backwards while it steals.
    """
    last, job.last_tasks[thread * SPACING] = job.last_tasks[thread * SPACING], task
    following = max(task - 1, 0) if last > task else min(task + 1, job.block_count[0] * job.spans - 1)
    ahead = _halves_of(job, following // job.spans)
    is_packed = last >= 0 and last // job.spans == task // job.spans
    return is_packed, ahead.first + following % job.spans * ahead.panel_bytes


def multiply_block(address: int, task: int, thread: int) -> int:
    job = read_job(address, ProductJob)
    block, span = divmod(task, job.spans)
    pairs, height = job.order + job.blocks[block * BLOCK_WORDS + 1], job.blocks[block * BLOCK_WORDS + 2]
    halves = _halves_of(job, block)
    weights = halves.first + span * halves.panel_bytes
    sums = job.scratch + thread * job.scratch_floats
    packed = sums + BLOCK_TILES * job.tile_rows * 2 * job.columns

    is_packed, upcoming = _take_task(job, task, thread)
    if halves.products[0]:
        for first in range(0, 0 if is_packed else height, job.tile_rows):
            _pack_tile(job, pairs + first, min(job.tile_rows, height - first), packed + first * job.depth)
        call(halves.products[0], (packed, height, job.depth, weights, halves.distance, sums, halves.products))
        for row in range(height):
            out = job.out + pairs[row] * job.width
            _store_row(job, halves, sums + row * 2 * job.columns, span * job.columns, out)
        return 0

    if 3 * height <= job.tile_rows:  # As in `linear.multiply`, few rows prefetch in their own panels.
        upcoming = weights + STREAM_AHEAD_BYTES

    # The tiles are of equal height, so that each has as long as the others to prefetch its share.
    tiles = (height + job.tile_rows - 1) // job.tile_rows
    share, start = halves.panel_bytes // tiles, span * job.columns
    for tile in range(tiles):
        rows, x = height // (tiles - tile), packed + tile * job.tile_rows * job.depth
        if not is_packed:
            _pack_tile(job, pairs, rows, x)
        call(halves.products[rows], (x, job.depth, weights, halves.distance, sums, upcoming, share))
        for row in range(rows):
            _store_row(job, halves, sums + row * 2 * job.columns, start, job.out + pairs[row] * job.width)
        pairs, height, upcoming = pairs + rows, height - rows, upcoming + share
    return 0


def multiply_rounded_block(address: int, task: int, thread: int) -> int:
    """`multiply_block` for integer weights."""
    job = read_job(address, ProductJob)
    block, span = divmod(task, job.spans)
    pairs, height = job.order + job.blocks[block * BLOCK_WORDS + 1], job.blocks[block * BLOCK_WORDS + 2]
    halves = _halves_of(job, block)
    weights = halves.first + span * halves.panel_bytes
    sums = job.scratch + thread * job.scratch_floats
    rounded = sums + job.tile_rows * 2 * job.columns
    reordered = sums + (job.scratch_floats - job.inputs)
    is_rounded, upcoming = _take_task(job, task, thread)
    if 3 * height <= job.tile_rows:
        upcoming = weights + integer_linear.STREAM_AHEAD_BYTES
    tiles = (height + job.tile_rows - 1) // job.tile_rows
    share = halves.panel_bytes // tiles
    for tile in range(tiles):
        rows, x = height // (tiles - tile), rounded + tile * job.tile_rows * halves.depth
        for row in range(0 if is_rounded else rows):
            source = job.x + pairs[row] // job.pairs_per_row * job.stride
            source = in_order(source, halves.input_order, job.inputs, reordered)
            round_row(source, job.inputs, halves.group, halves.offset_factor, x, row, job.tile_rows)
        call(halves.products[rows], (x, halves.depth, weights, halves.distance, sums, upcoming, share))
        for row in range(rows):
            out = job.out + pairs[row] * job.width
            _store_row(job, halves, sums + row * 2 * job.columns, span * job.columns, out)
        pairs, height, upcoming = pairs + rows, height - rows, upcoming + share
    return 0


class SumJob(NamedTuple):
    outputs: Floats  # [tokens, top_k, width]
    weights: Floats
    top_k: int
    width: int
    out: Floats


def sum_experts(address: int, token: int, thread: int) -> int:
    job = read_job(address, SumJob)
    for at in range(0, job.width, LANES):
        total, left = splat(0.0), job.width - at
        for pair in range(token * job.top_k, (token + 1) * job.top_k):
            total = total + load_some(job.outputs + (pair * job.width + at), left, 0.0) * job.weights[pair]
        store_some(job.out + (token * job.width + at), left, total)
    return 0
