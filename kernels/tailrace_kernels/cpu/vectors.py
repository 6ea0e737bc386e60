"""Float32 vectors for compiled code, with operators. LLVM fits them to the processor's registers.

A vector has 16 lanes on every processor, and the end of a row is a partly filled vector, not a scalar loop.
So each element is rounded the same way wherever it sits, and a sum has one order.
"""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types

from tailrace_kernels.cpu.compiler import inlined
from tailrace_kernels.cpu.pointers import (
    INT32,
    Floats,
    call_llvm,
    intrinsic,
    lower_builtin,
    register_model,
    type_callable,
)

LANES = 16
FLOAT = ir.FloatType()
Vector: TypeAlias = Any
NO_GELU, EXACT_GELU, TANH_GELU = range(3)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


class VectorType(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.llvm = ir.VectorType(element, lanes)
        super().__init__(f"Vector({element}x{lanes})")


@register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)  # type: ignore[no-untyped-call]


VECTOR, MASK = VectorType(FLOAT, LANES), VectorType(ir.IntType(1), LANES)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    indices = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return shuffle(builder, single, single, [0] * lanes)


def load_vector(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()), align=1)


def store_vector(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """One rounding on a processor with FMA and two on one without, at every vector length."""
    return call_llvm(builder, f"llvm.fmuladd.v{c.type.count}f32", c.type, [a, b, c])


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments, with each scalar broadcast to a vector."""
    return [
        broadcast(builder, context.cast(builder, value, kind, types.float32))
        if isinstance(kind, types.Number)
        else value
        for value, kind in zip(values, signature.args, strict=True)
    ]


def _lanewise(emit: Any) -> Any:
    return lambda context, builder, signature, values: emit(
        builder, *_operands(context, builder, signature, values)
    )


def _define_operator(function: Any, result: VectorType, emit: Any) -> None:
    def typer(left: Any, right: Any) -> Any:
        return result if isinstance(left, VectorType) else None

    type_callable(function)(lambda context: typer)
    for right in (VectorType, types.Number):
        lower_builtin(function, VectorType, right)(_lanewise(emit))


def _comparison(symbol: str) -> Any:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_define_operator(operator.add, VECTOR, ir.IRBuilder.fadd)
_define_operator(operator.sub, VECTOR, ir.IRBuilder.fsub)
_define_operator(operator.mul, VECTOR, ir.IRBuilder.fmul)
_define_operator(operator.truediv, VECTOR, ir.IRBuilder.fdiv)
_define_operator(operator.lt, MASK, _comparison("<"))
_define_operator(operator.gt, MASK, _comparison(">"))
_define_operator(operator.ge, MASK, _comparison(">="))


@intrinsic
def splat(typing_context: Any, number: Any) -> Any:
    return VECTOR(number), _lanewise(lambda builder, vector: vector)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    return VECTOR(a, b, c), _lanewise(multiply_add)


@intrinsic
def where(typing_context: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return VECTOR(mask, chosen, otherwise), _lanewise(ir.IRBuilder.select)


@intrinsic
def maximum(typing_context: Any, new: Any, old: Any) -> Any:
    """The lane-wise maximum, which ignores a NaN in `new`."""

    def emit(builder: Any, new: Any, old: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", new, old), new, old)

    return VECTOR(new, old), _lanewise(emit)


@intrinsic
def any_lane(typing_context: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), list(values))

    return types.boolean(mask), emit


def _reduction(combine: Any) -> Any:
    def reduce(typing_context: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            rest = values[0]
            while (half := rest.type.count // 2) > 0:
                low, high = (shuffle(builder, rest, rest, range(at, at + half)) for at in (0, half))
                rest = combine(builder, low, high)
            return builder.extract_element(rest, INT32(0))

        return types.float32(vector), emit

    return intrinsic(reduce)


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def load(typing_context: Any, pointer: Any) -> Any:
    return VECTOR(pointer), lambda context, builder, _, values: load_vector(builder, values[0], FLOAT, LANES)


@intrinsic
def store(typing_context: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, vector), lambda context, builder, _, values: store_vector(builder, *values)


@intrinsic
def first_lanes(typing_context: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        indices = ir.VectorType(INT32, LANES)(list(range(LANES)))
        return builder.icmp_signed("<", indices, broadcast(builder, builder.trunc(values[0], INT32)))

    return MASK(types.int64), emit


@intrinsic
def lanes_of_bits(typing_context: Any, bits: Any) -> Any:
    """The mask whose lane `n` is bit `n` of an integer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.trunc(values[0], ir.IntType(LANES)), MASK.llvm)

    return MASK(types.int64), emit


def _masked_load(builder: Any, pointer: Any, mask: Any, fill: Any) -> Any:
    arguments = [pointer, INT32(4), mask, fill]
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", fill.type, arguments)


def _masked_store(builder: Any, pointer: Any, mask: Any, vector: Any) -> None:
    call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), [vector, pointer, INT32(4), mask])


@intrinsic
def _load_where(typing_context: Any, pointer: Any, mask: Any, fill: Any) -> Any:
    return VECTOR(pointer, mask, fill), _lanewise(_masked_load)


@intrinsic
def _store_where(typing_context: Any, pointer: Any, mask: Any, vector: Any) -> Any:
    return types.void(pointer, mask, vector), _lanewise(_masked_store)


@inlined
def load_some(pointer: Floats, count: int, fill: float) -> Vector:
    """Up to `count` elements, then `fill`. Memory past them is not touched."""
    return load(pointer) if count >= LANES else _load_where(pointer, first_lanes(count), fill)


@inlined
def store_some(pointer: Floats, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(pointer, vector)
    else:
        _store_where(pointer, first_lanes(count), vector)


@intrinsic
def _low_bits_as_exponent(typing_context: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.bitcast(vector, ir.VectorType(INT32, LANES))
        return builder.bitcast(builder.shl(bits, broadcast(builder, INT32(23))), vector.type)

    return VECTOR(vector), _lanewise(emit)


@inlined
def exp_of_nonpositive(x: Vector) -> Vector:
    """e**x as 2**n * e**r. Exactly 1 at 0, and exactly 0 below -80, which keeps slow subnormals away."""
    rounder = 1.5 * 2**23 + 127  # adding it rounds to a whole n, and leaves n + 127 in the low bits
    shifted = fma(x, 1.4426950408889634, rounder)
    n = shifted - rounder
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # ln 2 in two parts, the larger one exact
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return where(x < -80.0, 0.0, series * _low_bits_as_exponent(shifted))


@inlined
def silu(x: Vector) -> Vector:
    negative = x < 0.0
    small = exp_of_nonpositive(where(negative, x, x * -1.0))
    return where(negative, x * small, x) / (small + 1.0)


@inlined
def sigmoid(x: Vector) -> Vector:
    negative = x < 0.0
    small = exp_of_nonpositive(where(negative, x, x * -1.0))
    return where(negative, small, 1.0) / (small + 1.0)


@inlined
def tanh(x: Vector) -> Vector:
    negative = x < 0.0
    small = exp_of_nonpositive(where(negative, x, x * -1.0) * 2.0)
    return where(negative, small - 1.0, fma(small, -1.0, 1.0)) / (small + 1.0)


@inlined
def gelu(x: Vector, kind: int) -> Vector:
    """`x` times the normal CDF, or its tanh approximation, computed from the tail beyond `|x|`."""
    negative = x < 0.0
    size = where(negative, x * -1.0, x)
    if kind == TANH_GELU:
        small = exp_of_nonpositive(size * fma(x * x, -0.044715 * _TANH_SLOPE, -_TANH_SLOPE))
        tail = small / (small + 1.0)
    else:  # Abramowitz and Stegun's 26.2.17, which is within 7.5e-8
        t = splat(1.0) / fma(size, 0.2316419, 1.0)
        series = fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
        tail = fma(series, t, 0.319381530) * t * (exp_of_nonpositive(x * x * -0.5) * _NORMAL_PEAK)
    return x * where(negative, tail, fma(tail, -1.0, 1.0))
