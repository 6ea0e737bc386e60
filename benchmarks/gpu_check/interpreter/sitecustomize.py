"""Prepares Triton's interpreter in every process of a `--tiny` run, which has this folder on its path."""

from types import SimpleNamespace
from typing import Any

import numpy
from triton.runtime import interpreter

_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_with_index(tensor: Any, scope: Any) -> None:
    """Triton 3.6 reads a loop's bound by `int` of an array of one element, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _multiply_in_order(a: Any, b: Any, dtype: Any) -> Any:
    """With NumPy's BLAS a row's bits depend on its place in the tile, which on a GPU they do not."""
    return (a.astype(dtype)[..., None] * b[..., None, :, :]).sum(axis=-2)


interpreter._patch_lang_tensor = _patch_tensor_with_index
interpreter.np = SimpleNamespace(**vars(numpy) | {"matmul": _multiply_in_order})
