"""Multi-head latent attention. Under tensor parallelism, each rank has some heads and the whole cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.kv_cache.specs import LatentAttentionSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import ColumnParallelLinear, Linear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import RotaryEmbedding

_NORM_EPSILON = 1e-6  # The norms of the latents do not follow a config's rms_norm_eps.


class LatentHeads(NamedTuple):
    """A query or key head has `content_size` elements that carry no position, then `rotary_size` that do."""

    number: int  # over all ranks
    content_size: int
    rotary_size: int
    value_size: int
    latent_size: int  # of the one vector from which a token's keys and values are all projected
    query_rank: int | None  # the size of a like vector for its queries, if they have one
    interleaved: bool  # whether neighbouring rotary elements pair up, instead of the two halves


class LatentAttention:
    """From a layer's input to the input of its output projection.

    `kv_b_proj` is never applied to a latent. Its key half moves queries into the latents' space, and its
    value half moves the result out of it, so LoRA cannot adapt it.
    """

    def __init__(
        self,
        loader: Loader,
        hidden: int,
        heads: LatentHeads,
        rotary: RotaryEmbedding,
        scale: float,
        bias: bool,
    ) -> None:
        self._kernels, self._latent = loader.kernels, loader.kernels.latent
        self._heads, self._rotary, self._scale = heads, rotary, scale
        spec = LatentAttentionSpec(heads.latent_size, heads.rotary_size)
        self._group, self._index = loader.kv_layout.declare(spec, takes_space=not loader.dry)

        own, size = loader.shard.own(heads.number), heads.content_size + heads.rotary_size
        self._query_up: tuple[RMSNorm, Linear] | None = None
        if rank := heads.query_rank:
            query = StoredMatrix("q_a_proj", rank, hidden)
            self._query_up = (
                RMSNorm(loader, "q_a_layernorm", rank, _NORM_EPSILON),
                ColumnParallelLinear(loader, "q_b_proj", rank, heads.number * size),
            )
        else:
            query = StoredMatrix("q_proj", heads.number * size, hidden, _rows_of(own, size))
        key_value = StoredMatrix("kv_a_proj_with_mqa", heads.latent_size + heads.rotary_size, hidden)
        self._down = Linear(loader, [query, key_value], bias and (bool(rank), True))
        self._widths = [rank or len(own) * size, heads.latent_size, heads.rotary_size]
        self._latent_norm = RMSNorm(loader, "kv_a_layernorm", heads.latent_size, _NORM_EPSILON)
        if not loader.dry:
            self._load_up_projections(loader, own)
            self._list_columns(len(own))

    def _load_up_projections(self, loader: Loader, own: range) -> None:
        heads = self._heads
        size = heads.content_size + heads.value_size
        weight = loader.take(
            "kv_b_proj.weight", heads.number * size, heads.latent_size, shard=_rows_of(own, size)
        ).view(len(own), size, heads.latent_size)
        self._key_up = self._latent.pack_heads(weight[:, : heads.content_size].mT.contiguous())
        self._value_up = self._latent.pack_heads(weight[:, heads.content_size :].contiguous())

    def _list_columns(self, count: int) -> None:
        """The kernels take all heads' content apart from their rotary elements, which pair up by halves."""
        heads, device = self._heads, self._kernels.device
        order = torch.arange(heads.rotary_size, dtype=torch.int32)
        if heads.interleaved:
            order = torch.cat([order[0::2], order[1::2]])
        columns = torch.arange(count * (heads.content_size + heads.rotary_size), dtype=torch.int32)
        content, rotary = columns.view(count, -1).tensor_split([heads.content_size], dim=1)
        self._content_columns = content.flatten().to(device)
        self._rotary_columns, self._key_columns = rotary[:, order].flatten().to(device), order.to(device)

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        kernels, latent, batch = self._kernels, self._latent, context.batches[self._group]
        cache = context.caches[self._group][self._index]

        def rotate(projected: Tensor, columns: Tensor) -> Tensor:
            return kernels.rotate(
                kernels.select_columns(projected, columns), self._rotary.cos_sin, batch.positions
            )

        x = self._down.norm_forward(x, residual, norm, context)
        queries, latents, keys = x.split_with_sizes(self._widths, dim=1)
        rotary_keys = rotate(keys, self._key_columns)[:, 0]
        latent.store(self._latent_norm.forward(latents), rotary_keys, cache, batch.slots)
        if context.stores_only:
            return x[:0]
        if self._query_up:
            query_norm, query_up = self._query_up
            queries = query_up.forward(query_norm.forward(queries), context)
        content = latent.head_linear(kernels.select_columns(queries, self._content_columns), self._key_up)
        content = content.view(len(x), -1, self._heads.latent_size)
        x = latent.attention(content, rotate(queries, self._rotary_columns), cache, batch, self._scale)
        return latent.head_linear(x, self._value_up)


def _rows_of(heads: range, size: int) -> Shard:
    return Shard(0, [range(heads.start * size, heads.stop * size)])
