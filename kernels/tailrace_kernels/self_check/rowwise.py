"""Checks of the operations that treat each token alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tailrace_kernels import interface
from tailrace_kernels.interface import Kernels, LayerNorm
from tailrace_kernels.self_check.harness import Harness

_ROW_COUNTS = (1, 5)


@dataclass(frozen=True)
class Norm:
    operation: Literal["rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"]
    shape: tuple[int, ...]  # of the weight
    weight_dtype: torch.dtype
    epsilon: float

    def __str__(self) -> str:
        return f"{self.operation} (width {' by '.join(map(str, self.shape))})"

    def run(self, harness: Harness) -> None:
        weight, bias = (
            harness.normal(*self.shape, spread=0.3, mean=1),
            harness.normal(*self.shape, spread=0.3),
        )

        def normalize(kernels: Kernels, copy: Callable[[Tensor], Tensor], inputs: Tensor) -> list[Tensor]:
            rows = [copy(part) for part in inputs[: 2 if self.operation.startswith("add") else 1]]
            operation = getattr(kernels, self.operation)
            gain = weight.to(kernels.device, self.weight_dtype)
            if self.operation.endswith("rms_norm"):
                return [operation(*rows, gain, self.epsilon), *rows[1:]]
            return [operation(*rows, LayerNorm(gain, copy(bias), self.epsilon)), *rows[1:]]

        for count in _ROW_COUNTS:
            inputs = harness.normal(2, count, *self.shape, spread=3, mean=1)
            inputs[:, :, 0] *= 4  # One group then has a size of its own.
            inputs = inputs.flatten(2)
            found = normalize(harness.kernels, harness.activations, inputs)
            expected = normalize(harness.reference, torch.clone, inputs)
            for what, *pair in zip(("the result", "the residual"), found, expected, strict=False):
                harness.expect_close(what, pair[0], pair[1])


@dataclass(frozen=True)
class Activation:
    kind: interface.Activation | Literal["gated_silu"]
    width: int
    dtype: torch.dtype
    times_width: int = 0  # of what the result multiplies, if anything

    def __str__(self) -> str:
        return f"{self.kind} (width {self.width}{f', times {self.times_width}' * bool(self.times_width)})"

    def run(self, harness: Harness) -> None:
        def activate(kernels: Kernels, x: Tensor, times: Tensor) -> Tensor:
            if self.kind == "gated_silu":
                return kernels.gated_silu(x)
            return kernels.activate(x, self.kind, times if self.times_width else None)

        for count in _ROW_COUNTS:
            x, times = harness.normal(count, self.width, spread=2), harness.normal(count, self.times_width)
            found = activate(
                harness.kernels, x.to(harness.kernels.device, self.dtype), harness.activations(times)
            )
            harness.expect_close("the result", found, activate(harness.reference, x, times))


@dataclass(frozen=True)
class Columnwise:
    operation: Literal["add", "scale", "select_columns"]
    width: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.operation} (width {self.width})"

    def run(self, harness: Harness) -> None:
        inputs = harness.normal(2, _ROW_COUNTS[-1], self.width)
        columns = torch.randperm(self.width, generator=harness.generator).int()

        def apply(kernels: Kernels, dtype: torch.dtype) -> Tensor:
            x, y = (inputs[index].to(kernels.device, dtype, copy=True) for index in range(2))
            if self.operation == "select_columns":
                return kernels.select_columns(x, columns.to(kernels.device))
            kernels.add(x, y) if self.operation == "add" else kernels.scale(x, 0.3)
            return x

        found, expected = apply(harness.kernels, self.dtype), apply(harness.reference, torch.float32)
        harness.expect_close("the result", found, expected)


@dataclass(frozen=True)
class Rotate:
    heads: int
    size: int

    def __str__(self) -> str:
        return f"rotate ({self.heads} heads of {self.size})"

    def run(self, harness: Harness) -> None:
        count, device = _ROW_COUNTS[-1], harness.kernels.device
        x, cos_sin = harness.normal(count, self.heads * self.size), harness.rotary_table(count, self.size)
        positions = torch.arange(count, dtype=torch.int32).roll(1)
        found = harness.kernels.rotate(harness.activations(x), cos_sin.to(device), positions.to(device))
        harness.expect_close("the result", found, harness.reference.rotate(x, cos_sin, positions))
