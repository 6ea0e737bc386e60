"""SigLIP's vision tower, which reads one square image as a grid of patches."""

import msgspec
import torch
from torch import Tensor

from tailrace_engine.checkpoint.vision.settings import PixelSettings, SiglipConfig
from tailrace_engine.layers.encoder import Encoder, EncoderConfig, EncoderNames
from tailrace_engine.layers.loader import Loader

_NAMES = EncoderNames(
    layers="encoder.layers",
    attention_norm="layer_norm1",
    mlp=("mlp.fc1", "mlp.fc2"),
    mlp_norm="layer_norm2",
    final_norm="post_layernorm",
)


class SiglipTower:
    """`position_ids` are the patches' rows of the position embeddings, if those are not in order."""

    def __init__(
        self, loader: Loader, config: SiglipConfig, pixels: PixelSettings, position_ids: Tensor | None = None
    ) -> None:
        self._config, self._kernels = config, loader.kernels
        hidden, patch, across = config.hidden_size, config.patch_size, config.patches_across
        self._levels = torch.from_numpy(pixels.levels()).to(self._kernels.device)
        filters = loader.take("embeddings.patch_embedding.weight", hidden, 3, patch, patch)
        bias = loader.parameter("embeddings.patch_embedding.bias", hidden)
        self._patch_embedding = self._kernels.pack(filters.flatten(1)), bias
        positions = loader.take("embeddings.position_embedding.weight", across**2, hidden)
        positions = positions if position_ids is None else positions[position_ids]
        self._positions = positions.to(self._kernels.device, self._kernels.dtype)
        self._encoder = Encoder(loader, msgspec.convert(config, EncoderConfig, from_attributes=True), _NAMES)

    def forward(self, tile: Tensor) -> Tensor:
        """`[3, size, size]`, in bytes or as the processor's floats, to `[patches, hidden]`."""
        kernels, patch, across = self._kernels, self._config.patch_size, self._config.patches_across
        if tile.dtype == torch.uint8:
            tile = self._levels.gather(1, tile.flatten(1).long()).view(tile.shape)
        squares = tile.to(kernels.dtype).unfold(1, patch, patch).unfold(2, patch, patch)
        patches = squares.permute(1, 2, 0, 3, 4).reshape(across**2, -1).contiguous()
        x = kernels.linear(patches, *self._patch_embedding) + self._positions
        return self._encoder.forward(x, [across**2])

    def blank_tile(self) -> Tensor:
        size = self._config.image_size
        return torch.zeros(3, size, size, dtype=torch.uint8, device=self._kernels.device)
