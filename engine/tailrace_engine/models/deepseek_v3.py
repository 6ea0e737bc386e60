"""DeepSeek-V3: latent attention, and after a few dense layers, shared experts and experts routed by group."""

import itertools
import math

from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.experts import MixtureOfExperts, Router, SharedExpert
from tailrace_engine.layers.latent_attention import LatentAttention, LatentHeads
from tailrace_engine.layers.linear import GatedMLP, Heads, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import RotaryEmbedding
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import require
from tailrace_engine.models.llama import LlamaConfig
from tailrace_kernels.interface.experts import Routing


class DeepseekV3Config(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096

    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True

    first_k_dense_replace: int = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(settings, scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))
        return super().translate(settings)

    @property
    def heads(self) -> Heads:
        """As the cache sees them: all query heads share one key, whose rotary part has this size."""
        return Heads(self.num_attention_heads, 1, self.qk_rope_head_dim)

    @property
    def latent_heads(self) -> LatentHeads:
        sizes = self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim, self.kv_lora_rank
        return LatentHeads(self.num_attention_heads, *sizes, self.q_lora_rank, bool(self.rope_interleave))

    @property
    def attention_scale(self) -> float:
        """YaRN's correction for long contexts applies to the whole score, and not only its rotary part."""
        rope = self.rope_parameters
        stretch = 0 if rope.rope_type == "default" else math.log(max(1, rope.factor))
        return (1 + rope.mscale_all_dim * stretch / 10) ** 2 / math.sqrt(
            self.qk_nope_head_dim + self.qk_rope_head_dim
        )

    @property
    def layer_width(self) -> float:
        """Only the MLPs count, since latent attention has about 2% of the weights."""
        dense = min(max(0, self.first_k_dense_replace) / self.num_hidden_layers, 1)
        experts = (self.n_routed_experts + self.n_shared_experts) * self.moe_intermediate_size
        return 3 * (dense * self.intermediate_size + (1 - dense) * experts)


class DeepseekV3Layer:
    def __init__(
        self, loader: Loader, config: DeepseekV3Config, rotary: RotaryEmbedding, number: int
    ) -> None:
        hidden, heads, bias = config.hidden_size, config.latent_heads, config.attention_bias
        self_attn, mlp = loader.at("self_attn"), loader.at("mlp")
        self.attention_norm = RMSNorm(loader, "input_layernorm", hidden, config.rms_norm_eps)
        self.mlp_norm = RMSNorm(loader, "post_attention_layernorm", hidden, config.rms_norm_eps)
        self.attention = LatentAttention(self_attn, hidden, heads, rotary, config.attention_scale, bias)
        self.out = RowParallelLinear(self_attn, "o_proj", heads.number * heads.value_size, hidden, bias)
        is_dense = number < config.first_k_dense_replace
        self.mlp = GatedMLP(mlp, hidden, config.intermediate_size) if is_dense else _experts(mlp, config)

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.attention.norm_forward(x, residual, self.attention_norm, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.mlp.norm_forward(self.out.forward(x, context), residual, self.mlp_norm, context)


def _experts(loader: Loader, config: DeepseekV3Config) -> MixtureOfExperts:
    count, hidden, inner = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    routing = Routing(
        config.num_experts_per_tok,
        scoring="sigmoid",
        choice_bias=loader.floats("gate.e_score_correction_bias", count),
        groups=config.n_group,
        top_groups=config.topk_group,
        renormalize=bool(config.norm_topk_prob),
    )
    router = Router(loader, "gate", hidden, count, routing, config.routed_scaling_factor)
    shared = SharedExpert("shared_experts", config.n_shared_experts * inner)
    return MixtureOfExperts(loader, router, count, hidden, inner, shared=shared)


class DeepseekV3(Decoder):
    config_class = DeepseekV3Config
    body_name, embedding_name = "model", "embed_tokens"

    def build(self, loader: Loader, config: DeepseekV3Config) -> None:
        rope, device = config.rope_parameters, loader.kernels.device
        rotary = RotaryEmbedding(rope, config.qk_rope_head_dim, self.context_limit, device)
        self.final_norm = RMSNorm(loader, "norm", config.hidden_size, config.rms_norm_eps)
        self.build_layers(loader, "layers", lambda at, number: DeepseekV3Layer(at, config, rotary, number))

        # Layers for multi-token prediction are numbered after the model's own, and only they have `eh_proj`.
        later = (f"{loader.prefix}layers.{number}." for number in itertools.count(config.num_hidden_layers))
        unserved = tuple(itertools.takewhile(lambda at: f"{at}eh_proj.weight" in loader.files.unread, later))
        loader.files.skip(lambda name: name.startswith(unserved))
