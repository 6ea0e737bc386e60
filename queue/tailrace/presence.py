"""Which workers are alive on a queue, by Redis's clock."""

from collections.abc import Iterable
from typing import cast

import msgspec
from redis.asyncio import Redis

from tailrace.keys import QueueKeys


class WorkerInfo(msgspec.Struct, kw_only=True):
    """What a worker last said about itself. It says so about once a second."""

    v: int = 1
    name: str
    model: str
    revision: str
    device: str = ""
    running: int = 0
    max_seqs: int = 0
    draining: bool = False
    url: str = ""
    """Where it serves /healthz, /readyz and /metrics. Empty if it does not."""
    kv_cache_usage: float = 0.0
    tokens_per_second: float = 0.0
    instance: str = ""
    """Random for each process. It names the worker's inbox for control calls."""
    paused: bool = False
    adapters: list[str] = []
    """Those named at its start. Any that calls have loaded belong to the queue."""
    digest: str = ""
    """Only in the stored record: the part of a folder's revision after the plus sign."""


def encode_worker(worker: WorkerInfo) -> bytes:
    """The digest has a field of its own, so that a record without one can match on the rest."""
    revision, _, digest = worker.revision.partition("+")
    return msgspec.json.encode(msgspec.structs.replace(worker, revision=revision, digest=digest))


def decode_worker(record: bytes) -> WorkerInfo:
    worker = msgspec.json.decode(record, type=WorkerInfo)
    if worker.digest:
        worker.revision, worker.digest = f"{worker.revision}+{worker.digest}", ""
    return worker


async def live_workers(redis: Redis, keys: QueueKeys) -> list[WorkerInfo]:
    """A worker that was killed stays in this list for one lease."""
    return await workers_alive_at(redis, keys, await now_ms(redis))


async def workers_alive_at(redis: Redis, keys: QueueKeys, now: int) -> list[WorkerInfo]:
    records = (record.partition(b" ") for record in cast(list[bytes], await redis.hvals(keys.workers)))
    workers = [decode_worker(info) for lapses_at, _, info in records if int(lapses_at) > now]
    return sorted(workers, key=lambda worker: worker.name)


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
