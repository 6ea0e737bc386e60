"""A sharded queue's keys, and request IDs that land on a chosen shard."""

from zlib import crc32

from tailrace.redis_io.keys import QueueKeys

CHAT = QueueKeys(queue="chat")


def ids_on(shard, shards, count, stem="r"):
    """By the rule that docs/scaling.md gives."""
    names = (f"{stem}{number}" for number in range(100 * count))
    return [name for name in names if crc32(name.encode()) % shards == shard][:count]
