"""Nemotron-H: each layer is one block, of Mamba-2, attention without positions, an MLP or experts."""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec
from torch import Tensor

from tailrace_engine.checkpoint.model_config import Count, Epsilon, Settings
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.experts import ExpertNames, Experts, Router
from tailrace_engine.layers.linear import (
    MLP,
    QKV,
    ColumnParallelLinear,
    Linear,
    QKVParallelLinear,
    RowParallelLinear,
)
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.mamba2 import Mamba2, Mamba2Settings
from tailrace_engine.models.decoder import Decoder, DecoderLayer
from tailrace_engine.models.decoder_config import require
from tailrace_engine.models.hybrid import AttentionMixer, MambaHybridConfig, Mixer, Taps
from tailrace_kernels.interface.experts import Routing

_PATTERN = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLD_NAMES = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "num_local_experts": "n_routed_experts",
}
_EXPERT_NAMES = ExpertNames(gate=None, stacked_up="experts.up_proj")


class NemotronHConfig(MambaHybridConfig, frozen=True, kw_only=True):
    mlp_matrices = 2

    layer_types: list[Literal["linear_attention", "full_attention", "mlp", "moe"]]
    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: Epsilon = 1e-5
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(
            settings,
            mlp_hidden_act=("relu2",),
            mamba_hidden_act=("silu", "swish"),
            attention_bias=(False,),
            sliding_window=(None,),
            residual_in_fp32=(False,),
            n_shared_experts=(1,),
        )
        if (kinds := settings.get("layer_types") or settings.get("layers_block_type")) is None:
            pattern = msgspec.convert(settings.get("hybrid_override_pattern", "ME*-"), str)
            if unknown := set(pattern) - _PATTERN.keys():
                raise ValueError(
                    f"hybrid_override_pattern has {min(unknown)!r}, and only M, *, - and E are known"
                )
            kinds = [_PATTERN[letter] for letter in pattern]
        renamed = {new: settings[old] for old, new in _OLD_NAMES.items() if old in settings}
        return super().translate(settings | renamed | {"layer_types": kinds, "num_hidden_layers": len(kinds)})

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("mamba_num_heads", of="n_groups")

    @property
    def layer_width(self) -> float:
        routed = self.n_routed_experts * self.moe_intermediate_size
        routed_share = (self.moe_latent_size or self.hidden_size) / self.hidden_size
        widths = {
            "linear_attention": 3 * self.mamba_num_heads * self.mamba_head_dim,
            "full_attention": 2 * (self.heads.query_heads + self.heads.kv_heads) * self.heads.size,
            "mlp": self.mlp_matrices * self.intermediate_size,
            "moe": self.mlp_matrices * (routed * routed_share + self.moe_shared_expert_intermediate_size),
        }
        return sum(widths[kind] for kind in self.layer_types) / self.num_hidden_layers

    @property
    def mamba(self) -> Mamba2Settings:
        return Mamba2Settings(
            heads=self.mamba_num_heads,
            head_size=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            dt_limits=self.time_step_limit,
            projection_bias=self.use_bias,
            convolution_bias=self.use_conv_bias,
        )


class SquaredReluMLP:
    def __init__(self, loader: Loader, hidden: int, inner: int, bias: bool) -> None:
        self._kernels, own = loader.kernels, loader.own_inner("down_proj", inner)
        self._up = ColumnParallelLinear(loader, "up_proj", hidden, inner, bias, own)
        self._down = RowParallelLinear(loader, "down_proj", inner, hidden, bias, own)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._down.forward(self._kernels.activate(self._up.forward(x, context), "relu2"), context)

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        x = self._up.norm_forward(x, residual, norm, context)
        return self._down.forward(self._kernels.activate(x, "relu2"), context)


class NemotronHExperts:
    """With a `moe_latent_size`, the routed experts work between a projection to that size and one back."""

    def __init__(self, loader: Loader, config: NemotronHConfig) -> None:
        self._kernels, self._tp_group = loader.kernels, loader.tp_group
        loader = replace(loader, tp_group=None)  # The parts give partial sums, which one collective adds.
        hidden, count, bias = config.hidden_size, config.n_routed_experts, config.mlp_bias
        routing = Routing(
            config.num_experts_per_tok,
            scoring="sigmoid",
            choice_bias=loader.floats("gate.e_score_correction_bias", count),
            groups=config.n_group,
            top_groups=config.topk_group,
            renormalize=config.norm_topk_prob,
        )
        self._router = Router(loader, "gate", hidden, count, routing, config.routed_scaling_factor)
        latent, inner = config.moe_latent_size, config.moe_intermediate_size
        self._experts = Experts(loader, count, latent or hidden, inner, "relu2", _EXPERT_NAMES)
        self._latent: tuple[Linear, Linear] | None = None
        if latent:
            into = StoredMatrix("fc1_latent_proj", latent, hidden)
            # The way back maps a partial sum, so it counts as row-parallel, and only one rank adds its bias.
            back = StoredMatrix("fc2_latent_proj", hidden, latent, Shard(1, [range(latent)]))
            self._latent = Linear(loader, [into], bias), Linear(loader, [back], bias)
        shared_inner = config.moe_shared_expert_intermediate_size
        self._shared = SquaredReluMLP(loader.at("shared_experts"), hidden, shared_inner, bias)

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        x = norm.add_forward(x, residual)
        choice = self._router.forward(x)
        if self._latent:
            into, back = self._latent
            routed = back.forward(self._experts.forward(into.forward(x, context), choice), context)
        else:
            routed = self._experts.forward(x, choice)
        out = self._kernels.add(routed, self._shared.forward(x, context))
        return self._tp_group.all_reduce(out) if self._tp_group else out


@dataclass
class MixerBlock:
    norm: RMSNorm
    mixer: Mixer

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.mixer.mix(x, residual, self.norm, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.mixer.out.forward(x, context)


@dataclass
class MLPBlock:
    norm: RMSNorm
    mlp: MLP

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return x

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.mlp.norm_forward(x, residual, self.norm, context)


class NemotronH(Decoder):
    config_class = NemotronHConfig
    body_name, embedding_name = "backbone", "embeddings"
    unserved = ("mtp.",)

    def build(self, loader: Loader, config: NemotronHConfig) -> None:
        hidden, heads, epsilon = config.hidden_size, config.heads, config.layer_norm_epsilon

        def block(layer: Loader, number: int) -> DecoderLayer:
            norm, at = RMSNorm(layer, "norm", hidden, epsilon), layer.at("mixer")
            match config.layer_types[number]:
                case "linear_attention":
                    return MixerBlock(norm, Mamba2(at, hidden, config.mamba, epsilon))
                case "full_attention":
                    qkv = QKVParallelLinear(at, QKV, hidden, heads)
                    out = RowParallelLinear(at, "o_proj", heads.width, hidden)
                    return MixerBlock(norm, AttentionMixer(qkv, Attention(at, heads), out))
                case "mlp":
                    return MLPBlock(
                        norm, SquaredReluMLP(at, hidden, config.intermediate_size, config.mlp_bias)
                    )
                case "moe":
                    return MLPBlock(norm, NemotronHExperts(at, config))

        self.final_norm = RMSNorm(loader, "norm_f", hidden, epsilon)
        self.build_layers(loader, "layers", block)
