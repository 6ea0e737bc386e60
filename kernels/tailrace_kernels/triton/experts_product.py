"""Grouped matrix products: each tile of rows belongs to one expert, and is multiplied by its matrix.

They are batch-invariant for the reasons that `matmul` is: one program makes each sum, from the first input to
the last, and all tiles for one GPU use the same tensor-core instruction.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface.experts import ClampedSwiglu, ExpertActivation
from tailrace_kernels.triton import packed_matmul
from tailrace_kernels.triton.activation import activation, sigmoid
from tailrace_kernels.triton.experts_sort import SortedPairs
from tailrace_kernels.triton.gpu import Gpu
from tailrace_kernels.triton.matmul import Tiles
from tailrace_kernels.triton.packed import PackedMatrix
from tailrace_kernels.triton.packed_matmul import sum_products

_ROW_TILES_TOGETHER = tl.constexpr(8)  # An expert's tiles then share its weights in the L2 cache.

# Each list goes from few rows for an expert to many. The first tiles are narrow, so that one token's experts
# give every processor a program.
_HOPPER_TILES = (Tiles(64, 64, 64, 4, 6), Tiles(64, 128, 64, 4, 4), Tiles(128, 128, 64, 8, 4))
_OTHER_TILES = (Tiles(16, 64, 128, 4, 4), Tiles(64, 64, 64, 4, 4), Tiles(128, 128, 32, 8, 4))
_PACKED_TILES = (Tiles(16, 64, 128, 4, 5), Tiles(64, 64, 64, 4, 4), Tiles(128, 128, 64, 8, 3))
_FLOAT32_TILES = (Tiles(32, 32, 32, 4, 2),)
_ROWS_FOR_LARGER_TILES = 12, 64


class Projection(NamedTuple):
    """One product of every expert. If it is gated, the gate's outputs alternate with the up projection's."""

    weights: Tensor | PackedMatrix  # [experts, outputs, inputs]
    biases: Tensor | None  # [experts, outputs]
    activation: ExpertActivation | Literal["identity"] = "identity"
    gated: bool = False


def candidate_tiles(weights: Tensor | PackedMatrix, dtype: torch.dtype, gpu: Gpu) -> tuple[Tiles, ...]:
    if isinstance(weights, PackedMatrix):
        return packed_matmul.SLOW_TILES if packed_matmul.is_slow(weights, dtype) else _PACKED_TILES
    tiles = _FLOAT32_TILES if dtype == torch.float32 else _HOPPER_TILES if gpu.is_hopper else _OTHER_TILES
    return tiles[:1] if weights.shape[2] % 16 else tiles  # Wide tiles of misaligned rows would spill too.


def choose_tiles(pairs: int, weights: Tensor | PackedMatrix, dtype: torch.dtype, gpu: Gpu) -> Tiles:
    """Only the device knows each expert's rows, so the choice follows their mean."""
    steps = sum(pairs > rows * weights.shape[0] for rows in _ROWS_FOR_LARGER_TILES)
    return candidate_tiles(weights, dtype, gpu)[: steps + 1][-1]


def multiply(
    x: Tensor, pairs_per_row: int, projection: Projection, pairs: SortedPairs, tiles: Tiles
) -> Tensor:
    """`[pairs, width]`, in the pairs' own order. With no rows, this only builds the kernel."""
    (experts, outputs, inputs), pair_count = projection.weights.shape, len(x) * pairs_per_row
    result = x.new_empty(pair_count, outputs // 2 if projection.gated else outputs)
    given = projection.activation
    kind, alpha, limit = ("swiglu", *given) if isinstance(given, ClampedSwiglu) else (given, 0, 0)
    row_tiles = min(pair_count, pair_count // tiles.rows + experts)  # Each expert may have a partial tile.
    weights = projection.weights
    if isinstance(weights, PackedMatrix):
        code, group = weights.code, weights.group
        tensors = [weights.words, weights.scales, weights.zeros, weights.row_scales]
    else:
        code, group, tensors = None, None, [weights, None, None, None]
    _expert_product_kernel[(row_tiles * triton.cdiv(outputs, tiles.columns),)](
        *(x, *tensors, projection.biases, result, *pairs),
        *(pairs_per_row, row_tiles, float(alpha), float(limit)),
        EXPERTS=experts,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=inputs,
        CODE=code,
        GROUP=group,
        ACTIVATION=kind,
        GATED=projection.gated,
        ROW_TILE=tiles.rows,
        COLUMN_TILE=tiles.columns,
        # Misaligned rows are loaded value by value, and a deep tile of those would spill registers.
        DEPTH=32 if inputs % 16 and code is None else tiles.depth,
        STAGES=tiles.stages,
        num_stages=tiles.stages,
        num_warps=tiles.warps,
        maxnreg=255,
        enable_fp_fusion=False,  # The compiler might fuse other operations in each build.
    )
    return result


@triton.jit
def _activate(x: tl.tensor, alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "swiglu":
        x = tl.where(x > limit, limit, x)
        x *= sigmoid(alpha * x)
    else:
        x = activation(x, ACTIVATION)
    return x


@triton.jit(do_not_specialize=["pairs_per_row", "row_tiles"])
def _expert_product_kernel(
    x: tl.tensor,
    weights: tl.tensor,  # plain, or the words of a `PackedMatrix`, to which the next three then belong
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    biases: tl.tensor | None,
    result: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    pairs_per_row: tl.tensor,
    row_tiles: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BAND: tl.constexpr = _ROW_TILES_TOGETHER * ((OUTPUTS + COLUMN_TILE - 1) // COLUMN_TILE)
    first_tile, place = tl.program_id(0) // BAND * _ROW_TILES_TOGETHER, tl.program_id(0) % BAND
    height = tl.minimum(row_tiles - first_tile, _ROW_TILES_TOGETHER)
    tile, first_column = first_tile + place % height, place // height * COLUMN_TILE

    # The tiles are numbered expert by expert, and the grid has room for the most that there can be.
    every = tl.arange(0, PADDED_EXPERTS)
    tile_counts = tl.cdiv(tl.load(counts + every, mask=every < EXPERTS, other=0), ROW_TILE)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    rows = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * ROW_TILE + tl.arange(0, ROW_TILE)[:, None]
    in_rows = rows < tl.load(counts + expert)
    pairs = tl.load(order + tl.load(starts + expert) + rows, mask=in_rows, other=0)
    columns = first_column + tl.arange(0, COLUMN_TILE)[None, :]
    in_columns = (columns < OUTPUTS) | (OUTPUTS % COLUMN_TILE == 0)
    weight_rows = expert.to(tl.int64) * OUTPUTS + columns

    x_rows = x + (pairs // pairs_per_row).to(tl.int64) * INPUTS
    if scales is not None and row_scales is not None:
        PADDED: tl.constexpr = (OUTPUTS + 15) // 16 * 16
        RUN: tl.constexpr = 32 if CODE == "uint8" or CODE == "e4m3" else 64
        earlier_outputs = expert.to(tl.int64) * PADDED
        words = weights + earlier_outputs * ((INPUTS + RUN - 1) // RUN * 8)
        scales += earlier_outputs * ((INPUTS + GROUP - 1) // GROUP)
        if zeros is not None:
            zeros += earlier_outputs * ((INPUTS + GROUP - 1) // GROUP)
        total = sum_products(  # A layer has enough programs with each sum as one segment.
            x_rows, in_rows, words, scales, zeros, place // height, 0,
            CODE, GROUP, OUTPUTS, INPUTS, INPUTS, COLUMN_TILE, DEPTH, STAGES,
        )  # fmt: skip
        total *= tl.load(row_scales + earlier_outputs + columns, mask=in_columns, other=0.0)
    else:
        steps = tl.arange(0, DEPTH)
        left, right = x_rows + steps[None, :], weights + weight_rows * INPUTS + steps[:, None]
        total = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inside = (start + steps < INPUTS) | (INPUTS % DEPTH == 0)
            a = tl.load(left + start, mask=in_rows & inside[None, :], other=0.0)
            b = tl.load(right + start, mask=in_columns & inside[:, None], other=0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + weight_rows, mask=in_columns, other=0.0).to(tl.float32)

    if GATED:
        gate, up = tl.split(tl.reshape(total, [ROW_TILE, COLUMN_TILE // 2, 2]))
        if ACTIVATION == "swiglu":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        values = _activate(gate, alpha, limit, ACTIVATION) * up
    else:
        values = _activate(total, alpha, limit, ACTIVATION)
    PARTS: tl.constexpr = 2 if GATED else 1
    targets = (
        tl.multiple_of(first_column // PARTS, COLUMN_TILE // PARTS)
        + tl.arange(0, COLUMN_TILE // PARTS)[None, :]
    )
    in_result = in_rows & ((targets < OUTPUTS // PARTS) | (OUTPUTS % COLUMN_TILE == 0))
    tl.store(result + pairs.to(tl.int64) * (OUTPUTS // PARTS) + targets, values, mask=in_result)
