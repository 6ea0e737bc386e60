"""BART: a post-norm encoder and decoder of text, with learned positions."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import Embedding, VocabParallelEmbedding
from tailrace_engine.layers.encoder import Encoder, EncoderConfig, EncoderNames
from tailrace_engine.layers.linear import GELUS
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_engine.models.encoder_decoder import (
    EncoderDecoder,
    LayerNormDecoderLayer,
    decoder_loader,
    load_shared_vocabulary,
)
from tailrace_kernels.staging import upload

_POSITION_OFFSET = 2  # The first rows of a table of positions are unused.
_EPSILON = 1e-5
NAMES = EncoderNames(  # The decoder's layers use the same names.
    layers="layers", attention_norm="self_attn_layer_norm", mlp=("fc1", "fc2"), mlp_norm="final_layer_norm"
)


class BartConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Count = 50265
    max_position_embeddings: Count = 1024
    d_model: Count = 1024
    encoder_layers: Count = 12
    encoder_attention_heads: Count = 16
    encoder_ffn_dim: Count = 4096
    decoder_layers: Count = 12
    decoder_attention_heads: Count = 16
    decoder_ffn_dim: Count = 4096
    activation_function: str = "gelu"
    scale_embedding: bool = False

    def __post_init__(self) -> None:
        if self.d_model % self.decoder_attention_heads:
            raise ValueError("decoder_attention_heads must divide d_model")
        if self.activation_function not in GELUS:
            raise ValueError(
                f"its activation is {self.activation_function!r}; supported are {', '.join(GELUS)}"
            )

    @property
    def encoder(self) -> EncoderConfig:
        return EncoderConfig(
            num_hidden_layers=self.encoder_layers,
            hidden_size=self.d_model,
            num_attention_heads=self.encoder_attention_heads,
            intermediate_size=self.encoder_ffn_dim,
            layer_norm_eps=_EPSILON,
            hidden_act=self.activation_function,
        )

    @property
    def decoder(self) -> EncoderConfig:
        return replace(
            self.encoder,
            num_hidden_layers=self.decoder_layers,
            num_attention_heads=self.decoder_attention_heads,
            intermediate_size=self.decoder_ffn_dim,
        )


class BartEmbeddings:
    def __init__(self, loader: Loader, config: BartConfig, tokens: VocabParallelEmbedding) -> None:
        hidden, rows = config.d_model, config.max_position_embeddings + _POSITION_OFFSET
        self._tokens, self._scale = tokens, hidden**0.5 if config.scale_embedding else 1.0
        self._positions = Embedding(loader, "embed_positions", rows, hidden)
        self._norm = LayerNorm(loader, "layernorm_embedding", hidden, _EPSILON)

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self._tokens.forward(token_ids, ForwardContext(()), self._scale)
        return self._norm.add_forward(x, self._positions.forward(positions + _POSITION_OFFSET))


class BartEncoder:
    def __init__(
        self,
        loader: Loader,
        config: BartConfig,
        tokens: VocabParallelEmbedding,
        decoder_layers: Sequence[LayerNormDecoderLayer],
    ) -> None:
        self._embeddings, self._decoder_layers = BartEmbeddings(loader, config, tokens), decoder_layers
        self._layers = Encoder(loader, config.encoder, NAMES)

    def encode(self, token_ids: Tensor, lengths: Sequence[int], cross_kv: Tensor, slots: Tensor) -> None:
        positions = upload(np.concatenate(list(map(np.arange, lengths))), np.int32, token_ids.device)
        states = self._layers.forward(self._embeddings.forward(token_ids, positions), lengths)
        for layer in self._decoder_layers:
            layer.cross_attention.store(states, cross_kv, slots)


class Bart(EncoderDecoder):
    config_class = BartConfig

    def __init__(self, loader: Loader, config: BartConfig, max_positions: int | None) -> None:
        files, longest = loader.files, config.max_position_embeddings
        # The first checkpoints were saved without their head, and so without this prefix.
        prefix = "model." if any(name.startswith("model.") for name in files.unread) else ""
        files.unread -= {f"{prefix}encoder.version", f"{prefix}decoder.version"}
        self.hidden_size, self.vocabulary_size = config.d_model, config.vocab_size
        self.context_limit = limit = min(longest, max_positions or longest)
        decoder = decoder_loader(loader, f"{prefix}decoder")
        source, target, head = load_shared_vocabulary(decoder, prefix, config.vocab_size, config.d_model)
        self._logits_bias = None
        if "final_logits_bias" in files.unread:
            bias = loader.take("final_logits_bias", 1, config.vocab_size)
            self._logits_bias = bias.float().to(loader.kernels.device) if bias.any() else None
        self._embeddings = BartEmbeddings(decoder, config, target)
        layers = [
            LayerNormDecoderLayer(decoder.at(f"layers.{n}"), config.decoder, NAMES, limit, is_padded=False)
            for n in range(config.decoder_layers)
        ]
        self.text_encoder = BartEncoder(loader.at(f"{prefix}encoder"), config, source, layers)
        super().__init__(loader, layers, head)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = self._embeddings.forward(token_ids, context.batches[0].positions)
        return x, x  # No post-norm layer touches the residual.

    def final_states(self, x: Tensor, residual: Tensor) -> Tensor:
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        return logits if self._logits_bias is None else logits.add_(self._logits_bias)
