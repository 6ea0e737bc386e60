"""Repeats Redis calls through an outage, and lets the tasks that make them be cancelled.

A command whose reply was lost may have run, so every call that is retried must be idempotent.
"""

import asyncio
import copy
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import structlog
from redis.exceptions import NoPermissionError, ReadOnlyError

from tailrace.redis_io.connection import (
    REDIS_ERRORS,
    Command,
    connect,
    explain,
    is_transient,
    pipelined,
)
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.errors import TailraceError

P = ParamSpec("P")
T = TypeVar("T")

COMMAND_CONNECTIONS = 8
SECONDS_BETWEEN_WARNINGS = 10.0
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0


async def retry(call: Callable[[], Awaitable[T]], on_error: Callable[[Exception], None]) -> T:
    """Repeat `call` with exponential backoff until it succeeds, or until `on_error` raises."""
    backoff = _FIRST_BACKOFF_SECONDS
    while True:
        try:
            return await cancellable(call())
        except REDIS_ERRORS as error:
            on_error(error)
        await asyncio.sleep(backoff * random.uniform(0.5, 1.0))  # Jitter spreads out a fleet's return.
        backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)


class Retrying:
    """A worker's policy: retry for ever. Calls that share one of these log an outage once."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._failing_calls: set[object] = set()
        self._warned_at: float | None = None

    async def __call__(self, call: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        this_call = object()
        try:
            reply = await retry(partial(call, *args, **kwargs), partial(self._warn, this_call))
            if this_call in self._failing_calls and len(self._failing_calls) == 1:
                self._warned_at = None
                structlog.get_logger().info("redis answers again")
            return reply
        finally:
            self._failing_calls.discard(this_call)

    def _warn(self, call: object, error: Exception) -> None:
        self._failing_calls.add(call)
        now = time.monotonic()
        if self._warned_at is None or now - self._warned_at >= SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            cause = str(explain(error, self._url))
            structlog.get_logger().warning("redis call failed; retrying", error=cause)


@dataclass
class _LinkState:
    has_answered: bool = False
    is_closed: bool = False


class Link:
    """A producer's connections. Calls retry for `reconnect_seconds`, and raise only `TailraceError`."""

    def __init__(self, url: str, keys: QueueKeys, reconnect_seconds: float) -> None:
        self.keys = keys
        self.redis: Any = connect(url)
        self._url = url
        self._reconnect_seconds = reconnect_seconds
        self._connections = asyncio.Semaphore(COMMAND_CONNECTIONS)
        self._state = _LinkState()  # shared with the links that `to` makes

    def to(self, keys: QueueKeys) -> Self:
        """A link to another queue, which shares these connections and closes with them."""
        link = copy.copy(self)
        link.keys = keys
        return link

    async def call(
        self, operation: Callable[Concatenate[Any, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a short `operation(redis, ...)` on one of the `COMMAND_CONNECTIONS`."""

        async def on_shared_connection() -> T:
            async with self._connections:
                return await operation(self.redis, *args, **kwargs)

        return await self.call_blocking(on_shared_connection)

    async def call_blocking(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run an operation that may block, such as `XREAD BLOCK`, on a connection of its own."""
        give_up: float | None = None

        async def attempt() -> T:
            self.check_open()
            if not self._state.has_answered:
                await cancellable(self._first_contact())
            return await operation()

        def on_error(error: Exception) -> None:
            nonlocal give_up
            give_up = give_up or time.monotonic() + self._reconnect_seconds
            # A Redis that has never answered means a wrong URL, not an outage.
            if not (self._state.has_answered and is_transient(error)) or time.monotonic() >= give_up:
                raise explain(error, self._url) from error

        return await retry(attempt, on_error)

    async def execute(self, *command: Any) -> Any:
        return await self.call(lambda redis: redis.execute_command(*command))

    async def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        """The replies of one round trip. An error that a retry cannot cure stands in its reply's place."""
        commands = list(commands)
        return await self.call(pipelined, commands) if commands else []

    async def execute_all(self, commands: Iterable[Command]) -> list[Any]:
        self.raise_first_error(replies := await self.pipeline(commands))
        return replies

    def raise_first_error(self, replies: Iterable[Any]) -> None:
        for reply in replies:
            if isinstance(reply, Exception):
                raise explain(reply, self._url)

    def assume_reachable(self) -> None:
        """For a URL that another link has reached. A failure of the first call is then an outage."""
        self._state.has_answered = True

    def check_open(self) -> None:
        if self._state.is_closed:
            raise TailraceError("the client is closed")

    def refuse_calls(self) -> None:
        self._state.is_closed = True

    async def aclose(self) -> None:
        self.refuse_calls()
        with suppress(*REDIS_ERRORS):
            await self.redis.aclose()

    async def _first_contact(self) -> None:
        async with self._connections:
            if not self._state.has_answered:
                # A replica's answer counts, as its address may be about to move to the new primary.
                with suppress(NoPermissionError, ReadOnlyError):
                    await self.redis.exists(self.keys.requests)
                self._state.has_answered = True


async def cancellable(call: Awaitable[T]) -> T:
    """Await `call`, and raise a cancellation that arrived during it.

    redis-py writes under `asyncio.wait_for`, which in Python 3.11 can swallow one. An earlier cancellation
    does not count, so that clean-up code can still reach Redis.
    """
    task = asyncio.current_task()
    assert task is not None
    earlier = task.cancelling()
    try:
        return await call
    finally:
        if task.cancelling() > earlier:
            raise asyncio.CancelledError


async def end_tasks(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel the tasks until they end, since redis-py may swallow a cancellation and go on to block."""
    pending = {task for task in tasks if task}
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=0.1)


class SingleFlight:
    """Callers that arrive while `function` runs share that run. The owner ends `task` when it closes."""

    def __init__(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._function = function
        self.task: asyncio.Task[None] | None = None

    async def __call__(self) -> None:
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._function())
            # The task may fail after all its callers have gone, and asyncio logs an exception that is unread.
            self.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        (task,), _ = await asyncio.wait([self.task])
        if task.cancelled():
            raise TailraceError("the client is closed")
        task.result()
