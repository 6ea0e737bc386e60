"""`ExpertKernels` in Triton: one launch to route, and four to sort, multiply twice and add."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface.experts import (
    Choice,
    Expert,
    ExpertActivation,
    ExpertKernels,
    Routing,
    read_alike,
)
from tailrace_kernels.triton import experts_product, experts_routing
from tailrace_kernels.triton.experts_product import Projection, multiply
from tailrace_kernels.triton.experts_sort import SortedPairs, sort_pairs
from tailrace_kernels.triton.experts_weights import ExpertWeights
from tailrace_kernels.triton.packed import PackedMatrix

if TYPE_CHECKING:
    from tailrace_kernels.triton.backend import TritonKernels

_COLUMN_TILE = tl.constexpr(1024)


class _Experts(NamedTuple):
    up: Projection
    down: Projection


class TritonExperts(ExpertKernels):
    """Quantized experts, FP8 ones among them, multiply activations that are not rounded."""

    def __init__(self, kernels: "TritonKernels") -> None:
        self._kernels = kernels

    def route(self, logits: Tensor, routing: Routing) -> Choice:
        return experts_routing.route(_aligned(logits), routing)

    def pack(self, count: int, read: Callable[[int], Expert], activation: ExpertActivation) -> _Experts:
        up, down = (ExpertWeights(count, self._kernels.device, self._kernels.dtype) for _ in range(2))
        for expert in read_alike(count, read, activation):
            ups, biases = [each for each in expert[:2] if each is not None], expert.biases or ()
            up.append(ups, biases[2 - len(ups) : 2])
            down.append([expert.down], biases[2:])
        packed = _Experts(
            Projection(up.weights, up.biases, activation, gated=len(ups) == 2),
            Projection(down.weights, down.biases),
        )
        self._build(packed, count)
        return packed

    def apply(self, x: Tensor, experts: _Experts, choice: Choice) -> Tensor:
        (tokens, top_k), (count, hidden, _) = choice.experts.shape, experts.down.weights.shape
        if x.shape != (tokens, hidden):
            raise ValueError(f"expected {tokens} rows of {hidden} for these experts, not {list(x.shape)}")
        pairs = sort_pairs(choice.experts, count)
        outputs, pairs_per_row = _aligned(x), top_k
        for projection in experts:
            weights = projection.weights
            if isinstance(weights, PackedMatrix) and weights.order is not None:
                outputs, pairs_per_row = _reorder(outputs, pairs_per_row, weights.order, choice.experts), 1
            tiles = experts_product.choose_tiles(tokens * top_k, weights, x.dtype, self._kernels.gpu)
            outputs, pairs_per_row = multiply(outputs, pairs_per_row, projection, pairs, tiles), 1
        result = x.new_empty(tokens, hidden)
        _sum_experts_kernel[tokens, triton.cdiv(hidden, _COLUMN_TILE.value)](
            outputs, choice.weights.contiguous(), result, TOP_K=top_k, WIDTH=hidden, enable_fp_fusion=False
        )
        return result

    def _build(self, experts: _Experts, count: int) -> None:
        """An empty grid compiles and loads each choice of tiles, so that no later batch has to."""
        kernels = self._kernels
        for projection in experts:
            x = torch.empty(0, projection.weights.shape[2], device=kernels.device, dtype=kernels.dtype)
            pairs = SortedPairs(*(x.new_empty(count, dtype=torch.int32) for _ in SortedPairs._fields))
            for tiles in experts_product.candidate_tiles(projection.weights, x.dtype, kernels.gpu):
                multiply(x, 1, projection, pairs, tiles)


def _reorder(x: Tensor, pairs_per_row: int, orders: Tensor, chosen: Tensor) -> Tensor:
    """A row for each pair, with its inputs in the activation order of that pair's expert."""
    width, chosen = x.shape[1], chosen.contiguous()
    result = x.new_empty(chosen.numel(), width)
    _reorder_inputs_kernel[len(result), triton.cdiv(width, _COLUMN_TILE.value)](
        x, orders, chosen, result, PAIRS_PER_ROW=pairs_per_row, WIDTH=width, enable_fp_fusion=True
    )
    return result


def _aligned(x: Tensor) -> Tensor:
    """Triton would compile another build for a misaligned input."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def _reorder_inputs_kernel(
    x: tl.tensor,
    orders: tl.tensor,
    chosen: tl.tensor,
    result: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)
    sources = tl.load(orders + tl.load(chosen + pair) * WIDTH + columns, mask=columns < WIDTH, other=0)
    values = tl.load(x + pair // PAIRS_PER_ROW * WIDTH + sources)
    tl.store(result + pair * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _sum_experts_kernel(
    outputs: tl.tensor, weights: tl.tensor, result: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)
    total = tl.zeros([_COLUMN_TILE], tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        output = tl.load(outputs + pair * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        total += output.to(tl.float32) * tl.load(weights + pair)
    tl.store(result + token * WIDTH + columns, total, mask=columns < WIDTH)
