"""Points a name at a queue, in two steps so that producers with an older route still find every request."""

import time
from asyncio import sleep
from typing import Any

import msgspec

from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.scripts import Script
from tailrace.routing.routes import FRESH_SECONDS, StoredAlias, decode_alias, read_alias, read_layout
from tailrace.routing.weights import copy_weights
from tailrace.wire.errors import TailraceError

_SWAP_ALIAS = Script("routing/swap_alias.lua")


async def point_alias(redis: Any, keys: QueueKeys, target: str) -> None:
    """On return, every producer submits to `target`. Pointing an alias at its own name removes it."""
    beyond = (await read_alias(redis, QueueKeys(keys.namespace, target))).target
    if target not in (keys.queue, beyond):
        raise TailraceError(f"'{target}' is itself an alias: name its queue, '{beyond}'")
    stored = await redis.hget(keys.route, "alias")
    before = decode_alias(keys, stored)
    if before.target == target:
        return

    async def write(current: str, other: str) -> None:
        nonlocal stored
        alias = StoredAlias(target=current, others=before.others | {other: int(time.time())})
        alias.others = alias.recent_others()
        wanted = msgspec.json.encode(alias)
        if not await redis.execute_command(*_SWAP_ALIAS.command(keys, expected=stored or "", wanted=wanted)):
            raise TailraceError(f"another command changed the alias '{keys.queue}' meanwhile: try again")
        stored = wanted
        await sleep(FRESH_SECONDS)

    shards = (await read_layout(redis, QueueKeys(keys.namespace, target))).shards
    await copy_weights(redis, QueueKeys(keys.namespace, before.target), shards)
    # All producers look for ids in the new queue before any of them submits to it.
    await write(before.target, target)
    await write(target, before.target)
