"""Keep the record of a durable stream for as long as one of its requests waits or runs.

The record's client and gateway may both be gone, so every gateway looks after every record. A record
always has an expiry, so none is left behind.
"""

import asyncio

import msgspec
import structlog

from tailrace.errors import TailraceError
from tailrace.gateway.answer import request_ids
from tailrace.gateway.durable import Record, Records, decode_record
from tailrace.gateway.queues import Queue, Queues
from tailrace.keys import CONSUMER_GROUP, QueueKeys
from tailrace.producer.link import Link
from tailrace.redis_io.streams import last_delivered_id
from tailrace.routes import read_route

log = structlog.get_logger()

_PERIOD_SECONDS = 3600
# A request is added to its queue within this time of its record's `created`, by any clock.
_SUBMISSION_SECONDS = 3600


async def keep_renewing(queues: Queues, records: Records) -> None:
    while True:
        try:
            await _renew_all(queues, records)
        except TailraceError as error:
            log.warning("durable_streams_not_renewed", cause=str(error))
        await asyncio.sleep(_PERIOD_SECONDS)


async def _renew_all(queues: Queues, records: Records) -> None:
    link = queues.link
    by_prefix = {queue.keys.durable(""): queue for queue in await queues.all()}
    pattern = f"{link.keys.namespace}:{{*}}:durable:*"

    async def scan() -> set[bytes]:
        return {key async for key in link.redis.scan_iter(pattern, count=1000)}

    for key in await link.call(scan):
        prefix, colon, call_id = key.decode(errors="replace").rpartition(":")
        if queue := by_prefix.get(prefix + colon):
            try:
                await _renew(link, records, queue, call_id)
            except (TailraceError, msgspec.DecodeError) as error:
                log.warning("durable_stream_not_renewed", id=call_id, cause=str(error))


async def _renew(link: Link, records: Records, queue: Queue, call_id: str) -> None:
    (stored,) = await link.pipeline([("GET", queue.keys.durable(call_id))])
    if (record := decode_record(stored)) and await _may_be_unfinished(link, queue, call_id, record):
        await records.renew(queue, call_id)


async def _may_be_unfinished(link: Link, queue: Queue, call_id: str, record: Record) -> bool:
    """A request moves from the unseen backlog to a state, so it is looked for in that order."""
    route = await link.call(lambda: read_route(link.redis, queue.keys))
    has_backlog = any([await _has_unseen_entry(link, shard, record.created) for shard in route.everywhere])
    statuses = await link.pipeline(
        ("HGET", shard.state(id), "status")
        for id in request_ids(call_id, record.requests)
        for shard in (route.shard_of(id), *route.earlier_places(id))
    )
    link.raise_first_error(statuses)
    finished = statuses.count(b"finished")
    return finished + statuses.count(None) < len(statuses) or (has_backlog and finished < record.requests)


async def _has_unseen_entry(link: Link, shard: QueueKeys, created: int) -> bool:
    seen = await link.call(lambda: last_delivered_id(link.redis, shard.requests, CONSUMER_GROUP))
    latest = (created + _SUBMISSION_SECONDS) * 1000
    return bool(await link.call(lambda: link.redis.xrange(shard.requests, b"(" + seen, latest, count=1)))
