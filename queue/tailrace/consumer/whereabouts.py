"""Where a request is."""

from typing import Any, Literal

import msgspec

from tailrace.consumer.dead import find_dead
from tailrace.consumer.states import read_state, unindexed_place
from tailrace.keys import QueueKeys
from tailrace.presence import now_ms


class Whereabouts(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    status: Literal["unknown", "waiting", "running", "finished", "dead"]
    attempts: int
    ahead: int | None = None
    """Of a waiting request. Until a worker has indexed them, entries count in order of arrival."""
    worker: str | None = None
    lease_lapsed: bool = False
    needs_newer_worker: bool = False
    outcome: str | None = None
    reason: str | None = None
    """The message of the error that it ended with."""


async def locate(redis: Any, keys: QueueKeys, request_id: str) -> Whereabouts:
    """The state is read again after the stream, so that a request being indexed is not missed."""
    state = await read_state(redis, keys, request_id)
    if not state:
        ahead = await unindexed_place(redis, keys, request_id)
        if ahead is not None:
            return Whereabouts(id=request_id, status="waiting", attempts=0, ahead=ahead)
        state = await read_state(redis, keys, request_id)
    found = Whereabouts(id=request_id, status="unknown", attempts=int(state.get("attempts", 0)))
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
    if (not state or found.outcome == "failed") and (buried := await find_dead(redis, keys, request_id)):
        found.status, found.reason = "dead", buried.reason
    return found
