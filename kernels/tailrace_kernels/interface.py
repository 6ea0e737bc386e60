"""The operations that every back end provides.

On a batch-invariant back end, each row of a result is a function of that row's inputs alone: never of
its neighbours, the batch's size, how a prompt was chunked, which blocks hold it, or the thread count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace_kernels.logit_options import LogitOptions, process_in_torch
from tailrace_kernels.lora import Lora, LoraLimits, TorchLora

PackedWeight = Any
"""A matrix in the layout that one back end prefers. Only that back end looks inside."""

Gelu = Literal["gelu", "gelu_tanh"]
"""The exact function, or its tanh approximation."""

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


@dataclass(frozen=True, slots=True)
class Fp8Matrix:
    """A checkpoint's E4M3 weights, and how it means their inputs to be rounded to E4M3."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups], each for `group` neighbouring inputs
    group: int
    input_group: int | None  # how many of a token's inputs share a scale; None if inputs are not rounded
    input_scale: float | None  # None to take each from the largest input that shares it

    def widened(self) -> Tensor:
        """float32."""
        wide = self.values.float()
        for columns, scales in zip(torch.split(wide, self.group, dim=1), self.scales.T, strict=True):
            columns *= scales[:, None]
        return wide


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class HeadNorms(NamedTuple):
    """An RMS norm of each query head and each key head."""

    query_weight: Tensor  # [head_size]
    key_weight: Tensor
    epsilon: float


LayerStack = Callable[[Tensor, Tensor, RaggedBatch, Tensor], Tensor]
"""A model's layers: `(x, residual, batch, kv)` to hidden states. It adds to `residual` in place."""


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


class Kernels(Protocol):
    """One back end. Activations and the KV cache are `dtype` tensors on `device`."""

    name: str
    device: torch.device
    dtype: torch.dtype
    block_size: int

    def pack(self, weight: Tensor) -> PackedWeight:
        """Lay out a checkpoint's `[outputs, inputs]` matrix for `linear` and `embed`."""

    def pack_fp8(self, parts: Sequence[Fp8Matrix | Tensor]) -> PackedWeight:
        """Stack matrices for `linear` and `logits`. A back end with no FP8 product widens them."""
        return self.pack(torch.cat([part if isinstance(part, Tensor) else part.widened() for part in parts]))

    def embed(self, token_ids: Tensor, table: PackedWeight) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are held once. int32 `[tokens]` in."""

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
        """`[tokens, inputs]` to `[tokens, outputs]`."""

    def linear_gelu(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, kind: Gelu) -> Tensor:
        """These two operations in a row. A back end may fuse them."""
        return self.gelu(self.linear(x, weight, bias), kind)

    def logits(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """`linear` with a float32 result in fresh memory, never rounded to `dtype` on the way."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def gelu(self, x: Tensor, kind: Gelu = "gelu") -> Tensor:
        """Of each element of `[tokens, width]`."""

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
        """These three operations in a row. A back end may fuse them."""
        projected = self.linear(self.add_rms_norm(x, residual, norm_weight, epsilon), weight, bias)
        return self.gated_silu(projected) if gated else projected

    def lora(self, limits: LoraLimits) -> Lora:
        """What adds the adapters' terms to a model's products. It cannot be part of a `replayable` stack."""
        return TorchLora()

    def allocate_kv(
        self, layers: int, blocks: int, kv_heads: int, head_size: int, *, exact: bool = False
    ) -> Tensor:
        """An uninitialized cache, `[layers, blocks, ...]`. The layout inside a block is the back end's own.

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
        layer_kv: Tensor,
        batch: RaggedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        """Apply any `norms` and rotary embedding, store keys and values, and return the queries.

        `qkv` is `[tokens, (heads + 2 * kv_heads) * head_size]` and may be overwritten. `cos_sin` is float32
        `[positions, head_size]`, cosines then sines; element `i` pairs with `i + head_size / 2`. The
        queries are `[tokens, heads, head_size]`.
        """

    def store_kv(self, qkv: Tensor, head_size: int, layer_kv: Tensor, slots: Tensor) -> Tensor:
        """`rotate_and_store` with no rotation, to int64 `slots`. `qkv` may hold keys and values alone."""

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
    ) -> Tensor:
        """Attention over blocks read in place, for the whole batch. `[tokens, heads * head_size]`.

        With a `window`, a token sees only that many positions, its own included. If not `causal`, there is no
        window, and each query sees its sequence's whole context, which may have any length from 1.
        A `softcap` turns each score into `softcap * tanh(score / softcap)`. The batch's `positions` and
        `slots` are not read.
        """

    def replayable(self, stack: LayerStack) -> LayerStack:
        """The same function, which the back end may record once and then repeat without running its Python.

        So `stack` must compute only with the operations from `linear` to `attention`, each on whole tensors,
        and choose them by shapes alone.
        """
        return stack

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        """Change some rows of contiguous float32 logits in place. Every back end gives the same bits."""
        process_in_torch(logits, options)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """One token from each row of float32 `[rows, vocabulary]` logits, which stay as they are. int32.

        Every back end gives the token that `torch_sampling` does, unless the choice is within rounding.
        """

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        """Log-softmax of float32 logits at the int32 `chosen` tokens and at the `k >= 0` likeliest."""
