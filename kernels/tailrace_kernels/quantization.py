"""Quantized weight matrices, as checkpoints store them. A new format is a new `QuantizedMatrix`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import torch
from torch import Tensor


class QuantizedMatrix(Protocol):
    """A back end keeps the formats that it has kernels for packed, and widens any other."""

    @property
    def shape(self) -> torch.Size:
        """`[outputs, inputs]`."""

    def widened(self) -> Tensor:
        """The dequantized matrix, in float32."""

    def select_rows(self, rows: Tensor) -> Self:
        """The matrix of the int64 `rows` alone, still quantized."""


Matrix = Tensor | QuantizedMatrix


def stack_widened(parts: Sequence[Matrix]) -> Tensor:
    """The parts' rows as one plain matrix. A lone plain part is not copied."""
    plain = [part if isinstance(part, Tensor) else part.widened() for part in parts]
    return plain[0] if len(plain) == 1 else torch.cat(plain)


@dataclass(frozen=True, slots=True)
class Fp8Matrix:
    """E4M3 weights, and how the checkpoint asks for their inputs to be rounded to E4M3."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups], each for `group` neighbouring inputs
    group: int
    input_group: int | None  # how many of a token's inputs share a scale; None if inputs are not rounded
    input_scale: float | None  # a static scale, or None to take each group's from its largest input

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def widened(self) -> Tensor:
        wide = self.values.float()
        for columns, scales in zip(torch.split(wide, self.group, dim=1), self.scales.T, strict=True):
            columns *= scales[:, None]
        return wide

    def select_rows(self, rows: Tensor) -> Self:
        values = self.values.view(torch.uint8)[rows].view(self.values.dtype)  # torch cannot index FP8
        return replace(self, values=values, scales=self.scales[rows])


E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The value of each 4-bit float code, as MXFP4 and NVFP4 store them."""


@dataclass(frozen=True, slots=True)
class GroupedMatrix:
    """Small codes, of which each row's run of `group` shares a scale. The last run may be shorter.

    A weight is `(value of its code - zero point) * scale * row scale`. AWQ, GPTQ, compressed-tensors' integer
    schemes, MXFP4 and NVFP4 all map onto this.
    """

    code: Literal["uint4", "uint8", "e2m1"]
    codes: Tensor  # uint8 [outputs, inputs], or [outputs, inputs / 2] with each even column in the low 4 bits
    group: int
    scales: Tensor  # [outputs, groups], float16, bfloat16 or float32, and of either sign
    zeros: Tensor | None = None  # uint8 [outputs, groups]; None means the middle code: 8, 128, or 0 for E2M1
    row_scales: Tensor | None = None  # float32 [outputs]
    order: Tensor | None = None  # int32 [inputs]; with activation order, column `j` takes input `order[j]`

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), self.codes.shape[1] * (1 if self.code == "uint8" else 2)))

    def widened(self) -> Tensor:
        codes = self.codes
        if self.code != "uint8":
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        wide = torch.tensor(E2M1)[codes.int()] if self.code == "e2m1" else codes.float()
        groups = torch.arange(wide.shape[1]) // self.group
        wide -= _MIDDLE_CODES[self.code] if self.zeros is None else self.zeros[:, groups]
        wide *= self.scales[:, groups]
        if self.row_scales is not None:
            wide *= self.row_scales[:, None]
        return wide if self.order is None else wide[:, self.order.argsort()]

    def select_rows(self, rows: Tensor) -> Self:
        zeros, row_scales = (None if each is None else each[rows] for each in (self.zeros, self.row_scales))
        codes, scales = self.codes[rows], self.scales[rows]
        return replace(self, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)


_MIDDLE_CODES = {"uint4": 8, "uint8": 128, "e2m1": 0}
