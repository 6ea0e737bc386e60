"""One call on its queue: submit its requests, read their output, and cancel what nobody will read."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tailrace.api.call import Call, Json, Response, StreamWriter
from tailrace.client.affinity import affinity_of, salted
from tailrace.client.async_client import SubmitOptions
from tailrace.gateway.durable import (
    DurableStore,
    EventId,
    Record,
    Replay,
    as_first_released,
    request_ids,
    stream_not_found,
)
from tailrace.gateway.limits import check_response_size
from tailrace.gateway.meter import Meter
from tailrace.gateway.queues import Queue
from tailrace.wire.errors import QueueFullError, RedisFullError, RequestError, RequestGoneError
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Output, Request, RequestFailedError, Result

T = TypeVar("T")

# A result that is read as it comes has only to outlast an outage of Redis or a slow client.
_SHORT_RESULT_TTL = 300
_LONG_RESULT_TTL = 3600
# The cost of formatting output is counted in logprob values, each of which takes a few microseconds.
_COST_PER_TURN = 2048
_COST_PER_OUTPUT = 8
_CHARACTERS_PER_VALUE = 16
# Threads share the GIL, so a second one would only slow the loop and hold a second call's objects.
_THREAD = ThreadPoolExecutor(1, "tailrace-gateway")
_encode = msgspec.json.Encoder().encode


@dataclass
class Dispatch:
    """A new durable call has a `record` to save, and a resumed one has `resume_after`.

    `save` is given the whole response before the caller has its end, so a failure to store fails the call.
    """

    id: str
    call: Call
    queue: Queue
    tenant: str | None
    created: int
    durable: DurableStore
    meter: Meter
    prompt_cache_key: object = None
    record: Record | None = None
    resume_after: EventId | None = None
    save: Callable[[Json], Awaitable[None]] | None = None

    def __post_init__(self) -> None:
        self._ids = request_ids(self.id, len(self.call.requests))
        self._pacer = _Pacer()
        self._may_be_queued = self._is_complete = self._has_failed = self._is_admitted = False
        self._writer: StreamWriter | None = None
        self.is_streamed, self.is_durable = self.call.is_streamed, self.call.is_durable

    @property
    def queue_name(self) -> str:
        return self.queue.keys.queue

    def run(self, send: Callable[[bytes], Awaitable[None]]) -> Coroutine[Any, Any, Response | bytes]:
        return self.stream(send) if self.is_streamed else self.respond()

    async def respond(self) -> Response:
        writer = self.call.response_writer(self.id, self.created)
        for request in self.call.main_requests:
            if writer.takes_deltas and request.sampling and request.sampling.logprobs is not None:
                request.output = None  # One entry with every logprob would be too large to decode at once.
        await self.submit()
        async for index, result in self._deltas() if writer.takes_deltas else self._results():
            await self._pacer.run(partial(writer.add, index), result)
            check_response_size(writer.num_held_bytes)
        self._is_complete = True
        if self.save:
            await self.save(writer.whole())
        return writer.finish()

    async def stream(self, send: Callable[[bytes], Awaitable[None]]) -> bytes:
        """Sends server-sent events as they come, and returns the last ones."""
        if self.resume_after is None:
            await self.submit()
        try:
            return await self._stream(send, is_first_release=False)
        except RequestError as error:
            if error.code != "stream_mismatch":
                raise
        # No event has been sent yet. If release 0.1.0 wrote the client's events, the rest keep their form.
        return await self._stream(send, is_first_release=True)

    async def _stream(self, send: Callable[[bytes], Awaitable[None]], is_first_release: bool) -> bytes:
        self._writer = writer = self.call.stream_writer(self.id, self.created)
        replay = Replay(self.resume_after or EventId(self.id))
        named = self.call.names_events
        as_events: Callable[[list[Json]], bytes]
        as_events = replay.events if self.call.is_durable else partial(encode_events, named=named)

        def write(index: int, delta: Result) -> bytes:
            return as_events(writer.add(index, delta))

        try:
            async for index, delta in self._deltas(is_first_release):
                was_catching_up = replay.is_catching_up
                data = await self._pacer.run(partial(write, index), delta)
                # A resumed stream is sent its headers once it has caught up, even if it has no new event.
                if data or was_catching_up != replay.is_catching_up:
                    await send(data)
        except RequestGoneError:
            if self.resume_after is None:
                raise
            raise stream_not_found(self.id) from None
        self._is_complete = True
        if self.save:
            await self.save(writer.whole())
        last_chunks = writer.finish()
        for chunk in last_chunks if is_first_release else ():
            del chunk["usage"]["completion_tokens_details"]
        data = as_events(last_chunks)
        replay.check_caught_up()
        return data if named else data + b"data: [DONE]\n\n"

    def error_events(self, body: Json) -> bytes:
        writer = self._writer or self.call.stream_writer(self.id, self.created)
        return encode_events(writer.fail(body), self.call.names_events)

    async def close(self, client_has_id: bool) -> None:
        """Call this last, however the call ended."""
        can_resume = self.call.is_durable and (client_has_id or self.resume_after is not None)
        if not self._is_complete and (self._has_failed or (self._may_be_queued and not can_resume)):
            await self.queue.cancel(self._ids)
        if self.call.is_durable and not can_resume:
            await self.durable.delete(self.queue, self.id)
        elif self.call.is_durable and (self._is_complete or self._has_failed):
            await self.durable.mark_ended(self.queue, self.id)
        if self.resume_after is None:
            keeps_running = can_resume and not self._has_failed
            await self.meter.settle(self.queue, was_queued=self._may_be_queued, keeps_running=keeps_running)

    async def admit(self) -> None:
        """Apply the key's limits ahead of `submit`, for a call that has costly work to do first."""
        await self.meter.begin(self.queue, self.call.requests)
        self._is_admitted = True
        await self.queue.admission.check_room(self._ids, self.meter.key)

    async def submit(self, result_ttl: int | None = None) -> tuple[list[Request], SubmitOptions]:
        """Returns what it has sent."""
        if not self._is_admitted:
            await self.meter.begin(self.queue, self.call.requests)
        result_ttl = result_ttl or (_SHORT_RESULT_TTL if len(self._ids) == 1 else _LONG_RESULT_TTL)
        if self.record is not None:
            result_ttl = self.durable.seconds
            await self.durable.save(self.queue, self.id, self.record)
        options = SubmitOptions(tenant=self.tenant, priority=self.call.priority, result_ttl=result_ttl)
        if self.prompt_cache_key:
            options["affinity"] = affinity_of(self.tenant, self.prompt_cache_key)
        requests = dict(zip(self._ids, (salted(r, self.tenant) for r in self.call.requests), strict=True))
        self._may_be_queued = True
        try:
            await self.queue.admission.submit(requests, options, self.meter.key)
        except (QueueFullError, RedisFullError, RequestError):
            # To cancel a refused request would write to a Redis that may already be full.
            self._may_be_queued = False
            raise
        return list(requests.values()), options

    async def _deltas(self, is_first_release: bool = False) -> AsyncIterator[tuple[int, Result]]:
        """Requests are read one after another, so that the output of the later ones waits in Redis."""
        for index, id in enumerate(self._ids):
            async for delta in self.queue.client.follow(id):
                self.meter.observe(delta)
                if delta.error is None:
                    for piece in [as_first_released(delta)] if is_first_release else self._pacer.split(delta):
                        yield index, piece
                else:
                    self._has_failed = True  # The client's stream raises the error next, with the id.

    async def _results(self) -> AsyncIterator[tuple[int, Result]]:
        """Requests are awaited together, so that the first failure ends the call."""
        if len(self._ids) == 1:
            yield 0, await self._result(self.id)
            return

        async def text_result(id: str) -> Result:
            result = await self._result(id)
            if self.call.requests[0].return_prompt_token_ids:
                return result
            # Unless they were asked for, token ids are dropped, as they take far more memory than their text.
            return replace(result, outputs=[replace(output, token_ids=[]) for output in result.outputs])

        tasks = [asyncio.create_task(text_result(id)) for id in self._ids]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        for numbered in enumerate(results):
            yield numbered

    async def _result(self, id: str) -> Result:
        try:
            result = await self.queue.client.result(id)
        except RequestFailedError as error:
            self.meter.observe(error.result)
            raise
        self.meter.observe(result)
        return result


def encode_events(chunks: list[Json], named: bool) -> bytes:
    if named:
        return b"".join([b"event: %s\ndata: %s\n\n" % (c["type"].encode(), _encode(c)) for c in chunks])
    return b"".join([b"data: %s\n\n" % _encode(chunk) for chunk in chunks])


async def in_thread(work: Callable[[], T]) -> T:
    """Run long Python work off the event loop. One long call into C still holds the GIL."""
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work)


class _Pacer:
    """Keeps one call's output from holding the event loop, which every open stream shares."""

    def __init__(self) -> None:
        self._cost_this_turn = self._num_prompt_values = 0

    def split(self, delta: Result) -> Iterator[Result]:
        """Cheap deltas that add up to `delta`. Equal deltas are cut in the same places, as a replay needs."""
        if delta.prompt_logprobs is not None:
            self._num_prompt_values = _num_values(delta.prompt_logprobs)
        if self._cost(delta) <= _COST_PER_TURN:
            yield delta
            return
        for output in delta.outputs:
            for piece in _split_output(output):
                yield replace(delta, outputs=[piece], finished=False)
        yield replace(delta, outputs=[])

    async def run(self, work: Callable[[Result], T], delta: Result) -> T:
        if (cost := self._cost(delta)) > _COST_PER_TURN:
            return await in_thread(partial(work, delta))
        if self._cost_this_turn + cost > _COST_PER_TURN:
            self._cost_this_turn = 0
            await asyncio.sleep(0)
        self._cost_this_turn += cost
        return work(delta)

    def _cost(self, delta: Result) -> int:
        """Each choice repeats the prompt's logprobs at its start."""
        return sum(
            _COST_PER_OUTPUT
            + _num_values(output.logprobs)
            + len(output.text) // _CHARACTERS_PER_VALUE
            + (0 if output.offset else self._num_prompt_values)
            for output in delta.outputs
        )


def _num_values(logprobs: Logprobs | None) -> int:
    return 0 if logprobs is None else len(logprobs.token_ids)


def _split_output(output: Output) -> Iterator[Output]:
    """The first piece has all of the text, so that each token's offset can be found in it."""
    if not (logprobs := output.logprobs):
        yield output
        return
    step = max(1, _COST_PER_TURN // 2 * len(logprobs) // max(1, _num_values(logprobs)))
    for start in range(0, len(logprobs), step):
        piece = replace(
            output,
            offset=output.offset + start,
            token_ids=output.token_ids[start : start + step],
            logprobs=logprobs[start : start + step],
        )
        if start:
            piece = replace(piece, text="", reasoning="", content=None, tool_calls=[])
        yield piece if start + step >= len(logprobs) else replace(piece, finish_reason=None, stop_reason=None)
