"""The gated delta rule and the selective scan, which differ only in what a token adds to the state.

Mamba-2's `B`, `C` and `x` are keys, queries and values here. A slot holds `[heads, value_size, key_size]`,
and no row of that depends on another. So each program is one warp, which keeps a few rows in its registers
through all of a sequence's tokens, and sums without shared memory. One build serves every batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface.recurrent import L2_EPSILON, NO_STATE, StateBatch
from tailrace_kernels.triton.activation import sigmoid
from tailrace_kernels.triton.gpu import Gpu

_NO_STATE, _L2_EPSILON = tl.constexpr(NO_STATE), tl.constexpr(L2_EPSILON)
_TILE_FLOATS = 1024  # 32 registers of each thread
_WARP_SCHEDULERS = 4  # in each streaming multiprocessor


class Scan(NamedTuple):
    """A call to either layer. `keys`, `queries` and `values` are slices of one tensor's columns."""

    keys: Tensor  # [tokens, groups * key_size]
    queries: Tensor
    values: Tensor  # [tokens, heads * value_size]
    dt: Tensor  # [tokens, heads], which the delta rule calls `a`
    decay_rates: Tensor
    dt_bias: Tensor
    key_size: int
    b: Tensor | None = None  # for the delta rule
    skip: Tensor | None = None  # for the selective scan
    dt_limits: tuple[float, float] = (0.0, float("inf"))


def scan(call: Scan, states: Tensor, batch: StateBatch, gpu: Gpu) -> Tensor:
    (tokens, width), heads = call.values.shape, len(call.decay_rates)
    value_size, padded_key_size = width // heads, triton.next_power_of_2(call.key_size)
    rows = min(max(1, _TILE_FLOATS // padded_key_size), triton.next_power_of_2(value_size))
    if heads * triton.cdiv(value_size, rows) < _WARP_SCHEDULERS * gpu.processors:
        rows = max(1, rows // 2)  # One long prompt would leave some of the GPU idle.
    out = call.values.new_empty(tokens, width)
    _scan_kernel[heads * triton.cdiv(value_size, rows), len(batch.sources)](
        *(call.keys, call.queries, call.values, call.dt, call.b, call.decay_rates, call.dt_bias, call.skip),
        *(out, states, *batch, *map(float, call.dt_limits)),
        INPUT_STRIDE=call.values.stride(0),
        DT_STRIDE=call.dt.stride(0),
        B_STRIDE=0 if call.b is None else call.b.stride(0),
        SLOT_STRIDE=states.stride(0),
        HEADS=heads,
        GROUP=heads * call.key_size // call.keys.shape[1],
        KEY_SIZE=call.key_size,
        PADDED_KEY_SIZE=padded_key_size,
        VALUE_SIZE=value_size,
        ROWS=rows,
        num_warps=1,
        maxnreg=128,
        enable_fp_fusion=False,  # The compiler may copy the loop's body, and each copy must round alike.
    )
    return out


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`max(x, 0) + log(1 + e**-|x|)`. The logarithm is `2 * atanh(s)`, for an `s` of at most 1/3."""
    small = tl.exp(-tl.abs(x))
    s = small / (small + 2.0)
    square, series = s * s, tl.full([], 2 / 15, tl.float32)
    for term in tl.static_range(7):
        series = series * square + 2 / (13 - 2 * term)
    return series * s + tl.where(x < 0, 0.0, x)


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + _L2_EPSILON)


@triton.jit(do_not_specialize_on_alignment=["dt", "b", "starts", "sources", "targets"])
def _scan_kernel(
    keys: tl.tensor,
    queries: tl.tensor,
    values: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor | None,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor | None,
    out: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the heads that share a key and a query
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (each head's tiles of rows, sequences)."""
    TILES: tl.constexpr = (VALUE_SIZE + ROWS - 1) // ROWS
    head, sequence = tl.program_id(0) // TILES, tl.program_id(1)
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    if start == end:
        return
    in_head, columns = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_KEY_SIZE)
    rows, in_group = head * VALUE_SIZE + in_head, head // GROUP * KEY_SIZE + columns
    is_row, is_column = in_head < VALUE_SIZE, columns < KEY_SIZE
    tile, inside = states + rows[:, None] * KEY_SIZE + columns[None, :], is_row[:, None] & is_column[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    has_state = tl.broadcast_to(source, inside.shape) != _NO_STATE
    state = tl.load(tile + source * SLOT_STRIDE, mask=inside & has_state, other=0.0)
    decay_rate, bias = tl.load(decay_rates + head), tl.load(dt_bias + head)
    if skip is not None:
        skip_factor = tl.load(skip + head)

    # Each token's inputs are loaded a token early, because a lone warp has nothing else to hide the wait.
    next_key = tl.load(keys + start * INPUT_STRIDE + in_group, mask=is_column, other=0.0)
    next_query = tl.load(queries + start * INPUT_STRIDE + in_group, mask=is_column, other=0.0)
    next_value = tl.load(values + start * INPUT_STRIDE + rows, mask=is_row, other=0.0)
    next_dt, next_target = tl.load(dt + start * DT_STRIDE + head), tl.load(targets + start)
    if b is not None:
        next_b = tl.load(b + start * B_STRIDE + head)
    for token in range(start, end):
        key, query, value = next_key.to(tl.float32), next_query.to(tl.float32), next_value.to(tl.float32)
        raw_step, target = next_dt.to(tl.float32), next_target
        ahead = tl.minimum(token + 1, end - 1).to(tl.int64)
        next_key = tl.load(keys + ahead * INPUT_STRIDE + in_group, mask=is_column, other=0.0)
        next_query = tl.load(queries + ahead * INPUT_STRIDE + in_group, mask=is_column, other=0.0)
        next_value = tl.load(values + ahead * INPUT_STRIDE + rows, mask=is_row, other=0.0)
        next_dt, next_target = tl.load(dt + ahead * DT_STRIDE + head), tl.load(targets + ahead)

        step = _softplus(raw_step + bias)
        step = tl.where(step < min_step, min_step, step)
        step = tl.where(step > max_step, max_step, step)
        state *= tl.exp(decay_rate * step)
        if b is not None:
            strength, next_b = sigmoid(next_b.to(tl.float32)), tl.load(b + ahead * B_STRIDE + head)
            key, query = _unit_length(key), _unit_length(query) * KEY_SIZE**-0.5
            change = (value - tl.sum(state * key[None, :], axis=1)) * strength
        else:
            change = value * step
        changes, spread_key = tl.broadcast(change[:, None], key[None, :])
        state = tl.fma(changes, spread_key, state)
        result = tl.sum(state * query[None, :], axis=1)
        if skip is not None:
            result += value * skip_factor
        tl.store(out + token * (HEADS * VALUE_SIZE) + rows, result, mask=is_row)
        if target != _NO_STATE:
            tl.store(tile + target.to(tl.int64) * SLOT_STRIDE, state, mask=inside)
