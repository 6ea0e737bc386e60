"""E4M3 weights with a scale for each block, and the config of `quant_method: fp8`."""

import math
import sys
from typing import Any, Literal, NamedTuple

import msgspec
import torch

from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.checkpoint.quantization.grouped import regroup
from tailrace_engine.checkpoint.quantization.scheme import (
    E4M3,
    EXPONENTS,
    FLOATS,
    Quantization,
    StoredWeight,
)
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_kernels.quantization import Fp8Matrix

ALL = sys.maxsize
"""The size of a block that spans its matrix."""


class Fp8(NamedTuple):
    block: tuple[int, int]  # how many outputs and inputs share a scale
    input_group: int | None  # A token's scale never depends on its batch, so this is at most one row.
    has_input_scale: bool

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        outputs, inputs = weight.code_shape(2, E4M3)
        return outputs, inputs

    def read(self, weight: StoredWeight, shard: Shard | None) -> Fp8Matrix:
        outputs, inputs = self.shape(weight)
        height, group = min(self.block[0], outputs), min(self.block[1], inputs)
        # Both names hold factors. DeepSeek's is the inverse of what the weights were multiplied by.
        part = "weight_scale_inv" if "weight_scale_inv" in weight.parts else "weight_scale"
        scales = weight.read_scales(part, (-(-outputs // height), -(-inputs // group)), FLOATS + EXPONENTS)
        input_scale = None
        if self.has_input_scale:
            is_renamed = "activation_scale" in weight.parts
            input_scale = weight.read_factor("activation_scale" if is_renamed else "input_scale")
        weight.refuse_zero_points("weight_zero_point")
        weight.refuse_zero_points("input_zero_point")

        rows = shard.indices() if shard and shard.dimension == 0 else torch.arange(outputs)
        columns = shard.indices() if shard and shard.dimension == 1 else torch.arange(inputs)
        group, kept = regroup(columns // group)
        input_group = self.input_group and regroup(columns // self.input_group)[0]
        scales = scales.float()[:, kept][rows // height]
        return Fp8Matrix(weight.read_codes(shard), scales, group, input_group, input_scale)


def shard_units(*schemes: Fp8) -> tuple[int, ...]:
    """A GPU's FP8 product needs whole blocks."""
    sizes = [size for each in schemes for size in (each.block[1], each.input_group) if size and size != ALL]
    return (math.lcm(*sizes),)


class _Settings(msgspec.Struct):
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] | None = None  # Each tensor of scales says its own type.


def read_config(found: dict[str, Any]) -> Quantization:
    if (meaning := found.get("weight_scale_semantics")) is not None:  # GPTQModel's, whose scales divide
        raise ValueError(f"its weight_scale_semantics is {meaning!r}")
    settings = msgspec.convert(found, _Settings)
    block, is_static = settings.weight_block_size or (ALL, ALL), settings.activation_scheme == "static"
    scheme = Fp8(block, ALL if is_static else block[1], is_static)
    return Quantization(lambda _: scheme, shard_units(scheme), "fp8")
