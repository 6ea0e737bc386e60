"""Logprobs of chosen and likeliest tokens, with no sort. `logit_tiles` describes the two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface import TopLogprobs
from tailrace_kernels.reference import sampling as torch_sampling
from tailrace_kernels.triton.logit_tiles import (
    FLOAT32_MAX,
    NO_KEY,
    Tiling,
    count_true,
    first_best,
    is_summarized,
    keys_of,
    load_tiles,
    logits_of,
)

_MOST_SEARCHED = 512  # The kernel finds the likeliest tokens one after another. For more, torch selects them.
_ROWS_SELECTED_AT_ONCE = 8  # This bounds the memory that torch takes to select them.


def top_logprobs(logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
    rows, vocabulary = logits.shape
    if k > vocabulary:
        raise ValueError(f"cannot give the {k} likeliest tokens of a vocabulary of {vocabulary}")
    token_ids = logits.new_empty(rows, 1 + k, dtype=torch.int32)
    if k > _MOST_SEARCHED:
        for start in range(0, rows, _ROWS_SELECTED_AT_ONCE):
            part = slice(start, start + _ROWS_SELECTED_AT_ONCE)
            token_ids[part, 1:] = torch_sampling.ranking_keys(logits[part]).topk(k, dim=1).indices
    top = TopLogprobs(token_ids, logits.new_empty(rows, 1 + k), token_ids.new_empty(rows))
    tiling, searched = Tiling(logits), k if k <= _MOST_SEARCHED else 0
    shared = tiling.logits, token_ids.new_empty(rows, 3, tiling.padded_tiles), chosen.contiguous()
    _logprobs_tiles_kernel[tiling.summary_grid](*shared, **tiling.options)
    _logprobs_kernel[(rows,)](*shared, *top, k, searched, **tiling.options)
    return top


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def _logprobs_tiles_kernel(
    logits: tl.tensor,
    summaries: tl.tensor,  # int32 [rows, 3, PADDED_TILES]; the last of the three holds float32
    chosen: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    """Summarize each tile.

    A summary is the largest key, the number of tokens that rank before the chosen one, and the sum of
    `exp(logit - the tile's largest)`.
    """
    index = tl.program_id(0).to(tl.int64)
    row, tiles = logits + index * VOCABULARY, tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    summary = summaries + index * 3 * PADDED_TILES + tiles
    values, ids = load_tiles(row, tiles, VOCABULARY, TILE)
    keys, token = keys_of(values), tl.maximum(tl.load(chosen + index), 0)
    top_keys = tl.max(keys, axis=1)
    is_before = _ranks_before(keys, ids, keys_of(tl.load(row + token)), token)
    weights = tl.exp(values - tl.maximum(logits_of(top_keys), -FLOAT32_MAX)[:, None])
    tl.store(summary, top_keys)
    tl.store(summary + PADDED_TILES, count_true(is_before, 1))
    tl.store(summary + 2 * PADDED_TILES, tl.sum(weights, axis=1).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["k", "searched"], do_not_specialize_on_alignment=["chosen"])
def _logprobs_kernel(
    logits: tl.tensor,
    summaries: tl.tensor,
    chosen: tl.tensor,
    token_ids: tl.tensor,  # [rows, 1 + k]; torch has filled the columns after `searched`
    logprobs: tl.tensor,
    ranks: tl.tensor,
    k: tl.tensor,
    searched: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    index, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TILES)
    row, summary = logits + index * VOCABULARY, summaries + index * 3 * PADDED_TILES + tiles
    token_ids += index * (1 + k)
    logprobs += index * (1 + k)
    is_tile = is_summarized(tiles, VOCABULARY, TILE, AT_ONCE)
    tile_keys = tl.load(summary, mask=is_tile, other=NO_KEY)
    largest = logits_of(tl.max(tile_keys, axis=0))
    weights = tl.load(summary + 2 * PADDED_TILES, mask=is_tile, other=0).to(tl.float32, bitcast=True)
    log_sum = tl.log(tl.sum(tl.exp(logits_of(tile_keys) - largest) * weights, axis=0))

    chosen_token = tl.maximum(tl.load(chosen + index), 0)
    tl.store(ranks + index, 1 + tl.sum(tl.load(summary + PADDED_TILES, mask=is_tile, other=0), axis=0))
    tl.store(token_ids, chosen_token)
    tl.store(logprobs, tl.load(row + chosen_token) - largest - log_sum)

    # `tile_keys` holds each tile's best key that is not yet taken, and tokens are taken in order of rank.
    last_key, last_token = tl.max(tile_keys, axis=0), tl.full([], -1, tl.int32)
    for column in range(1, 1 + searched):
        key, tile = first_best(tile_keys, tiles, 0)
        ids = tile * TILE + tl.arange(0, TILE)
        keys = keys_of(tl.load(row + ids, mask=ids < VOCABULARY, other=float("-inf")))
        keys = tl.where(_ranks_before(last_key, last_token, keys, ids), keys, NO_KEY)
        last_key, last_token = key, first_best(keys, ids, 0)[1]
        next_key = tl.max(tl.where(ids == last_token, NO_KEY, keys), axis=0)
        tile_keys = tl.where(tiles == tile, next_key, tile_keys)
        tl.store(token_ids + column, last_token)
        tl.store(logprobs + column, tl.load(row + last_token) - largest - log_sum)
    for first in range(1 + searched, 1 + k, AT_ONCE):
        columns = first + tl.arange(0, AT_ONCE)
        given = tl.load(token_ids + columns, mask=columns <= k, other=0)
        tl.store(logprobs + columns, tl.load(row + given) - largest - log_sum, mask=columns <= k)


@triton.jit
def _ranks_before(key: tl.tensor, token: tl.tensor, other_key: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (key > other_key) | ((key == other_key) & (token < other))
