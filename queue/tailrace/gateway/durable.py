"""Streams that any gateway can pick up: what Redis keeps of one, and the IDs of its events.

The same result entries always give the same events. So a stream is picked up by making its events again
from the start, and passing over those that the client has.
"""

import re
from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from tailrace.errors import RequestError
from tailrace.gateway.queues import Queue, Queues
from tailrace.producer.adding import LONGEST_WAIT_SECONDS
from tailrace.safe_text import excerpt

_RECORD_VERSION = 1
_EVENT_ID = re.compile(r"(?:chatcmpl-|cmpl-)?([0-9a-f]{32})(?:\.([1-9][0-9]{0,9})\.([0-9a-f]{8}))?")


class Record(msgspec.Struct, kw_only=True):
    v: int = _RECORD_VERSION
    tenant: str | None
    body_digest: str
    created: int
    requests: int


def decode_record(reply: object) -> Record | None:
    """None if there is none, or it is of another version."""
    if not isinstance(reply, bytes):
        return None
    fields = msgspec.json.decode(reply, type=dict)
    return msgspec.convert(fields, Record) if fields.get("v") == _RECORD_VERSION else None


class Place(NamedTuple):
    """After so many events of a stream, whose data have this checksum."""

    call_id: str
    events: int = 0
    checksum: int = 0

    @classmethod
    def parse(cls, text: str) -> "Place":
        """An event's ID, or the ID of the stream for its start."""
        if not (match := _EVENT_ID.fullmatch(text)):
            raise RequestError("invalid_request", f"'{excerpt(text)}' is not the ID of a stream or an event")
        return cls(match[1], int(match[2] or 0), int(match[3] or "0", 16))

    def after(self, data: bytes) -> "Place":
        return Place(self.call_id, self.events + 1, crc32(data, self.checksum))

    @property
    def event_id(self) -> str:
        return f"{self.call_id}.{self.events}.{self.checksum:08x}"


def digest_of(url_path: str, body: Any) -> str:
    return sha256(msgspec.json.encode([url_path, body], order="sorted")).hexdigest()[:32]


def stream_not_found(call_id: str) -> RequestError:
    return RequestError("stream_not_found", f"there is no durable stream {call_id}: it may have expired")


class Records:
    def __init__(self, queues: Queues, durable_seconds: int) -> None:
        self.durable_seconds = durable_seconds
        self._queues, self._link = queues, queues.link

    async def save(self, queue: Queue, call_id: str, record: Record) -> None:
        key, seconds = queue.keys.durable(call_id), LONGEST_WAIT_SECONDS + self.durable_seconds
        await self._link.call(lambda: self._link.redis.set(key, msgspec.json.encode(record), ex=seconds))

    async def renew(self, queue: Queue, call_id: str) -> None:
        key, seconds = queue.keys.durable(call_id), LONGEST_WAIT_SECONDS + self.durable_seconds
        await self._link.call(lambda: self._link.redis.expire(key, seconds, gt=True))

    async def find(self, call_id: str, tenant: str | None) -> tuple[Queue, Record]:
        """Another tenant's stream is not told from one that does not exist."""
        if found := await self._find_in(self._queues.known(), call_id, tenant):
            return found
        if found := await self._find_in(await self._queues.all(), call_id, tenant):
            return found
        raise stream_not_found(call_id)

    async def _find_in(
        self, queues: list[Queue], call_id: str, tenant: str | None
    ) -> tuple[Queue, Record] | None:
        replies = await self._link.pipeline(("GET", queue.keys.durable(call_id)) for queue in queues)
        for queue, reply in zip(queues, replies, strict=True):
            if (record := decode_record(reply)) and record.tenant == tenant:
                return queue, record
        self._link.raise_first_error(replies)
        return None

    async def note_end(self, queue: Queue, call_id: str) -> None:
        """The record need not outlast the results."""
        key = queue.keys.durable(call_id)
        await self._link.call(lambda: self._link.redis.expire(key, self.durable_seconds, lt=True))

    async def forget(self, queue: Queue, call_id: str) -> None:
        await self._link.call(lambda: self._link.redis.unlink(queue.keys.durable(call_id)))
