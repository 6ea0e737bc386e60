"""What a Gemma 4 config.json says of each layer."""

from typing import Any

import msgspec

from tailrace_engine.checkpoint.model_config import Count, CountOrZero, Settings
from tailrace_engine.layers.linear import Heads
from tailrace_engine.models.decoder_config import SplitHeads, check_heads, require
from tailrace_engine.models.gemma3 import Gemma3Config, LayerType

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class LayerOverrides(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(Gemma3Config, frozen=True, kw_only=True):
    zero_centered_norms = False

    vocab_size: Count = 262144
    num_hidden_layers: Count = 30
    sliding_window: Count = 512
    # transformers now writes `per_layer_config` in place of the two settings for the full layers.
    per_layer_config: dict[int, LayerOverrides] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False  # Full layers take their values from the keys' projection.
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False  # in the layers that share KV
    vocab_size_per_layer_input: CountOrZero = 262144
    hidden_size_per_layer_input: CountOrZero = 256
    enable_moe_block: bool = False
    num_experts: CountOrZero = 0
    top_k_experts: CountOrZero = 0
    moe_intermediate_size: CountOrZero = 0

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, rope_scaling=(None,))
        settings = {"rope_parameters": {"full_attention": _FULL_ROPE}} | settings
        if overrides := settings.get("per_layer_config"):  # Its keys are zero-padded numbers.
            by_name = msgspec.convert(overrides, dict[str, Any])
            settings["per_layer_config"] = {int(layer): each for layer, each in by_name.items()}
        return super().translate(settings) | {"sliding_window_pattern": 6}

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = range(self.num_hidden_layers)
        for layer in layers:
            check_heads(self.layer_heads(layer))
            if self.layer_heads(self.kv_source(layer)) != self.layer_heads(layer):
                raise ValueError(f"layer {layer} shares the KV of a layer whose heads differ from its own")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if self.enable_moe_block:
            if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
                raise ValueError(
                    "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
                )
            if self.activation == "gelu":
                raise ValueError("hidden_activation is the exact GELU, which experts do not compute")

    def layer_type(self, layer: int) -> LayerType:
        return "full_attention" if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def layer_heads(self, layer: int) -> Heads:
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, LayerOverrides())
        elif self.window(layer):
            own = LayerOverrides()
        else:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerOverrides(self.global_head_dim, kv_heads)
        query_heads, kv_heads, size = self.heads
        return Heads(query_heads, own.num_key_value_heads or kv_heads, own.head_dim or size)

    def kv_source(self, layer: int) -> int:
        """The layer whose KV this one attends to: itself, or else the last of its type that keeps any."""
        for source in reversed(range(min(layer + 1, self.num_hidden_layers - self.num_kv_shared_layers))):
            if self.layer_type(source) == self.layer_type(layer):
                return source
        raise ValueError(f"num_kv_shared_layers leaves no {self.layer_type(layer)} layer that keeps KV")

    def mlp_size(self, layer: int) -> int:
        is_wide = self.use_double_wide_mlp and self.kv_source(layer) != layer
        return self.intermediate_size * (2 if is_wide else 1)

    @property
    def split_heads(self) -> list[SplitHeads]:
        counts = sorted({self.layer_heads(layer).kv_heads for layer in range(self.num_hidden_layers)})
        kv_heads = [SplitHeads(count, "KV heads", repeat=True) for count in counts]
        return [SplitHeads(self.num_attention_heads, "attention heads"), *kv_heads]

    @property
    def layer_width(self) -> float:
        experts = self.enable_moe_block * self.num_experts
        return super().layer_width + self.mlp_matrices * experts * self.moe_intermediate_size

    def check_split(self, stages: list[range], tp_size: int) -> None:
        advice = "so --pipeline-parallel cannot be used: use --tensor-parallel"
        if len(stages) > 1 and self.hidden_size_per_layer_input:
            raise ValueError(f"every layer reads per-layer embeddings, which stages do not pass on, {advice}")
        for layers in stages:
            for layer in layers:
                if (source := self.kv_source(layer)) not in layers:
                    raise ValueError(
                        f"layer {layer} shares the KV of layer {source}, in another stage, {advice}"
                    )


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 262144
    sliding_window: Count = 1024

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, hidden_size_per_layer_input=(0,), enable_moe_block=(False,))
        return super().translate(settings) | {"hidden_size_per_layer_input": 0}
