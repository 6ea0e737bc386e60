"""Packs quantized matrices into panels that keep the checkpoint's own codes, scales and zero points."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu import grouped_product as product
from tailrace_kernels.cpu.compiler import compile_function
from tailrace_kernels.cpu.grouped_codes import BITS, E4M3_FACTOR, FLOAT_TYPES, LAYOUTS, Layout
from tailrace_kernels.cpu.machine import Tile, converts_float16
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.cpu.weights import SLAB_ELEMENTS, Arena, PackedMatrix, round_up
from tailrace_kernels.quantization import Fp8Matrix, GroupedMatrix, Matrix

WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


@dataclass(frozen=True, slots=True)
class GroupedPanels(PackedMatrix):
    """A matrix whose `panels` are `[panels, words]`: a `grouped_product.Panel` for each."""

    columns: int
    memory: Sequence[Tensor]  # what the `Panel`s point to

    def rows(self, indices: Tensor) -> Tensor:
        indices, rows = (
            indices.long().contiguous(),
            torch.empty(len(indices), self.inputs, dtype=torch.float32),
        )
        read = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(
            compile_function(product.row_reader, self.columns).address
        )
        read(self.panels.data_ptr(), indices.data_ptr(), len(indices), self.inputs, rows.data_ptr())
        return rows if self.output_scales is None else rows * self.output_scales[indices, None]


class _Rows(NamedTuple):
    """Rows that share a layout, as the checkpoint stores them, less any row scales."""

    layout: Layout
    codes: Tensor
    group: int
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None


@functools.cache
def block_tiles(tile: Tile) -> Tensor:
    """The addresses of the `block_product` and then of the `slab_tile` for each number of rows."""
    slabs = [compile_function(product.slab_tile, rows, *tile) for rows in range(1, tile.rows + 1)]
    return torch.tensor([each.address for each in (compile_function(product.block_product, *tile), *slabs)])


@functools.cache
def _panel_kernels(tile: Tile, layout: Layout) -> Tensor:
    kind, heights = LAYOUTS.index(layout), range(1, product.most_decoding_rows(tile.rows) + 1)
    tiles = [compile_function(product.decoding_tile, rows, *tile, kind) for rows in heights]
    decoder = compile_function(product.slab_decoder, tile.columns, kind)
    return torch.tensor([each.address for each in (decoder, *tiles)])


def pack_grouped(parts: Sequence[Matrix], tile: Tile, arena: Arena) -> GroupedPanels:
    """Stack `parts`, each in its own format."""
    outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
    if any(part.shape[1] != inputs for part in parts):
        raise ValueError(f"stacked matrices must have equal inputs, not {[part.shape[1] for part in parts]}")
    block_tiles(tile)
    panels: list[product.Panel] = []
    memory = []
    for rows in map(_describe, _cut_at_panel_edges(parts, tile.columns)):
        groups, kernels = _groups_of_runs(rows, inputs), _panel_kernels(tile, rows.layout)
        data, codes_at = _pack_rows(rows, inputs, tile.columns, arena)
        size, slices = data.shape[1], -(-inputs // LANES)
        shared = -(-size // slices), groups.data_ptr(), kernels.data_ptr()
        starts = range(data.data_ptr(), data.data_ptr() + data.nbytes, size)
        panels += [product.Panel(start, start + codes_at, *shared) for start in starts]
        memory += [data, groups]
    panels += panels[-1:] * (len(panels) % 2)  # Products take panels in pairs, and drop the extra sums.
    row_scales = _stack_row_scales(parts, len(panels) * tile.columns)
    return GroupedPanels(torch.tensor(panels), outputs, inputs, row_scales, tile.columns, memory)


def _stack_row_scales(parts: Sequence[Matrix], padded_outputs: int) -> Tensor | None:
    stacked, ends = None, itertools.accumulate(part.shape[0] for part in parts)
    for part, end in zip(parts, ends, strict=True):
        if isinstance(part, GroupedMatrix) and part.row_scales is not None:
            stacked = torch.ones(padded_outputs, dtype=torch.float32) if stacked is None else stacked
            stacked[end - part.shape[0] : end] = part.row_scales
    return stacked


def _cut_at_panel_edges(parts: Sequence[Matrix], columns: int) -> Iterator[Matrix]:
    """The same rows, in matrices that each start a panel. A panel that two parts share is widened."""
    shared: list[Tensor] = []
    for number, part in enumerate(parts, 1):
        count, is_last = part.shape[0], number == len(parts)
        start = min(count, -sum(map(len, shared)) % columns)
        end = count if is_last else count - (count - start) % columns
        if start:
            shared.append(_widen(_slice(part, 0, start)))
        if shared and (is_last or sum(map(len, shared)) == columns):
            yield torch.cat(shared)
            shared = []
        if start < end:
            yield _slice(part, start, end)
        if end < count:
            shared.append(_widen(_slice(part, end, count)))


def _slice(part: Matrix, start: int, end: int) -> Matrix:
    """A view of some rows, without their row scales."""
    if isinstance(part, Fp8Matrix):
        return replace(part, values=part.values[start:end], scales=part.scales[start:end])
    if isinstance(part, GroupedMatrix):
        codes, scales = part.codes[start:end], part.scales[start:end]
        zeros = None if part.zeros is None else part.zeros[start:end]
        return replace(part, codes=codes, scales=scales, zeros=zeros, row_scales=None)
    return part[start:end] if isinstance(part, Tensor) else part.select_rows(torch.arange(start, end))


def _widen(part: Matrix) -> Tensor:
    return part.detach().float() if isinstance(part, Tensor) else part.widened()


def _float_type(dtype: torch.dtype) -> str:
    """The narrowest type that holds `dtype` and that this processor widens quickly."""
    if dtype == torch.float16 and converts_float16():
        return "float16"
    return "bfloat16" if dtype == torch.bfloat16 else "float32"


def _describe(part: Matrix) -> _Rows:
    inputs = part.shape[1]
    if not isinstance(part, Fp8Matrix | GroupedMatrix):
        plain = part.detach() if isinstance(part, Tensor) else part.widened()
        return _Rows(Layout(_float_type(plain.dtype), None, LANES), plain, inputs)
    zeros, order = (part.zeros, part.order) if isinstance(part, GroupedMatrix) else (None, None)
    by_group = part.shape[0], -(-inputs // part.group)
    expected = [
        ("scales", part.scales, by_group),
        ("zero points", zeros, by_group),
        ("order", order, (inputs,)),
    ]
    for name, tensor, shape in expected:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"a {list(part.shape)} matrix in groups of {part.group} needs {name} of shape {list(shape)}, "
                f"not {list(tensor.shape)}"
            )
    run = LANES if part.group >= inputs or (order is None and part.group % LANES == 0) else 1
    if isinstance(part, Fp8Matrix):
        return _Rows(Layout("e4m3", "float32", run), part.values.view(torch.uint8), part.group, part.scales)
    if part.code == "e2m1" and zeros is not None:
        raise ValueError("E2M1 codes cannot have zero points")
    code = part.code.removeprefix("u") if zeros is None else part.code
    layout = Layout(code, _float_type(part.scales.dtype), run)
    return _Rows(layout, part.codes, part.group, part.scales, zeros, order)


def _groups_of_runs(rows: _Rows, inputs: int) -> Tensor:
    if rows.order is None:
        return _groups_in_order(inputs, rows.group, rows.layout.run)
    return functional.pad(rows.order.argsort() // rows.group, (0, -inputs % LANES)).int()


@functools.cache
def _groups_in_order(inputs: int, group: int, run: int) -> Tensor:
    return (torch.arange(0, round_up(inputs, LANES), run).clamp(max=inputs - 1) // group).int()


def _pack_rows(rows: _Rows, inputs: int, columns: int, arena: Arena) -> tuple[Tensor, int]:
    """The bytes of each panel, and where in them its codes start."""
    layout, depth, groups = rows.layout, round_up(inputs, LANES), -(-inputs // rows.group)
    group_bytes = layout.group_bytes(columns)
    codes_at = round_up(groups * group_bytes, product.CACHE_LINE)
    size = codes_at + depth * layout.line_bytes(columns)
    data = arena.take((-(-len(rows.codes) // columns), size), torch.uint8)
    positions = None if rows.order is None else rows.order.argsort()
    step = max(1, SLAB_ELEMENTS // size)
    for first in range(0, len(data), step):
        panels, slab = data[first : first + step], slice(first * columns, (first + step) * columns)
        codes = _line_codes(rows.codes[slab], layout.code, positions)
        codes = functional.pad(codes, (0, depth * BITS[layout.code] // 8 - codes.shape[1])).contiguous()
        _transpose_into(panels[:, codes_at:], codes.view(WORDS[layout.word_bits]), columns)
        if rows.scales is None or layout.scale is None:
            continue
        scales = rows.scales[slab].to(FLOAT_TYPES[layout.scale])
        if (
            layout.code == "e4m3"
        ):  # The kernels would read a NaN's code as a number, so its row's scales say it.
            has_nan = (codes & 0x7F).amax(dim=1, keepdim=True) == 0x7F
            scales = (scales * E4M3_FACTOR).masked_fill(has_nan, torch.nan)
        by_group = torch.unflatten(panels[:, : groups * group_bytes], 1, (groups, group_bytes))
        _transpose_into(by_group[..., : columns * scales.itemsize], scales, columns)
        if rows.zeros is not None:
            _transpose_into(by_group[..., columns * scales.itemsize :], rows.zeros[slab].byte(), columns)
    return data, codes_at


def _line_codes(codes: Tensor, code: str, positions: Tensor | None) -> Tensor:
    """The bytes of each row, in the order of the inputs. Input `i` is stored in column `positions[i]`."""
    if code in FLOAT_TYPES:
        return codes.to(FLOAT_TYPES[code]).contiguous().view(torch.uint8)
    if positions is not None:
        by_input = codes.T.contiguous()  # Whole rows are much quicker to gather than single bytes.
        if BITS[code] == 4:
            nibbles = torch.stack([by_input & 15, by_input >> 4], dim=1).flatten(0, 1)
            codes = (
                nibbles.index_select(0, positions[::2]) | nibbles.index_select(0, positions[1::2]) << 4
            ).T
        else:
            codes = by_input.index_select(0, positions).T
    # Flipping its top bit subtracts the middle code from an unsigned code, in two's complement.
    return codes ^ {"int4": 0x88, "int8": 0x80}[code] if code.startswith("int") else codes


def _transpose_into(target: Tensor, rows: Tensor, columns: int) -> None:
    """Write `[rows, items]` to the bytes of `[panels, items, columns]`, with zeros for missing rows."""
    if missing := -len(rows) % columns:
        rows = functional.pad(rows, (0, 0, 0, missing))
    source = torch.unflatten(rows, 0, (-1, columns)).transpose(1, 2)
    target.view(rows.dtype).view(source.shape).copy_(source)
