"""Launches the integer products of `w8a8` and `int4`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace_kernels.cpu import integer_linear, linear, machine, rowwise
from tailrace_kernels.cpu.compiler import compile_for_each_height
from tailrace_kernels.cpu.integer_dots import DOTS, usable_dots
from tailrace_kernels.cpu.integer_formats import Format
from tailrace_kernels.cpu.integer_tile import integer_tile
from tailrace_kernels.cpu.integer_weights import IntegerMatrix, IntegerPacker, own_format
from tailrace_kernels.cpu.launcher import Launcher, checked_address
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.cpu.weights import Arena, round_up
from tailrace_kernels.quantization import Matrix

FLOAT32 = torch.float32


class IntegerProducts:
    def __init__(self, launcher: Launcher, threads: int, tile: machine.Tile, arena: Arena) -> None:
        self._launcher, self._threads, self._tile = launcher, threads, tile
        self._packer = IntegerPacker(launcher, threads, tile.columns, arena)
        self.dots = usable_dots(tile.columns)[0]

    def tiles(self, layout: Format) -> Tensor:
        """The `integer_tile` for each number of rows, compiled on first use."""
        return compile_for_each_height(
            integer_tile, self._tile.rows, *self._tile, DOTS.index(self.dots), *layout
        )

    def pack(self, stacks: Sequence[Sequence[Matrix]], layout: Format) -> list[IntegerMatrix]:
        """Pack each stack of parts in one format: their own if it is no wider than `layout`, or else that."""
        own = own_format([part for parts in stacks for part in parts], layout.bits)
        self.tiles(own or layout)
        return [
            self._packer.keep(parts, own) if own else self._packer.round(parts, layout) for parts in stacks
        ]

    def multiply(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        epsilon: float,
        weight: IntegerMatrix,
        bias: Tensor | None,
        gated: bool,
        gelu: int,
    ) -> Tensor:
        rows, inputs, depth, layout = x.shape[0], weight.inputs, weight.depth, weight.format
        (tile_rows, columns), width = self._tile, weight.outputs // 2 if gated else weight.outputs
        out = self._launcher.empty(rows, width)
        if rows == 0:
            return out
        block_rows = linear.rows_per_block(rows, depth, tile_rows, self._threads)
        # Rows that fit one tile wait on memory, so they take one panel at a time, which shares out evenly.
        span = columns if gated or rows <= tile_rows else 2 * columns
        tasks = -(-rows // block_rows) * -(-width // span)
        pieces = linear.piece_count(rows, tile_rows, tasks, self._threads)
        floats = 2 * max(tile_rows * columns, round_up(inputs, LANES))
        with self._launcher.lock:
            scratch = self._launcher.scratch(4 * (self._threads * floats + round_up(rows, tile_rows) * depth))
            job = integer_linear.IntegerJob(
                checked_address(x, FLOAT32, rows, inputs),
                checked_address(residual, FLOAT32, rows, inputs),
                checked_address(norm_weight, FLOAT32, inputs),
                *(epsilon, checked_address(weight.order, torch.int32, inputs)),
                checked_address(bias, FLOAT32, weight.outputs),
                *(out.data_ptr(), rows, width, gated, gelu, block_rows),
                *(scratch, floats, scratch + 4 * self._threads * floats),
                *(weight.panels.data_ptr(), weight.output_scales.data_ptr(), inputs, depth),
                *(layout.group, layout.offset_factor, weight.panels.stride(0), tile_rows, columns),
                *(span, pieces),
                self.tiles(layout).data_ptr(),
            )
            self._launcher.run(
                job,
                (integer_linear.round_input, rowwise.task_count(rows)),
                (integer_linear.multiply_rounded, tasks * pieces),
            )
        return out
