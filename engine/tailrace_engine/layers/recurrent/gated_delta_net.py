"""The gated delta net: linear attention whose state decays, and is corrected towards each token's value."""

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
from tailrace_kernels.interface.recurrent import GatedDeltaRule


class DeltaNetShape(NamedTuple):
    """A layer's sizes, over all ranks. There are as many query heads as key heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int


class GatedDeltaNet:
    """One product gives the queries, keys and values, the output gate `z`, and each head's `b` and `a`.

    An `interleaved` checkpoint stores those rows together for each key head.
    """

    def __init__(
        self, loader: Loader, hidden: int, shape: DeltaNetShape, epsilon: float, interleaved: bool = False
    ) -> None:
        self._kernels, self._epsilon = loader.kernels, epsilon
        keys, values = (shape.key_heads, shape.key_size), (shape.value_heads, shape.value_size)
        value_width = shape.value_heads * shape.value_size
        channels = 2 * shape.key_heads * shape.key_size + value_width
        qkv, heads = Shard(0, own_rows(loader, keys, keys, values)), loader.shard.own(shape.value_heads)
        z, each_head = Shard(0, own_rows(loader, values)), Shard(0, [heads])
        self._widths = [qkv.size, z.size, len(heads), len(heads)]
        self._columns: Tensor | None = None
        if interleaved:
            parts, self._columns = _interleaved_projection(loader, hidden, shape)
        else:
            parts = [
                StoredMatrix("in_proj_qkv", channels, hidden, qkv),
                StoredMatrix("in_proj_z", value_width, hidden, z),
                StoredMatrix("in_proj_b", shape.value_heads, hidden, each_head),
                StoredMatrix("in_proj_a", shape.value_heads, hidden, each_head),
            ]
        self._in = Linear(loader, parts)
        self._convolution = load_convolution(
            loader.at("conv1d"), shape.taps, channels, qkv.kept, bias=False, silu=True
        )
        self._rule = GatedDeltaRule(
            decay_rates=-loader.floats("A_log", shape.value_heads, shard=each_head).exp(),
            dt_bias=loader.floats("dt_bias", shape.value_heads, shard=each_head),
            key_heads=len(loader.shard.own(shape.key_heads)),
            key_size=shape.key_size,
            value_size=shape.value_size,
        )
        self._state = RecurrentState(loader, shape.taps, qkv.size, z.size * shape.key_size)
        self._norm_weight = loader.floats("norm.weight", shape.value_size).repeat(len(heads), 1)
        self.out = RowParallelLinear(loader, "out_proj", value_width, hidden)

    def mix(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        kernels, projected = self._kernels, self._in.norm_forward(x, residual, norm, context)
        if self._columns is not None:
            projected = kernels.select_columns(projected, self._columns)
        qkv, z, b, a = projected.split_with_sizes(self._widths, dim=1)
        qkv = self._state.convolve(qkv, self._convolution, context)
        x = kernels.recurrent.gated_delta(qkv, a, b, self._rule, *self._state.for_scan(context))
        return kernels.activate(z, "silu", kernels.rms_norm(x, self._norm_weight, self._epsilon))


def _interleaved_projection(
    loader: Loader, hidden: int, shape: DeltaNetShape
) -> tuple[list[StoredMatrix], Tensor]:
    """The rows of this rank's key heads, and the columns of their product in the order that `mix` needs."""
    key_heads, value_heads = loader.shard.own(shape.key_heads), loader.shard.own(shape.value_heads)
    served = shape.value_heads // shape.key_heads  # the value heads of one key head
    qkvz_sizes = [shape.key_size] * 2 + [served * shape.value_size] * 2
    parts = [
        StoredMatrix(
            name, shape.key_heads * size, hidden, Shard(0, own_rows(loader, (shape.key_heads, size)))
        )
        for name, size in (("in_proj_qkvz", sum(qkvz_sizes)), ("in_proj_ba", 2 * served))
    ]
    qkvz_width = len(key_heads) * sum(qkvz_sizes)
    columns = torch.arange(qkvz_width + len(key_heads) * 2 * served, dtype=torch.int32)
    q, k, v, z = columns[:qkvz_width].view(len(key_heads), -1).split_with_sizes(qkvz_sizes, dim=1)
    b, a = columns[qkvz_width:].view(len(key_heads), -1).chunk(2, dim=1)
    # Ranks that share a key head each keep only their own value heads.
    first = value_heads.start - key_heads.start * served
    own = [each.reshape(len(key_heads) * served, -1)[first:][: len(value_heads)] for each in (v, z, b, a)]
    return parts, torch.cat([each.flatten() for each in (q, k, *own)]).to(loader.kernels.device)
