"""The core's side of KV transfer: which blocks to look up, load and save.

A load fills free blocks and puts them in the prefix cache, so the scheduler meets them as ordinary hits. All
that the scheduler knows of this is `Sequence.awaits_kv`.
"""

import itertools
import math
import time
from collections import OrderedDict
from copy import copy
from dataclasses import dataclass

from tailrace_engine.config import EngineConfig
from tailrace_engine.core.engine_core import Plugin
from tailrace_engine.core.scheduler import Scheduler
from tailrace_engine.core.sequence import Sequence, Status
from tailrace_engine.kv_cache.manager import BlocksByGroup, BlockTables
from tailrace_engine.kv_cache.specs import NULL_BLOCK
from tailrace_engine.kv_transfer.messages import (
    Kind,
    Order,
    Progress,
    TransferCounts,
    TransferOrders,
    TransferReport,
)
from tailrace_engine.kv_transfer.policy import Policy
from tailrace_engine.messages import CoreInfo, Load
from tailrace_engine.step_plan import StepPlan, StepResult

LINGER_SECONDS = 1.0
"""How long an engine with no requests goes on stepping for the sake of its saves."""

REFRESH_SECONDS = 60.0
"""How often a cached block that requests go on using is saved to the store again."""

_TRIAL_BLOCKS = 16


@dataclass
class _OpenOrder:
    order: Order
    sequence: Sequence | None = None  # It is not admitted until this order closes.
    start: int = 0  # the index of the order's first block in that sequence
    tables: BlockTables | None = None  # a load's blocks, after the cached blocks before them
    blocks: int = 0  # as last reported


class TransferPlanner(Plugin):
    def __init__(self, scheduler: Scheduler, info: CoreInfo, config: EngineConfig) -> None:
        self._scheduler, self._kv, self._info = scheduler, scheduler.kv, info
        self._block_size, self._main_group = info.block_size, info.cache_shape.main_group
        self._policy = Policy(always_load=config.kv_load == "always")
        self._counts = TransferCounts()
        self._orders = TransferOrders()
        self._open: dict[int, _OpenOrder] = {}
        self._numbers = itertools.count()
        # For each waiting sequence that has been looked up, how many leading blocks it can have by a load.
        self._stored: dict[Sequence, int] = {}
        self._loading: set[bytes] = set()
        self._unsaved: OrderedDict[bytes, None] = OrderedDict()
        self._transferred_at = [0.0] * (1 + info.kv_blocks)  # for each block of the main group
        self._lingers_until = 0.0
        self._kv.on_cached = self._note_unsaved

    @property
    def has_work(self) -> bool:
        if any(entry.sequence for entry in self._open.values()):
            return True
        wants_steps = self._open or (self._unsaved and self._policy.may_save)
        return bool(wants_steps) and time.monotonic() < self._lingers_until

    def report(self, load: Load) -> None:
        load.attach(copy(self._counts))

    def reset(self, epoch: str) -> None:
        """From now on, use only the keys of `epoch`."""
        for number, entry in list(self._open.items()):
            if entry.sequence:
                self._close(number)
        for sequence in self._stored:
            sequence.awaits_kv = False
        self._stored, self._unsaved = {}, OrderedDict()
        self._orders.epoch = epoch

    def before_schedule(self) -> None:
        for number, entry in list(self._open.items()):
            if entry.sequence and entry.sequence.finished:
                self._close(number)
        self._save()
        self._serve_waiting()

    def after_schedule(self, plan: StepPlan) -> None:
        """A step that would be empty may run only to hear from the connectors."""
        orders = self._orders
        orders.may_wait = not plan.spans and not any(s.steps_in_flight for s in self._scheduler.running)
        if plan.spans or orders.new or orders.closed or (orders.may_wait and self.has_work):
            plan.attach(orders)
            self._orders = TransferOrders(epoch=orders.epoch)

    def after_step(self, plan: StepPlan, sequences: list[Sequence], result: StepResult) -> None:
        if plan.spans:
            self._lingers_until = time.monotonic() + LINGER_SECONDS
        if (report := result.attached(TransferReport)) is None:
            return
        timings = self._policy.timings = report.timings
        self._counts.load_rate = self._block_size / timings.load
        self._counts.recompute_rate = self._block_size / timings.recompute
        for number, progress in report.progress.items():
            if entry := self._open.get(number):
                entry.blocks = progress.blocks
                if progress.done:
                    self._conclude(entry, progress)
                    self._close(number)

    def _serve_waiting(self) -> None:
        """A sequence far back in line is looked up only when its turn nears, as the store may gain it."""
        seen, self._stored = self._stored, {}
        is_next = True  # Every sequence ahead awaits KV, so none of them could use the free blocks now.
        rows, tokens = self._info.max_seqs, self._info.kv_cache_tokens  # what the sequences ahead leave
        for sequence in self._scheduler.waiting:
            if sequence in seen:
                self._stored[sequence] = seen[sequence]
                if seen[sequence]:
                    self._load(sequence, is_next)
            elif sequence.status is Status.WAITING and not sequence.steps_in_flight:
                sequence.awaits_kv = rows <= 0 or tokens <= 0
                if sequence.awaits_kv:
                    continue
                self._stored[sequence] = 0
                self._look_up(sequence)
            # A fork or a paused sequence may be waiting for one behind it, so it must hold up none.
            if sequence.fork_parent is None and sequence.num_ready_tokens:
                is_next = is_next and sequence.awaits_kv
                rows, tokens = rows - 1, tokens - sequence.num_tokens

    def _look_up(self, sequence: Sequence) -> None:
        end = sequence.num_reusable_tokens // self._block_size
        hashes = sequence.hash_blocks(end, self._block_size)[:end]
        cached = self._kv.find_prefix(hashes).blocks[self._main_group]
        stale = time.monotonic() - REFRESH_SECONDS
        # No lookup renews a locally cached block in the store, and later blocks would be lost with it.
        for block, block_hash in zip(cached, hashes, strict=False):
            if self._transferred_at[block] <= stale:
                self._note_unsaved(block_hash)
        start, busy = len(cached), bool(self._scheduler.running)
        if sequence.fork_parent is None and start < end and self._policy.may_look_up(end - start, busy):
            order = self._order("look_up", hashes[start:], self._policy.lookup_seconds(end - start), {})
            self._hold(sequence, order, start, None)
            self._counts.queried += (end - start) * self._block_size

    def _load(self, sequence: Sequence, is_next: bool) -> None:
        """Start to load what the store has for a sequence if that pays, or leave it to a later step."""
        kv, end = self._kv, self._stored[sequence]
        prefix, length = kv.find_prefix(sequence.block_hashes[:end]), end * self._block_size
        start = prefix.num_tokens // self._block_size
        hashes = sequence.block_hashes[start:end]
        sequence.awaits_kv = False
        if not hashes:
            self._stored[sequence] = 0
        elif not self._policy.may_load(len(hashes), bool(self._scheduler.running)):
            self._stored[sequence] = 0
            self._counts.declined += len(hashes) * self._block_size
            if seconds := self._policy.take_trial():
                self._order("load", hashes[:_TRIAL_BLOCKS], seconds, {})
        elif not is_next or hashes[0] in self._loading:  # It would take another's blocks, or repeat its load.
            sequence.awaits_kv = True
        elif kv.allocation_cost(prefix, length, sequence.num_tokens) <= kv.num_free_blocks and (
            tables := kv.allocate(prefix, length, length)
        ):
            self._stored[sequence] = 0
            self._loading.update(hashes)
            blocks = {group: table[start:] for group, table in tables.blocks.items()}
            order = self._order("load", hashes, self._policy.load_seconds(len(self._loading)), blocks)
            self._hold(sequence, order, start, tables)

    def _note_unsaved(self, block_hash: bytes) -> None:
        self._unsaved[block_hash] = None
        if len(self._unsaved) > self._info.kv_blocks:
            self._unsaved.popitem(last=False)

    def _save(self) -> None:
        """An earlier step writes whatever is cached by now. A block that has been evicted is not saved."""
        if not self._unsaved or not self._policy.may_save:
            return
        saving = sum(len(entry.order.hashes) for entry in self._open.values() if entry.order.kind == "save")
        hashes: list[bytes] = []
        blocks: BlocksByGroup = {}
        while self._unsaved and saving + len(hashes) < self._info.transfer_blocks:
            block_hash, _ = self._unsaved.popitem(last=False)
            found = {group: pool.cached_blocks([block_hash])[0] for group, pool in self._kv.pools.items()}
            if NULL_BLOCK not in found.values():
                hashes.append(block_hash)
                for group, block in found.items():
                    blocks.setdefault(group, []).append(block)
                self._transferred_at[found[self._main_group]] = time.monotonic()
        if hashes:  # A save has no time limit, since its memory is free only when it ends.
            self._order("save", hashes, math.inf, blocks)

    def _order(self, kind: Kind, hashes: list[bytes], seconds: float, blocks: BlocksByGroup) -> Order:
        order = Order(next(self._numbers), kind, hashes, blocks, seconds)
        self._orders.new.append(order)
        self._open[order.number] = _OpenOrder(order)
        return order

    def _hold(self, sequence: Sequence, order: Order, start: int, tables: BlockTables | None) -> None:
        self._open[order.number] = _OpenOrder(order, sequence, start, tables)
        sequence.awaits_kv = True

    def _conclude(self, entry: _OpenOrder, progress: Progress) -> None:
        order, counts, tokens = entry.order, self._counts, progress.blocks * self._block_size
        if progress.problem:
            counts.failures, counts.problem = counts.failures + 1, progress.problem
            self._policy.failed(order.kind)
        if order.kind == "save":
            counts.saved += tokens
        elif order.kind == "look_up" and entry.sequence and tokens:
            counts.hit += tokens
            self._stored[entry.sequence] = entry.start + progress.blocks
        elif entry.tables:
            counts.lost += len(order.hashes) * self._block_size - tokens

    def _close(self, number: int) -> None:
        """A load's blocks are free at once, because each rank stops writing them before its next step."""
        entry = self._open.pop(number)
        self._orders.closed.append(number)
        if entry.sequence:
            entry.sequence.awaits_kv = False
        if entry.tables:
            loaded = entry.order.hashes[: entry.blocks]
            self._kv.cache_blocks(entry.tables, [b""] * entry.start + loaded, entry.start + len(loaded))
            for block, block_hash in zip(entry.order.blocks[self._main_group], loaded, strict=False):
                self._unsaved.pop(block_hash, None)
                self._transferred_at[block] = time.monotonic()
            self._kv.free(entry.tables)
            self._loading.difference_update(entry.order.hashes)
            self._counts.loaded += entry.blocks * self._block_size
