"""Answers the calls that reach this worker's inbox."""

import asyncio
from contextlib import suppress

import msgspec
import structlog

from tailrace.control.inbox import REPLY_LIFETIME_SECONDS, Call, Inbox
from tailrace.control.methods import METHODS, TOKENIZER_METHODS, ReplyBody
from tailrace.safe_text import excerpt, where_raised
from tailrace.wire.codec import decoding_errors
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Failure
from tailrace_worker.control.handlers import Handlers

MAX_CONCURRENT_CALLS = 64
LAST_REPLIES_SECONDS = 1.0


class ControlService:
    """Calls start in the order in which they came, and none waits for another to end."""

    def __init__(self, inbox: Inbox, handlers: Handlers) -> None:
        self._inbox, self._handlers = inbox, handlers
        self._answering: set[asyncio.Task[None]] = set()
        self._tokenizing: set[asyncio.Task[None]] = set()  # These are counted apart, to lock no operator out.

    def start(self, call: Call) -> None:
        task = asyncio.create_task(self._answer(call))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)
        if not isinstance(call.body, RequestError) and call.body.method in TOKENIZER_METHODS:
            self._tokenizing.add(task)
            task.add_done_callback(self._tokenizing.discard)

    async def finish(self) -> None:
        """Give the calls in progress a moment to reply, and cancel the rest."""
        if self._answering:
            _, unfinished = await asyncio.wait(self._answering, timeout=LAST_REPLIES_SECONDS)
            for task in unfinished:
                task.cancel()

    async def _answer(self, call: Call) -> None:
        log = structlog.get_logger().bind(worker=self._handlers.name, call=call.id)
        try:
            reply = ReplyBody(await self._run(call))
        except RequestError as error:
            reply = ReplyBody(error=Failure(error.code, error.message))
        except Exception as error:
            log.error("fault in the worker", error=where_raised(error))
            reply = ReplyBody(error=Failure("failed", f"the worker failed with {type(error).__name__}"))
        method = None if isinstance(call.body, RequestError) else excerpt(call.body.method)
        write = log.debug if method in TOKENIZER_METHODS else log.info
        write("called", method=method, outcome=reply.error.code if reply.error else "finished")
        with suppress(TimeoutError):
            async with asyncio.timeout(REPLY_LIFETIME_SECONDS):
                await self._inbox.reply(call, reply)

    async def _run(self, call: Call) -> object:
        if isinstance(call.body, RequestError):
            raise call.body
        name = call.body.method
        if name not in METHODS:
            known = ", ".join(METHODS)
            raise RequestError("unsupported", f"there is no method '{excerpt(name)}': use one of {known}")
        if name in TOKENIZER_METHODS:
            if len(self._tokenizing) > MAX_CONCURRENT_CALLS:
                raise RequestError("busy", f"the worker is tokenizing for {MAX_CONCURRENT_CALLS} other calls")
        elif len(self._answering) - len(self._tokenizing) > MAX_CONCURRENT_CALLS:
            raise RequestError("failed", f"the worker is busy with {MAX_CONCURRENT_CALLS} other calls")
        with decoding_errors("msgpack"):
            given = {key: value for key, value in (call.body.arguments or {}).items() if value is not None}
            arguments = msgspec.convert(given, METHODS[name].arguments)
        return await getattr(self._handlers, name)(arguments, call)
