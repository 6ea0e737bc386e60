"""Gemma 3's vision encoder: SigLIP, and a projector that averages squares of its patches."""

import math

from torch import Tensor

from tailrace_engine.checkpoint.vision.gemma3 import Gemma3Settings
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.models.siglip import SiglipTower


class Gemma3VisionEncoder:
    """Its embeddings have the decoder's `width`, and enter it without the factor that scales text's."""

    def __init__(self, loader: Loader, settings: Gemma3Settings, width: int) -> None:
        self._kernels, vision, names = loader.kernels, settings.vision_config, loader.files.unread
        self._side = math.isqrt(settings.mm_tokens_per_image)
        self._pooled = vision.patches_across // self._side
        # transformers' versions differ in whether they save the modules `model` and `vision_model`.
        if any(name.startswith("model.vision_tower.") for name in names):
            loader = loader.at("model")
        tower, projector = loader.at("vision_tower"), loader.at("multi_modal_projector")
        if any(name.startswith(f"{tower.prefix}vision_model.") for name in names):
            tower = tower.at("vision_model")
        loader.files.skip(lambda name: name.startswith(f"{tower.prefix}head."))
        self._tower = SiglipTower(tower, vision, settings.image_processor)
        hidden, epsilon = vision.hidden_size, vision.layer_norm_eps
        self._norm = RMSNorm(projector, "mm_soft_emb_norm", hidden, epsilon, zero_centered=True)
        projection = projector.take("mm_input_projection_weight", hidden, width)
        self._projection = self._kernels.pack_sensitive(projection.T.contiguous())

    def encode(self, content: Tensor, grid: tuple[int, int]) -> Tensor:
        squares = self._tower.forward(content).view(self._side, self._pooled, self._side, self._pooled, -1)
        x = squares.float().mean(dim=(1, 3)).flatten(0, 1).to(self._kernels.dtype)
        return self._kernels.linear(self._norm.forward(x), self._projection)

    def profile_run(self, max_tokens: int) -> None:
        self.encode(self._tower.blank_tile(), (0, 0))
