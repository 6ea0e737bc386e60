"""What a SmolVLM checkpoint says of its vision encoder and its image processor."""

from typing import Annotated, Any

import msgspec

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint

MODEL_TYPES = ("idefics3", "smolvlm")

Count = Annotated[int, msgspec.Meta(ge=1)]


class VisionConfig(msgspec.Struct, frozen=True):
    """With transformers' defaults."""

    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size


class ImageSettings(msgspec.Struct, frozen=True):
    """An image is cut into square tiles. The encoder reads each tile alone, as a grid of patches."""

    vision_config: VisionConfig
    text_config: dict[str, Any]
    processor: dict[str, Any]
    image_token_id: int = 128257
    scale_factor: Count = 2  # a square of so many patches across becomes one token

    def __post_init__(self) -> None:
        across, size = self.vision_config.patches_across, self.vision_config.image_size
        if not across or across % self.scale_factor:
            raise ValueError(f"scale_factor, {self.scale_factor}, does not divide a tile's {across} patches")
        if (found := self.processor.get("max_image_size")) != {"longest_edge": size}:
            raise ValueError(
                f"the encoder reads tiles of {size} pixels, but max_image_size in preprocessor_config.json "
                f"is {found}"
            )

    @property
    def tile_tokens(self) -> int:
        return (self.vision_config.patches_across // self.scale_factor) ** 2


def read_image_settings(checkpoint: Checkpoint) -> ImageSettings | None:
    """None for a model that reads no images."""
    config = checkpoint.read_json("config.json")
    if config.get("model_type") not in MODEL_TYPES:
        return None
    processor = checkpoint.read_json("processor_config.json").get("image_processor")
    processor = processor or checkpoint.read_json("preprocessor_config.json")
    try:
        return msgspec.convert(config | {"processor": processor}, ImageSettings)
    except msgspec.ValidationError as error:
        raise TailraceError(f"cannot serve the model that config.json describes: {error}") from error
