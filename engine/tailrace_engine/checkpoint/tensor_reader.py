"""Reads tensors, or shards of them, from safetensors files, on several threads and straight into place.

safetensors checks each file's header, but does not do the reading. Its `pread` back end holds the GIL, and
reads a whole tensor for any slice of it. Its mapped back end would count a file against this process a second
time, and tie the weights to the file.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace.wire.errors import TailraceError

THREADS = 8
PIECE_BYTES = 4 << 20
"""What a thread reads at a time. On the way to a GPU, each thread holds one piece in pinned memory."""

_FEW_RUNS = 8
_CPU = torch.device("cpu")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Shard(NamedTuple):
    """The part of a tensor that has the `kept` indices along one dimension."""

    dimension: int
    kept: Sequence[range]

    @property
    def size(self) -> int:
        return sum(map(len, self.kept))

    @property
    def is_scattered(self) -> bool:
        """Whether it has so many runs that reading the whole tensor is quicker."""
        return len(self.kept) > _FEW_RUNS

    @property
    def transposed(self) -> "Shard":
        """The same part of a matrix, in its transpose."""
        return Shard(1 - self.dimension, self.kept)

    def indices(self) -> Tensor:
        return torch.from_numpy(np.concatenate([np.arange(run.start, run.stop) for run in self.kept]))


def single_runs(indices: Tensor) -> list[range]:
    """`Shard.kept` for any `indices`."""
    return [range(index, index + 1) for index in indices.tolist()]


def shifted(runs: Sequence[range], by: int) -> list[range]:
    return [range(run.start + by, run.stop + by) for run in runs]


class StoredTensor(NamedTuple):
    """A tensor in a file, or one shard of it."""

    path: Path
    offset: int
    dtype: torch.dtype
    whole_shape: tuple[int, ...]
    shard: Shard | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        whole, shard = self.whole_shape, self.shard
        return (*whole[: shard.dimension], shard.size, *whole[shard.dimension + 1 :]) if shard else whole

    def at(self, index: int) -> "StoredTensor":
        """The whole tensor's entry at `index` of its first dimension."""
        shape = self.whole_shape[1:]
        offset = self.offset + index * math.prod(shape) * self.dtype.itemsize
        return StoredTensor(self.path, offset, self.dtype, shape)

    def sharded(self, shard: Shard | None) -> "StoredTensor":
        is_partial = shard and shard.size < self.whole_shape[shard.dimension]
        return self._replace(shard=shard) if is_partial else self

    def extents(self) -> Iterator[tuple[int, int]]:
        """The file offset and size of each contiguous run of the tensor's bytes, in order."""
        whole = self.whole_shape
        if self.shard is None:
            yield self.offset, math.prod(whole) * self.dtype.itemsize
            return
        at, kept = self.shard
        stride = math.prod(whole[at + 1 :]) * self.dtype.itemsize
        for outer in range(math.prod(whole[:at])):
            for run in kept:
                yield self.offset + (outer * whole[at] + run.start) * stride, len(run) * stride


def read_header(path: Path) -> dict[str, StoredTensor]:
    with reading(path), safe_open(path, framework="pt", backend="pread") as checked, path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = msgspec.json.decode(file.read(size))
        entries = {name: msgspec.convert(header[name], _Entry) for name in checked.offset_keys()}
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise TailraceError(
                f"{name} in {path} is {entry.dtype}; use float32, bfloat16 or float16 weights"
            )
    return {
        name: StoredTensor(path, 8 + size + entry.data_offsets[0], _DTYPES[entry.dtype], entry.shape)
        for name, entry in entries.items()
    }


class TensorReader:
    """A pool of reading threads, which end when the reader is garbage-collected."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "read-weights")

    def read(self, tensor: StoredTensor) -> Tensor:
        return self.start([tensor])().view(tensor.shape)

    def start(self, tensors: Sequence[StoredTensor], device: torch.device = _CPU) -> Callable[[], Tensor]:
        """Start reading tensors of one type into one flat tensor, and return a function that waits for it."""
        dtype = tensors[0].dtype
        size = sum(math.prod(tensor.shape) for tensor in tensors) * dtype.itemsize
        if device.type == "cpu" and size:  # NumPy asks for huge pages, which spare most of the page faults.
            target = torch.from_numpy(np.empty(size, np.uint8))
        else:
            target = torch.empty(size, dtype=torch.uint8, device=device)
        read_piece = _read_piece if device.type == "cpu" else _read_staged_piece
        reads, end = [], 0
        for tensor in tensors:
            for extents in _pieces(tensor):
                start, end = end, end + sum(count for _, count in extents)
                reads.append(self._threads.submit(read_piece, tensor.path, extents, target[start:end]))

        def wait() -> Tensor:
            for read in reads:
                read.result()
            return target.view(dtype)

        return wait


def _pieces(tensor: StoredTensor) -> Iterator[list[tuple[int, int]]]:
    """The tensor's extents, in lists of at most `PIECE_BYTES` bytes."""
    piece: list[tuple[int, int]] = []
    room = PIECE_BYTES
    for offset, size in tensor.extents():
        for start in range(0, size, PIECE_BYTES):
            count = min(PIECE_BYTES, size - start)
            if count > room:
                yield piece
                piece, room = [], PIECE_BYTES
            piece.append((offset + start, count))
            room -= count
    if piece:
        yield piece


def _read_piece(path: Path, extents: list[tuple[int, int]], target: Tensor) -> None:
    rest = target.numpy().data
    with reading(path), path.open("rb", buffering=0) as file:
        for offset, size in extents:
            while size:
                if not (count := os.preadv(file.fileno(), [rest[:size]], offset)):
                    raise OSError(f"it ends at byte {offset}, within a tensor")
                rest, offset, size = rest[count:], offset + count, size - count


def _read_staged_piece(path: Path, extents: list[tuple[int, int]], target: Tensor) -> None:
    """Read through pinned memory, which torch reuses afterwards. Only this thread waits for the copy."""
    # The current device and inference mode are per thread, and the target was made in another thread.
    with torch.cuda.device(target.get_device()), torch.inference_mode():
        staging = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=target.is_cuda)[: len(target)]
        _read_piece(path, extents, staging)
        target.copy_(staging)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, msgspec.MsgspecError) as error:
        raise TailraceError(f"cannot read {path}: {error}; download or save the model again") from error
