"""`Kernels` in the most obvious torch, which is slow and not batch-invariant."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.interface import (
    Activation,
    HeadNorms,
    Kernels,
    KVScales,
    LayerNorm,
    RaggedBatch,
    SamplingBatch,
    TopLogprobs,
)
from tailrace_kernels.logit_options import LogitOptions
from tailrace_kernels.lora import Lora, LoraGroup, LoraLimits
from tailrace_kernels.quantization import Matrix, stack_widened
from tailrace_kernels.reference import sampling
from tailrace_kernels.reference.attention import paged_attention
from tailrace_kernels.reference.experts import ReferenceExperts
from tailrace_kernels.reference.latent import ReferenceLatent
from tailrace_kernels.reference.recurrent import ReferenceRecurrent
from tailrace_kernels.staging import upload

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": torch.clone,
}


class ReferenceKernels(Kernels):
    """Computes in float32 and rounds each result to `dtype`. `Kernels` documents the operations."""

    name = "reference"
    block_size = 16

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @cached_property
    def experts(self) -> ReferenceExperts:
        return ReferenceExperts(self)

    @cached_property
    def recurrent(self) -> ReferenceRecurrent:
        return ReferenceRecurrent(self.device)

    @cached_property
    def latent(self) -> ReferenceLatent:
        return ReferenceLatent(self)

    def pack(self, *parts: Matrix) -> Tensor:
        return stack_widened(parts).to(self.device, self.dtype)

    def embed(self, token_ids: Tensor, table: Tensor) -> Tensor:
        return table[token_ids]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x.float(), weight.float())

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = torch.unflatten(x.float(), -1, weight.shape)
        mean_square = wide.square().mean(dim=-1, keepdim=True)
        return (wide * torch.rsqrt(mean_square + epsilon) * weight).reshape(x.shape).to(self.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        residual += x
        return self.rms_norm(residual, weight, epsilon)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        weight, bias = norm.weight.float(), norm.bias.float()
        return functional.layer_norm(x.float(), weight.shape, weight, bias, norm.epsilon).to(self.dtype)

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        residual += x
        return self.layer_norm(residual, norm)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        activated = _ACTIVATIONS[kind](x.float())
        return (activated if times is None else activated * times).to(x.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[:, columns]

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (functional.silu(gate) * up).to(self.dtype)

    def lora(self, limits: LoraLimits) -> Lora:
        return TorchLora()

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
        shape = (layers, blocks, self.block_size, kv_heads, head_size + (value_size or head_size))
        return torch.empty(shape, device=self.device, dtype=self.dtype)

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
        rotary_size, head_size = cos_sin.shape[1], head_size or cos_sin.shape[1]
        queries, keys, values = _split_heads(qkv, head_size, layer_kv)
        if norms:
            queries = self.rms_norm(queries, norms.query_weight, norms.epsilon)
            keys = self.rms_norm(keys, norms.key_weight, norms.epsilon)
            if norms.values:
                values = self.rms_norm(values, values.new_ones(values.shape[2]), norms.epsilon)
        heads = torch.cat([queries, keys], dim=1)
        heads[..., :rotary_size] = self.rotate(heads[..., :rotary_size].flatten(1), cos_sin, positions)
        qkv = torch.cat([heads.flatten(1), values.flatten(1)], dim=1)
        return self.store_kv(qkv, head_size, layer_kv, slots, value_size, scales)

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
        first, second = torch.unflatten(x, 1, (-1, cos_sin.shape[1])).float().chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(self.dtype)

    def store_kv(
        self,
        qkv: Tensor,
        head_size: int,
        layer_kv: Tensor,
        slots: Tensor,
        value_size: int = 0,
        scales: KVScales | None = None,
    ) -> Tensor:
        queries, keys, values = _split_heads(qkv, head_size, layer_kv)
        if scales:
            keys, values = keys / scales.key, values / scales.value
        layer_kv.flatten(0, 1)[slots] = torch.cat([keys, values], dim=-1)
        return queries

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
        keys, values = layer_kv.tensor_split([queries.shape[2]], dim=-1)
        return paged_attention(
            queries, keys, values, batch, scale, window, causal, softcap, sinks, position_bias, lookahead
        )

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        sampling.process_logits(logits, options)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        return sampling.top_logprobs(logits, chosen, k)


def _split_heads(qkv: Tensor, head_size: int, layer_kv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each `[tokens, heads, size]`."""
    kv_heads, both_sizes = layer_kv.shape[-2:]
    first_key = qkv.shape[1] - kv_heads * both_sizes
    queries, keys, values = qkv.tensor_split([first_key, first_key + kv_heads * head_size], dim=1)
    return (
        queries.reshape(len(qkv), first_key // head_size, head_size),
        keys.reshape(len(qkv), kv_heads, head_size),
        values.reshape(len(qkv), kv_heads, both_sizes - head_size),
    )


class TorchLora(Lora):
    """Unlike the other back ends' LoRA, this one is not batch-invariant and cannot be captured in a graph."""

    def assign(self, groups: list[LoraGroup]) -> None:
        self._groups = [(group, upload(group.tokens, np.int64, group.values.device)) for group in groups]

    def add(self, out: Tensor, x: Tensor, product: int) -> None:
        for group, tokens in self._groups:
            for start, rank, first, columns in group.terms[product].tolist():
                if rank:
                    middle = start + rank * x.shape[1]
                    down = group.values[start:middle].view(rank, -1)
                    up = group.values[middle : middle + rank * columns].view(rank, -1)
                    out[tokens, first : first + columns] += x[tokens] @ down.T @ up
