"""Gives a queue its shards."""

from binascii import crc_hqx
from collections.abc import Sequence
from itertools import count
from typing import Any

import msgspec

from tailrace.redis_io.keys import QueueKeys, is_valid_name
from tailrace.redis_io.scripts import Script
from tailrace.routing.routes import Layout, StoredShards, later_shard_name, read_layout
from tailrace.routing.weights import copy_weights
from tailrace.wire.errors import TailraceError

MOST_SHARDS = 64
_SLOTS = 16384
_SET_SHARDS = Script("routing/set_shards.lua")


def shard_names(queue: str, shards: int) -> list[str]:
    """Each name hashes into its own equal part of the Cluster's slots, which spreads shards evenly."""
    names = [queue]
    width = _SLOTS / shards
    first_part = _slot(queue) // width
    for number in range(1, shards):
        middle = ((first_part + number) % shards + 0.5) * width
        candidates = (later_shard_name(queue, number, suffix) for suffix in count())
        names.append(next(name for name in candidates if abs(_slot(name) - middle) < width / 4))
    return names


async def ensure_shards(redis: Any, keys: QueueKeys, shards: int) -> Layout:
    """Raises `TailraceError` if the queue already has another number of shards."""
    if not 1 <= shards <= MOST_SHARDS:
        raise TailraceError(f"a queue has from 1 to {MOST_SHARDS} shards, not {shards}")
    names = shard_names(keys.queue, shards)
    if not all(map(is_valid_name, names)):
        raise TailraceError(f"the queue name '{keys.queue}' leaves no room for the names of its shards")
    if shards > 1 and not await store_shards(redis, keys, names, restores=False):
        raise TailraceError(
            f"queue '{keys.queue}' has live workers that know of no shards: stop them first, or shard a new "
            "queue and move to it with `tailrace alias`"
        )
    layout = await read_layout(redis, keys)
    if len(layout.shards) != shards:
        raise TailraceError(
            f"queue '{keys.queue}' has {len(layout.shards)} shards, not {shards}: to change the number, "
            "shard a new queue and move to it with `tailrace alias`"
        )
    await copy_weights(redis, keys, layout.shards[1:])
    return layout


async def store_shards(redis: Any, keys: QueueKeys, names: Sequence[str], *, restores: bool) -> bool:
    """False if live workers serve the queue without shards. `restores` overrides that, after data loss."""
    unused, used = (msgspec.json.encode(StoredShards(names=list(names), was_plain=b)) for b in (False, True))
    command = _SET_SHARDS.command(keys, for_unused_queue=unused, for_used_queue=used, restores=restores)
    return bool(await redis.execute_command(*command))


def _slot(hash_tag: str) -> int:
    return crc_hqx(hash_tag.encode(), 0) % _SLOTS
