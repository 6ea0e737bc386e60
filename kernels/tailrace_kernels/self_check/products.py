"""Checks of the operations on a packed matrix. They use a model's own, so they allocate no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tailrace_kernels.interface import Fp8Matrix, PackedWeight
from tailrace_kernels.self_check.bench import Bench

ROW_COUNTS = (1, 24, 48, 100, 200, 400, 800, 2100)
"""A back end may choose its tiles by the number of rows. Each of these ends in a partial tile."""

_DISTINCT_ROWS = 61  # Larger inputs repeat these. It is prime, so each row visits every place in a tile.
_KEPT_OUTPUTS = 192  # of each part of a stacked matrix
_FP8_SUMS = 0.03  # Tensor cores may keep only 14 bits of a sum of FP8 products.
_FP8_ROUNDING = 2.0**-4


class Matrix:
    """A packed matrix, with a plain copy of some of its rows, the first and last among them."""

    def __init__(self, parts: Sequence[Fp8Matrix | Tensor], packed: PackedWeight) -> None:
        self.packed, self.outputs = packed, 0
        indices, rows = [], []
        for part in parts:
            count, self.inputs = (part if isinstance(part, Tensor) else part.values).shape
            kept = torch.linspace(0, count - 1, min(count, _KEPT_OUTPUTS), dtype=torch.float64).round().long()
            indices.append(kept + self.outputs)
            rows.append(_plain_rows(part, kept))
            self.outputs += count
        finite = torch.cat(rows).isfinite().all(dim=1)  # A damaged weight is no fault of a kernel's.
        self.kept, self.rows = torch.cat(indices)[finite], torch.cat(rows)[finite]
        rounding = [part for part in parts if isinstance(part, Fp8Matrix) and part.input_group]
        self.input_scales = {part.input_scale for part in rounding}  # None stands for dynamic scales.

    def __str__(self) -> str:
        return f"{self.outputs} by {self.inputs}{', FP8' if self.input_scales else ''}"


def layout_of(parts: Sequence[Fp8Matrix | Tensor]) -> tuple[object, ...]:
    """Matrices with the same layout run the same builds of a kernel."""
    return tuple(
        part.shape
        if isinstance(part, Tensor)
        else (part.values.shape, part.group, part.input_group, part.input_scale is None)
        for part in parts
    )


def _plain_rows(part: Fp8Matrix | Tensor, kept: Tensor) -> Tensor:
    if isinstance(part, Tensor):
        return part.detach()[kept.to(part.device)].cpu().float()
    kept = kept.to(part.values.device)
    values = part.values.view(torch.uint8)[kept].view(part.values.dtype)
    return replace(part, values=values.cpu(), scales=part.scales[kept].cpu()).widened()


def _usual_length(rows: Tensor) -> float:
    return float(rows.norm(dim=1).square().mean().sqrt())


@dataclass(frozen=True)
class Embed:
    matrix: Matrix

    def __str__(self) -> str:
        return f"embed ({self.matrix})"

    def run(self, bench: Bench) -> None:
        matrix = self.matrix
        found = bench.kernels.embed(matrix.kept.to(bench.kernels.device, torch.int32), matrix.packed)
        bench.expect_close("the result", found, matrix.rows, floor=_usual_length(matrix.rows))


@dataclass(frozen=True)
class Product:
    operation: Literal["linear", "logits"]
    matrix: Matrix
    biased: bool = False

    def __str__(self) -> str:
        return f"{self.operation} ({self.matrix}{', with a bias' if self.biased else ''})"

    def run(self, bench: Bench) -> None:
        kernels, matrix = bench.kernels, self.matrix
        x, tolerance = self._inputs(bench)
        expected, bias = bench.reference.linear(x, matrix.rows), None
        if self.biased:
            values = bench.normal(matrix.outputs, spread=float(expected.square().mean().sqrt()))
            expected, bias = expected + values[matrix.kept], bench.activations(values)
        x, kept, previous = bench.activations(x), matrix.kept.to(kernels.device), None
        most = bench.max_tokens if self.operation == "linear" else bench.max_seqs
        for count in sorted({min(count, most) for count in ROW_COUNTS}):
            rows = torch.arange(count) % len(x)
            batch = x[rows.to(kernels.device)]
            if self.operation == "linear":
                found = kernels.linear(batch, matrix.packed, bias)
            else:
                found = kernels.logits(batch, matrix.packed)
            what = f"the result for {count} rows"
            bench.expect_close(what, found[:, kept], expected[rows], tolerance, _usual_length(expected))
            if previous is not None:
                how = f"in a batch of {count} and in a smaller one"
                bench.expect_invariant(how, found[: len(previous)], previous)
            bench.expect_invariant(f"by its place among {count}", found[len(x) :], found[: -len(x)])
            previous = found[: len(x)].clone()

    def _inputs(self, bench: Bench) -> tuple[Tensor, float]:
        """Also the tolerance that they allow.

        A back end may round the inputs of FP8 weights to FP8, or leave them. Powers of two lose nothing
        either way, in units of a static scale or of the largest input in a group.
        """
        x, scales = bench.normal(_DISTINCT_ROWS, self.matrix.inputs), self.matrix.input_scales
        if not scales:
            return x, bench.tolerance
        exponents = torch.randint(3, x.shape, generator=bench.generator)
        # Neighbouring rows and groups then differ in their scales.
        exponents += (torch.arange(len(x))[:, None] + torch.arange(x.shape[1]) // 128) % 3
        unit = min((16 * scale for scale in scales if scale), default=1.0)
        x = (x.sign() * unit * 0.5**exponents).to(bench.kernels.dtype).float()
        # The parts of a stacked matrix may each have a static scale, and only one can be the unit.
        return x, bench.tolerance + _FP8_SUMS + (_FP8_ROUNDING if len(scales) > 1 else 0)
