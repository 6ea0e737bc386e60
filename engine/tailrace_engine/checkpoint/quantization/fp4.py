"""4-bit floats, two to a byte. MXFP4 scales each 32 by a power of two, and NVFP4 each 16 by an E4M3 float."""

from typing import NamedTuple

import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.quantization.grouped import Packing, Scales, read_grouped
from tailrace_engine.checkpoint.quantization.scheme import E4M3, EXPONENTS, FLOATS, INPUT_PARTS, StoredWeight
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_kernels.quantization import Matrix

_PAIRS = Packing("e2m1", (1, 2), lambda codes: codes)


class Mxfp4Blocks:
    """gpt-oss's experts, whose codes are `[outputs, groups, 16]`."""

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        outputs, groups, size = weight.code_shape(3, torch.uint8)
        if size != 16:
            raise TailraceError(
                f"{weight.codes_name} in {weight.codes.path} has blocks of {size} bytes, not 16"
            )
        return outputs, 32 * groups

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        outputs, inputs = self.shape(weight)
        scales = Scales(32, weight.read_scales("scales", (outputs, inputs // 32), EXPONENTS))
        return read_grouped(weight, inputs, Packing("e2m1", (1, 32), lambda b: b.flatten(1)), scales, shard)


class Mxfp4:
    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        outputs, pairs = weight.code_shape(2, torch.uint8)
        return outputs, 2 * pairs

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        outputs, inputs = self.shape(weight)
        weight.used.update(INPUT_PARTS)  # A `GroupedMatrix`'s inputs are not rounded by stored scales.
        scales = weight.read_scales("weight_scale", (outputs, -(-inputs // 32)), EXPONENTS)
        return read_grouped(weight, inputs, _PAIRS, Scales(32, scales), shard)


class Nvfp4(NamedTuple):
    """The whole matrix has one more scale: a factor in ModelOpt, and a divisor in compressed-tensors."""

    has_divisor: bool

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        return Mxfp4().shape(weight)

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        outputs, inputs = self.shape(weight)
        weight.used.update(INPUT_PARTS)
        scales = weight.read_scales("weight_scale", (outputs, -(-inputs // 16)), (E4M3, *FLOATS))
        factor = weight.read_factor("weight_global_scale" if self.has_divisor else "weight_scale_2")
        found = Scales(16, scales, factor=1 / factor if self.has_divisor else factor)
        return read_grouped(weight, inputs, _PAIRS, found, shard)
