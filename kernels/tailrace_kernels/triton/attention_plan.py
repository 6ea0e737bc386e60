"""Plans split-KV attention: where contexts are split, and which splits get programs of their own.

Split `i` has `SPLIT_KEYS + i * SPLIT_GROWTH` keys, so its place depends on nothing in the batch, and the
number of splits grows with the square root of a context. A program gives the same bits whether it takes one
split or all of them, so the plan is free to depend on the batch.
"""

import triton
import triton.language as tl

SEQUENCE_TILE = tl.constexpr(512)
# With fewer keys than this for each new token, writing partial results costs more than it gains.
_FEWEST_KEYS_PER_TOKEN = tl.constexpr(16)

# A plan is an int32 vector. A count of the tasks that no program has taken comes first. Then three columns
# follow, each with a running total for every sequence: of its tasks for one KV head, of its scratch slots,
# and of its tokens that need a merge.
TASKS, SLOTS, MERGES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def plan_length(sequences: int) -> int:
    return 1 + 3 * sequences


@triton.jit
def split_start(split: tl.tensor, SPLIT_KEYS: tl.constexpr, SPLIT_GROWTH: tl.constexpr) -> tl.tensor:
    return split * SPLIT_KEYS + split * (split - 1) // 2 * SPLIT_GROWTH


@triton.jit
def split_of(position: tl.tensor, SPLIT_KEYS: tl.constexpr, SPLIT_GROWTH: tl.constexpr) -> tl.tensor:
    if SPLIT_GROWTH == 0:
        split = position // SPLIT_KEYS
    else:
        # The root, rounded to the nearest, is the answer or one more, even with an inexact square root.
        OFFSET: tl.constexpr = SPLIT_KEYS / SPLIT_GROWTH - 0.5
        root = tl.sqrt(position.to(tl.float32) * (2 / SPLIT_GROWTH) + OFFSET * OFFSET) - OFFSET
        split = (root + 0.5).to(tl.int32)
        split -= (split_start(split, SPLIT_KEYS, SPLIT_GROWTH) > position).to(tl.int32)
    return split


@triton.jit
def first_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first key that the query at a position sees."""
    return position * 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@triton.jit
def range_of(
    plan: tl.tensor, sequences: tl.tensor, sequence: tl.tensor, COLUMN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of a sequence's range in one column of the plan."""
    end = plan + 1 + COLUMN * sequences + sequence
    start = tl.load(end - 1, mask=sequence > 0, other=0)
    return start, tl.load(end) - start


@triton.jit
def owner_of(plan: tl.tensor, sequences: tl.tensor, index: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """The sequence whose range in a column holds `index`. A scan waits for memory less than a bisection."""
    sequence = 0
    for start in range(0, sequences, SEQUENCE_TILE):
        places = start + tl.arange(0, SEQUENCE_TILE)
        ends = tl.load(plan + 1 + COLUMN * sequences + places, mask=places < sequences, other=index + 1)
        sequence += tl.sum((ends <= index).to(tl.int32), axis=0)
    return sequence


@triton.jit(
    do_not_specialize=["sequences", "shares", "slots"],
    do_not_specialize_on_alignment=["query_starts", "context_lengths"],
)
def plan_attention_kernel(
    plan: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    sequences: tl.tensor,
    shares: tl.tensor,
    slots_per_share: tl.tensor,
    slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROW_TILE: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    SPLIT_GROWTH: tl.constexpr,
) -> None:
    """Divide the step's work into equal `shares`. A row tile with more work than one share is spread.

    Each split of a spread tile is a task of its own, which leaves its partial result in a scratch slot.
    A sequence may use slots in proportion to its work, so it can never use up another's.
    """
    work = tl.zeros([SEQUENCE_TILE], tl.float32)
    for start in range(0, sequences, SEQUENCE_TILE):
        _, row_tiles, key_start, key_end = _measure(
            query_starts, context_lengths, start, sequences, GROUP_SIZE, WINDOW, ROW_TILE
        )
        work += row_tiles.to(tl.float32) * (key_end - key_start)
    share = tl.sum(work, axis=0) / shares

    task_count, slot_count, merge_count = 0, 0, 0
    for start in range(0, sequences, SEQUENCE_TILE):
        tokens, row_tiles, key_start, key_end = _measure(
            query_starts, context_lengths, start, sequences, GROUP_SIZE, WINDOW, ROW_TILE
        )
        keys = key_end - key_start
        last_split = split_of(tl.maximum(key_end - 1, 0), SPLIT_KEYS, SPLIT_GROWTH)
        splits = last_split + 1 - split_of(key_start, SPLIT_KEYS, SPLIT_GROWTH)
        spread = (splits > 1) & (keys > share) & (keys >= tokens * _FEWEST_KEYS_PER_TOKEN)
        spread &= share * tokens * splits <= row_tiles.to(tl.float32) * keys * slots_per_share
        # Neither rounding nor a `max_context_length` that is too low may lead past the scratch memory's end.
        spread &= slot_count + tl.cumsum(tl.where(spread, tokens * splits, 0), axis=0) <= slots

        places = start + tl.arange(0, SEQUENCE_TILE)
        tasks = row_tiles * tl.where(spread, splits, 1)
        merges = tl.where(spread, tokens, 0)
        task_count = _accumulate(plan, sequences, places, task_count, tasks, TASKS)
        slot_count = _accumulate(plan, sequences, places, slot_count, merges * splits, SLOTS)
        merge_count = _accumulate(plan, sequences, places, merge_count, merges, MERGES)
    tl.store(plan, task_count * KV_HEADS)


@triton.jit
def _measure(
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    start: tl.tensor,
    sequences: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each of a tile of sequences: its new tokens, its row tiles, and the range of keys that they see."""
    places = start + tl.arange(0, SEQUENCE_TILE)
    inside = places < sequences
    query_start = tl.load(query_starts + places, mask=inside, other=0)
    tokens = tl.load(query_starts + places + 1, mask=inside, other=0) - query_start
    key_end = tl.load(context_lengths + places, mask=inside, other=0)
    return tokens, tl.cdiv(tokens * GROUP_SIZE, ROW_TILE), first_key(key_end - tokens, WINDOW), key_end


@triton.jit
def _accumulate(
    plan: tl.tensor,
    sequences: tl.tensor,
    places: tl.tensor,
    before: tl.tensor,
    counts: tl.tensor,
    COLUMN: tl.constexpr,
) -> tl.tensor:
    ends = before + tl.cumsum(counts, axis=0)
    tl.store(plan + 1 + COLUMN * sequences + places, ends, mask=places < sequences)
    return before + tl.sum(counts, axis=0)
