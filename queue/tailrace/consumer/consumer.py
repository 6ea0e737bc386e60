"""One worker's hold on one queue."""

import dataclasses
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import structlog

from tailrace.blobs import UNTIL_ENDED_SECONDS
from tailrace.consumer.claims import Backlog, Claim, Claimed, Commit, Loaded, QueuePolicy, Room
from tailrace.consumer.clock import RedisClock, host_ms
from tailrace.consumer.commit_arguments import commit_calls
from tailrace.consumer.last_entry import last_entry
from tailrace.consumer.loading import load_claim
from tailrace.consumer.remains import blob_numbers_of, excerpt_of, payload_of
from tailrace.consumer.scripts import Script
from tailrace.consumer.strays import Stray, judge_stray
from tailrace.errors import RedisAccessError, RequestError, TailraceError
from tailrace.keys import QueueKeys
from tailrace.messages import WIRE_VERSION, Result
from tailrace.presence import WorkerInfo, decode_worker, encode_worker
from tailrace.redis_io.connection import LONGEST_BLOCK_MS, REDIS_ERRORS, connect, explain
from tailrace.redis_io.eviction import refuse_eviction
from tailrace.redis_io.retrying import Retrying
from tailrace.redis_io.streams import STREAM_START, fetch_entry
from tailrace.redis_io.url import redact
from tailrace.routing.weights import LEAST_WEIGHT, MOST_WEIGHT
from tailrace.status import QueueDepth, queue_depth
from tailrace.tickets import request_id_of
from tailrace.wire.envelope import WireLimits

# How long to start nothing while unread entries, of which one may be the most urgent, are indexed. The
# calls are for a slow server, and cover 16,384 small entries.
LONGEST_INDEXING_SECONDS, LEAST_INDEXING_CALLS = 1.0, 64
ORDERING_PARTS = ("shared.lua", "shares.lua", "offers.lua", "homes.lua", "waiting.lua")
RENEWALS_PER_LEASE = 10
INTERRUPTIONS = {
    "cancelled": "the request was cancelled",
    "deadline_exceeded": "the request's deadline passed before it finished",
}


class Consumer:
    """Every call but the checks and `depth` is safe to repeat, and is repeated until Redis answers.

    At most one `claim` and one `commit` may be in flight.
    """

    def __init__(self, url: str, keys: QueueKeys, policy: QueuePolicy, limits: WireLimits) -> None:
        self.keys = keys
        self.policy = policy
        self.limits = limits
        self._url = url
        self._redis: Any = connect(url)
        self._retrying = Retrying(url)
        self._instance = secrets.token_hex(8)
        self._claim = Script("claim.lua", after=[*ORDERING_PARTS, "index.lua", "choose.lua", "deferred.lua"])
        self._commit = Script("commit.lua", after=[*ORDERING_PARTS, "dead_letters.lua"])
        self._settle_stray = Script("settle_stray.lua", after=["shared.lua", "dead_letters.lua"])
        self._announce = Script("announce.lua")
        self._shared_keys = [
            *(keys.requests, keys.waiting, keys.suspects, keys.ending, keys.leases, keys.deadlines),
            *(keys.strays, keys.wake, keys.cancels, keys.dead),
            *(keys.state(""), keys.results(""), keys.progress(""), keys.cancel(""), keys.blob_prefix),
            *(keys.done(""), keys.dead_payload("")),
            *(keys.usage, keys.weights, keys.lines, keys.offers, *keys.ordering_prefixes, keys.deferred),
        ]
        self._lease_ms = round(policy.lease_seconds * 1000)
        self._policy_json = msgspec.json.encode(
            dataclasses.asdict(policy)
            | dataclasses.asdict(limits)
            | {"lease_ms": self._lease_ms, "instance": self._instance}
            | {"least_weight": LEAST_WEIGHT, "most_weight": MOST_WEIGHT}
            | {"until_ended_seconds": UNTIL_ENDED_SECONDS, "wire_version": WIRE_VERSION}
        )
        self._cursors = dict.fromkeys([keys.requests, keys.wake, keys.cancels], STREAM_START)
        self._indexing_since: float | None = None
        self._indexing_calls = 0
        self._renewed_at = 0.0
        self._clock = RedisClock()

    async def close(self) -> None:
        await self._redis.aclose()

    async def check(self, worker: WorkerInfo | None = None) -> None:
        """Raise a `TailraceError` now if Redis cannot be used, or if `worker` could not join."""
        try:
            if refused := await Script("check_access.lua").run(self._redis, [self.keys.requests], []):
                commands = b", ".join(refused).decode()
                raise RedisAccessError(
                    f"the ACL of the user of {redact(self._url)} must also allow {commands}"
                )
            if worker:
                await self._record(worker, lifetime_ms=0)
        except REDIS_ERRORS as error:
            raise explain(error, self._url) from None

    async def refuse_eviction(self) -> None:
        try:
            await refuse_eviction(self._redis, self._url)
        except REDIS_ERRORS as error:
            raise explain(error, self._url) from None

    async def depth(self) -> QueueDepth:
        try:
            return await queue_depth(self._redis, self.keys)
        except REDIS_ERRORS as error:
            raise explain(error, self._url) from None

    async def announce(self, worker: WorkerInfo) -> None:
        """Be listed for one lease. Raises `TailraceError` if live workers serve another model."""
        await self._retrying(partial(self._record, worker, lifetime_ms=self._lease_ms))

    async def withdraw(self, worker: WorkerInfo) -> None:
        await self._retrying(partial(self._record, worker, lifetime_ms=0))

    async def claim(self, worker: WorkerInfo, room: Room) -> Claimed:
        """Call it even with no room: it also indexes, and sees to cancels, deadlines and lapsed leases."""
        token = secrets.token_hex(8).encode()
        started = self._indexing_since or time.monotonic()
        waits_for_index = (
            time.monotonic() - started < LONGEST_INDEXING_SECONDS
            or self._indexing_calls < LEAST_INDEXING_CALLS
        )
        keys = [*self._shared_keys, self.keys.last_claim(self._instance)]
        arguments = [
            *(self._policy_json, token, worker.name, f"{worker.model}@{worker.revision}"),
            *(room.slots, room.tokens, room.endings, int(room.suspect), int(waits_for_index)),
            *(room.running, room.up_to, *room.displaceable),
        ]
        asked_ms = host_ms()
        reply = await self._retrying(partial(self._claim.run, self._redis, keys, arguments))
        caught_up, more, backlog, due_ms, request_cursor, wake_cursor, strays, claims, deferred, now_ms = (
            reply
        )
        self._clock.observe(now_ms, asked_ms)
        for request_id in deferred:
            structlog.get_logger().warning("left for a newer worker", request=request_id.decode())
        self._indexing_since = None if caught_up else started
        self._indexing_calls = 0 if caught_up else self._indexing_calls + 1
        self._cursors |= {self.keys.requests: request_cursor, self.keys.wake: wake_cursor}
        return Claimed(
            claims=[_read_claim(self.keys.prefix, self._clock, token, *claim) for claim in claims],
            strays=strays,
            more=bool(more),
            backlog=Backlog(*backlog),
            seconds_until_due=due_ms / 1000,
        )

    async def wait_for_news(self) -> bool:
        """Return soon, and at once for a request, hand-back or cancel that the last `claim` did not see.

        True if there was a cancel. `claim` empties that stream, so its cursor stays at the start.
        """
        streams = await self._retrying(
            lambda: self._redis.xread(self._cursors, count=1, block=LONGEST_BLOCK_MS)
        )
        return any(name.decode() == self.keys.cancels for name, _ in streams)

    async def load(self, claim: Claim) -> Loaded:
        """Fetch what did not come with the claim. Raises `RequestError` if the entry cannot be served."""
        return await self._retrying(partial(load_claim, self._redis, self.keys, claim, self.limits))

    async def last_entry(self, claim: Claim, error: RequestError) -> Result:
        return await self._retrying(partial(last_entry, self._redis, self.keys, claim, error, self.limits))

    async def commit(self, commits: Sequence[Commit]) -> list[tuple[Claim, RequestError | None]]:
        """Pass every claim that is held, with `keep` if it has nothing new, since this renews the leases.

        Returns the requests that must stop, each with its error, or with None if its lease is lost.
        """
        now = time.monotonic()
        renews = now - self._renewed_at >= self.policy.lease_seconds / RENEWALS_PER_LEASE
        if renews:
            self._renewed_at = now
        stopped = []
        for claims, arguments in commit_calls(commits):
            arguments[:0] = (self._policy_json, int(renews))
            reply = await self._retrying(partial(self._commit.run, self._redis, self._shared_keys, arguments))
            for position, verdict in zip(reply[::2], reply[1::2], strict=True):
                if verdict == b"unaccounted":
                    structlog.get_logger().error(
                        "the usage key is not a stream", key=self.keys.usage, request=claims[position].id
                    )
                else:
                    stopped.append((claims[position], None if verdict == b"lost" else _error(verdict)))
        return stopped

    async def settle(self, member: bytes) -> tuple[Stray, str]:
        """Remove one of `Claimed.strays`. Returns it, and why it is dead; nothing for a duplicate."""
        stray = msgspec.json.decode(member, type=Stray)

        async def attempt() -> str:
            fields = await fetch_entry(self._redis, self.keys.requests, stray.entry_id)
            status, reason = await judge_stray(self._redis, self.keys, stray, fields)
            remains = (stray.excess or excerpt_of(fields), payload_of(fields)) if reason else ("", "")
            arguments = [self._policy_json, member, status, reason, *remains, blob_numbers_of(fields)]
            await self._settle_stray.run(self._redis, self._shared_keys, arguments)
            return reason

        return stray, await self._retrying(attempt)

    async def _record(self, worker: WorkerInfo, *, lifetime_ms: int) -> None:
        arguments = [self._instance, encode_worker(worker), lifetime_ms]
        if reply := await self._announce.run(self._redis, [self.keys.workers], arguments):
            other = decode_worker(reply)
            raise TailraceError(
                f"queue '{self.keys.queue}' serves {other.model} at revision {other.revision} (worker "
                f"{other.name}), not {worker.model} at revision {worker.revision}: use another --queue, or "
                "stop its workers first (one that was killed counts as live for one lease)"
            )


def _error(code: bytes, reason: bytes = b"") -> RequestError:
    return RequestError(code.decode(), reason.decode() or INTERRUPTIONS[code.decode()])


def _read_claim(
    prefix: str,
    clock: RedisClock,
    token: bytes,
    ticket: bytes,
    entry_id: bytes,
    size: int,
    attempts: int,
    wants_json: int,
    isolated: int,
    progress_length: int,
    verdict: bytes,
    reason: bytes,
    fields: list[bytes],
    priority: int,
    tenant: bytes,
) -> Claim:
    return Claim(
        id=request_id_of(ticket),
        entry_id=entry_id.decode(),
        ticket=ticket,
        token=token,
        size=size,
        attempts=attempts,
        wants_json=bool(wants_json),
        isolated=bool(isolated),
        progress_length=progress_length,
        verdict=_error(verdict, reason) if verdict else None,
        fields=dict(zip(fields[::2], fields[1::2], strict=True)),
        prefix=prefix,
        clock=clock,
        priority=priority,
        tenant=tenant.decode(errors="replace"),
    )
