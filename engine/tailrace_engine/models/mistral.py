"""Mistral: Llama with sliding-window attention."""

from typing import Literal

from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.models.decoder_config import check_layer_types
from tailrace_engine.models.llama import Llama, LlamaConfig


class MistralConfig(LlamaConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_types(self.layer_types, self.num_hidden_layers)
        if "sliding_attention" in (self.layer_types or ()) and not self.sliding_window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")

    def window(self, layer: int) -> int:
        is_full = self.layer_types is not None and self.layer_types[layer] == "full_attention"
        return 0 if is_full else self.sliding_window or 0


class Mistral(Llama):
    config_class = MistralConfig
