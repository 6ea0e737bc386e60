"""T5, in its first form and as v1.1, Flan-T5 and mT5. Attention has a learned bias for each distance."""

import math
from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.layers.attention import Attention, CrossAttention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import VocabParallelEmbedding
from tailrace_engine.layers.encoder import EncoderStack
from tailrace_engine.layers.linear import (
    GELUS,
    MLP,
    ColumnParallelLinear,
    GatedMLP,
    Heads,
    QKVParallelLinear,
    RowParallelLinear,
)
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.models.encoder_decoder import (
    CrossAttentionBlock,
    EncoderDecoder,
    decoder_loader,
    load_shared_vocabulary,
)
from tailrace_kernels.interface import Activation

DEFAULT_CONTEXT = 8192
"""T5 has no limit of its own, but a prompt is encoded in one step, whose time grows with its square."""

_ACTIVATIONS: dict[str, Activation] = {**GELUS, "relu": "relu", "silu": "silu", "swish": "silu"}
_UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"  # in old checkpoints


class T5Config(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Count = 32128
    d_model: Count = 512
    d_kv: Count = 64
    d_ff: Count = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    relative_attention_num_buckets: Count = 32
    relative_attention_max_distance: Count = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    tie_word_embeddings: bool | None = None
    scale_decoder_outputs: bool | None = None

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise ValueError(
                f"its activation is {self.activation!r}; supported are {', '.join(_ACTIVATIONS)}"
            )
        if not 4 <= self.relative_attention_num_buckets < 2 * self.relative_attention_max_distance:
            raise ValueError("relative_attention_num_buckets must be from 4 to under twice the max distance")

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_heads, self.d_kv)

    @property
    def activation(self) -> str:
        name = self.feed_forward_proj
        return self.dense_act_fn or ("gelu_new" if name == "gated-gelu" else name.removeprefix("gated-"))

    @property
    def scales_outputs(self) -> bool:
        """The first T5 does. transformers used to tell it from v1.1 by its tied embeddings."""
        stated = self.scale_decoder_outputs
        return self.tie_word_embeddings is not False if stated is None else stated


class MT5Config(T5Config, frozen=True, kw_only=True):
    vocab_size: Count = 250112
    d_ff: Count = 1024
    num_layers: Count = 8
    num_heads: Count = 6
    feed_forward_proj: str = "gated-gelu"

    @property
    def scales_outputs(self) -> bool:
        return False


def load_position_bias(loader: Loader, config: T5Config, *, causal: bool) -> Tensor:
    """A stack's bias in the form that `Kernels.attention` takes. Its first layer stores it, by bucket.

    Half of a direction's buckets hold one distance each, and the others widen geometrically.
    """
    count, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    name = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    by_bucket = loader.take(name, count, config.num_heads).float()
    offsets, each_way = torch.arange(-reach, reach + 1), count if causal else count // 2
    distances, exact = offsets.abs(), each_way // 2
    # This is float32, as it was in training, so that a distance on a boundary falls on the same side.
    growth = (distances.clamp(min=exact) / exact).log() / math.log(reach / exact) * (each_way - exact)
    buckets = torch.minimum(distances, exact + growth.long()).clamp(max=each_way - 1)
    if not causal:
        buckets += each_way * (offsets > 0)
    return by_bucket[buckets].T.contiguous().to(loader.kernels.device)


class T5MLP:
    """The first T5's MLP, which has no gate."""

    def __init__(self, loader: Loader, hidden: int, inner: int, activation: Activation) -> None:
        self._kernels, self._activation = loader.kernels, activation
        self._up = ColumnParallelLinear(loader, "wi", hidden, inner)
        self._down = RowParallelLinear(loader, "wo", inner, hidden)

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        x = self._up.norm_forward(x, residual, norm, context)
        return self._down.forward(self._kernels.activate(x, self._activation), context)


class T5Layer:
    """The parts that both stacks' layers have. The MLP is sublayer number `mlp_at`."""

    def __init__(self, loader: Loader, config: T5Config, mlp_at: int) -> None:
        hidden, heads, activation = config.d_model, config.heads, _ACTIVATIONS[config.activation]
        self.norms = [
            RMSNorm(loader, f"layer.{n}.layer_norm", hidden, config.layer_norm_epsilon)
            for n in range(mlp_at + 1)
        ]
        attention, mlp = loader.at("layer.0.SelfAttention"), loader.at(f"layer.{mlp_at}.DenseReluDense")
        self.qkv = QKVParallelLinear(attention, ("q", "k", "v"), hidden, heads)
        self.out = RowParallelLinear(attention, "o", heads.width, hidden)
        self.mlp: MLP
        if config.feed_forward_proj.startswith("gated-"):
            self.mlp = GatedMLP(mlp, hidden, config.d_ff, False, activation, ("wi_0", "wi_1", "wo"))
        else:
            self.mlp = T5MLP(mlp, hidden, config.d_ff, activation)
        loader.finish()


class T5DecoderLayer(T5Layer):
    def __init__(self, loader: Loader, config: T5Config, bias: Tensor, positions: int) -> None:
        hidden, heads = config.d_model, config.heads
        self._attention = Attention(loader, heads, scale=1.0, position_bias=bias)
        cross = CrossAttention(loader, heads, positions, scale=1.0, is_padded=False)
        self.cross_attention = CrossAttentionBlock(
            loader.at("layer.1.EncDecAttention"), ("q", "k", "v", "o"), [False] * 4, hidden, heads, cross
        )
        super().__init__(loader, config, mlp_at=2)

    def forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv.norm_forward(x, residual, self.norms[0], context)
        x = self.out.forward(self._attention.forward(qkv, context), context)
        x = self.cross_attention.forward(self.norms[1].add_forward(x, residual), context)
        return self.mlp.norm_forward(x, residual, self.norms[2], context)


class T5Encoder(EncoderStack):
    def __init__(
        self,
        loader: Loader,
        config: T5Config,
        tokens: VocabParallelEmbedding,
        decoder_layers: Sequence[T5DecoderLayer],
    ) -> None:
        super().__init__(loader.kernels, config.heads, is_pre_norm=True)
        self._tokens, self._decoder_layers = tokens, decoder_layers
        self._bias = load_position_bias(loader, config, causal=False)
        self._layers = [T5Layer(loader.at(f"block.{n}"), config, mlp_at=1) for n in range(config.num_layers)]
        self._final_norm = RMSNorm(loader, "final_layer_norm", config.d_model, config.layer_norm_epsilon)

    def encode(self, token_ids: Tensor, lengths: Sequence[int], cross_kv: Tensor, slots: Tensor) -> None:
        states = self.forward(self._tokens.forward(token_ids, ForwardContext(())), lengths)
        for layer in self._decoder_layers:
            layer.cross_attention.store(states, cross_kv, slots)

    def run_layers(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        assert residual is not None
        for layer in self._layers:
            qkv = layer.qkv.norm_forward(x, residual, layer.norms[0], context)
            x = layer.out.forward(self.attend(qkv, context, 1.0, self._bias), context)
            x = layer.mlp.norm_forward(x, residual, layer.norms[1], context)
        return self._final_norm.add_forward(x, residual)


class T5(EncoderDecoder):
    config_class = T5Config

    def __init__(self, loader: Loader, config: T5Config, max_positions: int | None) -> None:
        if loader.kernels.dtype is torch.float16:
            raise TailraceError("T5's activations overflow float16: use --dtype bfloat16 or float32")
        hidden, decoder = config.d_model, decoder_loader(loader, "decoder")
        self.hidden_size, self.vocabulary_size = hidden, config.vocab_size
        self.context_limit = max_positions or DEFAULT_CONTEXT
        self._kernels, self._scales_outputs = loader.kernels, config.scales_outputs
        loader.files.unread.discard(_UNUSED_BIAS)
        source, self._embed_tokens, head = load_shared_vocabulary(decoder, "", config.vocab_size, hidden)
        bias = load_position_bias(decoder, config, causal=True)
        layers = [
            T5DecoderLayer(decoder.at(f"block.{n}"), config, bias, self.context_limit)
            for n in range(config.num_decoder_layers or config.num_layers)
        ]
        self._final_norm = RMSNorm(decoder, "final_layer_norm", hidden, config.layer_norm_epsilon)
        self.text_encoder = T5Encoder(loader.at("encoder"), config, source, layers)
        super().__init__(loader, layers, head)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = self._embed_tokens.forward(token_ids, context)
        return x, torch.zeros_like(x)

    def final_states(self, x: Tensor, residual: Tensor) -> Tensor:
        x = self._final_norm.add_forward(x, residual)
        return self._kernels.scale(x, self.hidden_size**-0.5) if self._scales_outputs else x


class MT5(T5):
    config_class = MT5Config
