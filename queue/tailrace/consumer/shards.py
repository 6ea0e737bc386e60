"""A consumer for a sharded queue, in which a node that does not answer holds up no other shard."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tailrace.consumer.claims import Backlog, Capacity, Claim, ClaimResult, Commit, LoadedEntry, QueuePolicy
from tailrace.consumer.consumer import Consumer, Stopped
from tailrace.consumer.dead_letters import RejectedEntry
from tailrace.control.status import WorkerInfo
from tailrace.redis_io.keys import QueueKeys
from tailrace.routing.routes import Layout
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Result
from tailrace.wire.requests import WireLimits

T = TypeVar("T")

# A shard with no events still gets a claim this often, for the sake of the load report and the sweeps.
POLL_SECONDS = 0.2
PATIENCE_IN_LEASES = 0.2
TOP_PRIORITY = -(2**31)


async def open_consumer(
    url: str,
    keys: QueueKeys,
    policy: QueuePolicy,
    limits: WireLimits,
    shards: int | None = None,
    chosen: Sequence[int] = (),
) -> Consumer:
    """Connect to a queue, to serve the `chosen` of its `shards`; by default, all that it has."""
    consumer = Consumer(url, keys, policy, limits)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(consumer.close)
        await consumer.check()
        layout = await consumer.find_layout(shards)
        count = len(layout.shards)
        if unknown := [number for number in chosen if not 0 <= number < count]:
            raise TailraceError(
                f"--shard must be from 0 to {count - 1}, not {unknown[0]}: queue '{keys.queue}' has "
                f"{count} shard(s); see --shards"
            )
        if count == 1:
            stack.pop_all()
            return consumer
    return ShardedConsumer(url, keys, policy, limits, layout, chosen or range(count))


class BackgroundCall(Generic[T]):
    """One call at a time. After `patience` seconds it is late: it goes on, but nobody waits for it."""

    def __init__(self, patience: float) -> None:
        self.task: asyncio.Task[T] | None = None
        self.late_at = 0.0
        self._patience = patience

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def is_late(self) -> bool:
        return self.is_running and time.monotonic() >= self.late_at

    def start(self, call: Coroutine[Any, Any, T]) -> None:
        self.task = asyncio.create_task(call)
        self.reset_timer()

    def reset_timer(self) -> None:
        self.late_at = time.monotonic() + self._patience

    def take(self) -> T | None:
        """Return or raise the call's outcome, once. Returns None while there is none."""
        if self.task is None or not self.task.done():
            return None
        task, self.task = self.task, None
        return task.result()


async def _wait_unless_late(calls: Iterable[BackgroundCall[Any]]) -> None:
    timely = {call.task: call.late_at for call in calls if call.task and call.is_running and not call.is_late}
    if timely:
        await asyncio.wait(timely, timeout=max(timely.values()) - time.monotonic())


async def _wait_for_any(calls: Iterable[BackgroundCall[Any]]) -> None:
    await asyncio.wait([call.task for call in calls if call.task], return_when=asyncio.FIRST_COMPLETED)


class Shard:
    """One shard's consumer, its calls in flight, and what its last claim reported."""

    def __init__(self, consumer: Consumer, patience: float) -> None:
        self.consumer = consumer
        self.backlog = Backlog()
        self.due_at = 0.0
        self.claiming = BackgroundCall[ClaimResult](patience)
        self.committing = BackgroundCall[None](patience)
        self.checking = BackgroundCall[bool](patience)
        self.listening = BackgroundCall[bool](patience)
        self.announcing = BackgroundCall[None](patience)
        self._unsent: deque[list[Commit]] = deque()
        self._stopped: Stopped = []

    @property
    def urgency(self) -> int:
        """Lower goes first. A quarantined request comes before every priority, as it does within a shard."""
        return (
            self.backlog.priority if self.backlog.waiting and not self.backlog.quarantined else TOP_PRIORITY
        )

    def commit(self, commits: list[Commit]) -> None:
        """Send the commits after any earlier ones. A late shard gets no `keep`, or those would pile up."""
        self.committing.take()
        if self.committing.is_late:
            commits = [commit for commit in commits if commit.action != "keep"]
        if commits:
            self._unsent.append(commits)
            if not self.committing.is_running:
                self.committing.start(self._send_commits())

    def take_stopped(self) -> Stopped:
        self.committing.take()
        stopped, self._stopped = self._stopped, []
        return stopped

    async def _send_commits(self) -> None:
        while self._unsent:
            stopped = await self.consumer.commit(self._unsent.popleft())
            self._stopped += stopped  # `take_stopped` may have replaced the list during the call.
            self.committing.reset_timer()


class ShardedConsumer(Consumer):
    """Passes each call on to a `Consumer` for each served shard. `keys` are the whole queue's."""

    def __init__(
        self,
        url: str,
        keys: QueueKeys,
        policy: QueuePolicy,
        limits: WireLimits,
        layout: Layout,
        chosen: Iterable[int],
    ) -> None:
        super().__init__(url, keys, policy, limits)
        patience = policy.lease_seconds * PATIENCE_IN_LEASES
        self._layout = layout
        self._confirming = BackgroundCall[None](patience)
        self._by_shard_number = {
            n: Consumer(url, layout.shards[n], policy, limits) for n in dict.fromkeys(chosen)
        }
        consumers = list(self._by_shard_number.values())
        # The shards are keyed by prefix, and kept in round-robin order.
        self._shards = {consumer.keys.prefix: Shard(consumer, patience) for consumer in consumers}
        self._only = consumers[0] if len(consumers) == 1 else None
        self._is_mid_round = False

    async def claim(self, worker: WorkerInfo, capacity: Capacity) -> ClaimResult:
        """Read each shard's backlog, then claim from the most urgent. `more` brings the caller back."""
        if self._only:
            return await self._only.claim(worker, capacity)
        total = ClaimResult(claims=[], rejected=[], more=False, backlog=Backlog(), seconds_until_due=0.0)
        stale = [shard for shard in self._shards.values() if self._is_stale(shard)]
        terminal = math.ceil(capacity.terminal / max(len(stale), 1))
        probe = replace(capacity, max_priority=TOP_PRIORITY - 1, takes_quarantined=False, terminal=terminal)
        await self._claim_from(stale, worker, probe, total)

        candidates = [shard for shard in self._responsive() if shard.backlog.has_work_for(capacity)]
        candidates.sort(key=lambda shard: shard.urgency)
        while candidates and not total.claims:
            shard = candidates.pop(0)
            await self._claim_from([shard], worker, _share_of(capacity, shard, candidates), total)
            self._shards[shard.consumer.keys.prefix] = self._shards.pop(shard.consumer.keys.prefix)

        responsive = self._responsive()
        total.backlog = _total_backlog([shard.backlog for shard in responsive])
        total.more = self._is_mid_round = total.more or bool(total.claims and total.backlog)
        due_in = (shard.due_at - time.monotonic() for shard in responsive)
        total.seconds_until_due = max(0.0, min(due_in, default=POLL_SECONDS))
        return total

    async def commit(self, commits: Sequence[Commit]) -> Stopped:
        """A late shard's stopped requests are returned by a later call."""
        if self._only:
            return await self._only.commit(commits)
        for prefix, shard in self._shards.items():
            shard.commit([commit for commit in commits if commit.claim.prefix == prefix])
        await _wait_unless_late(shard.committing for shard in self._shards.values())
        return [stopped for shard in self._shards.values() for stopped in shard.take_stopped()]

    async def any_cancelled(self, claims: Sequence[Claim]) -> bool:
        """A late shard's answer is returned by a later call."""
        if self._only:
            return await self._only.any_cancelled(claims)
        for prefix, shard in self._shards.items():
            if not shard.checking.task:
                shard.checking.start(shard.consumer.any_cancelled([c for c in claims if c.prefix == prefix]))
        await _wait_unless_late(shard.checking for shard in self._shards.values())
        return True in [shard.checking.take() for shard in self._shards.values()]

    async def wait_for_event(self) -> bool:
        if self._only:
            return await self._only.wait_for_event()
        shards = list(self._shards.values())
        for shard in shards:
            if not shard.listening.task:
                shard.listening.start(shard.consumer.wait_for_event())
        await _wait_for_any(shard.listening for shard in shards)
        has_cancel = False
        for shard in shards:
            if (is_cancel := shard.listening.take()) is not None:
                shard.due_at, has_cancel = 0.0, has_cancel or is_cancel
        return has_cancel

    async def load(self, claim: Claim) -> LoadedEntry:
        return await self._shards[claim.prefix].consumer.load(claim)

    async def error_result(self, claim: Claim, error: RequestError) -> Result:
        return await self._shards[claim.prefix].consumer.error_result(claim, error)

    async def drop_rejected(self, entry: RejectedEntry) -> str:
        return await self._shards[entry.prefix].consumer.drop_rejected(entry)

    async def announce(self, worker: WorkerInfo) -> None:
        """Returns once at least one shard lists the worker."""
        calls = [shard.announcing for shard in self._shards.values()]
        async with self._announcing:
            self._confirming.take()
            if not self._confirming.is_running:
                self._confirming.start(self._retrying(self._confirm_layout))
            await _wait_unless_late([self._confirming])
            self._confirming.take()
            for shard in self._shards.values():
                shard.announcing.take()
                if not shard.announcing.is_running:
                    shard.announcing.start(shard.consumer.register(worker))
            await _wait_for_any(calls)
            await _wait_unless_late(calls)
            for call in calls:
                call.take()

    async def withdraw(self, worker: WorkerInfo) -> None:
        async def leave(shard: Shard) -> None:
            if in_flight := [call.task for call in (shard.announcing, shard.committing) if call.task]:
                await asyncio.wait(in_flight)
            await shard.consumer.withdraw(worker)

        await asyncio.gather(*map(leave, self._shards.values()))

    async def check(self, worker: WorkerInfo | None = None) -> None:
        for shard in self._shards.values():
            await shard.consumer.check(worker)

    async def close(self) -> None:
        calls: list[BackgroundCall[Any]] = [self._confirming]
        for shard in self._shards.values():
            calls += shard.claiming, shard.committing, shard.checking, shard.listening, shard.announcing
        tasks = [call.task for call in calls if call.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for consumer in self._by_shard_number.values():
            await consumer.close()
        await super().close()

    def _responsive(self) -> list[Shard]:
        return [shard for shard in self._shards.values() if not shard.claiming.task]

    def _is_stale(self, shard: Shard) -> bool:
        """While a shard's blocking read goes on, nothing has been added to the shard."""
        may_have_changed = not shard.listening.is_running and not self._is_mid_round
        return not shard.claiming.task and (may_have_changed or time.monotonic() >= shard.due_at)

    async def _claim_from(
        self, shards: Sequence[Shard], worker: WorkerInfo, capacity: Capacity, total: ClaimResult
    ) -> None:
        """Add the shards' replies to `total`, along with any replies that were late for an earlier call."""
        for shard in shards:
            shard.claiming.start(shard.consumer.claim(worker, capacity))
        await _wait_unless_late(shard.claiming for shard in shards)
        for shard in self._shards.values():
            if result := shard.claiming.take():
                total.claims += result.claims
                total.rejected += result.rejected
                total.more |= result.more
                pause = 0.0 if result.more else min(result.seconds_until_due, POLL_SECONDS)
                shard.backlog, shard.due_at = result.backlog, time.monotonic() + pause


def _share_of(capacity: Capacity, shard: Shard, others: Sequence[Shard]) -> Capacity:
    """Limit a claim to work that is no less urgent than the others', and split the slots among equals."""
    if not others:
        return capacity
    equals = 1 + sum(other.urgency == shard.urgency for other in others)
    slots = math.ceil(capacity.slots / equals)
    preemptible = capacity.preemptible if slots >= capacity.slots else ()  # Only a full worker preempts.
    max_priority = max(shard.urgency, others[0].urgency - 1)
    return replace(capacity, slots=slots, preemptible=preemptible, max_priority=max_priority)


def _total_backlog(backlogs: Sequence[Backlog]) -> Backlog:
    return Backlog(
        waiting=sum(backlog.waiting for backlog in backlogs),
        quarantined=sum(backlog.quarantined for backlog in backlogs),
        terminal=sum(backlog.terminal for backlog in backlogs),
        priority=min((backlog.priority for backlog in backlogs if backlog.waiting), default=0),
    )
