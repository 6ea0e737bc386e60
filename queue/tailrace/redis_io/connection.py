"""Connect to Redis with one policy, whatever the topology and whatever options the URL carries.

- Replies are RESP2 and bytes, so each command has one reply shape.
- redis-py never resends a command. The caller knows which are safe to repeat: see `is_transient`.
- A large command is written in slices, and the socket timeout is for each slice.
- No connection stays on a replica, so a failover behind one address is an outage like any other.
- The pool has no limit of its own, so a caller bounds how many commands it has in flight.
"""

import random
from collections.abc import Iterable, Iterator
from typing import Any, cast

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from tailrace.errors import RedisAccessError, RedisFullError
from tailrace.redis_io.primary_only import on_primary_only
from tailrace.redis_io.sliced_writes import with_sliced_writes
from tailrace.redis_io.url import parse_url, redact
from tailrace.safe_text import excerpt

CONNECT_TIMEOUT_SECONDS = 5.0
SOCKET_TIMEOUT_SECONDS = 10.0
# BLOCK does not extend the socket timeout, so every blocking read must stay well under it.
LONGEST_BLOCK_MS = 2000
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0

Command = tuple[Any, ...]

# What a command can raise. Cluster discovery and TLS set-up raise errors that are not `RedisError`.
REDIS_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

_REFUSALS = (exceptions.AuthenticationError, exceptions.AuthorizationError, exceptions.NoPermissionError)
_OUTAGES = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.RedisClusterException,
    OSError,
)
_PASSING_REPLIES = ("BUSY ", "UNBLOCKED", "NOREPLICAS", "MASTERDOWN")


class _SentinelOwningPool(SentinelConnectionPool):
    """Closing the master's pool also closes the connections to the sentinels."""

    async def aclose(self) -> None:
        await super().aclose()
        await self.sentinel_manager.aclose()


def connect(url: str) -> Redis:
    """A client that connects on first use. Close it with `aclose`.

    A Cluster client is typed as `Redis` too: within one queue's hash slot, commands, scripts and
    pipelines without a transaction behave the same.
    """
    address = parse_url(url)
    policy: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": SOCKET_TIMEOUT_SECONDS,
        "socket_connect_timeout": CONNECT_TIMEOUT_SECONDS,
        "max_connections": 2**31,
        "driver_info": None,  # no CLIENT SETINFO, which every ACL would have to allow
        **address.tls,
    }
    if address.topology == "unix":
        return _with_own_connections(Redis(unix_socket_path=address.socket_path, **policy, **address.server))
    if address.topology == "cluster":
        nodes = [ClusterNode(host, port) for host, port in address.hosts]
        cluster = RedisCluster(startup_nodes=nodes, require_full_coverage=False, **policy, **address.server)
        for_new_nodes = cluster.get_connection_kwargs()
        for_new_nodes["connection_class"] = with_sliced_writes(for_new_nodes["connection_class"])
        for node in cluster.startup_nodes:
            node.connection_class = with_sliced_writes(node.connection_class)
        return cast(Redis, cluster)
    if address.topology == "sentinel":
        # A silent sentinel must not hold up asking the next one.
        asking = policy | address.sentinel | {"socket_timeout": 1.0, "socket_connect_timeout": 1.0}
        sentinels = Sentinel(address.hosts, sentinel_kwargs=asking, **policy, **address.server)
        return _with_own_connections(
            sentinels.master_for(address.service, connection_pool_class=_SentinelOwningPool)
        )
    host, port = address.hosts[0]
    return _with_own_connections(Redis(host=host, port=port, **policy, **address.server))


def _with_own_connections(redis: Redis) -> Redis:
    """A Cluster client is not passed here, because it follows a failover by MOVED."""
    pool = redis.connection_pool
    pool.connection_class = with_sliced_writes(on_primary_only(pool.connection_class))
    return redis


async def pipelined(redis: Any, commands: Iterable[Command]) -> list[Any]:
    """The replies of one round trip. An error stands in its reply's place, unless waiting may cure it."""
    pipeline = redis.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    # Left to raise, redis-py would quote the command, and so a prompt, ahead of the error's own words.
    replies: list[Any] = await pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception) and is_transient(reply):
            raise reply
    return replies


def retry_pauses() -> Iterator[float]:
    """Seconds to wait before each further try. Jitter keeps a fleet from coming back all at once."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        yield pause * random.uniform(0.5, 1.0)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def is_transient(error: BaseException) -> bool:
    """Whether waiting may cure `error`. If so, the command may or may not have run."""
    if _is_refusal(error):
        return False
    if isinstance(error, _OUTAGES):
        return True
    return isinstance(error, exceptions.ResponseError) and str(error).startswith(_PASSING_REPLIES)


def explain(error: BaseException, url: str) -> RedisAccessError:
    """One line, with no password, for one of `REDIS_ERRORS`."""
    where = f"Redis at {redact(url)}"
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisFullError(f"{where} is over its maxmemory: let the queue drain, or raise the limit")
    if isinstance(error, exceptions.AskError):
        return RedisAccessError(f"{where} is a Cluster node: start the URL with redis+cluster://")
    cause = str(error) or type(error).__name__
    address = parse_url(url)
    for credentials in (address.server, address.sentinel):
        if "password" in credentials:
            cause = cause.replace(credentials["password"], "***")
    cause = excerpt(cause, 300)
    if _is_refusal(error):
        return RedisAccessError(f"{where} refused access; check the user, its password and its ACL: {cause}")
    if is_transient(error):
        return RedisAccessError(f"cannot reach {where}: {cause}")
    return RedisAccessError(f"{where} answered with an error: {cause}")


def _is_refusal(error: BaseException) -> bool:
    """Cluster discovery wraps the error of the last node that it tried."""
    return isinstance(error, _REFUSALS) or isinstance(error.__cause__, _REFUSALS)
