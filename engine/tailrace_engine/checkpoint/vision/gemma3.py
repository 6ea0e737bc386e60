"""Gemma 3 resizes an image, and any crops of it, to squares that its tower reads one by one."""

import math
from typing import ClassVar

from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.checkpoint.vision.settings import PixelSettings, SiglipConfig, VisionSettings


class _ImageProcessor(PixelSettings, frozen=True, kw_only=True):
    size: dict[str, int | None] | None = None


class Gemma3Settings(VisionSettings, frozen=True, kw_only=True):
    tower_prefixes: ClassVar[tuple[str, ...]] = tuple(
        f"{outer}{name}." for outer in ("", "model.") for name in ("vision_tower", "multi_modal_projector")
    )

    vision_config: SiglipConfig
    image_processor: _ImageProcessor
    image_token_index: int = 262144
    mm_tokens_per_image: Count = 256

    def __post_init__(self) -> None:
        across, side = self.vision_config.patches_across, math.isqrt(self.mm_tokens_per_image)
        if side**2 != self.mm_tokens_per_image or not across or across % side:
            raise ValueError(
                f"mm_tokens_per_image, {self.mm_tokens_per_image}, is no square whose side divides an "
                f"image's {across} patches"
            )
        size, found = self.vision_config.image_size, self.image_processor.size or {}
        if (found.get("height", 224), found.get("width", 224)) != (size, size):
            raise ValueError(f"the tower reads squares of {size} pixels, but the processor's size is {found}")

    @property
    def bidirectional_tokens(self) -> int:
        return self.mm_tokens_per_image
