"""Checks of routing and of mixtures of experts. They use a model's own experts, and allocate no others."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tailrace_kernels.interface.experts import Choice, Expert, ExpertActivation, PackedExperts, Routing
from tailrace_kernels.quantization import Matrix
from tailrace_kernels.self_check.harness import Case, Harness, MismatchError
from tailrace_kernels.self_check.linear import layout_of, name_formats

TOKEN_COUNTS = (1, 24, 400, 2100, 8200)
"""A back end may choose its tiles by the mean number of tokens for each expert."""

_DISTINCT_ROWS = 13  # Larger inputs repeat rows. The count is prime, so a row visits all of a tile.
_KEPT_OUTPUTS = 192
_ROUTED_TOKENS, _ROUTING_TOLERANCE = 24, 1e-3

Pack = Callable[[int, Callable[[int], Expert], ExpertActivation], PackedExperts]


@dataclass(frozen=True)
class Route:
    experts: int
    settings: Routing  # without its vectors
    vectors: tuple[str, ...]  # the names of those that it had

    def __str__(self) -> str:
        return f"route ({self.settings.top_k} of {self.experts} experts by {self.settings.scoring})"

    def run(self, harness: Harness) -> None:
        device = harness.kernels.device
        vectors: Any = {
            name: 0.1 * torch.randn(self.experts, generator=harness.generator) for name in self.vectors
        }
        routing = self.settings._replace(**vectors)
        logits = torch.randn(_ROUTED_TOKENS, self.experts, generator=harness.generator)
        logits[0], logits[1] = torch.nan, 0.0
        expected = harness.reference.experts.route(logits[1:], routing)
        vectors = {name: vector.to(device) for name, vector in vectors.items()}
        found = harness.kernels.experts.route(logits.to(device), routing._replace(**vectors))
        if len(set(found.experts[0].tolist()) & set(range(self.experts))) < routing.top_k:
            raise MismatchError(f"a row of NaN gets experts {found.experts[0].tolist()}")
        # Scores within rounding of each other may rank either way, so such rows are left out.
        is_clear = torch.ones(len(logits) - 1, dtype=torch.bool)
        for sign in (1, -1):
            tilt = sign * 1e-5 * torch.arange(self.experts) * (logits[1:] != 0)
            is_clear &= (harness.reference.experts.route(logits[1:] + tilt, routing)[0] == expected[0]).all(
                dim=1
            )
        experts, weights = (each[1:].cpu()[is_clear] for each in found)
        harness.expect_equal("the choice", experts, expected.experts[is_clear])
        harness.expect_close("a token's weights", weights, expected.weights[is_clear], _ROUTING_TOLERANCE)


@dataclass(eq=False)
class SampledExperts:
    """A layer's packed experts, with plain copies of the first and the last, cut to some of their outputs."""

    count: int
    activation: ExpertActivation
    hidden: int
    inner: int
    formats: str
    packed: PackedExperts = None
    copies: dict[int, Expert] = dataclasses.field(default_factory=dict)

    @property
    def kept(self) -> Tensor:
        count = min(self.hidden, _KEPT_OUTPUTS)
        return torch.linspace(0, self.hidden - 1, count, dtype=torch.float64).round().long()

    def keep(self, index: int, expert: Expert) -> None:
        inner = torch.arange(self.inner)
        gate, up, down, biases = expert
        if biases:
            biases = _copy(biases[0]), _copy(biases[1]), _copy(biases[2])[self.kept]
        gate = None if gate is None else _select(gate, inner)
        self.copies[index] = Expert(gate, _select(up, inner), _select(down, self.kept), biases)


def _copy(vector: Tensor) -> Tensor:
    return vector.detach().to("cpu", torch.float32, copy=True)


def _select(matrix: Matrix, rows: Tensor) -> Matrix:
    return matrix.detach()[rows].cpu() if isinstance(matrix, Tensor) else matrix.select_rows(rows)


@dataclass(frozen=True)
class Mixture:
    layer: SampledExperts
    top_k: int

    def __str__(self) -> str:
        layer = self.layer
        return f"experts ({self.top_k} of {layer.count}, each {layer.inner} by {layer.hidden}{layer.formats})"

    def run(self, harness: Harness) -> None:
        """Even rows go to the experts that were copied. Odd rows go anywhere, and are only a crowd."""
        layer, device, shape = self.layer, harness.kernels.device, (_DISTINCT_ROWS, self.top_k)
        x, weights = (
            harness.normal(_DISTINCT_ROWS, layer.hidden),
            torch.rand(shape, generator=harness.generator),
        )
        known = torch.tensor(list(layer.copies))[
            torch.randint(len(layer.copies), shape, generator=harness.generator)
        ]
        expected = sum(
            (weights * (known == index)).sum(dim=1, keepdim=True) * self._output(harness, expert, x)
            for index, expert in layer.copies.items()
        )
        assert isinstance(expected, Tensor)
        if not expected.isfinite().all():  # A damaged weight is no fault of a kernel's.
            return
        first = None
        for count in sorted({min(count, harness.max_tokens) for count in TOKEN_COUNTS}):
            rows = torch.arange(count) % _DISTINCT_ROWS
            chosen = torch.randint(layer.count, (count, self.top_k), generator=harness.generator)
            chosen[::2] = known[rows[::2]]
            choice = Choice(chosen.to(device, torch.int32), weights[rows].to(device))
            found = harness.kernels.experts.apply(harness.activations(x[rows]), layer.packed, choice)[::2]
            what = f"the result for {count} tokens"
            harness.expect_close(what, found[:, layer.kept.to(device)], expected[rows[::2]])
            if first is not None:
                harness.expect_invariant(f"among {count} tokens and among fewer", found[: len(first)], first)
            harness.expect_invariant(
                f"by its place among {count}", found[_DISTINCT_ROWS:], found[:-_DISTINCT_ROWS]
            )
            first = found[:_DISTINCT_ROWS].clone()

    def _output(self, harness: Harness, expert: Expert, x: Tensor) -> Tensor:
        reference = harness.reference
        *ups, down = [
            (matrix, bias)
            for matrix, bias in zip(expert[:3], expert.biases or [None] * 3, strict=True)
            if matrix is not None
        ]
        projected = [reference.linear(x, reference.pack(matrix), bias) for matrix, bias in ups]
        inner = reference.experts.activate(self.layer.activation, *projected)
        return reference.linear(inner, reference.pack(down[0]), down[1])


class ExpertCases:
    """Notes the cases of a back end's `ExpertKernels`. Layers of one shape and format share a case."""

    def __init__(self) -> None:
        self._by_layout: dict[object, SampledExperts] = {}
        self._layers: dict[int, SampledExperts] = {}  # by the `id` of each packed layer of that layout

    def sampling(self, pack: Pack) -> Pack:
        """`pack`, which also copies what a case needs, because an expert can be read only once."""

        def pack_and_sample(
            count: int, read: Callable[[int], Expert], activation: ExpertActivation
        ) -> PackedExperts:
            found: list[SampledExperts] = []

            def read_and_keep(index: int) -> Expert:
                expert = read(index)
                if index == 0:
                    inner, hidden = expert.up.shape
                    parts = [part for part in expert[:3] if part is not None]
                    layout = count, activation, layout_of(parts), expert.biases is None
                    layer = SampledExperts(count, activation, hidden, inner, name_formats(parts))
                    found.append(self._by_layout.setdefault(layout, layer))
                if found[0].packed is None and index in (0, count - 1):
                    found[0].keep(index, expert)
                return expert

            packed = pack(count, read_and_keep, activation)
            layer = self._layers[id(packed)] = found[0]
            if layer.packed is None:
                layer.packed = packed
            return packed

        return pack_and_sample

    def case_for(self, name: Any, call: SimpleNamespace, result: Any) -> Case | None:
        if name == "route":
            vectors = [field for field, value in call.routing._asdict().items() if isinstance(value, Tensor)]
            return Route(
                call.logits.shape[1], call.routing._replace(**dict.fromkeys(vectors)), tuple(vectors)
            )
        if name == "apply":
            return Mixture(self._layers[id(call.experts)], call.choice.experts.shape[1])
        return None
