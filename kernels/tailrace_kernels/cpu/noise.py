"""The sampler's Gumbel noise, as `torch_sampling` defines it, for a vector of neighbouring tokens."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.compiler import inlined
from tailrace_kernels.cpu.pointers import INT32, INT64, intrinsic
from tailrace_kernels.cpu.vectors import LANES, VECTOR, Vector, broadcast, fma, where
from tailrace_kernels.torch_sampling import GOLDEN_GAMMA, KEY_MULTIPLIERS, LARGEST_UNIFORM, TOKEN_MULTIPLIERS

_WORDS = ir.VectorType(INT32, LANES)
_GAMMA, _FIRST, _SECOND = (np.uint64(constant % 2**64) for constant in (GOLDEN_GAMMA, *KEY_MULTIPLIERS))
_LN_2 = math.log(2)
_ROUNDING = 1e-3  # more than a bound, or a score that is near the best, can be off in float32


@inlined
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inlined
def noise_key(seed: int, position: int) -> np.uint64:
    return _mix(_mix(np.uint64(seed)) + np.uint64(position + 1) * _GAMMA)


@intrinsic
def _hashes(typing_context: Any, key: Any, first_token: Any) -> Any:
    """Each token's 32-bit hash, rounded to float32."""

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
        return builder.uitofp(fold(bits, 14), VECTOR.llvm)

    return VECTOR(types.uint64, types.int64), emit


@intrinsic
def _bits_as_number(typing_context: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sitofp(builder.bitcast(values[0], _WORDS), VECTOR.llvm)

    return VECTOR(vector), emit


@inlined
def uniforms(key: np.uint64, first_token: int) -> Vector:
    values = (_hashes(key, first_token) + 0.5) * 2.0**-32
    return where(values > LARGEST_UNIFORM, LARGEST_UNIFORM, values)


@inlined
def gumbel(uniform: float) -> float:
    return -math.log(-math.log1p(-uniform))


@inlined
def gumbel_bound(uniforms: Vector) -> Vector:
    """At least the noise. That is under `-log(uniform)`, and a float's bits are a lower bound on its log."""
    return fma(_bits_as_number(uniforms), -_LN_2 / 2**23, 127 * _LN_2 + _ROUNDING)
