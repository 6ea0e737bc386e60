"""LoRA for four tokens of one adapter at a time. Sums have a fixed order, so it is batch-invariant."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.launcher import Launcher
from tailrace_kernels.cpu.pointers import Floats, Int64s, address_of, prefetch
from tailrace_kernels.cpu.vectors import LANES, Vector, fma, lane_sum, load_some, splat, store_some
from tailrace_kernels.cpu.weights import round_up
from tailrace_kernels.lora import Lora, LoraGroup, term_table, tile_table

SIDE = 4  # A tile of sums is 4 tokens by 4 ranks to shrink, and 4 tokens by 4 vectors to expand.
Four = tuple[Vector, Vector, Vector, Vector]


class LoraJob(NamedTuple):
    x: Floats
    out: Floats
    inputs: int
    width: int
    terms: Int64s  # this product's part of the `term_table`
    most_terms: int
    tiles: Int64s
    scratch: Floats  # for each thread, `[ranks, SIDE]`
    scratch_floats: int


@inlined
def _add_scaled(factor: Vector, values: Four, sums: Four) -> Four:
    return (
        fma(factor, values[0], sums[0]),
        fma(factor, values[1], sums[1]),
        fma(factor, values[2], sums[2]),
        fma(factor, values[3], sums[3]),
    )


@inlined
def _load_rows(base: Floats, rows: tuple[int, int, int, int], stride: int, count: int) -> Four:
    return (
        load_some(base + rows[0] * stride, count, 0.0),
        load_some(base + rows[1] * stride, count, 0.0),
        load_some(base + rows[2] * stride, count, 0.0),
        load_some(base + rows[3] * stride, count, 0.0),
    )


@inlined
def _store_totals(target: Floats, sums: Four) -> None:
    target[0], target[1] = lane_sum(sums[0]), lane_sum(sums[1])
    target[2], target[3] = lane_sum(sums[2]), lane_sum(sums[3])


@inlined
def _add_to(out: Floats, count: int, sums: Four) -> None:
    for place in range(SIDE):
        at = place * LANES
        store_some(out + at, count - at, load_some(out + at, count - at, 0.0) + sums[place])


def add_term(address: int, task: int, thread: int) -> int:
    """Add one term for one tile of tokens. Partial tiles repeat their first token or their last rank."""
    job = read_job(address, LoraJob)
    tile = job.tiles + task // job.most_terms * (1 + SIDE)
    term = job.terms + (tile[0] * job.most_terms + task % job.most_terms) * 4
    rank, columns, inputs = term[1], term[3], job.inputs
    if rank == 0:
        return 0
    down = job.x + (term[0] - address_of(job.x)) // 4
    up, shrunk = down + rank * inputs, job.scratch + thread * job.scratch_floats
    tokens = tile[1], max(tile[1], tile[2]), max(tile[1], tile[3]), max(tile[1], tile[4])
    zeros = splat(0.0), splat(0.0), splat(0.0), splat(0.0)

    for first in range(0, rank, SIDE):
        ranks = first, min(first + 1, rank - 1), min(first + 2, rank - 1), min(first + 3, rank - 1)
        a = b = c = d = zeros
        upcoming = down + (first + SIDE) * inputs
        for at in range(0, inputs, LANES):
            x = _load_rows(job.x + at, tokens, inputs, inputs - at)
            weights = _load_rows(down + at, ranks, inputs, inputs - at)
            a, b = _add_scaled(weights[0], x, a), _add_scaled(weights[1], x, b)
            c, d = _add_scaled(weights[2], x, c), _add_scaled(weights[3], x, d)
            for line in range(SIDE):
                prefetch(upcoming + (at * SIDE + line * LANES))
        _store_totals(shrunk + first * SIDE, a)
        _store_totals(shrunk + (first + 1) * SIDE, b)
        _store_totals(shrunk + (first + 2) * SIDE, c)
        _store_totals(shrunk + (first + 3) * SIDE, d)

    for at in range(0, columns, SIDE * LANES):
        left = columns - at
        a = b = c = d = zeros
        for step in range(rank):
            row, factors = up + (step * columns + at), shrunk + step * SIDE
            weights = (
                load_some(row, left, 0.0),
                load_some(row + LANES, left - LANES, 0.0),
                load_some(row + 2 * LANES, left - 2 * LANES, 0.0),
                load_some(row + 3 * LANES, left - 3 * LANES, 0.0),
            )
            a, b = _add_scaled(splat(factors[0]), weights, a), _add_scaled(splat(factors[1]), weights, b)
            c, d = _add_scaled(splat(factors[2]), weights, c), _add_scaled(splat(factors[3]), weights, d)
            for line in range(SIDE):
                prefetch(row + (2 * SIDE + line) * LANES)
        out = job.out + (term[2] + at)
        _add_to(out + tile[1] * job.width, left, a)
        if tile[2] >= 0:
            _add_to(out + tile[2] * job.width, left, b)
        if tile[3] >= 0:
            _add_to(out + tile[3] * job.width, left, c)
        if tile[4] >= 0:
            _add_to(out + tile[4] * job.width, left, d)
    return 0


class CpuLora(Lora):
    """Checks every bound, because `add_term` checks none."""

    def __init__(self, launcher: Launcher, threads: int) -> None:
        self._launcher, self._threads = launcher, threads

    def assign(self, groups: list[LoraGroup]) -> None:
        self._groups = groups  # This keeps alive the values that `_terms` points to.
        for group in groups:
            if not _is_plain(group.values) or group.terms.min() < 0 or group.tokens.min() < 0:
                raise ValueError("an adapter needs contiguous float32 values, and no negative index")
        groups = [group._replace(tokens=np.sort(group.tokens)) for group in groups]
        self._terms, self._tiles = term_table(groups), tile_table(groups, SIDE)
        self._terms_at, self._tiles_at = self._terms.ctypes.data, self._tiles.ctypes.data
        starts, ranks, firsts, columns = np.stack([group.terms for group in groups]).transpose(3, 1, 0, 2)
        available = np.array([[group.values.numel()] for group in groups]) - starts
        self._most_inputs = (
            np.where(ranks, available // ranks.clip(1) - columns, 2**62).min(axis=(1, 2)).tolist()
        )
        self._least_width = (firsts + columns).max(axis=(1, 2)).tolist()
        self._last_token = int(self._tiles[:, 1:].max())
        self._scratch_floats = round_up(int(ranks.max()), SIDE) * SIDE + 2 * LANES

    def add(self, out: Tensor, x: Tensor, product: int) -> None:
        x = x.contiguous()
        (rows, inputs), (out_rows, width), most_terms = x.shape, out.shape, self._terms.shape[2]
        fits = product >= 0 and inputs <= self._most_inputs[product] and width >= self._least_width[product]
        if not (fits and self._last_token < rows == out_rows and _is_plain(x) and _is_plain(out)):
            raise ValueError(f"the adapters do not fit a product from {list(x.shape)} to {list(out.shape)}")
        with self._launcher.lock:
            job = LoraJob(
                *(x.data_ptr(), out.data_ptr(), inputs, width),
                *(self._terms_at + product * self._terms.strides[0], most_terms, self._tiles_at),
                *(self._launcher.scratch(4 * self._threads * self._scratch_floats), self._scratch_floats),
            )
            self._launcher.run(job, (add_term, len(self._tiles) * most_terms))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
