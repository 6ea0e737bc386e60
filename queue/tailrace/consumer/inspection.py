"""Read-only look-ups for an operator: where a request is, and what the dead stream holds."""

from typing import Any, Literal

import msgspec

from tailrace.control.status import now_ms
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.streams import last_indexed_id, scan_entries, scan_request_ids

DEAD_LETTER_VERSION = 1


class RequestStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    status: Literal["unknown", "waiting", "running", "finished", "dead"]
    attempts: int
    ahead: int | None = None  # Entries that no worker has indexed count in order of arrival.
    worker: str | None = None
    lease_lapsed: bool = False
    needs_newer_worker: bool = False
    outcome: str | None = None
    reason: str | None = None  # the message of the error that ended the request


class DeadLetter(msgspec.Struct, kw_only=True, omit_defaults=True):
    dead_id: str
    id: str  # empty if the entry had no usable id
    entry_id: str
    reason: str
    excerpt: str
    v: int = DEAD_LETTER_VERSION  # of the entry and of its payload


async def locate(redis: Any, keys: QueueKeys, request_id: str) -> RequestStatus:
    state = await _read_state(redis, keys, request_id)
    if not state:
        ahead = await _unindexed_position(redis, keys, request_id)
        if ahead is not None:
            return RequestStatus(id=request_id, status="waiting", attempts=0, ahead=ahead)
        state = await _read_state(redis, keys, request_id)  # A worker may have indexed the request meanwhile.
    found = RequestStatus(id=request_id, status="unknown", attempts=int(state.get("attempts", 0)))
    if "ticket" in state and await redis.zscore(keys.deferred, state["ticket"]) is not None:
        found.status, found.needs_newer_worker = "waiting", True
    elif state.get("status") == "waiting":
        found.status, found.ahead = "waiting", await redis.zrank(keys.waiting, state["ticket"]) or 0
    elif state.get("status") == "running":
        found.status, found.worker = "running", state["worker"]
        lapses_at = await redis.zscore(keys.leases, state["ticket"])
        found.lease_lapsed = lapses_at is not None and lapses_at <= await now_ms(redis)
    elif state:
        found.status, found.worker, found.outcome = "finished", state["worker"], state["outcome"]
        found.reason = state.get("reason")
    if not state or found.outcome == "failed":
        for letter in await read_dead(redis, keys):  # The latest one counts.
            if request_id in (letter.dead_id, letter.id):
                found.status, found.reason = "dead", letter.reason
    return found


async def is_unfinished(redis: Any, keys: QueueKeys, request_id: str) -> bool:
    if await _unindexed_position(redis, keys, request_id) is not None:
        return True
    return (await _read_state(redis, keys, request_id)).get("status", "finished") != "finished"


async def read_dead(redis: Any, keys: QueueKeys) -> list[DeadLetter]:
    """Return the dead letters, oldest first."""

    names = {"id": b"id", "entry_id": b"entry", "reason": b"reason", "excerpt": b"excerpt"}
    return [
        DeadLetter(
            dead_id=dead_id.decode(),
            v=int(version) if (version := fields.get(b"v", b"")).isdigit() else DEAD_LETTER_VERSION,
            **{name: fields.get(stored, b"").decode(errors="replace") for name, stored in names.items()},
        )
        async for dead_id, fields in scan_entries(redis, keys.dead)
    ]


async def _read_state(redis: Any, keys: QueueKeys, request_id: str) -> dict[str, str]:
    if await redis.type(keys.state(request_id)) != b"hash":
        return {}
    state = await redis.hgetall(keys.state(request_id))
    return {name.decode(errors="replace"): value.decode(errors="replace") for name, value in state.items()}


async def _unindexed_position(redis: Any, keys: QueueKeys, request_id: str) -> int | None:
    """Return how many requests are ahead of this one, or None unless it is among the unindexed entries."""
    after = await last_indexed_id(redis, keys)
    ahead = int(await redis.zcard(keys.waiting))
    async for _, found in scan_request_ids(redis, keys, after):
        if found == request_id.encode():
            return ahead
        ahead += 1
    return None
