"""Chooses how each matrix is packed, and launches the product that fits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace_kernels.cpu import grouped, linear, machine, tiles
from tailrace_kernels.cpu.compiler import compile_for_each_height
from tailrace_kernels.cpu.integer import IntegerProducts
from tailrace_kernels.cpu.integer_formats import EIGHT_BITS, FOUR_BITS
from tailrace_kernels.cpu.integer_weights import IntegerMatrix
from tailrace_kernels.cpu.launcher import Launcher, checked_address
from tailrace_kernels.cpu.vectors import NO_GELU
from tailrace_kernels.cpu.weights import FORMATS, Arena, PackedMatrix, fits_float16, pack_matrix, pack_table
from tailrace_kernels.interface import Quantization
from tailrace_kernels.quantization import Fp8Matrix, GroupedMatrix, Matrix, stack_widened

FLOAT32 = torch.float32
INTEGER_FORMATS = {"w8a8": EIGHT_BITS, "int4": FOUR_BITS}
NARROW = 64  # A matrix with fewer outputs, such as a classifier or a gate, is too cheap to be worth rounding.


class Products:
    def __init__(
        self, launcher: Launcher, threads: int, tile: machine.Tile, quantization: Quantization | None
    ) -> None:
        self._launcher, self._threads, self._tile = launcher, threads, tile
        self._int8 = quantization == "int8"
        self._arena = Arena()
        self._integer_format = INTEGER_FORMATS.get(quantization or "")
        self.integers = IntegerProducts(launcher, threads, tile, self._arena)

    def tiles(self, weight: PackedMatrix) -> Tensor:
        """A job's `products` for `weight`, compiled on first use."""
        if isinstance(weight, IntegerMatrix):
            return self.integers.tiles(weight.format)
        if isinstance(weight, grouped.GroupedPanels):
            return grouped.block_tiles(self._tile)
        dtype = weight.panels.dtype
        return compile_for_each_height(tiles.product_tile, self._tile.rows, *self._tile, FORMATS[dtype])

    def pack(self, parts: Sequence[Matrix], *, is_head: bool = False) -> PackedMatrix:
        if self._integer_format is None or sum(part.shape[0] for part in parts) < NARROW:
            return self.pack_for_floats(parts)
        return self.integers.pack([parts], EIGHT_BITS if is_head else self._integer_format)[0]

    def pack_alike(self, matrices: Sequence[Matrix]) -> Sequence[PackedMatrix]:
        """Pack each by itself, for one product that reads them all: an expert's gate and up."""
        if self._integer_format is None:
            return [self.pack_for_floats([matrix], narrows=False) for matrix in matrices]
        return self.integers.pack([[matrix] for matrix in matrices], self._integer_format)

    def pack_for_floats(self, parts: Sequence[Matrix], *, narrows: bool = True) -> PackedMatrix:
        """Pack for the product whose inputs are not rounded. `narrows` allows float16 if it loses nothing."""
        if not self._int8 and any(isinstance(part, Fp8Matrix | GroupedMatrix) for part in parts):
            return grouped.pack_grouped(parts, self._tile, self._arena)
        return self._pack_plain(stack_widened(parts), narrows)

    def pack_table(self, table: Tensor) -> PackedMatrix:
        return pack_table(table.detach(), int8=self._int8)

    def _pack_plain(self, weight: Tensor, narrows: bool) -> PackedMatrix:
        dtype = weight.dtype
        if self._int8:
            dtype = torch.int8
        elif narrows and dtype == FLOAT32 and machine.converts_float16() and fits_float16(weight):
            dtype = torch.float16
        elif dtype != torch.bfloat16 and not (dtype == torch.float16 and machine.converts_float16()):
            dtype = FLOAT32
        packed = pack_matrix(weight.detach(), dtype, self._tile.columns, self._arena)
        self.tiles(packed)
        return packed

    def can_gate(self, weight: PackedMatrix) -> bool:
        """Whether the up half of a stacked gate and up starts at a panel's edge."""
        return weight.outputs % (2 * self._tile.columns) == 0

    def multiply(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        epsilon: float,
        weight: PackedMatrix,
        bias: Tensor | None,
        gated: bool,
        gelu: int = NO_GELU,
    ) -> Tensor:
        """`x` is contiguous. With `norm_weight`, it is added to `residual`, whose norm is the input."""
        if isinstance(weight, IntegerMatrix):
            return self.integers.multiply(x, residual, norm_weight, epsilon, weight, bias, gated, gelu)
        rows, inputs, panels = x.shape[0], weight.inputs, weight.panels
        (tile_rows, columns), depth = self._tile, weight.depth
        width, span = (weight.outputs // 2, columns) if gated else (weight.outputs, 2 * columns)
        out = self._launcher.empty(rows, width)
        if rows == 0:
            return out
        block_rows = linear.rows_per_block(rows, depth, tile_rows, self._threads)
        row_tiles, tasks = -(-rows // tile_rows), -(-rows // block_rows) * -(-width // span)
        by_block = isinstance(weight, grouped.GroupedPanels)  # Such a product takes a whole block at once.
        pieces = 1 if by_block else linear.piece_count(rows, tile_rows, tasks, self._threads)
        sums_bytes = 4 * self._threads * block_rows * 2 * columns
        with self._launcher.lock:
            scratch = self._launcher.scratch(sums_bytes + 4 * row_tiles * tile_rows * depth)
            job = linear.LinearJob(
                checked_address(x, FLOAT32, rows, inputs),
                checked_address(residual, FLOAT32, rows, inputs),
                checked_address(norm_weight, FLOAT32, inputs),
                epsilon,
                checked_address(bias, FLOAT32, weight.outputs),
                *(out.data_ptr(), rows, width, gated, gelu, block_rows, scratch, scratch + sums_bytes),
                panels.data_ptr(),
                0 if weight.output_scales is None else weight.output_scales.data_ptr(),
                *(inputs, depth, weight.panel_bytes, tile_rows, columns, pieces),
                self.tiles(weight).data_ptr(),
            )
            self._launcher.run(job, (linear.pack_input, row_tiles), (linear.multiply, tasks * pieces))
        return out
