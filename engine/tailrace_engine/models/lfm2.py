"""LFM2: gated short convolutions, with Qwen3's attention in some layers, and an MLP or experts."""

from typing import Any, Literal

import msgspec

from tailrace_engine.checkpoint.model_config import Count, CountOrZero, Epsilon, Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.experts import ExpertNames, MixtureOfExperts, Router
from tailrace_engine.layers.linear import MLP, QKV, GatedMLP, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.short_convolution import ShortConvolution
from tailrace_engine.layers.rotary import Positive, RopeParameters, RotaryEmbedding, read_rope_parameters
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import SplitHeads, require
from tailrace_engine.models.hybrid import AttentionMixer, HybridConfig, HybridLayer, Mixer, Taps
from tailrace_kernels.interface import HeadNorms
from tailrace_kernels.interface.experts import Routing

_MLP_NAMES = "w1", "w3", "w2"  # gate, up and down
_OLD_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Lfm2Config(HybridConfig, frozen=True, kw_only=True):
    layer_types: list[Literal["conv", "full_attention"]]
    rope_parameters: RopeParameters
    vocab_size: Count = 65536
    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 128000
    tie_word_embeddings: bool = True
    norm_eps: Epsilon = 1e-5
    conv_L_cache: Taps = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, block_use_swiglu=(True,), use_pos_enc=(True,))
        renamed = {new: settings[old] for old, new in _OLD_NAMES.items() if old in settings}
        settings = cls.defaults("num_hidden_layers", "max_position_embeddings") | settings | renamed
        if "layer_types" not in settings:
            numbers = range(settings["num_hidden_layers"])
            attending = msgspec.convert(settings.get("full_attn_idxs", list(numbers)), list[int])
            settings["layer_types"] = ["full_attention" if n in attending else "conv" for n in numbers]
        return settings | {"rope_parameters": read_rope_parameters(settings, theta=1e6)}

    @property
    def context_limit(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.yarn_context)

    @property
    def split_heads(self) -> list[SplitHeads]:
        return [*super().split_heads, SplitHeads(self.hidden_size, "convolution channels")]

    @property
    def mlp_size(self) -> int:
        """An adjusted `intermediate_size` is that of an ungated MLP with as many weights."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        return (
            -(-int(self.block_ffn_dim_multiplier * size) // self.block_multiple_of) * self.block_multiple_of
        )


class Lfm2MoeConfig(Lfm2Config, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 7168
    num_dense_layers: CountOrZero = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size

    @property
    def layer_width(self) -> float:
        share = max(0, 1 - self.num_dense_layers / self.num_hidden_layers)
        inner = self.num_experts * self.moe_intermediate_size
        return super().layer_width + share * self.mlp_matrices * (inner - self.intermediate_size)


class Lfm2(Decoder):
    config_class = Lfm2Config
    body_name, embedding_name = "model", "embed_tokens"

    def build(self, loader: Loader, config: Lfm2Config) -> None:
        hidden, heads, epsilon = config.hidden_size, config.heads, config.norm_eps
        rotary = RotaryEmbedding(
            config.rope_parameters, heads.size, self.context_limit, loader.kernels.device
        )

        def mixer(at: Loader, number: int) -> Mixer:
            if config.layer_types[number] == "conv":
                return ShortConvolution(at.at("conv"), hidden, config.conv_L_cache, config.conv_bias)
            at = at.at("self_attn")
            query, key = (at.parameter(f"{name}_layernorm.weight", heads.size) for name in "qk")
            return AttentionMixer(
                QKVParallelLinear(at, QKV, hidden, heads),
                Attention(at, heads, rotary, head_norms=HeadNorms(query, key, epsilon)),
                RowParallelLinear(at, "out_proj", heads.width, hidden),
            )

        def layer(at: Loader, number: int) -> HybridLayer:
            return HybridLayer(
                RMSNorm(at, "operator_norm", hidden, epsilon),
                mixer(at, number),
                RMSNorm(at, "ffn_norm", hidden, epsilon),
                self.build_mlp(at.at("feed_forward"), config, number),
            )

        self.final_norm = RMSNorm(loader, "embedding_norm", hidden, epsilon)
        self.build_layers(loader, "layers", layer)

    def build_mlp(self, loader: Loader, config: Any, number: int) -> MLP:
        return GatedMLP(loader, config.hidden_size, config.mlp_size, names=_MLP_NAMES)


class Lfm2Moe(Lfm2):
    config_class = Lfm2MoeConfig

    def build_mlp(self, loader: Loader, config: Lfm2MoeConfig, number: int) -> MLP:
        if number < config.num_dense_layers:
            return super().build_mlp(loader, config, number)
        hidden, count = config.hidden_size, config.num_experts
        routing = Routing(
            config.num_experts_per_tok,
            scoring="sigmoid",
            choice_bias=loader.floats("expert_bias", count) if config.use_expert_bias else None,
            renormalize=config.norm_topk_prob,
            epsilon=1e-6,
        )
        router = Router(loader, "gate", hidden, count, routing, config.routed_scaling_factor)
        names = ExpertNames(*_MLP_NAMES)
        return MixtureOfExperts(loader, router, count, hidden, config.moe_intermediate_size, names=names)
