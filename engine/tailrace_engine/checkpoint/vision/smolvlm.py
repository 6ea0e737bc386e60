"""SmolVLM cuts an image into square tiles, and its tower reads each tile alone."""

from typing import Any, ClassVar

import msgspec

from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.checkpoint.vision.settings import PixelSettings, SiglipConfig, VisionSettings


class _TowerConfig(SiglipConfig, frozen=True):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class SmolVLMSettings(VisionSettings, frozen=True, kw_only=True):
    tower_prefixes: ClassVar[tuple[str, ...]] = "model.vision_model.", "model.connector."
    text_module: ClassVar[str] = "model.text_model"

    vision_config: _TowerConfig
    text_config: dict[str, Any]
    image_processor: dict[str, Any]
    image_token_id: int = 128257
    scale_factor: Count = 2  # a square of so many patches across becomes one token

    def __post_init__(self) -> None:
        across, size = self.vision_config.patches_across, self.vision_config.image_size
        if not across or across % self.scale_factor:
            raise ValueError(f"scale_factor, {self.scale_factor}, does not divide a tile's {across} patches")
        if (found := self.image_processor.get("max_image_size")) != {"longest_edge": size}:
            raise ValueError(
                f"the encoder reads tiles of {size} pixels, but max_image_size in preprocessor_config.json "
                f"is {found}"
            )

    @property
    def pixels(self) -> PixelSettings:
        return msgspec.convert(self.image_processor, PixelSettings)

    @property
    def tile_tokens(self) -> int:
        return (self.vision_config.patches_across // self.scale_factor) ** 2

    def text_settings(self, settings: Settings) -> Settings:
        """Only the outer config says whether the embeddings are tied."""
        tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}
        return {"model_type": "llama"} | self.text_config | tied
