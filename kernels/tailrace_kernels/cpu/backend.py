"""`Kernels` on the CPU: checks each call's tensors, and hands their addresses to the thread pool."""

import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cpu import (
    attention,
    attention_tiles,
    kv_layout,
    linear,
    logit_options,
    lora,
    machine,
    rowwise,
    sampling,
)
from tailrace_kernels.cpu.compiler import compile_for_each_height, compile_function
from tailrace_kernels.cpu.launcher import Launcher, checked_address, checked_rows
from tailrace_kernels.cpu.products import Products
from tailrace_kernels.cpu.replay import ReplayedStack
from tailrace_kernels.cpu.thread_pool import AS_PLANNED
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.cpu.weights import PackedMatrix, round_up
from tailrace_kernels.interface import (
    Activation,
    Gelu,
    HeadNorms,
    Kernels,
    KVScales,
    LatentKernels,
    LayerNorm,
    LayerStack,
    Quantization,
    RaggedBatch,
    SamplingBatch,
    TopLogprobs,
)
from tailrace_kernels.interface.experts import ExpertKernels
from tailrace_kernels.interface.recurrent import RecurrentKernels
from tailrace_kernels.logit_options import ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.lora import Lora, LoraLimits
from tailrace_kernels.quantization import Matrix

FLOAT32, INT32, INT64 = torch.float32, torch.int32, torch.int64
KERNELS = (
    lora.add_term,
    *(linear.pack_input, linear.multiply, attention.plan, attention.attend),
    *(
        rowwise.normalize,
        rowwise.normalize_layer,
        rowwise.gather,
        rowwise.elementwise,
        rowwise.rotate_and_store,
    ),
    *(logit_options.process, sampling.sample, sampling.top_logprobs),
)


class CacheFunctions(NamedTuple):
    """The addresses of the code that reads and writes a KV cache of one type."""

    score_tiles: int
    value_tiles: int
    write_head: int
    widen: int  # or 0 for float32


@functools.cache
def _compile_for_cache(vectors: int, itemsize: int) -> CacheFunctions:
    score_tiles, value_tiles = (
        compile_for_each_height(factory, attention_tiles.TILE_ROWS, vectors, itemsize).data_ptr()
        for factory in (attention_tiles.score_tile, attention_tiles.value_tile)
    )
    write_head = compile_function(kv_layout.head_writer, itemsize).address
    widen = 0 if itemsize == 4 else compile_function(kv_layout.widen_halves).address
    return CacheFunctions(score_tiles, value_tiles, write_head, widen)


class CpuKernels(Kernels):
    """Float32 arithmetic on weights of any stored width. `Kernels` documents the operations."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = FLOAT32
    block_size = LANES

    def __init__(
        self,
        threads: int | None = None,
        *,
        quantization: Quantization | None = None,
        kv_dtype: torch.dtype = FLOAT32,
        tile: machine.Tile | None = None,
    ) -> None:
        if kv_dtype not in (FLOAT32, torch.float16):
            raise ValueError(f"the cpu back end keeps its KV cache in float32 or float16, not in {kv_dtype}")
        if kv_dtype == torch.float16 and not machine.converts_float16():
            raise ValueError(
                "a float16 KV cache needs a processor that converts float16 (F16C), and this one does not; "
                "unset --kv-cache-dtype"
            )
        torch.set_num_threads(1)  # torch's threads would spin on the cores that ours need.
        self.threads = threads or machine.usable_cores()
        self.launcher = Launcher(self.threads, KERNELS)
        self.tile = tile or machine.best_tile()
        self.kv_dtype, self.quantization = kv_dtype, quantization
        self.products = Products(self.launcher, self.threads, self.tile, quantization)
        for dtype in FLOAT32, kv_dtype:  # The first request must not wait for these.
            self.cache_functions(dtype)

    def cache_functions(self, dtype: torch.dtype) -> CacheFunctions:
        return _compile_for_cache(attention_tiles.tile_vectors(self.tile), dtype.itemsize)

    @functools.cached_property
    def experts(self) -> ExpertKernels:
        return cast(ExpertKernels, import_module("tailrace_kernels.cpu.experts").CpuExperts(self))

    @functools.cached_property
    def recurrent(self) -> RecurrentKernels:
        return cast(RecurrentKernels, import_module("tailrace_kernels.cpu.recurrent").CpuRecurrent(self))

    @functools.cached_property
    def latent(self) -> LatentKernels:
        return cast(LatentKernels, import_module("tailrace_kernels.cpu.latent").CpuLatent(self))

    def contiguous(self, x: Tensor) -> Tensor:
        """`x.contiguous()` for an activation, by a copy that a replay repeats."""
        return x if x.is_contiguous() else self._gather(x, None)

    def pack(self, *parts: Matrix) -> PackedMatrix:
        return self.products.pack(parts)

    def pack_head(self, *parts: Matrix) -> PackedMatrix:
        return self.products.pack(parts, is_head=True)

    def pack_sensitive(self, *parts: Matrix) -> PackedMatrix:
        return self.products.pack_for_floats(parts)

    def pack_table(self, table: Tensor) -> PackedMatrix:
        return self.products.pack_table(table)

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        if len(token_ids) and not 0 <= int(token_ids.min()) <= int(token_ids.max()) < table.outputs:
            raise IndexError(f"a token ID is outside the vocabulary of {table.outputs}")
        return table.rows(token_ids).contiguous()

    def linear(self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None) -> Tensor:
        return self.products.multiply(self.contiguous(x), None, None, 0.0, weight, bias, False)

    def linear_gelu(self, x: Tensor, weight: PackedMatrix, bias: Tensor | None, kind: Gelu) -> Tensor:
        return self.products.multiply(
            self.contiguous(x), None, None, 0.0, weight, bias, False, rowwise.ACTIVATIONS[kind]
        )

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
        fused = gated and self.products.can_gate(weight)
        out = self.products.multiply(self.contiguous(x), residual, norm_weight, epsilon, weight, bias, fused)
        return self.gated_silu(out) if gated and not fused else out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._normalize(x, None, weight, None, epsilon)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._normalize(x, residual, weight, None, epsilon)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self._normalize(x, None, *norm)

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> Tensor:
        return self._normalize(x, residual, *norm)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        return self._elementwise(x, kind, times, self.launcher.empty(*(x if times is None else times).shape))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._elementwise(x, "identity", y, x, adds=True)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._elementwise(x, "identity", None, x, factor)

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return self._gather(x, columns)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.tensor_split(2, dim=1)
        return self._elementwise(gate, "silu", up, self.launcher.empty(*gate.shape))

    def lora(self, limits: LoraLimits) -> Lora:
        return lora.CpuLora(self.launcher, self.threads)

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
        dtype, size = (
            FLOAT32 if exact else self.kv_dtype,
            kv_layout.cached_size(head_size, value_size or head_size),
        )
        self.cache_functions(dtype)
        return kv_layout.allocate(layers, blocks, kv_heads, size, dtype)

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
        head_size = head_size or cos_sin.shape[1]
        return self._store(qkv, head_size, value_size, layer_kv, slots, cos_sin, positions, norms)

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
        return self._store(x, cos_sin.shape[1], 0, None, None, cos_sin, positions, None)

    def store_kv(
        self,
        qkv: Tensor,
        head_size: int,
        layer_kv: Tensor,
        slots: Tensor,
        value_size: int = 0,
        scales: KVScales | None = None,
    ) -> Tensor:
        return self._store(qkv, head_size, value_size, layer_kv, slots, None, None, None)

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
        if window < 0 or (window and not causal):
            raise ValueError(f"a window must be positive, and its attention causal, but it is {window}")
        options = window, causal, softcap, value_size, sinks, position_bias, lookahead
        return self.attend(queries, None, layer_kv, batch, scale, *options)

    def attend(
        self,
        queries: Tensor,
        rotary_queries: Tensor | None,
        layer_kv: Tensor,
        batch: RaggedBatch,
        scale: float,
        window: int = 0,
        causal: bool = True,
        softcap: float = 0.0,
        value_size: int = 0,
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """`attention` or, with `rotary_queries`, `latent.attention`."""
        queries, (tokens, heads, head_size) = self.contiguous(queries), queries.shape
        value_size, (blocks, cached_heads, _, _) = value_size or head_size, layer_kv.shape
        kv_heads, rotary_size, cached_size = cached_heads, 0, kv_layout.cached_size(head_size, value_size)
        dtype, transpose_keys = self._cache_dtype(layer_kv), 0
        score_tiles, value_tiles, _, widen = self.cache_functions(dtype)
        widened = self.cache_functions(FLOAT32)
        query_and_sum = cached_size  # floats of scratch, for each row
        chunk_floats = attention.CHUNK_POSITIONS * round_up(max(head_size, value_size), LANES) if widen else 0
        if rotary_queries is not None:
            rotary_queries, rotary_size = self.contiguous(rotary_queries), rotary_queries.shape[2]
            cached_heads, cached_size = 1, kv_layout.cached_size(head_size, rotary_size)
            transpose_keys = compile_function(kv_layout.key_transposer, dtype.itemsize).address
            value_tiles, widen = widened.value_tiles, 0
            query_and_sum += round_up(rotary_size, LANES)
            chunk_floats = attention.CHUNK_POSITIONS * round_up(value_size, LANES)
            most = max(1, min(attention.BUNDLE_ROWS, tokens * heads // self.threads))
            kv_heads = next(count for count in range(-(-heads // most), heads + 1) if heads % count == 0)
        group, (sequences,) = heads // kv_heads, batch.rows.shape
        table_shape, max_blocks = batch.block_table.shape, -(-batch.max_context_length // LANES)
        # Bundles are kept small enough that every thread gets one.
        bundle_tokens = max(1, min(attention.BUNDLE_ROWS // group, tokens * kv_heads // self.threads))
        offsets = round_up(
            2 * bundle_tokens * max_blocks + attention_tiles.BLOCKS_AHEAD + attention.CHUNK_OFFSETS, LANES
        )
        floats = chunk_floats + bundle_tokens * group * (query_and_sum + (2 + max_blocks) * LANES)
        reach = 0 if position_bias is None else position_bias.shape[1] // 2
        member_bytes = 8 * attention.MEMBER_WORDS * tokens
        out = self.launcher.empty(tokens, heads * value_size)
        with self.launcher.lock:
            floats_at = self.launcher.scratch(
                self.threads * (4 * floats + 8 * offsets) + member_bytes + 8 * (3 * tokens + 1)
            )
            offsets_at = floats_at + self.threads * 4 * floats
            members_at = offsets_at + self.threads * 8 * offsets
            job = attention.AttentionJob(
                checked_address(queries, FLOAT32, tokens, group * kv_heads, head_size),
                checked_address(rotary_queries, FLOAT32, tokens, heads, rotary_size),
                checked_address(sinks, FLOAT32, heads),
                checked_address(position_bias, FLOAT32, heads, 2 * reach + 1),
                reach,
                checked_address(lookahead, INT32, tokens),
                checked_address(layer_kv, dtype, blocks, cached_heads, cached_size, LANES),
                *(out.data_ptr(), scale, window, causal, softcap, tokens, kv_heads, group),
                *(head_size, value_size, rotary_size, rotary_queries is not None, blocks),
                checked_address(batch.query_starts, INT32, sequences + 1),
                checked_address(batch.context_lengths, INT32, sequences),
                checked_address(batch.rows, INT32, sequences),
                sequences,
                checked_address(batch.block_table, INT32, *table_shape),
                *(table_shape[0], table_shape[1], max_blocks, bundle_tokens),
                *(members_at, members_at + member_bytes, offsets_at, offsets, floats_at, floats),
                *(kv_layout.square_floats(dtype), transpose_keys, score_tiles, value_tiles),
                *(chunk_floats, widen, widened.score_tiles, widened.value_tiles),
            )
            if not self.launcher.run(job, (attention.plan, 1), (attention.attend, AS_PLANNED)):
                raise IndexError("the batch's lengths, rows or blocks do not fit its tokens or the KV cache")
        return out

    def replayable(self, stack: LayerStack) -> LayerStack:
        return ReplayedStack(stack, self.launcher)

    def deferred(self, work: Callable[[], Tensor]) -> Tensor:
        return self.launcher.defer(work)

    def process_logits(self, logits: Tensor, options: LogitOptions) -> None:
        (height, vocabulary), token_ids, lists = logits.shape, options.token_ids, options.lists
        rows, words = np.ascontiguousarray(options.rows, ROW_OPTIONS), mask_words(vocabulary)
        masks = np.ascontiguousarray(options.masks, np.int32).reshape(len(options.masks), words)
        lists_at = checked_address(lists, INT32, len(lists))
        with self.launcher.lock:
            job = logit_options.OptionsJob(
                *(checked_address(logits, FLOAT32, height, vocabulary), height, vocabulary),
                *(rows.ctypes.data, rows.ctypes.data, masks.ctypes.data, len(masks), words),
                *(checked_address(token_ids, INT32, *token_ids.shape), len(token_ids), token_ids.shape[1]),
                *(lists_at, lists_at, len(lists), self.launcher.scratch(4 * self.threads * vocabulary)),
            )
            if not self.launcher.run(job, (logit_options.process, len(rows))):
                raise IndexError("a row's options name a token, a row or a list that does not exist")

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        logits = logits.contiguous()
        rows = len(logits)
        out = torch.empty(rows, dtype=INT32)
        with self.launcher.lock:
            job = sampling.SampleJob(
                *self._logits_and_scratch(logits),
                checked_address(batch.temperatures, FLOAT32, rows),
                checked_address(batch.min_p, FLOAT32, rows),
                checked_address(batch.top_k, INT32, rows),
                checked_address(batch.top_p, FLOAT32, rows),
                checked_address(batch.seeds, INT64, rows),
                checked_address(batch.positions, INT32, rows),
                out.data_ptr(),
            )
            self.launcher.run(job, (sampling.sample, rows))
        return out

    def top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        logits, chosen = logits.contiguous(), chosen.contiguous()
        rows, vocabulary = logits.shape
        if not 0 <= k <= vocabulary:
            raise ValueError(f"k must be from 0 to the vocabulary's size, {vocabulary}, but is {k}")
        token_ids, ranks = chosen.new_empty(rows, 1 + k), chosen.new_empty(rows)
        top_logits, logprobs = logits.new_empty(2, rows, 1 + k)
        with self.launcher.lock:
            job = sampling.LogprobsJob(
                *self._logits_and_scratch(logits),
                checked_address(chosen, INT32, rows),
                *(k, token_ids.data_ptr(), top_logits.data_ptr(), logprobs.data_ptr(), ranks.data_ptr()),
            )
            self.launcher.run(job, (sampling.top_logprobs, rows))
        top_logits[:, 0] = torch.inf  # The chosen token stays first.
        order = top_logits.argsort(dim=1, descending=True, stable=True)
        return TopLogprobs(token_ids.gather(1, order), logprobs.gather(1, order), ranks)

    def _cache_dtype(self, layer_kv: Tensor | None) -> torch.dtype:
        """The type that a cache must have. An `exact` one is float32 under any setting."""
        return FLOAT32 if layer_kv is not None and layer_kv.dtype is FLOAT32 else self.kv_dtype

    def _gather(self, x: Tensor, columns: Tensor | None) -> Tensor:
        if x.dtype is not FLOAT32 or not x.is_cpu or x.ndim not in (2, 3):
            raise ValueError(
                f"expected a {FLOAT32} CPU tensor of 2 or 3 dimensions, but got {x.dtype} on {x.device} "
                f"with shape {list(x.shape)}"
            )
        source, width = x if x.ndim == 3 else x[:, None], x.shape[-1] if columns is None else len(columns)
        (rows, heads, x_width), out = source.shape, self.launcher.empty(*x.shape[:-1], width)
        row_stride, head_stride, column_stride = source.stride()
        job = rowwise.GatherJob(
            *(x.data_ptr(), row_stride, head_stride, column_stride, x_width),
            *(checked_address(columns, INT32, width), out.data_ptr(), rows, heads, width),
        )
        if not self.launcher.run(job, (rowwise.gather, rowwise.task_count(rows))):
            raise IndexError(f"a column is outside 0..{x_width - 1}")
        return out

    def _elementwise(
        self,
        x: Tensor,
        kind: Activation,
        other: Tensor | None,
        out: Tensor,
        constant: float = 1.0,
        *,
        adds: bool = False,
    ) -> Tensor:
        (rows, width), broadcast = out.shape, x.shape[1] == 1
        x = x if x.stride(1) == 1 else self.contiguous(x)
        other = other if other is None or other.stride(1) == 1 else self.contiguous(other)
        x_at, x_stride = checked_rows(x, rows, 1 if broadcast else width)
        other_at, other_stride = checked_rows(other, rows, width)
        out_at, code = checked_address(out, FLOAT32, rows, width), rowwise.ACTIVATIONS[kind]
        job = rowwise.ElementwiseJob(
            x_at, x_stride, broadcast, code, other_at, other_stride, constant, adds, out_at, rows, width
        )
        self.launcher.run(job, (rowwise.elementwise, rowwise.task_count(rows)))
        return out

    def _normalize(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        x, out = self.contiguous(x), self.launcher.empty(*x.shape)
        *leading, width = x.shape
        rows, groups = math.prod(leading), len(weight) if weight.ndim == 2 and bias is None else 1
        size = width // groups
        job = rowwise.NormJob(
            checked_address(x, FLOAT32, *leading, groups * size),
            checked_address(residual, FLOAT32, *x.shape),
            checked_address(weight, FLOAT32, *((groups, size) if weight.ndim == 2 else (size,))),
            checked_address(bias, FLOAT32, width),
            *(out.data_ptr(), rows, groups, size, epsilon),
        )
        kernel = rowwise.normalize if bias is None else rowwise.normalize_layer
        self.launcher.run(job, (kernel, rowwise.task_count(rows)))
        return out

    def _store(
        self,
        qkv: Tensor,
        head_size: int,
        value_size: int,
        layer_kv: Tensor | None,
        slots: Tensor | None,
        cos_sin: Tensor | None,
        positions: Tensor | None,
        norms: HeadNorms | None,
    ) -> Tensor:
        qkv, (rows, width) = self.contiguous(qkv), qkv.shape
        blocks, kv_heads = (0, 0) if layer_kv is None else layer_kv.shape[:2]
        limit, rotary_size = (0, 0) if cos_sin is None else cos_sin.shape
        value_size = value_size or head_size
        kv_width = kv_heads * (head_size + value_size)
        heads = max(0, (width - kv_width) // head_size)
        query_norm, key_norm, epsilon, value_norm = norms or (None, None, 0.0, False)
        queries = self.launcher.empty(rows, heads, head_size)
        dtype, cached_size = self._cache_dtype(layer_kv), kv_layout.cached_size(head_size, value_size)
        job = rowwise.RotaryJob(
            checked_address(qkv, FLOAT32, rows, heads * head_size + kv_width),
            checked_address(cos_sin, FLOAT32, limit, min(rotary_size, head_size) // 2 * 2),
            checked_address(positions, INT32, rows),
            checked_address(query_norm, FLOAT32, head_size),
            checked_address(key_norm, FLOAT32, head_size),
            *(epsilon, value_norm),
            checked_address(slots, INT64, rows),
            checked_address(layer_kv, dtype, blocks, kv_heads, cached_size, LANES),
            *(queries.data_ptr(), rows, heads, kv_heads, head_size, value_size, rotary_size, limit, blocks),
            *(cached_size // LANES * kv_layout.square_floats(dtype), self.cache_functions(dtype).write_head),
        )
        if not self.launcher.run(job, (rowwise.rotate_and_store, rowwise.task_count(rows))):
            rotary = "" if cos_sin is None else f"a position is outside 0..{limit - 1}, or "
            raise IndexError(f"{rotary}a slot is outside the KV cache")
        return queries

    def _logits_and_scratch(self, logits: Tensor) -> tuple[int, int, int, int]:
        rows, vocabulary = logits.shape
        padded = round_up(vocabulary, sampling.RUN)
        scratch = self.launcher.scratch(4 * self.threads * sampling.SCRATCH_ROWS * padded)
        return checked_address(logits, FLOAT32, rows, vocabulary), vocabulary, padded, scratch
