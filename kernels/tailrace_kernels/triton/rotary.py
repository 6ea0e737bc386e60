"""Head norms, rotary embedding and the write to the KV cache, in one pass over the projections."""

import torch
import triton
import triton.language as tl

from tailrace_kernels.interface import HeadNorms, KVScales
from tailrace_kernels.triton.alignment import dense
from tailrace_kernels.triton.fp8 import as_argument, encode
from tailrace_kernels.triton.kv_blocks import BLOCK_SIZE, BlockShape

_PAIRS_PER_PROGRAM = 1024


def rotate_and_store(
    qkv: torch.Tensor,
    layer_kv: torch.Tensor | None,
    shape: BlockShape,
    slots: torch.Tensor | None,
    rotation: tuple[torch.Tensor, torch.Tensor] | None,
    norms: HeadNorms | None,
    scales: KVScales | None = None,
) -> torch.Tensor:
    """A `rotation` is the table of cosines and sines, and the tokens' positions.

    With no KV heads in `shape`, there need be no cache and no slots.
    """
    cos_sin, positions = (rotation[0].contiguous(), rotation[1].contiguous()) if rotation else (None, None)
    rotary_size = shape.head_size if cos_sin is None else cos_sin.shape[1]
    if rotary_size % 2 or rotary_size > shape.head_size:
        raise ValueError(f"a rotary size must be even and at most {shape.head_size}, but is {rotary_size}")
    query_norm, key_norm, epsilon, value_norm = norms or (None, None, 0.0, False)
    (tokens, width), (kv_heads, head_size, value_size) = qkv.shape, shape
    heads = (width - kv_heads * (head_size + value_size)) // head_size
    queries, all_heads = qkv.new_empty(tokens, heads, head_size), heads + 2 * kv_heads
    padded_half = triton.next_power_of_2(max(head_size, value_size) // 2)
    head_tile = min(_PAIRS_PER_PROGRAM // padded_half, triton.next_power_of_2(all_heads))
    _rotate_and_store_kernel[(tokens, triton.cdiv(all_heads, head_tile))](
        dense(qkv),
        cos_sin,
        positions,
        query_norm,
        key_norm,
        float(epsilon),
        None if slots is None else slots.contiguous(),
        queries,
        *((None, None) if layer_kv is None else (as_argument(layer_kv), layer_kv.stride(0))),
        *((1 / scales.key, 1 / scales.value) if scales else (None, None)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value_size,
        ROTARY_SIZE=rotary_size,
        VALUE_NORM=value_norm,
        PADDED_HALF=padded_half,
        HEAD_TILE=head_tile,
        BLOCK_SIZE=BLOCK_SIZE,
        enable_fp_fusion=True,
    )
    return queries


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor | None,
    positions: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    epsilon: tl.tensor,
    slots: tl.tensor | None,
    queries: tl.tensor,
    layer_kv: tl.tensor | None,
    block_stride: tl.tensor | None,
    key_factor: tl.tensor | None,
    value_factor: tl.tensor | None,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A head is held as pairs: first those that turn, and then the two halves of whatever does not."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    TURNING: tl.constexpr = ROTARY_SIZE // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    source, half = qkv + (token * ALL_HEADS + heads) * HEAD_SIZE, HALF
    if VALUE_SIZE != HEAD_SIZE:
        # Each value head before this one shifts it by the difference in size.
        values_before = tl.maximum(heads - (HEADS + KV_HEADS), 0)
        source += (token * KV_HEADS + values_before) * (VALUE_SIZE - HEAD_SIZE)
        # Triton sees the alignment of a product, and so keeps loads wide, but not that of a `tl.where`.
        half = HALF + is_value.to(tl.int32) * (VALUE_SIZE // 2 - HALF)
    inside, turns = (heads < ALL_HEADS) & (pairs < half), (heads < HEADS + KV_HEADS) & (pairs < TURNING)
    low, high = pairs, pairs + half
    if ROTARY_SIZE < HEAD_SIZE:
        low += ((heads < HEADS + KV_HEADS) & (pairs >= TURNING)).to(tl.int32) * TURNING
        high += turns.to(tl.int32) * (TURNING - HALF)

    first = tl.load(source + low, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + high, mask=inside, other=0.0).to(tl.float32)
    if query_norm is not None and key_norm is not None:
        squares = tl.sum(first * first + second * second, axis=1)[:, None]
        factor = tl.rsqrt(squares / (2 * half) + epsilon)
        if not VALUE_NORM:
            factor = tl.where(is_value, 1.0, factor)
        has_gain = (heads < HEADS + KV_HEADS) & (pairs < HALF)
        first_gain = tl.load(tl.where(is_query, query_norm + low, key_norm + low), mask=has_gain, other=1.0)
        second_gain = tl.load(
            tl.where(is_query, query_norm + high, key_norm + high), mask=has_gain, other=1.0
        )
        first, second = first * factor * first_gain, second * factor * second_gain
    if cos_sin is not None and positions is not None:
        angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY_SIZE + pairs
        cos = tl.load(angles, mask=pairs < TURNING, other=0.0)
        sin = tl.load(angles + TURNING, mask=pairs < TURNING, other=0.0)
        first, second = (
            tl.where(turns, first * cos - second * sin, first),
            tl.where(turns, second * cos + first * sin, second),
        )

    query = queries + (token * HEADS + heads) * HEAD_SIZE
    tl.store(query + low, first, mask=inside & is_query)
    tl.store(query + high, second, mask=inside & is_query)

    if layer_kv is not None:
        # A block holds its key heads and then its value heads, in the order of `qkv`.
        slot = tl.load(slots + token).to(tl.int64)
        block = layer_kv + slot // BLOCK_SIZE * block_stride
        cached = block + ((heads - HEADS) * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_SIZE
        if VALUE_SIZE != HEAD_SIZE:
            rows_before = tl.where(is_value, values_before * BLOCK_SIZE + slot % BLOCK_SIZE, 0)
            cached += rows_before * (VALUE_SIZE - HEAD_SIZE)
        if key_factor is not None:
            to_range = tl.where(is_value, value_factor, key_factor)
            first, second = first * to_range, second * to_range
        tl.store(cached + low, encode(first, layer_kv.dtype.element_ty), mask=inside & (heads >= HEADS))
        tl.store(cached + high, encode(second, layer_kv.dtype.element_ty), mask=inside & (heads >= HEADS))
