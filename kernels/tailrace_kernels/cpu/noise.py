"""The sampler's Gumbel noise, as `reference.sampling` defines it, and a quick bound on it."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.compiler import inlined
from tailrace_kernels.cpu.pointers import INT32, INT64, intrinsic
from tailrace_kernels.cpu.vectors import LANES, VECTOR, Vector, broadcast, fma
from tailrace_kernels.reference.sampling import (
    GOLDEN_GAMMA,
    KEY_MULTIPLIERS,
    LARGEST_UNIFORM,
    TOKEN_MULTIPLIERS,
)

_WORDS = ir.VectorType(INT32, LANES)
_GAMMA, _FIRST, _SECOND = (np.uint64(constant % 2**64) for constant in (GOLDEN_GAMMA, *KEY_MULTIPLIERS))
_LN_2 = math.log(2)
_LOW_HALF = 2**32 - 1
_ROUNDING = 1e-3  # This covers float32's rounding and the hash's omitted last step.


@inlined
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inlined
def noise_key(seed: int, position: int) -> np.uint64:
    return _mix(_mix(np.uint64(seed)) + np.uint64(position + 1) * _GAMMA)


@inlined
def gumbel(key: np.uint64, token: int) -> float:
    bits = (np.int64(key) + token) & _LOW_HALF
    bits = ((bits ^ (bits >> 17)) * TOKEN_MULTIPLIERS[0] + (np.int64(key) >> 32)) & _LOW_HALF
    bits = ((bits ^ (bits >> 11)) * TOKEN_MULTIPLIERS[1]) & _LOW_HALF
    bits = ((bits ^ (bits >> 15)) * TOKEN_MULTIPLIERS[2]) & _LOW_HALF
    uniform = np.float64(np.float32(bits ^ (bits >> 14)) + np.float32(0.5)) * 2.0**-32
    return -math.log(-math.log1p(-min(uniform, LARGEST_UNIFORM)))


@inlined
def gumbel_bounds(key: np.uint64, first_token: int) -> Vector:
    """An upper bound on the noise of each of 16 tokens.

    The noise is less than `-log(uniform)`, and a float's bits, read as an integer, bound its logarithm.
    """
    return fma(_bits_of_hashes(key, first_token), -_LN_2 / 2**23, (127 + 31) * _LN_2 + _ROUNDING)


@intrinsic
def _bits_of_hashes(typing_context: Any, key: Any, first_token: Any) -> Any:
    """The float32 bits of half of each token's hash. The last step of the hash is left out."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        key, first_token = values

        def low_half(number: Any) -> Any:
            return broadcast(builder, builder.trunc(number, INT32))

        def fold(bits: Any, shift: int) -> Any:
            return builder.xor(bits, builder.lshr(bits, _WORDS([shift] * LANES)))

        first, second, third = (_WORDS([multiplier] * LANES) for multiplier in TOKEN_MULTIPLIERS)
        bits = builder.add(low_half(builder.add(key, first_token)), _WORDS(list(range(LANES))))
        bits = builder.add(builder.mul(fold(bits, 17), first), low_half(builder.lshr(key, INT64(32))))
        bits = builder.mul(fold(builder.mul(fold(bits, 11), second), 15), third)
        halves = builder.sitofp(builder.lshr(bits, _WORDS([1] * LANES)), VECTOR.llvm)
        return builder.sitofp(builder.bitcast(halves, _WORDS), VECTOR.llvm)

    return VECTOR(types.uint64, types.int64), emit
