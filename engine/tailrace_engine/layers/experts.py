"""Mixtures of experts. Under tensor parallelism, each rank holds a shard of every expert's inner size."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.tensor_reader import Shard, shifted
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import GatedMLP, Linear
from tailrace_engine.layers.loader import Loader, return_freed_memory
from tailrace_engine.layers.norm import RMSNorm
from tailrace_kernels.interface.experts import Choice, Expert, ExpertActivation, Routing
from tailrace_kernels.quantization import Matrix


class Router:
    """Chooses among `count` experts by the logits of the module `name`. Weights are multiplied by `scale`."""

    def __init__(
        self, loader: Loader, name: str, hidden: int, count: int, routing: Routing, scale: float = 1.0
    ) -> None:
        try:
            routing.check(count)
        except ValueError as error:
            raise TailraceError(f"cannot serve the model that config.json describes: {error}") from error
        self._kernels, self._experts = loader.kernels, loader.kernels.experts
        if loader.dry:
            return
        if scale != 1:
            ones = torch.ones(count, dtype=torch.float32, device=loader.kernels.device)
            routing = routing._replace(scales=scale * (ones if routing.scales is None else routing.scales))
        self._routing = routing
        self._weight = loader.kernels.pack_sensitive(loader.take(f"{name}.weight", count, hidden))

    def forward(self, x: Tensor) -> Choice:
        return self._experts.route(self._kernels.logits(x, self._weight), self._routing)


class ExpertNames(NamedTuple):
    """A checkpoint has a module for each expert, or 3-D tensors in which all are stacked. Either is read."""

    # The modules under `experts.{number}`. Experts that have no gate have None for its name.
    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    stacked_up: str = "experts.gate_up_proj"  # `[experts, outputs, inputs]`, with any gate's rows first
    stacked_down: str = "experts.down_proj"
    # gpt-oss's stacks are `[experts, inputs, outputs]`, alternate gate and up outputs, and have biases.
    # Its experts have biases also where a quantizer has given each its own modules.
    interleaved: bool = False


USUAL_NAMES = ExpertNames()


class Experts:
    """`count` MLPs from `hidden` to `inner` and back. `loader` is at the module that holds `experts`."""

    def __init__(
        self,
        loader: Loader,
        count: int,
        hidden: int,
        inner: int,
        activation: ExpertActivation = "silu",
        names: ExpertNames = USUAL_NAMES,
    ) -> None:
        self._kernels, self._tp_group = loader.kernels.experts, loader.tp_group
        if inner < loader.shard.tp_size:
            raise TailraceError(f"--tensor-parallel cannot exceed {inner}, the inner size of an expert")
        if loader.dry:
            return
        if names.interleaved and f"{loader.prefix}experts.0.{names.down}.weight" not in loader.files.unread:
            read = _read_interleaved(loader, names, count, hidden, inner)
        elif loader.prefix + names.stacked_down in loader.files.unread:
            read = _read_stacked(loader, names, count, hidden, inner)
        else:
            read = _read_modules(loader, names, hidden, inner)
        self._packed = self._kernels.pack(count, read, activation)
        return_freed_memory()

    def forward(self, x: Tensor, choice: Choice) -> Tensor:
        out = self._kernels.apply(x, self._packed, choice)
        return self._tp_group.all_reduce(out) if self._tp_group else out


def _read_modules(loader: Loader, names: ExpertNames, hidden: int, inner: int) -> Callable[[int], Expert]:
    def read(number: int) -> Expert:
        at, take = loader.at(f"experts.{number}"), loader.files.take_matrix
        rows = Shard(0, at.own_inner(names.down, inner))
        expert = Expert(
            take(f"{at.prefix}{names.gate}.weight", (inner, hidden), rows) if names.gate else None,
            take(f"{at.prefix}{names.up}.weight", (inner, hidden), rows),
            take(f"{at.prefix}{names.down}.weight", (hidden, inner), Shard(1, rows.kept)),
        )
        if not names.interleaved:
            return expert
        gate, up = (at.take(f"{name}.bias", inner, shard=rows) for name in (names.gate, names.up))
        return expert._replace(biases=(gate, up, _once(loader, at.take(f"{names.down}.bias", hidden))))

    return read


def _read_stacked(
    loader: Loader, names: ExpertNames, count: int, hidden: int, inner: int
) -> Callable[[int], Expert]:
    own, gate_rows = loader.own_inner(names.stacked_down, inner), inner if names.gate else 0
    files, up, down = loader.files, loader.prefix + names.stacked_up, loader.prefix + names.stacked_down
    # Qwen3-VL's published stacks are `[experts, inputs, outputs]`. With a gate, they cannot both be square.
    shapes = files.stored_shape(up), files.stored_shape(down)
    transposed = bool(names.gate) and shapes == ((count, hidden, 2 * inner), (count, inner, hidden))
    ups = files.take_stack(up, count, gate_rows + inner, hidden, transposed)
    downs = files.take_stack(down, count, hidden, inner, transposed)
    return lambda number: Expert(
        ups(number, Shard(0, own)) if names.gate else None,
        ups(number, Shard(0, shifted(own, gate_rows))),
        downs(number, Shard(1, own)),
    )


def _read_interleaved(
    loader: Loader, names: ExpertNames, count: int, hidden: int, inner: int
) -> Callable[[int], Expert]:
    own = loader.own_inner(names.stacked_down, inner)
    pairs = [range(2 * run.start, 2 * run.stop) for run in own]
    ups = _take_transposed_stack(loader, names.stacked_up, count, 2 * inner, hidden)
    downs = _take_transposed_stack(loader, names.stacked_down, count, hidden, inner)
    up_biases = loader.take(f"{names.stacked_up}_bias", count, 2 * inner, shard=Shard(1, pairs))
    down_biases = _once(loader, loader.take(f"{names.stacked_down}_bias", count, hidden))

    def read(number: int) -> Expert:
        both = ups(number, Shard(0, pairs))
        gate, up = (
            both[first::2]
            if isinstance(both, Tensor)
            else both.select_rows(torch.arange(first, both.shape[0], 2))
            for first in (0, 1)
        )
        gate_bias, up_bias = (up_biases[number, first::2].contiguous() for first in (0, 1))
        return Expert(gate, up, downs(number, Shard(1, own)), (gate_bias, up_bias, down_biases[number]))

    return read


def _take_transposed_stack(
    loader: Loader, name: str, count: int, outputs: int, inputs: int
) -> Callable[[int, Shard], Matrix]:
    """As `WeightFiles.take_stack`, for a stack that is `[count, inputs, outputs]` unless it is packed."""
    name = loader.prefix + name
    return loader.files.take_stack(name, count, outputs, inputs, not loader.files.is_packed(name))


def _once(loader: Loader, bias: Tensor) -> Tensor:
    """The ranks' outputs are summed, so only the first adds the bias of a down projection."""
    return torch.zeros_like(bias) if loader.shard.tp_rank else bias


class SharedExpert(NamedTuple):
    """A gated MLP that every token passes through. Any `gate` is a module whose sigmoid scales its output."""

    name: str
    inner: int
    gate: str | None = None


class MixtureOfExperts:
    """The usual block, which takes the place of a `GatedMLP`. Others compose a `Router` and `Experts`."""

    def __init__(
        self,
        loader: Loader,
        router: Router,
        count: int,
        hidden: int,
        inner: int,
        activation: ExpertActivation = "silu",
        names: ExpertNames = USUAL_NAMES,
        shared: SharedExpert | None = None,
    ) -> None:
        self._kernels, self._tp_group, self._router = loader.kernels, loader.tp_group, router
        loader = replace(loader, tp_group=None)  # The parts give partial sums, which one collective adds.
        self._experts = Experts(loader, count, hidden, inner, activation, names)
        self._shared = GatedMLP(loader.at(shared.name), hidden, shared.inner) if shared else None
        self._gate = (
            Linear(loader, [StoredMatrix(shared.gate, 1, hidden)]) if shared and shared.gate else None
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        out = self._experts.forward(x, self._router.forward(x))
        if self._shared:
            shared = self._shared.forward(x, context)
            if self._gate:
                shared = self._kernels.activate(self._gate.forward(x, context), "sigmoid", shared)
            out = self._kernels.add(out, shared)
        return self._tp_group.all_reduce(out) if self._tp_group else out

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        return self.forward(norm.add_forward(x, residual), context)
