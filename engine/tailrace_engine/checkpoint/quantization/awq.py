"""AWQ's GEMM packing: int32 words that each hold the 4-bit codes of eight outputs."""

from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from tailrace_engine.checkpoint.quantization.gptq import IntegerSettings, read_packing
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

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs lies in it


class Awq(NamedTuple):
    group_size: int  # -1 for a whole row

    def shape(self, weight: StoredWeight) -> tuple[int, int]:
        inputs, words = weight.code_shape(2, torch.int32)
        return 8 * words, inputs

    def read(self, weight: StoredWeight, shard: Shard | None) -> Matrix:
        outputs, inputs = self.shape(weight)
        group = inputs if self.group_size == -1 else self.group_size
        groups = -(-inputs // group)
        scales = weight.read_scales("scales", (groups, outputs), signed=True).T.contiguous()
        zeros = unpack_nibbles(as_bytes(weight.read("qzeros", (groups, outputs // 8), torch.int32)))
        zeros = zeros.view(groups, -1, 8)[:, :, _NIBBLES].flatten(1).T.contiguous()
        found = Scales(group, scales, None if (zeros == 8).all() else zeros)
        return read_grouped(weight, inputs, Packing("uint4", (8, 1), _unpack, True), found, shard)


def _unpack(words: Tensor) -> Tensor:
    """`[inputs, outputs / 8]` to `[outputs, inputs / 2]`, moving whole words until the last step."""
    if len(words) % 2:
        words = torch.cat([words, words[-1:]])
    even, odd, low = words[0::2], words[1::2], 0x0F0F0F0F
    # Byte `b` of the first has two inputs' codes from nibble `2b`, and of the second those from `2b + 1`.
    halves = (even & low) | (odd & low) << 4, (even >> 4 & low) | (odd & ~low)
    planes = [as_bytes(half.T).view(words.shape[1], -1, 4) for half in halves]
    return torch.stack([planes[nibble % 2][:, :, nibble // 2] for nibble in _NIBBLES], dim=1).flatten(0, 1)


def read_config(found: dict[str, Any]) -> Quantization:
    """`modules_to_not_convert` needs no reading, because those modules are stored as plain floats."""
    if (packing := read_packing(found, "gemm")) != "gemm":
        raise ValueError(f"its AWQ weights are packed as {packing!r}")
    if str(found.get("backend")).lower() == "llm-awq":
        raise ValueError("its AWQ weights are packed for the 'llm-awq' backend")
    older = {
        new: found[old] for old, new in (("w_bit", "bits"), ("q_group_size", "group_size")) if old in found
    }
    settings = msgspec.convert(older | found, IntegerSettings)
    settings.check((4,))
    return Quantization(lambda weight: Awq(own.group_size) if (own := settings.of(weight.module)) else None)
