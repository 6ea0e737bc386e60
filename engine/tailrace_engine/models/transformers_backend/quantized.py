"""Carries quantized matrices through transformers' loading, which renames, stacks and joins tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tailrace_kernels.quantization import Matrix, stack_widened

_ATEN = torch.ops.aten


class QuantizedTensor(Tensor):
    """A matrix, or a stack of matrices. Any operation but stacking them or joining their rows widens it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, parts: list[list[Matrix]]
    ) -> "QuantizedTensor":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, parts: list[list[Matrix]]) -> None:
        self.parts = parts  # for each matrix, the pieces that hold its rows

    def widened(self) -> Tensor:
        return (
            stack_widened([part for matrix in self.parts for part in matrix]).view(self.shape).to(self.dtype)
        )

    def rows(self, number: int, rows: Tensor) -> Matrix:
        """The ascending `rows` of one matrix of a stack, still quantized if they lie in one piece."""
        start = 0
        for part in self.parts[number]:
            if not isinstance(part, Tensor) and start <= rows[0] and rows[-1] < start + part.shape[0]:
                return part.select_rows(rows - start)
            start += part.shape[0]
        return stack_widened(self.parts[number])[rows]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is _ATEN.detach.default:
            return cls(args[0].shape, args[0].dtype, args[0].parts)
        if function in (_ATEN.stack.default, _ATEN.cat.default) and all(isinstance(t, cls) for t in args[0]):
            tensors, dimension = args[0], args[1] if len(args) > 1 else 0
            shape = function([torch.empty(each.shape, device="meta") for each in tensors], dimension).shape
            if function is _ATEN.stack.default and (len(shape), dimension) == (3, 0):
                return cls(shape, tensors[0].dtype, [each.parts[0] for each in tensors])
            if function is _ATEN.cat.default and dimension in (len(shape) - 2, -2):
                by_matrix = zip(*(each.parts for each in tensors), strict=True)
                return cls(shape, tensors[0].dtype, [[p for parts in m for p in parts] for m in by_matrix])
        args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs or {}))
        return function(*args, **kwargs)
