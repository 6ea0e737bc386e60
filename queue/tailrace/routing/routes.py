"""Which queues stand behind a name: the shards of a queue, and the queues of an alias.

A shard is an ordinary queue. Redis holds the only list of them, so producers and workers cannot disagree.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar
from zlib import crc32

import msgspec

from tailrace.redis_io.connection import pipelined
from tailrace.redis_io.keys import QueueKeys, is_valid_name
from tailrace.wire.errors import TailraceError

T = TypeVar("T")

# No producer uses a route for longer than this without reading it again. `point_alias` relies on that.
FRESH_SECONDS = 0.5
# An alias remembers an earlier queue for as long as a batch keeps its results by default.
REMEMBERED_SECONDS = 7 * 24 * 3600

_LATER_SHARD = re.compile(r"(.+):shard[0-9]+-[0-9]+")


class StoredShards(msgspec.Struct, kw_only=True):
    v: Literal[1] = 1
    names: Annotated[list[str], msgspec.Meta(min_length=1)]
    was_plain: bool = False
    """Whether the queue was used before it had shards, so that any id may be on the first."""


class StoredAlias(msgspec.Struct, kw_only=True):
    v: Literal[1] = 1
    target: str
    others: dict[str, int] = {}
    """The queues that the alias has left or is about to name, each with that time in Unix seconds."""

    def recent_others(self) -> dict[str, int]:
        since = time.time() - REMEMBERED_SECONDS
        return {name: at for name, at in self.others.items() if at > since and name != self.target}


@dataclass(frozen=True)
class Layout:
    """One queue's shards. The first has the queue's own name."""

    shards: tuple[QueueKeys, ...]
    was_plain: bool = False

    @property
    def name(self) -> str:
        return self.shards[0].queue

    def shard_of(self, request_id: str) -> QueueKeys:
        return self.shards[crc32(request_id.encode()) % len(self.shards)]


@dataclass(frozen=True)
class Route:
    """New requests go to the first of `queues`. The others are those that an alias has left."""

    name: str
    queues: tuple[Layout, ...]

    @property
    def is_alias(self) -> bool:
        return self.queues[0].name != self.name

    @property
    def shards(self) -> tuple[QueueKeys, ...]:
        return self.queues[0].shards

    @property
    def everywhere(self) -> tuple[QueueKeys, ...]:
        return tuple(shard for queue in self.queues for shard in queue.shards)

    def shard_of(self, request_id: str) -> QueueKeys:
        return self.queues[0].shard_of(request_id)

    def earlier_places(self, request_id: str) -> list[QueueKeys]:
        """Where else a request with this id may have been sent."""
        places = [queue.shard_of(request_id) for queue in self.queues]
        places += (queue.shards[0] for queue in self.queues if queue.was_plain)
        return list(dict.fromkeys(places))[1:]


def later_shard_name(queue: str, number: int, suffix: int) -> str:
    return f"{queue}:shard{number}-{suffix}"


async def read_layout(redis: Any, keys: QueueKeys) -> Layout:
    """The shards of the queue with this name, even if the name is also an alias."""
    return _layout(keys, await redis.hget(keys.route, "shards"))


async def read_alias(redis: Any, keys: QueueKeys) -> StoredAlias:
    return decode_alias(keys, await redis.hget(keys.route, "alias"))


async def read_route(redis: Any, keys: QueueKeys) -> Route:
    """One round trip, or two for an alias."""
    stored_alias, own_shards = await _read_fields(redis, [(keys, "alias"), (keys, "shards")])
    alias = decode_alias(keys, stored_alias)
    queues = [QueueKeys(keys.namespace, name) for name in (alias.target, *alias.recent_others())]
    shards = [own_shards] if queues == [keys] else await _read_fields(redis, [(q, "shards") for q in queues])
    return Route(keys.queue, tuple(map(_layout, queues, shards)))


def decode_alias(keys: QueueKeys, stored: bytes | None) -> StoredAlias:
    """A name that is no alias has itself as its target."""
    return StoredAlias(target=keys.queue) if stored is None else _decode(keys, stored, StoredAlias)


def _layout(keys: QueueKeys, stored: bytes | None) -> Layout:
    if stored is None:
        return Layout((keys,))
    shards = _decode(keys, stored, StoredShards)
    return Layout(tuple(QueueKeys(keys.namespace, name) for name in shards.names), shards.was_plain)


def _decode(keys: QueueKeys, stored: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(stored, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise TailraceError(f"{keys.route} is damaged, or is of a later Tailrace: {error}") from None


async def _read_fields(redis: Any, fields: Iterable[tuple[QueueKeys, str]]) -> list[Any]:
    replies = await pipelined(redis, (("HGET", keys.route, field) for keys, field in fields))
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


async def logical_names(redis: Any, namespace: str) -> list[str]:
    """The queues and aliases, with each sharded queue once. The scan visits every key in Redis."""
    used, routed = set(), set()
    async for key in redis.scan_iter(f"{namespace}:{{*}}:r[eo][qu]*", count=1000):  # requests or route
        name = key.decode(errors="replace")[len(namespace) + 2 :].partition("}")[0]
        if is_valid_name(name):
            keys = QueueKeys(namespace, name)
            if key == keys.requests.encode():
                used.add(name)
            elif key == keys.route.encode():
                routed.add(name)
    return await _logical(redis, namespace, used, routed)


async def logical_names_among(redis: Any, namespace: str, candidates: Iterable[str]) -> list[str]:
    """Those of `logical_names` that are among the candidates, found without a scan."""
    wanted = set(filter(is_valid_name, candidates))
    first_shards = {shard[1] for shard in map(_LATER_SHARD.fullmatch, wanted) if shard}
    queues = [QueueKeys(namespace, name) for name in wanted | first_shards]
    keys = [key for queue in queues for key in (queue.requests, queue.route)]
    replies = await pipelined(redis, (("EXISTS", key) for key in keys))
    # A key that the ACL forbids gives an error, and counts as missing.
    present = {key for key, reply in zip(keys, replies, strict=True) if reply == 1}
    used = {queue.queue for queue in queues if queue.requests in present}
    routed = {queue.queue for queue in queues if queue.route in present}
    return [name for name in await _logical(redis, namespace, used, routed) if name in wanted]


async def _logical(redis: Any, namespace: str, used: set[str], routed: set[str]) -> list[str]:
    """The names in `used` have a request stream, and those in `routed` have a route."""
    names = {name for name in used if not ((shard := _LATER_SHARD.fullmatch(name)) and shard[1] in routed)}
    for name in routed - names:
        with suppress(TailraceError):  # a damaged route fails only whoever uses that name
            route = await read_route(redis, QueueKeys(namespace, name))
            if not route.is_alias and len(route.shards) == 1:  # an alias that was removed
                continue
        names.add(name)
    return sorted(names)
