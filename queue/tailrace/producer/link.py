"""A client's way to Redis: few connections, and patience with outages."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from redis.exceptions import NoPermissionError, ReadOnlyError

from tailrace.errors import TailraceError
from tailrace.keys import QueueKeys
from tailrace.redis_io.cancellation import cancellable
from tailrace.redis_io.connection import (
    REDIS_ERRORS,
    Command,
    connect,
    explain,
    is_transient,
    pipelined,
    retry_pauses,
)
from tailrace.redis_io.eviction import refuse_eviction

COMMAND_CONNECTIONS = 8

T = TypeVar("T")


@dataclass
class _Life:
    has_answered: bool = False
    is_closed: bool = False


class Link:
    """Everything sent through it must be safe to repeat. It raises only `TailraceError`."""

    def __init__(self, url: str, keys: QueueKeys, reconnect_seconds: float) -> None:
        self.keys = keys
        self.redis: Any = connect(url)
        self._url = url
        self._reconnect_seconds = reconnect_seconds
        self._connections = asyncio.Semaphore(COMMAND_CONNECTIONS)
        self._life = _Life()

    def to(self, keys: QueueKeys) -> Self:
        """A link to another queue, which shares these connections and closes with them."""
        link = copy.copy(self)
        link.keys = keys
        return link

    async def call(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run a short operation on one of the command connections."""

        async def on_shared_connection() -> T:
            async with self._connections:
                return await operation()

        return await self.persist(on_shared_connection)

    async def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        """The replies of one round trip. An error that waiting cannot cure stands in its reply's place."""
        commands = list(commands)
        return await self.call(lambda: pipelined(self.redis, commands)) if commands else []

    def raise_first_error(self, replies: Iterable[Any]) -> None:
        for reply in replies:
            if isinstance(reply, Exception):
                raise explain(reply, self._url)

    async def persist(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Repeat `operation` through an outage. A Redis that never answered is a wrong URL, not an outage."""
        give_up: float | None = None
        pauses = retry_pauses()
        while True:
            self.check_open()
            try:
                if not self._life.has_answered:
                    await cancellable(self._greet())
                return await cancellable(operation())
            except REDIS_ERRORS as error:
                if give_up is None:
                    give_up = time.monotonic() + self._reconnect_seconds
                if not (self._life.has_answered and is_transient(error)) or time.monotonic() >= give_up:
                    raise explain(error, self._url) from error
            await asyncio.sleep(next(pauses))

    async def refuse_eviction(self) -> None:
        await self.call(lambda: refuse_eviction(self.redis, self._url))

    def check_open(self) -> None:
        if self._life.is_closed:
            raise TailraceError("the client is closed")

    def refuse_calls(self) -> None:
        self._life.is_closed = True

    async def aclose(self) -> None:
        self.refuse_calls()
        with suppress(*REDIS_ERRORS):
            await self.redis.aclose()

    async def _greet(self) -> None:
        async with self._connections:
            if not self._life.has_answered:
                # A replica has answered too: its address may be about to move to the new primary.
                with suppress(NoPermissionError, ReadOnlyError):
                    await self.redis.exists(self.keys.requests)
                self._life.has_answered = True
