"""`LatentKernels` from the ordinary kernels. `attention_kernels` describes the cache."""

import torch
from torch import Tensor

from tailrace_kernels.interface import LatentKernels, RaggedBatch
from tailrace_kernels.triton import attention, rotary
from tailrace_kernels.triton.backend import TritonKernels
from tailrace_kernels.triton.kv_blocks import BlockShape
from tailrace_kernels.triton.matmul import Matmul


class TritonLatent(LatentKernels):
    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels, self._matmul = kernels, Matmul()

    def allocate(self, layers: int, blocks: int, latent_size: int, rotary_size: int) -> Tensor:
        shape = BlockShape(1, latent_size, rotary_size)
        return shape.allocate(layers, blocks, self._kernels.device, self._kernels.kv_dtype)

    def store(self, latents: Tensor, rotary_keys: Tensor, layer_kv: Tensor, slots: Tensor) -> None:
        shape = BlockShape(1, latents.shape[1], rotary_keys.shape[1])
        rotary.rotate_and_store(torch.cat([latents, rotary_keys], dim=1), layer_kv, shape, slots, None, None)

    def attention(
        self, queries: Tensor, rotary_queries: Tensor, layer_kv: Tensor, batch: RaggedBatch, scale: float
    ) -> Tensor:
        shape, gpu = BlockShape(1, queries.shape[2], rotary_queries.shape[2]), self._kernels.gpu
        return attention.paged_attention(
            queries, layer_kv, shape, batch, scale, 0, True, 0.0, gpu, rotary_queries=rotary_queries
        )

    def pack_heads(self, weights: Tensor) -> Tensor:
        return weights.to(self._kernels.device, self._kernels.dtype).contiguous()

    def head_linear(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._matmul(x, weights, None, x.dtype, self._kernels.gpu)
