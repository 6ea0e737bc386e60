"""A checkpoint's tensors by name, each checked against what its config.json implies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.quantization.config import read_quantization
from tailrace_engine.checkpoint.quantization.grouped import activation_order
from tailrace_engine.checkpoint.quantization.scheme import (
    FLOATS,
    ORDER_PARTS,
    PARTS,
    Scheme,
    StoredWeight,
    part_name,
)
from tailrace_engine.checkpoint.tensor_reader import Shard, StoredTensor, TensorReader, read_header, reading
from tailrace_kernels.interface import KVScales
from tailrace_kernels.quantization import Matrix, stack_widened

_PACKED_ENDINGS = {".qweight": ".weight", ".weight_packed": ".weight", "_proj_blocks": "_proj"}
_KV_PARAMETERS = (
    *(".k_scale", ".v_scale", ".kv_scale", ".k_proj.output_scale", ".v_proj.output_scale"),
    *(".k_zero_point", ".v_zero_point", ".q_scale", ".prob_scale"),  # These never change what a model means.
)
_OLD_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # stored, but not weights


class _FileIndex(msgspec.Struct):
    weight_map: dict[str, str]


class StoredMatrix(NamedTuple):
    """The `[outputs, inputs]` weight of one linear module, and the shard of it to read."""

    module: str
    outputs: int
    inputs: int
    shard: Shard | None = None


class UnreadTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # which widens a quantized one to float32
    read_quantized: Callable[[], list[Matrix]] | None = None  # a quantized matrix, or each one of a stack


class WeightFiles:
    """Each tensor can be taken once. `unread` has the names of those that are left."""

    def __init__(self, folder: Path, *, prefer_index: bool = False) -> None:
        self._folder, self._reader = folder, TensorReader()
        self._quantization = read_quantization(folder)
        self._packed: dict[str, str] = {}  # the stored name of each weight whose codes have their own
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists() and not (prefer_index and index.exists()):
            paths = {single}
        elif index.exists():
            with reading(index):
                listed = msgspec.json.decode(index.read_bytes(), type=_FileIndex)
            paths = {folder / name for name in listed.weight_map.values()}
        else:
            raise TailraceError(
                f"{folder} has no {single.name} or {index.name}; save the model as safetensors"
            )
        self._stored = {name: stored for path in sorted(paths) for name, stored in read_header(path).items()}
        self.unread = set(self._stored)
        if self._quantization:
            self._name_packed_weights()
            if self._quantization.kv_cache:  # `kv_scales` reads them for the caches that need them.
                self.skip(lambda name: name.endswith(_KV_PARAMETERS))

    def take(self, name: str, *shape: int, shard: Shard | None = None) -> Tensor:
        """The tensor of that whole `shape`, or a shard of it. A quantized matrix is widened to float32."""
        return stack_widened([self.take_matrix(name, shape, shard)])

    def take_matrix(self, name: str, shape: tuple[int, ...], shard: Shard | None) -> Matrix:
        """As `take`, but a quantized matrix stays so."""
        if not self._is_quantized(name):
            return self._reader.read(self._find(name, shape, shard))
        weight, scheme = self._claim_quantized(name)
        self._check_shape(name, scheme.shape(weight), shape)
        return _read_quantized(weight, scheme, shard)

    def take_integers(self, name: str, *shape: int) -> Tensor:
        stored = self._claim(name)
        self._check_shape(name, stored.shape, shape)
        if stored.dtype not in (torch.int32, torch.int64):
            raise TailraceError(f"{name} in {stored.path} is {stored.dtype}, and must be int32 or int64")
        return self._reader.read(stored).long()

    def take_stack(
        self, name: str, count: int, rows: int, columns: int, transposed: bool = False
    ) -> Callable[[int, Shard], Matrix]:
        """Take `count` stacked matrices, and return a function that reads a shard of one of them.

        If `transposed`, each matrix and any scales of it are stored with their two dimensions swapped.
        """
        if not self._is_quantized(name):
            stack = self._find(name, (count, columns, rows) if transposed else (count, rows, columns), None)
            if transposed:
                return lambda number, shard: self._reader.read(stack.at(number).sharded(shard.transposed)).T
            return lambda number, shard: self._reader.read(stack.at(number).sharded(shard))
        weight, scheme = self._claim_quantized(name)
        weight = replace(weight, transposed=transposed)
        self._check_shape(
            name, (*weight.codes.shape[:1], *scheme.shape(weight.at(0))), (count, rows, columns)
        )
        return lambda number, shard: _read_quantized(weight.at(number), scheme, shard)

    def take_all(self) -> dict[str, UnreadTensor]:
        """All unread tensors, of any shape, to be read when each is needed."""

        def take(name: str) -> UnreadTensor:
            dtype = self._stored[name].dtype
            has_scales = any(part_name(name, part) in self.unread for part in PARTS)
            if not (
                self._is_quantized(name) and (dtype.is_floating_point or has_scales or name in self._packed)
            ):
                stored = self._claim(name)
                return UnreadTensor(stored.shape, partial(self._reader.read, stored))
            weight, scheme = self._claim_quantized(name)
            is_stack = len(weight.codes.shape) > 2
            each = [weight.at(n) for n in range(weight.codes.shape[0])] if is_stack else [weight]
            shape = (len(each),) * is_stack + scheme.shape(each[0])

            def matrices() -> list[Matrix]:
                return [_read_quantized(one, scheme, None) for one in each]

            return UnreadTensor(shape, lambda: stack_widened(matrices()).view(shape), matrices)

        # Weights go first, and take their scales with them.
        names = sorted(self.unread, key=lambda name: (not name.endswith(".weight"), name))
        return {name: take(name) for name in names if name in self.unread}

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._stored[name].shape if name in self._stored else None

    def is_packed(self, name: str) -> bool:
        """Whether the weight's codes have another name. It is then `[outputs, inputs]` in every family."""
        return name in self._packed

    def input_order(self, name: str, inputs: int) -> Tensor | None:
        """The weight's inputs in the order of their groups, if it has activation order."""
        for part in ORDER_PARTS:
            stored = self._stored.get(part_name(name, part))
            if stored and stored.shape == (inputs,) and stored.dtype in (torch.int32, torch.int64):
                return activation_order(self._reader.read(stored))
        return None

    @property
    def shard_units(self) -> tuple[int, ...]:
        """A shard of a matrix's inputs best starts at a multiple of the first, or else of a later one."""
        return self._quantization.shard_units if self._quantization else (1,)

    def kv_scales(self, prefix: str) -> KVScales | None:
        """The scales for an FP8 cache of the attention module at `prefix`. Of several heads', the largest."""
        if not self._quantization or self._quantization.kv_cache != "fp8":
            return None

        def read(kind: str) -> float:
            for name in f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale":
                if stored := self._stored.get(prefix + name):
                    scales = self._reader.read(stored).float()
                    if not (scales.numel() and (scales.isfinite() & (scales > 0)).all()):
                        raise TailraceError(
                            f"{prefix}{name} in {stored.path} is not positive and finite; calibrate the "
                            "model again, or unset --kv-cache-dtype"
                        )
                    return float(scales.max())
            return 1.0

        scales = KVScales(read("k"), read("v"))
        return None if scales == (1, 1) else scales

    def start_reading(
        self, parts: Sequence[StoredMatrix], device: torch.device
    ) -> Callable[[], list[Matrix]]:
        """Start reading matrices that will be stacked, and return a function that waits for them.

        Plain matrices of one type are read straight into one tensor on `device`. Others are read on the wait.
        """
        wanted = [(f"{part.module}.weight", (part.outputs, part.inputs), part.shard) for part in parts]
        dtypes = {self._stored[name].dtype if name in self._stored else None for name, *_ in wanted}
        if len(dtypes) > 1 or not dtypes <= set(FLOATS):
            return lambda: [self.take_matrix(*each) for each in wanted]
        stored = [self._find(*each) for each in wanted]
        wait = self._reader.start(stored, device)
        return lambda: [wait().view(-1, stored[0].shape[1])]

    def skip(self, is_skipped: Callable[[str], bool]) -> None:
        """Count some tensors as used without reading them."""
        self.unread = {name for name in self.unread if not is_skipped(name)}

    def is_spare(self, name: str) -> bool:
        """Whether a model may leave the tensor unused. AutoGPTQ gives zeros to layers that have no bias."""
        if name.endswith(".bias") and name in self._stored and self.is_packed(f"{name[:-5]}.weight"):
            return not self._reader.read(self._stored[name]).float().any()
        return name.endswith(_OLD_BUFFERS)

    def refuse_unused(self, prefixes: tuple[str, ...] = ("",)) -> None:
        unused = [name for name in self.unread if name.startswith(prefixes) and not self.is_spare(name)]
        if unused:
            raise TailraceError(
                f"the checkpoint has {len(unused)} tensors that the model in its config.json does not use, "
                f"such as {min(unused)!r}, so its output would be wrong"
            )

    def _claim(self, name: str) -> StoredTensor:
        if name not in self.unread:
            raise TailraceError(
                f"the checkpoint in {self._folder} lacks {name}, which its config.json implies"
            )
        self.unread.remove(name)
        return self._stored[name]

    def _find(self, name: str, shape: tuple[int, ...], shard: Shard | None) -> StoredTensor:
        stored = self._claim(name)
        self._check_shape(name, stored.shape, shape)
        if stored.dtype not in FLOATS:
            raise TailraceError(
                f"{name} in {stored.path} is {stored.dtype}; use float32, bfloat16 or float16 weights"
            )
        return stored.sharded(shard)

    def _check_shape(self, name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if found != shape:
            codes = f", as {self._packed[name]}," if name in self._packed else ""
            raise TailraceError(
                f"{name} in {self._stored[name].path}{codes} has shape {list(found)}, but config.json "
                f"implies {list(shape)}"
            )

    def _name_packed_weights(self) -> None:
        """List each packed weight under the name that it would have in floats, which models ask for."""
        for name in list(self._stored):
            for ending, plain_ending in _PACKED_ENDINGS.items():
                plain = name.removesuffix(ending) + plain_ending
                if (
                    name.endswith(ending)
                    and plain not in self._stored
                    and self._stored[name].dtype not in FLOATS
                ):
                    self._stored[plain], self._packed[plain] = self._stored.pop(name), name
        self.unread = set(self._stored)

    def _is_quantized(self, name: str) -> bool:
        dtype = self._stored[name].dtype if name in self.unread else torch.float32
        return dtype.itemsize == 1 if dtype.is_floating_point else self._quantization is not None

    def _claim_quantized(self, name: str) -> tuple[StoredWeight, Scheme]:
        codes, names = self._claim(name), {part: part_name(name, part) for part in PARTS}
        parts = {part: self._claim(each) for part, each in names.items() if each in self.unread}
        weight = StoredWeight(name, self._packed.get(name, name), codes, parts, self._reader)
        if not self._quantization or (scheme := self._quantization.scheme_of(weight)) is None:
            raise TailraceError(
                f"{weight.codes_name} in {self._folder} is {codes.dtype}, but is not a matrix that a "
                "quantization_config in config.json covers, so its scales are unknown"
            )
        return weight, scheme


def _read_quantized(weight: StoredWeight, scheme: Scheme, shard: Shard | None) -> Matrix:
    matrix = scheme.read(weight, shard)
    if unused := weight.parts.keys() - weight.used:
        raise weight.error(min(unused), "is a tensor that the format in config.json does not use")
    return matrix
