"""The Mamba-2 mixer: a convolution, a selective state-space scan, and a gated norm of each group of heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.state import RecurrentState, load_convolution, own_rows
from tailrace_kernels.interface.recurrent import SelectiveScan


class Mamba2Settings(NamedTuple):
    """The sizes are over all ranks."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    dt_limits: tuple[float, float]
    projection_bias: bool
    convolution_bias: bool


class Mamba2:
    """One product gives the gate `z`, then `x`, `B` and `C`, and each head's `dt`.

    If there are fewer groups than ranks, the ranks that share a group each compute its `B` and `C`.
    """

    def __init__(self, loader: Loader, hidden: int, settings: Mamba2Settings, epsilon: float) -> None:
        self._kernels, count, taps = loader.kernels, settings.heads, settings.taps
        heads, groups = (count, settings.head_size), (settings.groups, settings.state_size)
        width = count * settings.head_size
        channels = width + 2 * settings.groups * settings.state_size
        z, *xbc, dt = rows = own_rows(loader, heads, heads, groups, groups, (count, 1))
        self._widths = [len(z), sum(map(len, xbc)), len(dt)]
        projection = StoredMatrix("in_proj", width + channels + count, hidden, Shard(0, rows))
        self._in = Linear(loader, [projection], settings.projection_bias)
        own_channels = own_rows(loader, heads, groups, groups)
        self._convolution = load_convolution(
            loader.at("conv1d"), taps, channels, own_channels, bias=settings.convolution_bias, silu=True
        )
        each_head = Shard(0, [loader.shard.own(count)])
        self._scan = SelectiveScan(
            decay_rates=-loader.floats("A_log", count, shard=each_head).exp(),
            dt_bias=loader.floats("dt_bias", count, shard=each_head),
            skip=loader.floats("D", count, shard=each_head),
            groups=len(loader.shard.own(settings.groups)),
            head_size=settings.head_size,
            state_size=settings.state_size,
            dt_limits=settings.dt_limits,
        )
        self._state = RecurrentState(loader, taps, self._widths[1], len(z) * settings.state_size)
        self._norm = _GroupNorm(loader, width, settings.groups, epsilon)
        self.out = RowParallelLinear(loader, "out_proj", width, hidden, settings.projection_bias)

    def mix(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        z, xbc, dt = self._in.norm_forward(x, residual, norm, context).split_with_sizes(self._widths, dim=1)
        xbc = self._state.convolve(xbc, self._convolution, context)
        x = self._kernels.recurrent.selective_scan(xbc, dt, self._scan, *self._state.for_scan(context))
        return self._norm.forward(self._kernels.activate(z, "silu", x))


class _GroupNorm:
    """An RMS norm of each group of columns.

    Ranks that share a group each normalize all of it. Summing their squares instead would need a reduction
    outside the kernels, whose order would depend on the batch.
    """

    def __init__(self, loader: Loader, width: int, groups: int, epsilon: float) -> None:
        self._kernels, self._epsilon, size = loader.kernels, epsilon, width // groups
        own_groups = Shard(0, own_rows(loader, (groups, size)))
        self._weight = loader.floats("norm.weight", width, shard=own_groups).view(-1, size)
        sharers = max(1, loader.shard.tp_size // groups)
        self._tp_group = loader.tp_group if sharers > 1 else None
        self._place = loader.shard.tp_rank % sharers
        first = loader.shard.tp_rank - self._place
        self._sharers = slice(first, first + sharers)

    def forward(self, x: Tensor) -> Tensor:
        if self._tp_group is None:
            return self._kernels.rms_norm(x, self._weight, self._epsilon)
        parts = self._tp_group.all_gather(x)[self._sharers]
        whole = self._kernels.rms_norm(torch.cat(parts, dim=1), self._weight, self._epsilon)
        return whole.chunk(len(parts), dim=1)[self._place]
