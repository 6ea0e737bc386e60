"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.errors import TailraceError
from tailrace_engine.models.conditions import Conditions
from tailrace_engine.models.decoder_config import Count, read_settings
from tailrace_engine.models.decoder_weights import refuse_unused
from tailrace_engine.models.encoder import GELUS, Encoder, EncoderConfig, EncoderNames, Projection
from tailrace_engine.models.model import Model
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_kernels.interface import Kernels, LayerNorm, RaggedBatch

_RATE, _WINDOW_SAMPLES, _FFT_SAMPLES, _HOP_SAMPLES = 16_000, 480_000, 400, 160
_EPSILON = 1e-5
_ENCODER_NAMES = EncoderNames(
    layers="model.encoder.layers",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    attention_out="self_attn.out_proj",
    attention_norm="self_attn_layer_norm",
    up="fc1",
    down="fc2",
    mlp_norm="final_layer_norm",
    final_norm="model.encoder.layer_norm",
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

    @property
    def head_size(self) -> int:
        """Of the decoder."""
        return self.d_model // self.decoder_attention_heads


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: LayerNorm
    qkv: Projection
    attention_out: Projection
    cross_norm: LayerNorm
    cross_query: Projection
    cross_kv: Projection
    cross_out: Projection
    mlp_norm: LayerNorm
    up: Projection
    down: Projection


class SoundEncoder:
    """`to_kv` has each decoder layer's product from the encoder's states to keys and values."""

    def __init__(
        self, config: WhisperConfig, to_kv: list[Projection], files: WeightFiles, kernels: Kernels
    ) -> None:
        from transformers.audio_utils import mel_filter_bank

        self.window_positions = config.max_source_positions
        self._to_kv, self._head_size = to_kv, config.head_size
        self._kernels, hidden, bins = kernels, config.d_model, config.num_mel_bins
        filters = mel_filter_bank(1 + _FFT_SAMPLES // 2, bins, 0, _RATE / 2, _RATE, "slaney", "slaney")
        self._filters = torch.tensor(filters, dtype=torch.float32, device=kernels.device)
        self._taper = torch.hann_window(_FFT_SAMPLES, device=kernels.device)
        self._convolutions = [
            (
                kernels.pack(files.take(f"model.encoder.{name}.weight", hidden, inputs, 3).flatten(1)),
                files.vector(kernels, f"model.encoder.{name}.bias", hidden),
            )
            for name, inputs in (("conv1", bins), ("conv2", hidden))
        ]
        positions = files.take("model.encoder.embed_positions.weight", config.max_source_positions, hidden)
        self._positions = positions.to(kernels.device, kernels.dtype)
        sizes = EncoderConfig(
            layers=config.encoder_layers,
            hidden_size=hidden,
            heads=config.encoder_attention_heads,
            intermediate_size=config.encoder_ffn_dim,
            epsilon=_EPSILON,
            activation=config.activation_function,
        )
        self._layers = Encoder(sizes, _ENCODER_NAMES, files, kernels)

    def encode(self, samples: Tensor, cross_kv: Tensor, slots: Tensor) -> None:
        """Write each decoder layer's keys and values for one window to `slots`."""
        kernels, states = self._kernels, self.forward(samples)
        for to_kv, layer_kv in zip(self._to_kv, cross_kv.unbind(), strict=True):
            kernels.store_kv(kernels.linear(states, *to_kv), self._head_size, layer_kv, slots)

    def forward(self, samples: Tensor) -> Tensor:
        """Float32 samples of one window, to `[positions, hidden]`."""
        x = self._log_mel(samples).to(self._kernels.dtype)
        for stride, convolution in enumerate(self._convolutions, 1):  # each as a product over three frames
            neighbours = functional.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)
            x = self._kernels.linear_gelu(neighbours, *convolution, "gelu")
        return self._layers.forward(x + self._positions, [len(x)])

    def _log_mel(self, samples: Tensor) -> Tensor:
        """`[frames, bins]`, over the 80 dB below the window's peak."""
        padded = functional.pad(samples, (0, _WINDOW_SAMPLES - len(samples)))
        spectrum = torch.stft(padded, _FFT_SAMPLES, _HOP_SAMPLES, window=self._taper, return_complex=True)
        levels = (spectrum.T[:-1].abs().square() @ self._filters).clamp(min=1e-10).log10()
        return levels.clamp(min=levels.max() - 8) / 4 + 1


class Whisper(Model):
    generates = capturable = True

    def __init__(
        self, config: WhisperConfig, files: WeightFiles, kernels: Kernels, max_positions: int | None
    ) -> None:
        self._config, self._kernels = config, kernels
        self.hidden_size, self.vocabulary_size = config.d_model, config.vocab_size
        self.context_limit = min(config.max_target_positions, max_positions or config.max_target_positions)
        self._head_size = config.head_size
        self.kv_bytes_per_token = self.allocate_kv(1).nbytes // kernels.block_size
        table = files.take("model.decoder.embed_tokens.weight", config.vocab_size, config.d_model)
        self._embedding = self._output = kernels.pack(table)
        if "proj_out.weight" in files.unread:
            self._output = files.pack(kernels, config.d_model, {"proj_out": config.vocab_size})
        shape = config.max_target_positions, config.d_model
        positions = files.take("model.decoder.embed_positions.weight", *shape)
        self._positions = positions.to(kernels.device, kernels.dtype)
        self._layers = [self._load_layer(files, n) for n in range(config.decoder_layers)]
        self._final_norm = files.layer_norm(kernels, "model.decoder.layer_norm", config.d_model, _EPSILON)
        self.sound_encoder = SoundEncoder(config, [layer.cross_kv for layer in self._layers], files, kernels)
        refuse_unused(files)

    def allocate_kv(self, blocks: int) -> Tensor:
        """For the decoder's own keys and values, or for those that it has of windows."""
        layers, heads = self._config.decoder_layers, self._config.decoder_attention_heads
        return self._kernels.allocate_kv(layers, blocks, heads, self._head_size)

    def forward(
        self,
        token_ids: Tensor,
        batch: RaggedBatch,
        kv: Tensor,
        wanted: Tensor,
        conditions: Conditions | None = None,
    ) -> Tensor:
        kernels, scale = self._kernels, self._head_size**-0.5
        # A step that is only timed has no sound, and attends to its own tokens twice.
        cross = conditions and conditions.cross_attention
        cross_kv, cross_batch = (cross.kv, cross.batch_for(batch)) if cross else (kv, batch)
        x, residual = kernels.embed(token_ids, self._embedding), self._positions[batch.positions]
        for layer, layer_kv, heard in zip(self._layers, kv.unbind(), cross_kv.unbind(), strict=True):
            x = kernels.linear(kernels.add_layer_norm(x, residual, layer.attention_norm), *layer.qkv)
            queries = kernels.store_kv(x, self._head_size, layer_kv, batch.slots)
            x = kernels.linear(kernels.attention(queries, layer_kv, batch, scale), *layer.attention_out)
            x = kernels.linear(kernels.add_layer_norm(x, residual, layer.cross_norm), *layer.cross_query)
            x = kernels.attention(x.view(queries.shape), heard, cross_batch, scale, causal=False)
            x = kernels.add_layer_norm(kernels.linear(x, *layer.cross_out), residual, layer.mlp_norm)
            x = kernels.linear_gelu(x, *layer.up, GELUS[self._config.activation_function])
            x = kernels.linear(x, *layer.down)
        return kernels.add_layer_norm(x, residual, self._final_norm).index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.logits(hidden, self._output)

    def _load_layer(self, files: WeightFiles, number: int) -> _Layer:
        kernels, at = self._kernels, f"model.decoder.layers.{number}"
        hidden, inner = self.hidden_size, self._config.decoder_ffn_dim
        no_bias = torch.zeros(hidden, device=kernels.device, dtype=kernels.dtype)

        def stack(*modules: str, inputs: int = hidden, outputs: int = hidden) -> Projection:
            names = [f"{at}.{module}" for module in modules]
            biases = [
                no_bias if name.endswith("k_proj") else files.vector(kernels, f"{name}.bias", outputs)
                for name in names
            ]
            return files.pack(kernels, inputs, dict.fromkeys(names, outputs)), torch.cat(biases)

        def norm(module: str) -> LayerNorm:
            return files.layer_norm(kernels, f"{at}.{module}", hidden, _EPSILON)

        return _Layer(
            attention_norm=norm("self_attn_layer_norm"),
            qkv=stack("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            attention_out=stack("self_attn.out_proj"),
            cross_norm=norm("encoder_attn_layer_norm"),
            cross_query=stack("encoder_attn.q_proj"),
            cross_kv=stack("encoder_attn.k_proj", "encoder_attn.v_proj"),
            cross_out=stack("encoder_attn.out_proj"),
            mlp_norm=norm("final_layer_norm"),
            up=stack("fc1", outputs=inner),
            down=stack("fc2", inputs=inner),
        )


def load_whisper(folder: Path, kernels: Kernels, max_positions: int | None) -> Whisper:
    try:
        config = msgspec.convert(read_settings(folder), WhisperConfig)
    except msgspec.ValidationError as error:
        raise TailraceError(f"cannot serve the Whisper model in {folder}: {error}") from None
    return Whisper(config, WeightFiles(folder), kernels, max_positions)
