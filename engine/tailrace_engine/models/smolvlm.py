"""SmolVLM's vision encoder, which turns a tile of an image into some of the decoder's embeddings."""

import torch
from torch import Tensor

from tailrace_engine.checkpoint.vision.smolvlm import SmolVLMSettings
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import ColumnParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models.siglip import SiglipTower


class SiglipEncoder:
    """The vision tower, and the connector that merges patches into embeddings of the decoder's `width`."""

    def __init__(self, loader: Loader, settings: SmolVLMSettings, width: int) -> None:
        self._settings, vision = settings, settings.vision_config
        position_ids = _position_ids(vision.patches_across)
        self._tower = SiglipTower(loader.at("model.vision_model"), vision, settings.pixels, position_ids)
        merged = vision.hidden_size * settings.scale_factor**2
        self._connector = ColumnParallelLinear(
            loader, "model.connector.modality_projection.proj", merged, width
        )
        loader.finish()

    def encode(self, content: Tensor, grid: tuple[int, int]) -> Tensor:
        across, merged = self._settings.vision_config.patches_across, self._settings.scale_factor
        x = self._tower.forward(content).view(across // merged, merged, across // merged, -1).transpose(1, 2)
        return self._connector.forward(x.reshape(self._settings.tile_tokens, -1), ForwardContext(()))

    def profile_run(self, max_tokens: int) -> None:
        self.encode(self._tower.blank_tile(), (0, 0))


def _position_ids(across: int) -> Tensor:
    """Patch `i` of a row has position `i`, or the one before where transformers' float32 rounds down."""
    fractions = torch.arange(across) * (1 / torch.tensor(across))
    along = torch.bucketize(fractions, torch.arange(1 / across, 1, 1 / across), right=True)
    return (along[:, None] * across + along).flatten()
