"""Tenants' weights in a queue's fair share. The empty name stands for requests that give no tenant."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.scripts import Script
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace.wire.requests import MAX_TEXT_BYTES

DEFAULT_WEIGHT, LEAST_WEIGHT, MOST_WEIGHT = 1.0, 0.001, 1000.0
_ADD_WEIGHTS = Script("routing/add_weights.lua")


async def set_weight(redis: Any, keys: QueueKeys, tenant: str, weight: float) -> None:
    name = tenant.encode(errors="replace")
    if len(name) > MAX_TEXT_BYTES or name.decode() != tenant:
        raise TailraceError(f"the tenant '{excerpt(name)}' must be at most {MAX_TEXT_BYTES} bytes of UTF-8")
    if not LEAST_WEIGHT <= weight <= MOST_WEIGHT:
        raise TailraceError(f"a weight must be from {LEAST_WEIGHT:g} to {MOST_WEIGHT:g}, not {weight}")
    if weight == DEFAULT_WEIGHT:
        await redis.hdel(keys.weights, name)
    else:
        await redis.hset(keys.weights, name, repr(weight))


async def read_weights(redis: Any, keys: QueueKeys) -> dict[str, float]:
    """The weights that are set. An invalid one reads as the default, as it does in the claim script."""
    stored = await redis.hgetall(keys.weights)
    return {name.decode(errors="replace"): _weight_in(text) for name, text in sorted(stored.items())}


async def copy_weights(redis: Any, source: QueueKeys, targets: Iterable[QueueKeys]) -> None:
    """A tenant that has a weight in a target already keeps it."""
    if weights := await redis.hgetall(source.weights):
        for target in targets:
            await redis.execute_command(*_ADD_WEIGHTS.command(target, items=chain(*weights.items())))


def _weight_in(text: bytes) -> float:
    try:
        weight = float(text)
    except ValueError:
        return DEFAULT_WEIGHT
    return weight if LEAST_WEIGHT <= weight <= MOST_WEIGHT else DEFAULT_WEIGHT
