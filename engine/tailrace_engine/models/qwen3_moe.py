"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from tailrace_engine.checkpoint.model_config import Count, CountOrZero, Settings
from tailrace_engine.models.llama import Llama
from tailrace_engine.models.qwen2_moe import QwenMoeConfig, QwenMoeLayer
from tailrace_engine.models.qwen3 import Qwen3Layer


class Qwen3MoeConfig(QwenMoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 6144
    num_key_value_heads: Count | None = 4
    num_experts: CountOrZero = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """transformers 5 saves `num_experts` under another name, and applies any window to every layer."""
        renamed = {"num_experts": settings["num_local_experts"]} if "num_local_experts" in settings else {}
        return renamed | super().translate(settings) | {"layer_types": None, "max_window_layers": 0}


class Qwen3MoeLayer(Qwen3Layer, QwenMoeLayer):
    pass


class Qwen3Moe(Llama):
    config_class, layer_class = Qwen3MoeConfig, Qwen3MoeLayer
