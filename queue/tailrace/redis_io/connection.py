"""Connect to Redis with one policy, whatever the topology and whatever options the URL carries.

- Replies are RESP2 and bytes, so each command has one reply shape.
- redis-py never resends a command. The caller knows which are safe to repeat: see `is_transient`.
- A large command is written in slices, and the socket timeout is for each slice.
- No connection stays on a replica, so a failover behind one address is an outage like any other.
- The pool has no limit of its own, so a caller bounds how many commands it has in flight.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import structlog
from redis import asyncio as asyncio_api
from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import MasterDownError, ReadOnlyError, ResponseError

from tailrace.redis_io.url import parse_url, redact
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RedisAccessError, RedisFullError, TailraceError

CONNECT_TIMEOUT_SECONDS = 5.0
SOCKET_TIMEOUT_SECONDS = 10.0
# BLOCK does not extend the socket timeout, so every blocking read must stay well under it.
LONGEST_BLOCK_MS = 2000
SLICE_BYTES = 2**20
# A replica serves reads without complaint, however far behind it is, so a reader has to ask for the role.
_ROLE_FRESH_SECONDS = 1.0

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
_TRANSIENT_REPLIES = ("BUSY ", "UNBLOCKED", "NOREPLICAS", "MASTERDOWN")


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
    options = {
        "socket_timeout": SOCKET_TIMEOUT_SECONDS,
        "socket_connect_timeout": CONNECT_TIMEOUT_SECONDS,
        "max_connections": 2**31,
        "driver_info": None,  # no CLIENT SETINFO, which every ACL would have to allow
    }
    # A silent sentinel must not hold up asking the next one.
    client = new_client(asyncio_api, url, options, 1.0, connection_pool_class=_SentinelOwningPool)
    if isinstance(client, RedisCluster):  # A Cluster client follows a failover by itself, through MOVED.
        for_new_nodes = client.get_connection_kwargs()
        for_new_nodes["connection_class"] = with_sliced_writes(for_new_nodes["connection_class"])
        for node in client.startup_nodes:
            node.connection_class = with_sliced_writes(node.connection_class)
    else:
        pool = client.connection_pool
        pool.connection_class = with_sliced_writes(_on_primary_only(pool.connection_class))
    return cast(Redis, client)


def new_client(
    api: Any, url: str, options: dict[str, Any], sentinel_seconds: float, **for_master: Any
) -> Any:
    """The client for the URL's topology. `api` is the module `redis` or `redis.asyncio`."""
    address = parse_url(url)
    options = {"protocol": 2, "retry": api.retry.Retry(NoBackoff(), 0), **options, **address.tls}
    server = options | address.server
    if address.topology == "unix":
        return api.Redis(unix_socket_path=address.socket_path, **server)
    if address.topology == "cluster":
        nodes = [api.cluster.ClusterNode(host, port) for host, port in address.hosts]
        return api.RedisCluster(startup_nodes=nodes, require_full_coverage=False, **server)
    if address.topology == "sentinel":
        timeouts = {"socket_timeout": sentinel_seconds, "socket_connect_timeout": sentinel_seconds}
        sentinels = api.Sentinel(
            address.hosts, sentinel_kwargs=options | address.sentinel | timeouts, **server
        )
        return sentinels.master_for(address.service, **for_master)
    host, port = address.hosts[0]
    return api.Redis(host=host, port=port, **server)


async def dedicated_connection(redis: Any, key: str) -> Any:
    """An open connection outside the pool, to the primary that has `key`."""
    if isinstance(redis, RedisCluster):
        await redis.initialize()
        node: Any = redis.get_node_from_key(key)
        connection = node.connection_class(**node.connection_kwargs)
    else:
        connection = redis.connection_pool.make_connection()
    await connection.connect()  # Only this asks a sentinel for the address. A first command would not.
    return connection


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


def is_transient(error: BaseException) -> bool:
    """Whether waiting may cure `error`. If so, the command may or may not have run."""
    if _is_refusal(error):
        return False
    if isinstance(error, _OUTAGES):
        return True
    return isinstance(error, exceptions.ResponseError) and str(error).startswith(_TRANSIENT_REPLIES)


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


@contextmanager
def explaining_errors(url: str) -> Iterator[None]:
    try:
        yield
    except REDIS_ERRORS as error:
        raise explain(error, url) from None


def _is_refusal(error: BaseException) -> bool:
    """Cluster discovery wraps the error of the last node that it tried."""
    return isinstance(error, _REFUSALS) or isinstance(error.__cause__, _REFUSALS)


def _on_primary_only(connection_class: Any) -> Any:
    """A failover behind one address (a DNS name, a Service, a proxy) leaves connections on the old primary.

    Only a new connection follows the address, so a connection that finds itself on a replica is closed.
    """

    class PrimaryConnection(connection_class):  # type: ignore[misc]
        _role_stale_at = 0.0

        async def disconnect(self, *arguments: Any, **keywords: Any) -> None:
            self._role_stale_at = 0.0
            await super().disconnect(*arguments, **keywords)

        async def check_health(self) -> None:
            """redis-py calls this before it sends a command or a pipeline."""
            if time.monotonic() < self._role_stale_at:
                return
            if await self._role() == b"replica":
                await self.disconnect()
                raise ReadOnlyError("the server is a replica, and Tailrace needs the primary")
            self._role_stale_at = time.monotonic() + _ROLE_FRESH_SECONDS

        async def read_response(self, *arguments: Any, **keywords: Any) -> Any:
            try:
                return await super().read_response(*arguments, **keywords)
            except ResponseError as error:
                if is_from_replica(error):
                    self.mark_for_reconnect()  # takes effect once the rest of a pipeline has been read
                raise

        async def _role(self) -> bytes | None:
            """No ACL can forbid HELLO, unlike ROLE and INFO, but a proxy may not know the command."""
            await self.send_command("HELLO", check_health=False)
            try:
                reply: list[bytes] = await self.read_response()
            except ResponseError:
                return None
            return dict(zip(reply[::2], reply[1::2], strict=True)).get(b"role")

    return PrimaryConnection


def is_from_replica(error: BaseException) -> bool:
    """A primary that is demoted ends each blocking read with UNBLOCKED."""
    return isinstance(error, ReadOnlyError | MasterDownError) or str(error).startswith("UNBLOCKED")


def with_sliced_writes(connection_class: Any) -> Any:
    """redis-py hands a whole command or pipeline to the transport at once, and copies it up to three times.

    One socket timeout then covers all of it, so on a slow link a large tensor would never arrive.
    """

    class SlicingConnection(connection_class):  # type: ignore[misc]
        async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
            if not isinstance(command, list) or sum(map(len, command)) <= SLICE_BYTES:
                await super().send_packed_command(command, check_health)
                return
            for number, parts in enumerate(_slices(command)):
                # redis-py would connect again, and Redis would read the rest of the data as commands.
                if number and not self.is_connected:
                    raise exceptions.ConnectionError("the connection was closed in the middle of a command")
                await super().send_packed_command(parts, check_health and not number)

    return SlicingConnection


def _slices(parts: Iterable[bytes | memoryview]) -> Iterator[list[memoryview]]:
    views: list[memoryview] = []
    room = SLICE_BYTES
    for part in (memoryview(whole) for whole in parts):
        while part:
            views.append(part[:room])
            part, room = part[room:], room - len(views[-1])
            if not room:
                yield views
                views, room = [], SLICE_BYTES
    if views:
        yield views


async def refuse_eviction(redis: Any, url: str) -> None:
    """Raises `TailraceError` if a primary can evict. Managed services disable CONFIG, so INFO is read."""
    for memory in await _memory_sections(redis):
        policy = memory.get("maxmemory_policy")
        if policy == "noeviction":
            continue
        # With no memory limit nothing is evicted, until someone sets one.
        if policy is None or memory.get("maxmemory") == 0:
            structlog.get_logger().warning(
                "redis may evict requests; set maxmemory-policy to noeviction", policy=policy or "unknown"
            )
            continue
        raise TailraceError(
            f"Redis at {redact(url)} has maxmemory-policy {policy}, so it would evict requests and results "
            "when it is full: set maxmemory-policy to noeviction, in redis.conf or at your provider"
        )


async def _memory_sections(redis: Any) -> list[dict[str, Any]]:
    """A section is empty if its server will not tell. A Cluster's node that is down has none."""

    async def ask(**target: Any) -> dict[str, Any]:
        try:
            return dict(await redis.info("memory", **target))
        except ResponseError as error:
            if is_transient(error):
                raise
            return {}

    if not isinstance(redis, RedisCluster):
        return [await ask()]
    await redis.initialize()
    asked = (ask(target_nodes=node) for node in redis.get_primaries())
    replies = await asyncio.gather(*asked, return_exceptions=True)
    for reply in replies:
        if isinstance(reply, BaseException) and not is_transient(reply):
            raise reply
    return [reply for reply in replies if isinstance(reply, dict)]
