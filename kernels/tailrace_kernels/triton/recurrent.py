"""`RecurrentKernels` for a GPU. Every grid follows from shapes, and strides are constants of a build."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tailrace_kernels.interface.recurrent import (
    Convolution,
    GatedDeltaRule,
    RecurrentKernels,
    SelectiveScan,
    StateBatch,
)
from tailrace_kernels.triton.recurrent_convolution import convolve
from tailrace_kernels.triton.recurrent_scan import Scan, scan

if TYPE_CHECKING:
    from tailrace_kernels.triton.backend import TritonKernels


class TritonRecurrent(RecurrentKernels):
    def __init__(self, kernels: "TritonKernels") -> None:
        self._kernels = kernels

    def allocate(self, layers: int, slots: int, floats: int) -> Tensor:
        return torch.empty(layers, slots, floats, device=self._kernels.device, dtype=torch.float32)

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, batch: StateBatch) -> Tensor:
        _check_rows(x=x, states=states)
        return convolve(x, layer._replace(weight=layer.weight.contiguous()), states, batch)

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, layer: GatedDeltaRule, states: Tensor, batch: StateBatch
    ) -> Tensor:
        _check_rows(qkv=qkv, a=a, b=b, states=states)
        key_width = layer.key_heads * layer.key_size
        queries, keys, values = qkv.tensor_split([key_width, 2 * key_width], dim=1)
        call = Scan(keys, queries, values, a, layer.decay_rates, layer.dt_bias, layer.key_size, b=b)
        return scan(call, states, batch, self._kernels.gpu)

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, layer: SelectiveScan, states: Tensor, batch: StateBatch
    ) -> Tensor:
        _check_rows(xbc=xbc, dt=dt, states=states)
        width = dt.shape[1] * layer.head_size
        x, b, c = xbc.tensor_split([width, width + layer.groups * layer.state_size], dim=1)
        common = b, c, x, dt, layer.decay_rates, layer.dt_bias, layer.state_size
        call = Scan(*common, skip=layer.skip, dt_limits=layer.dt_limits)
        return scan(call, states, batch, self._kernels.gpu)


def _check_rows(**matrices: Tensor) -> None:
    for name, matrix in matrices.items():
        if matrix.shape[1] > 1 and matrix.stride(1) != 1:
            raise ValueError(f"each row of {name} must be contiguous, but it has strides {matrix.stride()}")
