"""What the runner does for requests that bring more than tokens: adapters, images and encoder inputs.

This module makes an `Extension` for each of these that a `Model` declares, and knows its cost in memory.
"""

from collections.abc import Sequence
from copy import copy
from typing import Protocol

import numpy as np
from torch import Tensor

from tailrace_engine.checkpoint.vision.qwen_vl import MOST_IMAGE_TOKENS
from tailrace_engine.config import EngineConfig
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.lora.batch import LoraBatch, empty_adapter, most_device_bytes
from tailrace_engine.messages import CoreInfo, EncoderInput
from tailrace_engine.models.model import Model
from tailrace_engine.multimodal.encoder_cache import EncoderCache
from tailrace_engine.multimodal.encoder_inputs import EncoderInputs
from tailrace_engine.multimodal.mrope import MRopePositions
from tailrace_engine.multimodal.placeholders import Placeholders, given_embeddings
from tailrace_engine.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels
from tailrace_kernels.lora import Lora


class Extension(Protocol):
    """Neither method may fail, because the step's blocks are in the prefix cache already."""

    def set_row(self, new: NewRow, caches: Sequence[Tensor]) -> None:
        """A sequence moves into a row, so whatever was kept for the row's last sequence can go."""

    def prepare(self, spans: list[Span], context: ForwardContext) -> None:
        """Add what this step's forward pass needs."""


def extensions_for(model: Model, kernels: Kernels, info: CoreInfo, config: EngineConfig) -> list[Extension]:
    extensions: list[Extension] = []
    if model.takes_embeddings:
        extensions.append(given_embeddings(kernels))
    if model.vision_encoder:
        cache = EncoderCache(model.vision_encoder, kernels.device, config.image_cache_bytes)
        extensions.append(Placeholders("image", cache.embeddings))
    if model.mrope:
        extensions.append(MRopePositions(model.mrope, model.context_limit, kernels.device))
    if model.audio_encoder or model.text_encoder:
        extensions.append(EncoderInputs(model, info, kernels.device))
    if model.lora_layers:
        extensions.append(LoraBatch(model.lora_layers, kernels, config, info.max_step_tokens))
    return extensions


def lora_variants(extensions: Sequence[Extension]) -> list[Lora | None]:
    """The values of `ForwardContext.lora` for which graphs are captured."""
    return [None, *(each.lora for each in extensions if isinstance(each, LoraBatch))]


def profile_rows(model: Model, plain: NewRow, config: EngineConfig) -> list[NewRow]:
    """Versions of a row that take each extension to its peak memory. The vision encoder is run at once."""
    if model.vision_encoder:
        model.vision_encoder.profile_run(config.max_image_tokens or MOST_IMAGE_TOKENS)
    usual = copy(plain)
    if model.audio_encoder:
        usual.encoder_input = EncoderInput(b"", np.zeros(1, np.float32))  # Sound is padded to a whole window.
    if not model.lora_layers:
        return [usual]
    adapted = copy(usual)
    adapted.attach(empty_adapter(model.lora_layers))
    return [usual, adapted]


def reserved_device_bytes(model: Model, kernels: Kernels, config: EngineConfig) -> dict[str, int]:
    """The memory that extensions take only once requests come, by the options that set it."""
    sizes = {}
    if config.lora if config.reserve_lora_memory is None else config.reserve_lora_memory:
        sizes["--max-loras or --max-lora-rank"] = most_device_bytes(model.lora_layers, kernels, config)
    if model.vision_encoder:
        sizes["--image-cache-bytes"] = config.image_cache_bytes
    return sizes
