"""The options that commands share, and the connection that they name."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from tailrace.redis_io.connection import connect, explaining_errors
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, DEFAULT_QUEUE, QueueKeys
from tailrace.redis_io.url import DEFAULT_URL

Switch = Annotated[bool, Parameter(negative="")]
JsonSwitch = Annotated[Switch, Parameter(help="Print one JSON object.")]
RedisUrl = Annotated[str, Parameter(help="URL of Redis.")]
Namespace = Annotated[str, Parameter(help="Prefix of every Redis key.")]


@Parameter(name="*", group="Queue")
@dataclass(frozen=True, kw_only=True)
class QueueOptions:
    """A command takes these as `options: QueueOptions = DEFAULT_QUEUE_OPTIONS`."""

    redis: str = DEFAULT_URL
    """URL of Redis: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://."""

    queue: str = DEFAULT_QUEUE
    """Name of the queue. A queue serves one model."""

    namespace: str = DEFAULT_NAMESPACE
    """Prefix of every Redis key."""

    @property
    def keys(self) -> QueueKeys:
        return QueueKeys(self.namespace, self.queue)


DEFAULT_QUEUE_OPTIONS = QueueOptions()


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Any]:
    """A new connection, with no retries. Any `OSError` in the block is blamed on Redis, so print after it."""
    with explaining_errors(url):
        async with aclosing(connect(url)) as redis:
            yield redis
