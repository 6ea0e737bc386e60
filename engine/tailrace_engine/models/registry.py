"""From a checkpoint's `model_type` to its loaded model."""

import pkgutil
from pathlib import Path

import msgspec

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import SPEECH_MODEL_TYPE, Checkpoint
from tailrace_engine.checkpoint.model_config import (
    Settings,
    classifier_tensors,
    read_head,
    read_settings,
    runs_own_code,
)
from tailrace_engine.checkpoint.vision.families import FAMILIES, read_vision_settings
from tailrace_engine.checkpoint.vision.settings import VisionSettings
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.loader import Loader, return_freed_memory
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import DecoderConfig
from tailrace_engine.models.model import Model, VisionEncoder
from tailrace_engine.models.whisper import load_whisper
from tailrace_kernels.interface import Kernels

DECODERS = {
    "deepseek_v3": "deepseek_v3.DeepseekV3",
    "gemma3": "gemma3.Gemma3",
    "gemma3_text": "gemma3.Gemma3",
    "gemma4": "gemma4.Gemma4",
    "gemma4_text": "gemma4.Gemma4",
    "gemma4_unified": "gemma4.Gemma4Unified",
    "gemma4_unified_text": "gemma4.Gemma4Unified",
    "gpt2": "gpt2.Gpt2",
    "gpt_oss": "gpt_oss.GptOss",
    "granitemoehybrid": "granite4.Granite4",
    "lfm2": "lfm2.Lfm2",
    "lfm2_moe": "lfm2.Lfm2Moe",
    "llama": "llama.Llama",
    "mistral": "mistral.Mistral",
    "mixtral": "mixtral.Mixtral",
    "nemotron_h": "nemotron_h.NemotronH",
    "qwen2": "qwen2.Qwen2",
    "qwen2_5_vl": "qwen2_vl.Qwen2VL",
    "qwen2_moe": "qwen2_moe.Qwen2Moe",
    "qwen2_vl": "qwen2_vl.Qwen2VL",
    "qwen3": "qwen3.Qwen3",
    "qwen3_5": "qwen3_5.Qwen3_5",
    "qwen3_5_moe": "qwen3_5.Qwen3_5Moe",
    "qwen3_5_moe_text": "qwen3_5.Qwen3_5Moe",
    "qwen3_5_text": "qwen3_5.Qwen3_5",
    "qwen3_moe": "qwen3_moe.Qwen3Moe",
    "qwen3_next": "qwen3_next.Qwen3Next",
    "qwen3_vl": "qwen3_vl.Qwen3VL",
    "qwen3_vl_moe": "qwen3_vl.Qwen3VLMoe",
}
"""The module and class of each family on Tailrace's own layers. Any other runs through transformers."""

SEQ2SEQ = {"bart": "bart.Bart", "mt5": "t5.MT5", "t5": "t5.T5"}
_SEQ2SEQ_GENERATORS = "ForConditionalGeneration", "WithLMHeadModel", "BartModel"  # The last has a tied head.


def decoder_class(model_type: str) -> type[Decoder]:
    family: type[Decoder] = pkgutil.resolve_name(f"{__package__}.{DECODERS[model_type]}")
    return family


def load_model(
    folder: Path,
    kernels: Kernels,
    max_positions: int | None,
    *,
    trust_remote_code: bool = False,
    text_only: bool = False,
) -> Model:
    """Raises TailraceError, with the reason, for a checkpoint that would not be served correctly."""
    if config := read_decoder_config(folder, trust_remote_code):
        return load_decoder(folder, Loader(WeightFiles(folder), kernels), config, max_positions, text_only)
    settings = read_settings(folder)
    if settings.get("model_type") == SPEECH_MODEL_TYPE and not runs_own_code(settings, trust_remote_code):
        return load_whisper(folder, kernels, max_positions)
    if Checkpoint(folder.name, "", str(folder)).is_seq2seq and not runs_own_code(settings, trust_remote_code):
        return _load_seq2seq(folder, settings, kernels, max_positions)
    # Importing transformers' models takes seconds, which no other family should pay.
    from tailrace_engine.models.transformers_backend.loading import load_from_transformers

    return load_from_transformers(folder, kernels, max_positions, trust_remote_code)


def read_decoder_config(folder: Path, trust_remote_code: bool = False) -> DecoderConfig | None:
    """None unless the checkpoint, or its text model, is of one of the `DECODERS`."""
    settings = read_settings(folder)
    if runs_own_code(settings, trust_remote_code):
        return None
    if vision := _read_vision(folder):
        settings = vision.text_settings(settings)
    if (model_type := str(settings.get("model_type"))) in DECODERS:
        return decoder_class(model_type).config_class.read(settings)
    if vision:
        raise TailraceError(
            f"cannot serve the model that config.json describes: its text model_type is "
            f"{settings['model_type']!r}, and only {' or '.join(map(repr, DECODERS))} is supported"
        )
    return None


def load_decoder(
    folder: Path, loader: Loader, config: DecoderConfig, max_positions: int | None, text_only: bool = False
) -> Decoder:
    """Load the loader's shard of a decoder. The first rank also loads any vision encoder, whole."""
    files, shard, vision, tower = loader.files, loader.shard, _read_vision(folder), None
    head = "language" if vision else read_head(read_settings(folder))
    if vision and text_only:
        files.skip(lambda name: name.startswith(vision.tower_prefixes))
    elif vision and shard.stage == shard.tp_rank == 0:
        # The tower is read before the decoder, which would skip its tensors.
        tower = _load_tower(Loader(files, loader.kernels), vision, config.hidden_size)
    body = loader.at(vision.text_module) if vision and vision.text_module else loader
    model = decoder_class(config.model_type)(body, config, max_positions, generates=head == "language")
    model.vision_encoder = tower
    model.bidirectional_tokens = vision.bidirectional_tokens if vision and not text_only else 0
    files.unread -= classifier_tensors(read_settings(folder))  # The pooler reads them.
    if shard.tp_rank == 0:  # The first stage answers for every tensor that is in no stage's layers.
        files.refuse_unused(tuple(model.layer_prefixes) if shard.stage else ("",))
    return_freed_memory()
    return model


def _load_seq2seq(folder: Path, settings: Settings, kernels: Kernels, max_positions: int | None) -> Model:
    family = pkgutil.resolve_name(f"{__package__}.{SEQ2SEQ[settings['model_type']]}")
    architecture = str((settings.get("architectures") or ["BartModel"])[0])
    try:
        if not architecture.endswith(_SEQ2SEQ_GENERATORS):
            raise ValueError(
                f"it is a {architecture}, and only an encoder-decoder that generates is supported"
            )
        config = msgspec.convert(settings, family.config_class)
    except ValueError as error:
        raise TailraceError(f"cannot serve the model in {folder}: {error}") from None
    model: Model = family(Loader(WeightFiles(folder), kernels), config, max_positions)
    return_freed_memory()
    return model


def _read_vision(folder: Path) -> VisionSettings | None:
    vision = read_vision_settings(Checkpoint(folder.name, "", str(folder)))
    return None if isinstance(vision, str) else vision


def _load_tower(loader: Loader, vision: VisionSettings, width: int) -> VisionEncoder:
    tower_class = pkgutil.resolve_name(f"{__package__}.{FAMILIES[vision.model_type].tower}")
    try:
        tower: VisionEncoder = tower_class(loader, vision, width)
        loader.finish()
        loader.files.refuse_unused(vision.tower_prefixes)
    except TailraceError as error:
        raise TailraceError(f"{error}; --language-model-only serves text without the vision tower") from error
    return tower
