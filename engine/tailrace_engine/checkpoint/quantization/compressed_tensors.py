"""The compressed-tensors format, which llm-compressor writes: integers, FP8, MXFP4 and NVFP4."""

import re
from typing import Any, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.checkpoint.quantization.fp4 import Mxfp4, Nvfp4
from tailrace_engine.checkpoint.quantization.fp8 import ALL, Fp8, shard_units
from tailrace_engine.checkpoint.quantization.grouped import (
    Packing,
    Scales,
    as_bytes,
    read_grouped,
    unpack_nibbles,
)
from tailrace_engine.checkpoint.quantization.scheme import (
    INPUT_PARTS,
    Quantization,
    Scheme,
    StoredWeight,
)
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_kernels.quantization import Matrix

_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
)


class Integers(NamedTuple):
    """Signed codes, either as int8 or made unsigned and packed into int32 words. Zero points are alike."""

    bits: int
    block: tuple[int, int]
    symmetric: bool
    needs_order: bool

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        outputs, width = weight.code_shape(2, torch.int8, torch.int32)
        if weight.codes.dtype == torch.int8:
            return outputs, width
        stored = weight.parts.get("weight_shape")
        length = 3 if stored and stored.shape == (3,) else 2  # A stack's has its count first.
        *_, rows, inputs = weight.read("weight_shape", (length,), torch.int64, torch.int32).tolist()
        if (rows, -(-inputs * self.bits // 32)) != (outputs, width):
            raise weight.error(
                "weight_shape",
                f"is {[rows, inputs]}, but the {self.bits}-bit codes fill {[outputs, width]} words",
            )
        return outputs, inputs

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        (outputs, inputs), per_word = self.shape(weight), 32 // self.bits
        height, group = min(self.block[0], outputs), min(self.block[1], inputs)
        blocks, rows = (-(-outputs // height), -(-inputs // group)), torch.arange(outputs) // height
        weight.used.update(INPUT_PARTS)  # A `GroupedMatrix`'s inputs are not rounded by stored scales.
        if self.needs_order:
            weight.read("weight_g_idx", (inputs,), torch.int32, torch.int64)
        scales, zeros = weight.read_scales("weight_scale", blocks, signed=True)[rows], None
        if self.symmetric:
            weight.refuse_zero_points("weight_zero_point")
        elif (stored := weight.parts.get("weight_zero_point")) and stored.dtype == torch.int32:
            words = weight.read("weight_zero_point", (-(-blocks[0] // per_word), blocks[1]), torch.int32)
            zeros = (unpack_nibbles(as_bytes(words.T)) if self.bits == 4 else as_bytes(words.T)).T[rows]
        else:
            zeros = self._unsigned(weight.read("weight_zero_point", blocks, torch.int8), weight)[rows]

        def pack(signed: Tensor) -> Tensor:
            codes = self._unsigned(signed, weight)
            codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2)) if self.bits == 4 else codes
            return codes[:, 0::2] | codes[:, 1::2] << 4 if self.bits == 4 else codes

        layout = ((1, 1), pack) if weight.codes.dtype == torch.int8 else ((1, per_word), as_bytes)
        packing = Packing("uint4" if self.bits == 4 else "uint8", *layout)
        zeros = None if zeros is None else zeros.contiguous()
        return read_grouped(weight, inputs, packing, Scales(group, scales, zeros), shard)

    def _unsigned(self, signed: Tensor, weight: StoredWeight) -> Tensor:
        codes = signed.view(torch.uint8) + (1 << (self.bits - 1))
        if self.bits == 4 and codes.max() > 15:
            raise TailraceError(f"{weight.module} in {weight.codes.path} has values that do not fit 4 bits")
        return codes


class _Arguments(msgspec.Struct):
    """How a linear layer's weights or activations are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    dynamic: bool | Literal["local"] = False
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: bool | str | None = None

    @property
    def is_fp8(self) -> bool:
        return (self.type, self.num_bits) == ("float", 8)

    @property
    def is_ordered(self) -> bool:
        return self.actorder not in (None, False, "weight", "static")

    def block(self, what: str, strategies: tuple[str, ...]) -> tuple[int, int]:
        """How many of a matrix's rows and columns share a scale."""
        size = self.group_size or 0
        strategy = self.strategy or ("group" if size > 0 else "channel" if size else "tensor")
        if self.type == "float" and not self.symmetric:
            raise ValueError(f"its {what} are floats with zero points")
        if self.type == "float" and self.is_ordered:
            raise ValueError(f"its {what} are floats that are grouped in activation order (actorder)")
        if strategy not in strategies:
            raise ValueError(f"its {what} have {'dynamic' if self.dynamic else 'static'} {strategy!r} scales")
        if strategy == "block":
            if not self.block_structure:
                raise ValueError(f"its {what} have block scales but no block_structure")
            return self.block_structure
        if strategy.endswith("group"):
            if size < 1:
                raise ValueError(f"its {what} have group scales but no group_size")
            return 1, size
        return ALL if strategy == "tensor" else 1, ALL


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Arguments
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: str | None = None

    def scheme(self) -> Scheme:
        weights, inputs = self.weights, self.input_activations
        if self.output_activations:
            raise ValueError("it quantizes the products' outputs")
        if weights.dynamic:
            raise ValueError("its weights have dynamic scales")
        if (weights.type, weights.num_bits, weights.group_size) in (("float", 4, 16), ("float", 4, 32)):
            is_mx = weights.group_size == 32
            weights.block("weights", ("group" if is_mx else "tensor_group",))
            return Mxfp4() if is_mx else Nvfp4(has_divisor=True)
        if not weights.is_fp8 and (weights.type, weights.num_bits) not in (("int", 4), ("int", 8)):
            groups = f" in groups of {weights.group_size}" if weights.group_size else ""
            raise ValueError(f"its weights are {weights.num_bits}-bit {weights.type}{groups}")
        block = weights.block("weights", ("tensor", "channel", "group", "block"))
        if not weights.is_fp8:
            return Integers(weights.num_bits, block, weights.symmetric, weights.is_ordered)
        if inputs is None:
            return Fp8(block, None, has_input_scale=False)
        if not inputs.is_fp8:
            raise ValueError(f"its FP8 weights have {inputs.num_bits}-bit {inputs.type} inputs")
        _, input_group = inputs.block(
            "inputs", ("tensor", "token", "group") if inputs.dynamic else ("tensor",)
        )
        return Fp8(block, input_group, has_input_scale=not inputs.dynamic)


class _Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _Arguments | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_config(found: dict[str, Any]) -> Quantization:
    settings = msgspec.convert(found, _Settings)
    groups, ignored = list((settings.config_groups or {}).values()), settings.ignore or []
    schemes = [(target, group.scheme()) for group in groups for target in group.targets]
    for target in *(target for target, _ in schemes), *ignored:
        _matches(target, "")  # raises re.error for a bad pattern
    for name in (name for group in groups for name in (settings.format, group.format or settings.format)):
        if name not in _FORMATS:
            raise ValueError(f"its format is {name!r}")
    if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its weights are stored as {sparsity!r}")
    if settings.transform_config:
        raise ValueError("it needs the rotations in its transform_config")

    def scheme_of(weight: StoredWeight) -> Scheme | None:
        """A scheme targets module names, patterns or classes, which take precedence in that order."""
        module = weight.module
        if any(_matches(target, module) for target in ignored):
            return None
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        ranked = sorted(schemes, key=lambda pair: (pair[0] != module, pair[0] == kind, pair[0]))
        return next((scheme for target, scheme in ranked if target == kind or _matches(target, module)), None)

    cache = settings.kv_cache_scheme
    kv_cache = None if cache is None else "fp8" if cache.is_fp8 else cache.type
    quantization = Quantization(scheme_of, kv_cache=kv_cache)
    floats = [scheme for _, scheme in schemes if isinstance(scheme, Fp8)]
    units = shard_units(*floats)
    has_groups_only = units == (1,) and len(floats) < len(schemes)
    return quantization if has_groups_only else quantization._replace(shard_units=units)


def _matches(target: str, module: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module
