"""`RecurrentKernels` on the CPU: checks each call's tensors, and divides the work into tasks."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tailrace_kernels.cpu import recurrent_convolution, recurrent_scan
from tailrace_kernels.cpu.launcher import checked_address
from tailrace_kernels.cpu.machine import WIDE_TILE
from tailrace_kernels.cpu.recurrent_batch import BatchJob, check_batch
from tailrace_kernels.cpu.recurrent_sweep import STRIP
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.cpu.weights import map_huge_pages, round_up
from tailrace_kernels.interface.recurrent import (
    Convolution,
    GatedDeltaRule,
    RecurrentKernels,
    SelectiveScan,
    StateBatch,
)

if TYPE_CHECKING:
    from tailrace_kernels.cpu.backend import CpuKernels

FLOAT32, INT32 = torch.float32, torch.int32
TASKS_PER_THREAD = 4  # Each sequence is divided this finely, because one long prompt may be most of a step.


def _rows(tensor: Tensor, rows: int, columns: int) -> tuple[int, int]:
    """The address and the row stride of a matrix that may be a slice of another's columns."""
    is_sliced = tensor.shape == (rows, columns) and (columns <= 1 or tensor.stride(1) == 1)
    if tensor.dtype is not FLOAT32 or not (tensor.is_cpu and is_sliced):
        raise ValueError(
            f"expected a {FLOAT32} CPU tensor of shape {[rows, columns]} with contiguous rows, but got "
            f"{tensor.dtype} on {tensor.device} with shape {list(tensor.shape)} and strides "
            f"{list(tensor.stride())}"
        )
    return tensor.data_ptr(), tensor.stride(0)


class CpuRecurrent(RecurrentKernels):
    def __init__(self, kernels: "CpuKernels") -> None:
        self._launcher, self._threads = kernels.launcher, kernels.threads
        self._paired = kernels.tile == WIDE_TILE

    def allocate(self, layers: int, slots: int, floats: int) -> Tensor:
        return map_huge_pages(4 * layers * slots * floats).view(FLOAT32).view(layers, slots, floats)

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, batch: StateBatch) -> Tensor:
        tokens, (taps, channels) = len(x), layer.weight.shape
        span = round_up(-(-channels // (TASKS_PER_THREAD * self._threads)), LANES)
        span = min(span, recurrent_convolution.WIDEST_SPAN)
        out = self._launcher.empty(tokens, channels)
        with self._launcher.lock:
            job = recurrent_convolution.ConvolutionJob(
                *self._checked_batch(batch, tokens, states, (taps - 1) * channels),
                *_rows(x, tokens, channels),
                checked_address(layer.weight, FLOAT32, taps, channels),
                checked_address(layer.bias, FLOAT32, channels),
                *(out.data_ptr(), taps, channels, layer.silu, span),
                self._launcher.scratch(4 * self._threads * 2 * taps * span),
            )
            tasks = len(batch.sources) * -(-channels // span)
            self._launcher.run(job, (recurrent_convolution.convolve, tasks))
        return out

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, layer: GatedDeltaRule, states: Tensor, batch: StateBatch
    ) -> Tensor:
        tokens, heads, key_width = len(qkv), len(layer.decay_rates), layer.key_heads * layer.key_size
        queries, stride = _rows(qkv, tokens, 2 * key_width + heads * layer.value_size)
        inputs = (
            *(queries + 4 * key_width, queries, queries + 8 * key_width, stride),
            *_rows(a, tokens, heads),
            *_rows(b, tokens, heads),
            checked_address(layer.decay_rates, FLOAT32, heads),
            checked_address(layer.dt_bias, FLOAT32, heads),
            *(0, 0.0, math.inf),
        )
        shape = heads, layer.key_heads, layer.key_size, layer.value_size
        return self._scan(recurrent_scan.gated_delta, tokens, inputs, shape, states, batch)

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, layer: SelectiveScan, states: Tensor, batch: StateBatch
    ) -> Tensor:
        tokens, heads, key_width = len(xbc), len(layer.decay_rates), layer.groups * layer.state_size
        width = heads * layer.head_size
        values, stride = _rows(xbc, tokens, width + 2 * key_width)
        inputs = (
            *(values + 4 * width, values + 4 * (width + key_width), values, stride),
            *_rows(dt, tokens, heads),
            *(0, 0),
            checked_address(layer.decay_rates, FLOAT32, heads),
            checked_address(layer.dt_bias, FLOAT32, heads),
            checked_address(layer.skip, FLOAT32, heads),
            *layer.dt_limits,
        )
        shape = heads, layer.groups, layer.state_size, layer.head_size
        return self._scan(recurrent_scan.selective_scan, tokens, inputs, shape, states, batch)

    def _scan(
        self,
        kernel: Callable[..., int],
        tokens: int,
        inputs: tuple[float, ...],
        shape: tuple[int, int, int, int],
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        """`inputs` are the fields of a `ScanJob` from `keys` to `max_step`."""
        heads, groups, key_size, value_size = shape
        if heads % groups:
            raise ValueError(f"{heads} heads cannot be shared evenly among {groups} groups")
        group_strips = heads // groups * -(-value_size // STRIP)
        strips = groups * group_strips // (TASKS_PER_THREAD * self._threads)
        strips = max(1, min(strips, group_strips, recurrent_scan.MOST_STRIPS))
        floats = recurrent_scan.scratch_floats(key_size, strips)
        out = self._launcher.empty(tokens, heads * value_size)
        with self._launcher.lock:
            fields = (
                *self._checked_batch(batch, tokens, states, heads * key_size * value_size),
                *inputs,
                *(out.data_ptr(), *shape, strips, self._paired),
                *(self._launcher.scratch(4 * self._threads * floats), floats),
            )
            tasks = len(batch.sources) * groups * -(-group_strips // strips)
            self._launcher.run(recurrent_scan.ScanJob._make(fields), (kernel, tasks))
        return out

    def _checked_batch(
        self, batch: StateBatch, tokens: int, states: Tensor, floats: int
    ) -> tuple[int, int, int, int, int]:
        """The first fields of a job, from `starts` to `slot_stride`."""
        sequences, slots = len(batch.sources), len(states)
        indices = (
            checked_address(batch.starts, INT32, sequences + 1),
            checked_address(batch.sources, INT32, sequences),
            checked_address(batch.targets, INT32, tokens),
        )
        if not self._launcher.run(BatchJob(*indices, sequences, tokens, slots), (check_batch, 1)):
            raise IndexError(
                f"the batch's starts do not rise from 0 to its {tokens} tokens, or it names a state slot "
                f"outside 0..{slots - 1}"
            )
        return *indices, *_rows(states, slots, floats)
