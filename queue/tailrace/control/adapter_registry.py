"""The adapters that control calls have loaded. They belong to the queue, and outlive its workers."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec

from tailrace.control.status import WorkerInfo
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys, is_valid_name
from tailrace.redis_io.retry import Retrying
from tailrace.wire.adapters import AdapterRecord

_MAX_CONNECTIONS = 8


class AdapterRegistry:
    """A worker's access to the records. Each call retries through an outage until it is cancelled."""

    def __init__(self, url: str, keys: QueueKeys) -> None:
        self._redis: Any = connect(url)
        self._retrying, self._key = Retrying(url), keys.adapters
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def close(self) -> None:
        await self._redis.aclose()

    async def get(self, name: str) -> AdapterRecord | None:
        stored = await self._run(self._redis.hget, name) if is_valid_name(name) else None
        return next(iter(_readable([stored] if stored else [])), None)

    async def all(self) -> list[AdapterRecord]:
        return _readable((await self._run(self._redis.hgetall)).values())

    async def put(self, record: AdapterRecord) -> None:
        await self._run(self._redis.hset, record.name, msgspec.json.encode(record))

    async def remove(self, name: str) -> None:
        await self._run(self._redis.hdel, name)

    async def _run(self, command: Any, *arguments: str | bytes) -> Any:
        async with self._connections:
            return await self._retrying(command, self._key, *arguments)


async def adapter_names(redis: Any, keys: QueueKeys, workers: Iterable[WorkerInfo]) -> list[str]:
    """The adapters that a request may name. Needs only a producer's ACL, and the first shard's `keys`."""
    loaded = _readable(await redis.hvals(keys.adapters))
    return sorted({record.name for record in loaded}.union(*(worker.adapters for worker in workers)))


def _readable(values: Iterable[bytes]) -> list[AdapterRecord]:
    """A damaged record, or one of a later version, leaves its name unknown and harms no other."""
    records = []
    for value in values:
        try:
            record = msgspec.json.decode(value, type=AdapterRecord)
        except (msgspec.DecodeError, UnicodeError):
            continue
        if record.v == 1 and is_valid_name(record.name):
            records.append(record)
    return records
