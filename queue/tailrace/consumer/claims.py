"""What passes between a worker and its consumer."""

from dataclasses import dataclass, field
from typing import Literal

from tailrace.consumer.clock import RedisClock
from tailrace.errors import RequestError
from tailrace.messages import Result

Action = Literal["keep", "append", "finish", "hand_back", "acquit", "abandon"]
"""What becomes of a lease. The last three release it: `hand_back` holds nothing against the request,
`acquit` also ends its isolation, and `abandon` counts as if the worker had died with it."""


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """The rules that a worker's scripts apply to every request they touch, whoever owned it."""

    lease_seconds: float = 10.0
    result_ttl_seconds: int = 3600
    shared_attempts: int = 2
    isolated_attempts: int = 2
    done_ttl_seconds: int = 24 * 3600
    dead_ttl_seconds: int = 7 * 24 * 3600
    dead_length: int = 1000
    dead_bytes: int = 32 * 2**20
    """For the payloads and blobs of all dead entries together."""
    progress_version: int = 1
    """The newest that the worker's engine reads."""
    input_rules: int = 1
    """The newest by which the worker's engine makes a prompt."""
    accounting: bool = False
    usage_length: int | None = None
    """None drops no entry."""
    affinity_seconds: float = 0.25
    """The longest that a request is left for the worker that has its prefix."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Room:
    """What a worker can take now."""

    slots: int = 0
    tokens: int = 0
    endings: int = 0
    """Requests that come with a verdict, and need no model."""
    suspect: bool = False
    """Whether it would put down all else for a request that must run alone."""
    running: int = 0
    """How many requests it runs now, by which other workers judge whether it is busy."""
    displaceable: tuple[int, ...] = ()
    """Priorities of its work, least urgent first. Past its room, it takes a more urgent request for each."""
    up_to: int = 2**31
    """It takes nothing less urgent."""


@dataclass(frozen=True, slots=True)
class Backlog:
    """What a claim left behind."""

    waiting: int = 0
    """0 if the next ones were left for other workers."""
    suspects: int = 0
    endings: int = 0
    priority: int = 0
    """Of the most urgent that waits."""

    def __bool__(self) -> bool:
        return bool(self.waiting or self.suspects or self.endings)

    def has_work_for(self, room: Room) -> bool:
        return (
            min(self.waiting, room.slots, room.tokens) > 0
            or (self.waiting > 0 and self.priority < max(room.displaceable, default=self.priority))
            or min(self.endings, room.endings) > 0
            or (self.suspects > 0 and room.suspect)
        )


@dataclass(kw_only=True, slots=True, eq=False)
class Claim:
    """One lease on one request. A request that is claimed again gets a new `Claim`."""

    id: str
    entry_id: str
    ticket: bytes
    token: bytes
    size: int
    attempts: int
    wants_json: bool
    isolated: bool
    progress_length: int
    verdict: RequestError | None
    """Why the request must end without running."""
    fields: dict[bytes, bytes]
    """Empty for a large entry until it is loaded, and for one that is gone."""
    prefix: str = ""
    """Of its queue's keys."""
    clock: RedisClock = field(default_factory=RedisClock)
    """Of the Redis node that holds it. Every moment in a result is on this clock."""
    priority: int = 0
    tenant: str = ""
    adapter: str = ""
    commits: int = 0
    digest: str = ""

    @property
    def arrival_ms(self) -> int:
        return int(self.entry_id.partition("-")[0])

    @property
    def host_arrival_ms(self) -> int:
        """The arrival on this host's clock."""
        return self.arrival_ms - self.clock.ahead_ms


@dataclass(frozen=True, slots=True)
class Loaded:
    """All that a claim refers to, not yet decoded."""

    priority: int
    blobs: dict[int, bytes | None]
    progress: list[bytes]


@dataclass(kw_only=True, slots=True)
class Claimed:
    claims: list[Claim]
    strays: list[bytes]
    """Entries that will not run. Pass them to `Consumer.settle`."""
    more: bool
    """Whether another call has work to do at once."""
    backlog: Backlog
    seconds_until_due: float
    """When to look again for what nothing announces: a lapse, a deadline, or a request left for another."""


@dataclass(slots=True)
class Commit:
    claim: Claim
    action: Action
    result: Result | None = None
    progress: bytes | None = None
    tokens: int = 0
    """Of the prompt and all output so far, for fair share. With 0, an estimate from the size stands."""
