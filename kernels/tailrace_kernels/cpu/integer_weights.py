"""Packs matrices for the integer product, with a checkpoint's own codes where those fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu import machine
from tailrace_kernels.cpu.integer_formats import (
    EIGHT_BITS,
    FLOAT4,
    LEVELS,
    SCALE_TYPES,
    TRAILER_BYTES,
    UINT4,
    UINT8,
    ZERO_POINTS,
    Format,
)
from tailrace_kernels.cpu.integer_rounding import WEIGHT_ROUNDERS, WeightJob
from tailrace_kernels.cpu.launcher import Launcher
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.cpu.weights import SLAB_ELEMENTS, Arena, PackedMatrix, round_up
from tailrace_kernels.quantization import GroupedMatrix, Matrix

_CODES = {"uint8": UINT8, "uint4": UINT4, "e2m1": FLOAT4}


@dataclass(frozen=True, slots=True)
class IntegerMatrix(PackedMatrix):
    """Its panels are bytes, `[panels, groups, columns * format.group_bytes]`."""

    output_scales: Tensor
    format: Format
    fields: tuple[Tensor, Tensor, Tensor]  # `_fields` of the panels
    order: Tensor | None  # as in `GroupedMatrix`

    @property
    def depth(self) -> int:
        """The 32-bit words that a rounded row of inputs takes."""
        return self.panels.shape[1] * (self.format.group + TRAILER_BYTES) // 4

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the matrix, as float32."""
        layout, (codes, scales, zeros) = self.format, self.fields
        if layout == EIGHT_BITS and self.order is None:  # Each step reads this table, and numpy is quicker.
            ids = indices.numpy()
            levels = codes.numpy()[divmod(ids, codes.shape[1])].reshape(
                len(ids), codes.shape[2] * layout.group
            )
            centred = levels[:, : self.inputs] - np.float32(ZERO_POINTS[UINT8])
            return torch.from_numpy(centred * self.output_scales.numpy()[ids, None])
        place = indices // codes.shape[1], indices % codes.shape[1]
        codes = codes[place]
        if layout.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=3)
        if layout.code in LEVELS:
            codes = torch.tensor(LEVELS[layout.code])[codes.int()]
        rows = codes.flatten(2).float() - (zeros[place] if layout.has_zeros else ZERO_POINTS[layout.code])
        if layout.scale_type:
            rows *= scales[place].contiguous().view(layout.scale_type)
        rows = rows.flatten(1)[:, : self.inputs] * self.output_scales[indices, None]
        return rows if self.order is None else rows[:, self.order.argsort()]


def _fields(panels: Tensor, layout: Format, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the codes, scales and zero points, each in bytes as `[panels, columns, groups, ...]`."""
    sizes = layout.code_bytes, layout.scale_bytes, layout.has_zeros
    codes, scales, zeros = panels.split_with_sizes([columns * size for size in sizes], dim=2)
    return (
        torch.unflatten(codes, 2, (-1, columns, 4)).permute(0, 3, 1, 2, 4),
        torch.unflatten(scales, 2, (columns, layout.scale_bytes)).transpose(1, 2),
        torch.unflatten(zeros, 2, (columns, layout.has_zeros)).transpose(1, 2),
    )


def own_format(parts: Sequence[Matrix], most_bits: int) -> Format | None:
    """The format that holds the codes of all the parts as they are, if there is one."""
    grouped = [part for part in parts if isinstance(part, GroupedMatrix)]
    if len(grouped) < len(parts):
        return None
    first, inputs = grouped[0], grouped[0].shape[1]
    if not all(part.code == first.code and _same_order(part.order, first.order) for part in grouped):
        return None
    groups = [part.group for part in grouped if part.group < inputs]
    group = next((size for size in (64, 32, 16) if all(each % size == 0 for each in groups)), None)
    scale_type = first.scales.dtype
    if any(part.scales.dtype != scale_type for part in grouped) or (
        scale_type == torch.float16 and not machine.converts_float16()
    ):
        scale_type = torch.float32
    has_zeros = any(part.zeros is not None for part in grouped)
    if group is None or (has_zeros and first.code == "e2m1"):
        return None
    layout = Format(_CODES[first.code], group, SCALE_TYPES.index(scale_type) if groups else 0, int(has_zeros))
    return layout if layout.bits <= most_bits else None


def _same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


class IntegerPacker:
    """Packs a slab of rows at a time, so that no large matrix is ever held widened."""

    def __init__(self, launcher: Launcher, threads: int, columns: int, arena: Arena) -> None:
        self._launcher, self._threads, self._columns, self._arena = launcher, threads, columns, arena

    def round(self, parts: Sequence[Matrix], layout: Format) -> IntegerMatrix:
        matrix = self._allocate(parts, layout, None)
        depth = matrix.panels.shape[1] * layout.group
        slab = torch.empty(0, depth, dtype=torch.float32)
        for start, height, pieces in self._slabs(parts, matrix):
            slab, filled = slab.resize_(height, depth), 0  # Fresh memory would cost more than the rounding.
            for piece in pieces:
                plain = piece.detach() if isinstance(piece, Tensor) else piece.widened()
                slab[filled : filled + len(plain), : matrix.inputs] = plain
                filled += len(plain)
            slab[filled:], slab[:, matrix.inputs :] = 0, 0
            panel = matrix.panels[start // self._columns]
            with self._launcher.lock:
                job = WeightJob(
                    *(slab.data_ptr(), depth, panel.data_ptr(), panel.nbytes, self._columns),
                    matrix.output_scales[start:].data_ptr(),
                    self._launcher.scratch(4 * self._threads * (depth + LANES) * LANES),
                )
                self._launcher.run(job, (WEIGHT_ROUNDERS[layout], height // LANES))
        return matrix

    def keep(self, parts: Sequence[Matrix], layout: Format) -> IntegerMatrix:
        """`layout` is the parts' `own_format`."""
        assert isinstance(parts[0], GroupedMatrix)
        order, inputs = parts[0].order, parts[0].shape[1]
        if order is not None:
            order = order.to(torch.int32, copy=True).contiguous()
            if not torch.equal(order.sort().values, torch.arange(inputs, dtype=torch.int32)):
                raise ValueError(f"an activation order must name each of the {inputs} inputs once")
        matrix = self._allocate(parts, layout, order)
        for start, height, pieces in self._slabs(parts, matrix):
            by_field = zip(*(_own_fields(piece, layout) for piece in pieces), strict=True)
            *fields, output_scales = (_stack(each, height) for each in by_field)
            matrix.output_scales[start : start + height] = output_scales
            for target, field in zip(matrix.fields, fields, strict=True):
                panels = target[start // self._columns : (start + height) // self._columns]
                panels.copy_(field.view(panels.shape))
        return matrix

    def _allocate(self, parts: Sequence[Matrix], layout: Format, order: Tensor | None) -> IntegerMatrix:
        outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        if any(part.shape[1] != inputs for part in parts):
            raise ValueError(f"cannot stack matrices of shapes {[list(part.shape) for part in parts]}")
        padded = round_up(outputs, 2 * self._columns)
        shape = padded // self._columns, -(-inputs // layout.group), self._columns * layout.group_bytes
        panels, scales = self._arena.take(shape, torch.uint8), torch.empty(padded, dtype=torch.float32)
        return IntegerMatrix(
            panels, outputs, inputs, scales, layout, _fields(panels, layout, self._columns), order
        )

    def _slabs(
        self, parts: Sequence[Matrix], matrix: IntegerMatrix
    ) -> Iterator[tuple[int, int, list[Matrix]]]:
        """Each slab's first row, its height with any padding, and the pieces of the parts that are in it."""
        height = round_up(max(1, SLAB_ELEMENTS // matrix.inputs), 2 * self._columns)
        for start in range(0, matrix.outputs, height):
            pieces: list[Matrix] = []
            first = start
            for part in parts:
                low, high = max(first, 0), min(first + height, part.shape[0])
                if low < high:
                    pieces.append(
                        part[low:high]
                        if isinstance(part, Tensor)
                        else part.select_rows(torch.arange(low, high))
                    )
                first -= part.shape[0]
            yield start, min(height, len(matrix.output_scales) - start), pieces


def _stack(pieces: Sequence[Tensor], height: int) -> Tensor:
    padding = pieces[0].new_zeros(height - sum(map(len, pieces)), *pieces[0].shape[1:])
    return torch.cat([*pieces, padding])


def _own_fields(part: Matrix, layout: Format) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bytes of each row's codes, scales and zero points, and its output scale."""
    assert isinstance(part, GroupedMatrix)
    rows, inputs = part.shape
    groups = torch.arange(0, inputs, layout.group) // part.group
    codes = functional.pad(part.codes, (0, len(groups) * layout.code_bytes - part.codes.shape[1]))
    if layout.bits == 4:
        eights = torch.stack([codes & 15, codes >> 4], dim=2).view(rows, -1, 2, 4)
        codes = eights[:, :, 0] | eights[:, :, 1] << 4
    scales = zeros = codes.new_empty(rows, 0)
    output_scales = torch.full((rows,), 0.5 if layout.code == FLOAT4 else 1.0)  # Its levels are doubled.
    if part.row_scales is not None:
        output_scales *= part.row_scales
    if layout.scale_type:
        scales = part.scales[:, groups].to(layout.scale_type).contiguous().view(torch.uint8)
    else:
        output_scales *= part.scales[:, 0]
    if part.zeros is not None:
        zeros = part.zeros[:, groups]
    elif layout.has_zeros:
        zeros = codes.new_full((rows, len(groups)), ZERO_POINTS[layout.code])
    return codes, scales, zeros, output_scales
