"""What Whisper, BART and T5 share: a decoder that attends to an encoder's output in the KV cache."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from tailrace_engine.layers.attention import Attention, CrossAttention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from tailrace_engine.layers.encoder import EncoderConfig, EncoderNames
from tailrace_engine.layers.linear import (
    GELUS,
    ColumnParallelLinear,
    GeluMLP,
    Heads,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_engine.models.model import Model
from tailrace_kernels.interface import PackedWeight, RaggedBatch


class CrossAttentionBlock:
    """`attention` with its projections. `names` and `bias` are the queries', keys', values' and output's."""

    def __init__(
        self,
        loader: Loader,
        names: Sequence[str],
        bias: Sequence[bool],
        hidden: int,
        heads: Heads,
        attention: CrossAttention,
    ) -> None:
        self._attention, width = attention, heads.width
        self._query = ColumnParallelLinear(loader, names[0], hidden, width, bias[0])
        self._kv = MergedColumnParallelLinear(  # It runs on all the input's positions, like the encoder.
            replace(loader, sensitive=False), names[1:3], hidden, width, any(bias[1:3]) and bias[1:3]
        )
        self._out = RowParallelLinear(loader, names[3], width, hidden, bias[3])

    def store(self, states: Tensor, cross_kv: Tensor, slots: Tensor) -> None:
        self._attention.store(self._kv.forward(states, ForwardContext(())), cross_kv, slots)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._out.forward(self._attention.forward(self._query.forward(x, context), context), context)


class CrossAttendingLayer(Protocol):
    cross_attention: CrossAttentionBlock

    def forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor: ...


class LayerNormDecoderLayer:
    """Whisper's layer, which is pre-norm, and BART's. As in an encoder, `names.final_norm` tells which."""

    def __init__(
        self, loader: Loader, config: EncoderConfig, names: EncoderNames, positions: int, *, is_padded: bool
    ) -> None:
        hidden, count, epsilon = config.hidden_size, config.num_attention_heads, config.layer_norm_eps
        heads, bias = Heads(count, count, hidden // count), (True, names.key_bias, True, True)
        self._is_pre_norm = names.final_norm is not None
        self._norms = [
            LayerNorm(loader, name, hidden, epsilon)
            for name in (names.attention_norm, "encoder_attn_layer_norm", names.mlp_norm)
        ]
        self._qkv = QKVParallelLinear(loader, names.qkv, hidden, heads, bias[:3])
        self._attention = Attention(loader, heads)
        self._out = RowParallelLinear(loader, names.attention_out, hidden, hidden, bias=True)
        cross = CrossAttention(loader, heads, positions, is_padded=is_padded)
        self.cross_attention = CrossAttentionBlock(
            loader.at("encoder_attn"), ("q_proj", "k_proj", "v_proj", "out_proj"), bias, hidden, heads, cross
        )
        self._mlp = GeluMLP(loader, names.mlp, hidden, config.intermediate_size, GELUS[config.hidden_act])
        loader.finish()

    def forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        """A post-norm layer's whole state is `x`, so it leaves `residual` alone."""
        blocks = self._attend, self.cross_attention.forward, self._mlp.forward
        for norm, block in zip(self._norms, blocks, strict=True):
            if self._is_pre_norm:
                x = block(norm.add_forward(x, residual), context)
            else:
                x = norm.add_forward(x, block(x, context))
        return x

    def _attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._out.forward(self._attention.forward(self._qkv.forward(x, context), context), context)


class EncoderDecoder(Model):
    """A family builds its layers and its encoder, and then calls this constructor."""

    generates = capturable = True

    def __init__(self, loader: Loader, layers: Sequence[CrossAttendingLayer], head: ParallelLMHead) -> None:
        self._layers, self._lm_head, self.kv_groups = layers, head, loader.kv_layout.groups
        self._decode = loader.kernels.replayable(self._run_layers)
        loader.files.refuse_unused()

    @abstractmethod
    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The first layer's `x` and `residual`."""

    @abstractmethod
    def final_states(self, x: Tensor, residual: Tensor) -> Tensor: ...

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        x, residual = self.embed(token_ids, context)
        run = self._decode if context.batches[0].max_query_length == 1 else self._run_layers
        return run(x, residual, context.batches, context.caches, ()).index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head.forward(hidden)

    def _run_layers(
        self,
        x: Tensor,
        residual: Tensor,
        batches: Sequence[RaggedBatch],
        caches: Sequence[Tensor],
        extras: Sequence[Tensor],
    ) -> Tensor:
        context = ForwardContext(caches, batches)
        for layer in self._layers:
            x = layer.forward(x, residual, context)
        return self.final_states(x, residual)


def decoder_loader(loader: Loader, name: str) -> Loader:
    """Under `w8a8`, the decoder and the LM head would cause much of the logits' error for a small part of
    the arithmetic, so they stay as they are. `int4` is chosen to save memory, so it rounds them too."""
    return replace(loader.at(name), sensitive=loader.kernels.quantization == "w8a8")


def load_shared_vocabulary(
    loader: Loader, prefix: str, vocab_size: int, hidden: int
) -> tuple[VocabParallelEmbedding, VocabParallelEmbedding, ParallelLMHead]:
    """The encoder's table, the decoder's and the LM head.

    A checkpoint may store one matrix under any of four names, or several that differ. As in transformers,
    each part takes the matrix of its own name if there is one, and equal matrices are held once.
    """
    files, kernels = loader.files, loader.kernels
    pack = kernels.pack_sensitive if loader.sensitive else kernels.pack_head
    modules = f"{prefix}shared", f"{prefix}encoder.embed_tokens", f"{prefix}decoder.embed_tokens", "lm_head"
    stored = [module for module in modules if f"{module}.weight" in files.unread] or modules[:1]
    distinct: list[tuple[Tensor, PackedWeight]] = []
    packed = {}
    for module in stored:
        matrix = files.take(f"{module}.weight", vocab_size, hidden)
        equal = [each for other, each in distinct if torch.equal(other, matrix)]
        packed[module] = equal[0] if equal else pack(matrix)
        distinct.append((matrix, packed[module]))
    source, target, head = (packed.get(module, packed[stored[0]]) for module in modules[1:])
    return (
        VocabParallelEmbedding(loader, source, vocab_size),
        VocabParallelEmbedding(loader, target, vocab_size),
        ParallelLMHead(loader, head, vocab_size),
    )
