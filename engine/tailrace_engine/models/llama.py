"""Llama: pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU MLP."""

from typing import Any

from torch import Tensor

from tailrace_engine.checkpoint.model_config import Epsilon, Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import MLP, QKV, GatedMLP, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import RopeParameters, RotaryEmbedding, read_rope_parameters
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import DecoderConfig, require
from tailrace_kernels.interface import HeadNorms


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    rope_parameters: RopeParameters
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, hidden_act=("silu", "swish"), rope_interleaved=(False,))
        return settings | {"rope_parameters": read_rope_parameters(settings)}

    @property
    def context_limit(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.yarn_context)

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    def window(self, layer: int) -> int:
        """The size of a layer's sliding window, or 0 if it sees the whole context."""
        return 0


class LlamaLayer:
    def __init__(self, loader: Loader, config: LlamaConfig, rotary: RotaryEmbedding, number: int) -> None:
        hidden, heads, self_attn = config.hidden_size, config.heads, loader.at("self_attn")
        self.attention_norm = RMSNorm(loader, "input_layernorm", hidden, config.rms_norm_eps)
        self.mlp_norm = RMSNorm(loader, "post_attention_layernorm", hidden, config.rms_norm_eps)
        head_norms, sinks = self.head_norms(self_attn, config), self.sinks(self_attn, config)
        self.qkv = QKVParallelLinear(self_attn, QKV, hidden, heads, config.qkv_bias)
        self.attention = Attention(self_attn, heads, rotary, config.window(number), head_norms, sinks=sinks)
        self.out = RowParallelLinear(self_attn, "o_proj", heads.width, hidden, config.attention_bias)
        self.mlp = self.build_mlp(loader, config, number)

    def build_mlp(self, loader: Loader, config: Any, number: int) -> MLP:
        return GatedMLP(loader.at("mlp"), config.hidden_size, config.intermediate_size, config.mlp_bias)

    def sinks(self, loader: Loader, config: LlamaConfig) -> Tensor | None:
        return None

    def head_norms(self, loader: Loader, config: LlamaConfig) -> HeadNorms | None:
        return None

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv.norm_forward(x, residual, self.attention_norm, context)
        return self.attention.forward(qkv, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.out.forward(x, context)
        return self.mlp.norm_forward(x, residual, self.mlp_norm, context)


class Llama(Decoder):
    config_class, layer_class = LlamaConfig, LlamaLayer
    body_name, embedding_name = "model", "embed_tokens"

    def build(self, loader: Loader, config: LlamaConfig) -> None:
        rope, device = config.rope_parameters, loader.kernels.device
        rotary = RotaryEmbedding(rope, config.heads.size, self.context_limit, device)
        self.final_norm = RMSNorm(loader, "norm", config.hidden_size, config.rms_norm_eps)
        self.build_layers(loader, "layers", lambda at, number: self.layer_class(at, config, rotary, number))
