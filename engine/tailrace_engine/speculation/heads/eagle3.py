"""EAGLE-3: Llama layers over a projection of several of the target's inner states.

The original layout, which SpecForge also writes, has a Llama config and one layer named `midlayer`. The
`speculators` layout nests that config, and numbers its layers.
"""

from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import (
    QKV,
    ColumnParallelLinear,
    GatedMLP,
    QKVParallelLinear,
    RowParallelLinear,
)
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import MRope, RotaryEmbedding, read_rope_parameters
from tailrace_engine.models.decoder_config import DecoderConfig, require
from tailrace_engine.models.llama import LlamaConfig
from tailrace_engine.models.qwen3 import Qwen3Layer
from tailrace_engine.speculation.heads.head import DraftHead, side_by_side
from tailrace_kernels.interface import HeadNorms

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(LlamaConfig, frozen=True, kw_only=True):
    num_hidden_layers: Count = 1
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    target_layers: tuple[int, ...] = ()
    use_aux_hidden_state: bool = True  # If not, it reads the target's final states, as they are.
    norm_before_fc: bool = False  # One norm covers all the target's states.
    fc_norm: bool = False  # Each of the target's states has its own norm.
    norm_before_residual: bool = False
    norm_output: bool = False  # A deeper draft reads the state after the final norm, and not before it.
    mrope_interleaved: bool = False
    layer_types: tuple[str, ...] = ()
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Eagle3Config":
        nested = settings.get("transformer_layer_config")
        return cls.read({"model_type": "llama"} | settings | (nested if isinstance(nested, dict) else {}))

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """`speculators` names the layers whose input is read, and `eagle_config` those whose output is."""
        inner = msgspec.convert(settings.get("eagle_config", {}), dict[str, Any])
        outputs = msgspec.convert(inner.get(_LAYER_IDS) or [], list[int])
        layers = msgspec.convert(settings.get(_LAYER_IDS) or [number + 1 for number in outputs], list[int])
        settings = settings | inner
        require(settings, hidden_act=("silu", "swish"), parallel_drafting=(False,))
        rope = read_rope_parameters(settings, partial_factor=1.0)
        given = settings.get("rope_scaling") or settings.get("rope_parameters", {})
        settings["mrope_interleaved"] = given.get("mrope_interleaved") or False
        return settings | {"rope_parameters": rope, "target_layers": sorted(layers)}

    def window(self, layer: int) -> int:
        slides = self.layer_types[layer : layer + 1] == ("sliding_attention",)
        return (self.sliding_window or 0) if slides else 0

    def fitted_to(self, target: DecoderConfig) -> "Eagle3Config":
        """Published heads often state a far shorter context than they serve, so the target's counts."""
        for name, own, wanted in (
            ("hidden size", self.target_hidden_size or self.hidden_size, target.hidden_size),
            ("vocabulary size", self.vocab_size, target.vocab_size),
        ):
            if own != wanted:
                raise TailraceError(
                    f"it was trained for a model whose {name} is {own}, not {wanted}; use this model's head"
                )
        count = target.num_hidden_layers
        layers = (self.target_layers or (2, count // 2, count - 3)) if self.use_aux_hidden_state else ()
        if not all(1 <= number <= count for number in layers):
            raise TailraceError(
                f"it reads the states after {excerpt(str(list(layers)))} layers, and the model has {count}; "
                f"use this model's head, or correct its {_LAYER_IDS}"
            )
        return msgspec.structs.replace(
            self, target_layers=layers, max_position_embeddings=target.context_limit
        )


class _Layer(Qwen3Layer):
    def head_norms(self, loader: Loader, config: LlamaConfig) -> HeadNorms | None:  # type: ignore[override]
        has_norms = f"{loader.prefix}q_norm.weight" in loader.files.unread
        return super().head_norms(loader, config) if has_norms else None


class _FirstLayer(_Layer):
    """Its attention reads the embedding and the state, and only the state starts the residual."""

    def __init__(self, loader: Loader, config: Eagle3Config, rotary: RotaryEmbedding) -> None:
        hidden, heads, self_attn = config.hidden_size, config.heads, loader.at("self_attn")
        self._kernels, self._norm_before_residual = loader.kernels, config.norm_before_residual
        embedding_norm, state_norm, self.mlp_norm = (
            RMSNorm(loader, name, hidden, config.rms_norm_eps)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self.attention_norm = side_by_side(embedding_norm, state_norm)
        self.qkv = QKVParallelLinear(self_attn, QKV, 2 * hidden, heads, config.attention_bias)
        head_norms = self.head_norms(self_attn, config)
        self.attention = Attention(self_attn, heads, rotary, config.window(0), head_norms)
        self.out = RowParallelLinear(self_attn, "o_proj", heads.width, hidden, config.attention_bias)
        self.mlp = GatedMLP(loader.at("mlp"), hidden, config.intermediate_size, config.mlp_bias)

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        normalized = self.attention_norm.forward(x)
        self._kernels.add(residual, (normalized if self._norm_before_residual else x)[:, residual.shape[1] :])
        return self.attention.forward(self.qkv.forward(normalized, context), context)


class _NormLeftToLogits(RMSNorm):
    def add_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add(x, residual)


class Eagle3(DraftHead):
    def build(self, loader: Loader, config: Eagle3Config) -> None:
        hidden, rope, device = config.hidden_size, config.rope_parameters, loader.kernels.device
        rotary = RotaryEmbedding(rope, config.heads.size, self.context_limit, device)
        if rope.mrope_section and self.target.mrope:
            self.mrope = MRope(rope, config.heads.size, (), interleaved=config.mrope_interleaved)
        is_original = f"{loader.prefix}midlayer.hidden_norm.weight" in loader.files.unread
        self.layers.append(_FirstLayer(loader.at("midlayer" if is_original else "layers.0"), config, rotary))
        for number in range(1, config.num_hidden_layers):
            self.layers.append(_Layer(loader.at(f"layers.{number}"), config, rotary, number))
        norm_class = RMSNorm if config.norm_output else _NormLeftToLogits
        self.final_norm = norm_class(loader, "norm", hidden, config.rms_norm_eps)
        self._build_projection(loader, config)
        self._build_lm_head(Loader(loader.files, loader.kernels), config)
        if hidden != self.target.hidden_size and not (self._own_embeddings and self._lm_head and self._fc):
            raise TailraceError(
                "its hidden size is not the model's, so it needs embed_tokens, fc and lm_head"
            )
        loader.finish()
        loader.files.skip(lambda name: name.startswith(("t2d", "verifier_")))  # Only training reads these.
        loader.files.refuse_unused()

    def combine(self, states: Tensor) -> Tensor:
        for norm in self._fc_norms:
            states = norm.forward(states)
        return self._fc.forward(states, ForwardContext(())) if self._fc else states

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary, so that each token meets the noise that the target gives it."""
        if isinstance(self.final_norm, _NormLeftToLogits):
            hidden = self.final_norm.forward(hidden)
        if self._lm_head is None:
            return self.target.logits(hidden)
        own = self.kernels.logits(hidden, self._lm_head)
        if self._target_ids is None:
            return own
        return own.new_full((len(own), self.vocabulary_size), -torch.inf).index_copy_(
            1, self._target_ids, own
        )

    def _find_body(self, names: set[str]) -> str:
        return "model." if "model.norm.weight" in names else ""

    def _build_projection(self, loader: Loader, config: Eagle3Config) -> None:
        self.target_layers, size, epsilon = config.target_layers, self.target.hidden_size, config.rms_norm_eps
        count = len(self.target_layers)
        self._fc = ColumnParallelLinear(loader, "fc", count * size, self.hidden_size) if count else None
        self._fc_norms: list[RMSNorm] = []
        if not count:
            loader.files.skip(lambda name: name.startswith(f"{loader.prefix}fc."))
            return
        if config.norm_before_fc:
            self._fc_norms.append(RMSNorm(loader, "input_norm", count * size, epsilon))
        if config.fc_norm:
            each = (RMSNorm(loader, f"fc_norm.{number}", size, epsilon) for number in range(count))
            self._fc_norms.append(side_by_side(*each))

    def _build_lm_head(self, loader: Loader, config: Eagle3Config) -> None:
        """`d2t` has what to add to each ID of a reduced vocabulary, to get the target's ID."""
        size, files = config.draft_vocab_size or self.vocabulary_size, loader.files
        self._lm_head = self._target_ids = None
        if size != self.vocabulary_size or "lm_head.weight" in files.unread:
            self._lm_head = self.kernels.pack_head(
                files.take_matrix("lm_head.weight", (size, self.hidden_size), None)
            )
        if size != self.vocabulary_size or "d2t" in files.unread:
            offsets = files.take_integers("d2t", size)
            ids = torch.arange(size) + offsets
            if ids.min() < 0 or ids.max() >= self.vocabulary_size or len(set(ids.tolist())) < size:
                raise TailraceError(
                    f"its d2t does not name {size} of {self.vocabulary_size} tokens, each once"
                )
            if size != self.vocabulary_size or offsets.any():
                self._target_ids = ids.to(self.kernels.device)
