"""Qwen2-MoE: Qwen2 with many small experts, beside a shared one that has a gate of its own."""

import msgspec

from tailrace_engine.checkpoint.model_config import Count, CountOrZero, Settings
from tailrace_engine.layers.experts import MixtureOfExperts, Router, SharedExpert
from tailrace_engine.layers.linear import GatedMLP
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models.llama import Llama, LlamaLayer
from tailrace_engine.models.qwen2 import QwenConfig
from tailrace_kernels.interface.experts import Routing


class QwenMoeConfig(QwenConfig, frozen=True, kw_only=True):
    """What Qwen2-MoE and Qwen3-MoE share."""

    hidden_size: Count = 2048
    num_hidden_layers: Count = 24
    num_experts: CountOrZero = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def has_experts(self, layer: int) -> bool:
        is_due = (layer + 1) % self.decoder_sparse_step == 0
        return is_due and self.num_experts > 0 and layer not in self.mlp_only_layers

    @property
    def shared_expert(self) -> SharedExpert | None:
        return None

    @property
    def layer_width(self) -> float:
        inner = self.num_experts * self.moe_intermediate_size + (
            self.shared_expert.inner if self.shared_expert else 0
        )
        sparse = sum(map(self.has_experts, range(self.num_hidden_layers))) / self.num_hidden_layers
        return super().layer_width + 3 * sparse * (inner - self.intermediate_size)


class Qwen2MoeConfig(QwenMoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    shared_expert_intermediate_size: Count = 5632
    has_qkv_bias: bool = msgspec.field(default=True, name="qkv_bias")

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate(settings) | {"attention_bias": False}  # Its output projection never has one.

    @property
    def qkv_bias(self) -> bool:
        return self.has_qkv_bias

    @property
    def shared_expert(self) -> SharedExpert:
        return SharedExpert("shared_expert", self.shared_expert_intermediate_size, "shared_expert_gate")

    def window(self, layer: int) -> int:
        if self.layer_types is not None:
            return super().window(layer)
        # Unlike in Qwen2, the window is in every other layer before `max_window_layers`.
        return self.sliding_window or 0 if layer % 2 == 0 and layer < self.max_window_layers else 0


class QwenMoeLayer(LlamaLayer):
    def build_mlp(self, loader: Loader, config: QwenMoeConfig, number: int) -> MixtureOfExperts | GatedMLP:
        loader, count, hidden = loader.at("mlp"), config.num_experts, config.hidden_size
        if not config.has_experts(number):
            return GatedMLP(loader, hidden, config.intermediate_size)
        routing = Routing(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        router, inner = Router(loader, "gate", hidden, count, routing), config.moe_intermediate_size
        return MixtureOfExperts(loader, router, count, hidden, inner, shared=config.shared_expert)


class Qwen2Moe(Llama):
    config_class, layer_class = Qwen2MoeConfig, QwenMoeLayer
