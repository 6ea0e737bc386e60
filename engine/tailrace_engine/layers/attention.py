"""Attention over the paged KV cache. Each layer declares the state that it keeps, and finds its own cache."""

import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import CrossAttentionSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import self_attention_spec
from tailrace_engine.layers.linear import Heads
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.rotary import RotaryEmbedding
from tailrace_kernels.interface import HeadNorms, RaggedBatch


class Attention:
    """Causal self-attention, over a sliding `window` unless 0. `head_norms` apply only with `rotary`.

    Scores are multiplied by `scale`, or else by the usual `head_size ** -0.5`. `sinks` has a logit for each
    of this rank's heads, and `position_bias` a row. `Kernels.attention` describes them, and `lookahead`.
    """

    def __init__(
        self,
        loader: Loader,
        heads: Heads,
        rotary: RotaryEmbedding | None = None,
        window: int = 0,
        head_norms: HeadNorms | None = None,
        *,
        scale: float | None = None,
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
    ) -> None:
        self._kernels, self._head_size, self._scale = loader.kernels, heads.size, scale or heads.size**-0.5
        self._rotary, self._window, self._head_norms, self._sinks = rotary, window, head_norms, sinks
        self._position_bias = position_bias
        self._kv_scales = loader.files.kv_scales(loader.prefix) if loader.kernels.fp8_kv else None
        if self._kv_scales:
            self._scale *= self._kv_scales.key
        spec = self_attention_spec(len(loader.shard.own(heads.kv_heads)), heads.size, window)
        self._group, self._index = loader.kv_layout.declare(spec, takes_space=not loader.dry)

    def forward(self, qkv: Tensor, context: ForwardContext, lookahead: Tensor | None = None) -> Tensor:
        """Store the keys and values of a `QKVParallelLinear`'s output, and attend with its queries."""
        kernels, batch = self._kernels, context.batches[self._group]
        cache = context.caches[self._group][self._index]
        if self._rotary is None:
            queries = kernels.store_kv(qkv, self._head_size, cache, batch.slots, scales=self._kv_scales)
        else:
            queries = kernels.rotate_and_store(
                qkv,
                self._rotary.cos_sin if context.cos_sin is None else context.cos_sin,
                batch.positions,
                cache,
                batch.slots,
                self._head_norms,
                head_size=self._head_size,
                scales=self._kv_scales,
            )
        if context.stores_only:
            return qkv[:0]
        return self.attend(queries, context, lookahead)

    def share(self, queries: Tensor, context: ForwardContext) -> Tensor:
        """Rotate the queries of a later layer, which keeps no KV of its own, and attend to this layer's."""
        assert self._rotary is not None
        positions = context.batches[self._group].positions
        return self.attend(self._kernels.rotate(queries, self._rotary.cos_sin, positions), context)

    def attend(self, queries: Tensor, context: ForwardContext, lookahead: Tensor | None = None) -> Tensor:
        """Attend to what `forward` has stored."""
        cache, batch = context.caches[self._group][self._index], context.batches[self._group]
        out = self._kernels.attention(
            queries,
            cache,
            batch,
            self._scale,
            window=self._window,
            sinks=self._sinks,
            position_bias=self._position_bias,
            lookahead=lookahead,
        )
        return self._kernels.scale(out, self._kv_scales.value) if self._kv_scales else out


class CrossAttention:
    """Attention to up to `positions` outputs of an encoder, which are stored before any query."""

    def __init__(
        self, loader: Loader, heads: Heads, positions: int, scale: float | None = None, *, is_padded: bool
    ) -> None:
        self._kernels, self._head_size, self._scale = loader.kernels, heads.size, scale or heads.size**-0.5
        kv_heads = len(loader.shard.own(heads.kv_heads))
        spec = CrossAttentionSpec(kv_heads, heads.size, heads.size, positions, is_padded)
        self._group, self._index = loader.kv_layout.declare(spec, takes_space=not loader.dry)

    def store(self, keys_and_values: Tensor, group_cache: Tensor, slots: Tensor) -> None:
        self._kernels.store_kv(keys_and_values, self._head_size, group_cache[self._index], slots)

    def forward(self, queries: Tensor, context: ForwardContext) -> Tensor:
        cache, batch = context.caches[self._group][self._index], context.batches[self._group]
        queries = queries.view(len(queries), -1, self._head_size)
        return self._kernels.attention(queries, cache, batch, self._scale, causal=False)


def select_queries(batch: RaggedBatch, tokens: Tensor) -> RaggedBatch:
    """The batch's int64 `tokens`, each as a sequence of its own that sees what the token did."""
    ends, device = batch.query_starts[1:], tokens.device
    sequences = torch.searchsorted(ends, tokens.int(), right=True)
    lengths = (batch.context_lengths - ends).index_select(0, sequences) + tokens.int() + 1
    return RaggedBatch(
        query_starts=torch.arange(len(tokens) + 1, dtype=torch.int32, device=device),
        context_lengths=lengths,
        rows=batch.rows.index_select(0, sequences),
        block_table=batch.block_table,
        positions=batch.positions.index_select(0, tokens),
        slots=batch.slots.index_select(0, tokens),
        max_query_length=1,
        max_context_length=batch.max_context_length,
    )
