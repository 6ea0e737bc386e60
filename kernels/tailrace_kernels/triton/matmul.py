"""A batch-invariant matrix product, for 16-bit and FP8 operands.

One program sums each element, from the first input to the last. Tiles divide only the rows and the outputs,
and all tiles for one GPU use the same tensor-core instruction, so the choice of tiles changes no bit.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.triton.alignment import dense
from tailrace_kernels.triton.gpu import Gpu

FP8_DEPTH = 128  # Tensor cores sum FP8 with few bits, so each step's sum is scaled and added in float32.
_ROW_TILES_TOGETHER = tl.constexpr(8)  # Neighbouring programs then share their operands in the L2 cache.


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Each list goes from small to large. Narrow tiles have long pipelines, to keep enough weight loads in
# flight. Hopper's have at least 64 rows, because with fewer Triton would use `mma.sync` and not `wgmma`.
_HOPPER_TILES = (
    Tiles(64, 16, 256, 4, 5),
    Tiles(64, 32, 128, 4, 8),
    Tiles(64, 64, 128, 4, 6),
    Tiles(64, 128, 64, 4, 4),
    Tiles(128, 128, 64, 8, 5),
    Tiles(128, 256, 64, 8, 4),
)
# Each step's sum needs registers beside the total's, which leaves no room for 128 by 256.
_HOPPER_FP8_TILES = (
    Tiles(64, 16, FP8_DEPTH, 4, 10),
    Tiles(64, 32, FP8_DEPTH, 4, 8),
    Tiles(64, 64, FP8_DEPTH, 4, 6),
    Tiles(64, 128, FP8_DEPTH, 4, 4),
    Tiles(128, 128, FP8_DEPTH, 8, 4),
)
# These fit the 99 KiB of shared memory that the smaller GPUs have.
_OTHER_TILES = (
    Tiles(16, 32, 256, 2, 4),
    Tiles(32, 64, 128, 4, 4),
    Tiles(64, 64, 64, 4, 4),
    Tiles(128, 128, 32, 4, 4),
)
_OTHER_FP8_TILES = (
    Tiles(16, 32, FP8_DEPTH, 2, 6),
    Tiles(32, 64, FP8_DEPTH, 4, 4),
    Tiles(64, 64, FP8_DEPTH, 4, 4),
    Tiles(128, 128, FP8_DEPTH, 8, 3),
)
_FLOAT32_TILES = (Tiles(32, 32, 32, 4, 2),)


class Scaling(NamedTuple):
    """For FP8 operands. A group of inputs that share a scale is all of them, or a multiple of `FP8_DEPTH`."""

    x_scales: Tensor  # float32 [rows, groups]
    x_group: int
    weight_scales: Tensor  # float32 [outputs, groups], stored group by group
    weight_group: int


@functools.cache
def candidate_tiles(
    outputs: int, dtype: torch.dtype, result_dtype: torch.dtype, gpu: Gpu
) -> tuple[Tiles, ...]:
    """Every choice for one weight. Tiles that are too small even for a single row are left out."""
    if dtype == torch.float32:
        return _FLOAT32_TILES
    every: tuple[Tiles, ...]
    if gpu.is_hopper:
        every = _HOPPER_FP8_TILES if dtype.itemsize == 1 else _HOPPER_TILES
    else:
        every = _OTHER_FP8_TILES if dtype.itemsize == 1 else _OTHER_TILES
    if result_dtype == torch.float32 or outputs % 16:  # The widest tiles would spill while they store these.
        every = tuple(tiles for tiles in every if tiles.columns <= 128)
    return every[every.index(_cheapest(every, 1, outputs, gpu)) :]


@functools.lru_cache(maxsize=4096)
def choose_tiles(rows: int, outputs: int, dtype: torch.dtype, result_dtype: torch.dtype, gpu: Gpu) -> Tiles:
    return _cheapest(candidate_tiles(outputs, dtype, result_dtype, gpu), rows, outputs, gpu)


def _cheapest(candidates: tuple[Tiles, ...], rows: int, outputs: int, gpu: Gpu) -> Tiles:
    """Of the tiles that the rows more than half fill, those that load least on the busiest processor."""

    def cost(tiles: Tiles) -> int:
        waves = -(-_count_programs(tiles, rows, outputs) // gpu.processors)
        return waves * (tiles.rows + tiles.columns)

    tallest = max(2 * rows - 1, candidates[0].rows)
    return min((tiles for tiles in candidates if tiles.rows <= tallest), key=cost)


def _count_programs(tiles: Tiles, rows: int, outputs: int) -> int:
    return -(-rows // tiles.rows) * -(-outputs // tiles.columns)


class Matmul:
    """The first product with a kind of weight builds every choice of tiles, so no later batch compiles."""

    def __init__(self) -> None:
        self._built: set[tuple[object, ...]] = set()

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        result_dtype: torch.dtype,
        gpu: Gpu,
        scaling: Scaling | None = None,
    ) -> Tensor:
        """A `weight` of `[heads, outputs, inputs]` multiplies each head's columns by that head's matrix."""
        x, rows, (outputs, inputs) = dense(x), x.shape[0], weight.shape[-2:]
        heads = len(weight) if weight.ndim == 3 else 1
        if heads > 1:
            gpu = gpu._replace(processors=-(-gpu.processors // heads))
        result = x.new_empty(rows, heads * outputs, dtype=result_dtype)
        x_scales, x_group, weight_scales, weight_group = scaling or (None, inputs, None, inputs)

        def launch(tiles: Tiles, programs: int) -> None:
            _matmul_kernel[(programs, heads)](
                x,
                weight,
                bias,
                x_scales,
                weight_scales,
                result,
                rows,
                HEADS=heads,
                OUTPUTS=outputs,
                INPUTS=inputs,
                X_GROUP=x_group,
                WEIGHT_GROUP=weight_group,
                ROW_TILE=tiles.rows,
                COLUMN_TILE=tiles.columns,
                DEPTH=tiles.depth,
                STAGES=tiles.stages,
                num_warps=tiles.warps,
                maxnreg=255,
                enable_fp_fusion=False,  # The compiler might fuse other operations in each build.
            )

        kind = heads, outputs, inputs, x.dtype, result_dtype, bias is None, x_group, weight_group
        if kind not in self._built:
            for tiles in candidate_tiles(outputs, x.dtype, result_dtype, gpu):
                launch(tiles, 0)  # An empty grid compiles a build and loads it, which `warmup` does not.
            self._built.add(kind)
        tiles = choose_tiles(rows, outputs, x.dtype, result_dtype, gpu)
        launch(tiles, _count_programs(tiles, rows, outputs))
        return result


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["bias"])
def _matmul_kernel(
    x: tl.tensor,  # [row_count, HEADS, INPUTS]
    weight: tl.tensor,  # [HEADS, OUTPUTS, INPUTS]
    bias: tl.tensor | None,
    x_scales: tl.tensor | None,
    weight_scales: tl.tensor | None,
    result: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    X_GROUP: tl.constexpr,
    WEIGHT_GROUP: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BAND: tl.constexpr = _ROW_TILES_TOGETHER * ((OUTPUTS + COLUMN_TILE - 1) // COLUMN_TILE)
    first_tile, place = tl.program_id(0) // BAND * _ROW_TILES_TOGETHER, tl.program_id(0) % BAND
    height = tl.minimum(tl.cdiv(row_count, ROW_TILE) - first_tile, _ROW_TILES_TOGETHER)
    rows = ((first_tile + place % height) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    columns = (place // height * COLUMN_TILE + tl.arange(0, COLUMN_TILE))[None, :]
    # A mask that is true by the weight's shape is a constant, which the compiler drops.
    in_rows, in_columns = rows < row_count, (columns < OUTPUTS) | (OUTPUTS % COLUMN_TILE == 0)

    if HEADS > 1:
        head = tl.program_id(1)
        x, weight, result = x + head * INPUTS, weight + head * (OUTPUTS * INPUTS), result + head * OUTPUTS
    steps = tl.arange(0, DEPTH)
    left = x + rows.to(tl.int64) * (HEADS * INPUTS) + steps[None, :]
    right = weight + columns.to(tl.int64) * INPUTS + steps[:, None]
    total = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    # `num_stages` on the loop, unlike on the launch, also prefetches the scales, which feed no `tl.dot`.
    for start in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):
        inside = (start + steps < INPUTS) | (INPUTS % DEPTH == 0)
        a = tl.load(left + start, mask=in_rows & inside[None, :], other=0.0)
        b = tl.load(right + start, mask=in_columns & inside[:, None], other=0.0)
        if x_scales is not None and weight_scales is not None:
            step = tl.dot(a, b)
            if WEIGHT_GROUP < INPUTS:
                step *= tl.load(weight_scales + start // WEIGHT_GROUP * OUTPUTS + columns, mask=in_columns)
            x_group = start // X_GROUP if X_GROUP < INPUTS else 0
            x_scale = tl.load(x_scales + rows * ((INPUTS + X_GROUP - 1) // X_GROUP) + x_group, mask=in_rows)
            total = tl.fma(step, x_scale, total)
        else:
            total = tl.dot(a, b, total, input_precision="ieee")
    if weight_scales is not None and WEIGHT_GROUP >= INPUTS:
        total *= tl.load(weight_scales + columns, mask=in_columns)
    if bias is not None:
        total += tl.load(bias + columns, mask=in_columns).to(tl.float32)
    tl.store(result + rows.to(tl.int64) * (HEADS * OUTPUTS) + columns, total, mask=in_rows & in_columns)
