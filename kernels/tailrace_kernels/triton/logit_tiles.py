"""What sampling and logprobs share: a row of logits as tiles, and integers that order logits.

Both take two launches. The first reads every logit once, with many programs for each row, and summarizes each
tile of `TILE` logits. The second has one for each row, which reads the summaries, and then only the tiles
that can still matter.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.reference import sampling as torch_sampling

INFINITE_KEY = tl.constexpr(0x7F800000)
"""The key of an infinite logit. Every NaN's is above it, and minus infinity's is its negative."""
NO_KEY = tl.constexpr(-0x7F800001)
"""Below the key of every logit."""
NO_ID = tl.constexpr(2**31 - 1)
"""Above every token's ID and every tile's number."""
FLOAT32_MAX = tl.constexpr(torch_sampling.FLOAT32_MAX)

_TILE = 128
_TILES_AT_ONCE = 32


class Tiling:
    """How rows of logits are tiled. Only the vocabulary's size decides it, so sums are batch-invariant."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.contiguous()
        if self.logits.data_ptr() % 16:  # Triton would compile another build for a misaligned tensor.
            self.logits = self.logits.clone()
        self.rows, vocabulary = logits.shape
        tiles = triton.cdiv(vocabulary, _TILE)
        self.padded_tiles = triton.next_power_of_2(tiles)
        at_once = min(_TILES_AT_ONCE, self.padded_tiles)
        self.summary_grid = self.rows, triton.cdiv(tiles, at_once)
        self.options: dict[str, Any] = {
            "VOCABULARY": vocabulary,
            "TILE": _TILE,
            "AT_ONCE": at_once,
            "PADDED_TILES": self.padded_tiles,
            "num_warps": max(1, at_once // 4),
            "maxnreg": 255,
            "enable_fp_fusion": False,  # so that an expression gives the same bits wherever it is repeated
        }


@triton.jit
def load_tiles(
    row: tl.tensor, tiles: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits and the token IDs of some tiles, as `[tiles, TILE]`. Logits past the end are -inf."""
    ids = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    return tl.load(row + ids, mask=ids < VOCABULARY, other=float("-inf")), ids


@triton.jit
def is_summarized(
    tiles: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """Which tiles the first launch covers. A few lie past the row's end, which allows wide loads."""
    return tiles < (VOCABULARY + TILE * AT_ONCE - 1) // (TILE * AT_ONCE) * AT_ONCE


@triton.jit
def keys_of(logits: tl.tensor) -> tl.tensor:
    """int32 that rises with the logit, and is the same for both zeros."""
    bits = logits.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, INFINITE_KEY + 1)
    return tl.where((bits < 0) & (magnitude <= INFINITE_KEY), -magnitude, magnitude)


@triton.jit
def logits_of(keys: tl.tensor) -> tl.tensor:
    """The inverse of `keys_of`, with -inf for `NO_KEY`, and `FLOAT32_MAX` for infinity and NaN."""
    magnitude = tl.minimum(tl.abs(keys), tl.where(keys < 0, INFINITE_KEY, INFINITE_KEY - 1))
    size = magnitude.to(tl.float32, bitcast=True)
    return tl.where(keys < 0, -size, size)


@triton.jit
def count_true(flags: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Count in floats, because LLVM would route a count in integers through local memory."""
    return tl.sum(flags.to(tl.float32), axis=AXIS).to(tl.int32)


@triton.jit
def first_best(values: tl.tensor, ids: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest value along an axis, and the lowest of the IDs that have it."""
    best = tl.max(values, axis=AXIS)
    return best, tl.min(tl.where(values == tl.expand_dims(best, AXIS), ids, NO_ID), axis=AXIS)
