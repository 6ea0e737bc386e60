"""A batch's requests in Redis. Every operation is safe to repeat, after a lost reply or a kill.

The client's `Submitter` routes the requests. A batch replaces only its write, with ensure.lua, which also
notes each entry in the shard's ledger. The ledger is how the next run finds what this one left.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import chain
from typing import Any

from tailrace.client.submit import Submitter, cancel_command
from tailrace.control.adapter_registry import adapter_names
from tailrace.control.status import WorkerInfo, live_workers
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link
from tailrace.redis_io.scripts import Script
from tailrace.wire.messages import Result
from tailrace.wire.requests import EncodedRequest
from tailrace.wire.results import decode_result

_ENSURE, _WITHDRAW = Script("batch/ensure.lua"), Script("batch/withdraw.lua")
_FREE = Script("batch/free.lua")
# One script call, and one fsync of the output, cover at most this many requests.
GROUP_SIZE = 256
# One read cannot block on streams of several Cluster slots, so several shards are polled.
_POLL_MS = 50


class Status(Enum):
    FINISHED = b"finished"
    QUEUED = b"queued"  # waiting or running
    MISSING = b"missing"


class BatchQueue:
    """Call `unfreed_ids` first, which finds an earlier run's requests."""

    def __init__(self, link: Link, run: str, result_ttl: int) -> None:
        self._link, self._run, self._result_ttl = link, run, result_ttl
        self._submitter, self._notify = Submitter(link), f"batch-{run}"
        self.entry_fields: dict[str, object] = {"result_ttl": result_ttl, "notify": self._notify}
        # Each request's shard, from when it is submitted until it is freed.
        self._shard_of: dict[str, QueueKeys] = {}
        self._used_shards: set[QueueKeys] = set()

    async def unfreed_ids(self) -> list[str]:
        for shard in (await self._submitter.router.route()).everywhere:
            self._place(map(bytes.decode, await self._link.execute("HKEYS", shard.batch(self._run))), shard)
        return list(self._shard_of)

    async def submit(self, requests: Sequence[EncodedRequest]) -> dict[str, Status]:
        """Add the requests that Redis lacks. One that it has stays where it is, even if an alias moved."""
        statuses = await self.look_up([request.id for request in requests])
        missing = [request for request in requests if statuses[request.id] is Status.MISSING]
        await self.free([request.id for request in missing if request.id in self._shard_of])

        async def add(shard: QueueKeys, group: list[EncodedRequest]) -> None:
            self._place((request.id for request in group), shard)
            statuses.update(await self._ensure(shard, {request.id: request.fields for request in group}))

        # The ledger has already said where each request is, so the submitter need not look for it.
        await self._submitter.submit(missing, ids_are_new=True, add=add)
        return statuses

    async def look_up(self, ids: Sequence[str]) -> dict[str, Status]:
        statuses = dict.fromkeys(ids, Status.MISSING)
        for shard, group in self._by_shard(ids).items():
            statuses |= await self._ensure(shard, {id: {} for id in group})
        return statuses

    async def notified_ids(self, limit: int, wait_ms: int) -> list[str]:
        """Requests that may have finished. A notification can be lost or stale, so it is only a hint."""
        streams = [shard.done(self._notify) for shard in set(self._shard_of.values())]
        block = (b"BLOCK", wait_ms) if len(streams) == 1 else ()
        ids = []
        for stream in streams:
            if reply := await self._link.execute("XREAD", b"COUNT", limit, *block, b"STREAMS", stream, b"0"):
                entries = reply[0][1]
                await self._link.execute("XDEL", stream, *(entry_id for entry_id, _ in entries))
                ids += [fields.get(b"id", b"").decode(errors="replace") for _, fields in entries]
        if not (ids or block):
            await asyncio.sleep(min(wait_ms, _POLL_MS) / 1000)
        return ids

    async def results(self, ids: Iterable[str]) -> dict[str, Result]:
        """The results of those requests that have finished. With `final` output, the last entry has all."""
        keys = {id: self._shard_of[id].results(id) for id in ids if id in self._shard_of}
        replies = await self._link.execute_all(
            ("XREVRANGE", key, "+", "-", "COUNT", 1) for key in keys.values()
        )
        found = {id: decode_result(reply[0][1]) for id, reply in zip(keys, replies, strict=True) if reply}
        return {id: result for id, result in found.items() if result.finished}

    async def free(self, ids: Sequence[str]) -> list[str]:
        """Returns those that are queued, which stay in Redis and in the ledger."""
        for shard, on_shard in self._by_shard(ids).items():
            for group in in_groups(on_shard):
                keys = {"ledger": shard.batch(self._run), "request_keys": _keys_of(shard, group)}
                for id in await self._link.execute(*_FREE.command(shard, **keys, ids=group)):
                    self._shard_of.pop(id.decode(), None)
        return [id for id in ids if id in self._shard_of]

    async def finish(self) -> None:
        await self._link.execute_all(
            ("UNLINK", s.done(self._notify), s.batch(self._run)) for s in self._used_shards
        )

    async def discard(self, wait_seconds: float = 30.0) -> bool:
        """Cancel and free all that this run, or an earlier one, has in Redis. No runner may be running.

        Only a worker can end a request that has been indexed. If none does so in time, this returns False
        and may be called again. What is left is cancelled, and its result expires like any other.
        """
        give_up = time.monotonic() + wait_seconds
        for ids in in_groups(await self.unfreed_ids()):
            for shard, group in self._by_shard(ids).items():
                states, ledger = map(shard.state, group), shard.batch(self._run)
                await self._link.execute(*_WITHDRAW.command(shard, ledger=ledger, states=states, ids=group))
            queued = await self.free(ids)
            await self._link.execute_all(cancel_command(self._shard_of[id], id) for id in queued)
        while await self.free(list(self._shard_of)):
            if time.monotonic() >= give_up:
                return False
            await asyncio.sleep(_POLL_MS / 1000)
        await self.finish()
        return True

    async def queue_names(self) -> list[str]:
        """The queue that gets new requests, and then those that its alias has left."""
        return [queue.name for queue in (await self._submitter.router.route()).queues]

    async def queue_of(self, request_id: str) -> str:
        shard, route = self._shard_of[request_id], await self._submitter.router.route()
        return next((queue.name for queue in route.queues if shard in queue.shards), shard.queue)

    async def workers(self) -> list[WorkerInfo]:
        """The live workers of the queue that gets new requests, each once for every shard that it serves."""
        return await self._link.call(live_workers, *(await self._submitter.router.route()).shards)

    async def has_worker(self) -> bool:
        """Whether every shard that holds rows, or is about to, has a live worker."""
        shards = {*self._shard_of.values(), *(await self._submitter.router.route()).shards}
        return all([await self._link.call(live_workers, shard) for shard in shards])

    async def adapters(self, workers: list[WorkerInfo]) -> list[str]:
        return await self._link.call(adapter_names, (await self._submitter.router.route()).shards[0], workers)

    async def aclose(self) -> None:
        await self._submitter.aclose()
        await self._link.aclose()

    def _place(self, ids: Iterable[str], shard: QueueKeys) -> None:
        self._shard_of |= dict.fromkeys(ids, shard)
        self._used_shards.add(shard)

    def _by_shard(self, ids: Iterable[str]) -> dict[QueueKeys, list[str]]:
        """Requests that were never submitted are left out."""
        groups = defaultdict(list)
        for id in ids:
            if shard := self._shard_of.get(id):
                groups[shard].append(id)
        return groups

    async def _ensure(self, shard: QueueKeys, fields_by_id: dict[str, Any]) -> dict[str, Status]:
        entries = [(id, 2 * len(fields), *chain(*fields.items())) for id, fields in fields_by_id.items()]
        command = _ENSURE.command(
            shard,
            ledger=shard.batch(self._run),
            request_keys=_keys_of(shard, fields_by_id),
            ledger_seconds=self._result_ttl,
            entries=chain(*entries),
        )
        return dict(zip(fields_by_id, map(Status, await self._link.execute(*command)), strict=True))


def in_groups(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + GROUP_SIZE] for start in range(0, len(ids), GROUP_SIZE))


def _keys_of(shard: QueueKeys, ids: Iterable[str]) -> list[str]:
    return [key for id in ids for key in (shard.state(id), shard.results(id))]
