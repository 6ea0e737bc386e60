"""Normalization layers.

A model carries its state as `x` and `residual`, whose sum is the true state. Adding them is left to the next
norm, which does so in place in `residual`, in the same kernel.
"""

from torch import Tensor

from tailrace_engine.layers.loader import Loader
from tailrace_kernels import interface


class RMSNorm:
    """A `zero_centered` norm multiplies by one plus its stored weight, which only float32 holds exactly."""

    def __init__(
        self, loader: Loader, name: str, size: int, epsilon: float, zero_centered: bool = False
    ) -> None:
        self._kernels, self.epsilon = loader.kernels, epsilon
        name = f"{name}.weight"
        self.weight = 1 + loader.floats(name, size) if zero_centered else loader.parameter(name, size)

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self.epsilon)

    def add_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, residual, self.weight, self.epsilon)


class LayerNorm:
    def __init__(self, loader: Loader, name: str, size: int, epsilon: float) -> None:
        weight, bias = (loader.parameter(f"{name}.{part}", size) for part in ("weight", "bias"))
        self._kernels, self._norm = loader.kernels, interface.LayerNorm(weight, bias, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._norm)

    def add_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_layer_norm(x, residual, self._norm)
