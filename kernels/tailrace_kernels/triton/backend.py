"""`Kernels` for an NVIDIA GPU, or for the CPU under Triton's interpreter."""

import functools
import itertools
from importlib import import_module
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.interface import (
    Activation,
    HeadNorms,
    Kernels,
    KVScales,
    LatentKernels,
    LayerNorm,
    RaggedBatch,
    SamplingBatch,
    TopLogprobs,
)
from tailrace_kernels.interface.experts import ExpertKernels
from tailrace_kernels.interface.recurrent import RecurrentKernels
from tailrace_kernels.logit_options import LogitOptions
from tailrace_kernels.lora import Lora, LoraLimits
from tailrace_kernels.quantization import Fp8Matrix, Matrix, stack_widened
from tailrace_kernels.triton import (
    activation,
    attention,
    fp8,
    fp8_matmul,
    logprobs,
    matmul,
    packed,
    rotary,
    sampling,
)
from tailrace_kernels.triton.gpu import check_support, describe_gpu
from tailrace_kernels.triton.kv_blocks import BLOCK_SIZE, BlockShape, gather_blocks, scatter_blocks
from tailrace_kernels.triton.logit_options import process_logits
from tailrace_kernels.triton.lora import TritonLora
from tailrace_kernels.triton.norm import normalize
from tailrace_kernels.triton.packed import PackedMatrix
from tailrace_kernels.triton.packed_matmul import PackedMatmul, look_up

_Piece = Tensor | Fp8Matrix | PackedMatrix
_Weight = _Piece | tuple[_Piece, ...]
"""A stacked matrix has several pieces only if its parts cannot share one product."""


class TritonKernels(Kernels):
    """No operation waits for the device, and every launch grid follows from shapes and the batch's
    `max_context_length`, so a CUDA graph can capture a step. `Kernels` documents the operations."""

    name = "triton"
    block_size = BLOCK_SIZE

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, deterministic: bool = False, fp8_kv: bool = False
    ) -> None:
        check_support(device, dtype)
        self.device = device
        self.dtype = dtype
        self._deterministic = deterministic
        self._matmul, self._packed_matmul = matmul.Matmul(), PackedMatmul()
        self.fp8_kv, self.kv_dtype = fp8_kv, fp8.DTYPE if fp8_kv else dtype
        self.gpu = describe_gpu(device)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the current device, not the tensors'.

    @functools.cached_property
    def experts(self) -> ExpertKernels:
        return cast(ExpertKernels, import_module("tailrace_kernels.triton.experts").TritonExperts(self))

    @functools.cached_property
    def recurrent(self) -> RecurrentKernels:
        return cast(
            RecurrentKernels, import_module("tailrace_kernels.triton.recurrent").TritonRecurrent(self)
        )

    @functools.cached_property
    def latent(self) -> LatentKernels:
        return cast(LatentKernels, import_module("tailrace_kernels.triton.latent").TritonLatent(self))

    def pack(self, *parts: Matrix) -> _Weight:
        pieces: list[_Piece] = []
        for kind, run in itertools.groupby(parts, self._kind_of):
            if kind is None:
                pieces.append(stack_widened(list(run)).to(self.device, self.dtype).contiguous())
            elif isinstance(kind, fp8_matmul.Kind):
                pieces.append(fp8_matmul.pack(list(run), self.device))
            else:
                pieces.append(packed.pack(list(run), self.device, self.dtype))
        return pieces[0] if len(pieces) == 1 else tuple(pieces)

    def embed(self, token_ids: Tensor, table: _Weight) -> Tensor:
        if isinstance(table, PackedMatrix):
            return look_up(token_ids, table, self.dtype)
        if not isinstance(table, Tensor):
            raise ValueError("an embedding table must be in one format, and not one that rounds its inputs")
        return functional.embedding(token_ids, table)

    def linear(self, x: Tensor, weight: _Weight, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, weight, bias, self.dtype)

    def logits(self, x: Tensor, weight: _Weight) -> Tensor:
        return self._multiply(x, weight, None, torch.float32)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return normalize(x, None, weight, None, epsilon)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return normalize(x, residual, weight, None, epsilon)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return normalize(x, None, *norm)

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        return normalize(x, residual, *norm)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        return activation.activate(x, kind, times)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.tensor_split(2, dim=1)
        return activation.activate(gate, "silu", up)

    def lora(self, limits: LoraLimits) -> Lora:
        return TritonLora(limits, self.device)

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
        shape = BlockShape(kv_heads, head_size, value_size or head_size)
        return shape.allocate(layers, blocks, self.device, self.dtype if exact else self.kv_dtype)

    def gather_blocks(self, kv: Tensor, blocks: Tensor) -> Tensor:
        return gather_blocks(kv, blocks)

    def scatter_blocks(self, kv: Tensor, blocks: Tensor, dense: Tensor) -> None:
        scatter_blocks(kv, blocks, dense)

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
        shape = BlockShape.of(layer_kv, head_size or cos_sin.shape[1], value_size)
        return rotary.rotate_and_store(qkv, layer_kv, shape, slots, (cos_sin, positions), norms, scales)

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
        shape = BlockShape(0, cos_sin.shape[1], cos_sin.shape[1])
        return rotary.rotate_and_store(x, None, shape, None, (cos_sin, positions), None)

    def store_kv(
        self,
        qkv: Tensor,
        head_size: int,
        layer_kv: Tensor,
        slots: Tensor,
        value_size: int = 0,
        scales: KVScales | None = None,
    ) -> Tensor:
        shape = BlockShape.of(layer_kv, head_size, value_size)
        return rotary.rotate_and_store(qkv, layer_kv, shape, slots, None, None, scales)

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
        shape = BlockShape.of(layer_kv, queries.shape[2], value_size)
        return attention.paged_attention(
            queries,
            layer_kv,
            shape,
            batch,
            scale,
            window,
            causal,
            softcap,
            self.gpu,
            sinks,
            position_bias,
            lookahead,
        )

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        process_logits(logits, options)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        return logprobs.top_logprobs(logits, chosen, k)

    def _kind_of(self, part: Matrix) -> fp8_matmul.Kind | packed.Kind | None:
        return (fp8_matmul.product_kind(part) if self.gpu.multiplies_fp8 else None) or packed.kind_of(part)

    def _multiply(self, x: Tensor, weight: _Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """`dtype` is the result's. Only `logits`, which has no bias, asks for one wider than `self.dtype`."""
        if isinstance(weight, tuple):
            results, end = [], 0
            for piece in weight:
                start, end = end, end + piece.shape[0]
                results.append(self._multiply(x, piece, None if bias is None else bias[start:end], dtype))
            return torch.cat(results, dim=1) if len(results) > 1 else results[0]
        if isinstance(weight, PackedMatrix):
            return self._packed_matmul(x, weight, bias, dtype, self.gpu)
        if isinstance(weight, Fp8Matrix):
            return fp8_matmul.multiply(x, weight, bias, dtype, self.gpu, self._matmul)
        if self._deterministic:
            return self._matmul(x, weight, bias, dtype, self.gpu)
        if dtype == x.dtype:
            return functional.linear(x, weight, bias)
        if x.is_cuda:
            return torch.mm(x, weight.T, out_dtype=dtype)  # torch has this form for CUDA only
        return functional.linear(x.float(), weight.float())
