"""A producer's cached route, and the search for a request that an earlier route sent elsewhere."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, SingleFlight, end_tasks
from tailrace.redis_io.streams import STREAM_START, entry_order, last_indexed_id, scan_request_ids
from tailrace.routing.routes import FRESH_SECONDS, Route, read_route


class Found(NamedTuple):
    shard: QueueKeys
    has_finished: bool


@dataclass
class _Unindexed:
    """Entry IDs by request id, for the entries up to `cursor` that no worker had indexed when read."""

    cursor: bytes = STREAM_START
    entry_ids: dict[bytes, bytes] = field(default_factory=dict)

    async def catch_up(self, redis: Any, shard: QueueKeys) -> None:
        async for entry_id, request_id in scan_request_ids(redis, shard, self.cursor):
            self.entry_ids[request_id] = self.cursor = entry_id


class Router:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._route: Route | None = None
        self._stale_at = 0.0
        self._refresh = SingleFlight(lambda: link.call(self._read))
        self._unindexed: dict[QueueKeys, _Unindexed] = defaultdict(_Unindexed)
        self._scanning = asyncio.Lock()

    async def route(self) -> Route:
        self._link.check_open()
        if time.monotonic() >= self._stale_at:
            await self._refresh()
        assert self._route
        return self._route

    async def locate(self, request_id: str) -> QueueKeys:
        """Where the request is, or else where it would go."""
        route = await self.route()
        found = (await self.find_earlier(route, [request_id])).get(request_id)
        return found.shard if found else route.shard_of(request_id)

    async def find_earlier(self, route: Route, ids: Sequence[str]) -> dict[str, Found]:
        """The requests that are in another shard than `route` would send them to.

        A request moves from the unindexed backlog to a state, so it is looked for in that order.
        """
        link = self._link
        places = [(id, shard) for id in ids for shard in route.earlier_places(id)]
        shards = list({shard for _, shard in places})
        states = [("HGET", shard.state(id), "status") for id, shard in places]
        replies = await link.pipeline([*(("XLEN", shard.requests) for shard in shards), *states])
        lengths, statuses = replies[: len(shards)], replies[len(shards) :]
        link.raise_first_error(lengths)
        found: dict[str, Found] = {}
        if backlogged := [shard for shard, length in zip(shards, lengths, strict=True) if length]:
            for shard in backlogged:
                found |= dict.fromkeys(await self._among_unindexed(shard, ids), Found(shard, False))
            statuses = await link.pipeline(states)
        for (id, shard), status in zip(places, statuses, strict=True):
            if isinstance(status, bytes):
                found[id] = Found(shard, status == b"finished")
        return found

    async def aclose(self) -> None:
        await end_tasks(self._refresh.task)

    async def _read(self, redis: Any) -> None:
        started = time.monotonic()
        self._route = await read_route(redis, self._link.keys)
        self._stale_at = started + FRESH_SECONDS

    async def _among_unindexed(self, shard: QueueKeys, ids: Sequence[str]) -> list[str]:
        indexed = await self._link.call(last_indexed_id, shard)
        async with self._scanning:
            if entry_order(indexed) >= entry_order(self._unindexed[shard].cursor):
                self._unindexed[shard] = _Unindexed(indexed)
            seen = self._unindexed[shard]
            await self._link.call(seen.catch_up, shard)
        last = entry_order(indexed)
        return [id for id in ids if entry_order(seen.entry_ids.get(id.encode(), STREAM_START)) > last]
