"""Dead letters: which rejected entries become one, what is kept of an entry, and its retry or purge."""

from typing import Any

import msgspec

from tailrace.consumer.inspection import DEAD_LETTER_VERSION, DeadLetter, is_unfinished
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.streams import (
    UNSUBMITTED_BLOB_SECONDS,
    StoredFields,
    digest_by_ticket,
    keep_blobs_command,
)
from tailrace.routing.routes import Route
from tailrace.wire.errors import TailraceError
from tailrace.wire.requests import blob_numbers, digest_of

EXCERPT_FIELDS, EXCERPT_NAME_BYTES, EXCERPT_VALUE_BYTES = 6, 32, 160


class RejectedEntry(msgspec.Struct):
    """An entry that will not run, as `reject` in requests.lua records it."""

    entry_id: str
    id: str | None = None
    reason: str | None = None  # why the entry is unusable; None if an earlier entry has the same id
    excess: str | None = None  # the limit that the entry broke, in which case it is deleted already
    member: bytes = b""  # the record itself, which is its member of the sorted set
    prefix: str = ""  # of the keys of the entry's shard

    async def classify(self, redis: Any, keys: QueueKeys, fields: StoredFields) -> tuple[str, str]:
        """Return `failed`, `conflict` or `duplicate`, and the reason for a dead letter."""
        if self.reason or self.id is None:
            return "failed", self.reason or ""
        own = self.excess or (await digest_of(fields) if fields else None)
        original = await _stored_digest(redis, keys, self.id)
        if own and original and own != original:
            return "conflict", "conflict: an earlier request has the same id, and another body or tenant"
        return "duplicate", ""


async def _stored_digest(redis: Any, keys: QueueKeys, request_id: str) -> str | None:
    if await redis.type(keys.state(request_id)) != b"hash":
        return None
    ticket, digest = await redis.hmget(keys.state(request_id), ["ticket", "digest"])
    if digest is not None:
        return str(digest, errors="replace")
    return await digest_by_ticket(redis, keys, ticket) if ticket else None


def excerpt_of(fields: StoredFields) -> str:
    """The start of an entry, in bounded, printable ASCII whatever the entry holds."""

    def shown(data: bytes, limit: int) -> str:
        return repr(data[:limit])[2:-1] + ("..." if len(data) > limit else "")

    return " ".join(
        f"{shown(name, EXCERPT_NAME_BYTES)}={shown(value, EXCERPT_VALUE_BYTES)}"
        for name, value in list(fields.items())[:EXCERPT_FIELDS]
    )


def payload_of(fields: StoredFields) -> bytes:
    return msgspec.msgpack.encode(fields) if fields else b""


async def read_payload(redis: Any, keys: QueueKeys, letter: DeadLetter) -> StoredFields | None:
    if letter.v > DEAD_LETTER_VERSION:
        raise TailraceError(f"dead entry {letter.dead_id} has version {letter.v}: it needs a newer Tailrace")
    payload = await redis.get(keys.dead_payload(letter.dead_id))
    return msgspec.msgpack.decode(payload, type=StoredFields) if payload else None


async def retry_dead(redis: Any, keys: QueueKeys, letter: DeadLetter, new_id: str, route: Route) -> None:
    """Submit the payload again through `route`, without its deadline, and remove the dead letter."""
    fields = await read_payload(redis, keys, letter)
    if fields is None:
        raise TailraceError(
            f"the payload of dead entry {letter.dead_id} has expired, or was too large to keep"
        )
    if b"signature" in fields:
        raise TailraceError(f"dead entry {letter.dead_id} is signed, so only its producer can send it again")
    to = route.shard_of(new_id)
    if any([await redis.exists(shard.state(new_id)) for shard in (to, *route.earlier_places(new_id))]):
        raise TailraceError(f"the id '{new_id}' is in use: a retry needs a new one")
    numbers = blob_numbers(fields)
    for number in numbers:
        # COPY cannot cross Cluster slots.
        if (blob := await redis.get(keys.blob(letter.id, number))) is None:
            raise TailraceError(f"blob {number} of dead entry {letter.dead_id} has expired")
        await redis.set(to.blob(new_id, number), blob, ex=UNSUBMITTED_BLOB_SECONDS)
    fields.pop(b"deadline", None)
    await redis.xadd(to.requests, fields | {b"id": new_id.encode()})
    if numbers:
        await redis.execute_command(*keep_blobs_command(to, new_id, numbers))
    await purge_dead(redis, keys, letter)


async def purge_dead(redis: Any, keys: QueueKeys, letter: DeadLetter) -> None:
    """The stream entry goes last, so that a command that was cut short can be run again."""
    blobs = blob_numbers(await read_payload(redis, keys, letter) or {})
    # A later request with the same id shares the keys of the blobs.
    if blobs and letter.id and not await is_unfinished(redis, keys, letter.id):
        await redis.unlink(*(keys.blob(letter.id, number) for number in blobs))
    await redis.unlink(keys.dead_payload(letter.dead_id))
    await redis.xdel(keys.dead, letter.dead_id)
