"""Weights laid out for the matrix product, no wider than the checkpoint stored them."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from numba import types
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.compiler import compile_function
from tailrace_kernels.cpu.pointers import PointerType
from tailrace_kernels.cpu.vectors import LANES

FLOAT32, BFLOAT16, FLOAT16, INT8 = range(4)
FORMATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.int8: INT8}

HUGE_PAGE = 2 << 20
ARENA_CHUNK = 256 << 20
SLAB_ELEMENTS = 1 << 20  # This many weights are packed at a time, to keep temporaries small.


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """`[outputs, inputs]` as `[panels, depth, columns]`, zero-padded to an even number of panels.

    In bfloat16, columns `i` and `i + columns / 2` share a 32-bit word, so a shift and a mask widen them.
    """

    panels: Tensor
    outputs: int
    inputs: int
    output_scales: Tensor | None  # float32 [panels * columns], applied to the sums

    @property
    def depth(self) -> int:
        return round_up(self.inputs, LANES)

    @property
    def panel_bytes(self) -> int:
        return self.panels.stride(0) * self.panels.itemsize

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the original matrix, as float32."""
        columns = self.panels.shape[2]
        column = indices % columns
        if self.panels.dtype == torch.bfloat16:
            column = column % (columns // 2) * 2 + column // (columns // 2)
        rows = self.panels[indices // columns, : self.inputs, column].float()
        return rows if self.output_scales is None else rows * self.output_scales[indices, None]


@dataclass(frozen=True, slots=True)
class Table(PackedMatrix):
    """A matrix that no product reads. Its `panels` are its rows, so a look-up reads no more than it needs."""

    def rows(self, indices: Tensor) -> Tensor:
        rows = self.panels.index_select(0, indices).float()
        return rows if self.output_scales is None else rows * self.output_scales[indices, None]


class Arena:
    """Long-lived memory on huge pages, which save a streaming read most of its TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._free):
            self._free = map_huge_pages(max(size, ARENA_CHUNK))
        taken, self._free = self._free[:size], self._free[round_up(size, 64) :]
        return taken.view(dtype).view(shape)


def map_huge_pages(size: int) -> Tensor:
    """`size` bytes that take no memory until they are written."""
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    return memory[-memory.data_ptr() % HUGE_PAGE :][:size]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 holds every weight exactly, as it does if a checkpoint was saved widened."""
    # Most matrices fail at their first row, so that is tried by itself.
    slabs = weight[:1], *torch.split(weight, max(1, SLAB_ELEMENTS // weight.shape[1]))
    return all(torch.equal(slab.half().float(), slab) for slab in slabs)


def pack_matrix(weight: Tensor, dtype: torch.dtype, columns: int, arena: Arena) -> PackedMatrix:
    outputs, inputs = weight.shape
    padded_outputs, depth = round_up(outputs, 2 * columns), round_up(inputs, LANES)
    panels = arena.take((padded_outputs // columns, depth, columns), dtype)
    output_scales = torch.empty(padded_outputs, dtype=torch.float32) if dtype == torch.int8 else None
    slab_rows = round_up(max(1, SLAB_ELEMENTS // depth), 2 * columns)
    compiled = compile_function(_panel_writer, dtype.itemsize, columns, int(dtype == torch.bfloat16))
    write_panels = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(compiled.address)
    for start in range(0, outputs, slab_rows):
        slab, end = weight[start : start + slab_rows], min(start + slab_rows, padded_outputs)
        if slab.shape != (end - start, depth):
            slab = functional.pad(slab, (0, depth - inputs, 0, end - start - len(slab)))
        if output_scales is not None:
            slab, output_scales[start:end] = _quantize_rows(slab.float())
        slab = slab.to("cpu", dtype).contiguous()
        write_panels(slab.data_ptr(), len(slab), depth, panels[start // columns].data_ptr())
    return PackedMatrix(panels, outputs, inputs, output_scales)


def pack_table(table: Tensor, *, int8: bool) -> Table:
    outputs, inputs = table.shape
    if not int8:
        return Table(table.contiguous(), outputs, inputs, None)
    slabs = [_quantize_rows(slab.float()) for slab in torch.split(table, max(1, SLAB_ELEMENTS // inputs))]
    codes, scales = map(torch.cat, zip(*slabs, strict=True))
    return Table(codes, outputs, inputs, scales)


def _panel_writer(itemsize: int, columns: int, is_paired: int) -> Callable[..., int]:
    """Transposes `[rows, depth]` into panels. torch is several times slower, and experts number thousands."""
    pointer = PointerType(types.Integer(f"uint{8 * itemsize}"))  # type: ignore[no-untyped-call]
    elements: Any = Annotated[Any, pointer]
    half = columns // 2

    def write_panels(source: elements, rows: int, depth: int, panels: elements) -> int:
        for first in range(0, rows, columns):
            for start in range(0, depth, LANES):
                for column in range(columns):
                    row = source + ((first + column) * depth + start)
                    place = column % half * 2 + column // half if is_paired else column
                    target = panels + (first * depth + start * columns + place)
                    for k in range(LANES):
                        target[k * columns] = row[k]
        return 0

    return write_panels


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(dim=1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (rows / scales[:, None]).round().to(torch.int8), scales
