"""Latent attention as ordinary attention with one KV head, whose values repeat the start of its keys."""

import torch
from torch import Tensor

from tailrace_kernels.interface import Kernels, LatentKernels, RaggedBatch
from tailrace_kernels.reference.attention import paged_attention


class ReferenceLatent(LatentKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def allocate(self, layers: int, blocks: int, latent_size: int, rotary_size: int) -> Tensor:
        shape = layers, blocks, self._kernels.block_size, 1, latent_size + rotary_size
        return torch.empty(shape, device=self._kernels.device, dtype=self._kernels.dtype)

    def store(self, latents: Tensor, rotary_keys: Tensor, layer_kv: Tensor, slots: Tensor) -> None:
        layer_kv.flatten(0, 2)[slots] = torch.cat([latents, rotary_keys], dim=1)

    def attention(
        self, queries: Tensor, rotary_queries: Tensor, layer_kv: Tensor, batch: RaggedBatch, scale: float
    ) -> Tensor:
        latents = layer_kv[..., : queries.shape[2]]
        return paged_attention(torch.cat([queries, rotary_queries], dim=2), layer_kv, latents, batch, scale)

    def pack_heads(self, weights: Tensor) -> Tensor:
        return weights.to(self._kernels.device, self._kernels.dtype)

    def head_linear(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", torch.unflatten(x, 1, (len(weights), -1)), weights).flatten(1)
