"""What passes between a worker and its queue: its capacity, the claims that it gets, and its commits."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from tailrace.consumer.dead_letters import RejectedEntry, excerpt_of, payload_of
from tailrace.redis_io.streams import StoredFields
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Result, Usage
from tailrace.wire.requests import Envelope, blob_numbers
from tailrace.wire.results import encode_result

# A batch of commits is split only where one call would hold up Redis.
COMMITS_PER_CALL, BYTES_PER_CALL = 1024, 4 * 2**20
# After an outage, a worker retries within a second, and renews its leases with the commit after that.
PATIENCE_MS = 3000


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """The rules that a worker's scripts apply to every request that they touch, whoever held it."""

    lease_seconds: float = 10.0
    result_ttl_seconds: int = 3600
    shared_attempts: int = 2
    isolated_attempts: int = 2
    done_ttl_seconds: int = 24 * 3600
    dead_ttl_seconds: int = 7 * 24 * 3600
    dead_length: int = 1000
    dead_bytes: int = 32 * 2**20  # for the payloads and blobs of all dead letters together
    progress_version: int = 1  # the newest progress that the worker's engine reads
    input_rules: int = 1  # the newest rules by which the worker's engine builds a prompt
    accounting: bool = False
    usage_length: int | None = None  # None never trims the usage stream.
    affinity_seconds: float = 0.25  # the longest that a request is left for the worker that has its prefix


@dataclass(frozen=True, kw_only=True, slots=True)
class Capacity:
    """What a worker can take now."""

    slots: int = 0
    """How many more sequences could start. A request takes a slot for each of its samples or beams."""
    tokens: int = 0
    terminal: int = 0
    """How many requests with a terminal error it can take. These need no model, and so no slot."""
    takes_quarantined: bool = False
    """Whether the worker would hand back all its requests for one that must run alone."""
    running: int = 0
    """How many requests the worker runs, by which other workers judge whether it is busy."""
    has_unstarted: bool = False
    """Whether a request of the worker has yet to start, in which case it takes none that does not fit."""
    preemptible: tuple[int, ...] = ()
    """The priorities of requests that the worker would hand back for more urgent ones, least urgent first."""
    max_priority: int = 2**31


@dataclass(frozen=True, slots=True)
class Backlog:
    """The requests that a claim left in the queue."""

    waiting: int = 0  # 0 if the next requests were left for other workers
    quarantined: int = 0
    terminal: int = 0
    priority: int = 0  # of the most urgent waiting request

    def __bool__(self) -> bool:
        return bool(self.waiting or self.quarantined or self.terminal)

    def has_work_for(self, capacity: Capacity) -> bool:
        return (
            min(self.waiting, capacity.slots, capacity.tokens) > 0
            or (self.waiting > 0 and self.priority < max(capacity.preemptible, default=self.priority))
            or min(self.terminal, capacity.terminal) > 0
            or (self.quarantined > 0 and capacity.takes_quarantined)
        )


def host_ms() -> int:
    return time.time_ns() // 1_000_000


class RedisClock:
    """A Redis node's clock, which stamps each request's arrival, as seen from a host whose own may differ."""

    def __init__(self) -> None:
        self.ahead_ms = 0

    def observe(self, redis_ms: int, sent_ms: int) -> None:
        """Redis read `redis_ms` during a call that was sent at this host's `sent_ms` and has just ended.

        The offset moves only as far as that reading demands, so a slow reply does not make the time jump.
        """
        least, most = redis_ms - host_ms(), redis_ms - sent_ms + 1
        self.ahead_ms = max(least, min(self.ahead_ms, most))

    def now_ms(self) -> int:
        return host_ms() + self.ahead_ms


class LapseHorizon:
    """The moment, on Redis's clock, up to which this worker believes that a lapsed lease has lost its worker.

    If this worker could not reach Redis for a while, the others may not have been able to renew their leases
    either. So the horizon stays at the start of such a gap until they have had time to come back.
    """

    def __init__(self, lease_ms: int) -> None:
        self.trusted_until = 2**53
        self._gap_ms, self._patience_ms = lease_ms // 2, min(lease_ms, PATIENCE_MS)
        self._heard_at: int | None = None
        self._patient_until = 0

    def observe(self, redis_ms: int) -> None:
        heard_at, self._heard_at = self._heard_at or redis_ms, redis_ms
        if 0 < self._patient_until - redis_ms <= self._patience_ms:  # A failover may set the clock back.
            return
        if redis_ms - heard_at > self._gap_ms:
            self.trusted_until, self._patient_until = heard_at + self._gap_ms, redis_ms + self._patience_ms
        else:
            self.trusted_until = redis_ms + self._gap_ms


@dataclass(kw_only=True, slots=True, eq=False)
class Claim:
    """One lease on one request. A request that is claimed again gets a new `Claim`."""

    id: str
    entry_id: str
    ticket: str
    token: str  # the fencing token
    size: int
    attempts: int
    wants_json: bool
    quarantined: bool  # The request may have crashed workers, and must run alone.
    progress_length: int  # how many deltas earlier workers have committed
    terminal_error: RequestError | None  # why the request must end without running
    fields: StoredFields  # empty for a large entry until it is loaded, and for an entry that is gone
    prefix: str = ""  # of its shard's keys
    clock: RedisClock = field(default_factory=RedisClock)  # Every moment in a result is on this clock.
    width: int = 1  # its samples or beams, which are an estimate until the request has been prepared
    priority: int = 0
    deadline_ms: int | None = None
    tenant: str = ""
    adapter: str = ""
    num_commits: int = 0
    renew_at: float = 0.0  # by `time.monotonic`: the first commit after this renews the lease
    is_streamed: bool = True  # whether a reader can see output before the request ends
    is_suspect: bool = False  # The request may be why this worker stalled, so a lapse of this lease counts.
    digest: str = ""  # of the entry once it is loaded, to tell a later duplicate from a conflict

    @property
    def arrival_ms(self) -> int:
        return int(self.entry_id.partition("-")[0])

    @property
    def is_overdue(self) -> bool:
        return self.deadline_ms is not None and self.deadline_ms <= self.clock.now_ms()

    @property
    def host_arrival_ms(self) -> int:
        return self.arrival_ms - self.clock.ahead_ms


@dataclass(kw_only=True, slots=True)
class ClaimResult:
    claims: list[Claim]
    rejected: list[RejectedEntry]  # for `Consumer.drop_rejected`
    more: bool  # whether another call has work to do at once
    backlog: Backlog
    seconds_until_due: float
    """When to claim again for what no event announces: a lapse, a deadline, or a request left for a peer."""


@dataclass(frozen=True, slots=True)
class LoadedEntry:
    """All that a claim refers to. Only the envelope is decoded."""

    envelope: Envelope
    blobs: dict[int, bytes | None]
    progress: list[bytes]


Action = Literal["keep", "append", "finish", "hand_back", "acquit", "abandon"]
"""What a commit does with the lease. `keep` has no new output. The last three requeue the request:
`hand_back` at no cost, `acquit` also out of quarantine, and `abandon` as if the worker had died with it."""


@dataclass(slots=True)
class Commit:
    claim: Claim
    action: Action
    result: Result | None = None
    progress: bytes | None = None
    tokens: int = 0
    """The prompt and all output so far, for fair share. With 0, an estimate from the entry's size stands."""


class CommitBatch(msgspec.Struct):
    """The commits of one call of commit.lua, in columns, which cost Redis less to decode than rows do.

    Binary data is given by its position, from 1, in the call's `values`. `number` and `tokens` are text,
    which Lua can pass on to Redis without formatting it.
    """

    ticket: list[str] = []
    token: list[str] = []
    number: list[str] = []  # counts the claim's commits from 1; `keep` repeats the latest
    action: list[Action] = []
    # The other columns are sparse, and keyed by the commit's position, from 1.
    renews: dict[int, bool] = {}
    suspect: dict[int, bool] = {}
    tokens: dict[int, str] = {}
    width: dict[int, str] = {}
    progress: dict[int, int] = {}
    first: dict[int, int] = {}  # The result entry's field names and values lie from `first` to `last`.
    last: dict[int, int] = {}
    summary: dict[int, dict[str, object]] = {}

    def add(self, commit: Commit, values: list[object], now: float, renewal_seconds: float) -> int:
        """Number the commit and add it. Returns the size of its result entry in bytes."""
        claim = commit.claim
        claim.num_commits += commit.action != "keep"
        self.ticket.append(claim.ticket)
        self.token.append(claim.token)
        self.number.append(str(claim.num_commits))
        self.action.append(commit.action)
        position, size = len(self.action), 0
        if now >= claim.renew_at:
            self.renews[position], claim.renew_at = True, now + renewal_seconds
        if claim.is_suspect:
            self.suspect[position] = True
        if commit.action == "keep":
            return 0
        if commit.tokens:
            self.tokens[position] = str(commit.tokens)
        if commit.action == "hand_back":
            self.width[position] = str(claim.width)
        if commit.progress:
            values.append(commit.progress)
            self.progress[position] = len(values)
        if commit.result:
            self.first[position] = len(values) + 1
            for name, value in encode_result(commit.result, as_json=claim.wants_json).items():
                values += name, value
                size += len(value)
            self.last[position] = len(values)
        if commit.action == "finish":
            assert commit.result is not None
            self.summary[position] = _summarize(claim, commit.result, values)
        return size


def encode_commits(
    commits: Sequence[Commit], renewal_seconds: float
) -> Iterator[tuple[Sequence[Commit], bytes, list[object]]]:
    """Yield the commits, and the arguments `batch` and `values`, for each call of commit.lua.

    This numbers the commits, so encode them once, however often they are sent.
    """
    batch, start, size, now = CommitBatch(), 0, 0, time.monotonic()
    values: list[object] = []
    for end, commit in enumerate(commits, 1):
        size += batch.add(commit, values, now, renewal_seconds)
        if end == len(commits) or end - start >= COMMITS_PER_CALL or size >= BYTES_PER_CALL:
            yield commits[start:end], msgspec.msgpack.encode(batch), values
            batch, start, size, values = CommitBatch(), end, 0, []


def _summarize(claim: Claim, last: Result, values: list[object]) -> dict[str, object]:
    """What commit.lua records of a finished request in its state, its usage entry and any dead letter."""
    usage, error = last.usage or Usage(), last.error
    summary: dict[str, object] = {
        "outcome": error.code if error else "finished",
        "reason": error and (error.message or error.code),
        "digest": claim.digest,
        "blobs": blob_list(claim.fields),
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
        "tenant": claim.tenant,
        "model": last.model or "",
        "revision": last.revision or "",
        "adapter": claim.adapter,
    }
    if error and error.code == "failed":
        values.append(payload_of(claim.fields))
        summary |= {"excerpt": excerpt_of(claim.fields), "payload": len(values)}
    return summary


def blob_list(fields: StoredFields) -> str:
    """The numbers of an entry's blobs, as the scripts take them."""
    return " ".join(map(str, blob_numbers(fields)))
