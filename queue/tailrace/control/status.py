"""Which workers are alive on a queue, and how much work it holds. All times are by Redis's clock."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from tailrace.redis_io.keys import QueueKeys, arrival_ms_of
from tailrace.redis_io.streams import first_unindexed_ms

# Finding the oldest request costs a round trip for each priority in use.
_MAX_PRIORITIES = 32
_RECORD_VERSION = 1


class _Versioned(msgspec.Struct):
    v: int = _RECORD_VERSION


class WorkerInfo(msgspec.Struct, kw_only=True):
    """A worker's heartbeat record, which it writes about once a second."""

    v: int = _RECORD_VERSION
    name: str
    model: str
    revision: str
    device: str = ""
    running: int = 0
    max_seqs: int = 0
    draining: bool = False
    url: str = ""  # where the worker serves /healthz, /readyz and /metrics, if it does
    kv_cache_usage: float = 0.0
    tokens_per_second: float = 0.0
    instance: str = ""  # random for each process; names the worker's inbox for control calls
    paused: bool = False
    adapters: list[str] = []  # only the adapters given at start; ones that calls load belong to the queue
    # A worker of an earlier release states none of these three.
    max_model_len: int = 0
    implementation: str = ""  # whose layers run the model: "tailrace" or "transformers"
    same_bytes: bool | None = None  # whether a request that moves to a worker like this one keeps its output
    digest: str = ""  # only in the stored record: the part of a folder's revision after the plus sign


def decode_worker(record: bytes) -> WorkerInfo | None:
    """None for a record of a later version."""
    if msgspec.json.decode(record, type=_Versioned).v > _RECORD_VERSION:
        return None
    worker = msgspec.json.decode(record, type=WorkerInfo)
    if worker.digest:
        worker.revision, worker.digest = f"{worker.revision}+{worker.digest}", ""
    return worker


async def live_workers(redis: Any, *shards: QueueKeys) -> list[WorkerInfo]:
    """A worker is listed once for each of `shards` that it serves, and for one lease after a kill."""
    now = await now_ms(redis)
    records = [record.partition(b" ") for shard in shards for record in await redis.hvals(shard.workers)]
    workers = [decode_worker(info) for expires_at, _, info in records if int(expires_at) > now]
    return sorted(filter(None, workers), key=lambda worker: worker.name)


def each_worker_once(by_shard: Iterable[list[WorkerInfo]]) -> list[WorkerInfo]:
    """A worker is listed on every shard that it serves."""
    found: list[WorkerInfo] = []
    for workers in by_shard:
        listed = {worker.name for worker in found}
        found += [worker for worker in workers if worker.name not in listed]
    return sorted(found, key=lambda worker: worker.name)


async def now_ms(redis: Redis) -> int:
    seconds, microseconds = await redis.time()
    return int(seconds) * 1000 + int(microseconds) // 1000


class QueueStatus(msgspec.Struct, kw_only=True):
    waiting: int
    running: int
    dead: int
    workers: list[WorkerInfo]


class QueueDepth(NamedTuple):
    waiting: int
    running: int
    dead: int
    oldest_wait_seconds: float


async def queue_status(redis: Any, keys: QueueKeys) -> QueueStatus:
    waiting, running, dead = await _count_requests(redis, keys, await now_ms(redis))
    return QueueStatus(waiting=waiting, running=running, dead=dead, workers=await live_workers(redis, keys))


async def shard_statuses(redis: Any, shards: Iterable[QueueKeys]) -> dict[QueueKeys, QueueStatus]:
    return {shard: await queue_status(redis, shard) for shard in shards}


def total_status(statuses: Iterable[QueueStatus]) -> QueueStatus:
    statuses = list(statuses)
    return QueueStatus(
        waiting=sum(status.waiting for status in statuses),
        running=sum(status.running for status in statuses),
        dead=sum(status.dead for status in statuses),
        workers=each_worker_once(status.workers for status in statuses),
    )


async def queue_depth(redis: Any, keys: QueueKeys) -> QueueDepth:
    """Uses only commands that a worker's ACL allows."""
    now = await now_ms(redis)
    waiting, running, dead = await _count_requests(redis, keys, now)
    oldest_ms = now
    if waiting:
        expired = await redis.zrangebyscore(keys.leases, "-inf", f"({now}")
        heads = [ticket for key in (keys.waiting, keys.quarantine) for ticket in await _heads(redis, key)]
        arrivals = [arrival_ms_of(ticket) for ticket in (*expired, *heads)]
        # Any indexed request is older than every unindexed one.
        oldest_ms = min(now, *arrivals or [await first_unindexed_ms(redis, keys) or now])
    return QueueDepth(waiting, running, dead, (now - oldest_ms) / 1000)


async def _count_requests(redis: Any, keys: QueueKeys, now: int) -> tuple[int, int, int]:
    """Waiting, running and dead. A request whose lease has expired is waiting, even with no worker left.

    The backlog comes from the stream's length, because a group's `lag` turns nil after deletes.
    """
    running = await redis.zcount(keys.leases, now, "+inf")
    return max(0, await redis.xlen(keys.requests) - running), running, await redis.xlen(keys.dead)


async def _heads(redis: Any, key: str) -> list[bytes]:
    """The oldest ticket of each priority, from the least urgent, which is the likeliest to be starved."""
    heads: list[bytes] = []
    below = "+inf"
    while len(heads) < _MAX_PRIORITIES:
        found = await redis.zrange(
            key, below, "-inf", desc=True, byscore=True, offset=0, num=1, withscores=True
        )
        if not found:
            break
        priority = int(found[0][1])
        heads += await redis.zrangebyscore(key, priority, priority, start=0, num=1)
        below = f"({priority}"
    return heads
