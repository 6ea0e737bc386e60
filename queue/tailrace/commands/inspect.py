"""`tailrace inspect`."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redis.exceptions import NoPermissionError

from tailrace.commands.findings import as_json, at_shard, one_line
from tailrace.commands.one_shot import on_redis
from tailrace.commands.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch
from tailrace.consumer.whereabouts import Whereabouts, locate
from tailrace.errors import TailraceError
from tailrace.keys import QueueKeys, check_request_id
from tailrace.routes import logical_names, read_route

_GATEWAY_ID = re.compile(r"(?:[a-z]+-)?([0-9a-f]{32})")


def inspect(id: str, /, *, json: Switch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """Say where a request is, in any queue: unknown, waiting, running, finished or dead, and why it failed.

    Parameters
    ----------
    id
        The request's id, or the id of a gateway's reply.
    json
        Print one JSON object for each request.
    """
    check_request_id(id)
    for shard, found in on_redis(options.redis, lambda redis: _search(redis, options.keys, id)):
        if json:
            print(as_json(found, shard, options.keys))
        else:
            print(one_line(f"{found.id}{at_shard(shard, options.keys)}: {_describe(found)}"))


async def _search(redis: Any, keys: QueueKeys, asked_id: str) -> list[tuple[QueueKeys, Whereabouts]]:
    """In the queue that was named, and then in every other of its namespace that the ACL lets it read."""
    if found := await _search_queue(redis, keys, asked_id):
        return found
    names: list[str] = []
    with suppress(NoPermissionError):
        names = await logical_names(redis, keys.namespace)
    for name in names:
        # Another queue may be closed to this user, or have a damaged route.
        with suppress(NoPermissionError, TailraceError):
            if name != keys.queue and (
                found := await _search_queue(redis, replace(keys, queue=name), asked_id)
            ):
                return found
    return [(keys, Whereabouts(id=asked_id, status="unknown", attempts=0))]


async def _search_queue(redis: Any, keys: QueueKeys, asked_id: str) -> list[tuple[QueueKeys, Whereabouts]]:
    """A gateway's call is one request with the call's id, or several with -0, -1 and so on after it."""
    if found := await _locate(redis, keys, asked_id):
        return [found]
    if not (call := _GATEWAY_ID.fullmatch(asked_id)):
        return []
    if call[1] != asked_id and (found := await _locate(redis, keys, call[1])):
        return [found]
    parts: list[tuple[QueueKeys, Whereabouts]] = []
    while found := await _locate(redis, keys, f"{call[1]}-{len(parts)}"):
        parts.append(found)
    return parts


async def _locate(redis: Any, keys: QueueKeys, request_id: str) -> tuple[QueueKeys, Whereabouts] | None:
    """The likely shards come first, but a producer may have picked any."""
    route = await read_route(redis, keys)
    likely = route.shard_of(request_id), *route.earlier_places(request_id)
    for shard in dict.fromkeys((*likely, *route.everywhere)):
        if (found := await locate(redis, shard, request_id)).status != "unknown":
            return shard, found
    return None


def _describe(found: Whereabouts) -> str:
    attempts = f"{found.attempts} attempt{'' if found.attempts == 1 else 's'}"
    match found.status:
        case "unknown":
            return "unknown: it was never submitted, or its result has expired; the workers' logs may have it"
        case "waiting" if found.needs_newer_worker:
            return f"waiting for a newer worker, {attempts}"
        case "waiting":
            return f"waiting behind {found.ahead}, {attempts}"
        case "running":
            lapsed = ", whose lease has lapsed" if found.lease_lapsed else ""
            return f"running on {found.worker}{lapsed}, {attempts}"
        case "finished":
            outcome = "" if found.outcome == "finished" else f" with {found.outcome}"
            reason = f": {found.reason}" if found.reason else ""
            return f"finished{outcome} on {found.worker}, {attempts}{reason}"
        case "dead":
            return f"dead, {attempts}: {found.reason}"
