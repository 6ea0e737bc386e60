"""Gemma 3: mostly windowed attention with normalized heads, and a norm before and after each sublayer."""

from functools import cache
from typing import Any, ClassVar, Literal, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, Epsilon, Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import embedding_scale
from tailrace_engine.layers.linear import GELUS, QKV, GatedMLP, Heads, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import Positive, RopeParameters, RotaryEmbedding, read_rope_parameters
from tailrace_engine.models.decoder import Decoder, DecoderLayer
from tailrace_engine.models.decoder_config import DecoderConfig, check_layer_types, require
from tailrace_kernels.interface import Activation, HeadNorms
from tailrace_kernels.staging import upload

LayerType = Literal["full_attention", "sliding_attention"]

_VISION = "vision_tower", "multi_modal_projector", "embed_vision", "vision_embedder"
_TOWERS = *_VISION, "audio_tower", "embed_audio"


class Gemma3Config(DecoderConfig, frozen=True, kw_only=True):
    zero_centered_norms: ClassVar[bool] = True

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    rope_parameters: dict[LayerType, RopeParameters]
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256.0
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6  # Without `layer_types`, the last of each run of so many is full.
    layer_types: list[LayerType] | None = None
    final_logit_softcapping: Positive | None = None

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """transformers 4 wrote `rope_theta` and `rope_scaling` for the full layers alone."""
        require(settings, hidden_activation=(*GELUS, "silu"), attn_logit_softcapping=(None,))
        given = settings.get("rope_parameters", {})
        given = msgspec.convert(given, dict[LayerType, dict[str, Any] | None])
        thetas = settings.get("rope_theta", 1e6), settings.get("rope_local_base_freq", 1e4)
        scalings: tuple[Settings, ...] = settings.get("rope_scaling", {}), {}
        longest = {"max_position_embeddings": settings.get("max_position_embeddings", 131072)}
        ropes = {
            kind: read_rope_parameters(
                longest | {"rope_parameters": (given.get(kind) or {}) | scaling}, theta
            )
            for kind, theta, scaling in zip(get_args(LayerType), thetas, scalings, strict=True)
        }
        return settings | {"rope_parameters": ropes}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_types(self.layer_types, self.num_hidden_layers)

    @property
    def activation(self) -> Activation:
        return GELUS.get(self.hidden_activation, "silu")

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types:
            return self.layer_types[layer]
        return "sliding_attention" if (layer + 1) % self.sliding_window_pattern else "full_attention"

    def window(self, layer: int) -> int:
        return self.sliding_window if self.layer_type(layer) == "sliding_attention" else 0

    def layer_heads(self, layer: int) -> Heads:
        return self.heads

    def norm(self, loader: Loader, name: str, size: int = 0) -> RMSNorm:
        return RMSNorm(loader, name, size or self.hidden_size, self.rms_norm_eps, self.zero_centered_norms)


class Gemma3Layer:
    def __init__(self, loader: Loader, config: Gemma3Config, rotary: RotaryEmbedding, number: int) -> None:
        hidden, heads, self_attn = config.hidden_size, config.heads, loader.at("self_attn")
        self.attention_norm = config.norm(loader, "input_layernorm")
        self.post_attention_norm = config.norm(loader, "post_attention_layernorm")
        self.mlp_norm = config.norm(loader, "pre_feedforward_layernorm")
        self.post_mlp_norm = config.norm(loader, "post_feedforward_layernorm")
        query, key = (config.norm(self_attn, name, heads.size).weight for name in ("q_norm", "k_norm"))
        head_norms, scale = HeadNorms(query, key, config.rms_norm_eps), config.query_pre_attn_scalar**-0.5
        self.qkv = QKVParallelLinear(self_attn, QKV, hidden, heads, config.attention_bias)
        self.attention = Attention(self_attn, heads, rotary, config.window(number), head_norms, scale=scale)
        self.out = RowParallelLinear(self_attn, "o_proj", heads.width, hidden, config.attention_bias)
        self.mlp = GatedMLP(loader.at("mlp"), hidden, config.intermediate_size, activation=config.activation)

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv.norm_forward(x, residual, self.attention_norm, context)
        lookahead = context.token_inputs[0] if context.token_inputs else None
        return self.attention.forward(qkv, context, lookahead)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.post_attention_norm.forward(self.out.forward(x, context))
        return self.post_mlp_norm.forward(self.mlp.norm_forward(x, residual, self.mlp_norm, context))


def _lookahead(images: list[range], tokens: int, device: torch.device) -> Tensor:
    """For each of a step's tokens, how many later ones are in its image."""
    if not images:  # A CUDA graph can hold this, but not an upload.
        return torch.zeros(tokens, dtype=torch.int32, device=device)
    counts = np.zeros(tokens, np.int32)
    for image in images:
        counts[image.start : image.stop] = np.arange(len(image))[::-1]
    return upload(counts, np.int32, device)


class Gemma3(Decoder):
    config_class: ClassVar[type[DecoderConfig]] = Gemma3Config
    body_name, embedding_name = "model", "embed_tokens"
    unserved = tuple(f"{outer}{tower}." for outer in ("", "model.") for tower in _TOWERS)

    def build(self, loader: Loader, config: Gemma3Config) -> None:
        @cache
        def rotary(kind: LayerType, head_size: int) -> RotaryEmbedding:
            rope = config.rope_parameters[kind]
            return RotaryEmbedding(rope, head_size, self.context_limit, self.kernels.device)

        def make(at: Loader, number: int) -> DecoderLayer:
            table = rotary(config.layer_type(number), config.layer_heads(number).size)
            return self.make_layer(at, config, table, number)

        self._embedding_scale = embedding_scale(loader, config.hidden_size)
        self._softcap, self.final_norm = config.final_logit_softcapping, config.norm(loader, "norm")
        self.build_layers(loader, "layers", make)

    def make_layer(self, loader: Loader, config: Any, rotary: RotaryEmbedding, number: int) -> DecoderLayer:
        return Gemma3Layer(loader, config, rotary, number)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = self.embed_tokens.forward(token_ids, context, self._embedding_scale)
        return x, torch.zeros_like(x)

    def run_layers(
        self, x: Tensor, residual: Tensor, context: ForwardContext, wanted: Tensor | None
    ) -> Tensor:
        if self.bidirectional_tokens:  # Steps without an image have a lookahead too, so all share one kernel.
            context.token_inputs = [_lookahead(context.bidirectional, len(x), x.device)]
        return super().run_layers(x, residual, context, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, kernels, cap = super().logits(hidden), self.kernels, self._softcap
        return kernels.scale(kernels.activate(kernels.scale(logits, 1 / cap), "tanh"), cap) if cap else logits
