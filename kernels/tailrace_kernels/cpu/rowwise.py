"""Kernels that treat each token alone: copies, norms, activations, rotary embedding and the KV write."""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s, Int64s, call, is_null, null_like
from tailrace_kernels.cpu.thread_pool import REFUSED
from tailrace_kernels.cpu.vectors import (
    EXACT_GELU,
    LANES,
    NO_GELU,
    TANH_GELU,
    Vector,
    first_lanes,
    fma,
    gelu,
    lane_sum,
    load_some,
    sigmoid,
    silu,
    splat,
    store_some,
    tanh,
    where,
)

ROWS_PER_TASK = 4
SILU, RELU2, SIGMOID, TANH, RELU, QUICK_GELU = range(TANH_GELU + 1, TANH_GELU + 7)
ACTIVATIONS = {
    "identity": NO_GELU,
    "gelu": EXACT_GELU,
    "gelu_tanh": TANH_GELU,
    "quick_gelu": QUICK_GELU,
    "silu": SILU,
    "relu": RELU,
    "relu2": RELU2,
    "sigmoid": SIGMOID,
    "tanh": TANH,
}


def task_count(rows: int) -> int:
    return -(-rows // ROWS_PER_TASK)


@inlined
def add_and_rms_factor(x: Floats, residual: Floats, width: int, epsilon: float) -> float:
    """Add `x` to `residual` unless that is null, and return the RMS norm's factor for the sum."""
    squares = splat(0.0)
    for at in range(0, width, LANES):
        values = load_some(x + at, width - at, 0.0)
        if not is_null(residual):
            values = values + load_some(residual + at, width - at, 0.0)
            store_some(residual + at, width - at, values)
        squares = fma(values, values, squares)
    return 1.0 / math.sqrt(lane_sum(squares) / width + epsilon)


@inlined
def _scale(x: Floats, factor: float, weight: Floats, width: int, out: Floats) -> None:
    for at in range(0, width, LANES):
        values = load_some(x + at, width - at, 0.0) * factor
        if not is_null(weight):
            values = values * load_some(weight + at, width - at, 0.0)
        store_some(out + at, width - at, values)


@inlined
def _copy(x: Floats, width: int, out: Floats) -> None:
    for at in range(0, width, LANES):
        store_some(out + at, width - at, load_some(x + at, width - at, 0.0))


class GatherJob(NamedTuple):
    x: Floats
    row_stride: int
    head_stride: int
    column_stride: int
    x_width: int
    columns: Int32s  # or null, for all of them
    out: Floats  # [rows, heads, width]
    rows: int
    heads: int
    width: int


def gather(address: int, task: int, thread: int) -> int:
    job = read_job(address, GatherJob)
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        for head in range(job.heads):
            source = job.x + (row * job.row_stride + head * job.head_stride)
            out = job.out + (row * job.heads + head) * job.width
            if is_null(job.columns) and job.column_stride == 1:
                _copy(source, job.width, out)
                continue
            for at in range(job.width):
                column = at if is_null(job.columns) else job.columns[at]
                if not 0 <= column < job.x_width:
                    return REFUSED
                out[at] = source[column * job.column_stride]
    return 0


class NormJob(NamedTuple):
    x: Floats
    residual: Floats  # or null
    weight: Floats
    bias: Floats  # for a layer norm
    out: Floats
    rows: int
    groups: int  # Each of a row's groups is normalized by itself. A layer norm has one.
    width: int  # of a group
    epsilon: float


def normalize(address: int, task: int, thread: int) -> int:
    job = read_job(address, NormJob)
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        for group in range(job.groups):
            start, weight = (row * job.groups + group) * job.width, job.weight + group * job.width
            residual = job.residual if is_null(job.residual) else job.residual + start
            factor = add_and_rms_factor(job.x + start, residual, job.width, job.epsilon)
            _scale(
                job.x + start if is_null(residual) else residual, factor, weight, job.width, job.out + start
            )
    return 0


def normalize_layer(address: int, task: int, thread: int) -> int:
    """LayerNorm. The variance is summed about the mean, so a large mean loses no precision."""
    job = read_job(address, NormJob)
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        start, total, squares = row * job.width, splat(0.0), splat(0.0)
        for at in range(0, job.width, LANES):
            values = load_some(job.x + (start + at), job.width - at, 0.0)
            if not is_null(job.residual):
                values = values + load_some(job.residual + (start + at), job.width - at, 0.0)
                store_some(job.residual + (start + at), job.width - at, values)
            total = total + values
        source, mean = (job.x if is_null(job.residual) else job.residual) + start, lane_sum(total) / job.width
        for at in range(0, job.width, LANES):
            left = job.width - at
            centred = where(first_lanes(left), load_some(source + at, left, 0.0) - mean, 0.0)
            squares = fma(centred, centred, squares)
        factor = 1.0 / math.sqrt(lane_sum(squares) / job.width + job.epsilon)
        for at in range(0, job.width, LANES):
            left = job.width - at
            values = (load_some(source + at, left, 0.0) - mean) * factor
            values = fma(values, load_some(job.weight + at, left, 0.0), load_some(job.bias + at, left, 0.0))
            store_some(job.out + (start + at), left, values)
    return 0


class ElementwiseJob(NamedTuple):
    x: Floats
    x_stride: int
    broadcast: int  # whether `x` is one column, which serves for all
    kind: int
    other: Floats  # or null, for `constant`
    other_stride: int
    constant: float
    adds: int
    out: Floats
    rows: int
    width: int


@inlined
def activate(x: Vector, kind: int) -> Vector:
    """`kind` is a value of `ACTIVATIONS`."""
    if kind == NO_GELU:
        return x
    if kind == SILU:
        return silu(x)
    if kind == RELU2:
        return where(x < 0.0, 0.0, x * x)
    if kind == SIGMOID:
        return sigmoid(x)
    if kind == RELU:
        return where(x < 0.0, 0.0, x)
    if kind == QUICK_GELU:
        return x * sigmoid(x * 1.702)
    return tanh(x) if kind == TANH else gelu(x, kind)


def elementwise(address: int, task: int, thread: int) -> int:
    """The activation of `x`, times or plus the other operand."""
    job = read_job(address, ElementwiseJob)
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        x, others = job.x + row * job.x_stride, job.other + row * job.other_stride
        for at in range(0, job.width, LANES):
            left = job.width - at
            values = activate(splat(x[0]) if job.broadcast else load_some(x + at, left, 0.0), job.kind)
            other = splat(job.constant) if is_null(job.other) else load_some(others + at, left, 0.0)
            store_some(job.out + (row * job.width + at), left, values + other if job.adds else values * other)
    return 0


class RotaryJob(NamedTuple):
    qkv: Floats
    cos_sin: Floats  # or null, for no rotation
    positions: Int32s
    query_norm: Floats  # or null
    key_norm: Floats
    epsilon: float
    value_norm: int
    slots: Int64s  # or null, if there are no KV heads
    cache: Floats
    queries: Floats
    rows: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    rotary_size: int
    table_positions: int
    blocks: int
    head_floats: int  # the distance between two heads in the cache
    write_head: int  # the `head_writer` for the cache's type


@inlined
def _rotate(head: Floats, cos_sin: Floats, half: int) -> None:
    for at in range(0, half, LANES):
        left = half - at
        first, second = load_some(head + at, left, 0.0), load_some(head + (half + at), left, 0.0)
        cos, sin = load_some(cos_sin + at, left, 0.0), load_some(cos_sin + (half + at), left, 0.0)
        store_some(head + at, left, first * cos - second * sin)
        store_some(head + (half + at), left, second * cos + first * sin)


@inlined
def _normalize_head(head: Floats, size: int, weight: Floats, epsilon: float) -> None:
    _scale(head, add_and_rms_factor(head, null_like(head), size, epsilon), weight, size, head)


def rotate_and_store(address: int, task: int, thread: int) -> int:
    """Keys and values change in place in `qkv`."""
    job = read_job(address, RotaryJob)
    size, value_size = job.head_size, job.value_size
    first_value = (job.heads + job.kv_heads) * size
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        if not is_null(job.cos_sin) and not 0 <= job.positions[row] < job.table_positions:
            return REFUSED
        qkv = job.qkv + row * (first_value + job.kv_heads * value_size)
        queries = job.queries + row * job.heads * size
        _copy(qkv, job.heads * size, queries)
        for head in range(job.heads + job.kv_heads):
            source = (queries if head < job.heads else qkv) + head * size
            weight = job.query_norm if head < job.heads else job.key_norm
            if not is_null(weight):
                _normalize_head(source, size, weight, job.epsilon)
            if not is_null(job.cos_sin):
                _rotate(source, job.cos_sin + job.positions[row] * job.rotary_size, job.rotary_size // 2)
        for head in range(job.kv_heads):
            block, place = divmod(job.slots[row], LANES)
            if not 0 <= block < job.blocks:
                return REFUSED
            key, value = qkv + (job.heads + head) * size, qkv + (first_value + head * value_size)
            if job.value_norm:
                _normalize_head(value, value_size, null_like(value), job.epsilon)
            squares = job.cache + (block * job.kv_heads + head) * job.head_floats
            call(job.write_head, (key, size, value, value_size, squares, place))
    return 0
