"""Whisper: an encoder of 30 seconds of audio, and a decoder that attends to it."""

from pathlib import Path
from typing import Literal

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count, read_settings
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import load_vocabulary
from tailrace_engine.layers.encoder import Encoder
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_engine.models import bart
from tailrace_engine.models.encoder_decoder import EncoderDecoder, LayerNormDecoderLayer, decoder_loader
from tailrace_kernels.interface import Kernels

_RATE, _WINDOW_SAMPLES, _FFT_SAMPLES, _HOP_SAMPLES = 16_000, 480_000, 400, 160
_NAMES = replace(bart.NAMES, final_norm="layer_norm", key_bias=False)


class WhisperConfig(bart.BartConfig, frozen=True, kw_only=True):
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

    def __post_init__(self) -> None:
        if self.scale_embedding:
            raise ValueError("scale_embedding must be off")
        super().__post_init__()


class WhisperEncoder:
    def __init__(
        self, loader: Loader, config: WhisperConfig, decoder_layers: list[LayerNormDecoderLayer]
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
        self._layers = Encoder(loader, config.encoder, _NAMES)

    def encode(self, samples: Tensor, cross_kv: Tensor, slots: Tensor) -> None:
        states = self.forward(samples)
        for layer in self._decoder_layers:
            layer.cross_attention.store(states, cross_kv, slots)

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


class Whisper(EncoderDecoder):
    def __init__(self, loader: Loader, config: WhisperConfig, max_positions: int | None) -> None:
        hidden, longest, sizes = config.d_model, config.max_target_positions, config.decoder
        decoder, positions = decoder_loader(loader, "model.decoder"), config.max_source_positions
        self.hidden_size, self.vocabulary_size = hidden, config.vocab_size
        self.context_limit = min(longest, max_positions or longest)
        head = "proj_out" if "proj_out.weight" in loader.files.unread else None
        self._embed_tokens, lm_head = load_vocabulary(
            decoder, "embed_tokens", head, config.vocab_size, hidden, tied=False
        )
        self._embed_positions = decoder.parameter("embed_positions.weight", longest, hidden)
        layers = [
            LayerNormDecoderLayer(decoder.at(f"layers.{n}"), sizes, _NAMES, positions, is_padded=True)
            for n in range(config.decoder_layers)
        ]
        self._final_norm = LayerNorm(decoder, "layer_norm", hidden, sizes.layer_norm_eps)
        self.audio_encoder = WhisperEncoder(loader.at("model.encoder"), config, layers)
        super().__init__(loader, layers, lm_head)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = self._embed_tokens.forward(token_ids, context)
        return x, self._embed_positions[context.batches[0].positions]

    def final_states(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._final_norm.add_forward(x, residual)


def load_whisper(folder: Path, kernels: Kernels, max_positions: int | None) -> Whisper:
    try:
        config = msgspec.convert(read_settings(folder), WhisperConfig)
    except msgspec.ValidationError as error:
        raise TailraceError(f"cannot serve the Whisper model in {folder}: {error}") from None
    return Whisper(Loader(WeightFiles(folder), kernels), config, max_positions)
