"""Collects one projection of a layer's experts, one at a time, in the form that one launch reads."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from tailrace_kernels.quantization import Matrix, stack_widened
from tailrace_kernels.triton import packed
from tailrace_kernels.triton.packed import PackedMatrix
from tailrace_kernels.triton.packed_matmul import look_up


class ExpertWeights:
    """Quantized experts stay packed if all have the same code and groups. Otherwise all are widened."""

    def __init__(self, count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._count, self._device, self._dtype = count, device, dtype
        self._stored = 0
        self.weights: Tensor | PackedMatrix = torch.empty(0)
        self.biases: Tensor | None = None

    def append(self, parts: Sequence[Matrix], biases: Sequence[Tensor]) -> None:
        """The next expert's matrix, or its gate and up matrices, whose rows then alternate."""
        index, matrix = self._stored, self._packed(parts)
        shape = self._count, sum(part.shape[0] for part in parts), parts[0].shape[1]
        if index == 0:
            self.biases = self._empty(shape[:2]) if biases else None
            self.weights = _map(self._one_for_each, matrix) if matrix else self._empty(shape)
        if isinstance(self.weights, PackedMatrix):
            if matrix and _format(matrix) == _format(self.weights):
                self.weights = self._store(self.weights, index, matrix)
            else:
                self.weights = self._widened(self.weights)
        if isinstance(self.weights, Tensor):
            for first, part in enumerate(parts):
                self.weights[index, first :: len(parts)].copy_(stack_widened([part]).detach())
        if self.biases is not None:
            for first, bias in enumerate(biases):
                self.biases[index, first :: len(parts)].copy_(bias.detach())
        self._stored += 1

    def _packed(self, parts: Sequence[Matrix]) -> PackedMatrix | None:
        kinds = set(map(packed.kind_of, parts))
        if len(kinds) > 1 or None in kinds or (self._stored and isinstance(self.weights, Tensor)):
            return None
        return packed.pack(parts, self._device, self._dtype, alternate=True)

    def _store(self, every: PackedMatrix, index: int, matrix: PackedMatrix) -> PackedMatrix:
        """Once one expert has zero points or an activation order, all do."""
        if every.zeros is not None or matrix.zeros is not None:
            every, matrix = (packed.with_zeros(each, self._dtype) for each in (every, matrix))
        if every.order is not None or matrix.order is not None:
            every, matrix = map(packed.with_order, (every, matrix))
        for name, tensor in _tensors(every).items():
            tensor[index].copy_(getattr(matrix, name))
        return every

    def _widened(self, every: PackedMatrix) -> Tensor:
        wide = self._empty(every.shape)
        rows = torch.arange(every.outputs, device=self._device, dtype=torch.int32)
        for index in range(self._stored):
            wide[index].copy_(look_up(rows, _map(operator.itemgetter(index), every), self._dtype))
        return wide

    def _empty(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def _one_for_each(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty(self._count, *tensor.shape)


def _format(matrix: PackedMatrix) -> tuple[object, ...]:
    return matrix.code, matrix.group, matrix.scales.dtype


def _tensors(matrix: PackedMatrix) -> dict[str, Tensor]:
    values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _map(change: Callable[[Tensor], Any], matrix: PackedMatrix) -> PackedMatrix:
    return replace(matrix, **{name: change(tensor) for name, tensor in _tensors(matrix).items()})
