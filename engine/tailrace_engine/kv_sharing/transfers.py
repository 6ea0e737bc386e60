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

from tailrace_engine.execution.device import Moment, download
from tailrace_engine.kv_sharing.connector import Blocks, Finished, KVConnector
from tailrace_engine.kv_sharing.messages import Kind, Order, Progress, Report
from tailrace_engine.kv_sharing.stopwatch import Stopwatch
from tailrace_engine.scheduling.step_plan import StepPlan, StepResult
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload

PIECE_BYTES = 4 << 20
"""Blocks travel in pieces of at most this size, or singly."""

_MOST_LOOKUPS = 1024
_PAUSE_SECONDS = 0.005  # the longest that a new request waits behind a step with nothing to compute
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
    """`scope` names all that shapes a block besides its hash. `window` bounds the blocks being loaded."""

    def __init__(
        self,
        kernels: Kernels,
        kv: Tensor,
        connector: KVConnector,
        stopwatch: Stopwatch,
        scope: bytes,
        window: int,
    ) -> None:
        self._kernels, self._kv, self._connector, self._stopwatch = kernels, kv, connector, stopwatch
        self._scope = scope
        self._piece_blocks = min(window, max(1, PIECE_BYTES // kv[:, 0].nbytes))
        # What the connector may still be given: lookups, and pieces to load. The core bounds the saves.
        self._room: dict[Kind, int] = {"look_up": _MOST_LOOKUPS, "load": window // self._piece_blocks}
        self._open: dict[int, _Transfer] = {}
        self._pieces: dict[int, _Piece] = {}  # by ticket
        self._tickets = itertools.count()

    def probe(self) -> None:
        """Time the store on blocks of zeros, so that the first request is decided by a measurement too."""
        keys = self._keys([b"%d" % place for place in range(min(8, self._piece_blocks))], "probe")
        zeros = _as_bytes(self._buffer(len(keys)).zero_())
        self._connector.save(-1, keys, lambda: zeros)
        if all(saved.problem for saved in self._connector.finished(_PROBE_SECONDS)):  # or none finished
            return
        for _ in range(3):
            self._connector.load(-1, keys, zeros)
            loads = self._connector.finished(_PROBE_SECONDS)
            if not loads or not loads[0].blocks:
                return
            self._stopwatch.loads.append(loads[0].seconds / loads[0].blocks)

    def launch(self, plan: StepPlan, launch_step: Launch) -> Callable[[], StepResult]:
        """Saves read blocks before the step can reuse them, and loads write theirs after it."""
        orders = plan.transfers
        assert orders is not None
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
            result.transfers = Report(progress, self._stopwatch.read())
            return result

        return wait

    def _keys(self, hashes: list[bytes], epoch: str) -> list[bytes]:
        scope = hashlib.blake2b(self._scope + epoch.encode(), digest_size=16).digest()
        return [scope + block_hash for block_hash in hashes]

    def _send(self) -> None:
        for transfer in self._open.values():
            kind, count = transfer.order.kind, len(transfer.keys)
            while not transfer.done and transfer.sent < count and self._room.get(kind, 1):
                end = count if kind == "look_up" else min(count, transfer.sent + self._piece_blocks)
                self._send_piece(transfer, transfer.sent, end)
                transfer.sent = end

    def _send_piece(self, transfer: _Transfer, start: int, end: int) -> None:
        ticket, keys, kind, buffer = next(self._tickets), transfer.keys[start:end], transfer.order.kind, None
        if kind == "look_up":
            self._connector.look_up(ticket, keys)
        elif kind == "load":
            buffer = self._buffer(len(keys))
            self._connector.load(ticket, keys, _as_bytes(buffer))
        else:
            self._connector.save(ticket, keys, self._copy_out(transfer.order.blocks[start:end]))
        if kind in self._room:
            self._room[kind] -= 1
        self._pieces[ticket] = _Piece(transfer, start, end, buffer)

    def _copy_out(self, blocks: list[int]) -> Callable[[], Blocks]:
        device = self._kv.device
        copy = download(self._kernels.gather_blocks(self._kv, upload(blocks, np.int64, device)))
        copied = Moment(device)

        def wait_for_copy() -> Blocks:
            copied.wait()
            return _as_bytes(copy)

        return wait_for_copy

    def _receive(self, finished: Finished) -> None:
        """The pieces of a transfer finish in order."""
        if finished.ticket not in self._pieces:  # a probe that came late
            return
        transfer, start, end, buffer = self._pieces.pop(finished.ticket)
        order, count, started = transfer.order, finished.blocks, time.perf_counter()
        if order.kind in self._room:
            self._room[order.kind] += 1
        if not transfer.done:
            if buffer is not None and count and order.blocks:
                blocks = upload(order.blocks[start : start + count], np.int64, self._kv.device)
                piece = buffer.to(self._kv.device, non_blocking=True)[:, :count]
                self._kernels.scatter_blocks(self._kv, blocks, piece)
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
                if transfer.order.kind == "load":  # its pieces may never come, to say how slow they were
                    self._stopwatch.loads.append((now - transfer.started) / max(1, transfer.blocks))

    def _buffer(self, blocks: int) -> Tensor:
        layers, _, *block = self._kv.shape
        return torch.empty((layers, blocks, *block), dtype=self._kv.dtype, pin_memory=not self._kv.is_cpu)


def _as_bytes(blocks: Tensor) -> Blocks:
    return blocks.flatten(2).view(torch.uint8).numpy()
