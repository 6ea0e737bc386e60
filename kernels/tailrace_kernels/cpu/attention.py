"""Paged attention for a whole ragged batch.

Tokens whose contexts begin with the same blocks form a bundle, which reads those blocks once. A bundle's
members are neighbouring tokens of a prompt, or decoding sequences with a common prefix. After the shared
blocks, each member reads the rest of its own context. A row's softmax has one maximum, and its sums run in
order of position, so bundling changes no bit of the result. A sliding window is read from the start of its
first block, where the positions before the window get a weight of exactly 0.

A latent cache has one head, of keys alone: a latent and then a rotary key, each padded to whole vectors. The
latents are also the values, so each chunk of them is transposed into scratch memory as it is needed. The
job's KV heads then only divide the query heads among tasks.

A chunk of a float16 cache that many rows read is widened into that scratch memory once, for all their tiles.
"""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.attention_tiles import BLOCKS_AHEAD, TILE_ROWS, TURNS
from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s, Int64s, address_of, call, is_null, prefetch
from tailrace_kernels.cpu.thread_pool import REFUSED
from tailrace_kernels.cpu.tiles import SQUARE
from tailrace_kernels.cpu.vectors import (
    LANES,
    Vector,
    exp_of_nonpositive,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    splat,
    store,
    store_some,
    tanh,
    where,
)

BUNDLE_ROWS = 48  # A row is one token and one query head of the task's KV head.
CHUNK_POSITIONS = 4 * LANES  # This many keys or values stay in the L1 cache while all rows use them.
CHUNK_OFFSETS = CHUNK_POSITIONS // LANES + BLOCKS_AHEAD
SHORT_CONTEXT_BLOCKS = 16
FEWEST_ROWS_TO_WIDEN = 3 * TILE_ROWS

# `plan` writes four words for each member, in bundle order, and three for each bundle. A member sees keys up
# to LENGTH, and is itself at POSITION. TABLE is where its sequence's row starts in `block_table`.
MEMBER_WORDS = 4
TOKEN, LENGTH, POSITION, TABLE = range(MEMBER_WORDS)
FIRST, COUNT, SHARED = range(3)  # the first member, the number of members, and the shared positions


class AttentionJob(NamedTuple):
    queries: Floats
    rotary_queries: Floats  # for a latent cache
    sinks: Floats  # or null
    position_bias: Floats  # or null
    reach: int
    lookahead: Int32s  # or null
    cache: Floats
    out: Floats
    scale: float
    window: int
    causal: int
    softcap: float
    tokens: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int
    rotary_size: int
    latent: int
    cache_blocks: int
    query_starts: Int32s
    context_lengths: Int32s
    table_rows: Int32s
    sequences: int
    block_table: Int32s
    table_height: int
    table_width: int
    max_blocks: int
    bundle_tokens: int
    members: Int64s
    bundles: Int64s  # the number of bundles, then the bundles
    offsets: Int64s
    offsets_per_thread: int
    scratch: Floats
    scratch_per_thread: int
    square: int  # the cache's `square_floats`
    transpose_keys: int  # the `key_transposer` for a latent cache
    score_tiles: Int64s
    value_tiles: Int64s
    chunk_floats: int  # of scratch, for a chunk that is transposed or widened
    widen: int  # `widen_halves`, or 0 if tiles always read the cache itself
    widened_score_tiles: Int64s
    widened_value_tiles: Int64s


@inlined
def _blocks(positions: int) -> int:
    return (positions + LANES - 1) // LANES


@inlined
def _first_read(member: Int64s, window: int) -> int:
    """The start of the block in which a member's window begins."""
    position: int = member[POSITION]
    return max(position + 1 - window, 0) // LANES * LANES if window else 0


@inlined
def _common_blocks(block_table: Int32s, one: Int64s, other: Int64s) -> int:
    """How many full blocks two members' contexts begin with in common."""
    limit: int = min(one[LENGTH], other[LENGTH]) // LANES
    for index in range(limit):
        if block_table[one[TABLE] + index] != block_table[other[TABLE] + index]:
            return index
    return limit


@inlined
def _insert_sorted(block_table: Int32s, members: Int64s, count: int) -> None:
    """Move member `count` into place among those before it, which are sorted by their full blocks."""
    new = members + MEMBER_WORDS * count
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        old = members + MEMBER_WORDS * middle
        at = _common_blocks(block_table, old, new)
        if at == min(old[LENGTH], new[LENGTH]) // LANES:
            after = old[LENGTH] <= new[LENGTH]
        else:
            after = block_table[old[TABLE] + at] < block_table[new[TABLE] + at]
        low, high = (middle + 1, high) if after else (low, middle)
    moved, place = (new[TOKEN], new[LENGTH], new[POSITION], new[TABLE]), members + MEMBER_WORDS * low
    for word in range(MEMBER_WORDS * (count - low) - 1, -1, -1):
        place[word + MEMBER_WORDS] = place[word]
    place[TOKEN], place[LENGTH], place[POSITION], place[TABLE] = moved


def plan(address: int, task: int, thread: int) -> int:
    """Check the batch and form bundles. Returns the number of tasks for `attend`."""
    job = read_job(address, AttentionJob)
    if job.query_starts[0] != 0 or job.query_starts[job.sequences] != job.tokens:
        return REFUSED
    decoding, prefilling = 0, job.tokens  # Decodes fill `members` from the front, prefills from the back.
    for sequence in range(job.sequences):
        start, end = job.query_starts[sequence], job.query_starts[sequence + 1]
        length, row = job.context_lengths[sequence], job.table_rows[sequence]
        shortest = end - start if job.causal else min(end - start, 1)
        if not (start <= end <= job.tokens and shortest <= length and 0 <= row < job.table_height):
            return REFUSED
        if _blocks(length) > min(job.max_blocks, job.table_width):
            return REFUSED
        for index in range(_blocks(length)):
            if not 0 <= job.block_table[row * job.table_width + index] < job.cache_blocks:
                return REFUSED
        place = decoding if end - start == 1 else prefilling - (end - start)
        for token in range(start, end):
            member, position = job.members + MEMBER_WORDS * (place + token - start), length - (end - token)
            ahead = 0 if is_null(job.lookahead) else job.lookahead[token]
            if ahead < 0:
                return REFUSED
            member[TOKEN], member[POSITION], member[TABLE] = token, position, row * job.table_width
            member[LENGTH] = min(position + 1 + ahead, length) if job.causal else length
        if end - start == 1:
            _insert_sorted(job.block_table, job.members, decoding)
            decoding += 1
        else:
            prefilling = place

    bundles = first = 0
    while first < job.tokens:
        leader = job.members + MEMBER_WORDS * first
        count, shared, first_read = 1, leader[LENGTH], _first_read(leader, job.window)
        while count < min(job.bundle_tokens, job.tokens - first):
            follower = leader + MEMBER_WORDS * count
            common = shared
            if follower[TABLE] != leader[TABLE] or follower[LENGTH] < leader[LENGTH]:
                common = min(shared, _common_blocks(job.block_table, leader, follower) * LANES)
            elif follower[LENGTH] > leader[LENGTH]:
                common = shared // LANES * LANES
            if follower[TABLE] != leader[TABLE] and _first_read(follower, job.window) != first_read:
                break  # One of the two would read entries before its window, which may name any block.
            if count * common <= (count - 1) * shared:  # Adding the follower would save no reads.
                break
            count, shared = count + 1, common
        bundle = job.bundles + (1 + 3 * bundles)
        bundle[FIRST], bundle[COUNT], bundle[SHARED] = first, count, shared if count > 1 else 0
        bundles, first = bundles + 1, first + count
    job.bundles[0] = bundles
    return int(bundles * job.kv_heads)


@inlined
def _cap_and_mask(cells: Floats, rows: int, positions: int, softcap: float, masked: int) -> None:
    """Apply any soft cap to a chunk of one row's scores, and mask the first `masked` of them."""
    for at in range(0, positions, LANES):
        scores = load(cells + at * rows)
        if softcap:
            scores = tanh(scores / softcap) * softcap
        store(cells + at * rows, where(first_lanes(masked - at), -math.inf, scores))


@inlined
def _add_bias(cells: Floats, rows: int, positions: int, biases: Floats, first: int, last: int) -> None:
    """Add `biases[first:]` to a chunk of one row's scores, with each index clamped to `0..last`."""
    for at in range(0, positions, LANES):
        scores, index = cells + at * rows, first + at
        if 0 <= index <= last + 1 - LANES:
            store(scores, load(scores) + load(biases + index))
        elif index + LANES <= 1 or index >= last:
            store(scores, load(scores) + biases[last if index >= last else 0])
        else:
            for lane in range(LANES):
                scores[lane] = scores[lane] + biases[min(max(index + lane, 0), last)]


@inlined
def _raise_peaks(scores: Floats, rows: int, stride: int, positions: int, peaks: Floats) -> None:
    """Take a chunk of scores into each row's lane-wise maximum, and mask those past the context's end."""
    if positions == CHUNK_POSITIONS:
        for at in range(0, rows * LANES, LANES):
            peak = load(peaks + at)
            for block in range(CHUNK_POSITIONS // LANES):
                peak = maximum(load(scores + (block * stride + at)), peak)
            store(peaks + at, peak)
        return
    for block in range(_blocks(positions)):
        cells, inside = scores + block * stride, first_lanes(positions - block * LANES)
        for at in range(0, rows * LANES, LANES):
            masked = where(inside, load(cells + at), -math.inf)  # Slots past the end may hold NaN.
            store(cells + at, masked)
            store(peaks + at, maximum(masked, load(peaks + at)))


@inlined
def _exponentiate(
    scores: Floats, rows: int, stride: int, positions: int, peaks: Floats, totals: Floats
) -> None:
    """Turn a chunk of scores into weights, and add those to each row's lane-wise total."""
    for block in range(_blocks(positions)):
        cells = scores + block * stride
        for at in range(0, rows * LANES, LANES):
            weights = exp_of_nonpositive(load(cells + at) - load(peaks + at))
            store(cells + at, weights)
            store(totals + at, load(totals + at) + weights)


@inlined
def _part(
    members: Int64s, part: int, count: int, group: int, shared: int, window: int
) -> tuple[int, int, int, int]:
    """The ranges of rows and of positions in a part of a bundle.

    Part 0 is the shared blocks, and part `i + 1` is the rest of member `i`'s context.
    """
    if part == 0:
        start = shared
        for member in range(count):
            start = min(start, _first_read(members + MEMBER_WORDS * member, window))
        return 0, count * group, start, shared
    own = members + MEMBER_WORDS * (part - 1)
    return (part - 1) * group, part * group, max(shared, _first_read(own, window)), own[LENGTH]


@inlined
def _query_head(job: AttentionJob, members: Int64s, kv_head: int, row: int) -> int:
    """The index of a bundle's row among all the batch's `[tokens, heads]`."""
    member, within = divmod(row, job.group)
    token: int = members[MEMBER_WORDS * member + TOKEN]
    return (token * job.kv_heads + kv_head) * job.group + within


@inlined
def _sink(job: AttentionJob, head: int) -> Vector:
    return splat(-math.inf) if is_null(job.sinks) else splat(job.sinks[head % (job.kv_heads * job.group)])


@inlined
def _pack_query(query: Floats, size: int, scale: float, rows: int, out: Floats) -> None:
    for at in range(0, size, LANES):
        store(out + at * rows, load_some(query + at, size - at, 0.0) * scale)


@inlined
def _run_tiles(
    tiles: Int64s,
    rows: int,
    left: Floats,
    stride: int,
    slices: int,
    cache: Floats,
    offsets: Int64s,
    positions: int,
    out: Floats,
) -> None:
    """Divide `rows` rows evenly among as few tiles as will hold them, and likewise the turns to prefetch."""
    count, row, turn = (rows + TILE_ROWS - 1) // TILE_ROWS, 0, 0
    height = rows if count == 1 else (rows + count - 1) // count
    for index in range(count):
        due = 0
        while turn * count < (index + 1) * TURNS:
            due, turn = due | 1 << turn, turn + 1
        tile, at = tiles[min(height, rows - row)], row * LANES
        call(tile, (left + at, stride, slices, cache, offsets, positions, due, out + at))
        row += height


@inlined
def _widen_chunk(
    job: AttentionJob, offsets: Int64s, positions: int, squares: int, chunk: Floats, places: Int64s
) -> None:
    """Widen blocks into `chunk`. `places` gets their offsets from the cache, then those to prefetch."""
    blocks, first = _blocks(positions), (address_of(chunk) - address_of(job.cache)) // 4
    for block in range(blocks):
        call(job.widen, (job.cache + offsets[block], squares, chunk + block * squares * SQUARE))
        places[block] = first + block * squares * SQUARE
    for block in range(blocks, CHUNK_OFFSETS):
        places[block] = offsets[block]


@inlined
def _head_and_bundle(job: AttentionJob, task: int) -> tuple[int, Int64s]:
    """A thread runs neighbouring tasks, so they should use the same memory.

    With long contexts that is a KV head's keys and values, and with short ones a token's queries and results.
    """
    if job.max_blocks <= SHORT_CONTEXT_BLOCKS:
        index, kv_head = divmod(task, job.kv_heads)
    else:
        kv_head, index = divmod(task, job.bundles[0])
    return kv_head, job.bundles + (1 + 3 * index)


@inlined
def _look_ahead(job: AttentionJob, task: int, head_floats: int, offsets: Int64s) -> None:
    """Prefetch the next task's queries, and list its first blocks for the tiles to prefetch."""
    kv_head, bundle = _head_and_bundle(job, min(task + 1, job.bundles[0] * job.kv_heads - 1))
    members, width = job.members + MEMBER_WORDS * bundle[FIRST], job.group * job.head_size
    for member in range(bundle[COUNT]):
        token = members[MEMBER_WORDS * member + TOKEN]
        for at in range(0, width, LANES):
            prefetch(job.queries + ((token * job.kv_heads + kv_head) * width + at))
    first, last = _first_read(members, job.window) // LANES, _blocks(members[LENGTH]) - 1
    for ahead in range(BLOCKS_AHEAD):
        block = job.block_table[members[TABLE] + min(first + ahead, last)]
        offsets[ahead] = (block if job.latent else block * job.kv_heads + kv_head) * head_floats


def attend(address: int, task: int, thread: int) -> int:
    """Compute one bundle for one KV head."""
    job = read_job(address, AttentionJob)
    kv_head, bundle = _head_and_bundle(job, task)
    members, count, shared = job.members + MEMBER_WORDS * bundle[FIRST], bundle[COUNT], bundle[SHARED]
    rows, value_slices = count * job.group, _blocks(job.value_size)
    slices = _blocks(job.head_size) + _blocks(job.rotary_size)
    stride, first_value = rows * LANES, 0 if job.latent else slices * job.square
    head_floats = (slices if job.latent else slices + value_slices) * job.square

    # Each scratch array after `transposed` is [n, rows, 16].
    transposed = job.scratch + thread * job.scratch_per_thread
    queries = transposed + job.chunk_floats
    sums = queries + slices * stride
    peaks = sums + value_slices * stride
    totals = peaks + stride
    scores = totals + stride

    transposed_offsets = job.offsets + thread * job.offsets_per_thread
    for block in range(CHUNK_OFFSETS):
        transposed_offsets[block] = block % _blocks(CHUNK_POSITIONS) * value_slices * SQUARE
    # List the offsets of all keys and then all values in order of use, so tiles can prefetch across parts.
    offsets, listed = transposed_offsets + CHUNK_OFFSETS, 0
    for part in range(count + 1):
        _, _, start, end = _part(members, part, count, job.group, shared, job.window)
        table = job.block_table + members[MEMBER_WORDS * max(part - 1, 0) + TABLE]
        for block in range(start // LANES, _blocks(end) if start < end else 0):
            offsets[listed] = (
                table[block] if job.latent else table[block] * job.kv_heads + kv_head
            ) * head_floats
            listed += 1
    for block in range(listed):
        offsets[listed + block] = offsets[block] + first_value
    _look_ahead(job, task, head_floats, offsets + 2 * listed)

    for row in range(rows):
        head = _query_head(job, members, kv_head, row)
        packed, rotary = queries + row * LANES, job.rotary_queries + head * job.rotary_size
        _pack_query(job.queries + head * job.head_size, job.head_size, job.scale, rows, packed)
        _pack_query(rotary, job.rotary_size, job.scale, rows, packed + _blocks(job.head_size) * stride)
        for at in range(0, job.value_size, LANES):
            store(sums + (at * rows + row * LANES), splat(0.0))
            prefetch(job.out + (head * job.value_size + at))
        store(peaks + row * LANES, _sink(job, head))
        store(totals + row * LANES, splat(0.0))

    for part in range(count + 1):
        top, bottom, start, end = _part(members, part, count, job.group, shared, job.window)
        for chunk in range(start, end, CHUNK_POSITIONS):
            positions = min(CHUNK_POSITIONS, end - chunk)
            left, out = queries + top * LANES, scores + (chunk * rows + top * LANES)
            tiles, places = job.score_tiles, offsets
            if job.widen and bottom - top >= FEWEST_ROWS_TO_WIDEN:
                tiles, places = job.widened_score_tiles, transposed_offsets
                _widen_chunk(job, offsets, positions, slices, transposed, places)
            _run_tiles(tiles, bottom - top, left, stride, slices, job.cache, places, positions, out)
            offsets = offsets + _blocks(positions)
            if job.window or job.softcap:
                for row in range(top, bottom):
                    position = members[MEMBER_WORDS * (row // job.group) + POSITION]
                    masked = position + 1 - job.window - chunk if job.window else 0
                    _cap_and_mask(scores + (chunk * rows + row * LANES), rows, positions, job.softcap, masked)
            if not is_null(job.position_bias):
                for row in range(top, bottom):
                    member, within = divmod(row, job.group)
                    biases = job.position_bias + (kv_head * job.group + within) * (2 * job.reach + 1)
                    first = job.reach + chunk - members[MEMBER_WORDS * member + POSITION]
                    cells = scores + (chunk * rows + row * LANES)
                    _add_bias(cells, rows, positions, biases, first, 2 * job.reach)
            _raise_peaks(out, bottom - top, stride, positions, peaks + top * LANES)
    for row in range(rows):
        store(peaks + row * LANES, splat(lane_max(load(peaks + row * LANES))))

    for part in range(count + 1):
        top, bottom, start, end = _part(members, part, count, job.group, shared, job.window)
        for chunk in range(start, end, CHUNK_POSITIONS):
            positions = min(CHUNK_POSITIONS, end - chunk)
            left, out = scores + (chunk * rows + top * LANES), sums + top * LANES
            _exponentiate(left, bottom - top, stride, positions, peaks + top * LANES, totals + top * LANES)
            tiles, values, places = job.value_tiles, job.cache, offsets
            if job.latent:
                values, places = transposed, transposed_offsets
                for block in range(_blocks(positions)):
                    keys = job.cache + offsets[block]
                    call(job.transpose_keys, (keys, value_slices, values + places[block]))
            elif job.widen and bottom - top >= FEWEST_ROWS_TO_WIDEN:
                tiles, places = job.widened_value_tiles, transposed_offsets
                _widen_chunk(job, offsets, positions, value_slices, transposed, places)
            _run_tiles(tiles, bottom - top, left, stride, value_slices, values, places, positions, out)
            offsets = offsets + _blocks(positions)

    for row in range(rows):
        head = _query_head(job, members, kv_head, row)
        total = splat(lane_sum(load(totals + row * LANES)))
        if not is_null(job.sinks):
            total = total + exp_of_nonpositive(_sink(job, head) - load(peaks + row * LANES))
        for at in range(0, job.value_size, LANES):
            result = load(sums + (at * rows + row * LANES)) / total
            store_some(job.out + (head * job.value_size + at), job.value_size - at, result)
    return 0
