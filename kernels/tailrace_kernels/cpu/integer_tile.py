"""The inner loop of the integer product.

A group's sum is exact. It is multiplied by the product of its two scales and added to a float32 total, one
group after another, so neither the tile's shape nor the processor's instructions change a bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tailrace_kernels.cpu.integer_dots import DOTS, INT16, Dots, filled
from tailrace_kernels.cpu.integer_formats import LEVELS, TRAILER_BYTES, Format
from tailrace_kernels.cpu.pointers import (
    BYTE,
    FIRST_LEVEL,
    INT32,
    INT64,
    SECOND_LEVEL,
    Bytes,
    Floats,
    emit_prefetch,
    intrinsic,
)
from tailrace_kernels.cpu.vectors import FLOAT, broadcast, load_vector, multiply_add, store_vector

CACHE_LINE = 64
STEP = 8  # the inputs that one turn of the innermost loop takes


def integer_tile(rows: int, tile_rows: int, columns: int, dots: int, *layout: int) -> Callable[..., int]:
    """`product_tile` for rounded inputs, whose rows are `depth` words long.

    If `panel_bytes` is 0, it multiplies by the first panel alone.
    """
    tile = PanelProduct(rows, tile_rows, columns, DOTS[dots], Format(*layout))
    group_words = (tile.format.group + TRAILER_BYTES) // 4

    @intrinsic
    def multiply(context: Any, x: Any, groups: Any, weights: Any, out: Any, ahead: Any, size: Any) -> Any:
        signature = types.void(x, types.int64, weights, out, ahead, types.int64)
        return signature, lambda context, builder, _, values: tile.emit(builder, *values)

    @intrinsic
    def multiply_pair(context: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            tile.emit_pair(builder, *cgutils.unpack_tuple(builder, values[0]))

        return types.void(arguments), emit

    takes_pairs = tile.takes_pairs

    def integer_product(
        x: Floats, depth: int, weights: Bytes, panel_bytes: int, out: Floats, ahead: Bytes, ahead_bytes: int
    ) -> int:
        if takes_pairs and panel_bytes:
            multiply_pair((x, depth // group_words, weights, panel_bytes, out, ahead, ahead_bytes))
            return 0
        for panel in range(2 if panel_bytes else 1):
            at = panel * panel_bytes
            multiply(x, depth // group_words, weights + at, out + panel * columns, ahead + at, ahead_bytes)
        return 0

    return integer_product


def _at(builder: Any, pointer: Any, offset: int, index: Any = None, stride: int = 0) -> Any:
    """The address `offset + index * stride` bytes after `pointer`."""
    pointer = builder.bitcast(pointer, BYTE.as_pointer())
    if index is not None:
        pointer = builder.gep(pointer, [builder.mul(index, INT64(stride))])
    return builder.gep(pointer, [INT64(offset)])


@dataclass(frozen=True)
class PanelProduct:
    """Emits the code that multiplies `rows` rows by one panel or two, into a tile that is two panels wide."""

    rows: int
    tile_rows: int
    columns: int
    dots: Dots
    format: Format

    @property
    def takes_pairs(self) -> bool:
        """Whether half the rows by two panels fit in registers, and feed more sums with each load."""
        vectors = 2 * self.columns // self.dots.lanes
        fits = vectors * (-(-self.rows // 2) + 1) < self.dots.registers - self.dots.temporaries
        return fits and self.format.bits == 8 and 2 * self.rows > self.tile_rows

    def emit(self, builder: Any, x: Any, groups: Any, panel: Any, out: Any, ahead: Any, size: Any) -> None:
        """The code also prefetches `size` bytes at `ahead`, evenly over its first pass."""
        width = self._pass_width()
        for first in range(0, self.columns, width):
            starts, upcoming = range(first, first + width, self.dots.lanes), None if first else ahead
            self._pass(builder, range(self.rows), starts, x, groups, [panel], out, upcoming, size)

    def emit_pair(
        self, builder: Any, x: Any, groups: Any, panel: Any, distance: Any, out: Any, ahead: Any, size: Any
    ) -> None:
        """`emit` for two panels that are `distance` bytes apart, as are the two runs to prefetch."""
        panels, aheads = ([first, builder.gep(first, [distance])] for first in (panel, ahead))
        starts, half = range(0, 2 * self.columns, self.dots.lanes), self.rows // 2
        for rows, upcoming in zip((range(half), range(half, self.rows)), aheads, strict=True):
            self._pass(builder, rows, starts, x, groups, panels, out, upcoming, size)

    def _pass(
        self,
        builder: Any,
        rows: range,
        starts: range,
        x: Any,
        groups: Any,
        panels: list[Any],
        out: Any,
        ahead: Any,
        size: Any,
    ) -> None:
        """Compute the vectors at `starts` of some rows. Their columns count on from one panel to the next."""
        sums = {(row, at): cgutils.alloca_once(builder, self.dots.words) for row in rows for at in starts}
        totals = {(row, at): _at(builder, out, 4 * (row * 2 * self.columns + at)) for row, at in sums}
        for total in totals.values():
            store_vector(builder, total, ir.VectorType(FLOAT, self.dots.lanes)(None))
        group_bytes, step_bytes = self.format.group_bytes, STEP * self.format.bits // 8
        with cgutils.for_range(builder, groups) as group:
            inputs = _at(builder, x, 0, group.index, self.tile_rows * self._row_bytes)
            weights = [_at(builder, panel, 0, group.index, self.columns * group_bytes) for panel in panels]
            self._start(builder, sums, inputs, weights)
            with cgutils.for_range(builder, INT64(self.format.group // STEP)) as step:
                if ahead is not None:
                    self._prefetch(builder, ahead, size, groups, group.index, step.index)
                codes = [_at(builder, each, 0, step.index, self.columns * step_bytes) for each in weights]
                self._step(builder, sums, rows, starts, _at(builder, inputs, 0, step.index, STEP), codes)
            self._finish(builder, sums, rows, starts, inputs, weights, totals)
            # Without this fence, LLVM keeps a second copy of the totals on the stack. It emits no code.
            builder.fence("acq_rel", "singlethread")

    @property
    def _row_bytes(self) -> int:
        return self.format.group + TRAILER_BYTES

    def _pass_width(self) -> int:
        """The most columns whose sums fit in registers beside their weights."""
        nibbles, vectors = self.format.bits == 4, self.columns // self.dots.lanes
        spare = self.dots.registers - 1 - self.dots.temporaries - 2 * nibbles
        while vectors > 1 and vectors * (self.rows + 1 + nibbles) > spare:
            vectors //= 2
        return vectors * self.dots.lanes

    def _prefetch(self, builder: Any, ahead: Any, size: Any, groups: Any, group: Any, step: Any) -> None:
        """A short tile reads ahead in one stream. A taller one has a stream for each step of a group."""
        steps, short = self.format.group // STEP, 3 * self.rows <= self.tile_rows
        lines = -(-self.columns * self.format.group_bytes // (steps * CACHE_LINE))
        run = builder.udiv(size, builder.mul(groups, INT64(steps)))
        major, count, minor = (group, INT64(steps), step) if short else (step, groups, group)
        start = builder.mul(builder.add(builder.mul(major, count), minor), run)

        def ask(line: int) -> None:
            offset = builder.add(start, builder.mul(builder.udiv(run, INT64(lines)), INT64(line)))
            emit_prefetch(builder, builder.gep(ahead, [offset]), FIRST_LEVEL if short else SECOND_LEVEL)

        ask(0)
        # Many full tiles share the prefetching, so one line a step is often enough.
        is_long = builder.icmp_unsigned(">", run, INT64(CACHE_LINE if self.rows == self.tile_rows else 0))
        with builder.if_then(is_long):
            for line in range(1, lines):
                ask(line)

    def _each_lane(self, builder: Any, inputs: Any, row: int, offset: int, element: Any) -> Any:
        address = builder.bitcast(_at(builder, inputs, row * self._row_bytes + offset), element.as_pointer())
        return broadcast(builder, builder.load(address, align=4), self.dots.lanes)

    def _start(self, builder: Any, sums: dict[Any, Any], inputs: Any, weights: list[Any]) -> None:
        """A sum starts at minus the zero point times the sum of the inputs."""
        layout, words = self.format, self.dots.words
        centred = layout.bits == 8 and not self.dots.unsigned  # `_levels` then takes 128 off each code.
        for (row, column), cell in sums.items():
            offset = self._each_lane(builder, inputs, row, layout.group + 4, INT32)
            if layout.has_zeros:
                panel, within = divmod(column, self.columns)
                address = _at(builder, weights[panel], self.columns * (layout.group_bytes - 1) + within)
                zeros = builder.zext(load_vector(builder, address, BYTE, words.count), words)
                offset = builder.mul(offset, builder.sub(zeros, filled(words, 128 * centred)))
            builder.store(words(None) if centred and not layout.has_zeros else offset, cell)

    def _step(
        self, builder: Any, sums: dict[Any, Any], rows: range, starts: range, inputs: Any, codes: list[Any]
    ) -> None:
        dots, full = self.dots, self.format.bits == 8
        for half in range(2):
            levels = {column: self._levels(builder, codes, column, half) for column in starts}
            for row in rows:
                four = builder.bitcast(self._each_lane(builder, inputs, row, 4 * half, INT32), dots.bytes)
                for column in starts:
                    cell = sums[row, column]
                    builder.store(dots.add(builder, builder.load(cell), levels[column], four, full), cell)

    def _levels(self, builder: Any, panels: list[Any], column: int, half: int) -> Any:
        dots, codes, column = self.dots, panels[column // self.columns], column % self.columns
        if self.format.bits == 8:
            line = load_vector(
                builder, _at(builder, codes, 4 * (half * self.columns + column)), BYTE, dots.bytes.count
            )
            return line if dots.unsigned else builder.xor(line, filled(dots.bytes, -128))
        line = load_vector(builder, _at(builder, codes, 4 * column), INT32, dots.lanes)
        line = builder.and_(builder.lshr(line, filled(dots.words, 4 * half)), filled(dots.words, 0x0F0F0F0F))
        line = builder.bitcast(line, dots.bytes)
        return dots.look_up(builder, LEVELS[self.format.code], line) if self.format.code in LEVELS else line

    def _finish(
        self,
        builder: Any,
        sums: dict[Any, Any],
        rows: range,
        starts: range,
        inputs: Any,
        weights: list[Any],
        totals: dict[Any, Any],
    ) -> None:
        floats = ir.VectorType(FLOAT, self.dots.lanes)
        scales = {
            column: self._scales(builder, weights, column) for column in starts if self.format.scale_type
        }
        for row in rows:
            input_scale = self._each_lane(builder, inputs, row, self.format.group, FLOAT)
            for column in starts:
                scale = builder.fmul(input_scale, scales[column]) if scales else input_scale
                exact = builder.sitofp(builder.load(sums[row, column]), floats)
                total = load_vector(builder, totals[row, column], FLOAT, floats.count)
                store_vector(builder, totals[row, column], multiply_add(builder, exact, scale, total))

    def _scales(self, builder: Any, panels: list[Any], column: int) -> Any:
        weights, column = panels[column // self.columns], column % self.columns
        layout, lanes = self.format, self.dots.lanes
        address = _at(builder, weights, self.columns * layout.code_bytes + column * layout.scale_bytes)
        floats = ir.VectorType(FLOAT, lanes)
        if layout.scale_type == torch.int8:
            return builder.sitofp(load_vector(builder, address, BYTE, lanes), floats)
        if layout.scale_type == torch.float16:
            return builder.fpext(load_vector(builder, address, ir.HalfType(), lanes), floats)
        if layout.scale_type == torch.bfloat16:
            bits = builder.zext(load_vector(builder, address, INT16, lanes), self.dots.words)
            return builder.bitcast(builder.shl(bits, filled(self.dots.words, 16)), floats)
        return load_vector(builder, address, FLOAT, lanes)
