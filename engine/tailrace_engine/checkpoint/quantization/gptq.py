"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it: int32 words that each hold several inputs' codes."""

import re
from typing import Any, NamedTuple

import msgspec
import torch

from tailrace_engine.checkpoint.quantization.grouped import (
    Packing,
    Scales,
    as_bytes,
    read_grouped,
    unpack_nibbles,
)
from tailrace_engine.checkpoint.quantization.scheme import Quantization, StoredWeight
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_kernels.quantization import Matrix


class Gptq(NamedTuple):
    bits: int
    group_size: int  # -1 for a whole row
    symmetric: bool
    zeros_are_one_less: bool  # `gptq` stores each zero point minus 1, and `gptq_v2` as it is.
    needs_order: bool = False

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        words, outputs = weight.code_shape(2, torch.int32)
        return outputs, words * 32 // self.bits

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        (outputs, inputs), per_word, middle = self.shape(weight), 32 // self.bits, 1 << (self.bits - 1)
        group = inputs if self.group_size == -1 else self.group_size
        groups = -(-inputs // group)
        if self.needs_order and groups > 1:
            weight.read("g_idx", (inputs,), torch.int32, torch.int64)
        scales = weight.read_scales("scales", (groups, outputs), signed=True).T.contiguous()
        words = weight.read("qzeros", (groups, -(-outputs // per_word)), torch.int32)
        if self.zeros_are_one_less:  # A zero point of 0 borrowed from its neighbour, so the sum must carry.
            words = words + (0x11111111 if self.bits == 4 else 0x01010101)
        zeros = (unpack_nibbles(as_bytes(words)) if self.bits == 4 else as_bytes(words))[:, :outputs]
        only = int(zeros.max()) if zeros.min() == zeros.max() else None
        if self.symmetric and only in (middle - 1, middle + 1):
            raise weight.error(
                "qzeros",
                f"gives zero points of {only}, where a symmetric model has {middle}: its checkpoint_format "
                f"should be {'gptq_v2' if only > middle else 'gptq'}",
            )
        packing = Packing(
            "uint4" if self.bits == 4 else "uint8", (1, per_word), lambda w: as_bytes(w.T), True
        )
        found = Scales(group, scales, None if only == middle else zeros.T.contiguous())
        return read_grouped(weight, inputs, packing, found, shard)


class IntegerSettings(msgspec.Struct):
    """What GPTQ's and AWQ's configs share. `dynamic` overrides them for the modules that match a pattern."""

    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None

    def check(self, bits: tuple[int, ...]) -> None:
        for pattern in self.dynamic or ():
            re.compile(pattern.removeprefix("+:").removeprefix("-:"))
        for each in self, *filter(None, map(self._overridden, self.dynamic or ())):
            check_integers(each.bits, each.group_size, bits)
            if each.pack_dtype.removeprefix("torch.") != "int32":
                raise ValueError(f"its pack_dtype is {each.pack_dtype!r}")
            if each.rotation or each.adapter:
                raise ValueError("it needs a rotation" if each.rotation else "it needs its own adapter")

    def of(self, module: str) -> "IntegerSettings | None":
        """The first pattern that matches decides. One that starts with `-:` leaves a module unquantized."""
        for pattern in self.dynamic or ():
            if re.match(pattern.removeprefix("+:").removeprefix("-:"), module):
                return self._overridden(pattern)
        return self

    def _overridden(self, pattern: str) -> "IntegerSettings | None":
        changes = (self.dynamic or {})[pattern]
        if pattern.startswith("-:") or changes is False:
            return None
        own = msgspec.structs.asdict(self) | {"dynamic": None}
        return msgspec.convert(own | (changes if isinstance(changes, dict) else {}), IntegerSettings)


def check_integers(bits: int, group_size: int, served_bits: tuple[int, ...]) -> None:
    if bits not in served_bits:
        raise ValueError(f"it has {bits}-bit weights")
    if group_size < 1 and group_size != -1:
        raise ValueError(f"its group_size is {group_size}")


def read_packing(found: dict[str, Any], default: str) -> str:
    """The packing, which has had three names."""
    names = {str(found[key]).lower() for key in ("checkpoint_format", "format", "version") if found.get(key)}
    if len(names) > 1:
        raise ValueError(f"it names more than one packing: {' and '.join(sorted(names))}")
    return "marlin" if found.get("is_marlin_format") else min(names, default=default)


def read_config(found: dict[str, Any]) -> Quantization:
    if (packing := read_packing(found | {"version": None}, "gptq")) not in ("gptq", "gptq_v2"):
        raise ValueError(f"its GPTQ weights are packed as {packing!r}")
    settings = msgspec.convert(found, IntegerSettings)
    settings.check((4, 8))

    def scheme_of(weight: StoredWeight) -> Gptq | None:
        if (own := settings.of(weight.module)) is None:
            return None
        is_ordered = own.desc_act and not found.get("static_groups")
        return Gptq(own.bits, own.group_size, own.sym, packing == "gptq", is_ordered)

    return Quantization(scheme_of)
