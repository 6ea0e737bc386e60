"""Tell a producer that reuses an id for another request, since it would read the first one's result."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tailrace.digests import DIGEST_LENGTH, digest_by_ticket, digest_of
from tailrace.errors import RequestError
from tailrace.producer.link import Link
from tailrace.redis_io.connection import Command
from tailrace.tickets import entry_id_of
from tailrace.wire.requests import EncodedRequest

_DONE_SECONDS = 24 * 3600


def look_ups(link: Link, requests: Sequence[EncodedRequest]) -> list[Command]:
    """Send these ahead of the requests, so that they find only earlier ones."""
    return [("HGET", link.keys.state(request.id), "ticket") for request in requests]


async def find_conflicts(link: Link, requests: Sequence[EncodedRequest], tickets: Sequence[Any]) -> list[str]:
    """The ids that are held by other requests. `tickets` are the replies to `look_ups`."""
    reused = [pair for pair in zip(requests, tickets, strict=True) if isinstance(pair[1], bytes)]
    digests = await link.pipeline(("HGET", link.keys.state(request.id), "digest") for request, _ in reused)
    conflicts = []
    for (request, ticket), stored in zip(reused, digests, strict=True):
        if await _is_another(link, ticket, stored, await digest_of(request.fields)):
            conflicts.append(request.id)
    return conflicts


async def is_held_by_another(link: Link, request_id: str, entry_id: bytes, digest: str) -> bool:
    """Whether the id's output is that of a different, earlier entry. Ask once there is output."""
    state = link.keys.state(request_id)
    ticket, stored = await link.pipeline([("HGET", state, "ticket"), ("HGET", state, "digest")])
    if not isinstance(ticket, bytes) or entry_id_of(ticket) == entry_id.decode():
        return False
    return await _is_another(link, ticket, stored, digest)


async def _is_another(link: Link, ticket: bytes, stored_digest: object, digest: str) -> bool:
    if isinstance(stored_digest, bytes):
        first: str | None = stored_digest.decode(errors="replace")
    else:
        first = await link.call(partial(digest_by_ticket, link.redis, link.keys, ticket))
    # An entry that broke a limit has the reason in place of a digest.
    return first is not None and len(first) == DIGEST_LENGTH and first != digest


def conflict_error(request_ids: Sequence[str]) -> RequestError:
    others = f", and so do {len(request_ids) - 1} more" if len(request_ids) > 1 else ""
    return RequestError(
        "conflict",
        f"the id '{request_ids[0]}' belongs to an earlier request with another body or tenant{others}: "
        "use a new id",
    )


async def answer_repeats(link: Link, requests: Sequence[EncodedRequest]) -> list[str]:
    """Does a worker's part for ids that ended in a queue that may have none left. Returns the conflicts."""
    conflicts = await find_conflicts(link, requests, await link.pipeline(look_ups(link, requests)))
    notifying = [request for request in requests if b"notify" in request.fields]
    outcomes = await link.pipeline(("HGET", link.keys.state(request.id), "outcome") for request in notifying)
    notices: list[Command] = []
    for request, outcome in zip(notifying, outcomes, strict=True):
        done = link.keys.done(bytes(request.fields[b"notify"]).decode())
        status = "conflict" if request.id in conflicts else outcome or "finished"
        notices += ("XADD", done, "*", "id", request.id, "status", status), ("EXPIRE", done, _DONE_SECONDS)
    link.raise_first_error(await link.pipeline(notices))
    return conflicts
