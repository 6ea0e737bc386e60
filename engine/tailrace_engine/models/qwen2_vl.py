"""Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE in sections. The later tower attends mostly within windows."""

from typing import Annotated, ClassVar, Self

import msgspec
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import ColumnParallelLinear, GatedMLP, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import MRope, read_rope_parameters
from tailrace_engine.models.decoder_config import require
from tailrace_engine.models.llama import Llama, LlamaConfig
from tailrace_engine.models.qwen2 import Qwen2Config
from tailrace_engine.models.qwen_vision import EPSILON, FeedForward, PatchMerger, QwenTower, TowerConfig


class Qwen2VLConfig(Qwen2Config, frozen=True, kw_only=True):
    vocab_size: Count = 152064
    hidden_size: Count = 8192
    intermediate_size: Count = 29568
    num_hidden_layers: Count = 80
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    max_window_layers: int = 80

    @classmethod
    def read(cls, settings: Settings) -> Self:
        """Unlike in other families, `text_config` can tie the embeddings that the outer config does not."""
        if isinstance(text := settings.get("text_config"), dict) and text.get("tie_word_embeddings"):
            settings = settings | {"tie_word_embeddings": True}
        return super().read(settings)

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | {"rope_parameters": read_rope_parameters(settings, theta=1e6)}


class Qwen2VL(Llama):
    config_class = Qwen2VLConfig
    unserved = "visual.", "model.visual."

    def build(self, loader: Loader, config: LlamaConfig) -> None:
        self.mrope = MRope(config.rope_parameters, config.heads.size, (16, 24, 24), interleaved=False)
        super().build(loader, config)


class _Qwen2TowerConfig(TowerConfig, frozen=True, kw_only=True):
    depth: Count = 32
    patch_size: Count = 14

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """Here `hidden_size` is the decoder's, and `embed_dim` the tower's."""
        require(settings, hidden_act=("quick_gelu",))
        hidden, ratio = settings.get("embed_dim", 1280), msgspec.convert(settings.get("mlp_ratio", 4), float)
        sizes = {"hidden_size": hidden, "intermediate_size": int(hidden * ratio)}
        return super().translate(settings) | sizes | {"out_hidden_size": settings.get("hidden_size", 3584)}


class _Qwen2_5TowerConfig(TowerConfig, frozen=True, kw_only=True):
    depth: Count = 32
    hidden_size: Count = 3584
    intermediate_size: Count = 3420
    patch_size: Count = 14
    window_size: Count = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = 7, 15, 23, 31

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, hidden_act=("silu", "swish"))
        return super().translate(settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.window_tokens:
            raise ValueError(f"window_size, {self.window_size}, is less than the pixels across one token")

    @property
    def window_tokens(self) -> int:
        return self.window_size // self.spatial_merge_size // self.patch_size

    def has_windows(self, block: int) -> bool:
        return block not in self.fullatt_block_indexes


class _QuickGeluMLP:
    def __init__(self, loader: Loader, hidden: int, inner: int) -> None:
        self._kernels = loader.kernels
        self._up = ColumnParallelLinear(loader, "fc1", hidden, inner, bias=True)
        self._down = RowParallelLinear(loader, "fc2", inner, hidden, bias=True)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._down.forward(self._kernels.activate(self._up.forward(x, context), "quick_gelu"), context)


class Qwen2Tower(QwenTower):
    config_class: ClassVar[type[TowerConfig]] = _Qwen2TowerConfig

    def build(self, loader: Loader, config: TowerConfig) -> list[tuple[int, PatchMerger]]:
        at, hidden = loader.at("merger"), config.hidden_size
        norm = self.norm_class(at, "ln_q", hidden, EPSILON)
        return [(config.depth, PatchMerger(at, config, ("mlp.0", "mlp.2"), norm, hidden))]

    def build_mlp(self, loader: Loader, config: TowerConfig) -> FeedForward:
        return _QuickGeluMLP(loader, config.hidden_size, config.intermediate_size)


class Qwen2_5Tower(Qwen2Tower):
    config_class, norm_class = _Qwen2_5TowerConfig, RMSNorm

    def build_mlp(self, loader: Loader, config: TowerConfig) -> FeedForward:
        return GatedMLP(loader, config.hidden_size, config.intermediate_size, bias=True)
