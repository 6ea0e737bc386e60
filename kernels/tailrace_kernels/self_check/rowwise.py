"""Checks of norms and activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tailrace_kernels.interface import Gelu, Kernels, LayerNorm
from tailrace_kernels.self_check.bench import Bench

_ROW_COUNTS = (1, 5)


@dataclass(frozen=True)
class Norm:
    operation: Literal["rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"]
    width: int
    epsilon: float

    def __str__(self) -> str:
        return f"{self.operation} (width {self.width})"

    def run(self, bench: Bench) -> None:
        weight, bias = bench.normal(self.width, spread=0.3, mean=1), bench.normal(self.width, spread=0.3)

        def normalize(kernels: Kernels, copy: Callable[[Tensor], Tensor], inputs: Tensor) -> list[Tensor]:
            rows = [copy(part) for part in inputs[: 2 if self.operation.startswith("add") else 1]]
            operation = getattr(kernels, self.operation)
            if self.operation.endswith("rms_norm"):
                return [operation(*rows, copy(weight), self.epsilon), *rows[1:]]
            return [operation(*rows, LayerNorm(copy(weight), copy(bias), self.epsilon)), *rows[1:]]

        for count in _ROW_COUNTS:
            inputs = bench.normal(2, count, self.width, spread=3, mean=1)
            found = normalize(bench.kernels, bench.activations, inputs)
            expected = normalize(bench.reference, torch.clone, inputs)
            for what, *pair in zip(("the result", "the residual"), found, expected, strict=False):
                bench.expect_close(what, pair[0], pair[1])


@dataclass(frozen=True)
class Activation:
    kind: Gelu | Literal["gated_silu"]
    width: int

    def __str__(self) -> str:
        return f"{self.kind} (width {self.width})"

    def run(self, bench: Bench) -> None:
        def activate(kernels: Kernels, x: Tensor) -> Tensor:
            return kernels.gated_silu(x) if self.kind == "gated_silu" else kernels.gelu(x, self.kind)

        for count in _ROW_COUNTS:
            x = bench.normal(count, self.width, spread=2)
            found = activate(bench.kernels, bench.activations(x))
            bench.expect_close("the result", found, activate(bench.reference, x))
