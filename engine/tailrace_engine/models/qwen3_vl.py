"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and DeepStack, which adds a tower's features to its first layers.

Qwen3.5 has the same tower, without DeepStack.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import msgspec
import numpy as np
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import GELUS, GeluMLP
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_engine.layers.rotary import MRope, read_rope_parameters
from tailrace_engine.models.decoder import DecoderLayer
from tailrace_engine.models.decoder_config import require
from tailrace_engine.models.llama import Llama, LlamaConfig
from tailrace_engine.models.qwen3 import Qwen3Config, Qwen3Layer
from tailrace_engine.models.qwen3_moe import Qwen3MoeConfig, Qwen3MoeLayer
from tailrace_engine.models.qwen_vision import EPSILON, FeedForward, PatchMerger, QwenTower, TowerConfig
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload

_DEEPSTACK_BLOCKS = 8, 16, 24
_MLP_NAMES = "linear_fc1", "linear_fc2"


class _DeepStack(msgspec.Struct, frozen=True):
    """Each of these blocks of the tower gives features to one of the decoder's first layers."""

    deepstack_visual_indexes: tuple[int, ...] = _DEEPSTACK_BLOCKS


def _text_settings(settings: Settings) -> Settings:
    return {"rope_parameters": read_rope_parameters(settings, theta=5e5), "sliding_window": None}


class Qwen3VLConfig(Qwen3Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 128000
    vision_config: _DeepStack = _DeepStack()

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | _text_settings(settings)

    @property
    def first_stage_layers(self) -> int:
        return max(1, _deepstack_layers(self))


class Qwen3VLMoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128000
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    vision_config: _DeepStack = _DeepStack()

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | _text_settings(settings) | {"norm_topk_prob": True}

    @property
    def first_stage_layers(self) -> int:
        return max(1, _deepstack_layers(self))


def _deepstack_layers(config: Qwen3VLConfig | Qwen3VLMoeConfig) -> int:
    return min(len(config.vision_config.deepstack_visual_indexes), config.num_hidden_layers)


@dataclass
class _DeepStackLayer:
    """A layer to whose output some `columns` of a step's features are added, if the step has any."""

    layer: DecoderLayer
    columns: slice
    kernels: Kernels

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.layer.attend(x, residual, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.layer.feed_forward(x, residual, context)
        return self.kernels.add(x, context.token_inputs[0][:, self.columns]) if context.token_inputs else x


class Qwen3VL(Llama):
    config_class: ClassVar[type[LlamaConfig]] = Qwen3VLConfig
    layer_class = Qwen3Layer
    unserved = "visual.", "model.visual.", "model.language_model.visual."

    def build(self, loader: Loader, config: Any) -> None:
        self.mrope = MRope(config.rope_parameters, config.heads.size, (24, 20, 20), interleaved=True)
        super().build(loader, config)
        hidden, count = config.hidden_size, _deepstack_layers(config)
        self._tp_group, self._feature_size = loader.tp_group, count * hidden
        for number, layer in enumerate([] if loader.shard.stage else self.layers[:count]):
            columns = slice(number * hidden, (number + 1) * hidden)
            self.layers[number] = _DeepStackLayer(layer, columns, loader.kernels)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """An image's rows hold its embeddings and then its features. Only the first rank has either."""
        if not (context.embeddings and self._feature_size):
            return super().embed(token_ids, context)
        hidden = self.hidden_size
        embeddings = [(first, rows[:, :hidden]) for first, rows in context.embeddings]
        x, residual = super().embed(token_ids, replace(context, embeddings=embeddings))
        features = x.new_zeros(len(x), self._feature_size)
        for first, rows in context.embeddings:
            if rows.shape[1] > hidden:
                features[first : first + len(rows)] = rows[:, hidden : hidden + self._feature_size]
        context.token_inputs = [self._tp_group.broadcast(features) if self._tp_group else features]
        return x, residual


class Qwen3VLMoe(Qwen3VL):
    config_class, layer_class = Qwen3VLMoeConfig, Qwen3MoeLayer


class _Qwen3TowerConfig(TowerConfig, frozen=True, kw_only=True):
    depth: Count = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] = _DEEPSTACK_BLOCKS

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, hidden_act=tuple(GELUS))
        return super().translate(settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        blocks = self.deepstack_visual_indexes
        if len(set(blocks) & set(range(self.depth))) < len(blocks):
            raise ValueError(
                f"deepstack_visual_indexes, {list(blocks)}, are not distinct blocks of {self.depth}"
            )


class _Qwen3_5TowerConfig(_Qwen3TowerConfig, frozen=True, kw_only=True):
    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | {"deepstack_visual_indexes": ()}


class Qwen3Tower(QwenTower):
    config_class: ClassVar[type[TowerConfig]] = _Qwen3TowerConfig
    patch_bias = True

    def build(self, loader: Loader, config: _Qwen3TowerConfig) -> list[tuple[int, PatchMerger]]:
        side, hidden = math.isqrt(config.num_position_embeddings), config.hidden_size
        positions = loader.floats("pos_embed.weight", config.num_position_embeddings, hidden)
        self._positions = positions[: side**2].view(side, side, hidden)

        def merger(name: str, norm_size: int) -> PatchMerger:
            at = loader.at(name)
            return PatchMerger(at, config, _MLP_NAMES, LayerNorm(at, "norm", norm_size, EPSILON), norm_size)

        early = [
            (block + 1, merger(f"deepstack_merger_list.{number}", config.merged_size))
            for number, block in enumerate(config.deepstack_visual_indexes)
        ]
        return [*sorted(early, key=lambda each: each[0]), (config.depth, merger("merger", hidden))]

    def build_mlp(self, loader: Loader, config: _Qwen3TowerConfig) -> FeedForward:
        return GeluMLP(
            loader, _MLP_NAMES, config.hidden_size, config.intermediate_size, GELUS[config.hidden_act]
        )

    def position_embeddings(self, x: Tensor, places: Tensor, height: int, width: int) -> Tensor:
        """The learned square of embeddings, stretched over the grid."""
        by_column = _stretch(_stretch(self._positions, height).transpose(0, 1), width)
        return by_column.to(x.dtype)[places[:, 1], places[:, 0]]


class Qwen3_5Tower(Qwen3Tower):
    config_class = _Qwen3_5TowerConfig


def _stretch(table: Tensor, length: int) -> Tensor:
    """Linear interpolation of the first dimension, with its ends kept in place.

    torch's own may fuse the product and the sum, which would make the bits depend on the processor.
    """
    sources = np.arange(length, dtype=np.float32) * (len(table) - 1) / max(1, length - 1)
    below = np.floor(sources)
    lower, upper = upload([below, np.minimum(below + 1, len(table) - 1)], np.int64, table.device)
    share = upload(sources - below, np.float32, table.device)[:, None, None]
    return table[lower].mul_(1 - share).add_(table[upper].mul_(share))
