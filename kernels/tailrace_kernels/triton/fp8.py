"""Conversions to and from E4M3. They use integer operations, because sm_80 has no instruction for them."""

import torch
import triton
import triton.language as tl

DTYPE = torch.float8_e4m3fn
DECODE_SCALE = tl.constexpr(256.0)
"""`decode` leaves int8 values this many times too small, because float16's exponent bias is 8 more.

Scaling a finished sum is cheaper than scaling each of its terms.
"""

_BITS_OF_LARGEST = tl.constexpr(0x43E00000)  # 448, as float32
_BITS_OF_SMALLEST_NORMAL = tl.constexpr(0x3C800000)  # 2**-6


def as_argument(cache: torch.Tensor) -> torch.Tensor:
    """View an FP8 cache as int8, which is how `encode` and `decode` recognize one."""
    return cache.view(torch.int8) if cache.dtype == DTYPE else cache


@triton.jit
def encode(values: tl.tensor, CACHE_TYPE: tl.constexpr) -> tl.tensor:
    """Convert float32 to the cache's type. E4M3 rounds to the nearest even, and saturates."""
    if tl.int8 == CACHE_TYPE:
        bits = values.to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, _BITS_OF_LARGEST)
        normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # At 2**14 float32's last place is 2**-9, the step between subnormals, so the addition rounds.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        values = tl.where(magnitude < _BITS_OF_SMALLEST_NORMAL, subnormal, normal) | ((bits >> 31) << 7)
    return values.to(CACHE_TYPE)


@triton.jit
def decode(stored: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Convert cached values exactly to `TYPE`. E4M3 that comes as int8 is divided by `DECODE_SCALE`."""
    if stored.dtype == tl.int8:
        # Shift the sign, exponent and fraction into float16's fields, which also suits subnormals.
        bits = (stored.to(tl.int16) << 7) & ~0x4000
        stored = bits.to(tl.float16, bitcast=True)
    elif stored.dtype == tl.float8e4nv:
        stored = stored.to(tl.float16)
    if stored.dtype != TYPE:  # Converting straight to bfloat16 is slow on sm_90, and fails to build on sm_89.
        stored = stored.to(tl.float32)
    return stored.to(TYPE)
