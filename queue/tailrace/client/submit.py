"""A producer's writes: add requests to their shard, wait while it is full, and cancel them."""

import asyncio
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any

from tailrace.client.conflicts import conflict_error, find_conflicts, is_held_by_another, notify_resent
from tailrace.redis_io.connection import Command, pipelined
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, SingleFlight, end_tasks
from tailrace.redis_io.scripts import Script
from tailrace.redis_io.streams import UNSUBMITTED_BLOB_SECONDS, keep_blobs_command
from tailrace.routing.router import Router
from tailrace.routing.routes import FRESH_SECONDS, Route
from tailrace.wire.errors import QueueFullError
from tailrace.wire.requests import EncodedRequest, digest_of, entry_bytes
from tailrace.wire.signing import SigningKey

# The life of a cancel key. Workers honour an older cancel by its entry in the stream of cancels.
LONGEST_WAIT_SECONDS = 24 * 3600
_MAX_CANCEL_STREAM_LENGTH = 100_000
_MAX_RECEIPTS = 10_000
_FULL_QUEUE_POLL_SECONDS = 0.05
# Redis does nothing else while a script runs, so one call of add_if_room.lua adds no more than this.
_SCRIPT_ENTRIES, _SCRIPT_BYTES = 1000, 4 * 2**20

_AddToShard = Callable[[QueueKeys, list[EncodedRequest]], Awaitable[object]]
_ADD_IF_ROOM, _CANCEL = Script("client/add_if_room.lua"), Script("client/cancel.lua")


@dataclass(slots=True)
class Receipt:
    """Where a request was added."""

    shard: QueueKeys
    entry_id: bytes
    unconfirmed_digest: str | None = None
    """The request's digest, while its id may belong to an earlier entry that no worker has indexed."""


@dataclass
class _Submission:
    """The state of one call to `submit`. `route` is the one by which `unsent` was grouped."""

    ids_are_new: bool
    unsent: dict[QueueKeys, list[EncodedRequest]]
    route: Route | None = None
    conflicts: list[str] = field(default_factory=list)


class Submitter:
    """Adding a request again after a lost reply is safe, because an id with the same bytes runs once."""

    def __init__(
        self,
        link: Link,
        max_queue_length: int | None = None,
        full_queue_seconds: float | None = None,
        signing_key: SigningKey | None = None,
    ) -> None:
        if max_queue_length is not None and max_queue_length < 1:
            raise ValueError(f"max_queue_length must be at least 1, not {max_queue_length}")
        self.link = link
        self.router = Router(link)
        self.receipts: OrderedDict[str, Receipt] = OrderedDict()  # of recent requests, by id
        self._signing_key = signing_key
        self._max_queue_length = max_queue_length
        self._full_queue_seconds = math.inf if full_queue_seconds is None else full_queue_seconds
        self._waiting_for_room = asyncio.Lock()
        self._has_route, self._plain_until = False, 0.0
        self._look_for_route = SingleFlight(self._read_has_route)

    async def submit(
        self, requests: Sequence[EncodedRequest], *, ids_are_new: bool, add: _AddToShard | None = None
    ) -> None:
        """Add the requests. If an id belongs to another request, raise that conflict once all are sent.

        `ids_are_new` says that the ids were never used, as fresh UUIDs are, so none is looked up.
        Without a `max_queue_length`, `add` may replace the write to each shard.
        """
        self.link.check_open()
        keys = self.link.keys
        signed = [request.signed(keys.requests, self._signing_key) for request in requests]
        submission = _Submission(ids_are_new, {keys: signed} if signed else {})
        if self._max_queue_length is None:
            await self._group_by_shard(submission)
            await self._add_all(submission, add or partial(self._add, submission))
        else:
            await self._add_as_room_comes(submission, self._max_queue_length)
        if submission.conflicts:
            raise conflict_error(submission.conflicts)

    async def locate(self, request_id: str) -> QueueKeys:
        """The shard that holds the request, or else the one that it would go to."""
        return await self.router.locate(request_id) if await self._route() else self.link.keys

    async def confirm(self, request_id: str, receipt: Receipt) -> None:
        """Once the id has output, raise the conflict that `submit` was too early to see."""
        if digest := receipt.unconfirmed_digest:
            link = self.link.to(receipt.shard)
            is_conflict = await is_held_by_another(link, request_id, receipt.entry_id, digest)
            receipt.unconfirmed_digest = None
            if is_conflict:
                raise conflict_error([request_id])

    async def cancel(self, request_id: str) -> None:
        await self.link.execute(*cancel_command(await self.locate(request_id), request_id))

    async def aclose(self) -> None:
        """Leaves the link open."""
        await asyncio.gather(end_tasks(self._look_for_route.task), self.router.aclose())

    async def _route(self) -> Route | None:
        """None for a plain queue, which has no shards and is no alias."""
        if not self._has_route and time.monotonic() >= self._plain_until:
            await self._look_for_route()
        return await self.router.route() if self._has_route else None

    async def _read_has_route(self) -> None:
        started = time.monotonic()
        (reply,) = await self.link.pipeline([("EXISTS", self.link.keys.route)])
        self._has_route, self._plain_until = reply != 0, started + FRESH_SECONDS

    async def _group_by_shard(self, submission: _Submission) -> None:
        """A resent request goes where it went before, and is left out if it has finished there."""
        route = await self._route()
        if route is None or route == submission.route:
            return
        requests = list(chain.from_iterable(submission.unsent.values()))
        ids = [request.id for request in requests]
        earlier = {} if submission.ids_are_new else await self.router.find_earlier(route, ids)
        unsent, finished = defaultdict(list), defaultdict(list)
        for request in requests:
            shard, has_finished = earlier.get(request.id) or (route.shard_of(request.id), False)
            if has_finished:
                self.receipts.pop(request.id, None)
                finished[shard].append(request)
            else:
                unsent[shard].append(request.signed(shard.requests, self._signing_key))
        for shard, group in finished.items():
            submission.conflicts += await notify_resent(self.link.to(shard), group)
        submission.unsent, submission.route = unsent, route

    async def _add_all(self, submission: _Submission, add: _AddToShard) -> None:
        additions = [add(shard, group) for shard, group in submission.unsent.items()]
        if len(additions) == 1:  # The usual case needs no task.
            await additions[0]
            return
        # Every shard's addition has ended by the time that the first error is raised.
        for outcome in await asyncio.gather(*additions, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _add_as_room_comes(self, submission: _Submission, limit: int) -> None:
        give_up = time.monotonic() + self._full_queue_seconds
        # The lock keeps this client's calls in order, and leaves one waiter polling instead of all.
        async with self._waiting_for_room:
            while submission.unsent:
                await self._group_by_shard(submission)  # An alias may move during the wait.
                has_room_left = await self._add_what_fits(submission, limit, give_up)
                if submission.unsent and not has_room_left:
                    await asyncio.sleep(_FULL_QUEUE_POLL_SECONDS)

    async def _add_what_fits(self, submission: _Submission, limit: int, give_up: float) -> bool:
        """Returns whether more might fit at once. Past `give_up`, nothing is added unless all of it fits."""
        lengths = await self.link.execute_all(("XLEN", shard.requests) for shard in submission.unsent)
        shards = list(zip(submission.unsent.items(), lengths, strict=True))
        for (shard, group), length in shards:
            if length + len(group) > limit and time.monotonic() >= give_up:
                raise QueueFullError(
                    f"queue '{shard.queue}' holds {length} requests, so {len(group)} more "
                    f"would pass the limit of {limit}: add workers or try again later"
                )
        has_room_left = False
        for (shard, group), length in shards:
            if (room := limit - length) > 0:
                added = await self._add(submission, shard, _one_scripts_worth(group[:room]))
                del group[:added]
                if not group:
                    del submission.unsent[shard]
                elif added < room:
                    has_room_left = True
        return has_room_left

    async def _add(self, submission: _Submission, shard: QueueKeys, requests: list[EncodedRequest]) -> int:
        """Returns how many were added: all, or none if another client took their room."""
        link = self.link.to(shard)
        maybe_reused = [] if submission.ids_are_new else requests
        entry_ids, tickets = await _write(link, requests, self._max_queue_length, maybe_reused)
        receipts = {request_id: Receipt(shard, entry_id) for request_id, entry_id in entry_ids.items()}
        if receipts and maybe_reused:
            submission.conflicts += await find_conflicts(link, requests, tickets)
            for request, ticket in zip(requests, tickets, strict=True):
                if ticket is None:
                    receipts[request.id].unconfirmed_digest = await digest_of(request.fields)
        self.receipts.update(receipts)
        while len(self.receipts) > _MAX_RECEIPTS:
            self.receipts.popitem(last=False)
        return len(receipts)


def cancel_command(shard: QueueKeys, request_id: str) -> Command:
    keys = shard.state(request_id), shard.cancel(request_id), shard.cancels
    return _CANCEL.command(KEYS=keys, ARGV=(request_id, LONGEST_WAIT_SECONDS, _MAX_CANCEL_STREAM_LENGTH))


def _one_scripts_worth(requests: list[EncodedRequest]) -> list[EncodedRequest]:
    sizes = (entry_bytes(request.fields) for request in requests[:_SCRIPT_ENTRIES])
    return requests[: max(1, sum(total <= _SCRIPT_BYTES for total in accumulate(sizes)))]


async def _write(
    link: Link, requests: list[EncodedRequest], limit: int | None, maybe_reused: list[EncodedRequest]
) -> tuple[dict[str, bytes], list[Any]]:
    """Store the blobs and then the entries.

    Returns the new entry IDs by request id, and the ticket that each of `maybe_reused` had before, if any.
    """
    keys = link.keys
    blobs = [(r.id, keys.blob(r.id, number), data) for r in requests for number, data in r.blobs.items()]
    # NX leaves alone the blob of an earlier request with the same id.
    stored = await link.pipeline(
        ("SET", key, data, "NX", "EX", UNSUBMITTED_BLOB_SECONDS) for _, key, data in blobs
    )
    lookups = [("HGET", keys.state(request.id), "ticket") for request in maybe_reused]
    entries = [list(chain.from_iterable(request.fields.items())) for request in requests]
    if any(isinstance(reply, Exception) for reply in stored):
        replies = []
    elif limit is None:
        replies = await link.pipeline([*lookups, *(("XADD", keys.requests, "*", *e) for e in entries)])
    else:
        replies = await link.pipeline(lookups) + await _add_if_room(link, entries, limit)
    tickets, added = replies[: len(lookups)], replies[len(lookups) :]
    entry_ids = {r.id: reply for r, reply in zip(requests, added, strict=False) if isinstance(reply, bytes)}
    # The blob of a refused request could keep Redis over its memory limit until the blob expired.
    await link.pipeline(
        ("UNLINK", key)
        for (request_id, key, _), reply in zip(blobs, stored, strict=True)
        if reply is True and request_id not in entry_ids
    )
    kept = await link.pipeline(
        keep_blobs_command(keys, r.id, r.blobs) for r in requests if r.blobs and r.id in entry_ids
    )
    link.raise_first_error([*stored, *added, *kept])
    return entry_ids, tickets


async def _add_if_room(link: Link, entries: list[list[Any]], limit: int) -> list[Any]:
    """Each entry's stream ID, or nothing if they do not all fit, or one error."""
    counted = [item for entry in entries for item in (len(entry), *entry)]
    # A retry has no limit: the first try may have been accepted, and so have filled the queue.
    limits = iter([limit])

    async def attempt(redis: Any) -> list[Any]:
        command = _ADD_IF_ROOM.command(link.keys, limit=next(limits, 0), count=len(entries), entries=counted)
        return await pipelined(redis, [command])

    (reply,) = await link.call(attempt)
    return reply if isinstance(reply, list) else [reply]
