"""Looks a request up for an operator: by its state, or among the entries that no worker has seen."""

from typing import Any

from tailrace.keys import CONSUMER_GROUP, QueueKeys
from tailrace.redis_io.streams import last_delivered_id, scan_entries

# An entry may be large, and only its id is wanted.
UNINDEXED_PAGE = 32


async def read_state(redis: Any, keys: QueueKeys, request_id: str) -> dict[str, str]:
    if await redis.type(keys.state(request_id)) != b"hash":
        return {}
    state = await redis.hgetall(keys.state(request_id))
    return {name.decode(errors="replace"): value.decode(errors="replace") for name, value in state.items()}


async def unindexed_place(redis: Any, keys: QueueKeys, request_id: str) -> int | None:
    after = await last_delivered_id(redis, keys.requests, CONSUMER_GROUP)
    ahead = int(await redis.zcard(keys.waiting))
    async for entry_id, fields in scan_entries(redis, keys.requests, after=after, page=UNINDEXED_PAGE):
        if fields.get(b"id", entry_id) == request_id.encode():
            return ahead
        ahead += 1
    return None
