"""What every format's reader is given, and what it provides."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.tensor_reader import Shard, StoredTensor, TensorReader
from tailrace_kernels.quantization import Matrix

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)  # A byte `e` stands for `2 ** (e - 127)`.
E4M3 = torch.float8_e4m3fn

INPUT_PARTS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
ORDER_PARTS = ("g_idx", "weight_g_idx")
PARTS = (
    *("scales", "qzeros", "weight_shape", "weight_zero_point"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *INPUT_PARTS,
    *ORDER_PARTS,
)
"""The tensors that any format stores beside a weight's codes."""


def part_name(weight: str, part: str) -> str:
    """The full name of one of the `PARTS`. A stack of experts is a parameter, and not a module."""
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + part
    return f"{weight}_{part.removeprefix('weight_')}"


@dataclass(frozen=True)
class StoredWeight:
    """The tensors of one quantized matrix, or of a stack of them. Each read checks a shape and a type."""

    name: str  # as it would be in a checkpoint that is not quantized
    codes_name: str
    codes: StoredTensor
    parts: dict[str, StoredTensor]
    reader: TensorReader
    used: set[str] = field(default_factory=set)
    transposed: bool = False  # Each 2-D tensor is stored with its dimensions swapped, which reading undoes.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def at(self, number: int) -> Self:
        """One matrix of a stack. Parts that lack the stack's first dimension serve for all its matrices."""
        count = self.codes.shape[:1]
        parts = {
            part: stored.at(number) if stored.shape[:1] == count and part != "weight_shape" else stored
            for part, stored in self.parts.items()
        }
        return replace(self, codes=self.codes.at(number), parts=parts)

    def code_shape(self, dimensions: int, *dtypes: torch.dtype) -> tuple[int, ...]:
        codes = self.codes
        if len(codes.shape) != dimensions or codes.dtype not in dtypes or 0 in codes.shape:
            raise TailraceError(
                f"{self.codes_name} in {codes.path} is {codes.dtype} of shape {list(codes.shape)}, but "
                f"config.json implies {dimensions} dimensions of {' or '.join(map(str, dtypes))}"
            )
        return codes.shape[::-1] if self.transposed else codes.shape

    def read_codes(self, shard: Shard | None) -> Tensor:
        if self.transposed:
            return self.reader.read(self.codes.sharded(shard and shard.transposed)).T.contiguous()
        return self.reader.read(self.codes.sharded(shard))

    def read(self, part: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """A part, which may be stored without the last dimensions of `shape` if they are 1."""
        if (stored := self.parts.get(part)) is None:
            raise TailraceError(
                f"the checkpoint in {self.codes.path.parent} lacks {part_name(self.name, part)}, which its "
                "config.json implies"
            )
        shape = shape[::-1] if self.transposed else shape
        if (*stored.shape, 1, 1)[: max(len(shape), len(stored.shape))] != shape or stored.dtype not in dtypes:
            kind = "floats" if dtypes[0].is_floating_point else dtypes[0]
            raise self.error(
                part,
                f"is {stored.dtype} of shape {list(stored.shape)}, but config.json implies {kind} of shape "
                f"{list(shape)}",
            )
        self.used.add(part)
        tensor = self.reader.read(stored).view(shape)
        return tensor.t() if self.transposed else tensor

    def read_scales(
        self,
        part: str,
        shape: tuple[int, ...],
        dtypes: tuple[torch.dtype, ...] = FLOATS,
        signed: bool = False,
    ) -> Tensor:
        """Scales of one byte are widened to 16 bits, which hold them exactly."""
        scales = self.read(part, shape, *dtypes)
        if scales.dtype in EXPONENTS:
            scales = scales.view(torch.float8_e8m0fnu).bfloat16()
        elif scales.dtype == E4M3:
            scales = scales.half()
        least, most = map(float, scales.aminmax())
        if not (-torch.inf < least <= most < torch.inf and (signed or least >= 0)):
            raise self.error(
                part, f"is {'' if signed else 'negative or '}not finite; quantize the model again"
            )
        return scales

    def read_factor(self, part: str) -> float:
        """A positive scale for the whole matrix, or for all of its inputs."""
        if not (factor := float(self.read_scales(part, (1, 1)))):
            raise self.error(part, "is 0; calibrate the model again")
        return factor

    def refuse_zero_points(self, part: str) -> None:
        """Some writers store a symmetric scheme's zero points."""
        if (stored := self.parts.get(part)) and self.read(part, stored.shape, stored.dtype).float().any():
            raise self.error(part, "is not 0, though config.json says symmetric")

    def error(self, part: str, problem: str) -> TailraceError:
        return TailraceError(f"{part_name(self.name, part)} in {self.parts[part].path} {problem}")


class Scheme(Protocol):
    """How one matrix is stored."""

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        """`[outputs, inputs]`, going by the stored tensors."""

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        """The matrix or a shard of it. It is widened only if a shard leaves no runs that share a scale."""


class Quantization(NamedTuple):
    """A checkpoint's format. A weight that is stored as plain floats needs no scheme."""

    scheme_of: Callable[[StoredWeight], Scheme | None]
    shard_units: tuple[int, ...] = (128, 64, 32)  # Inputs are best split at a multiple of one, best first.
    kv_cache: str | None = None  # the type that its KV scales, if it has any, were calibrated for
