"""Granite 4: Mamba-2 and attention layers, a shared MLP beside any experts, and four constant multipliers."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, CountOrZero, Epsilon, Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.experts import USUAL_NAMES, ExpertNames, MixtureOfExperts, Router
from tailrace_engine.layers.linear import QKV, GatedMLP, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.mamba2 import Mamba2, Mamba2Settings
from tailrace_engine.layers.rotary import Positive, RopeParameters, RotaryEmbedding, read_rope_parameters
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import require
from tailrace_engine.models.hybrid import AttentionMixer, HybridLayer, MambaHybridConfig, Mixer, Taps
from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.experts import Routing

_EXPERT_NAMES = ExpertNames(stacked_up="input_linear.weight", stacked_down="output_linear.weight")


class Granite4Config(MambaHybridConfig, frozen=True, kw_only=True):
    """`intermediate_size` is an expert's."""

    layer_types: list[Literal["linear_attention", "full_attention"]]
    rope_parameters: RopeParameters | None  # None if attention has no positions
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    shared_intermediate_size: Count = 1024
    num_local_experts: CountOrZero = 8
    num_experts_per_tok: CountOrZero = 2
    mamba_expand: Count = 2
    mamba_n_heads: Count = 128
    mamba_d_head: Count | Literal["auto"] = "auto"
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(
            settings,
            hidden_act=("silu", "swish"),
            normalization_function=("rmsnorm",),
            position_embedding_type=("rope", "nope"),
        )
        rope = read_rope_parameters(settings) if settings.get("position_embedding_type") == "rope" else None
        all_mamba = ["mamba"] * (cls.defaults("num_hidden_layers") | settings)["num_hidden_layers"]
        kinds = settings.get("layers_block_type") or settings.get("layer_types", all_mamba)
        return super().translate(settings | {"layer_types": kinds, "rope_parameters": rope})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError(f"num_experts_per_tok is 0, but num_local_experts is {self.num_local_experts}")
        self.require_multiple("mamba_n_heads", of="mamba_n_groups")
        width = self.mamba_expand * self.hidden_size
        if "linear_attention" in self.layer_types and self.mamba.heads * self.mamba.head_size != width:
            raise ValueError(f"mamba_n_heads * mamba_d_head must be {width}, mamba_expand * hidden_size")

    @property
    def context_limit(self) -> int:
        return max(
            self.max_position_embeddings, self.rope_parameters.yarn_context if self.rope_parameters else 0
        )

    @property
    def layer_width(self) -> float:
        inner = self.num_local_experts * self.intermediate_size + self.shared_intermediate_size
        return super().layer_width + self.mlp_matrices * (inner - self.intermediate_size)

    @property
    def mamba(self) -> Mamba2Settings:
        usual_size = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return Mamba2Settings(
            heads=self.mamba_n_heads,
            head_size=usual_size if self.mamba_d_head == "auto" else self.mamba_d_head,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            dt_limits=self.time_step_limit,
            projection_bias=self.mamba_proj_bias,
            convolution_bias=self.mamba_conv_bias,
        )


class Granite4Experts:
    def __init__(self, loader: Loader, config: Granite4Config) -> None:
        self._kernels, self._tp_group = loader.kernels, loader.tp_group
        loader = replace(loader, tp_group=None)  # Both parts give partial sums, which one collective adds.
        hidden, count, moe = config.hidden_size, config.num_local_experts, loader.at("block_sparse_moe")
        # transformers can also save these tensors under the names that it gives every family's experts.
        is_renamed = f"{moe.prefix}router.weight" in loader.files.unread
        router_name, names = ("router", USUAL_NAMES) if is_renamed else ("router.layer", _EXPERT_NAMES)
        router = Router(moe, router_name, hidden, count, Routing(config.num_experts_per_tok))
        self._routed = MixtureOfExperts(moe, router, count, hidden, config.intermediate_size, names=names)
        self._shared = _shared_mlp(loader, config)

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        x = norm.add_forward(x, residual)
        out = self._kernels.add(self._routed.forward(x, context), self._shared.forward(x, context))
        return self._tp_group.all_reduce(out) if self._tp_group else out


@dataclass
class Granite4Layer(HybridLayer):
    kernels: Kernels
    residual_multiplier: float

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.kernels.scale(self.mixer.out.forward(x, context), self.residual_multiplier)
        x = self.mlp.norm_forward(x, residual, self.mlp_norm, context)
        return self.kernels.scale(x, self.residual_multiplier)


class Granite4(Decoder):
    config_class = Granite4Config
    body_name, embedding_name = "model", "embed_tokens"

    def build(self, loader: Loader, config: Granite4Config) -> None:
        self._config, hidden, epsilon = config, config.hidden_size, config.rms_norm_eps
        rope, device = config.rope_parameters, loader.kernels.device
        rotary = RotaryEmbedding(rope, config.heads.size, self.context_limit, device) if rope else None

        def mixer(at: Loader, number: int) -> Mixer:
            if config.layer_types[number] == "linear_attention":
                return Mamba2(at.at("mamba"), hidden, config.mamba, epsilon)
            at, heads, bias = at.at("self_attn"), config.heads, config.attention_bias
            return AttentionMixer(
                QKVParallelLinear(at, QKV, hidden, heads, bias),
                Attention(at, heads, rotary, scale=config.attention_multiplier),
                RowParallelLinear(at, "o_proj", heads.width, hidden, bias),
            )

        def layer(at: Loader, number: int) -> Granite4Layer:
            return Granite4Layer(
                RMSNorm(at, "input_layernorm", hidden, epsilon),
                mixer(at, number),
                RMSNorm(at, "post_attention_layernorm", hidden, epsilon),
                Granite4Experts(at, config) if config.num_local_experts else _shared_mlp(at, config),
                self.kernels,
                config.residual_multiplier,
            )

        self.final_norm = RMSNorm(loader, "norm", hidden, epsilon)
        self.build_layers(loader, "layers", layer)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x, residual = super().embed(token_ids, context)
        return self.kernels.scale(x, self._config.embedding_multiplier), residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.scale(super().logits(hidden), 1 / self._config.logits_scaling)


def _shared_mlp(loader: Loader, config: Granite4Config) -> GatedMLP:
    names = "input_linear", "output_linear"
    return GatedMLP(loader.at("shared_mlp"), config.hidden_size, config.shared_intermediate_size, names=names)
