"""A Redis in which workers share KV blocks. It is never the queue's: see docs/configuration.md."""

import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from redis import Redis, RedisCluster, ResponseError, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from tailrace.errors import RedisFullError, TailraceError
from tailrace.redis_io.connection import REDIS_ERRORS, explain, is_transient
from tailrace.redis_io.primary_only import is_from_replica
from tailrace.redis_io.url import parse_url, redact

TIMEOUT_SECONDS = 3.0
_READ_BYTES = 2**20


class RedisTransport:
    """Blocking calls for the engine's threads, which raise `TailraceError`. It connects on first use."""

    def __init__(self, url: str, namespace: str, queue: str, ttl_seconds: int) -> None:
        self._url, self._ttl_seconds = url, ttl_seconds
        self._prefix = f"{namespace}:kv:{queue}:"  # no braces, so that blocks spread over a Cluster
        self._redis: Any = None

    def touch(self, keys: list[bytes]) -> list[bool]:
        return [bool(found) for found in self._run(("EXPIRE", key, self._ttl_seconds) for key in keys)]

    def get(self, keys: list[bytes], most_bytes: int) -> list[bytes]:
        return self._run(("GETRANGE", key, 0, most_bytes - 1) for key in keys)

    def put(self, values: dict[bytes, bytes]) -> None:
        self._run(("SET", key, value, "EX", self._ttl_seconds) for key, value in values.items())

    def delete(self, keys: list[bytes]) -> None:
        self._run(("UNLINK", key) for key in keys)

    def _run(self, commands: Iterable[Sequence[Any]]) -> list[Any]:
        """A key of another type reads as empty."""
        try:
            redis = self._redis = self._redis or _connect(self._url)
            with redis.pipeline(transaction=False) as pipeline:
                for name, key, *arguments in commands:
                    pipeline.execute_command(name, self._prefix + key.hex(), *arguments)
                replies = pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE"):
                    raise reply
        except REDIS_ERRORS as error:
            if is_from_replica(error):
                self._redis = None  # Only new connections follow the address to the new primary.
            if isinstance(explained := explain(error, self._url), RedisFullError):
                raise RedisFullError(
                    f"Redis at {redact(self._url)} is full: set its maxmemory-policy to allkeys-lru"
                ) from error
            raise explained from error
        return [b"" if isinstance(reply, ResponseError) else reply for reply in replies]


def check_store(url: str, queue_url: str) -> str | None:
    """Raises `TailraceError` for a store that will never do. Returns a warning about one that may."""
    apart = (
        f"--kv-redis names the queue's own Redis, {redact(url)}: KV blocks would crowd out requests and hold "
        "up their leases, so start another server for them"
    )
    if _addresses(url) & _addresses(queue_url):
        raise TailraceError(apart)
    try:
        servers = _describe_servers(url)
    except REDIS_ERRORS as error:
        if is_transient(error):
            return str(explain(error, url))
        raise explain(error, url) from error
    with suppress(*REDIS_ERRORS):
        if servers and servers.keys() & _describe_servers(queue_url).keys():
            raise TailraceError(apart)
    if any(not info.get("maxmemory") for info in servers.values()):
        return f"Redis at {redact(url)} has no maxmemory, so only expiry bounds it"
    return None


def _addresses(url: str) -> set[object]:
    """Where a URL leads, whatever the database. Sentinels may watch several masters."""
    address = parse_url(url)
    found: set[object] = {Path(address.socket_path).resolve()} if address.socket_path else set()
    for host, port in address.hosts:
        found.add((host, port, address.service))
        with suppress(OSError):
            found |= {(entry[4][0], port, address.service) for entry in socket.getaddrinfo(host, port)}
    return found


def _describe_servers(url: str) -> dict[str, dict[str, Any]]:
    """`INFO` by run ID, which is the same by any route. Empty if an ACL forbids that command."""
    with _connect(url) as redis:
        try:
            if parse_url(url).topology == "cluster":
                infos = [redis.info(target_nodes=node) for node in redis.get_primaries()]
            else:
                infos = [redis.info()]
        except NoPermissionError:
            return {}
    return {info["run_id"]: info for info in infos if "run_id" in info}


def _connect(url: str) -> Any:
    """A blocking client, because an asyncio one reads in small pieces and takes the GIL for each.

    It keeps redis-py's `CLIENT SETINFO`, which may be refused. Without some first exchange, the pool takes a
    new connection's TLS session tickets for a stray reply.
    """
    address = parse_url(url)
    options: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        **address.tls,
    }
    server: dict[str, Any] = options | address.server | {"socket_read_size": _READ_BYTES}
    if address.topology == "unix":
        return Redis(unix_socket_path=address.socket_path, **server)
    if address.topology == "cluster":
        nodes = [ClusterNode(host, port) for host, port in address.hosts]  # type: ignore[no-untyped-call]
        return RedisCluster(startup_nodes=nodes, require_full_coverage=False, **server)
    if address.topology == "sentinel":
        sentinels = Sentinel(address.hosts, sentinel_kwargs=options | address.sentinel, **server)
        return sentinels.master_for(address.service)
    return Redis(*address.hosts[0], **server)
