"""Compiles annotated Python functions with numba, and caches the machine code on disk."""

import contextlib
import functools
import hashlib
import os
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import numba
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from tailrace_kernels.cpu.machine import target_description
from tailrace_kernels.cpu.pointers import intrinsic, numba_types

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: LLVM may neither reorder a sum nor fuse a multiply and an add unless the source says so.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


def inlined(function: Function) -> Function:
    """Compile a function that only other compiled code can call."""
    no_wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, **no_wrappers, **OPTIONS)(function))


@functools.cache
def compile_function(function: Callable[..., int], *constants: int) -> Any:
    """Compile a C function. With `constants`, `function` is a factory that makes it from them."""
    source: Any = function(*constants) if constants else function
    # numba names its cache files and symbols after the function, so each variant needs its own name.
    source.__qualname__ = "_".join([source.__name__, *map(str, constants)])
    *arguments, result = map(numba_type, source.__annotations__.values())
    folder, settings = cache_folder(), cast(Any, numba.config)
    users_folder, settings.CACHE_DIR = settings.CACHE_DIR, str(folder or "")
    try:
        return numba.cfunc(result(*arguments), cache=folder is not None, **OPTIONS)(source)
    finally:
        settings.CACHE_DIR = users_folder


@functools.cache
def compile_for_each_height(factory: Callable[..., Any], tallest: int, *constants: int) -> Tensor:
    """The addresses of a tile function, indexed by its number of rows."""
    heights = range(1, tallest + 1)
    return torch.tensor([0, *(compile_function(factory, rows, *constants).address for rows in heights)])


@functools.cache
def cache_folder() -> Path | None:
    """A writable folder for this exact source and processor, or None if there is no such place.

    numba alone would notice a change only in the file that defines a kernel, not in those that it calls.
    """
    digest = hashlib.sha256(repr((numba.__version__, target_description())).encode())
    package = Path(__file__).parents[1]
    with_constants = [
        package / name for name in ("logit_options.py", "interface/recurrent.py", "reference/sampling.py")
    ]
    for path in (*sorted(package.glob("cpu/*.py")), *with_constants):
        digest.update(path.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (os.environ.get("NUMBA_CACHE_DIR"), user_cache, Path(__file__).parent / "__pycache__"):
        if root and not str(root).startswith("~"):  # `expanduser` leaves the tilde if the user has no home.
            folder = Path(root, "tailrace", "kernels", digest.hexdigest()[:24])
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    return None


def numba_type(annotation: Any) -> Any:
    return {int: types.int64, float: types.float64}.get(annotation) or get_args(annotation)[1]


@functools.cache
def job_layout(job_class: type) -> struct.Struct:
    """The bytes of a job, which is a kernel's NamedTuple of arguments. `read_job` reads them back."""
    return struct.Struct(
        "".join("d" if kind is float else "q" for kind in job_class.__annotations__.values())
    )


@intrinsic
def read_job(typing_context: Any, address: Any, job_class: Any) -> Any:
    fields = [numba_type(annotation) for annotation in job_class.instance_class.__annotations__.values()]
    job = numba_types.BaseTuple.from_types(fields, job_class.instance_class)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], ir.PointerType(context.get_value_type(job))), align=1)

    return job(types.int64, job_class), emit
