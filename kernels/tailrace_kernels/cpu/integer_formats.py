"""How the operands of an integer product lie in memory.

A row of inputs is cut into groups. Each group is rounded to int8, and followed by its float32 scale and its
int32 offset, which is minus its sum times the weights' zero point. A tile is `[groups, rows, those bytes]`.

A panel holds a few columns of weights. For each group it has lines of codes, then any scales, then any zero
points. A line has one 32-bit word for each column: four 8-bit codes, or eight 4-bit codes of which the first
four are the low halves of the bytes.
"""

from typing import NamedTuple

import torch

from tailrace_kernels.quantization import E2M1

UINT8, UINT4, FLOAT4, CUBIC4 = range(4)

# Weights are densest near zero, so the levels of CUBIC4 are closest there: step * (SLOPE + CURVE * step**2).
CUBIC_SLOPE, CUBIC_CURVE = 6.1, 0.0414
_CUBIC = [round(step * (CUBIC_SLOPE + CUBIC_CURVE * step**2)) for step in range(-8, 8)]

ZERO_POINTS = {UINT8: 128, UINT4: 8, FLOAT4: 12, CUBIC4: -_CUBIC[0]}
LEVELS = {
    FLOAT4: [int(2 * value) + ZERO_POINTS[FLOAT4] for value in E2M1],
    CUBIC4: [value + ZERO_POINTS[CUBIC4] for value in _CUBIC],
}
"""What a code stands for, if not itself. Levels are from 0 to 127, so they are signed bytes too."""

SCALE_TYPES = (None, torch.int8, torch.float16, torch.bfloat16, torch.float32)
TRAILER_BYTES = 8  # the scale and the offset after a group of inputs


class Format(NamedTuple):
    """A weight is `(level - zero point) * group's scale * output's scale`."""

    code: int
    group: int  # a multiple of 16
    scale_index: int = 0  # into SCALE_TYPES
    has_zeros: int = 0  # whether each group has a zero point of its own

    @property
    def bits(self) -> int:
        return 8 if self.code == UINT8 else 4

    @property
    def scale_type(self) -> torch.dtype | None:
        return SCALE_TYPES[self.scale_index]

    @property
    def code_bytes(self) -> int:
        """For one group of one column, as are `scale_bytes` and `group_bytes`."""
        return self.group * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return self.scale_type.itemsize if self.scale_type else 0

    @property
    def group_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.has_zeros

    @property
    def offset_factor(self) -> int:
        """What the sum of a group of inputs is multiplied by, to give its offset."""
        return -1 if self.has_zeros else -ZERO_POINTS[self.code]


EIGHT_BITS = Format(UINT8, 64)
FOUR_BITS = Format(CUBIC4, 32, SCALE_TYPES.index(torch.int8))  # 4.25 bits a weight
