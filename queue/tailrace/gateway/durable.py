"""Durable streams, which any gateway can resume: their event ids, and their records in Redis.

The same result entries always give the same events. So a stream is resumed by replaying its events from the
start, and skipping those that the client has.
"""

import asyncio
import re
from hashlib import sha256
from typing import Any, NamedTuple, Self
from zlib import crc32

import msgspec
import structlog
from msgspec.structs import replace

from tailrace.client.submit import LONGEST_WAIT_SECONDS
from tailrace.gateway.queues import Queue, Queues
from tailrace.redis_io.streams import first_unindexed_ms
from tailrace.routing.routes import read_route
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Result

log = structlog.get_logger()

_RECORD_VERSION = 1
_EVENT_ID = re.compile(r"(?:chatcmpl-|cmpl-)?([0-9a-f]{32})(?:\.([1-9][0-9]{0,9})\.([0-9a-f]{8}))?")
_RENEWAL_PERIOD_SECONDS = 3600
# A request is added to its queue within this time of its record's `created`, by any clock.
_SUBMISSION_SECONDS = 3600


class EventId(NamedTuple):
    """The position after the first `num_events` of a stream, with a checksum of their data."""

    call_id: str
    num_events: int = 0
    checksum: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """The stream's own id stands for its start."""
        if not (match := _EVENT_ID.fullmatch(text)):
            raise RequestError("invalid_request", f"'{excerpt(text)}' is not the ID of a stream or an event")
        return cls(match[1], int(match[2] or 0), int(match[3] or "0", 16))


class Replay:
    """Numbers a stream's events. It skips those up to `start`, and checks that the client got just those."""

    def __init__(self, start: EventId) -> None:
        self._start, self._last = start, EventId(start.call_id)
        self.is_catching_up = start.num_events > 0

    def events(self, chunks: list[dict[str, Any]]) -> bytes:
        events = []
        for data in map(msgspec.json.encode, chunks):
            last = self._last
            self._last = last = EventId(last.call_id, last.num_events + 1, crc32(data, last.checksum))
            if not self.is_catching_up:
                # OpenAI's clients do not pass on an event's id, so the chunk has it too.
                id = f"{last.call_id}.{last.num_events}.{last.checksum:08x}".encode()
                events.append(b'id: %s\ndata: %s,"event_id":"%s"}\n\n' % (id, data[:-1], id))
            elif last.num_events == self._start.num_events:
                self.is_catching_up = last != self._start
                self.check_caught_up()
        return b"".join(events)

    def check_caught_up(self) -> None:
        if self.is_catching_up:
            raise RequestError(
                "stream_mismatch",
                "the stream in Redis is not the one that led to this Last-Event-ID, as after a failover: "
                "give the stream's own ID to read it from the start",
            )


def as_first_released(delta: Result) -> Result:
    """The delta as release 0.1.0's gateway read it, which knew neither parsed fields nor tokens' bytes."""

    def without_bytes(logprobs: Logprobs | None) -> Logprobs | None:
        return logprobs and replace(logprobs, token_bytes={})

    outputs = [
        replace(output, reasoning="", content=None, tool_calls=[], logprobs=without_bytes(output.logprobs))
        for output in delta.outputs
    ]
    return replace(delta, outputs=outputs, prompt_logprobs=without_bytes(delta.prompt_logprobs))


class Record(msgspec.Struct, kw_only=True):
    """A stored format. `requests` is how many the call has."""

    v: int = _RECORD_VERSION
    tenant: str | None
    body_digest: str
    created: int
    requests: int


def body_digest(path: str, body: Any) -> str:
    return sha256(msgspec.json.encode([path, body], order="sorted")).hexdigest()[:32]


def request_ids(call_id: str, count: int) -> list[str]:
    return [call_id] if count == 1 else [f"{call_id}-{index}" for index in range(count)]


def stream_not_found(call_id: str) -> RequestError:
    return RequestError("stream_not_found", f"there is no durable stream {call_id}: it may have expired")


class DurableStore:
    """Every record has an expiry, so none is left behind. `seconds` is how long one outlives its stream."""

    def __init__(self, queues: Queues, seconds: int) -> None:
        self.seconds, self._unfinished_seconds = seconds, LONGEST_WAIT_SECONDS + seconds
        self._queues, self._link = queues, queues.link

    async def save(self, queue: Queue, call_id: str, record: Record) -> None:
        data = msgspec.json.encode(record)
        await self._link.execute("SET", queue.keys.durable(call_id), data, "EX", self._unfinished_seconds)

    async def mark_ended(self, queue: Queue, call_id: str) -> None:
        await self._link.execute("EXPIRE", queue.keys.durable(call_id), self.seconds, "LT")

    async def delete(self, queue: Queue, call_id: str) -> None:
        await self._link.execute("UNLINK", queue.keys.durable(call_id))

    async def find(self, call_id: str, tenant: str | None) -> tuple[Queue, Record]:
        """Another tenant's stream gives the same error as one that does not exist."""
        for may_scan in (False, True):
            queues = await self._queues.all() if may_scan else self._queues.known()
            replies = await self._link.pipeline(("GET", queue.keys.durable(call_id)) for queue in queues)
            for queue, reply in zip(queues, replies, strict=True):
                if (record := _decode_record(reply)) and record.tenant == tenant:
                    return queue, record
            self._link.raise_first_error(replies)
        raise stream_not_found(call_id)

    async def keep_renewing(self) -> None:
        """A waiting stream's client and gateway may both be gone, so every gateway renews every record."""
        while True:
            try:
                await self._renew_all()
            except TailraceError as error:
                log.warning("durable_streams_not_renewed", cause=str(error))
            await asyncio.sleep(_RENEWAL_PERIOD_SECONDS)

    async def _renew_all(self) -> None:
        link = self._link
        by_prefix = {queue.keys.durable(""): queue for queue in await self._queues.all()}
        pattern = f"{link.keys.namespace}:{{*}}:durable:*"

        async def scan(redis: Any) -> set[bytes]:
            return {key async for key in redis.scan_iter(pattern, count=1000)}

        for key in await link.call(scan):
            prefix, colon, call_id = key.decode(errors="replace").rpartition(":")
            try:
                if (queue := by_prefix.get(prefix + colon)) and await self._may_be_unfinished(queue, call_id):
                    await link.execute("EXPIRE", key, self._unfinished_seconds, "GT")
            except (TailraceError, msgspec.DecodeError) as error:
                log.warning("durable_stream_not_renewed", id=call_id, cause=str(error))

    async def _may_be_unfinished(self, queue: Queue, call_id: str) -> bool:
        """A request moves from the unindexed backlog to a state, so it is looked for in that order."""
        link = self._link
        (stored,) = await link.pipeline([("GET", queue.keys.durable(call_id))])
        if not (record := _decode_record(stored)):
            return False
        route = await link.call(read_route, queue.keys)
        oldest = [await link.call(first_unindexed_ms, shard) for shard in route.everywhere]
        has_backlog = any(ms and ms <= (record.created + _SUBMISSION_SECONDS) * 1000 for ms in oldest)
        statuses = await link.execute_all(
            ("HGET", shard.state(id), "status")
            for id in request_ids(call_id, record.requests)
            for shard in (route.shard_of(id), *route.earlier_places(id))
        )
        finished = statuses.count(b"finished")
        return finished + statuses.count(None) < len(statuses) or (has_backlog and finished < record.requests)


def _decode_record(reply: object) -> Record | None:
    """None for a record that is missing, or of another version."""
    if not isinstance(reply, bytes):
        return None
    fields = msgspec.json.decode(reply, type=dict)
    return msgspec.convert(fields, Record) if fields.get("v") == _RECORD_VERSION else None
