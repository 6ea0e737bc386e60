"""Qwen's towers read an image, or a group of a video's frames, at nearly its own resolution."""

from typing import Any, ClassVar

import msgspec

from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.checkpoint.vision.settings import Levels, PixelSettings, VisionSettings

MOST_IMAGE_TOKENS = 16384  # Every published checkpoint's processor allows so many.
_CPU_MULTIPLY_ADDS = 6.5e12  # The tower reads an image in one step, which must end well within its timeout.


class QwenProcessor(PixelSettings, frozen=True, kw_only=True):
    """The image processor of every generation."""

    default_pixels: ClassVar[tuple[int, int]] = 56 * 56, 1280 * 28 * 28

    resample: int = 3
    image_mean: Levels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Levels = (0.26862954, 0.26130258, 0.27577711)
    patch_size: Count = 14
    temporal_patch_size: Count = 2  # frames in a group
    merge_size: Count = 2  # a square of so many patches across becomes one token
    size: dict[str, Count | None] | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    @property
    def pixel_range(self) -> tuple[int, int]:
        """The least and the most pixels after resizing, which `size` calls edges."""
        size, (least, most) = self.size or {}, self.default_pixels
        return (
            self.min_pixels or size.get("shortest_edge") or size.get("min_pixels") or least,
            self.max_pixels or size.get("longest_edge") or size.get("max_pixels") or most,
        )

    @property
    def patch_shape(self) -> tuple[int, int, int]:
        return self.patch_size, self.temporal_patch_size, self.merge_size


class Qwen2VideoProcessor(QwenProcessor, frozen=True, kw_only=True):
    default_pixels: ClassVar[tuple[int, int]] = 128 * 28 * 28, 768 * 28 * 28

    cap_pixels_per_frame: bool = False
    max_video_tokens: Count = 128000


class _Qwen3VideoProcessor(Qwen2VideoProcessor, frozen=True, kw_only=True):
    default_pixels: ClassVar[tuple[int, int]] = 128 * 32 * 32, 768 * 32 * 32

    image_mean: Levels = 0.5
    image_std: Levels = 0.5
    patch_size: Count = 16
    max_video_tokens: Count = 768


class _TowerSize(msgspec.Struct, frozen=True):
    depth: Count | None = None
    embed_dim: Count | None = None  # Qwen2-VL's name for the tower's width
    hidden_size: Count | None = None


class QwenVLSettings(VisionSettings, frozen=True, kw_only=True):
    """Qwen2-VL and Qwen2.5-VL. A tower reads its own sizes from `vision_config`."""

    tower_prefixes: ClassVar[tuple[str, ...]] = "visual.", "model.visual.", "model.language_model.visual."
    default_patch_size: ClassVar[int] = 14

    vision_config: dict[str, Any]
    image_processor: QwenProcessor
    video_processor: Qwen2VideoProcessor
    image_token_id: int = 151655
    video_token_id: int = 151656

    def __post_init__(self) -> None:
        defaults = {"patch_size": self.default_patch_size, "temporal_patch_size": 2, "spatial_merge_size": 2}
        tower = tuple(self.vision_config.get(name, default) for name, default in defaults.items())
        for processor in self.image_processor, self.video_processor:
            if processor.patch_shape != tower:
                raise ValueError(
                    f"the tower's {', '.join(defaults)} are {tower}, but a processor's are "
                    f"{processor.patch_shape}"
                )
        if not isinstance(rate := self.tokens_per_second, int | float) or not 0 < rate <= 1000:
            raise ValueError(f"tokens_per_second is {rate!r}, and must be above 0 and at most 1000")
        msgspec.convert(self.vision_config, _TowerSize)

    @property
    def cpu_image_tokens(self) -> int:
        """The largest image for a CPU. A block's matrices hold about `12 * width**2` weights."""
        size = msgspec.convert(self.vision_config, _TowerSize)
        depth, width = size.depth or 32, size.embed_dim or size.hidden_size or 1280
        for tokens in MOST_IMAGE_TOKENS, 8192, 4096, 2048:
            patches = tokens * self.image_processor.merge_size**2
            if depth * patches * width * (12 * width + 2 * patches) <= _CPU_MULTIPLY_ADDS:
                return tokens
        return 1280

    @property
    def tokens_per_second(self) -> Any:
        """So many of Qwen2.5-VL's positions pass in a second of video."""
        return self.vision_config.get("tokens_per_second", 4)


class Qwen3VLSettings(QwenVLSettings, frozen=True, kw_only=True):
    default_patch_size: ClassVar[int] = 16

    video_processor: _Qwen3VideoProcessor


class Qwen3_5Settings(Qwen3VLSettings, frozen=True, kw_only=True):
    image_token_id: int = 248056
    video_token_id: int = 248057
