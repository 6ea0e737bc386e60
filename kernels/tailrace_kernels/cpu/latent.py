"""`LatentKernels` on the CPU. `attention` describes the cache, and computes the attention itself."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu import kv_layout, rowwise
from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.cpu.compiler import compile_function, read_job
from tailrace_kernels.cpu.launcher import checked_address, checked_rows
from tailrace_kernels.cpu.linear import STREAM_AHEAD_BYTES
from tailrace_kernels.cpu.pointers import Bytes, Floats, Int64s, call, is_null
from tailrace_kernels.cpu.rowwise import ROWS_PER_TASK
from tailrace_kernels.cpu.thread_pool import REFUSED
from tailrace_kernels.cpu.vectors import LANES, load, load_some, store, store_some
from tailrace_kernels.cpu.weights import PackedMatrix
from tailrace_kernels.interface import LatentKernels, RaggedBatch


class StoreJob(NamedTuple):
    latents: Floats
    latent_stride: int
    rotary_keys: Floats
    rotary_stride: int
    slots: Int64s
    cache: Floats
    blocks: int
    block_floats: int
    rotary_at: int  # where a block's rotary keys start
    write_head: int  # the `head_writer` for the cache's type
    rows: int
    latent_size: int
    rotary_size: int


def store_latents(address: int, task: int, thread: int) -> int:
    job = read_job(address, StoreJob)
    for row in range(task * ROWS_PER_TASK, min(job.rows, (task + 1) * ROWS_PER_TASK)):
        block, place = divmod(job.slots[row], LANES)
        if not 0 <= block < job.blocks:
            return REFUSED
        latent, rotary = job.latents + row * job.latent_stride, job.rotary_keys + row * job.rotary_stride
        squares = job.cache + block * job.block_floats
        call(job.write_head, (latent, job.latent_size, latent, 0, squares, place))
        call(job.write_head, (rotary, job.rotary_size, rotary, 0, squares + job.rotary_at, place))
    return 0


class HeadsJob(NamedTuple):
    x: Floats
    out: Floats
    rows: int
    heads: int
    inputs: int
    outputs: int
    depth: int
    weights: Bytes
    output_scales: Floats  # or null
    panel_bytes: int
    tile_rows: int
    columns: int
    products: Int64s  # the `product_tile` for each number of rows
    scratch: Floats  # for each thread, a tile of inputs and then a tile of sums


def multiply_heads(address: int, task: int, thread: int) -> int:
    """Multiply one tile of rows by one head's matrix, which stays in the cache for the next tile."""
    job = read_job(address, HeadsJob)
    head, tile = divmod(task, (job.rows + job.tile_rows - 1) // job.tile_rows)
    first, span = tile * job.tile_rows, 2 * job.columns
    rows, spans = min(job.tile_rows, job.rows - first), (job.outputs + span - 1) // span
    packed = job.scratch + thread * job.tile_rows * (job.depth + span)
    sums = packed + job.tile_rows * job.depth
    for row in range(rows):
        x = job.x + ((first + row) * job.heads + head) * job.inputs
        for at in range(0, job.inputs, LANES):
            store(packed + (at * job.tile_rows + row * LANES), load_some(x + at, job.inputs - at, 0.0))
    for index in range(spans):
        weights = job.weights + (head * spans + index) * 2 * job.panel_bytes
        ahead = weights + STREAM_AHEAD_BYTES
        call(job.products[rows], (packed, job.depth, weights, job.panel_bytes, sums, ahead, job.panel_bytes))
        for row in range(rows):
            out = job.out + ((first + row) * job.heads + head) * job.outputs
            for column in range(index * span, min(job.outputs, (index + 1) * span), LANES):
                values = load(sums + (row * span + column - index * span))
                if not is_null(job.output_scales):
                    values = values * load(job.output_scales + (head * spans * span + column))
                store_some(out + column, job.outputs - column, values)
    return 0


class PackedHeads(NamedTuple):
    matrix: PackedMatrix  # the heads' matrices stacked, each padded to whole pairs of panels
    heads: int
    outputs: int


class CpuLatent(LatentKernels):
    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels, self._launcher = kernels, kernels.launcher
        for kernel in store_latents, multiply_heads:  # The first request must not wait for these.
            compile_function(kernel)
        compile_function(kv_layout.key_transposer, kernels.kv_dtype.itemsize)

    def allocate(self, layers: int, blocks: int, latent_size: int, rotary_size: int) -> Tensor:
        size = kv_layout.cached_size(latent_size, rotary_size)
        return kv_layout.allocate(layers, blocks, 1, size, self._kernels.kv_dtype)

    def store(self, latents: Tensor, rotary_keys: Tensor, layer_kv: Tensor, slots: Tensor) -> None:
        (rows, latent_size), rotary_size = latents.shape, rotary_keys.shape[1]
        blocks, cached_size = len(layer_kv), kv_layout.cached_size(latent_size, rotary_size)
        dtype = self._kernels.kv_dtype
        floats = kv_layout.square_floats(dtype) // LANES  # for each element of a key
        job = StoreJob(
            *checked_rows(latents, rows, latent_size),
            *checked_rows(rotary_keys, rows, rotary_size),
            checked_address(slots, torch.int64, rows),
            checked_address(layer_kv, dtype, blocks, 1, cached_size, LANES),
            *(blocks, cached_size * floats, kv_layout.cached_size(latent_size) * floats),
            *(self._kernels.cache_functions(dtype).write_head, rows, latent_size, rotary_size),
        )
        if not self._launcher.run(job, (store_latents, rowwise.task_count(rows))):
            raise IndexError("a slot is outside the KV cache")

    def attention(
        self, queries: Tensor, rotary_queries: Tensor, layer_kv: Tensor, batch: RaggedBatch, scale: float
    ) -> Tensor:
        return self._kernels.attend(queries, rotary_queries, layer_kv, batch, scale)

    def pack_heads(self, weights: Tensor) -> PackedHeads:
        heads, outputs, _ = weights.shape
        padded = functional.pad(weights, (0, 0, 0, -outputs % (2 * self._kernels.tile.columns)))
        return PackedHeads(self._kernels.pack_sensitive(padded.flatten(0, 1)), heads, outputs)

    def head_linear(self, x: Tensor, weights: PackedHeads) -> Tensor:
        kernels, (matrix, heads, outputs) = self._kernels, weights
        x, rows, panels = kernels.contiguous(x), len(x), matrix.panels
        (tile_rows, columns), depth = kernels.tile, panels.shape[1]
        out = self._launcher.empty(rows, heads * outputs)
        with self._launcher.lock:
            job = HeadsJob(
                checked_address(x, torch.float32, rows, heads * matrix.inputs),
                *(out.data_ptr(), rows, heads, matrix.inputs, outputs, depth, panels.data_ptr()),
                0 if matrix.output_scales is None else matrix.output_scales.data_ptr(),
                *(depth * columns * panels.itemsize, tile_rows, columns),
                kernels.products.tiles(matrix).data_ptr(),
                self._launcher.scratch(4 * kernels.threads * tile_rows * (depth + 2 * columns)),
            )
            self._launcher.run(job, (multiply_heads, heads * -(-rows // tile_rows)))
        return out
