"""One call's life on its queue: submit its requests, read their output, and cancel what nobody will read."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from tailrace.errors import QueueFullError, RedisFullError, RequestError, RequestGoneError
from tailrace.gateway.durable import Place, Record, Records, stream_not_found
from tailrace.gateway.events import DurableEvents, Events
from tailrace.gateway.pacing import Pacer
from tailrace.gateway.queues import Queue
from tailrace.gateway.whole_body import WholeBody
from tailrace.messages import Request, Result
from tailrace.openai_format import AnyCall, Call, stream_writer
from tailrace.producer.affinity import affinity_of

Emit = Callable[[bytes], Awaitable[None]]

# A result that is read as it comes has only to outlast an outage of Redis or a slow client.
_SHORT_RESULT_TTL = 300
_LONG_RESULT_TTL = 3600
_encode = msgspec.json.Encoder().encode


def request_ids(call_id: str, count: int) -> list[str]:
    return [call_id] if count == 1 else [f"{call_id}-{number}" for number in range(count)]


@dataclass
class Answer:
    id: str
    call: AnyCall
    queue: Queue
    tenant: str | None
    created: int
    records: Records
    cache_key: object = None
    # Of a durable call: either what to record of a new one, or where it is picked up.
    record: Record | None = None
    picked_up_at: Place | None = None

    def __post_init__(self) -> None:
        self._ids = request_ids(self.id, len(self.call.requests))
        self.headers: dict[str, str] = {}  # of a whole response, once it is made
        self._may_be_queued = False
        self._is_complete = self._has_failed = False

    async def whole(self) -> Iterator[bytes]:
        """The body of a call that does not stream, in pieces that are made as they are taken."""
        if isinstance(self.call, Call):
            return await self._whole_generation(self.call)
        await self._submit()
        result = await self.queue.client.result(self.id)
        self._is_complete = True
        self.headers = self.call.headers(result)
        return self.call.body(result, self.id)

    async def stream(self, emit: Emit) -> Iterator[bytes]:
        """Emits events as they come, and returns the last ones."""
        if self.picked_up_at is None:
            await self._submit()
        writer, pacer = stream_writer(self.call, self.id, self.created), Pacer()
        events = DurableEvents(self.picked_up_at or Place(self.id)) if self.call.durable else Events()

        def frame(number: int, delta: Result) -> bytes | None:
            was_behind = events.is_behind
            data = events.frame(writer.chunks(number, delta))
            # Having caught up, a stream that was picked up is owed its headers, even with no event.
            return data if data or was_behind != events.is_behind else None

        try:
            async for number, delta in self._deltas():
                async for data in pacer.map(partial(frame, number), delta):
                    if data is not None:
                        await emit(data)
        except RequestGoneError:
            if self.picked_up_at is None:
                raise
            raise stream_not_found(self.id) from None
        self._is_complete = True
        return iter([events.frame_last(writer.last_chunks())])

    async def settle(self, client_has_id: bool) -> None:
        """Call it last, however the call ended."""
        can_be_picked_up = self.call.durable and (client_has_id or self.picked_up_at is not None)
        if not self._is_complete and (self._has_failed or (self._may_be_queued and not can_be_picked_up)):
            await self.queue.cancel(self._ids)
        if self.call.durable and not can_be_picked_up:
            await self.records.forget(self.queue, self.id)
        elif self.call.durable and (self._is_complete or self._has_failed):
            await self.records.note_end(self.queue, self.id)

    async def _whole_generation(self, call: Call) -> Iterator[bytes]:
        if call.top_logprobs is not None:
            for request in call.prompts:
                request.output = None  # One entry with every logprob would be too large to decode at once.
        await self._submit()
        body, pacer = WholeBody(call, self.id, self.created), Pacer()
        has_logprobs = call.top_logprobs is not None or call.echo or call.reports_prompt_logprobs
        async for number, delta in self._deltas() if has_logprobs else self._results():
            async for _ in pacer.map(partial(body.add, number), delta):
                pass
        self._is_complete = True
        return body.json()

    async def _deltas(self) -> AsyncIterator[tuple[int, Result]]:
        """Of one request after another, so that the output of the later ones waits in Redis."""
        for number, id in enumerate(self._ids):
            async for delta in self.queue.client.follow(id):
                if delta.error is None:
                    yield number, delta
                else:
                    self._has_failed = True  # The stream raises the error next, with the request's id.

    async def _results(self) -> AsyncIterator[tuple[int, Result]]:
        """All are awaited together, so that the first failure ends the call."""

        async def numbered(number: int, id: str) -> tuple[int, Result]:
            result = await self.queue.client.result(id)
            # A response has no token ids, and they take several times the memory of their text.
            return number, replace(result, outputs=[replace(one, token_ids=[]) for one in result.outputs])

        waits = [asyncio.create_task(numbered(*pair)) for pair in enumerate(self._ids)]
        try:
            results = await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
        for result in results:
            yield result

    async def _submit(self) -> None:
        result_ttl = _SHORT_RESULT_TTL if len(self._ids) == 1 else _LONG_RESULT_TTL
        if self.record is not None:
            result_ttl = self.records.durable_seconds
            await self.records.save(self.queue, self.id, self.record)
        affinity = affinity_of(self.tenant, self.cache_key) if self.cache_key else None
        self._may_be_queued = True
        try:
            await self.queue.admission.submit(
                dict(zip(self._ids, map(self._salted, self.call.requests), strict=True)),
                {
                    "tenant": self.tenant,
                    "priority": self.call.priority,
                    "result_ttl": result_ttl,
                    "affinity": affinity,
                },
            )
        except (QueueFullError, RedisFullError, RequestError):
            # To cancel what was refused would write to a Redis that is already full.
            self._may_be_queued = False
            raise

    def _salted(self, request: Request) -> Request:
        """A shared prefix cache would tell one tenant, by `cached_tokens`, what another has asked."""
        if self.tenant is None:
            return request
        return replace(request, cache_salt=sha256(_encode([self.tenant, request.cache_salt])).hexdigest())
