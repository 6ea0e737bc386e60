"""`tailrace inspect` and `tailrace dead`: find out what became of a request, and retry it if it failed."""

import json as json_format
import re
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec
from cyclopts import App, Parameter
from redis.exceptions import NoPermissionError

from tailrace.cli.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch, connected
from tailrace.consumer.dead_letters import purge_dead, read_payload, retry_dead
from tailrace.consumer.inspection import DeadLetter, RequestStatus, locate, read_dead
from tailrace.redis_io.keys import QueueKeys, check_request_id
from tailrace.redis_io.streams import entry_order
from tailrace.routing.routes import logical_names, read_route
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

_GATEWAY_ID = re.compile(r"(?:[a-z]+-)?([0-9a-f]{32})")
_SHOWN_CHARACTERS = 2000

_Located = tuple[QueueKeys, RequestStatus]


async def inspect(id: str, /, *, json: Switch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """Say where a request is, in any queue: unknown, waiting, running, finished or dead, and why it failed.

    Parameters
    ----------
    id
        The request's id, or the id of a gateway's reply.
    json
        Print one JSON object for each request.
    """
    check_request_id(id)
    async with connected(options.redis) as redis:
        located = await _search(redis, options.keys, id)
    for shard, found in located:
        if json:
            _print_json(found, shard, options.keys)
        else:
            _print_line(f"{found.id}{_at_shard(shard, options.keys)}: {_describe(found)}")


async def _search(redis: Any, keys: QueueKeys, asked_id: str) -> list[_Located]:
    """Search the named queue, and then every other queue of the namespace that the ACL allows."""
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
    return [(keys, RequestStatus(id=asked_id, status="unknown", attempts=0))]


async def _search_queue(redis: Any, keys: QueueKeys, asked_id: str) -> list[_Located]:
    """A gateway's call is one request with the call's id, or several with -0, -1 and so on after it."""
    if found := await _locate(redis, keys, asked_id):
        return [found]
    if not (call := _GATEWAY_ID.fullmatch(asked_id)):
        return []
    if call[1] != asked_id and (found := await _locate(redis, keys, call[1])):
        return [found]
    parts: list[_Located] = []
    while found := await _locate(redis, keys, f"{call[1]}-{len(parts)}"):
        parts.append(found)
    return parts


async def _locate(redis: Any, keys: QueueKeys, request_id: str) -> _Located | None:
    """The likely shards come first, but a producer may have picked any."""
    route = await read_route(redis, keys)
    likely = route.shard_of(request_id), *route.earlier_places(request_id)
    for shard in dict.fromkeys((*likely, *route.everywhere)):
        if (found := await locate(redis, shard, request_id)).status != "unknown":
            return shard, found
    return None


def _describe(found: RequestStatus) -> str:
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


dead = App(name="dead", help="List, show, retry and purge what could not be served.")
_DEAD_ID = Parameter(help="The request's id, or the stream ID that `list` shows.")


class _Dead(NamedTuple):
    shard: QueueKeys
    letter: DeadLetter
    stream_id: str  # with the shard's name, as `list` shows it

    @property
    def label(self) -> str:
        return f"{self.stream_id}  {self.letter.id or '-'}"


@dead.command(name="list")
async def list_dead(*, json: Switch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """List the dead entries, oldest first: stream ID, request id and reason.

    Parameters
    ----------
    json
        Print one JSON object for each.
    """
    async with connected(options.redis) as redis:
        entries = await _select_dead(redis, options.keys)
    for entry in entries:
        if json:
            _print_json(entry.letter, entry.shard, options.keys)
        else:
            _print_line(f"{entry.label}  {entry.letter.reason}")
    if not entries and not json:
        print("no dead entries")


dead.default(list_dead)


@dead.command
async def show(id: Annotated[str, _DEAD_ID], /, *, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """Show why an entry is dead, and its fields."""

    async with connected(options.redis) as redis:
        [entry] = await _select_dead(redis, options.keys, id)
        fields = await read_payload(redis, entry.shard, entry.letter)
    _print_line(f"{entry.label}  {entry.letter.reason}")
    if fields is None:
        _print_line(f"  the payload is not kept; it began: {entry.letter.excerpt}")
    for name, value in (fields or {}).items():
        _print_line(f"  {excerpt(name)} ({len(value)} bytes): {_readable(name, value)}")


@dead.command
async def retry(
    id: Annotated[str | None, _DEAD_ID] = None,
    /,
    *,
    all: Switch = False,
    new_id: str | None = None,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Submit a dead entry again under a new id, without its deadline, and print that id.

    Parameters
    ----------
    all
        Retry every entry that can be, and print each one's stream ID, old id and new id.
    new_id
        The default is a random one.
    """
    _check_id_or_all(id, all)
    if new_id is not None:
        if all:
            raise TailraceError("--new-id names one request, so it cannot go with --all")
        check_request_id(new_id)
    async with connected(options.redis) as redis:
        entries = await _select_dead(redis, options.keys, id)
        if all:
            return await _retry_all(redis, options.keys, entries)
        new_id = await _retry(redis, options.keys, entries[0], new_id)
    print(new_id)


@dead.command
async def purge(
    id: Annotated[str | None, _DEAD_ID] = None,
    /,
    *,
    all: Switch = False,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Delete a dead entry for good, with its payload and its blobs.

    Parameters
    ----------
    all
        Purge every entry.
    """
    _check_id_or_all(id, all)

    async with connected(options.redis) as redis:
        entries = await _select_dead(redis, options.keys, id)
        for entry in entries:
            await purge_dead(redis, entry.shard, entry.letter)
    print(f"purged {len(entries)} dead {'entry' if len(entries) == 1 else 'entries'}")


def _check_id_or_all(id: str | None, all: bool) -> None:
    if all == (id is not None):
        raise TailraceError("give either an ID or --all")


async def _select_dead(redis: Any, keys: QueueKeys, name: str | None = None) -> list[_Dead]:
    """Return the dead letters of all shards, oldest first, or only the latest that has the given name."""
    entries = [
        _Dead(shard, letter, letter.dead_id + _at_shard(shard, keys))
        for shard in (await read_route(redis, keys)).everywhere
        for letter in await read_dead(redis, shard)
    ]
    entries.sort(key=lambda entry: entry_order(entry.letter.dead_id.encode()))
    if name is None:
        return entries
    if named := [entry for entry in entries if name and name in (entry.letter.id, entry.stream_id)]:
        return named[-1:]
    raise TailraceError(f"'{excerpt(name)}' is not in the dead stream: see `tailrace dead list`")


async def _retry(redis: Any, keys: QueueKeys, entry: _Dead, new_id: str | None = None) -> str:
    new_id = new_id or uuid.uuid4().hex
    await retry_dead(redis, entry.shard, entry.letter, new_id, await read_route(redis, keys))
    return new_id


async def _retry_all(redis: Any, keys: QueueKeys, entries: list[_Dead]) -> None:
    """An entry that cannot be retried stays, and holds up none of the others."""
    refusals = []
    for entry in entries:
        try:
            _print_line(f"{entry.label}  {await _retry(redis, keys, entry)}")
        except TailraceError as refusal:
            refusals.append(refusal)
    if refusals:
        raise TailraceError(
            f"{len(refusals)} of {len(entries)} entries stay dead; the first because {refusals[0]}"
        )


def _readable(name: bytes, value: bytes) -> str:
    """A dead body may be what broke a decoder, so only a short one is decoded."""
    if name == b"body" and len(value) <= _SHOWN_CHARACTERS:
        with suppress(msgspec.DecodeError, ValueError, TypeError, RecursionError):
            return repr(msgspec.msgpack.decode(value))
    return excerpt(value, 60 if name.startswith(b"aux") else _SHOWN_CHARACTERS)


def _at_shard(shard: QueueKeys, asked_for: QueueKeys) -> str:
    """Stream IDs repeat across shards, so a shard is named unless it is the queue that was asked for."""
    return "" if shard == asked_for else f"@{shard.queue}"


def _print_json(found: msgspec.Struct, shard: QueueKeys, asked_for: QueueKeys) -> None:
    where = {} if shard == asked_for else {"shard": shard.queue}
    print(json_format.dumps(msgspec.to_builtins(found) | where))


def _print_line(text: str) -> None:
    """Print a producer's text on one line, with its control characters escaped."""
    print(excerpt(text, len(text)))
