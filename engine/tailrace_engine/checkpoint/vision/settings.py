"""What the settings of every family that reads images have in common."""

from typing import ClassVar

import msgspec
import numpy as np

from tailrace_engine.checkpoint.model_config import Count, Settings

Levels = float | tuple[float, float, float]  # for all channels, or for each


class PixelSettings(msgspec.Struct, frozen=True, kw_only=True):
    """How a processor resizes an image and makes floats of its bytes. A family restates other defaults."""

    do_resize: bool = True
    resample: int = 2  # Pillow's number for a filter
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Levels = 0.5
    image_std: Levels = 0.5

    def levels(self) -> np.ndarray:
        """Float32 `[3, 256]`: what the processor makes of each byte in each channel, bit for bit."""
        scale = self.rescale_factor if self.do_rescale else 1
        levels = np.tile(np.arange(256) * scale, (3, 1)).astype(np.float32)
        if not self.do_normalize:
            return levels
        mean, deviation = np.array(self.image_mean, np.float32), np.array(self.image_std, np.float32)
        return np.asarray((levels - mean.reshape(-1, 1)) / deviation.reshape(-1, 1))


class VisionSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A family's fields come from config.json, and from `image_processor` and `video_processor`.

    `__post_init__` raises ValueError to refuse them.
    """

    tower_prefixes: ClassVar[tuple[str, ...]]  # of the tensors of the tower and its projector
    text_module: ClassVar[str] = ""  # If this names the decoder's module, the family never serves text alone.

    model_type: str

    @property
    def bidirectional_tokens(self) -> int:
        """The most tokens of an image that attend to each other in both directions."""
        return 0

    def text_settings(self, settings: Settings) -> Settings:
        """The decoder's config, given all of config.json."""
        return settings


class SiglipConfig(msgspec.Struct, frozen=True):
    """With transformers' defaults."""

    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size
