"""The causal convolution. A slot holds the last inputs as `[taps - 1, channels]`, oldest first.

A sequence may overwrite its source, so one program for each tile of its channels does all that touches a
slot: it convolves the opening tokens, whose windows reach into the source, and it stores the states. Other
programs convolve all later tokens in parallel.
"""

import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface.recurrent import NO_STATE, Convolution, StateBatch
from tailrace_kernels.triton.activation import sigmoid

_NO_STATE = tl.constexpr(NO_STATE)
_TOKENS, _CHANNELS = tl.constexpr(4), tl.constexpr(256)
_SEARCHED = tl.constexpr(64)  # This many starts or targets are searched at a time.


def convolve(x: Tensor, layer: Convolution, states: Tensor, batch: StateBatch) -> Tensor:
    (tokens, channels), taps, sequences = x.shape, len(layer.weight), len(batch.sources)
    out = x.new_empty(tokens, channels)
    grid = sequences + triton.cdiv(tokens, _TOKENS.value), triton.cdiv(channels, _CHANNELS.value)
    _convolve_kernel[grid](
        *(x, layer.weight, layer.bias, out, states, *batch, sequences, tokens),
        X_STRIDE=x.stride(0),
        SLOT_STRIDE=states.stride(0),
        WIDTH=channels,
        TAPS=taps,
        PADDED_TAPS=triton.next_power_of_2(taps),
        SILU=layer.silu,
        num_warps=1,
        maxnreg=255,
        enable_fp_fusion=False,  # A token must round alike in both kinds of program.
    )
    return out


@triton.jit
def _finish(
    total: tl.tensor, bias: tl.tensor | None, channels: tl.tensor, WIDTH: tl.constexpr, SILU: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + channels, mask=channels < WIDTH, other=0.0)
    return total * sigmoid(total) if SILU else total


@triton.jit
def _input(
    x: tl.tensor, history: tl.tensor, index: tl.tensor, inside: tl.tensor, X_STRIDE: tl.constexpr
) -> tl.tensor:
    """The input of a sequence's token `index`, which may be negative. `history` ends with token -1."""
    is_own = tl.broadcast_to(index, inside.shape) >= 0
    own = tl.load(x + index.to(tl.int64) * X_STRIDE, mask=inside & is_own, other=0.0)
    indices = tl.arange(0, history.shape[0])[:, None] - history.shape[0]
    return own.to(tl.float32) + tl.sum(tl.where(indices == index, history, 0.0), axis=0)


@triton.jit
def _is_opening(rows: tl.tensor, starts: tl.tensor, sequences: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Whether each token is among the first `TAPS - 1` of its sequence."""
    own_starts = tl.zeros([_TOKENS, _SEARCHED], tl.int32)
    for first in range(0, sequences, _SEARCHED):
        indices = first + tl.arange(0, _SEARCHED)[None, :]
        found = tl.load(starts + indices, mask=indices < sequences, other=0)
        own_starts = tl.where(found <= rows, tl.maximum(own_starts, found), own_starts)
    return rows - tl.max(own_starts, axis=1)[:, None] < TAPS - 1


@triton.jit(
    do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["starts", "sources", "targets"]
)
def _convolve_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """The grid is (sequences and then tiles of tokens, tiles of channels)."""
    program, channels = tl.program_id(0), tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    inside = channels < WIDTH
    if program >= sequences:
        rows = (program - sequences) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
        is_later = (rows < tokens) & ~_is_opening(rows, starts, sequences, TAPS)
        if tl.max(is_later.to(tl.int32)) > 0:
            columns, wanted = channels[None, :], is_later & inside[None, :]
            oldest = x + (rows - (TAPS - 1)).to(tl.int64) * X_STRIDE + columns
            totals = tl.zeros([_TOKENS, _CHANNELS], tl.float32)
            for tap in tl.static_range(TAPS):
                inputs = tl.load(oldest + tap * X_STRIDE, mask=wanted, other=0.0).to(tl.float32)
                weights = tl.load(weight + tap * WIDTH + columns, mask=columns < WIDTH, other=0.0)
                totals = tl.fma(inputs, weights, totals)
            results = _finish(totals, bias, columns, WIDTH, SILU)
            tl.store(out + rows.to(tl.int64) * WIDTH + columns, results, mask=wanted)
        return

    start = tl.load(starts + program)
    length = tl.load(starts + program + 1) - start
    if length == 0:
        return
    source, kept = tl.load(sources + program), tl.arange(0, PADDED_TAPS)[:, None] - (PADDED_TAPS - TAPS + 1)
    in_source = states + source.to(tl.int64) * SLOT_STRIDE + kept * WIDTH + channels[None, :]
    is_kept = (tl.broadcast_to(source, kept.shape) != _NO_STATE) & (kept >= 0)
    history = tl.load(in_source, mask=is_kept & inside[None, :], other=0.0)
    tl.debug_barrier()  # Every thread has read the source before any overwrites it.
    own_x = x + start.to(tl.int64) * X_STRIDE + channels
    for index in range(tl.minimum(length, TAPS - 1)):
        total = tl.zeros([_CHANNELS], tl.float32)
        for tap in tl.static_range(TAPS):
            factors = tl.load(weight + tap * WIDTH + channels, mask=inside, other=0.0)
            earlier = _input(own_x, history, tl.cast(index + tap - (TAPS - 1), tl.int32), inside, X_STRIDE)
            total = tl.fma(earlier, factors, total)
        result = _finish(total, bias, channels, WIDTH, SILU)
        tl.store(out + (start + index).to(tl.int64) * WIDTH + channels, result, mask=inside)

    searched = tl.zeros([], tl.int32)
    while searched < length:
        indices = searched + tl.arange(0, _SEARCHED)
        slots = tl.load(targets + start + indices, mask=indices < length, other=_NO_STATE)
        # This is the next token that has a target, or else the last of those that were searched.
        last = tl.min(tl.where(slots != _NO_STATE, indices, searched + _SEARCHED - 1))
        target = tl.sum(tl.where(indices == last, slots, 0))
        if target != _NO_STATE:
            in_target = states + target.to(tl.int64) * SLOT_STRIDE + channels
            for row in tl.static_range(TAPS - 1):
                stored = _input(own_x, history, last + row - (TAPS - 2), inside, X_STRIDE)
                tl.store(in_target + row * WIDTH, stored, mask=inside)
        searched = last + 1
