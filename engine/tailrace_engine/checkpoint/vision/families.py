"""Which families read images, and whether a checkpoint has all that it needs for that."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import PROCESSOR_FILES, VIDEO_PROCESSOR_FILE, Checkpoint
from tailrace_engine.checkpoint.model_config import Settings, runs_own_code
from tailrace_engine.checkpoint.vision.gemma3 import Gemma3Settings
from tailrace_engine.checkpoint.vision.qwen_vl import Qwen3_5Settings, Qwen3VLSettings, QwenVLSettings
from tailrace_engine.checkpoint.vision.settings import VisionSettings
from tailrace_engine.checkpoint.vision.smolvlm import SmolVLMSettings

NO_IMAGES = "this model reads no images"


class Family(NamedTuple):
    settings: type[VisionSettings]
    processor: str  # the module and class in `multimodal/images`
    tower: str  # the module and class in `models`, which is made from a loader, the settings and a width


FAMILIES = {
    "idefics3": Family(SmolVLMSettings, "smolvlm.SmolVLMProcessor", "smolvlm.SiglipEncoder"),
    "smolvlm": Family(SmolVLMSettings, "smolvlm.SmolVLMProcessor", "smolvlm.SiglipEncoder"),
    "gemma3": Family(Gemma3Settings, "gemma3.Gemma3Processor", "gemma3_vision.Gemma3VisionEncoder"),
    # Qwen's generations differ in how they place a video's frames in time.
    "qwen2_vl": Family(QwenVLSettings, "qwen_vl.Qwen2VLProcessor", "qwen2_vl.Qwen2Tower"),
    "qwen2_5_vl": Family(QwenVLSettings, "qwen_vl.Qwen2_5VLProcessor", "qwen2_vl.Qwen2_5Tower"),
    "qwen3_vl": Family(Qwen3VLSettings, "qwen_vl.Qwen3VLProcessor", "qwen3_vl.Qwen3Tower"),
    "qwen3_vl_moe": Family(Qwen3VLSettings, "qwen_vl.Qwen3VLProcessor", "qwen3_vl.Qwen3Tower"),
    "qwen3_5": Family(Qwen3_5Settings, "qwen_vl.Qwen3VLProcessor", "qwen3_vl.Qwen3_5Tower"),
    "qwen3_5_moe": Family(Qwen3_5Settings, "qwen_vl.Qwen3VLProcessor", "qwen3_vl.Qwen3_5Tower"),
}


def read_vision_settings(checkpoint: Checkpoint) -> VisionSettings | str:
    """The settings of a model that reads images. For any other, the error that an image gets."""
    config = checkpoint.read_json("config.json")
    family = FAMILIES.get(str(config.get("model_type")))
    if not family:
        return NO_IMAGES
    if family.settings.text_module:
        try:
            return _convert(checkpoint, config, family)
        except msgspec.ValidationError as error:
            raise TailraceError(f"cannot serve the model that config.json describes: {error}") from error
    if runs_own_code(config, checkpoint.trusted):
        return f"{NO_IMAGES}, because it runs its own code"
    if not checkpoint.architecture.endswith("ForConditionalGeneration"):
        return f"{NO_IMAGES}, because its architecture is {checkpoint.architecture or 'not named'}"
    if not any(name.startswith(family.settings.tower_prefixes) for name in _tensor_names(checkpoint)):
        return f"{NO_IMAGES}, because its checkpoint has no weights of a vision tower"
    try:
        checkpoint.confirm(*PROCESSOR_FILES)
        if not _processor_settings(checkpoint, "image_processor", "preprocessor_config.json"):
            return f"{NO_IMAGES}, because its checkpoint has no preprocessor_config.json"
        return _convert(checkpoint, config, family)
    except (msgspec.ValidationError, TailraceError) as error:
        return f"{NO_IMAGES}, because its settings for them cannot be served: {error}"


def _convert(checkpoint: Checkpoint, config: Settings, family: Family) -> VisionSettings:
    images = _processor_settings(checkpoint, "image_processor", "preprocessor_config.json")
    videos = _processor_settings(checkpoint, "video_processor", VIDEO_PROCESSOR_FILE)
    if "video_processor" in family.settings.__struct_fields__ and not videos:
        checkpoint.confirm(VIDEO_PROCESSOR_FILE)
    processors = {"image_processor": images, "video_processor": videos or images}
    return msgspec.convert(config | processors, family.settings)


def _processor_settings(checkpoint: Checkpoint, key: str, own_file: str) -> Settings:
    """transformers 5 nests them in processor_config.json, and 4 gave each a file. A null is the default."""
    nested = checkpoint.read_json("processor_config.json").get(key)
    settings = nested if nested and isinstance(nested, dict) else checkpoint.read_json(own_file)
    return {name: value for name, value in settings.items() if value is not None}


def _tensor_names(checkpoint: Checkpoint) -> list[str]:
    """A file that cannot be read has none here, and is reported when the weights are loaded."""
    single = Path(checkpoint.folder, "model.safetensors")
    if not single.exists():
        shards = checkpoint.read_json("model.safetensors.index.json").get("weight_map")
        return list(shards) if isinstance(shards, dict) else []
    try:
        with safe_open(single, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return []
