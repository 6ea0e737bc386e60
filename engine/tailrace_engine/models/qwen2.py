"""Qwen2: Llama with biases on queries, keys and values, and optionally a window in its later layers."""

from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.models.llama import Llama
from tailrace_engine.models.mistral import MistralConfig


class QwenConfig(MistralConfig, frozen=True, kw_only=True):
    """What Qwen2 and Qwen3 share."""

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    max_window_layers: int = 28  # Without `layer_types`, the layers from this one on have the window.

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | (
            {} if settings.get("use_sliding_window") else {"sliding_window": None}
        )

    def window(self, layer: int) -> int:
        return 0 if self.layer_types is None and layer < self.max_window_layers else super().window(layer)


class Qwen2Config(QwenConfig, frozen=True, kw_only=True):
    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | {"attention_bias": False}  # Its output projection never has one.

    @property
    def qkv_bias(self) -> bool:
        return True


class Qwen2(Llama):
    config_class = Qwen2Config
