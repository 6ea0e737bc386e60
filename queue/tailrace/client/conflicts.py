"""Detects an id that is reused for a different request, whose producer would read the first one's result."""

from collections.abc import Sequence
from typing import Any

from tailrace.redis_io.connection import Command
from tailrace.redis_io.keys import entry_id_of
from tailrace.redis_io.retry import Link
from tailrace.redis_io.streams import digest_by_ticket
from tailrace.wire.errors import RequestError
from tailrace.wire.requests import DIGEST_LENGTH, EncodedRequest, digest_of

_DONE_STREAM_SECONDS = 24 * 3600


def conflict_error(request_ids: Sequence[str]) -> RequestError:
    others = f", and so do {len(request_ids) - 1} more" if len(request_ids) > 1 else ""
    return RequestError(
        "conflict",
        f"the id '{request_ids[0]}' belongs to an earlier request with another body or tenant{others}: "
        "use a new id",
    )


async def find_conflicts(link: Link, requests: Sequence[EncodedRequest], tickets: Sequence[Any]) -> list[str]:
    """The ids that belong to other requests. `tickets` were read from their states before they were added."""
    reused = [pair for pair in zip(requests, tickets, strict=True) if isinstance(pair[1], bytes)]
    digests = await link.pipeline(("HGET", link.keys.state(request.id), "digest") for request, _ in reused)
    return [
        request.id
        for (request, ticket), stored in zip(reused, digests, strict=True)
        if await _differs(link, ticket, stored, await digest_of(request.fields))
    ]


async def is_held_by_another(link: Link, request_id: str, entry_id: bytes, digest: str) -> bool:
    """Whether the id's output is that of a different, earlier entry. Ask once there is output."""
    state = link.keys.state(request_id)
    ticket, stored = await link.pipeline([("HGET", state, "ticket"), ("HGET", state, "digest")])
    if not isinstance(ticket, bytes) or entry_id_of(ticket) == entry_id.decode():
        return False
    return await _differs(link, ticket, stored, digest)


async def notify_resent(link: Link, requests: Sequence[EncodedRequest]) -> list[str]:
    """Send the `notify` entries of resent requests that finished in an alias's earlier queue.

    A worker would do this, but that queue may have none left. Returns the ids that are conflicts.
    """
    tickets = await link.pipeline(("HGET", link.keys.state(request.id), "ticket") for request in requests)
    conflicts = await find_conflicts(link, requests, tickets)
    notifying = [request for request in requests if b"notify" in request.fields]
    outcomes = await link.pipeline(("HGET", link.keys.state(request.id), "outcome") for request in notifying)
    commands: list[Command] = []
    for request, outcome in zip(notifying, outcomes, strict=True):
        done = link.keys.done(bytes(request.fields[b"notify"]).decode())
        status = "conflict" if request.id in conflicts else outcome or "finished"
        commands.append(("XADD", done, "*", "id", request.id, "status", status))
        commands.append(("EXPIRE", done, _DONE_STREAM_SECONDS))
    await link.execute_all(commands)
    return conflicts


async def _differs(link: Link, ticket: bytes, stored_digest: object, digest: str) -> bool:
    if isinstance(stored_digest, bytes):
        first: str | None = stored_digest.decode(errors="replace")
    else:
        first = await link.call(digest_by_ticket, link.keys, ticket)
    # An entry that broke a limit has the reason in place of a digest.
    return first is not None and len(first) == DIGEST_LENGTH and first != digest
