"""The writes that add requests, and their blobs, to one shard."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from tailrace.blobs import UNSUBMITTED_BLOB_SECONDS, keep_blobs_command
from tailrace.digests import digest_of
from tailrace.producer.conflicts import find_conflicts, look_ups
from tailrace.producer.link import Link
from tailrace.redis_io.connection import Command, is_transient
from tailrace.redis_io.lua import read_script
from tailrace.wire.fields import entry_bytes
from tailrace.wire.requests import EncodedRequest

# The life of a cancel key. claim.lua honours an older cancel by its entry in the stream of cancels.
LONGEST_WAIT_SECONDS = 24 * 3600
_ADD_IF_ROOM = read_script("producer/add_if_room.lua")
# Redis does nothing else while a script runs.
_SCRIPT_ENTRIES, _SCRIPT_BYTES = 1000, 4 * 2**20


class Added(NamedTuple):
    entry_ids: dict[str, bytes]
    conflicts: list[str]
    unconfirmed: dict[str, str]
    """The digest of each request whose id may be held by an earlier entry that no worker has seen."""


async def add_requests(
    link: Link, requests: Sequence[EncodedRequest], limit: int | None, *, ids_are_new: bool
) -> Added:
    """Adds all, or none if they would take the queue past `limit`. With one, pass `one_scripts_worth`."""
    suspects = () if ids_are_new else requests
    blobs = [(r.id, link.keys.blob(r.id, number), data) for r in requests for number, data in r.blobs.items()]
    # NX leaves alone the tensor of an earlier request with the same id.
    stored = await link.pipeline(
        ("SET", key, data, "NX", "EX", UNSUBMITTED_BLOB_SECONDS) for _, key, data in blobs
    )
    tickets: list[Any] = []
    replies: list[Any] = []
    if not any(isinstance(reply, Exception) for reply in stored):
        tickets, replies = await _add_entries(link, requests, limit, look_ups(link, suspects))
    entry_ids = {r.id: reply for r, reply in zip(requests, replies, strict=False) if isinstance(reply, bytes)}
    # The blob of a refused request could keep Redis over its memory limit until it expired.
    await link.pipeline(
        ("UNLINK", key)
        for (request_id, key, _), reply in zip(blobs, stored, strict=True)
        if reply is True and request_id not in entry_ids
    )
    kept = await link.pipeline(
        keep_blobs_command(link.keys, r.id, r.blobs) for r in requests if r.blobs and r.id in entry_ids
    )
    link.raise_first_error([*stored, *replies, *kept])
    if not entry_ids:
        return Added({}, [], {})
    unseen = [request for request, ticket in zip(suspects, tickets, strict=True) if ticket is None]
    digests = {request.id: await digest_of(request.fields) for request in unseen}
    return Added(entry_ids, await find_conflicts(link, suspects, tickets), digests)


def one_scripts_worth(requests: Sequence[EncodedRequest]) -> Sequence[EncodedRequest]:
    sizes = (entry_bytes(request.fields) for request in requests[:_SCRIPT_ENTRIES])
    return requests[: max(1, sum(total <= _SCRIPT_BYTES for total in accumulate(sizes)))]


async def _add_entries(
    link: Link, requests: Sequence[EncodedRequest], limit: int | None, reads: Sequence[Command]
) -> tuple[list[Any], list[Any]]:
    """The replies to `reads`, which go first, and then those to the additions."""
    if limit is not None:
        return await link.pipeline(reads), await _add_if_room(link, requests, limit)
    additions = (("XADD", link.keys.requests, "*", *_flat(request)) for request in requests)
    replies = await link.pipeline([*reads, *additions])
    return replies[: len(reads)], replies[len(reads) :]


async def _add_if_room(link: Link, requests: Sequence[EncodedRequest], limit: int) -> list[Any]:
    """Each entry's stream ID, or nothing, or one error."""
    entries = [item for request in requests for item in (2 * len(request.fields), *_flat(request))]
    # A repeat has no limit: the first try may have been accepted, and so have filled the queue.
    limits = iter([limit])

    async def attempt() -> list[Any]:
        try:
            arguments = next(limits, 0), len(requests), *entries
            return list(await link.redis.eval(_ADD_IF_ROOM, 1, link.keys.requests, *arguments))
        except ResponseError as error:
            if is_transient(error):
                raise
            return [error]

    return await link.call(attempt)


def _flat(request: EncodedRequest) -> Iterable[object]:
    return chain.from_iterable(request.fields.items())
