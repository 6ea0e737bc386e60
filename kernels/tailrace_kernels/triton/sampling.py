"""The sampler of `reference.sampling`, with no sort. `logit_tiles` describes the two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface import NO_TOKEN, SamplingBatch
from tailrace_kernels.reference import sampling as torch_sampling
from tailrace_kernels.triton.logit_tiles import (
    FLOAT32_MAX,
    INFINITE_KEY,
    NO_ID,
    NO_KEY,
    Tiling,
    count_true,
    first_best,
    is_summarized,
    keys_of,
    load_tiles,
    logits_of,
)

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_GOLDEN_GAMMA = tl.constexpr(torch_sampling.GOLDEN_GAMMA)
_KEY_FIRST, _KEY_SECOND = map(tl.constexpr, torch_sampling.KEY_MULTIPLIERS)
_TOKEN_FIRST, _TOKEN_SECOND, _TOKEN_THIRD = map(tl.constexpr, torch_sampling.TOKEN_MULTIPLIERS)
_LARGEST_UNIFORM = tl.constexpr(torch_sampling.LARGEST_UNIFORM)
_LOWEST_TEMPERATURE = tl.constexpr(torch_sampling.LOWEST_TEMPERATURE)
_LOWEST_SCALED = tl.constexpr(-100.0)  # No noise can lift a token from this far below the largest logit.
_COLUMNS = ["temperatures", "seeds", "positions"]


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    tiling = Tiling(logits)
    tokens = logits.new_empty(tiling.rows, dtype=torch.int32)
    summaries = logits.new_empty(tiling.rows, 4, tiling.padded_tiles)
    shared = tiling.logits, summaries, *(getattr(batch, name).contiguous() for name in _COLUMNS)
    filters = map(Tensor.contiguous, (batch.min_p, batch.top_k, batch.top_p))
    _sample_tiles_kernel[tiling.summary_grid](*shared, **tiling.options)
    _sample_kernel[(tiling.rows,)](*shared, *filters, tokens, **tiling.options)
    return tokens


@triton.jit(do_not_specialize_on_alignment=_COLUMNS)
def _sample_tiles_kernel(
    logits: tl.tensor,
    summaries: tl.tensor,  # [rows, 4, PADDED_TILES]; the first two of the four hold int32
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    """Samples each tile as if it were a whole row with no filter.

    A tile's summary is its largest key, its token, that token's score and the tile's total weight. The last
    two are relative to the tile's largest logit, and a greedy row has neither.
    """
    index = tl.program_id(0).to(tl.int64)
    tiles = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    summary = summaries + index * 4 * PADDED_TILES + tiles
    values, ids = load_tiles(logits + index * VOCABULARY, tiles, VOCABULARY, TILE)
    keys = keys_of(values)
    top_keys, tokens = first_best(keys, ids, 1)
    temperature = tl.load(temperatures + index)
    if temperature > 0:
        largest = tl.maximum(logits_of(top_keys), -FLOAT32_MAX)
        scaled = _scale(logits_of(keys), largest[:, None], temperature)
        noise_key = _noise_key(tl.load(seeds + index), tl.load(positions + index))
        scores, tokens = first_best(scaled + _gumbel(noise_key, ids), ids, 1)
        tl.store(summary + 2 * PADDED_TILES, scores)
        tl.store(summary + 3 * PADDED_TILES, tl.sum(tl.exp(scaled), axis=1))
    tl.store(summary.to(tl.pointer_type(tl.int32)), top_keys)
    tl.store(summary.to(tl.pointer_type(tl.int32)) + PADDED_TILES, tokens)


@triton.jit(do_not_specialize_on_alignment=[*_COLUMNS, "min_p", "top_k", "top_p"])
def _sample_kernel(
    logits: tl.tensor,
    summaries: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    sampled: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, summary = logits + index * VOCABULARY, summaries + index * 4 * PADDED_TILES
    tile_list = summary.to(tl.pointer_type(tl.int32))  # The list of tiles later overwrites the keys.
    tiles = tl.arange(0, PADDED_TILES)
    is_tile = is_summarized(tiles, VOCABULARY, TILE, AT_ONCE)
    tile_keys = tl.load(tile_list + tiles, mask=is_tile, other=NO_KEY)
    tile_tokens = tl.load(tile_list + PADDED_TILES + tiles, mask=is_tile, other=NO_ID)
    top_key, token = first_best(tile_keys, tile_tokens, 0)
    temperature = tl.load(temperatures + index)

    if (top_key > INFINITE_KEY) | (top_key == -INFINITE_KEY):
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        largest = logits_of(top_key)
        floor = tl.full([], -INFINITE_KEY, tl.int32)  # the lowest key that min-p and top-k keep
        least_share, k = tl.load(min_p + index), tl.load(top_k + index)
        if least_share > 0:
            floor = keys_of(largest + temperature * tl.log(least_share))
        if (k > 0) & (k < VOCABULARY):
            floor = _kth_key(row, tile_keys, tile_list, floor, top_key, k, VOCABULARY, TILE, AT_ONCE)

        noise_key = _noise_key(tl.load(seeds + index), tl.load(positions + index))
        scoring = largest, temperature, noise_key
        if floor > -INFINITE_KEY:
            token, total = _gumbel_max(row, tile_keys, tile_list, floor, scoring, VOCABULARY, TILE, AT_ONCE)
        else:
            offsets = _scale(logits_of(tile_keys), largest, temperature)
            scores = tl.load(summary + 2 * PADDED_TILES + tiles, mask=is_tile, other=0.0)
            weights = tl.load(summary + 3 * PADDED_TILES + tiles, mask=is_tile, other=0.0)
            token = first_best(offsets + scores, tile_tokens, 0)[1]
            total = tl.sum(tl.exp(offsets) * weights, axis=0)

        # Top-p by rejection: the winner stands if the likelier tokens weigh less than `share` of the total.
        # Otherwise top-p keeps only likelier tokens, so the next round samples among those.
        share = tl.load(top_p + index)
        floor = tl.where(share < 1, keys_of(tl.load(row + token)), top_key) + 1
        while floor <= top_key:
            rival, weight = _gumbel_max(row, tile_keys, tile_list, floor, scoring, VOCABULARY, TILE, AT_ONCE)
            is_kept = weight < share * total
            token = tl.where(is_kept, token, rival)
            floor = tl.where(is_kept, top_key, keys_of(tl.load(row + rival))) + 1
    tl.store(sampled + index, token)


@triton.jit
def _scale(logits: tl.tensor, largest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """`(logits - largest) / temperature`. Halving the two first keeps their difference finite."""
    temperature = tl.maximum(temperature, _LOWEST_TEMPERATURE)
    return tl.maximum(0.5 * logits - 0.5 * largest, 0.5 * _LOWEST_SCALED * temperature) * (2 / temperature)


@triton.jit
def _list_tiles(tile_list: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Writes the numbers of the wanted tiles in order, for every thread to read. Returns how many."""
    tl.debug_barrier()
    ends = tl.cumsum(wanted.to(tl.int32), axis=0)
    tl.store(tile_list + ends - 1, tl.arange(0, wanted.shape[0]), mask=wanted)
    tl.debug_barrier()
    return tl.max(ends, axis=0)


@triton.jit
def _listed_keys(
    row: tl.tensor,
    tile_list: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys and IDs of the listed tiles from `start`. Past the list's end, the keys are those of -inf."""
    places = start + tl.arange(0, AT_ONCE)
    tiles = tl.load(tile_list + places, mask=places < count, other=VOCABULARY // TILE + 1)
    values, ids = load_tiles(row, tiles, VOCABULARY, TILE)
    return keys_of(values), ids


@triton.jit
def _gumbel_max(
    row: tl.tensor,
    tile_keys: tl.tensor,
    tile_list: tl.tensor,
    floor: tl.tensor,
    scoring: tl.tuple,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the tokens whose keys are `floor` or more, the best by noisy score, and their total weight."""
    largest, temperature, noise_key = scoring
    count = _list_tiles(tile_list, tile_keys >= floor)
    best = tl.full([AT_ONCE], float("-inf"), tl.float32)
    tokens, weights = tl.zeros([AT_ONCE], tl.int32), tl.zeros([AT_ONCE], tl.float32)
    for start in range(0, count, AT_ONCE):
        keys, ids = _listed_keys(row, tile_list, start, count, VOCABULARY, TILE, AT_ONCE)
        scaled = tl.where(keys >= floor, _scale(logits_of(keys), largest, temperature), float("-inf"))
        scores, winners = first_best(scaled + _gumbel(noise_key, ids), ids, 1)
        tokens, best = tl.where(scores > best, winners, tokens), tl.maximum(scores, best)
        weights += tl.sum(tl.exp(scaled), axis=1)
    return first_best(best, tokens, 0)[1], tl.sum(weights, axis=0)


@triton.jit
def _kth_key(
    row: tl.tensor,
    tile_keys: tl.tensor,
    tile_list: tl.tensor,
    low: tl.tensor,
    top_key: tl.tensor,
    k: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The `k`-th largest key of a row, or `low` if that is more.

    That key is at least the `k`-th largest of the tiles' keys, which leaves fewer than `k` tiles to read.
    Each round of either bisection also shrinks the range to keys that occur, so few rows need all 32 rounds.
    """
    high = top_key
    while low < high:
        pivot = _middle(low, high)
        if count_true(tile_keys >= pivot, 0) >= k:
            low = tl.min(tl.where(tile_keys >= pivot, tile_keys, high), axis=0)
        else:
            high = tl.max(tl.where(tile_keys < pivot, tile_keys, low), axis=0)
            high = tl.maximum(high, low)

    count, high = _list_tiles(tile_list, tile_keys > low), top_key
    while low < high:
        pivot = _middle(low, high)
        reached = tl.zeros([AT_ONCE], tl.int32)
        lowest_above, highest_below = reached + high, reached + low
        for start in range(0, count, AT_ONCE):
            keys = _listed_keys(row, tile_list, start, count, VOCABULARY, TILE, AT_ONCE)[0]
            reached += count_true(keys >= pivot, 1)
            lowest_above = tl.minimum(lowest_above, tl.min(tl.where(keys >= pivot, keys, high), axis=1))
            highest_below = tl.maximum(highest_below, tl.max(tl.where(keys < pivot, keys, low), axis=1))
        if tl.sum(reached, axis=0) >= k:
            low = tl.min(lowest_above, axis=0)
        else:
            high = tl.max(highest_below, axis=0)
    return low


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return ((low.to(tl.int64) + high + 1) >> 1).to(tl.int32)


@triton.jit
def _gumbel(noise_key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """`reference.sampling.gumbel_noise`. The uniforms have the same bits, and the logarithms are float32."""
    bits = ids.to(tl.uint32) + noise_key.to(tl.uint32)
    bits = (bits ^ (bits >> 17)) * _TOKEN_FIRST + (noise_key >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 11)) * _TOKEN_SECOND
    bits = (bits ^ (bits >> 15)) * _TOKEN_THIRD
    uniform = tl.minimum(((bits ^ (bits >> 14)).to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # The subtraction would round a small uniform away, so that one takes the series of the logarithm.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 1 / 16, series, -tl.log(1 - uniform)))


@triton.jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """`reference.sampling.noise_keys`, bit for bit."""
    return _mix(_mix(seed) + (position.to(tl.int64) + 1) * _GOLDEN_GAMMA)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ _shift_right(bits, 30)) * _KEY_FIRST
    bits = (bits ^ _shift_right(bits, 27)) * _KEY_SECOND
    return bits ^ _shift_right(bits, 31)


@triton.jit
def _shift_right(bits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (bits >> COUNT) & ((1 << (64 - COUNT)) - 1)
