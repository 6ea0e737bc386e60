"""The activations of feed-forward layers and gates."""

import torch
import triton
import triton.language as tl

from tailrace_kernels.interface import Activation
from tailrace_kernels.triton.alignment import strided_rows

_COLUMN_TILE = 1024


def activate(x: torch.Tensor, kind: Activation, times: torch.Tensor | None) -> torch.Tensor:
    tokens, width = (x if times is None else times).shape
    if x.shape not in ((tokens, width), (tokens, 1)):
        raise ValueError(f"activations of shape {list(x.shape)} cannot multiply {[tokens, width]}")
    output = x.new_empty(tokens, width)
    _activate_kernel[(tokens, triton.cdiv(width, _COLUMN_TILE))](
        *strided_rows(x),
        *((None, None) if times is None else strided_rows(times)),
        output,
        KIND=kind,
        BROADCAST=x.shape[1] < width,
        WIDTH=width,
        COLUMN_TILE=_COLUMN_TILE,
        enable_fp_fusion=True,
    )
    return output


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2.0 * tl.abs(x))
    return tl.where(x < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))  # cannot overflow, unlike exp(-x)
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The GELUs' constants are the square roots of 1 / 2 and of 2 / pi."""
    if KIND == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(0.7071067811865476 * x))
    elif KIND == "gelu_tanh":
        x = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif KIND == "quick_gelu":
        x = x * sigmoid(1.702 * x)
    elif KIND == "silu":
        x = x * sigmoid(x)
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        x = sigmoid(x)
    elif KIND == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(KIND == "identity")
    return x


@triton.jit
def _activate_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    times: tl.tensor | None,
    times_stride: tl.tensor | None,
    output: tl.tensor,
    KIND: tl.constexpr,
    BROADCAST: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    inside, row = columns < WIDTH, source + token * source_stride
    x = tl.load(row) if BROADCAST else tl.load(row + columns, mask=inside, other=0.0)
    result = activation(x.to(tl.float32), KIND)
    if times is not None:
        result *= tl.load(times + token * times_stride + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + token * WIDTH + columns, result, mask=inside)
