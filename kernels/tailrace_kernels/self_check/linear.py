"""Checks of embeddings, linear layers and LoRA. They use a model's own matrices wherever those are large."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.interface import PackedWeight
from tailrace_kernels.lora import LoraGroup, LoraLimits
from tailrace_kernels.quantization import Fp8Matrix, GroupedMatrix, Matrix
from tailrace_kernels.self_check.harness import Harness

ROW_COUNTS = (1, 24, 48, 100, 200, 400, 800, 2100)
"""A back end may choose its tiles by the number of rows. Each count here ends in a partial tile."""

_DISTINCT_ROWS = 61  # Larger inputs repeat rows. The count is prime, so a row visits all of a tile.
_KEPT_OUTPUTS = 192  # of each part of a stacked matrix
_MOST_HEAD_ROWS = 1 << 15  # This many rows times heads reach the largest tiles, and bound the memory.
_TOKENS, _RANKS = 24, (3, 20)  # The second LoRA adapter has more than a tile of each.
_FP8_SUMS = 0.03  # Tensor cores may keep only 14 bits of a sum of FP8 products.
_FP8_ROUNDING = 2.0**-4


class SampledMatrix:
    """A packed matrix, with a plain copy of some of its rows, the first and last among them."""

    def __init__(self, parts: Sequence[Matrix], packed: PackedWeight) -> None:
        self.packed, self.outputs = packed, 0
        indices, rows = [], []
        for part in parts:
            count, self.inputs = part.shape
            kept = torch.linspace(0, count - 1, min(count, _KEPT_OUTPUTS), dtype=torch.float64).round().long()
            indices.append(kept + self.outputs)
            rows.append(
                (part.detach()[kept] if isinstance(part, Tensor) else part.select_rows(kept).widened())
                .cpu()
                .float()
            )
            self.outputs += count
        finite = torch.cat(rows).isfinite().all(dim=1)  # A damaged weight is no fault of a kernel's.
        self.kept, self.rows = torch.cat(indices)[finite], torch.cat(rows)[finite]
        rounding = [part for part in parts if isinstance(part, Fp8Matrix) and part.input_group]
        self.input_scales = {part.input_scale for part in rounding}  # None stands for dynamic scales.
        self.formats = name_formats(parts)

    def __str__(self) -> str:
        return f"{self.outputs} by {self.inputs}{self.formats}"


def name_formats(parts: Sequence[Matrix]) -> str:
    """What a case's name adds for quantized parts, such as `, uint4`."""
    names: list[str] = [part.code for part in parts if isinstance(part, GroupedMatrix)]
    names += ["FP8" for part in parts if isinstance(part, Fp8Matrix)]
    return "".join(f", {name}" for name in dict.fromkeys(names))


def layout_of(parts: Sequence[Matrix]) -> tuple[object, ...]:
    """Matrices with the same layout run the same builds of a kernel."""
    return tuple((part.shape, *_format_of(part)) for part in parts)


def _format_of(part: Matrix) -> tuple[object, ...]:
    if isinstance(part, Fp8Matrix):
        return part.group, part.input_group, part.input_scale is None
    if isinstance(part, GroupedMatrix):
        return part.code, part.group, part.scales.dtype, part.zeros is None, part.order is None
    return (isinstance(part, Tensor) or type(part),)


def _typical_norm(rows: Tensor) -> float:
    return float(rows.norm(dim=1).square().mean().sqrt())


@dataclass(frozen=True)
class Embed:
    matrix: SampledMatrix

    def __str__(self) -> str:
        return f"embed ({self.matrix})"

    def run(self, harness: Harness) -> None:
        matrix = self.matrix
        found = harness.kernels.embed(matrix.kept.to(harness.kernels.device, torch.int32), matrix.packed)
        harness.expect_close("the result", found, matrix.rows, floor=_typical_norm(matrix.rows))


@dataclass(frozen=True)
class Product:
    operation: Literal["linear", "logits"]
    matrix: SampledMatrix
    biased: bool = False

    def __str__(self) -> str:
        return f"{self.operation} ({self.matrix}{', with a bias' if self.biased else ''})"

    def run(self, harness: Harness) -> None:
        kernels, matrix = harness.kernels, self.matrix
        x, tolerance = self._inputs(harness)
        expected, bias = harness.reference.linear(x, matrix.rows), None
        if self.biased:
            values = harness.normal(matrix.outputs, spread=float(expected.square().mean().sqrt()))
            expected, bias = expected + values[matrix.kept], harness.activations(values)
        x, kept, previous = harness.activations(x), matrix.kept.to(kernels.device), None
        most = harness.max_tokens if self.operation == "linear" else harness.max_seqs
        for count in sorted({min(count, most) for count in ROW_COUNTS}):
            rows = torch.arange(count) % len(x)
            batch = x[rows.to(kernels.device)]
            if self.operation == "linear":
                found = kernels.linear(batch, matrix.packed, bias)
            else:
                found = kernels.logits(batch, matrix.packed)
            what = f"the result for {count} rows"
            harness.expect_close(what, found[:, kept], expected[rows], tolerance, _typical_norm(expected))
            if previous is not None:
                how = f"in a batch of {count} and in a smaller one"
                harness.expect_invariant(how, found[: len(previous)], previous)
            harness.expect_invariant(f"by its place among {count}", found[len(x) :], found[: -len(x)])
            previous = found[: len(x)].clone()

    def _inputs(self, harness: Harness) -> tuple[Tensor, float]:
        """Random inputs, and the tolerance that they allow.

        A back end may round the inputs of FP8 weights to FP8, or leave them. Powers of two lose nothing
        either way, in units of a static scale or of the largest input in a group.
        """
        x, scales = harness.normal(_DISTINCT_ROWS, self.matrix.inputs), self.matrix.input_scales
        if not scales:
            return x, harness.tolerance
        exponents = torch.randint(3, x.shape, generator=harness.generator)
        # Neighbouring rows and groups then differ in their scales.
        exponents += (torch.arange(len(x))[:, None] + torch.arange(x.shape[1]) // 128) % 3
        unit = min((16 * scale for scale in scales if scale), default=1.0)
        x = (x.sign() * unit * 0.5**exponents).to(harness.kernels.dtype).float()
        # The parts of a stacked matrix may each have a static scale, and only one can be the unit.
        return x, harness.tolerance + _FP8_SUMS + (_FP8_ROUNDING if len(scales) > 1 else 0)


@dataclass(frozen=True)
class HeadProduct:
    heads: int
    outputs: int
    inputs: int

    def __str__(self) -> str:
        return f"head_linear ({self.heads} heads, {self.outputs} by {self.inputs})"

    def run(self, harness: Harness) -> None:
        latent, weights = harness.kernels.latent, harness.normal(self.heads, self.outputs, self.inputs)
        x = harness.normal(_DISTINCT_ROWS, self.heads * self.inputs, spread=self.inputs**-0.5)
        expected = harness.reference.latent.head_linear(x, weights)
        x, packed, previous = harness.activations(x), latent.pack_heads(weights), None
        most = min(harness.max_tokens, _MOST_HEAD_ROWS // self.heads)
        for count in sorted({min(count, most) for count in ROW_COUNTS}):
            rows = torch.arange(count) % len(x)
            found = latent.head_linear(x[rows.to(x.device)], packed)
            harness.expect_close(f"the result for {count} rows", found, expected[rows])
            if previous is not None:
                how = f"in a batch of {count} and in a smaller one"
                harness.expect_invariant(how, found[: len(previous)], previous)
            previous = found


@dataclass(frozen=True)
class LoraProduct:
    inputs: int
    columns: tuple[int, ...]

    def __str__(self) -> str:
        return f"lora ({self.inputs} inputs, terms of {', '.join(map(str, self.columns))} columns)"

    def run(self, harness: Harness) -> None:
        """The first token has no adapter, the next three have one, and the others have another."""
        groups = [
            self._group(harness, *pair)
            for pair in zip(_RANKS, np.split(np.arange(1, _TOKENS), [3]), strict=True)
        ]
        limits = LoraLimits((self.inputs,), (self.columns,), len(groups), max(_RANKS), _TOKENS)
        x, expected = harness.normal(_TOKENS, self.inputs), harness.normal(_TOKENS, sum(self.columns))
        found, ours, theirs = (
            harness.activations(expected),
            harness.kernels.lora(limits),
            harness.reference.lora(limits),
        )
        on_device = [group._replace(values=harness.activations(group.values)) for group in groups]
        ours.assign(on_device)
        ours.add(found, harness.activations(x), 0)
        theirs.assign(groups)
        theirs.add(expected, x, 0)
        harness.expect_close("the result", found, expected)

    def _group(self, harness: Harness, rank: int, tokens: np.ndarray) -> LoraGroup:
        terms, pieces = np.zeros((1, len(self.columns), 4), np.int64), list[torch.Tensor]()
        for place, count in enumerate(self.columns):
            terms[0, place] = sum(map(len, pieces)), rank, sum(self.columns[:place]), count
            pieces.append(harness.normal(rank * self.inputs, spread=self.inputs**-0.5))
            pieces.append(harness.normal(rank * count, spread=rank**-0.5))
        return LoraGroup(torch.cat(pieces), terms, tokens)
