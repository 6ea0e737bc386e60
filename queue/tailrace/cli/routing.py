"""`tailrace alias`, `shards` and `weight`: the settings that route and order a queue's requests."""

import asyncio
import json as json_format
import sys
from typing import Annotated, Any

from cyclopts import App, Parameter

from tailrace.cli.options import (
    DEFAULT_QUEUE_OPTIONS,
    JsonSwitch,
    Namespace,
    QueueOptions,
    RedisUrl,
    Switch,
    connected,
)
from tailrace.control.status import shard_statuses, total_status
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, QueueKeys
from tailrace.redis_io.url import DEFAULT_URL
from tailrace.routing.aliases import point_alias
from tailrace.routing.routes import Route, logical_names, read_alias, read_route
from tailrace.routing.shards import ensure_shards
from tailrace.routing.weights import DEFAULT_WEIGHT, read_weights, set_weight
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

_DRAIN_POLL_SECONDS = 0.2

AliasName = Annotated[str, Parameter(help="The name that producers use.")]

alias = App(name="alias", help="Point a name at a queue; list, show and remove aliases.")


@alias.command(name="set")
async def set_alias(
    alias: AliasName,
    target: str,
    /,
    *,
    drain: Switch = False,
    redis: RedisUrl = DEFAULT_URL,
    namespace: Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Point a name at a queue. When it returns, new requests go there.

    Parameters
    ----------
    target
        The queue.
    drain
        Then wait until the queues that the alias has left are empty.
    """
    keys = QueueKeys(namespace, alias)

    async with connected(redis) as connection:
        await point_alias(connection, keys, target)
        route = await read_route(connection, keys)
        print(f"{alias} -> {target}" if route.is_alias else f"{alias} is no alias", flush=True)
        is_in_use = route.is_alias or await connection.exists(keys.requests)
        for shard, status in (await shard_statuses(connection, route.everywhere)).items():
            is_needed = status.waiting or (is_in_use and shard in route.shards)
            if is_needed and not status.workers:
                print(f"tailrace: '{shard.queue}' has no live worker, so its requests wait", file=sys.stderr)
        while drain and await _earlier_backlog(connection, route):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)


alias.default(set_alias)


@alias.command(name="list")
async def list_aliases(
    *, json: JsonSwitch = False, redis: RedisUrl = DEFAULT_URL, namespace: Namespace = DEFAULT_NAMESPACE
) -> None:
    """List the aliases and their queues."""

    async with connected(redis) as connection:
        names = await logical_names(connection, namespace)
        targets = {name: (await read_alias(connection, QueueKeys(namespace, name))).target for name in names}
    targets = {name: target for name, target in targets.items() if name != target}
    lines = "\n".join(f"{name} -> {target}" for name, target in targets.items())
    print(json_format.dumps(targets) if json else lines or "no aliases")


@alias.command
async def show(
    alias: AliasName, /, *, redis: RedisUrl = DEFAULT_URL, namespace: Namespace = DEFAULT_NAMESPACE
) -> None:
    """Show an alias's queue, and what is still in those that it has left."""

    async with connected(redis) as connection:
        route = await _existing_alias(connection, QueueKeys(namespace, alias))
        for number, queue in enumerate(route.queues):
            if not number or queue.name != alias or await connection.exists(queue.shards[0].requests):
                status = total_status((await shard_statuses(connection, queue.shards)).values())
                counts = (
                    f"{status.waiting} waiting, {status.running} running, {len(status.workers)} worker(s)"
                )
                print(f"{'earlier' if number else f'{alias} ->'} {queue.name}: {counts}")


@alias.command
async def remove(
    alias: AliasName, /, *, redis: RedisUrl = DEFAULT_URL, namespace: Namespace = DEFAULT_NAMESPACE
) -> None:
    """Let a name stand for its own queue again. What was submitted through it can still be read."""
    async with connected(redis) as connection:
        await _existing_alias(connection, QueueKeys(namespace, alias))
    await set_alias(alias, alias, redis=redis, namespace=namespace)


async def _existing_alias(redis: Any, keys: QueueKeys) -> Route:
    route = await read_route(redis, keys)
    if not route.is_alias:
        raise TailraceError(f"'{keys.queue}' is not an alias: see `tailrace alias list`")
    return route


async def _earlier_backlog(redis: Any, route: Route) -> int:
    return sum([await redis.xlen(shard.requests) for queue in route.queues[1:] for shard in queue.shards])


async def shards(
    queue: str,
    count: int | None = None,
    /,
    *,
    redis: RedisUrl = DEFAULT_URL,
    namespace: Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Print the names of a queue's shards, in order. With a count, first give it that many.

    Parameters
    ----------
    queue
        The queue.
    count
        From 1 to 64. Above 1 it cannot be changed later.
    """
    keys = QueueKeys(namespace, queue)

    async with connected(redis) as connection:
        route = await read_route(connection, keys)
        if count is not None and route.is_alias:
            raise TailraceError(f"'{queue}' is an alias: name its queue, '{route.queues[0].name}'")
        layout = route.queues[0] if count is None else await ensure_shards(connection, keys, count)
    print(*(shard.queue for shard in layout.shards), sep="\n")


async def weight(
    tenant: str | None = None,
    weight: float | None = None,
    /,
    *,
    json: JsonSwitch = False,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Show or set tenants' weights. At equal priority, tenants get tokens in proportion to them.

    Parameters
    ----------
    tenant
        '' stands for requests with no tenant. Unset lists every weight that is set.
    weight
        From 0.001 to 1000. A tenant has 1 unless it is set.
    """

    async with connected(options.redis) as redis:
        shards = (await read_route(redis, options.keys)).shards
        if tenant is not None and weight is not None:
            for shard in shards:
                await set_weight(redis, shard, tenant, weight)
        weights = await read_weights(redis, shards[0])
    if tenant is not None:
        weights = {tenant: weights.get(tenant, DEFAULT_WEIGHT)}
    lines = [f"{excerpt(name, 256) or '(no tenant)'}  {value:g}" for name, value in weights.items()]
    print(json_format.dumps(weights) if json else "\n".join(lines) or "every tenant has weight 1")
