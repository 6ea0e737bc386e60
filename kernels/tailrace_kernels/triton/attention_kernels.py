"""Attention over a paged cache, by online softmax in base 2.

For one sequence and one KV head, the queries form a matrix whose row `r` is token `r // GROUP_SIZE` and
query head `r % GROUP_SIZE` of the group. A task takes `ROW_TILE` of those rows, so a group of any size
shares its loads of keys and values.

A latent cache has one KV head, with latents in the place of keys and rotary keys in the place of values. Both
add to the scores, and the latents are also the values.

A token's bits do not depend on the batch, for these reasons:

- Key tiles and splits start at absolute positions, and the softmax starts afresh in each split.
- One loop of one build computes every split, for prefill and decode alike. A tile or a split that a row
  cannot see multiplies that row's sums by one and adds zero.
- `_fold` joins the splits in order of position, in either kernel. It has no reduction and is built without
  fusion, so no layout can change what it rounds.
"""

import math

import triton
import triton.language as tl

from tailrace_kernels.triton.activation import tanh
from tailrace_kernels.triton.attention_plan import (
    MERGES,
    SLOTS,
    TASKS,
    first_key,
    owner_of,
    range_of,
    split_of,
    split_start,
)
from tailrace_kernels.triton.fp8 import DECODE_SCALE, decode

# A finite start for a running maximum: a row that sees no key then gets weights of 0, not exp(-inf + inf).
_LOWEST_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SPLITS_AT_ONCE = tl.constexpr(8)  # The merge unrolls this many splits, so their loads overlap.
# Triton 3.6's interpreter takes every `tl.condition` for true.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

Softmax = tuple[tl.tensor, tl.tensor, tl.tensor]
"""For each row: the largest score, the sum of weights relative to that, and the sum of weighted values.

Annotations quote this name, because Triton refuses a function that refers to an alias.
"""


@triton.jit(
    # These arguments change from step to step, which must not cause a new compilation.
    do_not_specialize=["table_stride", "sequences"],
    do_not_specialize_on_alignment=[
        "query_starts",
        "context_lengths",
        "table_rows",
        "block_table",
        "sinks",
        "position_bias",
        "lookahead",
    ],
)
def attention_kernel(
    queries: tl.tensor,  # [tokens, heads, HEAD_SIZE]
    rotary_queries: tl.tensor | None,  # [tokens, heads, VALUE_SIZE], for a latent cache
    sinks: tl.tensor | None,
    position_bias: tl.tensor | None,  # float32 [heads, 2 * REACH + 1]
    lookahead: tl.tensor | None,
    layer_kv: tl.tensor,  # [blocks, ...], laid out as `BlockShape` says
    output: tl.tensor,  # [tokens, heads, OUT_SIZE]
    partial_values: tl.tensor,  # float32 [slots, heads, OUT_SIZE]; a token's splits are neighbours
    partial_sums: tl.tensor,  # float32 [slots, heads, 2]: the largest score and the sum of weights
    plan: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_rows: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    sequences: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    LOG2_CAP: tl.constexpr,
    REACH: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    SUM_BY_PRODUCT: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    SPLIT_GROWTH: tl.constexpr,
) -> None:
    """Each program takes tasks until none is left. The last tasks go first: they have most keys."""
    HEADS: tl.constexpr = KV_HEADS * GROUP_SIZE
    # The ranges of keys that two rows of a tile see are shifted by this much at most.
    SKEW: tl.constexpr = (ROW_TILE + GROUP_SIZE - 2) // GROUP_SIZE if CAUSAL else 0
    RESCALE: tl.constexpr = layer_kv.dtype.element_ty == tl.int8
    OUT_SIZE: tl.constexpr = VALUE_SIZE if rotary_queries is None else HEAD_SIZE
    PADDED_OUT_SIZE: tl.constexpr = PADDED_VALUE_SIZE if rotary_queries is None else PADDED_HEAD_SIZE
    if RESCALE:
        log2_scale *= DECODE_SCALE
    tl.static_assert(
        KEY_TILE % BLOCK_SIZE == 0 and SPLIT_KEYS % KEY_TILE == 0 and SPLIT_GROWTH % KEY_TILE == 0
    )
    steps, columns = tl.arange(0, KEY_TILE), tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    value_columns, out_columns = (
        tl.arange(0, PADDED_VALUE_SIZE)[None, :],
        tl.arange(0, PADDED_OUT_SIZE)[None, :],
    )
    task = tl.atomic_add(plan, -1, sem="relaxed") - 1
    # Hoisting is off, because values hoisted out of this loop would take registers from the inner one.
    while task >= 0 if _INTERPRETED else tl.condition(task >= 0, disable_licm=True):
        kv_head, index = task % KV_HEADS, task // KV_HEADS
        sequence = owner_of(plan, sequences, index, TASKS)
        query_start, query_length, first_row, part, parts = _locate(
            plan, query_starts, sequences, sequence, index, GROUP_SIZE, ROW_TILE
        )
        context_length = tl.load(context_lengths + sequence)
        cached_length = context_length - query_length
        table_row = tl.load(table_rows + sequence) * table_stride
        tokens, heads = _rows(first_row, kv_head, GROUP_SIZE, ROW_TILE)
        places = (query_start + tokens).to(tl.int64) * HEADS + heads
        query = _load_rows(queries, places, tokens < query_length, columns, HEAD_SIZE)
        if rotary_queries is not None:
            rotary_query = _load_rows(
                rotary_queries, places, tokens < query_length, value_columns, VALUE_SIZE
            )

        # Some row sees each key in `key_start:key_end`, and any other slot may hold NaN.
        last_position = tl.minimum(
            cached_length + (first_row + ROW_TILE - 1) // GROUP_SIZE, context_length - 1
        )
        key_start = first_key(cached_length + first_row // GROUP_SIZE, WINDOW)
        key_end = last_position + 1 if CAUSAL else context_length
        if lookahead is not None:
            ahead = tl.load(lookahead + query_start + tokens, mask=tokens < query_length, other=0)
            last_keys = tl.minimum(cached_length + tokens + ahead, context_length - 1)
            key_end = tl.max(last_keys) + 1
        split = split_of(key_start, SPLIT_KEYS, SPLIT_GROWTH)
        if parts > 1:
            split = split_of(first_key(cached_length, WINDOW), SPLIT_KEYS, SPLIT_GROWTH) + part
            key_start = tl.maximum(key_start, split_start(split, SPLIT_KEYS, SPLIT_GROWTH))
            key_end = tl.minimum(key_end, split_start(split + 1, SPLIT_KEYS, SPLIT_GROWTH))

        merged = _no_keys(ROW_TILE, PADDED_OUT_SIZE)
        largest, weight_sum, weighted = _no_keys(ROW_TILE, PADDED_OUT_SIZE)
        for tile in range(key_start // KEY_TILE, tl.cdiv(key_end, KEY_TILE)):
            start = tile * KEY_TILE
            # A place outside the range reads the nearest key inside it, so these loads need no mask.
            positions = tl.minimum(start + steps, key_end - 1).to(tl.uint32)
            if WINDOW is not None:
                positions = tl.maximum(positions, key_start.to(tl.uint32))
            blocks = tl.load(block_table + (table_row + positions // BLOCK_SIZE)).to(tl.int64)
            in_block = (kv_head * BLOCK_SIZE + positions % BLOCK_SIZE) * HEAD_SIZE
            cached = (layer_kv + blocks * block_stride + in_block)[:, None] + columns
            keys = decode(tl.load(cached, mask=columns < HEAD_SIZE, other=0.0), query.dtype)
            if VALUE_SIZE != HEAD_SIZE:
                in_block = (kv_head * BLOCK_SIZE + positions % BLOCK_SIZE) * VALUE_SIZE
                cached = (layer_kv + blocks * block_stride + in_block)[:, None] + value_columns
            cached += KV_HEADS * BLOCK_SIZE * HEAD_SIZE
            values = decode(tl.load(cached, mask=value_columns < VALUE_SIZE, other=0.0), query.dtype)

            opens_split = start == split_start(split + 1, SPLIT_KEYS, SPLIT_GROWTH)
            if opens_split:
                merged = _fold(merged, (largest, weight_sum, weighted))
                largest = tl.full([ROW_TILE], _LOWEST_SCORE, tl.float32)
                split += 1

            # "ieee" keeps float32 from being cut to TF32, and leaves 16-bit types on tensor cores.
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if rotary_queries is not None:
                scores = tl.dot(rotary_query, tl.trans(values), scores, input_precision="ieee")
                values = keys
            scores *= log2_scale
            if LOG2_CAP is not None:
                scores = LOG2_CAP * tanh(scores / LOG2_CAP)
            if position_bias is not None:
                distances = steps[None, :] + (start - cached_length - tokens)
                in_table = heads * (2 * REACH + 1) + REACH + tl.minimum(tl.maximum(distances, -REACH), REACH)
                scores = tl.fma(tl.load(position_bias + in_table), _LOG2_E, scores)
            masked, on_edge = scores, start + KEY_TILE > key_end - SKEW
            if lookahead is not None:
                on_edge = start + KEY_TILE > last_position + 1 - SKEW
            if WINDOW is not None:
                on_edge |= start < key_start + SKEW
            if on_edge:
                last_step = (cached_length + tokens if CAUSAL else key_end - 1) - start
                if lookahead is not None:
                    visible = steps[None, :] <= last_keys - start
                    if WINDOW is not None:
                        visible &= steps[None, :] > last_step - WINDOW
                elif WINDOW is None:
                    visible = steps[None, :] <= last_step
                else:  # A later key is at a negative distance, which is huge without its sign.
                    visible = (last_step - steps[None, :]).to(tl.uint32) < WINDOW
                masked = tl.where(visible, scores, float("-inf"))
            # Triton gives each warp whole rows only if one product feeds the other outside any branch.
            scores = tl.where(on_edge, masked, scores)
            new_largest = tl.maximum(largest, tl.max(scores, axis=1))
            weights = tl.exp2(scores - new_largest[:, None])
            shrink = tl.where(opens_split, 0.0, tl.exp2(largest - new_largest))
            rounded = weights.to(values.dtype)
            weighted = tl.dot(rounded, values, weighted * shrink[:, None], input_precision="ieee")
            if SUM_BY_PRODUCT:
                tile_sum = tl.max(tl.dot(rounded, tl.full([KEY_TILE, 16], 1, values.dtype)), axis=1)
            else:
                tile_sum = tl.sum(weights, axis=1)
            weight_sum = tl.fma(weight_sum, shrink, tile_sum)
            largest = new_largest

        # The loop above has no registers to spare, so values that it does not use are loaded again here.
        task = tl.atomic_add(plan, -1, sem="relaxed") - 1
        sequence = owner_of(plan, sequences, index, TASKS)
        query_start, query_length, first_row, part, parts = _locate(
            plan, query_starts, sequences, sequence, index, GROUP_SIZE, ROW_TILE
        )
        tokens, heads = _rows(first_row, kv_head, GROUP_SIZE, ROW_TILE)
        in_rows = tokens < query_length
        inside = in_rows & (out_columns < OUT_SIZE)
        if parts > 1:
            first_slot, _ = range_of(plan, sequences, sequence, SLOTS)
            slots = (first_slot + tokens * parts + part) * HEADS + heads
            tl.store(partial_values + slots * OUT_SIZE + out_columns, weighted, mask=inside)
            tl.store(partial_sums + slots * 2, largest[:, None], mask=in_rows)
            tl.store(partial_sums + slots * 2 + 1, weight_sum[:, None], mask=in_rows)
        else:
            whole = _fold(merged, (largest, weight_sum, weighted))
            attended = _normalize(whole, sinks, tl.reshape(heads, [ROW_TILE]), RESCALE)
            targets = ((query_start + tokens).to(tl.int64) * HEADS + heads) * OUT_SIZE + out_columns
            tl.store(output + targets, attended, mask=inside)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["query_starts", "sinks"])
def merge_splits_kernel(
    sinks: tl.tensor | None,
    output: tl.tensor,
    partial_values: tl.tensor,
    partial_sums: tl.tensor,
    plan: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    RESCALE: tl.constexpr,  # whether the values were divided by `DECODE_SCALE`
) -> None:
    """Finishes the tokens whose splits were spread. The grid is (any number, head tiles)."""
    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    columns = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    in_heads = (heads < HEADS)[:, None] & (columns < VALUE_SIZE)
    total = tl.load(plan + (MERGES + 1) * sequences)
    for merge in range(tl.program_id(0), total, tl.num_programs(0)):
        sequence = owner_of(plan, sequences, merge, MERGES)
        first_merge, tokens = range_of(plan, sequences, sequence, MERGES)
        first_slot, slot_count = range_of(plan, sequences, sequence, SLOTS)
        token, splits = merge - first_merge, slot_count // tokens
        merged = _no_keys(HEAD_TILE, PADDED_VALUE_SIZE)
        for start in range(0, splits, _SPLITS_AT_ONCE):
            for step in tl.static_range(_SPLITS_AT_ONCE):
                in_scratch = (first_slot + token * splits + start + step) * HEADS + heads
                exists = start + step < tl.where(heads < HEADS, splits, 0)
                largest = tl.load(partial_sums + in_scratch * 2, mask=exists, other=_LOWEST_SCORE)
                weight_sum = tl.load(partial_sums + in_scratch * 2 + 1, mask=exists, other=0.0)
                values = partial_values + in_scratch[:, None] * VALUE_SIZE + columns
                weighted = tl.load(values, mask=exists[:, None] & in_heads, other=0.0)
                merged = _fold(merged, (largest, weight_sum, weighted))
        row = (tl.load(query_starts + sequence) + token).to(tl.int64) * HEADS + heads
        attended = _normalize(merged, sinks, tl.minimum(heads, HEADS - 1), RESCALE)
        tl.store(output + row[:, None] * VALUE_SIZE + columns, attended, mask=in_heads)


@triton.jit
def _locate(
    plan: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    sequence: tl.tensor,
    index: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The start and length of a task's sequence, its first row, and which of how many parts it is."""
    first_task, task_count = range_of(plan, sequences, sequence, TASKS)
    query_start = tl.load(query_starts + sequence)
    query_length = tl.load(query_starts + sequence + 1) - query_start
    row_tiles = tl.cdiv(query_length * GROUP_SIZE, ROW_TILE)
    row_tile, part = (index - first_task) % row_tiles, (index - first_task) // row_tiles
    return query_start, query_length, row_tile * ROW_TILE, part, task_count // row_tiles


@triton.jit
def _rows(
    first_row: tl.tensor, kv_head: tl.tensor, GROUP_SIZE: tl.constexpr, ROW_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token within its sequence and the query head of each row of a tile, as columns."""
    rows = first_row + tl.arange(0, ROW_TILE)[:, None]
    return rows // GROUP_SIZE, kv_head * GROUP_SIZE + rows % GROUP_SIZE


@triton.jit
def _load_rows(
    matrix: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix + (rows * WIDTH + columns), mask=in_rows & (columns < WIDTH), other=0.0)


@triton.jit
def _no_keys(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "Softmax":
    largest = tl.full([ROWS], _LOWEST_SCORE, tl.float32)
    return largest, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _fold(earlier: "Softmax", later: "Softmax") -> "Softmax":
    largest = tl.maximum(earlier[0], later[0])
    of_earlier, of_later = tl.exp2(earlier[0] - largest), tl.exp2(later[0] - largest)
    weight_sum = earlier[1] * of_earlier + later[1] * of_later
    return largest, weight_sum, tl.fma(later[2], of_later[:, None], earlier[2] * of_earlier[:, None])


@triton.jit
def _normalize(
    softmax: "Softmax", sinks: tl.tensor | None, heads: tl.tensor, RESCALE: tl.constexpr
) -> tl.tensor:
    largest, weight_sum, weighted = softmax
    factor = DECODE_SCALE if RESCALE else 1.0
    if sinks is not None:
        sink = tl.load(sinks + heads) * _LOG2_E
        peak = tl.maximum(largest, sink)
        shrink = tl.exp2(largest - peak)
        factor, weight_sum = shrink * factor, weight_sum * shrink + tl.exp2(sink - peak)
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)  # A padding token has no keys.
    # Only the correctly rounded division is sure to give the same bits in two builds.
    return weighted * tl.div_rn(factor, weight_sum)[:, None]
