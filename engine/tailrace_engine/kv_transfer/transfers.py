"""Carries out the core's orders on one rank, between its KV cache and its connector.

Only `launch` touches the cache, so every copy has its place among the steps and no block needs a lock. The
connector's threads see host buffers alone, and nothing here waits for them or for the device.
"""

import hashlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import NULL_BLOCK
from tailrace_engine.kv_transfer.connector import Blocks, Finished, KVConnector
from tailrace_engine.kv_transfer.messages import Kind, Order, Progress, TransferOrders, TransferReport
from tailrace_engine.kv_transfer.stopwatch import Stopwatch
from tailrace_engine.step_plan import StepPlan, StepResult
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import DeviceEvent, download, upload

PIECE_BYTES = 4 << 20
"""Blocks travel in pieces of at most this size, or singly."""

_MOST_LOOKUPS = 1024
_PAUSE_SECONDS = 0.005  # A new request waits at most this long behind a step with nothing to compute.
_PROBE_SECONDS = 2.0
_LATE = "the store did not answer in time"

Launch = Callable[[StepPlan], Callable[[], StepResult]]


@dataclass(eq=False)
class _Transfer:
    order: Order
    keys: list[bytes]
    started: float
    sent: int = 0  # how many keys the connector has been given
    blocks: int = 0
    done: bool = False
    problem: str = ""


class _Piece(NamedTuple):
    transfer: _Transfer
    start: int
    end: int
    buffer: Tensor | None  # what a load fills


class Transfers:
    """`scope` names all that shapes a block besides its hash. `max_blocks` bounds the blocks being loaded."""

    def __init__(
        self,
        kernels: Kernels,
        caches: dict[int, Tensor],
        connector: KVConnector,
        stopwatch: Stopwatch,
        scope: bytes,
        max_blocks: int,
    ) -> None:
        self._kernels, self._caches, self._connector, self._stopwatch = kernels, caches, connector, stopwatch
        self._scope, self._device = scope, kernels.device
        self._group_bytes = [cache[:, 0].nbytes for cache in caches.values()]
        self._piece_blocks = min(max_blocks, max(1, PIECE_BYTES // sum(self._group_bytes)))
        # The connector may be given this many more lookups and pieces to load. The core bounds the saves.
        self._credit: dict[Kind, int] = {"look_up": _MOST_LOOKUPS, "load": max_blocks // self._piece_blocks}
        self._open: dict[int, _Transfer] = {}
        self._pieces: dict[int, _Piece] = {}  # by ticket
        self._tickets = itertools.count()

    def probe(self) -> None:
        """Time the store on blocks of zeros, so that the first request is decided by a measurement too."""
        keys = self._keys([b"%d" % place for place in range(min(8, self._piece_blocks))], "probe")
        zeros = self._buffer(len(keys)).zero_().numpy()
        self._connector.save(-1, keys, lambda: zeros)
        saves = self._connector.finished(_PROBE_SECONDS)
        if not saves or saves[0].problem:
            return
        for _ in range(3):
            self._connector.load(-1, keys, zeros)
            loads = self._connector.finished(_PROBE_SECONDS)
            if not loads or not loads[0].blocks:
                return
            self._stopwatch.loads.append(loads[0].seconds / loads[0].blocks)

    def launch(self, plan: StepPlan, launch_step: Launch) -> Callable[[], StepResult]:
        """Saves read blocks before the step can reuse them, and loads write theirs after it."""
        if (orders := plan.attached(TransferOrders)) is None:
            return launch_step(plan)
        for number in orders.closed:
            self._open.pop(number).done = True
        for order in orders.new:
            keys = self._keys(order.hashes, orders.epoch)
            self._open[order.number] = _Transfer(order, keys, time.monotonic())
        self._send()
        wait_for_step = launch_step(plan)
        may_wait = orders.may_wait and not all(transfer.done for transfer in self._open.values())
        for finished in self._connector.finished(_PAUSE_SECONDS * may_wait):
            self._receive(finished)
        self._give_up_late_ones()
        self._send()
        progress = {number: Progress(t.blocks, t.done, t.problem) for number, t in self._open.items()}

        def wait() -> StepResult:
            result = wait_for_step()
            self._stopwatch.stepped(plan.spans, result.execute_seconds)
            result.attach(TransferReport(progress, self._stopwatch.read()))
            return result

        return wait

    def _keys(self, hashes: list[bytes], epoch: str) -> list[bytes]:
        scope = hashlib.blake2b(self._scope + epoch.encode(), digest_size=16).digest()
        return [scope + block_hash for block_hash in hashes]

    def _send(self) -> None:
        for transfer in self._open.values():
            kind, count = transfer.order.kind, len(transfer.keys)
            while not transfer.done and transfer.sent < count and self._credit.get(kind, 1):
                end = count if kind == "look_up" else min(count, transfer.sent + self._piece_blocks)
                self._send_piece(transfer, transfer.sent, end)
                transfer.sent = end

    def _send_piece(self, transfer: _Transfer, start: int, end: int) -> None:
        ticket, keys, kind, buffer = next(self._tickets), transfer.keys[start:end], transfer.order.kind, None
        if kind == "look_up":
            self._connector.look_up(ticket, keys)
        elif kind == "load":
            buffer = self._buffer(len(keys))
            self._connector.load(ticket, keys, buffer.numpy())
        else:
            self._connector.save(ticket, keys, self._copy_out(transfer.order, start, end))
        if kind in self._credit:
            self._credit[kind] -= 1
        self._pieces[ticket] = _Piece(transfer, start, end, buffer)

    def _copy_out(self, order: Order, start: int, end: int) -> Callable[[], Blocks]:
        parts = []
        for group, cache in self._caches.items():
            blocks = self._kernels.gather_blocks(
                cache, upload(order.blocks[group][start:end], np.int64, self._device)
            )
            parts.append(blocks.view(torch.uint8).transpose(0, 1).flatten(1))
        copy, copied = download(torch.cat(parts, dim=1)), DeviceEvent(self._device)

        def wait_for_copy() -> Blocks:
            copied.wait()
            return copy.numpy()

        return wait_for_copy

    def _copy_in(self, order: Order, start: int, loaded: Tensor) -> None:
        for (group, cache), part in zip(
            self._caches.items(), loaded.split_with_sizes(self._group_bytes, dim=1), strict=True
        ):
            blocks = order.blocks[group][start : start + len(loaded)]
            skipped = blocks.count(NULL_BLOCK)  # These lead, and lie before the sequence's window.
            if skipped < len(blocks):
                dense = part[skipped:].view(cache.dtype).reshape(-1, *cache[:, 0].shape).transpose(0, 1)
                targets = upload(blocks[skipped:], np.int64, self._device)
                self._kernels.scatter_blocks(cache, targets, dense.contiguous())

    def _receive(self, finished: Finished) -> None:
        """The pieces of a transfer finish in order."""
        if finished.ticket not in self._pieces:  # It is a probe that came late.
            return
        transfer, start, end, buffer = self._pieces.pop(finished.ticket)
        order, count, started = transfer.order, finished.blocks, time.perf_counter()
        if order.kind in self._credit:
            self._credit[order.kind] += 1
        if not transfer.done:
            if buffer is not None and count and order.blocks:
                self._copy_in(order, start, buffer.to(self._device, non_blocking=True)[:count])
            transfer.blocks += count
            transfer.problem = transfer.problem or finished.problem
            transfer.done = end == len(transfer.keys) or (order.kind == "load" and count < end - start)
        if order.kind == "load" and count:
            self._stopwatch.loads.append((finished.seconds + time.perf_counter() - started) / count)
        elif order.kind == "look_up" and not finished.problem:
            self._stopwatch.round_trips.append(finished.seconds)

    def _give_up_late_ones(self) -> None:
        now = time.monotonic()
        for transfer in self._open.values():
            if not transfer.done and now - transfer.started > transfer.order.seconds:
                transfer.done, transfer.problem = True, _LATE
                if transfer.order.kind == "load":  # Its pieces may never come back to be timed.
                    self._stopwatch.loads.append((now - transfer.started) / max(1, transfer.blocks))

    def _buffer(self, blocks: int) -> Tensor:
        shape = blocks, sum(self._group_bytes)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type != "cpu")
