"""What the families that mix attention with recurrent layers share."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import msgspec
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import MLP, Linear
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.mamba2 import Mamba2Settings
from tailrace_engine.models.decoder_config import DecoderConfig, SplitHeads, check_layer_types

Taps = Annotated[int, msgspec.Meta(ge=2)]

_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_INFINITY = {"__float__": "Infinity"}


class HybridConfig(DecoderConfig, frozen=True, kw_only=True):
    layer_types: list[Any]  # Each family names its own kinds, and `full_attention` is one of them.

    @classmethod
    def defaults(cls, *names: str) -> Settings:
        """The defaults of the fields that `translate` derives others from."""
        return {field.name: field.default for field in msgspec.structs.fields(cls) if field.name in names}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_types(self.layer_types, self.num_hidden_layers)
        if "full_attention" not in self.layer_types:
            raise ValueError("layer_types has no attention layer, and a model needs at least one")

    def require_multiple(self, name: str, of: str) -> None:
        count, divisor = getattr(self, name), getattr(self, of)
        if count % divisor:
            raise ValueError(f"{name}, {count}, is not a multiple of {of}, {divisor}")


class MambaHybridConfig(HybridConfig, frozen=True, kw_only=True):
    time_step_limit: tuple[float, float] = 0.0, math.inf

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """transformers 4 has other names for the kinds of layer. transformers 5 tags an infinite float."""
        kinds = msgspec.convert(settings["layer_types"], list[str])
        settings = settings | {"layer_types": [_OLD_LAYER_TYPES.get(kind, kind) for kind in kinds]}
        if isinstance(limits := settings.get("time_step_limit"), list):
            settings["time_step_limit"] = [math.inf if each == _INFINITY else each for each in limits]
        return settings

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.time_step_limit[0] <= self.time_step_limit[1]:
            raise ValueError(f"time_step_limit is {list(self.time_step_limit)}, and must rise from 0 or more")

    @property
    def mamba(self) -> Mamba2Settings:
        raise NotImplementedError

    @property
    def split_heads(self) -> list[SplitHeads]:
        if "linear_attention" not in self.layer_types:
            return super().split_heads
        groups = SplitHeads(self.mamba.groups, "Mamba groups", repeat=True)
        return [*super().split_heads, SplitHeads(self.mamba.heads, "Mamba heads"), groups]


class Mixer(Protocol):
    """The part of a layer in which tokens see each other."""

    @property
    def out(self) -> Linear:
        """The projection of what `mix` gives."""

    def mix(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        """`norm.add_forward`, and then all but the output projection."""


@dataclass
class AttentionMixer:
    qkv: Linear
    attention: Attention
    out: Linear

    def mix(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        return self.attention.forward(self.qkv.norm_forward(x, residual, norm, context), context)


@dataclass
class HybridLayer:
    """A pre-norm mixer of any kind, and a pre-norm MLP."""

    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: MLP

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.mixer.mix(x, residual, self.mixer_norm, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.mlp.norm_forward(self.mixer.out.forward(x, context), residual, self.mlp_norm, context)
