"""What goes back on a connection: a call's response or stream, or an error. Errors are also logged here.

The log never holds a prompt, an output or a key.
"""

import asyncio
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Protocol

import msgspec
import structlog
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tailrace.api.call import Json
from tailrace.api.call import Response as ApiResponse
from tailrace.api.errors import anthropic_error, can_retry, error_response
from tailrace.gateway.context import DISCONNECTED, context_of
from tailrace.redis_io.retry import end_tasks
from tailrace.wire.errors import QueueFullError, RedisAccessError, RequestError, TailraceError
from tailrace.wire.messages import RequestFailedError

log = structlog.get_logger()

# No blank line follows this comment. After an event with an id, OpenAI's client takes one for an empty event.
_KEEP_ALIVE = b": waiting\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_FAILED_DEPENDENCY = 424
_ANTHROPIC_PATH = "/v1/messages"
_BYTES_PER_TURN = 2**17


class Exchange(Protocol):
    """What a `CallResponse` runs: a `Dispatch`, or the stream of a background response."""

    id: str
    tenant: str | None
    is_streamed: bool
    is_durable: bool

    @property
    def queue_name(self) -> str: ...

    def run(self, send: Callable[[bytes], Awaitable[None]]) -> Coroutine[Any, Any, ApiResponse | bytes]:
        """A stream sends its events as they come, and returns the last ones."""

    def error_events(self, body: Json) -> bytes: ...

    async def close(self, client_has_id: bool) -> None: ...


class OpenCalls:
    """Lets a gateway that is stopping abort the calls that are still open."""

    def __init__(self) -> None:
        self._signals: set[asyncio.Future[None]] = set()
        self._is_aborted = False

    def add(self) -> asyncio.Future[None]:
        """The future is done when the call must end. Cancel it once the call has ended."""
        signal = asyncio.get_running_loop().create_future()
        self._signals.add(signal)
        signal.add_done_callback(self._signals.discard)
        if self._is_aborted:
            signal.cancel()
        return signal

    def abort(self) -> None:
        self._is_aborted = True
        for signal in self._signals:
            signal.cancel()


class CallResponse(Response):
    """Runs a call while it watches for a disconnect, and keeps a silent stream alive.

    A stream's headers wait for its first event, so that a worker's refusal gets its own status.
    """

    def __init__(self, dispatch: Exchange, open_calls: OpenCalls, keep_alive_seconds: float) -> None:
        super().__init__()
        self._dispatch, self._open_calls, self._keep_alive_seconds = dispatch, open_calls, keep_alive_seconds
        self._stream_has_begun = False
        self._wrote_at = self._began_at = time.monotonic()
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context_of(scope).deferred_reply = self._reply

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, dispatch = send, self._dispatch
        status, cause = DISCONNECTED, dict[str, str]()
        try:
            outcome = await self._run(receive)
            if isinstance(outcome, Exception):
                response, cause = failure_response(outcome, dispatch.id, scope["path"])
                status = response.status_code
                if self._stream_has_begun:
                    events = dispatch.error_events(msgspec.json.decode(response.body))
                    await self._send_events(events, is_last=True)
                else:
                    await response(scope, receive, send)
            elif outcome is not None:
                status = 200
                if isinstance(outcome, bytes):
                    await self._send_events(outcome, is_last=True)
                else:
                    await _http_response(outcome, dispatch.id)(scope, receive, send)
        finally:
            seconds = round(time.monotonic() - self._began_at, 3)
            context = context_of(scope)
            context.status = status
            caller = {"queue": dispatch.queue_name, "tenant": dispatch.tenant, **context.log_fields}
            log.info("call", id=dispatch.id, **caller, status=status, seconds=seconds, **cause)
            try:
                await dispatch.close(client_has_id=self._stream_has_begun)
            except RedisAccessError as error:
                log.warning("not_settled", id=dispatch.id, cause=str(error))
            except TailraceError:
                pass  # The gateway has stopped, and closed its clients.

    async def _run(self, receive: Receive) -> ApiResponse | bytes | Exception | None:
        """The response, a stream's last events, or the error to send. None if the client has gone."""
        dispatch, is_streamed = self._dispatch, self._dispatch.is_streamed
        work: asyncio.Task[Any]
        work = asyncio.create_task(dispatch.run(self._send_events))
        gone, aborted = asyncio.create_task(_disconnected(receive)), self._open_calls.add()
        endings = work, gone, aborted
        try:
            while not (work.done() or gone.done() or aborted.done()):
                pause = self._wrote_at + self._keep_alive_seconds - time.monotonic()
                if not is_streamed or pause > 0 or self._writing.locked():
                    timeout = pause if pause > 0 else self._keep_alive_seconds
                    await asyncio.wait(endings, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await self._send_events(_KEEP_ALIVE)
            if work.done():
                return error if isinstance(error := work.exception(), Exception) else work.result()
            if gone.done():
                return None
            can_resume = dispatch.is_durable and self._stream_has_begun
            advice = "pick the stream up" if can_resume else "call again"
            return RequestError("unavailable", f"the gateway is stopping: {advice}")
        finally:
            gone.cancel()
            aborted.cancel()
            if not work.done():
                await end_tasks(work)

    async def _send_events(self, data: bytes, is_last: bool = False) -> None:
        async with self._writing:
            if not self._stream_has_begun:
                headers = [*_STREAM_HEADERS, (b"x-request-id", self._dispatch.id.encode())]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                self._stream_has_begun = True
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
            self._wrote_at = time.monotonic()


def _http_response(response: ApiResponse, call_id: str) -> Response:
    """A long body is sent as it is made, at the pace at which the client reads it."""
    pieces, headers = iter(response.body), {**response.headers, "x-request-id": call_id}
    if len(first := _next_block(pieces)) < _BYTES_PER_TURN:
        return Response(first, 200, headers, "application/json")

    async def blocks(block: bytes) -> AsyncIterator[bytes]:
        while block:
            yield block
            await asyncio.sleep(0)
            block = _next_block(pieces)

    return StreamingResponse(blocks(first), 200, headers, "application/json")


def _next_block(pieces: Iterator[bytes]) -> bytes:
    """Only the last block is shorter than `_BYTES_PER_TURN`."""
    block = bytearray()
    while len(block) < _BYTES_PER_TURN and (piece := next(pieces, None)) is not None:
        block += piece
    return bytes(block)


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive, open_calls: OpenCalls) -> None:
    """Run what comes before a call's response, and end it if the caller leaves or the gateway stops."""
    task, gone = asyncio.create_task(work), asyncio.create_task(_disconnected(receive))
    aborted = open_calls.add()
    try:
        done, _ = await asyncio.wait((task, gone, aborted), return_when=asyncio.FIRST_COMPLETED)
    finally:
        aborted.cancel()
        await end_tasks(task, gone)
    if task in done:
        return task.result()
    if gone in done:
        raise ClientDisconnect
    raise RequestError("unavailable", "the gateway is stopping: call again")


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def failure_response(error: Exception, call_id: str, path: str = "") -> tuple[Response, dict[str, str]]:
    """The response, and the fields that describe the error in the call's line of the log."""
    log_hidden_cause(error, call_id)
    status, body = error_response(error)
    described = body["error"]
    # The body has an id as well as the headers, because a stream's error comes after its headers.
    if isinstance(error, RequestFailedError):
        # `tailrace inspect` explains this one request. Its message may quote the prompt, so is not logged.
        described["request_id"], cause = error.request_id, {"failed_request": error.request_id}
    else:
        described["request_id"], cause = call_id, {"message": described["message"]}
    headers = _ERROR_HEADERS.get(status, {}) | {"x-request-id": call_id}
    if not can_retry(error):
        headers["x-should-retry"] = "false"  # OpenAI's clients otherwise send every 409 and 5xx twice more.
    elif status == _FAILED_DEPENDENCY:
        headers["x-should-retry"] = "true"
    if path.startswith(_ANTHROPIC_PATH):
        body, headers["request-id"] = anthropic_error(status, described), call_id
    response = Response(msgspec.json.encode(body), status, headers, "application/json")
    return response, {"code": described["code"], **cause}


def log_hidden_cause(error: BaseException, call_id: str | None = None) -> None:
    """Log the cause of a failure, unless it is one that the caller is told."""
    if isinstance(error, RequestError | QueueFullError):
        return
    if isinstance(error, TailraceError):
        log.warning("call_failed", id=call_id, cause=str(error))
    else:
        places = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        log.error("internal_error", id=call_id, type=type(error).__name__, places=places)
