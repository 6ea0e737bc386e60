"""The operations that every back end provides.

On a batch-invariant back end, each row of a result is a function of that row's inputs alone: never of
its neighbours, the batch's size, how a prompt was chunked, which blocks hold it, or the thread count.

An activation that an operation reads may be a slice of the columns of a wider tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace_kernels.interface.experts import ExpertKernels
from tailrace_kernels.interface.recurrent import RecurrentKernels
from tailrace_kernels.logit_options import LogitOptions
from tailrace_kernels.lora import Lora, LoraLimits
from tailrace_kernels.quantization import Matrix

PackedWeight = Any
"""A matrix in the layout that one back end prefers. Only that back end looks inside."""

Quantization = Literal["int8", "w8a8", "int4"]
Gelu = Literal["gelu", "gelu_tanh"]
"""The exact GELU, or its tanh approximation."""

Activation = Literal[Gelu, "quick_gelu", "silu", "relu", "relu2", "sigmoid", "tanh", "identity"]
"""`quick_gelu` is `x * sigmoid(1.702 * x)`, and `relu2` is the square of ReLU."""

NO_TOKEN = -1
"""What `sample` gives for a row that has a NaN or no finite logit."""


@dataclass(frozen=True, slots=True)
class RaggedBatch:
    """Where one step's tokens sit. Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`."""

    query_starts: Tensor  # int32 [sequences + 1]
    context_lengths: Tensor  # int32 [sequences], this step's tokens included
    rows: Tensor  # int32 [sequences], each one's row of `block_table`
    block_table: Tensor  # int32 [rows, blocks]; entries past a context's end hold any valid block
    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int64 [tokens], block * block_size + position % block_size
    max_query_length: int
    max_context_length: int


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class HeadNorms(NamedTuple):
    """An RMS norm of each query head and each key head."""

    query_weight: Tensor  # [head_size], of `dtype` or float32
    key_weight: Tensor
    epsilon: float
    values: bool = False  # whether each value head is normalized too, with no weight


class KVScales(NamedTuple):
    """What a layer's keys and values are divided by, to fit the range of an FP8 cache."""

    key: float
    value: float


LayerStack = Callable[[Tensor, Tensor, Sequence[RaggedBatch], Sequence[Tensor], Sequence[Tensor]], Tensor]
"""A model's layers: `(x, residual, batches, caches, extras)` to hidden states. It changes `residual`.

There is a batch and a cache for each group of layers that share a block table. `extras` are any other tensors
that differ from step to step, and are only read.
"""


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample from each row of logits. The filters apply in the order of the fields."""

    temperatures: Tensor  # float32 [rows]; 0 takes the largest logit, and the lowest ID among equals
    min_p: Tensor  # float32 [rows]; 0 is off
    top_k: Tensor  # int32 [rows]; 0 is off; logits equal to the k-th are kept
    top_p: Tensor  # float32 [rows]; 1 is off; logits equal to the last one needed are kept
    seeds: Tensor  # int64 [rows]
    positions: Tensor  # int32 [rows]; each token's noise is a function of (seed, position, token)
    all_greedy: bool  # known on the host, so that a device need not be asked


class TopLogprobs(NamedTuple):
    """Column 0 is the chosen token. The `k` likeliest follow, best first, the lower ID first among equals."""

    token_ids: Tensor  # int32 [rows, 1 + k]
    logprobs: Tensor  # float32 [rows, 1 + k]
    ranks: Tensor  # int32 [rows], of the chosen token in that same order, from 1


class LatentKernels(Protocol):
    """Multi-head latent attention, whose cache holds one latent and one rotary key for each token.

    Keys and values are never widened. The key projection is applied to the queries instead, and the value
    projection to the result, in prefill as in decoding, so that both give the same bits.
    """

    def allocate(self, layers: int, blocks: int, latent_size: int, rotary_size: int) -> Tensor:
        """An uninitialized cache, `[layers, blocks, ...]`, under the rules of `Kernels.allocate_kv`."""

    def store(self, latents: Tensor, rotary_keys: Tensor, layer_kv: Tensor, slots: Tensor) -> None:
        """Store `[tokens, latent_size]` and `[tokens, rotary_size]` at the int64 `slots`."""

    def attention(
        self, queries: Tensor, rotary_queries: Tensor, layer_kv: Tensor, batch: RaggedBatch, scale: float
    ) -> Tensor:
        """Causal attention in which a score is `scale * (query . latent + rotary_query . rotary_key)`.

        The queries are `[tokens, heads, latent_size]` and `[tokens, heads, rotary_size]`. The values are the
        latents, so the result is `[tokens, heads * latent_size]`.
        """

    def pack_heads(self, weights: Tensor) -> PackedWeight:
        """Pack `[heads, outputs, inputs]`."""

    def head_linear(self, x: Tensor, weights: PackedWeight) -> Tensor:
        """`[tokens, heads * inputs]` to `[tokens, heads * outputs]`, each head by its own matrix."""


class Kernels(Protocol):
    """One back end. Activations and the KV cache are `dtype` tensors on `device`."""

    name: str
    device: torch.device
    dtype: torch.dtype
    block_size: int
    fp8_kv: bool = False  # whether its caches hold E4M3, unless they are `exact`
    quantization: Quantization | None = None  # what `pack` does to a matrix

    # A back end prepares each of these on first use, so a model pays only for those that it needs.
    @property
    def experts(self) -> ExpertKernels: ...

    @property
    def recurrent(self) -> RecurrentKernels: ...

    @property
    def latent(self) -> LatentKernels: ...

    def pack(self, *parts: Matrix) -> PackedWeight:
        """Stack the rows of `[outputs, inputs]` matrices, plain or quantized, for `linear` and `logits`.

        `embed` also takes the result if every part is plain.
        """

    def pack_head(self, *parts: Matrix) -> PackedWeight:
        """`pack` for an LM head or its tied table, which keeps at least 8 bits."""
        return self.pack(*parts)

    def pack_sensitive(self, *parts: Matrix) -> PackedWeight:
        """`pack` for a matrix that `w8a8` and `int4` leave as it is, such as a router."""
        return self.pack(*parts)

    def pack_table(self, table: Tensor) -> PackedWeight:
        """`pack_sensitive` for a matrix that only `embed` reads."""
        return self.pack_sensitive(table)

    def embed(self, token_ids: Tensor, table: PackedWeight) -> Tensor:
        """Look up int32 `[tokens]`. The table is a packed matrix, so tied embeddings are held once."""

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
        """`[tokens, inputs]` to `[tokens, outputs]`."""

    def linear_gelu(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, kind: Gelu) -> Tensor:
        """`linear` and then `activate`, which a back end may fuse."""
        return self.activate(self.linear(x, weight, bias), kind)

    def logits(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """`linear` with a float32 result in fresh memory, never rounded to `dtype` on the way."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """The `weight` of any RMS norm is of `dtype` or float32.

        Here it may also be `[groups, size]`, and each run of `size` columns is then normalized by itself.
        """

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        """`kind(x) * times`, element by element. With `times`, `x` may be one column, which serves for all.

        The result has the type of `x`, which is `dtype`, or float32 for logits.
        """

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Add `y` to contiguous `x` in place, and return `x`."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """Multiply contiguous `x`, of `dtype` or float32, by `factor` in place, and return it."""

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """`x[:, columns]` for int32 `columns`, which puts a checkpoint's outputs in the kernels' order."""

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """`[tokens, 2 * width]` to `silu(first half) * second half`."""

    def add_norm_linear(
        self,
        x: Tensor,
        residual: Tensor,
        norm_weight: Tensor,
        epsilon: float,
        weight: PackedWeight,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> Tensor:
        """`add_rms_norm`, `linear` and, if `gated`, `gated_silu`, which a back end may fuse."""
        projected = self.linear(self.add_rms_norm(x, residual, norm_weight, epsilon), weight, bias)
        return self.gated_silu(projected) if gated else projected

    def lora(self, limits: LoraLimits) -> Lora:
        """The LoRA operation for one model. A `replayable` stack must not call it."""

    def allocate_kv(
        self,
        layers: int,
        blocks: int,
        kv_heads: int,
        head_size: int,
        value_size: int = 0,
        *,
        exact: bool = False,
    ) -> Tensor:
        """An uninitialized cache, `[layers, blocks, ...]`. The layout inside a block is the back end's own.

        Each key has `head_size` elements and each value `value_size`. Here and in the operations below, a
        `value_size` of 0 means `head_size`, and every call on a cache must give the sizes that it has.
        A slot that was never written may hold anything, NaN included, and must not reach a result.
        An `exact` cache holds `dtype`, even if the back end was told to keep caches in a narrower type.
        """

    def gather_blocks(self, kv: Tensor, blocks: Tensor) -> Tensor:
        """A copy of a cache's int64 `blocks`, as `[layers, len(blocks), ...]`."""
        return kv.index_select(1, blocks)

    def scatter_blocks(self, kv: Tensor, blocks: Tensor, dense: Tensor) -> None:
        """Write what `gather_blocks` gave to a cache's distinct int64 `blocks`."""
        kv.index_copy_(1, blocks, dense)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
        layer_kv: Tensor,
        slots: Tensor,
        norms: HeadNorms | None = None,
        value_size: int = 0,
        head_size: int = 0,
        scales: KVScales | None = None,
    ) -> Tensor:
        """Apply any `norms` and rotary embedding, store keys and values at `slots`, and return the queries.

        Each row of `qkv` is a token's query heads, key heads and value heads, and may be overwritten.
        `cos_sin` is float32 `[any, rotary_size]`, cosines then sines. Only a head's first `rotary_size`
        elements turn, of which `i` pairs with `i + rotary_size / 2`. A `head_size` of 0 means `rotary_size`.
        The int32 `positions` pick each token's row of `cos_sin`, and need not be the token's position in its
        context. `slots` are int64. The queries are `[tokens, heads, head_size]`.
        `scales` are given only with `fp8_kv`. The caller undoes them in `attention`'s `scale` and result.
        """

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
        """Rotary embedding alone: `[tokens, heads * rotary_size]` to `[tokens, heads, rotary_size]`."""

    def store_kv(
        self,
        qkv: Tensor,
        head_size: int,
        layer_kv: Tensor,
        slots: Tensor,
        value_size: int = 0,
        scales: KVScales | None = None,
    ) -> Tensor:
        """`rotate_and_store` with no rotation. `qkv` may hold keys and values alone."""

    def attention(
        self,
        queries: Tensor,
        layer_kv: Tensor,
        batch: RaggedBatch,
        scale: float,
        *,
        window: int = 0,
        causal: bool = True,
        softcap: float = 0.0,
        value_size: int = 0,
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """Attention over blocks read in place, for the whole batch. `[tokens, heads * value_size]`.

        With a `window`, a token sees only that many positions, its own included. A block that lies wholly
        before the window of a sequence's first query may have been freed: its entry in the block table may
        name any block of the cache, even one full of NaN, which never reaches a result.
        If not `causal`, there is no window, and each query sees its sequence's whole context, which may have
        any length from 1.
        A `softcap` turns each score into `softcap * tanh(score / softcap)`. `sinks`, float32 `[heads]`,
        are one more score in each softmax, which has no value. The batch's `positions` and `slots` are not
        read: a sequence's queries have the last positions of its context.
        `position_bias` is float32 `[heads, 2 * reach + 1]`. A score, once scaled and capped, gains column
        `reach + distance`, where the distance is the key's position minus the query's, clamped to the reach.
        `lookahead`, int32 `[tokens]`, lets each token of causal attention also see that many positions after
        its own, as far as its context goes. A window still ends at the token's own position, and so limits
        only the earlier keys. Give zeros in the steps that need none, so that one build serves all steps.
        """

    def replayable(self, stack: LayerStack) -> LayerStack:
        """The same function, which the back end may record once and then repeat without running its Python.

        So `stack` must compute only with the operations from `linear` to `attention` and those of `experts`,
        `recurrent` and `latent`, and choose them by shapes alone. It may take views, but make no copy.
        """
        return stack

    def deferred(self, work: Callable[[], Tensor]) -> Tensor:
        """`work()`, whose operations the back end may hold back until all its Python has run.

        So `work` has the limits of a `replayable` stack, and must itself keep its input tensors alive.
        """
        return work()

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        """Apply `options` to contiguous float32 logits in place. Every back end gives the same bits."""

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Sample each row of float32 `[rows, vocabulary]` logits, as int32. The logits do not change.

        Every back end gives the token that `reference.sampling` does, unless the choice is within rounding.
        """

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        """Log-softmax of float32 logits at the int32 `chosen` tokens and at the `k >= 0` likeliest."""
