"""What producers and workers both do with a queue's streams: read entries, and keep their blobs."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from redis.exceptions import ResponseError

from tailrace.redis_io.connection import Command
from tailrace.redis_io.keys import CONSUMER_GROUP, QueueKeys, entry_id_of, request_id_of
from tailrace.redis_io.scripts import Script
from tailrace.wire.requests import digest_of

StoredFields = dict[bytes, bytes]
Entry = tuple[bytes, StoredFields]

STREAM_START = b"0-0"
# A blob is stored before its entry. If the producer dies in between, only this expiry removes the blob.
UNSUBMITTED_BLOB_SECONDS = 24 * 3600
# A worker deletes the key when its request ends. Unlike PERSIST, an expiry needs no further right in an ACL.
UNTIL_ENDED_SECONDS = 2**31 - 1

_KEEP_BLOBS = Script("redis_io/keep_blobs.lua")


def entry_order(entry_id: bytes) -> tuple[int, int]:
    """The Unix millisecond at which the entry was added, and its number within that."""
    milliseconds, _, number = entry_id.partition(b"-")
    return int(milliseconds), int(number)


async def fetch_entry(redis: Any, stream: str, entry_id: str) -> StoredFields:
    """Empty if the entry is gone."""
    entries = await redis.xrange(stream, entry_id, entry_id)
    return dict(entries[0][1]) if entries else {}


async def scan_entries(
    redis: Any, stream: str, *, after: bytes = STREAM_START, page: int = 256
) -> AsyncIterator[Entry]:
    while entries := await redis.xrange(stream, b"(" + after, "+", count=page):
        for entry in entries:
            yield entry
        after = entries[-1][0]


async def scan_request_ids(redis: Any, keys: QueueKeys, after: bytes) -> AsyncIterator[tuple[bytes, bytes]]:
    """Each entry's stream ID and request id. Pages are small, because an entry may be large."""
    async for entry_id, fields in scan_entries(redis, keys.requests, after=after, page=32):
        yield entry_id, fields.get(b"id", entry_id)


async def last_indexed_id(redis: Any, keys: QueueKeys) -> bytes:
    """The last request entry that any worker has read, or else the stream's start."""
    try:
        groups = await redis.xinfo_groups(keys.requests)
    except ResponseError as error:
        if "no such key" not in str(error):
            raise
        return STREAM_START
    positions: dict[bytes, bytes] = {info["name"]: info["last-delivered-id"] for info in groups}
    return positions.get(CONSUMER_GROUP.encode(), STREAM_START)


async def first_unindexed_ms(redis: Any, keys: QueueKeys) -> int | None:
    """When the oldest entry that no worker has read was added, if there is one. This reads all of it."""
    entries = await redis.xrange(keys.requests, b"(" + await last_indexed_id(redis, keys), "+", count=1)
    return entry_order(entries[0][0])[0] if entries else None


async def digest_by_ticket(redis: Any, keys: QueueKeys, ticket: bytes) -> str | None:
    """A request's digest, from its entry or, once that is deleted, from its state. None after a trim."""
    if fields := await fetch_entry(redis, keys.requests, entry_id_of(ticket)):
        return await digest_of(fields)
    stored: bytes | None = await redis.hget(keys.state(request_id_of(ticket)), "digest")
    return stored.decode(errors="replace") if stored else None


def keep_blobs_command(keys: QueueKeys, request_id: str, numbers: Iterable[int]) -> Command:
    """Extends the blobs' expiry. Send the command once the request's entry has been added."""
    names = [keys.state(request_id), *(keys.blob(request_id, number) for number in numbers)]
    return _KEEP_BLOBS.command(KEYS=names, ARGV=[UNTIL_ENDED_SECONDS])
