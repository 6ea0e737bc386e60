"""The gated delta rule and the selective scan, which differ only in what a token adds to the state.

Mamba-2's `B`, `C` and `x` are keys, queries and values here. A head's state is `[key_size, value_size]`, and
no column depends on another. So a slot holds each head as panels of 16 columns, and a task takes a few strips
of two panels through all of a sequence's tokens. A strip stays in the L1 cache for a chunk of tokens, and
each token sweeps it once.
"""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s, prefetch
from tailrace_kernels.cpu.recurrent_sweep import (
    STRIP,
    fma_pair,
    load_pair,
    recall,
    scale_pair,
    store_pair,
    update,
)
from tailrace_kernels.cpu.subnormals import flush_subnormals, restore_mode
from tailrace_kernels.cpu.vectors import (
    LANES,
    Vector,
    exp_of_nonpositive,
    fma,
    lane_sum,
    load_some,
    sigmoid,
    splat,
    store,
    store_some,
    where,
)
from tailrace_kernels.interface.recurrent import L2_EPSILON, NO_STATE

CHUNK = 32  # tokens
MOST_STRIPS = 8  # This many strips of a task stay in the L2 cache between chunks.
TOKENS_AHEAD = 4


class ScanJob(NamedTuple):
    starts: Int32s
    sources: Int32s
    targets: Int32s
    states: Floats
    slot_stride: int
    keys: Floats
    queries: Floats
    values: Floats
    input_stride: int  # of keys, queries and values
    dt: Floats  # The delta rule calls this `a`.
    dt_stride: int
    b: Floats  # for the delta rule
    b_stride: int
    decay_rates: Floats
    dt_bias: Floats
    skip: Floats  # for the selective scan
    min_step: float
    max_step: float
    out: Floats
    heads: int
    groups: int  # A group of heads shares its keys and queries.
    key_size: int
    value_size: int
    task_strips: int
    paired: int  # whether the processor has the registers to sweep two panels at once
    scratch: Floats
    scratch_per_thread: int


class Chunk(NamedTuple):
    """Some consecutive tokens of one sequence, and what has been prepared for them in scratch memory."""

    start: int
    length: int
    source: int  # the slot that has the state before the chunk, unless scratch memory does
    vectors: Floats  # [CHUNK, 2, key_size]: the group's key and query
    gates: Floats  # [2, CHUNK]: the head's decays, and the strengths with which it writes


def scratch_floats(key_size: int, task_strips: int) -> int:
    """One thread's gates, keys and queries, and its strips of the states that no slot takes."""
    return 2 * CHUNK * (1 + key_size) + task_strips * STRIP * key_size


@inlined
def _softplus(x: Vector) -> Vector:
    """`max(x, 0) + log(1 + e**-|x|)`. The logarithm is `2 * atanh(s)`, for an `s` of at most 1/3."""
    negative = x < 0.0
    small = exp_of_nonpositive(where(negative, x, x * -1.0))
    s = small / (small + 2.0)
    series = splat(2 / 15)
    for power in range(13, 0, -2):
        series = fma(series, s * s, 2 / power)
    return fma(series, s, where(negative, 0.0, x))


@inlined
def _prepare_gates(job: ScanJob, chunk: Chunk, head: int, delta_rule: bool) -> None:
    decays, strengths = chunk.gates, chunk.gates + CHUNK
    for index in range(chunk.length):
        decays[index] = job.dt[(chunk.start + index) * job.dt_stride + head]
        if delta_rule:
            strengths[index] = job.b[(chunk.start + index) * job.b_stride + head]
    for at in range(0, chunk.length, LANES):
        left = chunk.length - at
        steps = _softplus(load_some(decays + at, left, 0.0) + job.dt_bias[head])
        steps = where(steps < job.min_step, job.min_step, steps)
        steps = where(steps > job.max_step, job.max_step, steps)
        store(decays + at, exp_of_nonpositive(steps * job.decay_rates[head]))
        store(strengths + at, sigmoid(load_some(strengths + at, left, 0.0)) if delta_rule else steps)


@inlined
def _inverse_length(x: Floats, size: int) -> float:
    squares = splat(0.0)
    for at in range(0, size, LANES):
        values = load_some(x + at, size - at, 0.0)
        squares = fma(values, values, squares)
    return 1.0 / math.sqrt(lane_sum(squares) + L2_EPSILON)


@inlined
def _prepare_vectors(job: ScanJob, chunk: Chunk, group: int, delta_rule: bool) -> None:
    size = job.key_size
    for index in range(chunk.length):
        offset = (chunk.start + index) * job.input_stride + group * size
        key, query, out = job.keys + offset, job.queries + offset, chunk.vectors + 2 * index * size
        key_factor = _inverse_length(key, size) if delta_rule else 1.0
        query_factor = _inverse_length(query, size) / math.sqrt(size) if delta_rule else 1.0
        for at in range(0, size, LANES):
            store_some(out + at, size - at, load_some(key + at, size - at, 0.0) * key_factor)
            store_some(out + (size + at), size - at, load_some(query + at, size - at, 0.0) * query_factor)


@inlined
def _advance(
    job: ScanJob, chunk: Chunk, head: int, column: int, width: int, unstored: Floats, delta_rule: bool
) -> None:
    """Take `width` of a head's columns through a chunk. `unstored` holds a state that no slot takes."""
    rows, column = job.key_size, head * job.value_size + column
    in_slots, out_stride = job.states + column * rows, job.heads * job.value_size
    before = unstored if chunk.source == NO_STATE else in_slots + chunk.source * job.slot_stride
    # The columns that come next follow these in memory. The delta rule's two sweeps each prefetch half.
    ahead, floats_ahead = before + width * rows, width // 2 if delta_rule else width
    recalled = splat(0.0), splat(0.0)
    if delta_rule:
        recalled = recall(before, rows, width, chunk.vectors, ahead)
        ahead = ahead + floats_ahead * rows
    for index in range(chunk.length):
        token, decay, strength = chunk.start + index, chunk.gates[index], chunk.gates[CHUNK + index]
        value_at = job.values + (token * job.input_stride + column)
        out = job.out + (token * out_stride + column)
        for at in range(0, width, LANES):
            prefetch(value_at + (TOKENS_AHEAD * job.input_stride + at))
            prefetch(out + (TOKENS_AHEAD * out_stride + at))
        value = load_pair(value_at, LANES, width)
        change = scale_pair(fma_pair(recalled, -decay, value) if delta_rule else value, strength)
        after = (
            unstored if job.targets[token] == NO_STATE else in_slots + job.targets[token] * job.slot_stride
        )
        key = chunk.vectors + 2 * index * rows
        vectors = key, key + rows, key + 2 * rows if index + 1 < chunk.length else key
        result, recalled = update(before, after, rows, width, decay, change, vectors, ahead, floats_ahead)
        store_pair(out, LANES, width, result if delta_rule else fma_pair(value, job.skip[head], result))
        before, floats_ahead = after, 0  # Later tokens would only prefetch the same lines again.


@inlined
def _scan(job: ScanJob, task: int, thread: int, delta_rule: bool) -> None:
    """Take some strips of one group through one sequence."""
    head_strips = (job.value_size + STRIP - 1) // STRIP
    group_strips = job.heads // job.groups * head_strips
    rest, part = divmod(task, (group_strips + job.task_strips - 1) // job.task_strips)
    sequence, group = divmod(rest, job.groups)
    first = group * group_strips + part * job.task_strips
    strips = min(job.task_strips, group_strips - part * job.task_strips)
    start, end = job.starts[sequence], job.starts[sequence + 1]

    gates = job.scratch + thread * job.scratch_per_thread
    vectors = gates + 2 * CHUNK
    unstored = vectors + 2 * CHUNK * job.key_size
    if start < end and job.sources[sequence] == NO_STATE:
        for at in range(0, strips * STRIP * job.key_size, LANES):
            store(unstored + at, splat(0.0))

    for token in range(start, end, CHUNK):
        source = job.sources[sequence] if token == start else job.targets[token - 1]
        chunk = Chunk(token, min(CHUNK, end - token), source, vectors, gates)
        _prepare_vectors(job, chunk, group, delta_rule)
        for index in range(strips):
            head, strip = divmod(first + index, head_strips)
            if index == 0 or strip == 0:
                _prepare_gates(job, chunk, head, delta_rule)
            column, own = strip * STRIP, unstored + index * STRIP * job.key_size
            columns = min(STRIP, job.value_size - column)
            if job.paired and columns == STRIP:
                _advance(job, chunk, head, column, STRIP, own, delta_rule)
            else:
                for at in range(0, columns, LANES):
                    width = min(LANES, columns - at)
                    _advance(job, chunk, head, column + at, width, own + at * job.key_size, delta_rule)


def gated_delta(address: int, task: int, thread: int) -> int:
    mode = flush_subnormals()  # A part of a state that no token writes to decays through the subnormals.
    _scan(read_job(address, ScanJob), task, thread, True)
    restore_mode(mode)
    return 0


def selective_scan(address: int, task: int, thread: int) -> int:
    mode = flush_subnormals()
    _scan(read_job(address, ScanJob), task, thread, False)
    restore_mode(mode)
    return 0
