"""`ExpertKernels` on the CPU. Each expert is packed, and each sum is ordered, exactly as for `linear`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.cpu import experts_product as product
from tailrace_kernels.cpu import experts_routing, rowwise
from tailrace_kernels.cpu.integer_weights import IntegerMatrix
from tailrace_kernels.cpu.launcher import checked_address, checked_rows
from tailrace_kernels.cpu.thread_pool import AS_PLANNED, SPACING
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.cpu.weights import PackedMatrix, round_up
from tailrace_kernels.interface.experts import (
    Choice,
    ClampedSwiglu,
    Expert,
    ExpertActivation,
    ExpertKernels,
    Routing,
    read_alike,
)

if TYPE_CHECKING:
    from tailrace_kernels.cpu.backend import CpuKernels

FLOAT32, INT32 = torch.float32, torch.int32
ACTIVATIONS = {"silu": product.SILU, "gelu_tanh": product.GELU_TANH, "relu2": product.RELU2}


class _Part(NamedTuple):
    matrix: PackedMatrix
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class _Projection:
    """One product of every expert."""

    parts: Sequence[Sequence[_Part]]  # Each expert's gate and up, or its one matrix. `halves` points to them.
    halves: Tensor
    activation: tuple[int, float, float]  # the kind, and the alpha and limit of a clamped SwiGLU


class _Experts(NamedTuple):
    up: _Projection
    down: _Projection


class CpuExperts(ExpertKernels):
    def __init__(self, kernels: "CpuKernels") -> None:
        self._kernels, self._launcher = kernels, kernels.launcher

    def route(self, logits: Tensor, routing: Routing) -> Choice:
        (tokens, experts), top_k = logits.shape, routing.top_k
        routing.check(experts)
        choice = Choice(self._launcher.empty(tokens, top_k).view(INT32), self._launcher.empty(tokens, top_k))
        if tokens == 0:
            return choice
        padded = round_up(experts, LANES)
        with self._launcher.lock:
            scratch = self._launcher.scratch(
                4 * self._kernels.threads * experts_routing.SCRATCH_ROWS * padded
            )
            job = experts_routing.RouteJob(
                *(*checked_rows(logits, tokens, experts), tokens, experts, top_k),
                checked_address(routing.logit_bias, FLOAT32, experts),
                routing.scoring == "softmax",
                checked_address(routing.choice_bias, FLOAT32, experts),
                *(routing.groups, routing.top_groups, routing.renormalize, routing.epsilon),
                checked_address(routing.scales, FLOAT32, experts),
                *(choice.experts.data_ptr(), choice.weights.data_ptr(), scratch, padded),
            )
            self._launcher.run(job, (experts_routing.route, rowwise.task_count(tokens)))
        return choice

    def pack(self, count: int, read: Callable[[int], Expert], activation: ExpertActivation) -> _Experts:
        ups, downs = [], []
        for *matrices, biases in read_alike(count, read, activation):
            given = [pair for pair in zip(matrices, biases or [None] * 3, strict=True) if pair[0] is not None]
            ups.append(self._pack_parts(given[:-1]))
            downs.append(self._pack_parts(given[-1:]))
        if isinstance(activation, ClampedSwiglu):
            kind = product.CLAMPED_SWIGLU, activation.alpha, activation.limit
        else:
            kind = ACTIVATIONS[activation], 0.0, 0.0
        return _Experts(
            _Projection(ups, torch.tensor([self._halves(*parts) for parts in ups]), kind),
            _Projection(
                downs, torch.tensor([self._halves(*parts) for parts in downs]), (product.IDENTITY, 0, 0)
            ),
        )

    def apply(self, x: Tensor, experts: _Experts, choice: Choice) -> Tensor:
        launcher, threads, (tile_rows, columns) = self._launcher, self._kernels.threads, self._kernels.tile
        count, up = len(experts.up.parts), experts.up.parts[0][0].matrix
        tokens, top_k, hidden, inner = len(x), choice.experts.shape[1], up.inputs, up.outputs
        out, pairs = launcher.empty(tokens, hidden), tokens * top_k
        if tokens == 0:
            return out
        chosen = checked_address(choice.experts, INT32, tokens, top_k)
        weights = checked_address(choice.weights, FLOAT32, tokens, top_k)
        depth = round_up(max(hidden, inner), 4 * LANES)  # Rounded rows leave room here to reorder one.
        floats = product.BLOCK_TILES * tile_rows * (2 * columns + depth)
        is_integer = isinstance(up, IntegerMatrix)
        multiply = product.multiply_rounded_block if is_integer else product.multiply_block
        words = count, pairs, 1, pairs * product.BLOCK_WORDS, threads * SPACING
        sizes = [*(8 * size for size in words), 4 * threads * floats, 4 * pairs * inner, 4 * pairs * hidden]
        *offsets, size = itertools.accumulate((round_up(size, 8 * SPACING) for size in sizes), initial=0)
        with launcher.lock:
            start = launcher.scratch(size)
            cursors, order, block_count, blocks, last_tasks, scratch, activated, outputs = (
                start + offset for offset in offsets
            )
            sort = product.SortJob(chosen, pairs, count, tile_rows, cursors, order, block_count, blocks)
            if not launcher.run(sort, (product.sort_pairs, 1)):
                raise IndexError(f"a token has chosen an expert outside 0..{count - 1}")
            for projection, source, target in [
                (experts.up, (*checked_rows(x, tokens, hidden), top_k), activated),
                (experts.down, (activated, inner, 1), outputs),
            ]:
                matrix, gated = projection.parts[0][0].matrix, len(projection.parts[0]) == 2
                spans = -(-matrix.outputs // columns) if gated else len(matrix.panels) // 2
                job = product.ProductJob(
                    *(*source, matrix.inputs, matrix.depth, target, matrix.outputs, spans, gated),
                    *(*projection.activation, projection.halves.data_ptr(), order, block_count, blocks),
                    *(tile_rows, columns, threads, last_tasks, scratch, floats),
                )
                launcher.run(job, (product.plan_product, 1), (multiply, AS_PLANNED))
            total = product.SumJob(outputs, weights, top_k, hidden, out.data_ptr())
            launcher.run(total, (product.sum_experts, tokens))
        return out

    def _pack_parts(self, given: Sequence[tuple[Any, Tensor | None]]) -> list[_Part]:
        packed = self._kernels.products.pack_alike([matrix for matrix, _ in given])
        return [
            _Part(matrix, None if bias is None else bias.detach().to(FLOAT32, copy=True).contiguous())
            for matrix, (_, bias) in zip(packed, given, strict=True)
        ]

    def _halves(self, first: _Part, up: _Part | None = None) -> product.Halves:
        second, panels = up or first, first.matrix.panels
        if second.matrix.panels.dtype != panels.dtype:
            raise ValueError("an expert's gate and up projections must be stored in the same type")
        skipped = 0 if up else len(panels) // 2

        def address(vector: Tensor | None, panel: int = 0) -> int:
            return 0 if vector is None else vector.data_ptr() + 4 * panel * self._kernels.tile.columns

        rounding = 0, 0, 0, 0
        if isinstance(matrix := first.matrix, IntegerMatrix):
            order = checked_address(matrix.order, INT32, matrix.inputs)
            rounding = order, matrix.format.group, matrix.format.offset_factor, matrix.depth
        return product.Halves(
            *(
                panels.data_ptr(),
                second.matrix.panels[skipped].data_ptr() - panels.data_ptr(),
                panels[0].nbytes,
            ),
            self._kernels.products.tiles(first.matrix).data_ptr(),
            *(address(first.matrix.output_scales), address(second.matrix.output_scales, skipped)),
            *(address(first.bias), address(second.bias, skipped)),
            *rounding,
        )
