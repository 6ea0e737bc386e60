"""The bidirectional transformer layers that BERT, SigLIP and the encoders of Whisper, BART and T5 share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import msgspec
import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import scratch_batch
from tailrace_engine.layers.linear import GELUS, GeluMLP, Heads, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_kernels.interface import Kernels

# Sequences pass through in groups of about this many tokens, which bounds memory and suits a CPU's caches.
GROUP_TOKENS = {"cpu": 1024, "cuda": 16384}


class EncoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The names and defaults are those of BERT's config.json."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12


class EncoderNames(msgspec.Struct, frozen=True, kw_only=True):
    """A family's module names. Those of layer `n` are under `{layers}.{n}.`."""

    layers: str
    qkv: tuple[str, str, str] = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    attention_out: str = "self_attn.out_proj"
    attention_norm: str
    mlp: tuple[str, str]
    mlp_norm: str
    final_norm: str | None = None  # An encoder that has one is pre-norm, and any other is post-norm.
    key_bias: bool = True


class _EncoderLayer:
    def __init__(self, loader: Loader, config: EncoderConfig, names: EncoderNames, heads: Heads) -> None:
        hidden = config.hidden_size
        self.attention_norm = LayerNorm(loader, names.attention_norm, hidden, config.layer_norm_eps)
        self.mlp_norm = LayerNorm(loader, names.mlp_norm, hidden, config.layer_norm_eps)
        self.qkv = QKVParallelLinear(loader, names.qkv, hidden, heads, (True, names.key_bias, True))
        self.out = RowParallelLinear(loader, names.attention_out, hidden, hidden, bias=True)
        self.mlp = GeluMLP(loader, names.mlp, hidden, config.intermediate_size, GELUS[config.hidden_act])
        loader.finish()


class EncoderStack(ABC):
    """Its layers keep no state between calls, so they all overwrite one scratch KV cache."""

    def __init__(self, kernels: Kernels, heads: Heads, *, is_pre_norm: bool) -> None:
        self._kernels, self._heads, self._is_pre_norm = kernels, heads, is_pre_norm
        try:
            self._kv = self._allocate_kv(1)
        except ValueError as error:  # The back end has no kernels for such heads.
            raise TailraceError(str(error)) from error

    @abstractmethod
    def run_layers(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        """One group's final states, under the rules of `Kernels.deferred`. Only pre-norm has a residual."""

    def forward(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Final states for embeddings `[tokens, hidden]`, which are sequences of `lengths` end to end."""
        if sum(lengths) != len(x) or min(lengths, default=1) < 1:
            raise ValueError(f"the lengths must be positive and add up to {len(x)}, but are {list(lengths)}")
        hidden, start = torch.empty_like(x), 0
        for group in _groups(lengths, GROUP_TOKENS[self._kernels.device.type]):
            end, batch = start + sum(group), scratch_batch(self._kernels, group)
            if (blocks := sum(-(-length // self._kernels.block_size) for length in group)) > len(self._kv):
                self._kv = self._allocate_kv(max(blocks, 2 * len(self._kv)))
            context, residual = ForwardContext([self._kv], [batch]), None
            if self._is_pre_norm:
                residual = torch.zeros_like(x[start:end])
            hidden[start:end] = self._kernels.deferred(
                partial(self.run_layers, x[start:end], residual, context)
            )
            start = end
        return hidden

    def attend(
        self, qkv: Tensor, context: ForwardContext, scale: float, bias: Tensor | None = None
    ) -> Tensor:
        (scratch,), (batch,) = context.caches, context.batches
        queries = self._kernels.store_kv(qkv, self._heads.size, scratch, batch.slots)
        return self._kernels.attention(queries, scratch, batch, scale, causal=False, position_bias=bias)

    def _allocate_kv(self, blocks: int) -> Tensor:
        return self._kernels.allocate_kv(1, blocks, self._heads.kv_heads, self._heads.size, exact=True)[0]


class Encoder(EncoderStack):
    """Layers with biases, layer norms and a GELU."""

    def __init__(self, loader: Loader, config: EncoderConfig, names: EncoderNames) -> None:
        if config.hidden_act not in GELUS:
            raise TailraceError(
                f"the encoder's activation is {config.hidden_act!r}; supported are {', '.join(GELUS)}"
            )
        layers, count = config.num_hidden_layers, config.num_attention_heads
        if min(layers, count) < 1 or config.hidden_size % count:
            raise TailraceError(
                f"an encoder needs a layer, and heads that divide its hidden size, but config.json gives "
                f"{layers} layers, {count} heads and a size of {config.hidden_size}"
            )
        heads = Heads(count, count, config.hidden_size // count)
        super().__init__(loader.kernels, heads, is_pre_norm=bool(names.final_norm))
        self._layers = [
            _EncoderLayer(loader.at(f"{names.layers}.{n}"), config, names, heads) for n in range(layers)
        ]
        self._final_norm = None
        if names.final_norm:
            self._final_norm = LayerNorm(loader, names.final_norm, config.hidden_size, config.layer_norm_eps)

    def run_layers(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        if self._final_norm is None or residual is None:
            for layer in self._layers:
                x = layer.attention_norm.add_forward(x, self._attend(layer, x, context))
                x = layer.mlp_norm.add_forward(x, layer.mlp.forward(x, context))
            return x
        for layer in self._layers:
            x = self._attend(layer, layer.attention_norm.add_forward(x, residual), context)
            x = layer.mlp.forward(layer.mlp_norm.add_forward(x, residual), context)
        return self._final_norm.add_forward(x, residual)

    def _attend(self, layer: _EncoderLayer, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.attend(layer.qkv.forward(x, context), context, self._heads.size**-0.5)
        return layer.out.forward(x, context)


def _groups(lengths: Sequence[int], most_tokens: int) -> list[list[int]]:
    """Group the consecutive sequences that begin within the same `most_tokens` tokens."""
    starts = itertools.accumulate(lengths, initial=0)
    by_stretch = itertools.groupby(zip(lengths, starts, strict=False), lambda pair: pair[1] // most_tokens)
    return [[length for length, _ in group] for _, group in by_stretch]
