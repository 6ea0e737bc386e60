"""Whisper: an encoder of 30 seconds of audio, and a decoder that attends to it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count, read_settings
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.attention import Attention, CrossAttention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import load_vocabulary
from tailrace_engine.layers.encoder import Encoder, EncoderConfig, EncoderNames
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
from tailrace_kernels.interface import Kernels, RaggedBatch

_RATE, _WINDOW_SAMPLES, _FFT_SAMPLES, _HOP_SAMPLES = 16_000, 480_000, 400, 160
_EPSILON = 1e-5
_NAMES = EncoderNames(  # The decoder's layers use the same names.
    layers="layers",
    attention_norm="self_attn_layer_norm",
    mlp=("fc1", "fc2"),
    mlp_norm="final_layer_norm",
    final_norm="layer_norm",
    key_bias=False,
)


class WhisperConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Count = 51865
    num_mel_bins: Count = 80
    d_model: Count = 384
    encoder_layers: Count = 4
    encoder_attention_heads: Count = 6
    encoder_ffn_dim: Count = 1536
    decoder_layers: Count = 4
    decoder_attention_heads: Count = 6
    decoder_ffn_dim: Count = 1536
    max_source_positions: Literal[1500] = 1500
    max_target_positions: Count = 448
    activation_function: str = "gelu"
    scale_embedding: bool = False

    def __post_init__(self) -> None:
        if self.scale_embedding or self.d_model % self.decoder_attention_heads:
            raise ValueError("scale_embedding must be off, and decoder_attention_heads must divide d_model")
        if self.activation_function not in GELUS:
            raise ValueError(
                f"its activation is {self.activation_function!r}; supported are {', '.join(GELUS)}"
            )


class WhisperDecoderLayer:
    def __init__(self, loader: Loader, config: WhisperConfig) -> None:
        hidden, count, cross = config.d_model, config.decoder_attention_heads, loader.at("encoder_attn")
        heads = Heads(count, count, hidden // count)
        self.attention_norm = LayerNorm(loader, _NAMES.attention_norm, hidden, _EPSILON)
        self.cross_norm = LayerNorm(loader, "encoder_attn_layer_norm", hidden, _EPSILON)
        self.mlp_norm = LayerNorm(loader, _NAMES.mlp_norm, hidden, _EPSILON)
        self.qkv = QKVParallelLinear(loader, _NAMES.qkv, hidden, heads, bias=(True, False, True))
        self.attention = Attention(loader, heads)
        self.out = RowParallelLinear(loader, _NAMES.attention_out, hidden, hidden, bias=True)
        self.cross_query = ColumnParallelLinear(cross, "q_proj", hidden, hidden, bias=True)
        self.cross_kv = MergedColumnParallelLinear(  # It runs on all the audio's positions, like the encoder.
            replace(cross, sensitive=False), ("k_proj", "v_proj"), hidden, hidden, (False, True)
        )
        self.cross_attention = CrossAttention(loader, heads, config.max_source_positions)
        self.cross_out = RowParallelLinear(cross, "out_proj", hidden, hidden, bias=True)
        self.mlp = GeluMLP(
            loader, _NAMES.mlp, hidden, config.decoder_ffn_dim, GELUS[config.activation_function]
        )
        loader.finish()

    def forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv.forward(self.attention_norm.add_forward(x, residual), context)
        x = self.out.forward(self.attention.forward(qkv, context), context)
        queries = self.cross_query.forward(self.cross_norm.add_forward(x, residual), context)
        x = self.cross_out.forward(self.cross_attention.forward(queries, context), context)
        return self.mlp.forward(self.mlp_norm.add_forward(x, residual), context)


class WhisperEncoder:
    def __init__(
        self, loader: Loader, config: WhisperConfig, decoder_layers: list[WhisperDecoderLayer]
    ) -> None:
        from transformers.audio_utils import mel_filter_bank

        self.positions: int = config.max_source_positions
        self._decoder_layers = decoder_layers
        self._kernels = kernels = loader.kernels
        hidden, bins = config.d_model, config.num_mel_bins
        filters = mel_filter_bank(1 + _FFT_SAMPLES // 2, bins, 0, _RATE / 2, _RATE, "slaney", "slaney")
        self._filters = torch.tensor(filters, dtype=torch.float32, device=kernels.device)
        self._hann_window = torch.hann_window(_FFT_SAMPLES, device=kernels.device)
        self._convolutions = [
            (
                kernels.pack_sensitive(loader.take(f"{name}.weight", hidden, inputs, 3).flatten(1)),
                loader.parameter(f"{name}.bias", hidden),
            )
            for name, inputs in (("conv1", bins), ("conv2", hidden))
        ]
        self._embed_positions = loader.parameter("embed_positions.weight", self.positions, hidden)
        sizes = EncoderConfig(
            num_hidden_layers=config.encoder_layers,
            hidden_size=hidden,
            num_attention_heads=config.encoder_attention_heads,
            intermediate_size=config.encoder_ffn_dim,
            layer_norm_eps=_EPSILON,
            hidden_act=config.activation_function,
        )
        self._layers = Encoder(loader, sizes, _NAMES)

    def encode(self, samples: Tensor, cross_kv: Tensor, slots: Tensor) -> None:
        states = self.forward(samples)
        for layer in self._decoder_layers:
            layer.cross_attention.store(layer.cross_kv.forward(states, ForwardContext(())), cross_kv, slots)

    def forward(self, samples: Tensor) -> Tensor:
        """Float32 samples of one window, to `[positions, hidden]`."""
        x = self._log_mel(samples).to(self._kernels.dtype)
        for stride, convolution in enumerate(self._convolutions, 1):  # Each is a product over three frames.
            x = self._kernels.linear_gelu(self._neighbours(x, stride), *convolution, "gelu")
        return self._layers.forward(x + self._embed_positions, [len(x)])

    def _neighbours(self, x: Tensor, stride: int) -> Tensor:
        """Every `stride`th frame with the two beside it, as `[frames, channels * 3]`."""
        channels = x.shape[1]
        windows = functional.pad(x, (0, 0, 1, 1)).flatten().unfold(0, 3 * channels, stride * channels)
        columns = torch.arange(3 * channels, dtype=torch.int32, device=x.device).view(3, -1).T.flatten()
        return self._kernels.select_columns(windows, columns)

    def _log_mel(self, samples: Tensor) -> Tensor:
        """The log-mel spectrogram `[frames, bins]`, clamped to 80 dB below its peak."""
        length = _WINDOW_SAMPLES
        if samples.is_cpu:  # Padding has no power, so a CPU skips it. A GPU would plan each length anew.
            length = min(length, len(samples) + 2 * _FFT_SAMPLES)
        padded = functional.pad(samples, (0, length - len(samples)))
        spectrum = torch.stft(
            padded, _FFT_SAMPLES, _HOP_SAMPLES, window=self._hann_window, return_complex=True
        )
        power = spectrum.T[:-1].abs().square()
        if skipped := _WINDOW_SAMPLES // _HOP_SAMPLES - len(power):
            power = functional.pad(power, (0, 0, 0, skipped))
        levels = (power @ self._filters).clamp(min=1e-10).log10()
        return levels.clamp(min=levels.max() - 8) / 4 + 1


class Whisper(Model):
    generates = capturable = True

    def __init__(self, loader: Loader, config: WhisperConfig, max_positions: int | None) -> None:
        hidden, longest, decoder = config.d_model, config.max_target_positions, loader.at("model.decoder")
        # Under `w8a8`, the decoder and the LM head would cause almost half of the logits' error, though they
        # do a small part of the arithmetic. `int4` is chosen to save memory, so it rounds them too.
        decoder = replace(decoder, sensitive=loader.kernels.quantization == "w8a8")
        self.hidden_size, self.vocabulary_size = hidden, config.vocab_size
        self.context_limit = min(longest, max_positions or longest)
        head = "proj_out" if "proj_out.weight" in loader.files.unread else None
        self._embed_tokens, self._lm_head = load_vocabulary(
            decoder, "embed_tokens", head, config.vocab_size, hidden, tied=False
        )
        self._embed_positions = decoder.parameter("embed_positions.weight", longest, hidden)
        self._layers = [
            WhisperDecoderLayer(decoder.at(f"layers.{n}"), config) for n in range(config.decoder_layers)
        ]
        self._final_norm = LayerNorm(decoder, "layer_norm", hidden, _EPSILON)
        self.audio_encoder = WhisperEncoder(loader.at("model.encoder"), config, self._layers)
        self.kv_groups = loader.kv_layout.groups
        self._decode = loader.kernels.replayable(self._run_layers)
        loader.files.refuse_unused()

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        x = self._embed_tokens.forward(token_ids, context)
        residual = self._embed_positions[context.batches[0].positions]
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
        return self._final_norm.add_forward(x, residual)


def load_whisper(folder: Path, kernels: Kernels, max_positions: int | None) -> Whisper:
    try:
        config = msgspec.convert(read_settings(folder), WhisperConfig)
    except msgspec.ValidationError as error:
        raise TailraceError(f"cannot serve the Whisper model in {folder}: {error}") from None
    return Whisper(Loader(WeightFiles(folder), kernels), config, max_positions)
