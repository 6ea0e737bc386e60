"""Qwen3.5: gated delta nets, with gated attention in every fourth layer, and zero-centred norms."""

from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, CountOrZero, Epsilon, Settings
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.experts import MixtureOfExperts, Router, SharedExpert
from tailrace_engine.layers.linear import MLP, QKV, GatedMLP, Heads, Linear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.gated_delta_net import DeltaNetShape, GatedDeltaNet
from tailrace_engine.layers.recurrent.state import own_rows
from tailrace_engine.layers.rotary import MRope, RopeParameters, RotaryEmbedding, read_rope_parameters
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import SplitHeads, require
from tailrace_engine.models.hybrid import HybridConfig, HybridLayer, Mixer, Taps
from tailrace_kernels.interface import HeadNorms
from tailrace_kernels.interface.experts import Routing


class Qwen3_5Config(HybridConfig, frozen=True, kw_only=True):
    layer_types: list[Literal["linear_attention", "full_attention"]]
    rope_parameters: RopeParameters
    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Taps = 4
    vision_config: Settings | None = None

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        silu = "silu", "swish"
        require(settings, hidden_act=silu, output_gate_type=silu, attn_output_gate=(True,))
        settings = cls.defaults("num_hidden_layers", "max_position_embeddings") | settings
        if "layer_types" not in settings:
            interval = msgspec.convert(settings.get("full_attention_interval", 4), Count)
            numbers = range(1, settings["num_hidden_layers"] + 1)
            settings["layer_types"] = [
                "linear_attention" if n % interval else "full_attention" for n in numbers
            ]
        return settings | {"rope_parameters": read_rope_parameters(settings, partial_factor=0.25)}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("linear_num_value_heads", of="linear_num_key_heads")

    @property
    def context_limit(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.yarn_context)

    @property
    def split_heads(self) -> list[SplitHeads]:
        keys = SplitHeads(self.linear_num_key_heads, "linear key heads", repeat=True)
        return [*super().split_heads, keys, SplitHeads(self.linear_num_value_heads, "linear value heads")]

    @property
    def delta_net(self) -> DeltaNetShape:
        return DeltaNetShape(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        )


class Qwen3_5MoeConfig(Qwen3_5Config, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    num_experts: CountOrZero = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not is_dense

    @property
    def layer_width(self) -> float:
        inner = self.num_experts * self.moe_intermediate_size + self.shared_expert_intermediate_size
        share = sum(map(self.has_experts, range(self.num_hidden_layers))) / self.num_hidden_layers
        return super().layer_width + share * self.mlp_matrices * (inner - self.intermediate_size)


class GatedAttention:
    """`q_proj` gives each head's query and then its gate, whose sigmoid scales the head's output."""

    def __init__(self, loader: Loader, config: Qwen3_5Config, rotary: RotaryEmbedding) -> None:
        self._kernels, hidden, heads = loader.kernels, config.hidden_size, config.heads
        sections = (heads.query_heads, 2 * heads.size), *[(heads.kv_heads, heads.size)] * 2
        parts = [
            StoredMatrix(name, count * size, hidden, Shard(0, own_rows(loader, (count, size))))
            for name, (count, size) in zip(QKV, sections, strict=True)
        ]
        self._qkv = Linear(loader, parts, config.attention_bias)
        own = Heads(
            len(loader.shard.own(heads.query_heads)), len(loader.shard.own(heads.kv_heads)), heads.size
        )
        columns = torch.arange(2 * (own.query_heads + own.kv_heads) * own.size, dtype=torch.int32)
        queries, gates = columns[: 2 * own.width].view(-1, 2, own.size).unbind(1)
        order = torch.cat([queries.flatten(), columns[2 * own.width :], gates.flatten()])
        self._columns, self._gate_start = order.to(loader.kernels.device), len(order) - own.width
        query, key = (1 + loader.floats(f"{name}.weight", heads.size) for name in ("q_norm", "k_norm"))
        norms = HeadNorms(query, key, config.rms_norm_eps)
        self._attention = Attention(loader, heads, rotary, head_norms=norms)
        self.out = RowParallelLinear(loader, "o_proj", heads.width, hidden, config.attention_bias)

    def mix(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        projected = self._qkv.norm_forward(x, residual, norm, context)
        qkv, gates = self._kernels.select_columns(projected, self._columns).tensor_split(
            [self._gate_start], 1
        )
        x = self._attention.forward(qkv, context)
        return x if context.stores_only else self._kernels.activate(gates, "sigmoid", x)


class Qwen3_5(Decoder):
    config_class = Qwen3_5Config
    body_name, embedding_name = "model", "embed_tokens"
    unserved = "model.visual.", "visual.", "mtp."
    interleaved = False  # as `GatedDeltaNet` means it

    def build(self, loader: Loader, config: Qwen3_5Config) -> None:
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        rope, device = config.rope_parameters, loader.kernels.device
        rotary = RotaryEmbedding(rope, config.heads.size, self.context_limit, device)
        if config.vision_config is not None:
            self.mrope = MRope(rope, config.heads.size, (11, 11, 10), interleaved=True)

        def norm(at: Loader, name: str) -> RMSNorm:
            return RMSNorm(at, name, hidden, epsilon, zero_centered=True)

        def mixer(at: Loader, number: int) -> Mixer:
            if config.layer_types[number] == "full_attention":
                return GatedAttention(at.at("self_attn"), config, rotary)
            return GatedDeltaNet(at.at("linear_attn"), hidden, config.delta_net, epsilon, self.interleaved)

        def layer(at: Loader, number: int) -> HybridLayer:
            return HybridLayer(
                norm(at, "input_layernorm"),
                mixer(at, number),
                norm(at, "post_attention_layernorm"),
                self.build_mlp(at.at("mlp"), config, number),
            )

        self.final_norm = norm(loader, "norm")
        self.build_layers(loader, "layers", layer)

    def build_mlp(self, loader: Loader, config: Any, number: int) -> MLP:
        return GatedMLP(loader, config.hidden_size, config.intermediate_size)


class Qwen3_5Moe(Qwen3_5):
    config_class = Qwen3_5MoeConfig

    def build_mlp(self, loader: Loader, config: Qwen3_5MoeConfig, number: int) -> MLP:
        if not config.has_experts(number):
            return super().build_mlp(loader, config, number)
        hidden, count = config.hidden_size, config.num_experts
        routing = Routing(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        router = Router(loader, "gate", hidden, count, routing)
        shared = SharedExpert("shared_expert", config.shared_expert_intermediate_size, "shared_expert_gate")
        return MixtureOfExperts(loader, router, count, hidden, config.moe_intermediate_size, shared=shared)
