"""A Redis in which workers share KV blocks. It must be a server apart from the queue's."""

import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import redis as blocking_api
from redis.exceptions import NoPermissionError, ResponseError

from tailrace.redis_io.connection import REDIS_ERRORS, explain, is_from_replica, is_transient, new_client
from tailrace.redis_io.url import parse_url, redact
from tailrace.wire.errors import RedisFullError, TailraceError

TIMEOUT_SECONDS = 3.0
_READ_BYTES = 2**20


class RedisTransport:
    """Blocking calls for the engine's threads. They connect on first use, and raise `TailraceError`."""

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
    """Raises `TailraceError` for an unusable store. Returns a warning if it is down or has no limit."""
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

    redis-py's `CLIENT SETINFO` stays on, though it may be refused. Without some first exchange, the pool
    takes a new connection's TLS session tickets for an unexpected reply.
    """
    timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    return new_client(blocking_api, url, timeouts | {"socket_read_size": _READ_BYTES}, TIMEOUT_SECONDS)
