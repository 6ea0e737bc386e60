"""Refuse a Redis that would evict requests and results when its memory fills."""

import asyncio
from typing import Any

import structlog
from redis.asyncio import RedisCluster
from redis.exceptions import ResponseError

from tailrace.errors import TailraceError
from tailrace.redis_io.connection import is_transient
from tailrace.redis_io.url import redact


async def refuse_eviction(redis: Any, url: str) -> None:
    """Raises `TailraceError` if a primary can evict. It asks INFO, as managed services disable CONFIG."""
    for memory in await _memory_sections(redis):
        policy = memory.get("maxmemory_policy")
        if policy == "noeviction":
            continue
        # With no memory limit nothing is evicted, until someone sets one.
        if policy is None or memory.get("maxmemory") == 0:
            structlog.get_logger().warning(
                "redis may evict requests; set maxmemory-policy to noeviction", policy=policy or "unknown"
            )
            continue
        raise TailraceError(
            f"Redis at {redact(url)} has maxmemory-policy {policy}, so it would evict requests and results "
            "when it is full: set maxmemory-policy to noeviction, in redis.conf or at your provider"
        )


async def _memory_sections(redis: Any) -> list[dict[str, Any]]:
    """A section is empty if its server will not tell. A Cluster's node that is down has none."""

    async def ask(**target: Any) -> dict[str, Any]:
        try:
            return dict(await redis.info("memory", **target))
        except ResponseError as error:
            if is_transient(error):
                raise
            return {}

    if not isinstance(redis, RedisCluster):
        return [await ask()]
    await redis.initialize()
    asked = (ask(target_nodes=node) for node in redis.get_primaries())
    replies = await asyncio.gather(*asked, return_exceptions=True)
    for reply in replies:
        if isinstance(reply, BaseException) and not is_transient(reply):
            raise reply
    return [reply for reply in replies if isinstance(reply, dict)]
