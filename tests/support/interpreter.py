"""Triton's tests run on a GPU if there is one, and else on the CPU under Triton's interpreter."""

import ctypes
import importlib
import itertools
import os
import pkgutil
import random
import sys

import numpy
import pytest
import torch

# Triton reads this when it is first imported, which a library may do before any test of ours asks for it.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
PACKAGE = "tailrace_kernels.triton"

# Triton 3.6's interpreter causes this warning in any loop whose bounds are computed.
quiet_interpreter = pytest.mark.filterwarnings(
    "ignore:Conversion of an array with ndim > 0:DeprecationWarning"
)


def multiply_in_order(monkeypatch):
    """The interpreter multiplies tiles with NumPy's BLAS, where a row's bits depend on its place."""
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b).sum(axis=1))


def add_like_tensor_cores(monkeypatch):
    """The interpreter adds a product to its accumulator whole, and tensor cores add 16 terms at a time."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    multiply_in_order(monkeypatch)
    dot = InterpreterBuilder.create_dot

    def dot_in_steps(builder, a, b, total, *options):
        for start in range(0, len(b.data), 16):
            left, right = a.data[:, start : start + 16].copy(), b.data[start : start + 16].copy()
            total = dot(builder, TensorHandle(left, a.dtype), TensorHandle(right, b.dtype), total, *options)
        return total

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_steps)


def compute_in_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as integers, and would compute with those. Let torch convert them."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)

    def narrow(values, dtype):
        if dtype.scalar != tl.bfloat16:
            return values
        rounded = torch.tensor(values.data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)

    def constant(builder, value):
        return narrow(builder.get_fp32(value), tl.bfloat16)

    def convert(builder, source, dtype):
        wide_type = tl.float32 if dtype.scalar == tl.bfloat16 else dtype
        return narrow(cast(builder, widen(source), wide_type), dtype)

    def compute(builder, a, b, operation):
        return narrow(binary(builder, widen(a), widen(b), operation), a.dtype)

    def multiply(builder, a, b, *others):
        return dot(builder, widen(a), widen(b), *others)

    cast, binary, dot = (getattr(InterpreterBuilder, n) for n in ("cast_impl", "binary_op", "create_dot"))
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", constant, raising=False)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", convert)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", compute)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", multiply)


def with_each_choice_of_tiles(monkeypatch, multiply):
    """The results of `multiply`, a product with one weight, under each choice of tiles for that weight."""
    from tailrace_kernels.triton import matmul

    choices = []

    def note_choices(rows, *arguments):
        choices.extend(matmul.candidate_tiles(*arguments))
        return choices[0]

    monkeypatch.setattr(matmul, "choose_tiles", note_choices)
    yield multiply()
    for tiles in choices[1:]:
        monkeypatch.setattr(matmul, "choose_tiles", lambda *_, tiles=tiles: tiles)
        yield multiply()


def backend_modules():
    found = pkgutil.walk_packages(importlib.import_module(PACKAGE).__path__, f"{PACKAGE}.")
    return [importlib.import_module(module.name) for module in found]


@pytest.fixture(scope="session", autouse=True)
def strict_interpreter():
    """A GPU runs programs in any order and hands out used memory, so every interpreted test gets both."""
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            _shuffle_programs(patch)
            _poison_fresh_tensors(patch)
        yield


def _shuffle_programs(patch):
    """Run a grid's programs out of order. The order depends only on the grid, so a failure repeats."""
    from triton.runtime.interpreter import InterpreterBuilder

    set_grid, set_program = InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx
    substitutes = {}

    def set_grid_and_shuffle(builder, *grid):
        programs = list(itertools.product(*map(range, grid)))
        shuffled = random.Random(str(grid)).sample(programs, len(programs))
        substitutes.clear()
        substitutes.update(zip(programs, shuffled[::-1] if shuffled == programs else shuffled, strict=True))
        set_grid(builder, *grid)

    patch.setattr(InterpreterBuilder, "set_grid_dim", set_grid_and_shuffle)
    patch.setattr(InterpreterBuilder, "set_grid_idx", lambda self, *at: set_program(self, *substitutes[at]))


def _poison(tensor):
    """Fill floats with NaN and integers with huge values. Some tests count torch operations, so use none."""
    if tensor.device.type == "cpu":
        ctypes.memset(tensor.data_ptr(), 0xFF if tensor.is_floating_point() else 0x7F, tensor.nbytes)
    return tensor


class _PoisoningTorch:
    """Stands for `torch` in the back end's modules. `torch.device` as a context needs the real `empty`."""

    def __getattr__(self, name):
        found = getattr(torch, name)
        if name in ("empty", "empty_like"):
            return lambda *arguments, **options: _poison(found(*arguments, **options))
        return found


def _poison_fresh_tensors(patch):
    new_empty = torch.Tensor.new_empty

    def poisoning_new_empty(*arguments, **options):
        fresh = new_empty(*arguments, **options)
        return _poison(fresh) if sys._getframe(1).f_globals.get("__name__", "").startswith(PACKAGE) else fresh

    patch.setattr(torch.Tensor, "new_empty", poisoning_new_empty)
    for module in backend_modules():
        if hasattr(module, "torch"):
            patch.setattr(module, "torch", _PoisoningTorch())
