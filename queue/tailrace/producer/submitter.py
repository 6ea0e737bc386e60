"""Sends each request to its shard, holding back while one is full."""

import asyncio
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from tailrace.errors import QueueFullError
from tailrace.keys import QueueKeys
from tailrace.producer.adding import add_requests, one_scripts_worth
from tailrace.producer.conflicts import answer_repeats, conflict_error, is_held_by_another
from tailrace.producer.link import Link
from tailrace.producer.router import Router
from tailrace.routes import Route
from tailrace.wire.requests import EncodedRequest
from tailrace.wire.signing import SigningKey

_REMEMBERED_ENTRIES = 10_000
_FULL_QUEUE_POLL_SECONDS = 0.05


class Sent(NamedTuple):
    shard: QueueKeys
    entry_id: bytes
    unconfirmed_digest: str | None
    """Set until it is known that no different request held the id first."""


@dataclass
class _Submission:
    """The state of one call to `submit`."""

    ids_are_new: bool
    unsent: dict[QueueKeys, list[EncodedRequest]]
    placed_by: Route | None = None
    conflicts: list[str] = field(default_factory=list)


class Submitter:
    """Sending again after a lost reply is safe, because an id with the same bytes runs once."""

    def __init__(
        self,
        link: Link,
        router: Router,
        max_queue_length: int | None,
        full_queue_seconds: float | None,
        key: SigningKey | None,
    ) -> None:
        if max_queue_length is not None and max_queue_length < 1:
            raise ValueError(f"max_queue_length must be at least 1, not {max_queue_length}")
        self._link, self._router, self._key = link, router, key
        self._max_queue_length = max_queue_length
        self._full_queue_seconds = math.inf if full_queue_seconds is None else full_queue_seconds
        self._one_at_a_time = asyncio.Lock()
        self._sent: OrderedDict[str, Sent] = OrderedDict()

    def sent(self, request_id: str) -> Sent | None:
        """Where a recent request of this client went."""
        return self._sent.get(request_id)

    async def confirm(self, request_id: str) -> None:
        """Raises a conflict that `submit` could not see, because no worker had seen the first request."""
        sent = self._sent.get(request_id)
        if sent and sent.unconfirmed_digest:
            link = self._link.to(sent.shard)
            is_conflict = await is_held_by_another(link, request_id, sent.entry_id, sent.unconfirmed_digest)
            if self._sent.get(request_id) is sent:
                self._sent[request_id] = sent._replace(unconfirmed_digest=None)
            if is_conflict:
                raise conflict_error([request_id])

    async def submit(self, requests: Sequence[EncodedRequest], *, ids_are_new: bool) -> None:
        """A conflict is raised after all are sent. Workers, which have the last word, put it in `dead`."""
        submission = _Submission(ids_are_new, {self._link.keys: list(requests)})
        if self._max_queue_length is None:
            await self._place(submission)
            await _all_of(self._send(submission, *pair) for pair in submission.unsent.items())
        else:
            await self._send_as_room_comes(submission, self._max_queue_length)
        if submission.conflicts:
            raise conflict_error(submission.conflicts)

    async def _place(self, submission: _Submission) -> None:
        """A resent request goes where it went before. Those that ended in an earlier queue are left out."""
        route = await self._router.route()
        if route == submission.placed_by:
            return
        requests = list(chain.from_iterable(submission.unsent.values()))
        ids = [request.id for request in requests]
        earlier = {} if submission.ids_are_new else await self._router.find_earlier(route, ids)
        unsent, ended = defaultdict(list), defaultdict(list)
        for request in requests:
            found = earlier.get(request.id)
            shard = found.shard if found else route.shard_of(request.id)
            if found and found.has_finished:
                self._sent.pop(request.id, None)
                ended[shard].append(request.signed(shard, self._key))
            else:
                unsent[shard].append(request.signed(shard, self._key))
        for shard, group in ended.items():
            submission.conflicts += await answer_repeats(self._link.to(shard), group)
        submission.unsent, submission.placed_by = unsent, route

    async def _send_as_room_comes(self, submission: _Submission, limit: int) -> None:
        give_up = time.monotonic() + self._full_queue_seconds
        # The lock keeps this client's calls in order, and leaves one waiter polling instead of all.
        async with self._one_at_a_time:
            while submission.unsent:
                await self._place(submission)  # again, since an alias may move during the wait
                has_room_left = await self._send_what_fits(submission, limit, give_up)
                if submission.unsent and not has_room_left:
                    await asyncio.sleep(_FULL_QUEUE_POLL_SECONDS)

    async def _send_what_fits(self, submission: _Submission, limit: int, give_up: float) -> bool:
        """Returns whether more might fit at once. Past `give_up`, it sends nothing unless all fits."""
        lengths = await self._link.pipeline(("XLEN", shard.requests) for shard in submission.unsent)
        self._link.raise_first_error(lengths)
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
                sent = await self._send(submission, shard, one_scripts_worth(group[:room]))
                del group[:sent]
                if not group:
                    del submission.unsent[shard]
                elif sent < room:
                    has_room_left = True
        return has_room_left

    async def _send(
        self, submission: _Submission, shard: QueueKeys, requests: Sequence[EncodedRequest]
    ) -> int:
        """Returns how many were added: all, or none if another client took their room."""
        added = await add_requests(
            self._link.to(shard), requests, self._max_queue_length, ids_are_new=submission.ids_are_new
        )
        submission.conflicts += added.conflicts
        self._sent.update(
            (id, Sent(shard, entry_id, added.unconfirmed.get(id))) for id, entry_id in added.entry_ids.items()
        )
        while len(self._sent) > _REMEMBERED_ENTRIES:
            self._sent.popitem(last=False)
        return len(added.entry_ids)


async def _all_of(calls: Iterable[Awaitable[object]]) -> None:
    """None is still running when the first error is raised."""
    calls = list(calls)
    if len(calls) == 1:  # the usual case needs no task
        await calls[0]
        return
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
