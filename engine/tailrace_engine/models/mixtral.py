"""Mixtral: Mistral with a mixture of experts in the place of each MLP."""

from tailrace_engine.checkpoint.model_config import Count, Epsilon, Settings
from tailrace_engine.layers.experts import ExpertNames, MixtureOfExperts, Router
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models.llama import Llama, LlamaLayer
from tailrace_engine.models.mistral import MistralConfig
from tailrace_kernels.interface.experts import Routing


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        renamed = {"num_local_experts": settings["num_experts"]} if "num_experts" in settings else {}
        # In transformers, any window applies to every layer.
        return super().translate({"rope_theta": 1e6} | settings) | renamed | {"layer_types": None}

    @property
    def layer_width(self) -> float:
        return super().layer_width + 3 * (self.num_local_experts - 1) * self.intermediate_size


class MixtralLayer(LlamaLayer):
    def build_mlp(self, loader: Loader, config: MixtralConfig, number: int) -> MixtureOfExperts:
        is_renamed = f"{loader.prefix}mlp.gate.weight" in loader.files.unread  # as it is with stacked experts
        loader = loader.at("mlp" if is_renamed else "block_sparse_moe")
        count, hidden = config.num_local_experts, config.hidden_size
        router = Router(loader, "gate", hidden, count, Routing(config.num_experts_per_tok))
        names = ExpertNames(gate="w1", up="w3", down="w2")
        return MixtureOfExperts(loader, router, count, hidden, config.intermediate_size, names=names)


class Mixtral(Llama):
    config_class, layer_class = MixtralConfig, MixtralLayer
