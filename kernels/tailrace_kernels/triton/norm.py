"""RMSNorm and LayerNorm, with the residual addition before it in the same pass."""

import torch
import triton
import triton.language as tl

from tailrace_kernels.triton.alignment import strided_rows

_COLUMNS_PER_WARP = 256
_MOST_WARPS = 16
_MOST_REGISTERS = 128  # Given no limit, ptxas picks its own and spills to meet it.


def normalize(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
) -> torch.Tensor:
    """RMSNorm, or LayerNorm if there is a `bias`. A `residual` gets `x` added in place, and is normalized."""
    if residual is not None and not residual.is_contiguous():
        raise ValueError(f"the residual must be contiguous, but has strides {residual.stride()}")
    if weight.numel() != x.shape[-1]:
        raise ValueError(f"a norm of shape {list(weight.shape)} does not fit rows of {x.shape[-1]}")
    width = weight.shape[-1]
    padded_width = triton.next_power_of_2(width)
    output = x.new_empty(x.shape)
    _norm_kernel[(x.numel() // width,)](
        *strided_rows(x),
        residual,
        weight,
        bias,
        output,
        float(epsilon),
        GROUPS=weight.numel() // width,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        num_warps=min(triton.cdiv(padded_width, _COLUMNS_PER_WARP), _MOST_WARPS),
        maxnreg=_MOST_REGISTERS,
        enable_fp_fusion=True,
    )
    return output


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    output: tl.tensor,
    epsilon: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    token, in_row = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS * WIDTH + columns
    row = tl.load(x + token.to(tl.int64) * x_stride + in_row, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        # The sum is rounded first, so that the norm is that of what the residual holds.
        total = (row + tl.load(residual + offsets, mask=inside, other=0.0)).to(residual.dtype.element_ty)
        tl.store(residual + offsets, total, mask=inside)
        row = total.to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, axis=0) / WIDTH, 0.0)
    inverse_norm = tl.rsqrt(tl.sum(row * row, axis=0) / WIDTH + epsilon)
    gain = tl.load(weight + in_row, mask=inside, other=0.0).to(tl.float32)
    normalized = row * inverse_norm * gain
    if bias is not None:
        normalized += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + offsets, normalized, mask=inside)
