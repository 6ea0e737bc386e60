"""A batch-invariant product of unrounded activations with a `PackedMatrix`, and the look-up of its rows.

The weights are the left operand, which tensor cores take from registers, and so a tile may have few rows.
A matrix with few outputs has its sums cut into segments, at places that follow from its shape alone. A small
batch gives each segment a program, a large one takes them in turn, and both add them in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.triton.alignment import dense
from tailrace_kernels.triton.gpu import Gpu
from tailrace_kernels.triton.matmul import Tiles
from tailrace_kernels.triton.packed import PackedMatrix, dequantize

_ROW_TILES_TOGETHER = tl.constexpr(8)  # Neighbouring programs then share their operands in the L2 cache.

# All have 16 outputs for each warp, as `wgmma` needs, and fit the 99 KiB of shared memory of smaller GPUs.
_TILES = (
    Tiles(16, 64, 128, 4, 5),
    Tiles(32, 64, 128, 4, 4),
    Tiles(64, 64, 64, 4, 4),
    Tiles(128, 128, 64, 8, 3),
)
SLOW_TILES = (Tiles(16, 64, 64, 4, 2),)
_LARGE_ROW_TILE = 128  # Only smaller tiles give each segment a program.
_SEGMENT_UNIT = 128  # a multiple of every depth
_SHORTEST_SEGMENT, _MOST_SEGMENTS = 1024, 8
_SUMS_FOR_A_FULL_GPU = 512 * 64
_SUM_TILE = tl.constexpr(512)
_LOOK_UP_DEPTH = 256


def is_slow(weight: PackedMatrix, dtype: torch.dtype) -> bool:
    """The usual tiles have no room for float32, an odd group size's many scales, or misaligned inputs."""
    return dtype == torch.float32 or (weight.group | weight.inputs) % 16 != 0


def candidate_tiles(weight: PackedMatrix, dtype: torch.dtype) -> tuple[Tiles, ...]:
    return SLOW_TILES if is_slow(weight, dtype) else _TILES


def choose_tiles(rows: int, weight: PackedMatrix, dtype: torch.dtype, gpu: Gpu) -> Tiles:
    """The largest tiles once they keep half of the GPU busy, and else the first that hold the rows."""
    *smaller, largest = candidate_tiles(weight, dtype)
    if not smaller or (
        rows > smaller[-1].rows and 2 * _count_programs(largest, rows, weight.outputs) >= gpu.processors
    ):
        return largest
    return next((tiles for tiles in smaller if rows <= tiles.rows), smaller[-1])


def _count_programs(tiles: Tiles, rows: int, outputs: int) -> int:
    return -(-rows // tiles.rows) * -(-outputs // tiles.columns)


def segment_length(weight: PackedMatrix, dtype: torch.dtype) -> int:
    most = 1 if is_slow(weight, dtype) else _MOST_SEGMENTS
    segments = max(1, min(most, _SUMS_FOR_A_FULL_GPU // weight.outputs, weight.inputs // _SHORTEST_SEGMENT))
    return -(-weight.inputs // (segments * _SEGMENT_UNIT)) * _SEGMENT_UNIT


class PackedMatmul:
    """The first product with a kind of weight builds every choice of tiles, so no later batch compiles."""

    def __init__(self) -> None:
        self._built: set[tuple[object, ...]] = set()

    def __call__(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None, result_dtype: torch.dtype, gpu: Gpu
    ) -> Tensor:
        x = dense(x if weight.order is None else x.index_select(1, weight.order))
        layout = weight.shape, weight.code, weight.group, weight.scales.dtype, weight.zeros is None
        if (kind := (*layout, result_dtype, None if bias is None else bias.dtype)) not in self._built:
            for tiles in candidate_tiles(weight, x.dtype):
                _multiply(x[:0], weight, bias, result_dtype, tiles)  # An empty grid compiles and loads.
            self._built.add(kind)
        return _multiply(x, weight, bias, result_dtype, choose_tiles(len(x), weight, x.dtype, gpu))


def _multiply(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None, result_dtype: torch.dtype, tiles: Tiles
) -> Tensor:
    rows, outputs, segment = len(x), weight.outputs, segment_length(weight, x.dtype)
    apart = -(-weight.inputs // segment) if tiles.rows < _LARGE_ROW_TILE else 1
    result = x.new_empty(rows, outputs, dtype=result_dtype)
    sums = x.new_empty(rows, apart, outputs, dtype=torch.float32) if apart > 1 else None
    _packed_matmul_kernel[(_count_programs(tiles, rows, outputs), apart)](
        *(x, weight.words, weight.scales, weight.zeros),
        *((weight.row_scales, bias, result) if sums is None else (None, None, sums)),
        rows,
        CODE=weight.code,
        GROUP=weight.group,
        OUTPUTS=outputs,
        INPUTS=weight.inputs,
        SEGMENT=segment,
        ROW_TILE=tiles.rows,
        COLUMN_TILE=tiles.columns,
        DEPTH=tiles.depth,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
        maxnreg=255,
        enable_fp_fusion=False,  # The compiler might fuse other operations in each build.
    )
    if sums is not None:
        _sum_segments_kernel[(rows, -(-outputs // _SUM_TILE.value))](
            sums, weight.row_scales, bias, result, SEGMENTS=apart, OUTPUTS=outputs, enable_fp_fusion=False
        )
    return result


def look_up(rows: Tensor, table: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """The int32 `rows` of a matrix, dequantized."""
    result = rows.new_empty(len(rows), table.inputs, dtype=dtype)
    _packed_rows_kernel[(len(rows), -(-table.inputs // _LOOK_UP_DEPTH))](
        *(rows.contiguous(), table.words, table.scales, table.zeros, table.row_scales, table.order, result),
        CODE=table.code,
        GROUP=table.group,
        OUTPUTS=table.outputs,
        INPUTS=table.inputs,
        DEPTH=_LOOK_UP_DEPTH,
        enable_fp_fusion=False,
    )
    return result


@triton.jit
def sum_products(
    x_rows: tl.tensor,  # [rows, 1], the address of each row's first input
    in_rows: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    tile: tl.tensor,
    segment: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """`[rows, TILE]`: one segment's sums for one tile of outputs, without their row scales."""
    STEPS: tl.constexpr = (SEGMENT + DEPTH - 1) // DEPTH
    TYPE: tl.constexpr = x_rows.dtype.element_ty
    total = tl.zeros([TILE, x_rows.shape[0]], tl.float32)
    end = tl.minimum((segment + 1) * STEPS, (INPUTS + DEPTH - 1) // DEPTH)
    # `num_stages` on the loop, unlike on the launch, also prefetches what feeds no `tl.dot` directly.
    for step in tl.range(segment * STEPS, end, num_stages=STAGES):
        inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        x = tl.load(x_rows + inputs, mask=in_rows & ((inputs < INPUTS) | (INPUTS % DEPTH == 0)), other=0.0)
        weights = dequantize(
            words, scales, zeros, tile, step, TYPE, CODE, GROUP, OUTPUTS, INPUTS, TILE, DEPTH
        )
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    return tl.trans(total)


@triton.jit
def _finish(
    total: tl.tensor, row_scales: tl.tensor, bias: tl.tensor | None, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    total *= tl.load(row_scales + columns, mask=inside, other=0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["bias"])
def _packed_matmul_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,  # None if each segment has a program, and its own place in the result
    bias: tl.tensor | None,
    result: tl.tensor,
    row_count: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BAND: tl.constexpr = _ROW_TILES_TOGETHER * ((OUTPUTS + COLUMN_TILE - 1) // COLUMN_TILE)
    first_tile, place = tl.program_id(0) // BAND * _ROW_TILES_TOGETHER, tl.program_id(0) % BAND
    height = tl.minimum(tl.cdiv(row_count, ROW_TILE) - first_tile, _ROW_TILES_TOGETHER)
    rows = ((first_tile + place % height) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    tile, in_rows, x_rows = place // height, rows < row_count, x + rows.to(tl.int64) * INPUTS

    SEGMENTS: tl.constexpr = (INPUTS + SEGMENT - 1) // SEGMENT
    APART: tl.constexpr = SEGMENTS if row_scales is None else 1
    total = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for turn in range(SEGMENTS // APART):
        segment = tl.program_id(1) + turn
        total += sum_products(
            x_rows, in_rows, words, scales, zeros, tile, segment,
            CODE, GROUP, OUTPUTS, INPUTS, SEGMENT, COLUMN_TILE, DEPTH, STAGES,
        )  # fmt: skip
    columns = (tile * COLUMN_TILE + tl.arange(0, COLUMN_TILE))[None, :]
    in_columns = (columns < OUTPUTS) | (OUTPUTS % COLUMN_TILE == 0)
    if row_scales is not None:
        total = _finish(total, row_scales, bias, columns, in_columns)
    targets = (rows.to(tl.int64) * APART + tl.program_id(1)) * OUTPUTS + columns
    tl.store(result + targets, total, mask=in_rows & in_columns)


@triton.jit(do_not_specialize_on_alignment=["bias"])
def _sum_segments_kernel(
    sums: tl.tensor,  # [rows, SEGMENTS, OUTPUTS]
    row_scales: tl.tensor,
    bias: tl.tensor | None,
    result: tl.tensor,
    SEGMENTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SUM_TILE + tl.arange(0, _SUM_TILE)
    inside, total = columns < OUTPUTS, tl.zeros([_SUM_TILE], tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(sums + (row * SEGMENTS + segment) * OUTPUTS + columns, mask=inside, other=0.0)
    tl.store(result + row * OUTPUTS + columns, _finish(total, row_scales, bias, columns, inside), mask=inside)


@triton.jit(do_not_specialize_on_alignment=["rows"])
def _packed_rows_kernel(
    rows: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    row_scales: tl.tensor,
    order: tl.tensor | None,
    result: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile has at least 16 outputs, so a program dequantizes its row's neighbours too."""
    TYPE: tl.constexpr = result.dtype.element_ty
    row, step = tl.load(rows + tl.program_id(0)), tl.program_id(1)
    weights = dequantize(words, scales, zeros, row // 16, step, TYPE, CODE, GROUP, OUTPUTS, INPUTS, 16, DEPTH)
    values = tl.sum(tl.where(tl.arange(0, 16)[:, None] == row % 16, weights.to(tl.float32), 0.0), axis=0)
    columns = step * DEPTH + tl.arange(0, DEPTH)
    inside = columns < INPUTS
    if order is not None:
        columns = tl.load(order + columns, mask=inside, other=0)
    targets = result + tl.program_id(0).to(tl.int64) * INPUTS + columns
    tl.store(targets, values * tl.load(row_scales + row), mask=inside)
