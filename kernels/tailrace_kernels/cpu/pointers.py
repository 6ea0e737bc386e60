"""Raw memory for compiled code: typed pointers, atomics, prefetches and calls.

Nothing here checks bounds. `CpuKernels` checks shapes, and a kernel checks the indices that it reads.
"""

import operator
import platform
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# numba's extension API has no annotations.
intrinsic: Any = extending.intrinsic
type_callable: Any = extending.type_callable
lower_builtin: Any = extending.lower_builtin
register_model: Any = extending.register_model
numba_types: Any = types

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
FIRST_LEVEL, SECOND_LEVEL = 3, 2  # the caches, as `llvm.prefetch` numbers them


class PointerType(types.CPointer):
    """A C pointer that also has `pointer + elements`."""


register_model(PointerType)(extending.models.PointerModel)

# Python passes each of these as an integer address.
Floats: TypeAlias = Annotated[Any, PointerType(types.float32)]
Bytes: TypeAlias = Annotated[Any, PointerType(types.uint8)]
Int32s: TypeAlias = Annotated[Any, PointerType(types.int32)]
Int64s: TypeAlias = Annotated[Any, PointerType(types.int64)]


@type_callable(operator.add)
def _type_advance(context: Any) -> Any:
    def typer(pointer: Any, count: Any) -> Any:
        return pointer if isinstance(pointer, PointerType) and isinstance(count, types.Integer) else None

    return typer


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    count = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return builder.gep(arguments[0], [count])


def call_llvm(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    """Call an LLVM intrinsic or a C library function by name."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@intrinsic
def is_null(typing_context: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda context, builder, _, values: cgutils.is_null(builder, values[0])


@intrinsic
def null_like(typing_context: Any, pointer: Any) -> Any:
    return pointer(pointer), lambda context, builder, _, values: values[0].type(None)


@intrinsic
def address_of(typing_context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(values[0], INT64)


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled function at `address` with a tuple of 64-bit integers and pointers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(INT64, [value.type for value in unpacked])
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.int64(types.int64, arguments), emit


def emit_prefetch(builder: Any, pointer: Any, level: int = SECOND_LEVEL) -> None:
    address, for_reading, as_data = builder.bitcast(pointer, BYTE.as_pointer()), INT32(0), INT32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [address, for_reading, INT32(level), as_data])


def _prefetcher(level: int) -> Any:
    def ask(typing_context: Any, pointer: Any) -> Any:
        return types.void(pointer), lambda context, builder, _, values: emit_prefetch(
            builder, values[0], level
        )

    return intrinsic(ask)


# Each asks for a cache line. Any address will do, mapped or not.
prefetch, prefetch_near = _prefetcher(SECOND_LEVEL), _prefetcher(FIRST_LEVEL)


@intrinsic
def spin_hint(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if platform.machine() == "x86_64":
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return types.void(), emit


@intrinsic
def atomic_load(typing_context: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "seq_cst", 8)

    return types.int64(word), emit


def _atomic_update(operation: str) -> Any:
    def update(typing_context: Any, word: Any, operand: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, *values, "seq_cst")

        return types.int64(word, types.int64), emit

    return intrinsic(update)


atomic_add = _atomic_update("add")
atomic_exchange = _atomic_update("xchg")


@intrinsic
def compare_and_swap(typing_context: Any, word: Any, expected: Any, replacement: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "seq_cst"), 1)

    return types.boolean(word, types.int64, types.int64), emit
