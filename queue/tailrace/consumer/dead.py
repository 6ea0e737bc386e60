"""Reads the dead stream, and purges its entries or submits them again."""

from typing import Any

import msgspec

from tailrace.blobs import UNSUBMITTED_BLOB_SECONDS, keep_blobs_command
from tailrace.consumer.remains import fields_of
from tailrace.consumer.states import read_state, unindexed_place
from tailrace.errors import TailraceError
from tailrace.keys import QueueKeys
from tailrace.redis_io.streams import StoredFields, scan_entries
from tailrace.wire.fields import blob_numbers


class DeadEntry(msgspec.Struct, kw_only=True):
    dead_id: str
    id: str
    """Empty if the entry had no usable id."""
    entry_id: str
    reason: str
    excerpt: str


async def dead_entries(redis: Any, keys: QueueKeys) -> list[DeadEntry]:
    """Oldest first."""

    def text(fields: StoredFields, name: bytes) -> str:
        return fields.get(name, b"").decode(errors="replace")

    return [
        DeadEntry(
            dead_id=dead_id.decode(),
            id=text(fields, b"id"),
            entry_id=text(fields, b"entry"),
            reason=text(fields, b"reason"),
            excerpt=text(fields, b"excerpt"),
        )
        async for dead_id, fields in scan_entries(redis, keys.dead)
    ]


async def find_dead(redis: Any, keys: QueueKeys, name: str) -> DeadEntry | None:
    """The latest dead entry with `name` as its request's id or as its own stream ID."""
    entries = await dead_entries(redis, keys)
    return next((entry for entry in reversed(entries) if name and name in (entry.dead_id, entry.id)), None)


async def dead_payload(redis: Any, keys: QueueKeys, entry: DeadEntry) -> StoredFields | None:
    payload = await redis.get(keys.dead_payload(entry.dead_id))
    return fields_of(payload) if payload else None


async def retry_dead(
    redis: Any, keys: QueueKeys, entry: DeadEntry, new_id: str, to: QueueKeys | None = None
) -> None:
    """Submit the payload again, without its deadline, here or on `to`, and take it off the dead stream."""
    to = to or keys
    fields = await dead_payload(redis, keys, entry)
    if fields is None:
        raise TailraceError(
            f"the payload of dead entry {entry.dead_id} has expired, or was too large to keep"
        )
    if b"signature" in fields:
        raise TailraceError(f"dead entry {entry.dead_id} is signed, so only its producer can send it again")
    if await redis.exists(to.state(new_id)):
        raise TailraceError(f"the id '{new_id}' is in use: a retry needs a new one")
    numbers = blob_numbers(fields)
    for number in numbers:
        # COPY cannot cross Cluster slots.
        if (blob := await redis.get(keys.blob(entry.id, number))) is None:
            raise TailraceError(f"blob {number} of dead entry {entry.dead_id} has expired")
        await redis.set(to.blob(new_id, number), blob, ex=UNSUBMITTED_BLOB_SECONDS)
    fields.pop(b"deadline", None)
    await redis.xadd(to.requests, fields | {b"id": new_id.encode()})
    if numbers:
        await redis.execute_command(*keep_blobs_command(to, new_id, numbers))
    await _remove(redis, keys, entry, numbers)


async def purge_dead(redis: Any, keys: QueueKeys, entry: DeadEntry) -> None:
    """Take it off the dead stream, with its payload and its blobs."""
    await _remove(redis, keys, entry, blob_numbers(await dead_payload(redis, keys, entry) or {}))


async def _remove(redis: Any, keys: QueueKeys, entry: DeadEntry, blobs: list[int]) -> None:
    """The entry goes last, so that a command that was cut short can be run again."""
    if blobs and entry.id and not await _is_unfinished(redis, keys, entry.id):
        await redis.unlink(*(keys.blob(entry.id, number) for number in blobs))
    await redis.unlink(keys.dead_payload(entry.dead_id))
    await redis.xdel(keys.dead, entry.dead_id)


async def _is_unfinished(redis: Any, keys: QueueKeys, request_id: str) -> bool:
    """Another request with a dead entry's id shares the keys of its blobs."""
    if await unindexed_place(redis, keys, request_id) is not None:
        return True
    return (await read_state(redis, keys, request_id)).get("status", "finished") != "finished"
