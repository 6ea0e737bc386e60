"""`tailrace inspect`."""

from typing import Any

from tailrace.commands.findings import as_json, at_shard, one_line
from tailrace.commands.one_shot import on_redis
from tailrace.commands.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch
from tailrace.consumer.whereabouts import Whereabouts, locate
from tailrace.keys import QueueKeys, check_request_id
from tailrace.routes import read_route


def inspect(id: str, /, *, json: Switch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """Say where a request is: unknown, waiting, running, finished or dead.

    Parameters
    ----------
    id
        The request's id.
    json
        Print one JSON object.
    """
    check_request_id(id)
    shard, found = on_redis(options.redis, lambda redis: _locate(redis, options.keys, id))
    if json:
        print(as_json(found, shard, options.keys))
    else:
        print(one_line(f"{id}{at_shard(shard, options.keys)}: {_describe(found)}"))


async def _locate(redis: Any, keys: QueueKeys, request_id: str) -> tuple[QueueKeys, Whereabouts]:
    """The likely shards come first, but a producer may have picked any."""
    route = await read_route(redis, keys)
    likely = route.shard_of(request_id), *route.earlier_places(request_id)
    for shard in dict.fromkeys((*likely, *route.everywhere)):
        if (found := await locate(redis, shard, request_id)).status != "unknown":
            return shard, found
    return keys, found


def _describe(found: Whereabouts) -> str:
    attempts = f"{found.attempts} attempt{'' if found.attempts == 1 else 's'}"
    match found.status:
        case "unknown":
            return "unknown: it was never submitted to this queue, or its result has expired"
        case "waiting" if found.needs_newer_worker:
            return f"waiting for a newer worker, {attempts}"
        case "waiting":
            return f"waiting behind {found.ahead}, {attempts}"
        case "running":
            lapsed = ", whose lease has lapsed" if found.lease_lapsed else ""
            return f"running on {found.worker}{lapsed}, {attempts}"
        case "finished":
            outcome = "" if found.outcome == "finished" else f" with {found.outcome}"
            return f"finished{outcome} on {found.worker}, {attempts}"
        case "dead":
            return f"dead, {attempts}: {found.reason}"
