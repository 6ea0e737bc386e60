"""What plugs in beside the runner's step for requests that bring more than tokens.

Only this module reads which of them a `Model` declares, and knows what each costs in memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import AudioWindow, CoreInfo, Extras
from tailrace_engine.execution import adapters, cross_cache
from tailrace_engine.execution.inserts import Inserts, given_embeddings
from tailrace_engine.execution.tile_cache import TileCache
from tailrace_engine.models import Model
from tailrace_engine.models.conditions import Conditions
from tailrace_engine.scheduling.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels


class Feature(Protocol):
    def set_row(self, new: NewRow) -> None:
        """A sequence moves into a row. Whatever was kept for the one before it can go."""

    def prepare(self, spans: list[Span], conditions: Conditions) -> None:
        """Add what this step's forward pass needs. It must not fail: the step's blocks are published."""


def features_for(model: Model, kernels: Kernels, info: CoreInfo, config: EngineConfig) -> list[Feature]:
    features: list[Feature] = []
    if model.takes_embeddings:
        features.append(given_embeddings(kernels))
    if model.tile_encoder:
        tiles = TileCache(model.tile_encoder.encode, kernels.device, config.image_cache_bytes)
        features.append(Inserts("image", tiles.embeddings))
    if model.sound_encoder:
        features.append(cross_cache.CrossCache(model, model.sound_encoder, kernels, info.max_seqs))
    if model.projections:
        features.append(adapters.Adapters(model.projections, kernels, config, info.max_step_tokens))
    return features


def replayed_conditions(features: Sequence[Feature]) -> list[Conditions]:
    """Those of the steps that graphs hold: the usual ones, and then the same with adapters."""
    usual = Conditions()
    for feature in features:
        feature.prepare([], usual)
    return [usual, *(replace(usual, adapt=f.adapt) for f in features if isinstance(f, adapters.Adapters))]


def most_sequences(model: Model, kernels: Kernels, config: EngineConfig, usual: int) -> int:
    """`--max-seqs`, or if that is unset, as many of the `usual` number as the features have memory for."""
    if model.sound_encoder:
        tokens = model.sound_encoder.window_positions + model.context_limit + 2 * kernels.block_size
        return cross_cache.sequences_that_fit(
            tokens * model.kv_bytes_per_token, kernels.device, config, usual
        )
    return config.max_seqs or usual


def rehearse_features(model: Model) -> list[Extras]:
    """Have each feature reach its peak memory: now, or in steps whose rows bring what is returned."""
    if model.tile_encoder:
        model.tile_encoder.rehearse()
    silence = AudioWindow(b"", np.zeros(1, np.float32))  # any sound is padded to a whole window
    usual = Extras(audio=silence if model.sound_encoder else None)
    return (
        [usual, Extras(adapter=adapters.empty_adapter(model.projections))] if model.projections else [usual]
    )


def later_device_bytes(model: Model, kernels: Kernels, config: EngineConfig) -> dict[str, int]:
    """What features take only once requests come, so that no rehearsal shows it. By the options that say."""
    sizes = {}
    if config.lora if config.reserve_lora_memory is None else config.reserve_lora_memory:
        sizes["--max-loras or --max-lora-rank"] = adapters.most_device_bytes(
            model.projections, kernels, config
        )
    if model.tile_encoder:
        sizes["--image-cache-bytes"] = config.image_cache_bytes
    return sizes
