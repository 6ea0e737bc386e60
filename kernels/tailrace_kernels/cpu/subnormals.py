"""Keeps subnormal numbers, on which x86 processors can be a hundred times slower, out of a kernel."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tailrace_kernels.cpu.pointers import INT32, INT64, call_llvm, intrinsic

_IS_X86 = platform.machine() == "x86_64"
_ZERO_RESULTS, _ZERO_OPERANDS = 1 << 15, 1 << 6  # the FTZ and DAZ bits of the MXCSR register


def _set_mode(builder: Any, mode: Any) -> None:
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [cgutils.alloca_once_value(builder, mode)])


@intrinsic
def flush_subnormals(typing_context: Any) -> Any:
    """Make this thread treat subnormal numbers as zero. The result must be given to `restore_mode`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not _IS_X86:
            return INT64(0)
        word = cgutils.alloca_once(builder, INT32)
        call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [word])
        mode = builder.load(word)
        _set_mode(builder, builder.or_(mode, INT32(_ZERO_RESULTS | _ZERO_OPERANDS)))
        return builder.zext(mode, INT64)

    return types.int64(), emit


@intrinsic
def restore_mode(typing_context: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _IS_X86:
            _set_mode(builder, builder.trunc(values[0], INT32))

    return types.void(types.int64), emit
