"""Chooses tiles, splits and grids for paged attention.

Every step makes the same three launches, each compiled once for a model: a plan, the attention itself, and
a merge of the splits that the plan spread over several programs. The plan is made on the device, so a CUDA
graph that was captured with one batch balances any other, and an empty sequence costs no program.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.triton import fp8
from tailrace_kernels.triton.alignment import dense
from tailrace_kernels.triton.attention_kernels import attention_kernel, merge_splits_kernel
from tailrace_kernels.triton.attention_plan import plan_attention_kernel, plan_length
from tailrace_kernels.triton.gpu import Gpu
from tailrace_kernels.triton.kv_blocks import BLOCK_SIZE, BlockShape

_SMALLEST_TILE = 16  # `tl.dot` needs this much in every dimension.
_SHARES_PER_PROCESSOR = 4  # `plan_attention_kernel` explains shares.
_MOST_SCRATCH_BYTES = 64 << 20
_MERGED_PER_PROGRAM = 512  # This gives each thread one load of 16 bytes.
_LONGEST_EVENLY_SPLIT_WINDOW = 8192


class Splits(NamedTuple):
    """Split `i` has `keys + i * growth` keys. Both numbers are multiples of every key tile."""

    keys: int
    growth: int


SPLITS = Splits(keys=256, growth=64)


class Tiles(NamedTuple):
    rows: int  # (token, query head) pairs that share a KV head
    keys: int
    warps: int
    stages: int  # The loop's pipeline spends about half of its stages on reading the block table.
    programs: int  # how many fit on one processor of the largest GPU of the kind
    # Before Hopper, Triton divides a tile among warps by columns if the loop's last product is wider than
    # tall, and the softmax then crosses warps. Summing the weights by a narrow product prevents that.
    sum_by_product: bool = False


def choose_tiles(
    padded_head_size: int, dtype: torch.dtype, gpu: Gpu, *, fp8_kv: bool, lookahead: bool = False
) -> Tiles:
    """Tiles that fit the registers and, except on Hopper, the 99 KiB of shared memory of the smaller GPUs.

    Prefill and decode use the same tiles. 64 rows are the fewest for Hopper's `wgmma`, and few enough that a
    decode's arithmetic, most of it on unused rows, takes less time than its loads.
    """
    if dtype == torch.float32:
        return Tiles(rows=_SMALLEST_TILE, keys=_SMALLEST_TILE, warps=4, stages=1, programs=2)
    if padded_head_size > 256:
        return Tiles(
            rows=16 if fp8_kv else 32, keys=32, warps=8, stages=5 if gpu.is_hopper else 3, programs=1
        )
    if padded_head_size > 128 and fp8_kv:
        return Tiles(rows=32, keys=32, warps=8, stages=5, programs=1)
    if gpu.is_hopper:
        if padded_head_size > 128:
            return Tiles(rows=64, keys=32, warps=8, stages=5, programs=1)
        return Tiles(rows=64, keys=64, warps=4, stages=5, programs=2)
    if padded_head_size > 128:
        return Tiles(rows=32, keys=32, warps=4, stages=3, programs=2)
    if padded_head_size < 128:
        return Tiles(rows=64, keys=32, warps=4, stages=5, programs=2)
    if fp8_kv or lookahead:
        return Tiles(rows=32, keys=32, warps=4, stages=5, programs=2)
    return Tiles(rows=64, keys=32, warps=4, stages=5, programs=2, sum_by_product=True)


def choose_splits(window: int) -> Splits:
    """Splits do not grow under a short window, which would soon lie within a single one."""
    return SPLITS._replace(growth=0) if 0 < window <= _LONGEST_EVENLY_SPLIT_WINDOW else SPLITS


@functools.lru_cache(maxsize=256)
def most_splits(splits: Splits, context_length: int, window: int) -> int:
    """How many splits a spread sequence can see. Its new tokens are fewer than its window."""
    count, covered = 1, splits.keys
    while covered < min(context_length, 2 * window + splits.keys if window else context_length):
        covered += splits.keys + count * splits.growth
        count += 1
    return count


def paged_attention(
    queries: Tensor,
    layer_kv: Tensor,
    shape: BlockShape,
    batch: RaggedBatch,
    scale: float,
    window: int,
    causal: bool,
    softcap: float,
    gpu: Gpu,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    lookahead: Tensor | None = None,
    rotary_queries: Tensor | None = None,
) -> Tensor:
    """With `rotary_queries` the cache is a latent one, which `attention_kernels` describes."""
    (tokens, heads, _), (kv_heads, head_size, value_size) = queries.shape, shape
    out_size = value_size if rotary_queries is None else head_size
    output = queries.new_empty(tokens, heads * out_size)
    if tokens == 0:
        return output
    sequences, group_size = batch.context_lengths.shape[0], heads // kv_heads
    padded_head_size, padded_value_size, padded_out_size = (
        max(triton.next_power_of_2(size), _SMALLEST_TILE) for size in (head_size, value_size, out_size)
    )
    query_starts, context_lengths = batch.query_starts.contiguous(), batch.context_lengths.contiguous()
    fp8_kv = layer_kv.dtype == fp8.DTYPE
    cache = layer_kv if gpu.multiplies_fp8 else fp8.as_argument(layer_kv)  # Such a GPU converts FP8 too.
    widest = max(padded_head_size, padded_value_size)
    tiles = choose_tiles(widest, queries.dtype, gpu, fp8_kv=fp8_kv, lookahead=lookahead is not None)
    splits = choose_splits(window)

    # No more than `shares` decodes can each be longer than a share, so scratch does not grow with the batch.
    shares = math.ceil(_SHARES_PER_PROCESSOR * gpu.processors / kv_heads)
    splits_each = most_splits(splits, batch.max_context_length, window)
    most_slots = min(shares * splits_each, _MOST_SCRATCH_BYTES // (heads * out_size * 4))
    slots = min(tokens * splits_each, most_slots)
    partial_values = queries.new_empty(slots, heads, out_size, dtype=torch.float32)
    partial_sums = queries.new_empty(slots, heads, 2, dtype=torch.float32)
    plan = queries.new_empty(plan_length(sequences), dtype=torch.int32)
    planned = {
        "KV_HEADS": kv_heads,
        "GROUP_SIZE": group_size,
        "WINDOW": window or None,
        "ROW_TILE": tiles.rows,
        "SPLIT_KEYS": splits.keys,
        "SPLIT_GROWTH": splits.growth,
    }
    plan_attention_kernel[(1,)](
        plan,
        query_starts,
        context_lengths,
        sequences,
        shares,
        most_slots / shares,
        slots,
        **planned,
        enable_fp_fusion=False,
    )
    most_tasks = (tokens * group_size // tiles.rows + sequences) * splits_each * kv_heads
    attention_kernel[(min(most_tasks, tiles.programs * gpu.processors),)](
        dense(queries),
        None if rotary_queries is None else dense(rotary_queries),
        sinks,
        None if position_bias is None else position_bias.contiguous(),
        lookahead.contiguous() if causal and lookahead is not None else None,
        cache,
        output,
        partial_values,
        partial_sums,
        plan,
        query_starts,
        context_lengths,
        batch.rows.contiguous(),
        batch.block_table,
        batch.block_table.stride(0),
        layer_kv.stride(0),
        sequences,
        scale * math.log2(math.e),
        HEAD_SIZE=head_size,
        PADDED_HEAD_SIZE=padded_head_size,
        VALUE_SIZE=value_size,
        PADDED_VALUE_SIZE=padded_value_size,
        BLOCK_SIZE=BLOCK_SIZE,
        CAUSAL=causal,
        LOG2_CAP=softcap * math.log2(math.e) or None,
        REACH=None if position_bias is None else position_bias.shape[1] // 2,
        KEY_TILE=tiles.keys,
        SUM_BY_PRODUCT=tiles.sum_by_product,
        **planned,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=255,  # Given no limit, ptxas picks its own and spills to meet it.
        enable_fp_fusion=False,
    )
    head_tile = _MERGED_PER_PROGRAM // padded_out_size
    merge_splits_kernel[(min(tokens, shares), math.ceil(heads / head_tile))](
        sinks,
        output,
        partial_values,
        partial_sums,
        plan,
        query_starts,
        sequences,
        HEADS=heads,
        VALUE_SIZE=out_size,
        PADDED_VALUE_SIZE=padded_out_size,
        HEAD_TILE=head_tile,
        RESCALE=cache.dtype == torch.int8,
        maxnreg=128,
        enable_fp_fusion=False,
    )
    return output
