"""One worker's connection to one queue or shard. The logic of claims and commits is in lua/."""

import asyncio
import dataclasses
import io
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import structlog
from redis.exceptions import ResponseError

from tailrace.consumer.claims import (
    Backlog,
    Capacity,
    Claim,
    ClaimResult,
    Commit,
    LapseHorizon,
    LoadedEntry,
    QueuePolicy,
    RedisClock,
    blob_list,
    encode_commits,
    host_ms,
)
from tailrace.consumer.dead_letters import RejectedEntry, excerpt_of, payload_of
from tailrace.consumer.error_result import error_result
from tailrace.consumer.presence import Presence
from tailrace.control.status import QueueDepth, WorkerInfo, decode_worker, queue_depth
from tailrace.redis_io.connection import (
    LONGEST_BLOCK_MS,
    REDIS_ERRORS,
    connect,
    explaining_errors,
    refuse_eviction,
)
from tailrace.redis_io.keys import QueueKeys, entry_id_of, request_id_of
from tailrace.redis_io.retry import Retrying
from tailrace.redis_io.scripts import Script
from tailrace.redis_io.streams import STREAM_START, UNTIL_ENDED_SECONDS, fetch_entry
from tailrace.redis_io.url import redact
from tailrace.routing.routes import Layout, read_alias, read_layout
from tailrace.routing.shards import ensure_shards, store_shards
from tailrace.routing.weights import LEAST_WEIGHT, MOST_WEIGHT
from tailrace.wire.errors import RedisAccessError, RequestError, TailraceError
from tailrace.wire.messages import WIRE_VERSION, Result
from tailrace.wire.requests import WireLimits, digest_of, read_envelope

# An unread entry may be the most urgent, so nothing starts until the index has caught up, or until both of
# these have passed. The calls are for a slow server, and cover 16,384 small entries.
INDEXING_SECONDS, INDEXING_CALLS = 1.0, 64
RENEWALS_PER_LEASE = 10
DEPTH_TIMEOUT_SECONDS, SUBSCRIBE_SECONDS = 1.5, 2.0
# The socket timeout covers a whole reply, so on a slow link one large reply would never arrive.
BLOB_RANGE_BYTES, PROGRESS_PAGE = 2**20, 256
ABORT_MESSAGES = {
    "cancelled": "the request was cancelled",
    "deadline_exceeded": "the request's deadline passed before it finished",
}

_CLAIM, _COMMIT = Script("consumer/lua/claim.lua"), Script("consumer/lua/commit.lua")
_SWEEP = Script("consumer/lua/sweep.lua")
_DROP_REJECTED, _ANNOUNCE = Script("consumer/lua/drop_rejected.lua"), Script("consumer/lua/announce.lua")

Stopped = list[tuple[Claim, RequestError | None]]
"""Requests that must stop, each with its error, or with None if its lease is lost."""


class Consumer:
    """At most one `claim` and one `commit` may be in flight.

    The checks at a worker's start raise `TailraceError` if Redis fails. Every other call but `depths` is
    idempotent, and is retried until Redis answers.
    """

    def __init__(self, url: str, keys: QueueKeys, policy: QueuePolicy, limits: WireLimits) -> None:
        self.keys = keys
        self.policy = policy
        self.limits = limits
        self._url = url
        self._log = structlog.get_logger()
        self._redis: Any = connect(url)
        self._retrying = Retrying(url)
        self._layout = Layout((keys,))
        self._by_shard_number: dict[int, Consumer] = {0: self}
        self._instance = secrets.token_hex(8)
        self._lease_ms = round(policy.lease_seconds * 1000)
        self._policy_json = msgspec.json.encode(
            dataclasses.asdict(policy)
            | {"instance": self._instance, "lease_ms": self._lease_ms, "wire_version": WIRE_VERSION}
            | {"max_entry_bytes": limits.max_entry_bytes, "max_fields": limits.max_fields}
            | {"min_weight": LEAST_WEIGHT, "max_weight": MOST_WEIGHT}
            | {"until_ended_seconds": UNTIL_ENDED_SECONDS}
        )
        self._presence = Presence(self._redis, keys, self._instance, self._policy_json)
        self._cursors = dict.fromkeys([keys.requests, keys.wake, keys.cancels], STREAM_START)
        self._clock, self._horizon = RedisClock(), LapseHorizon(self._lease_ms)
        self._announcing = asyncio.Lock()
        self._indexing_since: float | None = None
        self._indexing_calls = 0

    async def claim(self, worker: WorkerInfo, capacity: Capacity) -> ClaimResult:
        """Lease the next requests. A full worker calls this too, since it also indexes and sweeps."""
        token = secrets.token_hex(8)
        if self._presence.is_subscribed:  # See `holder_of` in requests.lua.
            token = f"{self._instance}.{token}"
        since = self._indexing_since or time.monotonic()
        waits_for_index = time.monotonic() - since < INDEXING_SECONDS or self._indexing_calls < INDEXING_CALLS
        claim = partial(
            self._run,
            _CLAIM,
            last_claim=self.keys.last_claim(self._instance),
            token=token,
            worker=worker.name,
            served_model=f"{worker.model}@{worker.revision}",
            waits_for_index=waits_for_index,
            trusted_until=self._horizon.trusted_until,
            **{field.name: getattr(capacity, field.name) for field in dataclasses.fields(capacity)},
        )
        sent_ms, has_more_to_sweep = host_ms(), False
        reply = _to_dict(await claim(has_swept=False))
        if b"needs_sweep" in reply:
            has_more_to_sweep = await self._sweep(bool(reply[b"caught_up"]), bool(reply[b"recalls"]))
            reply = _to_dict(await claim(has_swept=True))
        self._clock.observe(reply[b"now"], sent_ms)
        self._horizon.observe(reply[b"now"])
        self._indexing_since = None if reply[b"caught_up"] else since
        self._indexing_calls = 0 if reply[b"caught_up"] else self._indexing_calls + 1
        self._cursors |= {self.keys.requests: reply[b"request_cursor"], self.keys.wake: reply[b"wake_cursor"]}
        self._log_deferred(reply[b"deferred_ids"])
        return ClaimResult(
            claims=[self._read_claim(_to_dict(granted), token) for granted in reply[b"claims"]],
            rejected=[self._read_rejected(member) for member in reply[b"rejected"]],
            more=bool(reply[b"more"]) or has_more_to_sweep,
            backlog=Backlog(reply[b"waiting"], reply[b"quarantined"], reply[b"terminal"], reply[b"priority"]),
            seconds_until_due=reply[b"ms_until_due"] / 1000,
        )

    async def commit(self, commits: Sequence[Commit]) -> Stopped:
        """Store new output and renew leases. A held claim with nothing new needs a `keep` now and then."""
        stopped: Stopped = []
        for sent, batch, values in encode_commits(commits, self.policy.lease_seconds / RENEWALS_PER_LEASE):
            reply = await self._run(_COMMIT, batch=batch, values=values)
            for position, code in sorted(_to_dict(reply).items()):
                claim = sent[position - 1].claim
                if code == b"unaccounted":
                    self._log.error("the usage key is not a stream", key=self.keys.usage, request=claim.id)
                else:
                    stopped.append((claim, None if code == b"lost" else _request_error(code)))
        return stopped

    async def any_cancelled(self, claims: Sequence[Claim]) -> bool:
        """Whether a commit of these claims would meet a cancel. Asking costs Redis a tenth as much."""
        keys = [self.keys.cancel(claim.id) for claim in claims]
        return bool(keys) and await self._retrying(self._redis.exists, *keys) > 0

    async def wait_for_event(self) -> bool:
        """Block briefly for a request, hand-back or cancel that the last `claim` did not see.

        Returns whether there was a cancel. `claim` empties that stream, so its cursor stays at the start.
        """
        events = await self._retrying(self._redis.xread, self._cursors, count=1, block=LONGEST_BLOCK_MS)
        return any(name.decode() == self.keys.cancels for name, _ in events)

    async def watch_workers(self) -> None:
        """Show the others that this worker lives, and expire the leases of any that dies. Never returns."""
        async with asyncio.TaskGroup() as group:
            for consumer in self._by_shard_number.values():
                group.create_task(consumer._presence.run())

    async def wait_until_watched(self) -> None:
        """Wait briefly for `watch_workers` to subscribe. A lease from before then has to lapse."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SUBSCRIBE_SECONDS):
                for consumer in self._by_shard_number.values():
                    await consumer._presence.has_tried.wait()

    async def load(self, claim: Claim) -> LoadedEntry:
        """Fetch what is too large to pass through Lua: a long entry, its blobs, and progress.

        Raises `RequestError` if the entry cannot be served. The claim gets its fields and digest even then.
        """
        return await self._retrying(self._load, claim)

    async def error_result(self, claim: Claim, error: RequestError) -> Result:
        return await self._retrying(error_result, self._redis, self.keys, claim, error, self.limits)

    async def drop_rejected(self, entry: RejectedEntry) -> str:
        """Remove an entry that will not run. Returns the dead letter's reason, or "" for a duplicate."""
        fields = await self._retrying(fetch_entry, self._redis, self.keys.requests, entry.entry_id)
        status, reason = await self._retrying(entry.classify, self._redis, self.keys, fields)
        await self._run(
            _DROP_REJECTED,
            member=entry.member,
            status=status,
            reason=reason,
            excerpt=entry.excess or excerpt_of(fields),
            payload=payload_of(fields) if reason else b"",
            blobs_in_entry=blob_list(fields),
        )
        return reason

    async def announce(self, worker: WorkerInfo) -> None:
        """List the worker as alive for one lease.

        Raises `TailraceError` if live workers serve another model, or if the queue's shards have changed.
        """
        async with self._announcing:
            await self._retrying(self._confirm_layout)
            await self.register(worker)

    async def register(self, worker: WorkerInfo) -> None:
        """`announce` on one shard, without the check of the whole queue's layout."""
        await self._retrying(self._write_worker, worker, self._lease_ms)

    async def withdraw(self, worker: WorkerInfo) -> None:
        await self._retrying(self._write_worker, worker, 0)

    async def depths(self) -> dict[int, QueueDepth]:
        """The depth of each served shard, by its number. A shard whose node does not answer is left out."""
        depths = {}

        async def read(number: int, consumer: Consumer) -> None:
            with suppress(*REDIS_ERRORS):  # These include TimeoutError.
                async with asyncio.timeout(DEPTH_TIMEOUT_SECONDS):
                    depths[number] = await queue_depth(consumer._redis, consumer.keys)

        await asyncio.gather(*(read(*shard) for shard in self._by_shard_number.items()))
        return dict(sorted(depths.items()))

    async def check(self, worker: WorkerInfo | None = None) -> None:
        """Raise a `TailraceError` if Redis or its ACL does not serve a worker, or `worker` could not join."""
        with explaining_errors(self._url):
            if refused := await Script("consumer/lua/check_access.lua").run(self._redis, self.keys):
                commands = b", ".join(refused).decode()
                raise RedisAccessError(
                    f"the ACL of the user of {redact(self._url)} must also allow {commands}"
                )
            if worker:
                await self._write_worker(worker, 0)

    async def refuse_eviction(self) -> None:
        with explaining_errors(self._url):
            await refuse_eviction(self._redis, self._url)

    async def find_layout(self, num_shards: int | None) -> Layout:
        """With `num_shards`, first give the queue that many shards."""
        with explaining_errors(self._url):
            if num_shards:
                return await ensure_shards(self._redis, self.keys, num_shards)
            return await read_layout(self._redis, self.keys)

    async def alias_target(self) -> str | None:
        """Return the queue that producers are sent to instead, if this queue's name is an alias."""
        with explaining_errors(self._url):
            target = (await read_alias(self._redis, self.keys)).target
        return target if target != self.keys.queue else None

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, script: Script, /, **values: object) -> Any:
        return await self._retrying(script.run, self._redis, self.keys, policy=self._policy_json, **values)

    async def _sweep(self, caught_up: bool, recalls: bool) -> bool:
        """Returns whether there is more to sweep."""
        until = self._horizon.trusted_until
        reply = _to_dict(await self._run(_SWEEP, trusted_until=until, caught_up=caught_up, recalls=recalls))
        self._log_deferred(reply[b"deferred_ids"])
        return bool(reply[b"more"])

    def _log_deferred(self, request_ids: list[bytes]) -> None:
        for request_id in request_ids:
            self._log.warning("left for a newer worker", request=request_id.decode())

    def _read_claim(self, granted: dict[bytes, Any], token: str) -> Claim:
        ticket, code = granted[b"ticket"], granted.get(b"error_code")
        return Claim(
            id=request_id_of(ticket),
            entry_id=entry_id_of(ticket),
            ticket=ticket.decode(),
            token=token,
            size=granted[b"size"],
            width=granted[b"width"],
            attempts=granted[b"attempts"],
            wants_json=b"json" in granted,
            quarantined=bool(granted[b"quarantined"]),
            progress_length=granted[b"progress_length"],
            terminal_error=_request_error(code, granted.get(b"error_message", b"")) if code else None,
            fields=_to_dict(granted[b"fields"]),
            prefix=self.keys.prefix,
            clock=self._clock,
            priority=granted[b"priority"],
            deadline_ms=int(granted[b"deadline"]) if b"deadline" in granted else None,
            tenant=granted.get(b"tenant", b"").decode(errors="replace"),
        )

    def _read_rejected(self, member: bytes) -> RejectedEntry:
        entry = msgspec.json.decode(member, type=RejectedEntry)
        entry.member, entry.prefix = member, self.keys.prefix
        return entry

    async def _load(self, claim: Claim) -> LoadedEntry:
        claim.fields = claim.fields or await fetch_entry(self._redis, self.keys.requests, claim.entry_id)
        if not claim.fields:
            raise RequestError(
                "failed", "the entry was trimmed or deleted from the request stream before it ended"
            )
        claim.digest = await digest_of(claim.fields)
        envelope = read_envelope(claim.fields, self.limits)
        # The blobs or progress of a quarantined request may be what killed its workers.
        if claim.terminal_error and (claim.quarantined or not claim.progress_length):
            raise claim.terminal_error
        keys = {number: self.keys.blob(claim.id, number) for number in envelope.blob_numbers}
        try:
            sizes = {number: await self._redis.strlen(key) for number, key in keys.items()}
            self.limits.check_blobs(sum(sizes.values()))
            blobs = {number: await self._fetch_blob(keys[number], size) for number, size in sizes.items()}
            return LoadedEntry(envelope, blobs, await self._fetch_progress(claim))
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
            raise RequestError(
                "invalid_request", "a key named by an `auxN_ref` field is not a string"
            ) from None

    async def _fetch_blob(self, key: str, size: int) -> bytes | None:
        """Read no more than the `size` that was checked. Returns None if the blob is gone or has shrunk."""
        blob = io.BytesIO()
        for start in range(0, size, BLOB_RANGE_BYTES):
            end = min(start + BLOB_RANGE_BYTES, size)
            if blob.write(await self._redis.getrange(key, start, end - 1)) < end - start:
                return None
        return blob.getvalue() or None

    async def _fetch_progress(self, claim: Claim) -> list[bytes]:
        """Read exactly the deltas that the claim counted. More or fewer would leave a gap or a repeat."""
        key, length = self.keys.progress(claim.id), claim.progress_length
        progress: list[bytes] = []
        for start in range(0, length, PROGRESS_PAGE):
            progress += await self._redis.lrange(key, start, min(start + PROGRESS_PAGE, length) - 1)
        if len(progress) < length:
            raise RequestError("failed", "its progress was deleted before it ended")
        return progress

    async def _confirm_layout(self) -> None:
        own = stored = self._layout.shards
        with suppress(ResponseError):  # A route key of the wrong type must not stop the heartbeat.
            if len(own) == 1 and await self._redis.hget(self.keys.route, "shards") is None:
                return
            stored = (await read_layout(self._redis, self.keys)).shards
        if len(stored) == 1 < len(own):  # Redis has lost its data.
            await store_shards(self._redis, self.keys, [shard.queue for shard in own], restores=True)
        elif stored != own:
            raise TailraceError(
                f"queue '{self.keys.queue}' now has {len(stored)} shards, not {len(own)}: restart the worker"
            )

    async def _write_worker(self, worker: WorkerInfo, lifetime_ms: int) -> None:
        # The digest has a field of its own, so that a record without one can match on the rest.
        revision, _, digest = worker.revision.partition("+")
        if reply := await _ANNOUNCE.run(
            self._redis,
            self.keys,
            instance=self._instance,
            info=msgspec.json.encode(msgspec.structs.replace(worker, revision=revision, digest=digest)),
            lifetime_ms=lifetime_ms,
        ):
            if (other := decode_worker(reply)) is None:
                raise TailraceError(
                    f"queue '{self.keys.queue}' has a newer worker's record: upgrade this worker"
                )
            raise TailraceError(
                f"queue '{self.keys.queue}' serves {other.model} at revision {other.revision} (worker "
                f"{other.name}), not {worker.model} at revision {worker.revision}: use another --queue, or "
                "stop its workers first (one that was killed counts as live for one lease)"
            )


def _to_dict(flat: list[Any]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _request_error(code: bytes, message: bytes = b"") -> RequestError:
    return RequestError(code.decode(), message.decode() or ABORT_MESSAGES[code.decode()])
