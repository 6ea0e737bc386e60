"""One worker's hold on the shards of one queue."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tailrace.consumer.claims import Backlog, Claim, Claimed, Commit, Loaded, QueuePolicy, Room
from tailrace.consumer.consumer import Consumer
from tailrace.consumer.shard_calls import Call, Shard, Stopped, wait_for_any, wait_unless_late
from tailrace.consumer.strays import Stray
from tailrace.errors import RequestError, TailraceError
from tailrace.keys import QueueKeys
from tailrace.messages import Result
from tailrace.presence import WorkerInfo
from tailrace.redis_io.connection import REDIS_ERRORS, explain
from tailrace.routes import Layout, read_alias, read_layout
from tailrace.routing.shards import ensure_shards, store_shards
from tailrace.status import QueueDepth
from tailrace.wire.envelope import WireLimits

# A shard with no news is still asked this often, for the offer and the sweeps that a claim makes.
LONGEST_UNASKED_SECONDS = 0.2
PATIENCE_IN_LEASES = 0.2
DEPTH_SECONDS = 1.5
_ABOVE_EVERY_PRIORITY = -(2**31) - 1


class ShardedConsumer(Consumer):
    """Passes each call on to a `Consumer` for each shard. `keys` are the whole queue's.

    Call `find_shards` first. A queue without shards has one, itself.
    """

    def __init__(self, url: str, keys: QueueKeys, policy: QueuePolicy, limits: WireLimits) -> None:
        super().__init__(url, keys, policy, limits)
        self._patience = policy.lease_seconds * PATIENCE_IN_LEASES
        self._layout = Layout((keys,))
        self._confirming = Call[None](self._patience)
        self._announcing = asyncio.Lock()
        # By key prefix, with the one whose turn is next at the front.
        self._shards: dict[str, Shard] = {}
        self._is_mid_round = False

    async def find_shards(self, count: int | None = None, chosen: Sequence[int] = ()) -> str | None:
        """Serve the `chosen` of `count` shards; by default, all that there are.

        Returns the queue that producers are sent to instead, if this one's name is an alias.
        """
        try:
            await super().check()
            redis, keys = self._redis, self.keys
            self._layout = await (ensure_shards(redis, keys, count) if count else read_layout(redis, keys))
            target = (await read_alias(redis, keys)).target
        except REDIS_ERRORS as error:
            raise explain(error, self._url) from None
        shards = self._layout.shards
        if unknown := [number for number in chosen if not 0 <= number < len(shards)]:
            raise TailraceError(
                f"--shard must be from 0 to {len(shards) - 1}, not {unknown[0]}: queue '{keys.queue}' has "
                f"{len(shards)} shard(s); see --shards"
            )
        for shard in dict.fromkeys(shards[number] for number in chosen or range(len(shards))):
            consumer = Consumer(self._url, shard, self.policy, self.limits)
            self._shards[shard.prefix] = Shard(consumer, self._patience)
        return target if target != keys.queue else None

    async def close(self) -> None:
        calls = [self._confirming, *(call for shard in self._shards.values() for call in shard.calls)]
        tasks = [call.task for call in calls if call.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for consumer in self._consumers:
            await consumer.close()
        await super().close()

    async def check(self, worker: WorkerInfo | None = None) -> None:
        for consumer in self._consumers:
            await consumer.check(worker)

    async def depths(self) -> dict[int, QueueDepth]:
        """By shard number. One whose node does not answer is left out."""
        depths = {}

        async def read(consumer: Consumer) -> None:
            with suppress(TailraceError, TimeoutError):
                async with asyncio.timeout(DEPTH_SECONDS):
                    depths[self._layout.shards.index(consumer.keys)] = await consumer.depth()

        await asyncio.gather(*map(read, self._consumers))
        return dict(sorted(depths.items()))

    async def announce(self, worker: WorkerInfo) -> None:
        """Returns once some shard lists the worker. Raises also if the queue's shards have changed."""
        calls = [shard.announcing for shard in self._shards.values()]
        async with self._announcing:
            self._confirming.take()
            if not self._confirming.is_running:
                self._confirming.start(self._retrying(self._confirm_layout))
            await wait_unless_late([self._confirming])
            self._confirming.take()
            for shard in self._shards.values():
                shard.announcing.take()
                if not shard.announcing.is_running:
                    shard.announcing.start(shard.consumer.announce(worker))
            await wait_for_any(calls)
            await wait_unless_late(calls)
            for call in calls:
                call.take()

    async def withdraw(self, worker: WorkerInfo) -> None:
        async def leave(shard: Shard) -> None:
            if in_flight := [call.task for call in (shard.announcing, shard.committing) if call.task]:
                await asyncio.wait(in_flight)
            await shard.consumer.withdraw(worker)

        await asyncio.gather(*map(leave, self._shards.values()))

    async def claim(self, worker: WorkerInfo, room: Room) -> Claimed:
        """Sees what waits on each shard, then takes from one. `more` has the caller come back for others."""
        if len(self._shards) == 1:
            return await self._consumers[0].claim(worker, room)
        total = Claimed(claims=[], strays=[], more=False, backlog=Backlog(), seconds_until_due=0.0)
        stale = [shard for shard in self._shards.values() if self._is_stale(shard)]
        endings = math.ceil(room.endings / max(len(stale), 1))
        look = replace(room, up_to=_ABOVE_EVERY_PRIORITY, suspect=False, endings=endings)
        await self._ask(stale, worker, look, total)

        line = [shard for shard in self._answering() if shard.backlog.has_work_for(room)]
        line.sort(key=_urgency)
        while line and not total.claims:
            shard = line.pop(0)
            await self._ask([shard], worker, _portion(room, shard, line), total)
            self._shards[shard.consumer.keys.prefix] = self._shards.pop(shard.consumer.keys.prefix)

        answering = self._answering()
        total.backlog = _merged([shard.backlog for shard in answering])
        total.more = self._is_mid_round = total.more or bool(total.claims and total.backlog)
        due_in = (shard.due_at - time.monotonic() for shard in answering)
        total.seconds_until_due = max(0.0, min(due_in, default=LONGEST_UNASKED_SECONDS))
        return total

    async def wait_for_news(self) -> bool:
        if len(self._shards) == 1:
            return await self._consumers[0].wait_for_news()
        shards = list(self._shards.values())
        for shard in shards:
            if not shard.listening.task:
                shard.listening.start(shard.consumer.wait_for_news())
        await wait_for_any(shard.listening for shard in shards)
        has_cancel = False
        for shard in shards:
            if (is_cancel := shard.listening.take()) is not None:
                shard.due_at, has_cancel = 0.0, has_cancel or is_cancel
        return has_cancel

    async def load(self, claim: Claim) -> Loaded:
        return await self._shards[claim.prefix].consumer.load(claim)

    async def last_entry(self, claim: Claim, error: RequestError) -> Result:
        return await self._shards[claim.prefix].consumer.last_entry(claim, error)

    async def commit(self, commits: Sequence[Commit]) -> Stopped:
        """What a late shard has to say comes with a later call."""
        if len(self._shards) == 1:
            return await self._consumers[0].commit(commits)
        for prefix, shard in self._shards.items():
            shard.commit([commit for commit in commits if commit.claim.prefix == prefix])
        await wait_unless_late(shard.committing for shard in self._shards.values())
        return [stopped for shard in self._shards.values() for stopped in shard.take_stopped()]

    async def settle(self, member: bytes) -> tuple[Stray, str]:
        if len(self._shards) == 1:
            return await self._consumers[0].settle(member)
        prefix, _, member = member.partition(b" ")
        return await self._shards[prefix.decode()].consumer.settle(member)

    @property
    def _consumers(self) -> list[Consumer]:
        return [shard.consumer for shard in self._shards.values()]

    def _answering(self) -> list[Shard]:
        return [shard for shard in self._shards.values() if not shard.claiming.task]

    def _is_stale(self, shard: Shard) -> bool:
        """While its blocking read goes on, nothing has been added to a shard."""
        may_have_news = not shard.listening.is_running and not self._is_mid_round
        return not shard.claiming.task and (may_have_news or time.monotonic() >= shard.due_at)

    async def _ask(self, shards: Sequence[Shard], worker: WorkerInfo, room: Room, total: Claimed) -> None:
        """Adds their answers to `total`, and any that were late for an earlier call."""
        for shard in shards:
            shard.claiming.start(shard.consumer.claim(worker, room))
        await wait_unless_late(shard.claiming for shard in shards)
        for prefix, shard in self._shards.items():
            if claimed := shard.claiming.take():
                total.claims += claimed.claims
                total.strays += (b"%s %s" % (prefix.encode(), stray) for stray in claimed.strays)
                total.more |= claimed.more
                rest = 0.0 if claimed.more else min(claimed.seconds_until_due, LONGEST_UNASKED_SECONDS)
                shard.backlog, shard.due_at = claimed.backlog, time.monotonic() + rest

    async def _confirm_layout(self) -> None:
        own = self._layout.shards
        stored = (await read_layout(self._redis, self.keys)).shards
        if len(stored) == 1 < len(own):  # Redis has lost its data
            await store_shards(self._redis, self.keys, [shard.queue for shard in own], restores=True)
        elif stored != own:
            raise TailraceError(
                f"queue '{self.keys.queue}' now has {len(stored)} shards, not {len(own)}: restart the worker"
            )


def _urgency(shard: Shard) -> int:
    """A request that must run alone comes first, as within a shard."""
    return shard.backlog.priority if shard.backlog.waiting and not shard.backlog.suspects else -(2**31)


def _portion(room: Room, shard: Shard, others: Sequence[Shard]) -> Room:
    """Nothing less urgent than what `others` hold, and an even share of what is equally urgent."""
    if not others:
        return room
    own, rival = _urgency(shard), _urgency(others[0])
    equals = 1 + sum(_urgency(other) == own for other in others)
    slots = math.ceil(room.slots / equals)
    displaceable = room.displaceable if slots >= room.slots else ()  # only a full worker preempts
    return replace(room, slots=slots, displaceable=displaceable, up_to=max(own, rival - 1))


def _merged(backlogs: Sequence[Backlog]) -> Backlog:
    waiting = [backlog for backlog in backlogs if backlog.waiting]
    return replace(
        min(waiting, key=lambda backlog: backlog.priority, default=Backlog()),
        waiting=sum(backlog.waiting for backlog in backlogs),
        suspects=sum(backlog.suspects for backlog in backlogs),
        endings=sum(backlog.endings for backlog in backlogs),
    )
