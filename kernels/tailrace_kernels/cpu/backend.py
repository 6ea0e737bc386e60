"""`Kernels` on the CPU: checks each call's tensors, and hands their addresses to the thread pool."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cpu import attention, linear, logit_options, lora, machine, rowwise, sampling, tiles
from tailrace_kernels.cpu.compiler import compile_function
from tailrace_kernels.cpu.launcher import Launcher
from tailrace_kernels.cpu.replay import ReplayedStack
from tailrace_kernels.cpu.thread_pool import AS_PLANNED
from tailrace_kernels.cpu.vectors import EXACT_GELU, LANES, NO_GELU, TANH_GELU
from tailrace_kernels.cpu.weights import FORMATS, Arena, PackedMatrix, map_huge_pages, pack_matrix, round_up
from tailrace_kernels.interface import (
    Fp8Matrix,
    Gelu,
    HeadNorms,
    Kernels,
    LayerNorm,
    LayerStack,
    RaggedBatch,
    SamplingBatch,
    TopLogprobs,
)
from tailrace_kernels.logit_options import ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.lora import Lora, LoraLimits

FLOAT32, INT32, INT64 = torch.float32, torch.int32, torch.int64
GELUS = {"gelu": EXACT_GELU, "gelu_tanh": TANH_GELU}
KERNELS = (
    lora.add_term,
    *(linear.pack_input, linear.multiply, attention.plan, attention.attend),
    *(rowwise.normalize, rowwise.normalize_layer, rowwise.gate, rowwise.apply_gelu, rowwise.rotate_and_store),
    *(logit_options.process, sampling.sample, sampling.top_logprobs),
)


def _address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    """Compiled code trusts what it is given, so every tensor passes through here."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or tensor.shape != shape or not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"expected a contiguous {dtype} CPU tensor of shape {list(shape)}, but got {tensor.dtype} on "
            f"{tensor.device} with shape {list(tensor.shape)} and strides {list(tensor.stride())}"
        )
    return tensor.data_ptr()


class CpuKernels(Kernels):
    """Float32 arithmetic on weights of any stored width. `Kernels` documents the operations."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = FLOAT32
    block_size = LANES

    def __init__(
        self, threads: int | None = None, *, int8: bool = False, tile: machine.Tile | None = None
    ) -> None:
        torch.set_num_threads(1)  # torch's own pool would spin against ours
        self.threads = threads or machine.usable_cores()
        self._launcher = Launcher(self.threads, KERNELS)
        self._arena = Arena()
        self._int8 = int8
        self._tile = tile or machine.best_tile()
        self._products: dict[torch.dtype, Tensor] = {}
        self._score_tiles = self._compile_for_each_height(tiles.score_tile)
        self._value_tiles = self._compile_for_each_height(tiles.value_tile)

    def pack(self, weight: Tensor) -> PackedMatrix:
        dtype = weight.dtype
        if self._int8:
            dtype = torch.int8
        elif dtype != torch.bfloat16 and not (dtype == torch.float16 and machine.converts_float16()):
            dtype = FLOAT32
        if dtype not in self._products:
            self._products[dtype] = self._compile_for_each_height(
                tiles.product_tile, *self._tile, FORMATS[dtype]
            )
        return pack_matrix(weight.detach(), dtype, self._tile.columns, self._arena)

    def pack_fp8(self, parts: Sequence[Fp8Matrix | Tensor]) -> PackedMatrix:
        """bfloat16 holds E4M3 exactly, so a row with one scale takes half the room of float32."""
        by_row = [part for part in parts if isinstance(part, Fp8Matrix) and part.scales.shape[1] == 1]
        if self._int8 or len(by_row) < len(parts):
            packed: PackedMatrix = super().pack_fp8(parts)
            return packed
        packed = self.pack(torch.cat([part.values.bfloat16() for part in by_row]))
        padding = torch.zeros(len(packed.panels) * self._tile.columns - packed.outputs, 1)
        scales = torch.cat([*(part.scales for part in by_row), padding]).flatten()
        return dataclasses.replace(packed, output_scales=scales)

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        if len(token_ids) and not 0 <= int(token_ids.min()) <= int(token_ids.max()) < table.outputs:
            raise IndexError(f"a token ID is outside the vocabulary of {table.outputs}")
        return table.rows(token_ids).contiguous()

    def linear(self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, None, None, 0.0, weight, bias, False)

    def linear_gelu(self, x: Tensor, weight: PackedMatrix, bias: Tensor | None, kind: Gelu) -> Tensor:
        return self._multiply(x, None, None, 0.0, weight, bias, False, GELUS[kind])

    def logits(self, x: Tensor, weight: PackedMatrix) -> Tensor:
        return self.linear(x, weight)

    def add_norm_linear(
        self,
        x: Tensor,
        residual: Tensor,
        norm_weight: Tensor,
        epsilon: float,
        weight: PackedMatrix,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> Tensor:
        if gated and weight.outputs % (2 * self._tile.columns):  # the up half starts inside a panel
            return self.gated_silu(self._multiply(x, residual, norm_weight, epsilon, weight, bias, False))
        return self._multiply(x, residual, norm_weight, epsilon, weight, bias, gated)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._normalize(x, None, weight, None, epsilon)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._normalize(x, residual, weight, None, epsilon)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self._normalize(x, None, *norm)

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        return self._normalize(x, residual, *norm)

    def gelu(self, x: Tensor, kind: Gelu = "gelu") -> Tensor:
        x = x.contiguous()
        rows, width = x.shape
        out = self._launcher.empty(rows, width)
        job = rowwise.GeluJob(_address(x, FLOAT32, rows, width), out.data_ptr(), rows, width, GELUS[kind])
        self._launcher.run(job, (rowwise.apply_gelu, rowwise.task_count(rows)))
        return out

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate_up = gate_up.contiguous()
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = self._launcher.empty(rows, width)
        job = rowwise.GateJob(_address(gate_up, FLOAT32, rows, 2 * width), out.data_ptr(), rows, width)
        self._launcher.run(job, (rowwise.gate, rowwise.task_count(rows)))
        return out

    def lora(self, limits: LoraLimits) -> Lora:
        return lora.CpuLora(self._launcher, self.threads)

    def allocate_kv(
        self, layers: int, blocks: int, kv_heads: int, head_size: int, *, exact: bool = False
    ) -> Tensor:
        shape = torch.Size((layers, blocks, kv_heads, 2, round_up(head_size, LANES), LANES))
        return map_huge_pages(4 * shape.numel()).view(FLOAT32).view(shape)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        layer_kv: Tensor,
        batch: RaggedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        return self._store(qkv, cos_sin.shape[1], layer_kv, batch.slots, cos_sin, batch.positions, norms)

    def store_kv(self, qkv: Tensor, head_size: int, layer_kv: Tensor, slots: Tensor) -> Tensor:
        return self._store(qkv, head_size, layer_kv, slots, None, None, None)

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
        if window < 0 or (window and not causal):
            raise ValueError(f"a window must be positive, and its attention causal, but it is {window}")
        queries = queries.contiguous()
        (tokens, heads, head_size), (blocks, kv_heads, _, _, _) = queries.shape, layer_kv.shape
        group, padded, (sequences,) = heads // kv_heads, round_up(head_size, LANES), batch.rows.shape
        table_shape, max_blocks = batch.block_table.shape, -(-batch.max_context_length // LANES)
        # Bundles shrink until every thread has one.
        bundle_tokens = max(1, min(attention.BUNDLE_ROWS // group, tokens * kv_heads // self.threads))
        offsets = round_up(2 * bundle_tokens * max_blocks + tiles.BLOCKS_AHEAD, LANES)
        floats = bundle_tokens * group * (2 * padded + (2 + max_blocks) * LANES)
        out = self._launcher.empty(tokens, heads * head_size)
        with self._launcher.lock:
            floats_at = self._launcher.scratch(
                self.threads * (4 * floats + 8 * offsets) + 8 * (6 * tokens + 1)
            )
            offsets_at = floats_at + self.threads * 4 * floats
            members_at = offsets_at + self.threads * 8 * offsets
            job = attention.AttentionJob(
                _address(queries, FLOAT32, tokens, group * kv_heads, head_size),
                _address(layer_kv, FLOAT32, blocks, kv_heads, 2, padded, LANES),
                *(out.data_ptr(), scale, window, causal, softcap, tokens, kv_heads, group, head_size, blocks),
                _address(batch.query_starts, INT32, sequences + 1),
                _address(batch.context_lengths, INT32, sequences),
                _address(batch.rows, INT32, sequences),
                sequences,
                _address(batch.block_table, INT32, *table_shape),
                *(table_shape[0], table_shape[1], max_blocks, bundle_tokens),
                *(members_at, members_at + 8 * 3 * tokens, offsets_at, offsets, floats_at, floats),
                *(self._tile.rows, self._score_tiles.data_ptr(), self._value_tiles.data_ptr()),
            )
            if not self._launcher.run(job, (attention.plan, 1), (attention.attend, AS_PLANNED)):
                raise IndexError("the batch's lengths, rows or blocks do not fit its tokens or the KV cache")
        return out

    def replayable(self, stack: LayerStack) -> LayerStack:
        return ReplayedStack(stack, self._launcher)

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        (places, vocabulary), token_ids, lists = logits.shape, options.token_ids, options.lists
        rows, words = np.ascontiguousarray(options.rows, ROW_OPTIONS), mask_words(vocabulary)
        masks = np.ascontiguousarray(options.masks, np.int32).reshape(len(options.masks), words)
        lists_at = _address(lists, INT32, len(lists))
        with self._launcher.lock:
            job = logit_options.OptionsJob(
                *(_address(logits, FLOAT32, places, vocabulary), places, vocabulary),
                *(rows.ctypes.data, rows.ctypes.data, masks.ctypes.data, len(masks), words),
                *(_address(token_ids, INT32, *token_ids.shape), len(token_ids), token_ids.shape[1]),
                *(lists_at, lists_at, len(lists), self._launcher.scratch(4 * self.threads * vocabulary)),
            )
            if not self._launcher.run(job, (logit_options.process, len(rows))):
                raise IndexError("a row's options name a token, a row or a list that does not exist")

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        logits = logits.contiguous()
        rows = len(logits)
        out = torch.empty(rows, dtype=INT32)
        with self._launcher.lock:
            job = sampling.SampleJob(
                *self._logits_and_scratch(logits),
                _address(batch.temperatures, FLOAT32, rows),
                _address(batch.min_p, FLOAT32, rows),
                _address(batch.top_k, INT32, rows),
                _address(batch.top_p, FLOAT32, rows),
                _address(batch.seeds, INT64, rows),
                _address(batch.positions, INT32, rows),
                out.data_ptr(),
            )
            self._launcher.run(job, (sampling.sample, rows))
        return out

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        logits, chosen = logits.contiguous(), chosen.contiguous()
        rows, vocabulary = logits.shape
        if not 0 <= k <= vocabulary:
            raise ValueError(f"k must be from 0 to the vocabulary's size, {vocabulary}, but is {k}")
        token_ids, ranks = chosen.new_empty(rows, 1 + k), chosen.new_empty(rows)
        top_logits, logprobs = logits.new_empty(2, rows, 1 + k)
        with self._launcher.lock:
            job = sampling.LogprobsJob(
                *self._logits_and_scratch(logits),
                _address(chosen, INT32, rows),
                *(k, token_ids.data_ptr(), top_logits.data_ptr(), logprobs.data_ptr(), ranks.data_ptr()),
            )
            self._launcher.run(job, (sampling.top_logprobs, rows))
        top_logits[:, 0] = torch.inf  # the chosen token stays first
        order = top_logits.argsort(dim=1, descending=True, stable=True)
        return TopLogprobs(token_ids.gather(1, order), logprobs.gather(1, order), ranks)

    def _multiply(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        epsilon: float,
        weight: PackedMatrix,
        bias: Tensor | None,
        gated: bool,
        gelu: int = NO_GELU,
    ) -> Tensor:
        x = x.contiguous()
        rows, inputs, panels = x.shape[0], weight.inputs, weight.panels
        (tile_rows, columns), depth = self._tile, panels.shape[1]
        width, span = (weight.outputs // 2, columns) if gated else (weight.outputs, 2 * columns)
        out = self._launcher.empty(rows, width)
        if rows == 0:
            return out
        row_tiles, block_rows = -(-rows // tile_rows), linear.rows_per_block(rows, depth, tile_rows)
        sums_bytes = 4 * self.threads * tile_rows * 2 * columns
        with self._launcher.lock:
            scratch = self._launcher.scratch(sums_bytes + 4 * row_tiles * tile_rows * depth)
            job = linear.LinearJob(
                _address(x, FLOAT32, rows, inputs),
                _address(residual, FLOAT32, rows, inputs),
                _address(norm_weight, FLOAT32, inputs),
                epsilon,
                _address(bias, FLOAT32, weight.outputs),
                *(out.data_ptr(), rows, width, gated, gelu, block_rows, scratch, scratch + sums_bytes),
                panels.data_ptr(),
                0 if weight.output_scales is None else weight.output_scales.data_ptr(),
                *(inputs, depth, depth * columns * panels.itemsize, tile_rows, columns),
                self._products[panels.dtype].data_ptr(),
            )
            tasks = -(-rows // block_rows) * -(-width // span)
            self._launcher.run(job, (linear.pack_input, row_tiles), (linear.multiply, tasks))
        return out

    def _normalize(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        x = x.contiguous()
        rows, width = x.shape
        out = self._launcher.empty(rows, width)
        job = rowwise.NormJob(
            _address(x, FLOAT32, rows, width),
            _address(residual, FLOAT32, rows, width),
            _address(weight, FLOAT32, width),
            _address(bias, FLOAT32, width),
            *(out.data_ptr(), rows, width, epsilon),
        )
        kernel = rowwise.normalize if bias is None else rowwise.normalize_layer
        self._launcher.run(job, (kernel, rowwise.task_count(rows)))
        return out

    def _store(
        self,
        qkv: Tensor,
        head_size: int,
        layer_kv: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        positions: Tensor | None,
        norms: HeadNorms | None,
    ) -> Tensor:
        qkv = qkv.contiguous()
        (rows, width), (blocks, kv_heads, _, _, _) = qkv.shape, layer_kv.shape
        heads, limit = max(0, width // head_size - 2 * kv_heads), 0 if cos_sin is None else len(cos_sin)
        query_norm, key_norm, epsilon = norms or (None, None, 0.0)
        queries = self._launcher.empty(rows, heads, head_size)
        job = rowwise.RotaryJob(
            _address(qkv, FLOAT32, rows, (heads + 2 * kv_heads) * head_size),
            _address(cos_sin, FLOAT32, limit, head_size // 2 * 2),
            _address(positions, INT32, rows),
            _address(query_norm, FLOAT32, head_size),
            _address(key_norm, FLOAT32, head_size),
            epsilon,
            _address(slots, INT64, rows),
            _address(layer_kv, FLOAT32, blocks, kv_heads, 2, round_up(head_size, LANES), LANES),
            *(queries.data_ptr(), rows, heads, kv_heads, head_size, limit, blocks),
        )
        if not self._launcher.run(job, (rowwise.rotate_and_store, rowwise.task_count(rows))):
            rotary = "" if cos_sin is None else f"a position is outside 0..{limit - 1}, or "
            raise IndexError(f"{rotary}a slot is outside the KV cache")
        return queries

    def _logits_and_scratch(self, logits: Tensor) -> tuple[int, int, int, int]:
        rows, vocabulary = logits.shape
        padded = round_up(vocabulary, sampling.RUN)
        scratch = self._launcher.scratch(4 * self.threads * sampling.SCRATCH_ROWS * padded)
        return _address(logits, FLOAT32, rows, vocabulary), vocabulary, padded, scratch

    def _compile_for_each_height(self, factory: Callable[..., Any], *constants: int) -> Tensor:
        """The addresses of a tile function, indexed by its number of rows."""
        heights = range(1, self._tile.rows + 1)
        return torch.tensor([0, *(compile_function(factory, rows, *constants).address for rows in heights)])
