"""gpt-oss: attention with sinks and a window in every other layer, and experts with a clamped SwiGLU."""

from typing import Annotated

import msgspec
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, Epsilon, Settings
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.layers.experts import ExpertNames, MixtureOfExperts, Router
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models.llama import Llama, LlamaConfig, LlamaLayer
from tailrace_engine.models.mistral import MistralConfig
from tailrace_kernels.interface.experts import ClampedSwiglu, Routing

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(MistralConfig, frozen=True, kw_only=True):
    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    head_dim: Count | None = 64
    rms_norm_eps: Epsilon = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)] = 7.0

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        return super().translate({"rope_theta": 150000.0, "rope_parameters": _YARN} | settings)

    def window(self, layer: int) -> int:
        return 0 if self.layer_types is None and layer % 2 else super().window(layer)

    @property
    def layer_width(self) -> float:
        return super().layer_width + 3 * (self.num_local_experts - 1) * self.intermediate_size


class GptOssLayer(LlamaLayer):
    def sinks(self, loader: Loader, config: LlamaConfig) -> Tensor:
        heads = config.num_attention_heads
        return loader.floats("sinks", heads, shard=Shard(0, [loader.shard.own(heads)]))

    def build_mlp(self, loader: Loader, config: GptOssConfig, number: int) -> MixtureOfExperts:
        loader, count, hidden = loader.at("mlp"), config.num_local_experts, config.hidden_size
        # A softmax over the chosen logits equals one over all of them, renormalized.
        routing = Routing(config.num_experts_per_tok, logit_bias=loader.floats("router.bias", count))
        router = Router(loader, "router", hidden, count, routing)
        activation = ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit)
        names = ExpertNames(interleaved=True)
        return MixtureOfExperts(loader, router, count, hidden, config.intermediate_size, activation, names)


class GptOss(Llama):
    config_class, layer_class = GptOssConfig, GptOssLayer
