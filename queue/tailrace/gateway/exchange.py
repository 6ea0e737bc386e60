"""One call's life on its connection: write the answer, keep a silent stream alive, notice a disconnect."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import structlog
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tailrace.errors import RedisAccessError, RequestError, TailraceError
from tailrace.gateway.answer import Answer
from tailrace.gateway.errors import failure_response, log_fields
from tailrace.redis_io.cancellation import end_tasks

log = structlog.get_logger()

# With no blank line after it: once an event has had an ID, OpenAI's client takes one for an empty event.
_KEEP_ALIVE = b": waiting\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DISCONNECTED = 499
_BYTES_PER_TURN = 2**17


class OpenCalls:
    """Lets a gateway that is stopping end the calls that are still open."""

    def __init__(self) -> None:
        self._signals: set[asyncio.Future[None]] = set()
        self._is_cut_off = False

    def add(self) -> asyncio.Future[None]:
        """It is done when the call must end. Cancel it when the call has."""
        signal = asyncio.get_running_loop().create_future()
        self._signals.add(signal)
        signal.add_done_callback(self._signals.discard)
        if self._is_cut_off:
            signal.cancel()
        return signal

    def cut_off(self) -> None:
        self._is_cut_off = True
        for signal in self._signals:
            signal.cancel()


class Exchange(Response):
    """A stream's headers wait for its first event, so that a worker's refusal gets its own status."""

    def __init__(self, answer: Answer, open_calls: OpenCalls, keep_alive_seconds: float) -> None:
        super().__init__()
        self._answer, self._open_calls, self._keep_alive_seconds = answer, open_calls, keep_alive_seconds
        self._is_streaming = False
        self._wrote_at = self._began_at = time.monotonic()
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, answer = send, self._answer
        status, cause = _DISCONNECTED, {}
        try:
            outcome = await self._outcome(receive)
            if isinstance(outcome, Exception):
                response, cause = failure_response(outcome, answer.id), log_fields(outcome)
                status = response.status_code
                if self._is_streaming:
                    await self._emit(b"data: %s\n\n" % response.body, is_last=True)
                else:
                    await response(scope, receive, send)
            elif outcome is not None:
                status = 200
                if answer.call.stream:
                    await self._emit(b"".join(outcome), is_last=True)
                else:
                    await self._whole_response(outcome)(scope, receive, send)
        finally:
            seconds = round(time.monotonic() - self._began_at, 3)
            caller = {"queue": answer.queue.keys.queue, "tenant": answer.tenant}
            log.info("call", id=answer.id, **caller, status=status, seconds=seconds, **cause)
            try:
                await answer.settle(client_has_id=self._is_streaming)
            except RedisAccessError as error:
                log.warning("not_settled", id=answer.id, cause=str(error))
            except TailraceError:
                pass  # The gateway has stopped, and closed its clients.

    async def _outcome(self, receive: Receive) -> Iterator[bytes] | Exception | None:
        """What is left to send, or None if the client has gone."""
        answer = self._answer
        work = asyncio.create_task(answer.stream(self._emit) if answer.call.stream else answer.whole())
        gone = asyncio.create_task(_disconnected(receive))
        cut_off = self._open_calls.add()
        endings: list[asyncio.Future[Any]] = [work, gone, cut_off]
        try:
            while not (work.done() or gone.done() or cut_off.done()):
                pause = self._wrote_at + self._keep_alive_seconds - time.monotonic()
                if not answer.call.stream or pause > 0 or self._writing.locked():
                    timeout = pause if pause > 0 else self._keep_alive_seconds
                    await asyncio.wait(endings, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await self._emit(_KEEP_ALIVE)
            if work.done():
                try:
                    return work.result()
                except Exception as error:
                    return error
            if gone.done():
                return None
            advice = "pick the stream up" if answer.call.durable and self._is_streaming else "call again"
            return RequestError("unavailable", f"the gateway is stopping: {advice}")
        finally:
            gone.cancel()
            cut_off.cancel()
            if not work.done():
                await end_tasks(work)

    def _whole_response(self, pieces: Iterator[bytes]) -> Response:
        """A long body is sent as it is made, at the pace at which the client reads it."""
        headers, first = self._answer.headers | {"x-request-id": self._answer.id}, _next_block(pieces)
        if len(first) < _BYTES_PER_TURN:
            return Response(first, 200, headers, "application/json")

        async def blocks(block: bytes) -> AsyncIterator[bytes]:
            while block:
                yield block
                await asyncio.sleep(0)
                block = _next_block(pieces)

        return StreamingResponse(blocks(first), 200, headers, "application/json")

    async def _emit(self, data: bytes, is_last: bool = False) -> None:
        async with self._writing:
            if not self._is_streaming:
                headers = [*_STREAM_HEADERS, (b"x-request-id", self._answer.id.encode())]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                self._is_streaming = True
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
            self._wrote_at = time.monotonic()


def _next_block(pieces: Iterator[bytes]) -> bytes:
    """Only the last block is shorter than `_BYTES_PER_TURN`."""
    block = bytearray()
    while len(block) < _BYTES_PER_TURN and (piece := next(pieces, None)) is not None:
        block += piece
    return bytes(block)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
