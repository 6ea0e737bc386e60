"""Builds a `GroupedMatrix`, or a shard of one, from codes in any format's packing."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.checkpoint.quantization.scheme import ORDER_PARTS, StoredWeight
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_kernels.quantization import GroupedMatrix, Matrix

_SMALLEST_GROUP = 8  # The scales of smaller groups would take about as much memory as widened weights.


class Packing(NamedTuple):
    """How a format lays out its codes."""

    code: Literal["uint4", "uint8", "e2m1"]
    per_element: tuple[int, int]  # how many outputs and inputs one stored element holds
    unpack: Callable[[Tensor], Tensor]  # from the stored tensor to `GroupedMatrix.codes`
    transposed: bool = False  # whether the stored tensor's first dimension is the inputs'

    def stored_shard(self, shard: Shard) -> Shard | None:
        """The same shard of the stored tensor, unless it would split an element."""
        step = self.per_element[shard.dimension]
        if any(run.start % step or run.stop % step for run in shard.kept):
            return None
        kept = [range(run.start // step, run.stop // step) for run in shard.kept]
        return Shard(shard.dimension ^ self.transposed, kept)


class Scales(NamedTuple):
    """A whole matrix's, as `GroupedMatrix` has them."""

    group: int
    scales: Tensor
    zeros: Tensor | None = None
    factor: float | None = None  # for the whole matrix


def read_grouped(
    weight: StoredWeight, inputs: int, packing: Packing, scales: Scales, shard: Shard | None
) -> Matrix:
    """With activation order, the columns are sorted by group, and `order` says where each came from."""
    groups = read_group_indices(weight, inputs, scales.group)
    stored_shard = packing.stored_shard(shard) if shard and not shard.is_scattered else None
    codes, values, zeros = packing.unpack(weight.read_codes(stored_shard)), scales.scales, scales.zeros
    columns = torch.arange(inputs)  # of `codes`
    if shard and shard.dimension == 0:
        rows = shard.indices()
        codes, values = codes if stored_shard else codes[rows], values[rows]
        zeros = None if zeros is None else zeros[rows]
    elif shard:
        groups = groups[shard.indices()]
        columns = torch.arange(shard.size) if stored_shard else shard.indices()
    if (order := activation_order(groups)) is not None:
        groups, columns = groups[order], columns[order]
    size, kept = regroup(groups)
    if not torch.equal(kept, torch.arange(values.shape[1])):
        values, zeros = values[:, kept], None if zeros is None else zeros[:, kept]
    factors = None if scales.factor is None else torch.full((len(codes),), scales.factor, dtype=torch.float32)
    is_odd = packing.code != "uint8" and len(columns) % 2 == 1
    if is_odd or size < min(_SMALLEST_GROUP, len(columns)):
        codes = _select_columns(codes, columns.repeat_interleave(2), packing.code)
        wide = GroupedMatrix(packing.code, codes, 2 * size, values, zeros, factors).widened()[:, ::2]
        return wide.contiguous() if order is None else wide[:, order.argsort()]
    matrix = GroupedMatrix(packing.code, codes, size, values.contiguous(), zeros, factors)
    if not torch.equal(columns, torch.arange(matrix.shape[1])):
        matrix = replace(matrix, codes=_select_columns(codes, columns, packing.code))
    return matrix if order is None else replace(matrix, order=order.int())


def read_group_indices(weight: StoredWeight, inputs: int, group: int) -> Tensor:
    """The group of each input."""
    for part in weight.parts.keys() & ORDER_PARTS:
        groups, count = weight.read(part, (inputs,), torch.int32, torch.int64).long(), -(-inputs // group)
        if part == "weight_g_idx" and (groups == -1).all():  # compressed-tensors' mark for no order
            break
        if groups.min() < 0 or groups.max() >= count:
            wrong = int(groups.min() if groups.min() < 0 else groups.max())
            raise weight.error(part, f"names group {wrong}, but the matrix has {count} groups")
        return groups
    return torch.arange(inputs) // group


def activation_order(groups: Tensor) -> Tensor | None:
    """The inputs sorted by their `groups`, or None if they already are."""
    return groups.argsort(stable=True) if (groups.diff() < 0).any() else None


def regroup(groups: Tensor) -> tuple[int, Tensor]:
    """The largest size that cuts sorted `groups` into runs within one group each, and each run's group."""
    *whole, last = torch.unique_consecutive(groups, return_counts=True)[1].tolist()
    size = math.gcd(*whole) or last
    return size, groups[::size]


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Each byte of a matrix as two, its low 4 bits first."""
    return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)


def as_bytes(words: Tensor) -> Tensor:
    """Little-endian words that are filled from their low bits already hold their codes in order."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _select_columns(codes: Tensor, columns: Tensor, code: str) -> Tensor:
    stored, wanted = codes.numpy(), columns.numpy()  # NumPy gathers bytes several times as fast as torch.
    if code == "uint8":
        return torch.from_numpy(stored.take(wanted, axis=1))
    low, high = (stored.take(each // 2, axis=1) for each in (wanted[0::2], wanted[1::2]))
    low *= np.where(wanted[0::2] % 2, 1, 16).astype(np.uint8)  # Each code moves to its byte's high bits.
    high *= np.where(wanted[1::2] % 2, 1, 16).astype(np.uint8)
    return torch.from_numpy(low // 16 | high & 0xF0)
