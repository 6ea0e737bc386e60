"""`Kernels` for an NVIDIA GPU, or for the CPU under Triton's interpreter."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.interface import (
    Fp8Matrix,
    Gelu,
    HeadNorms,
    Kernels,
    LayerNorm,
    RaggedBatch,
    SamplingBatch,
    TopLogprobs,
)
from tailrace_kernels.logit_options import LogitOptions
from tailrace_kernels.lora import Lora, LoraLimits
from tailrace_kernels.triton import activation, attention, fp8, logprobs, matmul, rotary, sampling, scaled
from tailrace_kernels.triton.blocks import gather_blocks, scatter_blocks
from tailrace_kernels.triton.gpu import Gpu
from tailrace_kernels.triton.logit_options import process_logits
from tailrace_kernels.triton.lora import TritonLora
from tailrace_kernels.triton.norm import normalize

_OLDEST_CAPABILITY = (8, 0)
_OLDEST_WITH_FP8 = (8, 9)
_INTERPRETED_GPU = Gpu(processors=4, is_hopper=True, multiplies_fp8=True)


class TritonKernels(Kernels):
    """No operation waits for the device, and every launch grid follows from shapes and from whether
    `max_query_length` is 1, so a CUDA graph can capture a step. `Kernels` documents the operations."""

    name = "triton"
    block_size = 16

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, deterministic: bool = False, fp8_kv: bool = False
    ) -> None:
        _check_support(device, dtype)
        self.device = device
        self.dtype = dtype
        self._deterministic = deterministic
        self._matmul = matmul.Matmul()
        self._kv_dtype = fp8.DTYPE if fp8_kv else dtype
        self.gpu = _INTERPRETED_GPU
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.gpu = Gpu(
                properties.multi_processor_count,
                is_hopper=properties.major == 9,
                multiplies_fp8=(properties.major, properties.minor) >= _OLDEST_WITH_FP8,
            )
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device, not the tensors'.

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype).contiguous()

    def pack_fp8(self, parts: Sequence[Fp8Matrix | Tensor]) -> Tensor | scaled.Pieces:
        widen = super().pack_fp8
        return scaled.pack(parts, self.device, widen) if self.gpu.multiplies_fp8 else widen(parts)

    def embed(self, token_ids: Tensor, table: Tensor) -> Tensor:
        return functional.embedding(token_ids, table)

    def linear(self, x: Tensor, weight: Tensor | scaled.Pieces, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, tuple):
            return scaled.linear(x, weight, bias, self.dtype, self.gpu, self._matmul, self.linear)
        if self._deterministic:
            return self._matmul(x, weight, bias, self.dtype, self.gpu)
        return functional.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor | scaled.Pieces) -> Tensor:
        if isinstance(weight, tuple):
            return scaled.linear(
                x,
                weight,
                None,
                torch.float32,
                self.gpu,
                self._matmul,
                lambda x, plain, _: self.logits(x, plain),
            )
        if self._deterministic:
            return self._matmul(x, weight, None, torch.float32, self.gpu)
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)  # torch has this form for CUDA only
        return functional.linear(x.float(), weight.float())

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return normalize(x, None, weight, None, epsilon)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return normalize(x, residual, weight, None, epsilon)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return normalize(x, None, *norm)

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        return normalize(x, residual, *norm)

    def gelu(self, x: Tensor, kind: Gelu = "gelu") -> Tensor:
        return activation.gelu(x, tanh=kind == "gelu_tanh")

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return activation.gated_silu(gate_up)

    def lora(self, limits: LoraLimits) -> Lora:
        return TritonLora(limits, self.device)

    def allocate_kv(
        self, layers: int, blocks: int, kv_heads: int, head_size: int, *, exact: bool = False
    ) -> Tensor:
        if head_size % 2 or head_size > attention.LARGEST_HEAD_SIZE:
            raise ValueError(
                f"the triton back end needs an even head size of at most {attention.LARGEST_HEAD_SIZE}, "
                f"not {head_size}; use the reference back end for this model"
            )
        shape = (layers, blocks, 2, kv_heads, self.block_size, head_size)
        return torch.empty(shape, device=self.device, dtype=self.dtype if exact else self._kv_dtype)

    def gather_blocks(self, kv: Tensor, blocks: Tensor) -> Tensor:
        return gather_blocks(kv, blocks)

    def scatter_blocks(self, kv: Tensor, blocks: Tensor, dense: Tensor) -> None:
        scatter_blocks(kv, blocks, dense)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        layer_kv: Tensor,
        batch: RaggedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        rotation = cos_sin.contiguous(), batch.positions.contiguous()
        return rotary.rotate_and_store(qkv, layer_kv, batch.slots, rotation, norms)

    def store_kv(self, qkv: Tensor, head_size: int, layer_kv: Tensor, slots: Tensor) -> Tensor:
        return rotary.rotate_and_store(qkv, layer_kv, slots, None, None)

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
        return attention.paged_attention(queries, layer_kv, batch, scale, window, causal, softcap, self.gpu)

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        process_logits(logits, options)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        return logprobs.top_logprobs(logits, chosen, k)


def _check_support(device: torch.device, dtype: torch.dtype) -> None:
    interpreted = triton.knobs.runtime.interpret
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"the triton back end computes in bfloat16, float16 or float32, not {dtype}")
    if device.type == "cpu" and not interpreted:
        raise ValueError("the triton back end needs a CUDA device, or TRITON_INTERPRET=1 to run on the CPU")
    if interpreted and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly; use float16 or float32 with it")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
        raise ValueError(
            f"the triton back end needs compute capability 8.0 or newer, and {device} has "
            f"{found[0]}.{found[1]}; use the reference back end or the CPU"
        )
