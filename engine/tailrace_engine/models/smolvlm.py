"""SmolVLM: a decoder, and a SigLIP encoder that turns a tile of an image into some of its embeddings."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.model_config import Settings
from tailrace_engine.checkpoint.vision_config import ImageSettings, read_image_settings
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.encoder import Encoder, EncoderConfig, EncoderNames
from tailrace_engine.layers.linear import ColumnParallelLinear
from tailrace_engine.layers.loader import Loader

TEXT_MODEL = "model.text_model"
_NAMES = EncoderNames(
    layers="encoder.layers",
    attention_norm="layer_norm1",
    mlp=("mlp.fc1", "mlp.fc2"),
    mlp_norm="layer_norm2",
    final_norm="post_layernorm",
)


def read_images(folder: Path) -> ImageSettings | None:
    return read_image_settings(Checkpoint(folder.name, "", str(folder)))


def text_settings(images: ImageSettings, settings: Settings) -> Settings:
    """The decoder's config. Only the outer config says whether its embeddings are tied."""
    tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}
    return {"model_type": "llama"} | images.text_config | tied


class SiglipEncoder:
    """The vision tower, and the connector that merges patches into embeddings of the decoder's `width`."""

    def __init__(self, loader: Loader, settings: ImageSettings, width: int) -> None:
        self._settings, self._kernels = settings, loader.kernels
        vision, tower = settings.vision_config, loader.at("model.vision_model")
        hidden, patch, across = vision.hidden_size, vision.patch_size, vision.patches_across
        self._levels = _normalized_levels(settings.processor).to(self._kernels.device)
        filters = tower.take("embeddings.patch_embedding.weight", hidden, 3, patch, patch)
        bias = tower.parameter("embeddings.patch_embedding.bias", hidden)
        self._patch_embedding = self._kernels.pack(filters.flatten(1)), bias
        positions = tower.take("embeddings.position_embedding.weight", across**2, hidden)
        self._positions = positions[_position_ids(across)].to(self._kernels.device, self._kernels.dtype)
        self._encoder = Encoder(tower, msgspec.convert(vision, EncoderConfig, from_attributes=True), _NAMES)
        merged = hidden * settings.scale_factor**2
        self._connector = ColumnParallelLinear(
            loader, "model.connector.modality_projection.proj", merged, width
        )
        loader.finish()

    def encode(self, tile: Tensor) -> Tensor:
        """`[3, size, size]`, in bytes or as the processor's floats, to `[tile_tokens, width]`."""
        kernels, vision = self._kernels, self._settings.vision_config
        if tile.dtype == torch.uint8:
            tile = self._levels.gather(1, tile.flatten(1).long()).view(tile.shape)
        patch, across, merged = vision.patch_size, vision.patches_across, self._settings.scale_factor
        squares = tile.to(kernels.dtype).unfold(1, patch, patch).unfold(2, patch, patch)
        patches = squares.permute(1, 2, 0, 3, 4).reshape(across**2, -1).contiguous()
        x = self._encoder.forward(
            kernels.linear(patches, *self._patch_embedding) + self._positions, [across**2]
        )
        x = x.view(across // merged, merged, across // merged, -1).transpose(1, 2)
        return self._connector.forward(x.reshape(self._settings.tile_tokens, -1), ForwardContext(()))

    def profile_run(self) -> None:
        size = self._settings.vision_config.image_size
        self.encode(torch.zeros(3, size, size, dtype=torch.uint8, device=self._kernels.device))


def _normalized_levels(processor: dict[str, Any]) -> Tensor:
    """`[3, 256]`: the float that the processor makes of each byte in each channel, bit for bit."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    levels = np.tile(np.arange(256) * scale, (3, 1)).astype(np.float32)
    if processor.get("do_normalize", True):
        mean, deviation = (
            np.array(processor.get(name, 0.5), np.float32).reshape(-1, 1)
            for name in ("image_mean", "image_std")
        )
        levels = (levels - mean) / deviation
    return torch.from_numpy(levels)


def _position_ids(across: int) -> Tensor:
    """Patch `i` of a row has position `i`, or the one before where transformers' float32 rounds down."""
    fractions = torch.arange(across) * (1 / torch.tensor(across))
    along = torch.bucketize(fractions, torch.arange(1 / across, 1, 1 / across), right=True)
    return (along[:, None] * across + along).flatten()
