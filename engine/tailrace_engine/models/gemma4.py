"""Gemma 4: Gemma 3 with normalized values, and wider heads in its full layers.

The small models also share KV between layers and have per-layer embeddings. The large ones project keys and
values with one matrix, and one has experts beside each MLP.
"""

from typing import Any

import torch
from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import UnpackedEmbedding, embedding_scale
from tailrace_engine.layers.experts import Experts, Router
from tailrace_engine.layers.linear import QKV, GatedMLP, Heads, Linear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.rotary import RotaryEmbedding
from tailrace_engine.models.decoder import DecoderLayer
from tailrace_engine.models.gemma3 import Gemma3
from tailrace_engine.models.gemma4_config import Gemma4Config, Gemma4UnifiedConfig
from tailrace_kernels.interface import HeadNorms
from tailrace_kernels.interface.experts import Routing


def _project_heads(loader: Loader, config: Gemma4Config, heads: Heads, names: tuple[str, ...]) -> Linear:
    """As `QKVParallelLinear`, for the first one, two or three of its modules."""
    parts = []
    for name, count in zip(names, (heads.query_heads, heads.kv_heads, heads.kv_heads), strict=False):
        own = loader.shard.own(count)
        rows = Shard(0, [range(own.start * heads.size, own.stop * heads.size)])
        parts.append(StoredMatrix(name, count * heads.size, config.hidden_size, rows))
    return Linear(loader, parts, config.attention_bias)


class OwnKV:
    """The attention of a layer that keeps keys and values."""

    def __init__(self, loader: Loader, config: Gemma4Config, rotary: RotaryEmbedding, number: int) -> None:
        heads, window = config.layer_heads(number), config.window(number)
        query, key = (config.norm(loader, name, heads.size).weight for name in ("q_norm", "k_norm"))
        head_norms = HeadNorms(query, key, config.rms_norm_eps, values=True)
        self._kernels, self._columns = loader.kernels, None
        self.attention = Attention(loader, heads, rotary, window, head_norms, scale=1.0)
        if config.attention_k_eq_v and not window:
            queries, keys = (len(loader.shard.own(count)) * heads.size for count in heads[:2])
            columns = torch.arange(queries + keys, dtype=torch.int32)
            self._columns = torch.cat([columns, columns[queries:]]).to(loader.kernels.device)
        self.projection = _project_heads(loader, config, heads, QKV if self._columns is None else QKV[:2])

    def forward(self, projected: Tensor, context: ForwardContext) -> Tensor:
        qkv = projected if self._columns is None else self._kernels.select_columns(projected, self._columns)
        return self.attention.forward(qkv, context)


class SharedKV:
    """The attention of a layer that has only queries, and so takes no cache."""

    def __init__(self, loader: Loader, config: Gemma4Config, source: Attention, number: int) -> None:
        heads = config.layer_heads(number)
        self._kernels, self._epsilon, self._source = loader.kernels, config.rms_norm_eps, source
        weight = config.norm(loader, "q_norm", heads.size).weight
        self._norm_weights = weight.repeat(len(loader.shard.own(heads.query_heads)), 1)
        self.projection = _project_heads(loader, config, heads, QKV[:1])
        # Published checkpoints hold these, though nothing reads them.
        unused = tuple(f"{loader.prefix}{name}." for name in ("k_proj", "v_proj", "k_norm"))
        loader.files.skip(lambda name: name.startswith(unused))

    def forward(self, projected: Tensor, context: ForwardContext) -> Tensor:
        queries = self._kernels.rms_norm(projected, self._norm_weights, self._epsilon)
        return self._source.share(queries, context)


class ExpertBranch:
    """Experts that run beside the MLP. Each of the two has a norm of its own on either side."""

    def __init__(self, loader: Loader, config: Gemma4Config) -> None:
        hidden, count, self._kernels = config.hidden_size, config.num_experts, loader.kernels
        self._router_weight = loader.floats("router.scale", hidden) * hidden**-0.5
        routing = Routing(config.top_k_experts, scales=loader.floats("router.per_expert_scale", count))
        self._router = Router(loader, "router.proj", hidden, count, routing)
        is_silu = config.activation == "silu"
        inner = config.moe_intermediate_size
        self._experts = Experts(loader, count, hidden, inner, "silu" if is_silu else "gelu_tanh")
        self._norm = config.norm(loader, "pre_feedforward_layernorm_2")
        self._post_mlp_norm = config.norm(loader, "post_feedforward_layernorm_1")
        self._post_norm = config.norm(loader, "post_feedforward_layernorm_2")

    def add_to(self, from_mlp: Tensor, state: Tensor) -> Tensor:
        choice = self._router.forward(self._kernels.rms_norm(state, self._router_weight, self._norm.epsilon))
        mixed = self._post_norm.forward(self._experts.forward(self._norm.forward(state), choice))
        return self._kernels.add(mixed, self._post_mlp_norm.forward(from_mlp))


class PerLayerEmbeddings:
    """Each token's input to each layer, `[tokens, layers * size]`, from its ID and its embedding."""

    def __init__(self, loader: Loader, config: Gemma4Config) -> None:
        layers, self._size = config.num_hidden_layers, config.hidden_size_per_layer_input
        self._kernels, self._epsilon, width = loader.kernels, config.rms_norm_eps, layers * self._size
        self._scale = embedding_scale(loader, self._size)
        self._table = UnpackedEmbedding(
            loader, "embed_tokens_per_layer", config.vocab_size_per_layer_input, width
        )
        self._projection = Linear(
            loader, [StoredMatrix("per_layer_model_projection", width, config.hidden_size)]
        )
        norm = config.norm(loader, "per_layer_projection_norm", self._size)
        self._norm_weights = norm.weight.repeat(layers, 1)

    def forward(self, token_ids: Tensor, x: Tensor, context: ForwardContext) -> Tensor:
        kernels = self._kernels
        projected = kernels.scale(self._projection.forward(x, context), x.shape[1] ** -0.5)
        projected = kernels.rms_norm(projected, self._norm_weights, self._epsilon)
        looked_up = self._table.forward(token_ids, context, self._scale)
        return kernels.scale(kernels.add(projected, looked_up), 2**-0.5)


class PerLayerInput:
    """A layer's third sublayer, in which the state gates the layer's part of `PerLayerEmbeddings`."""

    def __init__(self, loader: Loader, config: Gemma4Config, number: int) -> None:
        hidden, size = config.hidden_size, config.hidden_size_per_layer_input
        self._kernels, self._activation = loader.kernels, config.activation
        self._own = slice(number * size, (number + 1) * size)
        self._gate = Linear(loader, [StoredMatrix("per_layer_input_gate", size, hidden)])
        self._projection = Linear(loader, [StoredMatrix("per_layer_projection", hidden, size)])
        self._post_norm = config.norm(loader, "post_per_layer_input_norm")

    def add_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        gate = self._gate.forward(self._kernels.add(residual, x), context)
        gated = self._kernels.activate(gate, self._activation, context.token_inputs[0][:, self._own])
        return self._post_norm.forward(self._projection.forward(gated, context))


class Gemma4Layer:
    def __init__(
        self, loader: Loader, config: Gemma4Config, attention: OwnKV | SharedKV, number: int
    ) -> None:
        hidden, width, self._kernels = config.hidden_size, config.layer_heads(number).width, loader.kernels
        self.attention_norm = config.norm(loader, "input_layernorm")
        self.post_attention_norm = config.norm(loader, "post_attention_layernorm")
        self.mlp_norm = config.norm(loader, "pre_feedforward_layernorm")
        self.post_mlp_norm = config.norm(loader, "post_feedforward_layernorm")
        self.attention = attention
        self.out = RowParallelLinear(loader, "self_attn.o_proj", width, hidden, config.attention_bias)
        self.mlp = GatedMLP(loader.at("mlp"), hidden, config.mlp_size(number), activation=config.activation)
        self.experts = ExpertBranch(loader, config) if config.enable_moe_block else None
        self.input = PerLayerInput(loader, config, number) if config.hidden_size_per_layer_input else None
        self.scalar = 1.0 if loader.dry else float(loader.take("layer_scalar", 1))

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        projected = self.attention.projection.norm_forward(x, residual, self.attention_norm, context)
        return self.attention.forward(projected, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.post_attention_norm.forward(self.out.forward(x, context))
        x = self.mlp.norm_forward(x, residual, self.mlp_norm, context)
        x = self.post_mlp_norm.forward(self.experts.add_to(x, residual) if self.experts else x)
        if self.input:
            x = self.input.add_forward(x, residual, context)
        self._kernels.scale(residual, self.scalar)
        return self._kernels.scale(x, self.scalar)


class Gemma4(Gemma3):
    config_class = Gemma4Config

    def build(self, loader: Loader, config: Any) -> None:
        self._attentions: dict[int, Attention] = {}  # of the layers that keep KV
        self._per_layer = PerLayerEmbeddings(loader, config) if config.hidden_size_per_layer_input else None
        self.takes_embeddings, self.kv_sharing_layers = self._per_layer is None, config.num_kv_shared_layers
        super().build(loader, config)

    def make_layer(
        self, loader: Loader, config: Gemma4Config, rotary: RotaryEmbedding, number: int
    ) -> DecoderLayer:
        self_attn, source = loader.at("self_attn"), config.kv_source(number)
        if source != number:
            shared = SharedKV(self_attn, config, self._attentions[source], number)
            return Gemma4Layer(loader, config, shared, number)
        own = OwnKV(self_attn, config, rotary, number)
        self._attentions[number] = own.attention
        return Gemma4Layer(loader, config, own, number)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x, residual = super().embed(token_ids, context)
        if self._per_layer:
            context.token_inputs = [self._per_layer.forward(token_ids, x, context)]
        return x, residual


class Gemma4Unified(Gemma4):
    config_class = Gemma4UnifiedConfig
