"""The W8A8 product for GPUs with FP8 tensor cores, which first quantizes its inputs to FP8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.quantization import Fp8Matrix, Matrix
from tailrace_kernels.triton import fp8, matmul
from tailrace_kernels.triton.alignment import dense
from tailrace_kernels.triton.gpu import Gpu

_LARGEST = tl.constexpr(448.0)
_SMALLEST_SCALE = tl.constexpr(1e-30)  # A row of zeros would otherwise divide by 0.
_INPUTS_AT_ONCE = 2048


class Kind(NamedTuple):
    group: int
    input_group: int
    input_scale: float | None


def product_kind(part: Matrix) -> Kind | None:
    """What parts must have in common to share one FP8 product. None for a part that has none."""
    if not isinstance(part, Fp8Matrix) or not part.input_group:
        return None
    if any(
        size % matmul.FP8_DEPTH and size < part.values.shape[1] for size in (part.group, part.input_group)
    ):
        return None
    return Kind(part.group, part.input_group, part.input_scale)


def pack(parts: Sequence[Matrix], device: torch.device) -> Fp8Matrix:
    """Stack parts of one kind."""
    [kind], alike = set(map(product_kind, parts)), [part for part in parts if isinstance(part, Fp8Matrix)]
    assert kind
    values = torch.cat([part.values for part in alike])
    scales = torch.cat([part.scales for part in alike])
    by_group = scales.T.contiguous().to(device).T  # so that one step of a product reads neighbours
    return Fp8Matrix(values.to(device), by_group, *kind)


def multiply(
    x: Tensor,
    weight: Fp8Matrix,
    bias: Tensor | None,
    result_dtype: torch.dtype,
    gpu: Gpu,
    product: matmul.Matmul,
) -> Tensor:
    assert weight.input_group
    (rows, width), group = x.shape, weight.input_group
    groups = triton.cdiv(width, group)
    rounded, scales = x.new_empty(x.shape, dtype=fp8.DTYPE), x.new_empty(rows, groups, dtype=torch.float32)
    span = min(triton.next_power_of_2(group), _INPUTS_AT_ONCE)
    group_tile = min(triton.next_power_of_2(groups), _INPUTS_AT_ONCE // span)
    _round_inputs_kernel[(rows, triton.cdiv(groups, group_tile))](
        dense(x),
        fp8.as_argument(rounded),
        scales,
        weight.input_scale,
        WIDTH=width,
        GROUP=group,
        GROUP_TILE=group_tile,
        SPAN=span,
        maxnreg=128,
        enable_fp_fusion=True,
    )
    scaling = matmul.Scaling(scales, group, weight.scales, weight.group)
    return product(rounded, weight.values, bias, result_dtype, gpu, scaling)


@triton.jit
def _round_inputs_kernel(
    x: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,  # [rows, groups]
    fixed_scale: tl.tensor | None,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP_TILE + tl.arange(0, GROUP_TILE)
    places = tl.arange(0, SPAN)[None, :]
    offsets = row * WIDTH + groups[:, None] * GROUP + places
    # Triton widens a load only if it can see that the mask changes at multiples of that width.
    sizes = tl.minimum(WIDTH - groups[:, None] * GROUP, GROUP)
    scale = tl.zeros([GROUP_TILE], tl.float32)
    if fixed_scale is None:
        for start in range(0, GROUP, SPAN):
            values = tl.load(x + offsets + start, mask=start + places < sizes, other=0.0).to(tl.float32)
            scale = tl.maximum(scale, tl.max(tl.abs(values), axis=1))
        scale = tl.maximum(tl.div_rn(scale, _LARGEST), _SMALLEST_SCALE)
    else:
        scale += fixed_scale
    tl.store(scales + row * GROUPS + groups, scale, mask=groups < GROUPS)
    for start in range(0, GROUP, SPAN):
        values = tl.load(x + offsets + start, mask=start + places < sizes, other=0.0).to(tl.float32)
        encoded = fp8.encode(tl.div_rn(values, scale[:, None]), tl.int8)
        tl.store(rounded + offsets + start, encoded, mask=start + places < sizes)
