"""`tailrace dead`."""

import uuid
from typing import Any

import msgspec
from cyclopts import App

from tailrace.commands.findings import as_json, at_shard, one_line
from tailrace.commands.one_shot import on_redis
from tailrace.commands.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch
from tailrace.consumer.dead import DeadEntry, dead_entries, dead_payload, purge_dead, retry_dead
from tailrace.errors import TailraceError
from tailrace.keys import QueueKeys, check_request_id
from tailrace.redis_io.streams import entry_order
from tailrace.routes import read_route
from tailrace.safe_text import excerpt

SHOWN_CHARACTERS = 2000

dead = App(name="dead", help="List, show, retry and purge what could not be served.")


@dead.command(name="list")
def list_dead(*, json: Switch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """List the dead entries, oldest first: stream ID, request id and reason.

    Parameters
    ----------
    json
        Print one JSON object for each.
    """
    entries = on_redis(options.redis, lambda redis: _all_dead(redis, options.keys))
    for shard, entry in entries:
        print(as_json(entry, shard, options.keys) if json else _summary(entry, shard, options))
    if not entries and not json:
        print("no dead entries")


dead.default(list_dead)


@dead.command
def show(id: str, /, *, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """Show why an entry is dead, and its fields.

    Parameters
    ----------
    id
        The request's id, or the stream ID that `list` shows.
    """

    async def read(redis: Any) -> tuple[str, DeadEntry, dict[bytes, bytes] | None]:
        shard, entry = await _existing_entry(redis, options, id)
        return _summary(entry, shard, options), entry, await dead_payload(redis, shard, entry)

    summary, entry, fields = on_redis(options.redis, read)
    print(summary)
    if fields is None:
        print(one_line(f"  the payload is not kept; it began: {entry.excerpt}"))
    for name, value in (fields or {}).items():
        print(one_line(f"  {excerpt(name)} ({len(value)} bytes): {_readable(name, value)}"))


@dead.command
def retry(
    id: str | None = None,
    /,
    *,
    all: Switch = False,
    new_id: str | None = None,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Submit a dead entry again under a new id, without its deadline, and print that id.

    Parameters
    ----------
    id
        The request's id, or the stream ID that `list` shows.
    all
        Retry every entry that can be, and print each one's stream ID, old id and new id.
    new_id
        The default is a random one.
    """
    _check_choice(id, all)
    if id is None:
        if new_id is not None:
            raise TailraceError("--new-id names one request, so it cannot go with --all")
        on_redis(options.redis, lambda redis: _retry_all(redis, options))
        return
    chosen_id = uuid.uuid4().hex if new_id is None else new_id
    check_request_id(chosen_id)

    async def submit(redis: Any) -> None:
        await _retry(redis, options, *await _existing_entry(redis, options, id), chosen_id)

    on_redis(options.redis, submit)
    print(chosen_id)


@dead.command
def purge(
    id: str | None = None, /, *, all: Switch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS
) -> None:
    """Delete a dead entry for good, with its payload and its blobs.

    Parameters
    ----------
    id
        The request's id, or the stream ID that `list` shows.
    all
        Purge every entry.
    """
    _check_choice(id, all)

    async def remove(redis: Any) -> int:
        found = (
            await _all_dead(redis, options.keys)
            if id is None
            else [await _existing_entry(redis, options, id)]
        )
        for shard, entry in found:
            await purge_dead(redis, shard, entry)
        return len(found)

    count = on_redis(options.redis, remove)
    print(f"purged {count} dead {'entry' if count == 1 else 'entries'}")


def _check_choice(id: str | None, all: bool) -> None:
    if all == (id is not None):
        raise TailraceError("give either an ID or --all")


async def _retry(redis: Any, options: QueueOptions, shard: QueueKeys, entry: DeadEntry, new_id: str) -> None:
    route = await read_route(redis, options.keys)
    if any([await redis.exists(place.state(new_id)) for place in route.earlier_places(new_id)]):
        raise TailraceError(f"the id '{new_id}' is in use: a retry needs a new one")
    await retry_dead(redis, shard, entry, new_id, to=route.shard_of(new_id))


async def _retry_all(redis: Any, options: QueueOptions) -> None:
    """An entry that cannot be retried stays, and holds up none of the others."""
    found, refusals = await _all_dead(redis, options.keys), []
    for shard, entry in found:
        new_id = uuid.uuid4().hex
        try:
            await _retry(redis, options, shard, entry, new_id)
        except TailraceError as refusal:
            refusals.append(refusal)
        else:
            print(one_line(f"{_name(entry, shard, options)}  {new_id}"))
    if refusals:
        raise TailraceError(
            f"{len(refusals)} of {len(found)} entries stay dead; the first because {refusals[0]}"
        )


async def _all_dead(redis: Any, keys: QueueKeys) -> list[tuple[QueueKeys, DeadEntry]]:
    """Oldest first."""
    shards = (await read_route(redis, keys)).everywhere
    found = [(shard, entry) for shard in shards for entry in await dead_entries(redis, shard)]
    return sorted(found, key=lambda pair: entry_order(pair[1].dead_id.encode()))


async def _existing_entry(redis: Any, options: QueueOptions, name: str) -> tuple[QueueKeys, DeadEntry]:
    for shard, entry in reversed(await _all_dead(redis, options.keys)):
        if name and name in (entry.id, entry.dead_id + at_shard(shard, options.keys)):
            return shard, entry
    raise TailraceError(f"'{excerpt(name)}' is not in the dead stream: see `tailrace dead list`")


def _summary(entry: DeadEntry, shard: QueueKeys, options: QueueOptions) -> str:
    return one_line(f"{_name(entry, shard, options)}  {entry.reason}")


def _name(entry: DeadEntry, shard: QueueKeys, options: QueueOptions) -> str:
    return f"{entry.dead_id}{at_shard(shard, options.keys)}  {entry.id or '-'}"


def _readable(name: bytes, value: bytes) -> str:
    """A dead body may be what broke a decoder, so only a short one is decoded."""
    if name == b"body" and len(value) <= SHOWN_CHARACTERS:
        try:
            return repr(msgspec.msgpack.decode(value))
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
            pass
    return excerpt(value, 60 if name.startswith(b"aux") else SHOWN_CHARACTERS)
