"""One line of tokens, as the scheduler sees it."""

import enum
from dataclasses import dataclass, field

from tailrace_engine.core_messages import CoreRequest
from tailrace_engine.scheduling.block_pool import chain_hash, root_hash


class Status(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    SWAPPED = enum.auto()
    FINISHED = enum.auto()


_FINISHED = Status.FINISHED  # looking up an enum's member is slow, and every step asks of every sequence


@dataclass(eq=False, slots=True)
class Sequence:
    """It has known tokens and computed tokens, and a step closes the gap."""

    request: CoreRequest
    index: int
    token_ids: list[int]  # prompt and output; only ever appended to

    # Set by the core, for features that the scheduler need not know.
    lockstep: bool = False  # the host must see each token before the next is drawn
    paused: bool = False  # nothing of it may be computed for now
    held: bool = False  # not to be admitted yet, nor any sequence that starts from it
    awaits_siblings: bool = False  # paused until other sequences run, so it must not keep them out
    forks_to_come: int = 0  # sequences that it will fork into at its first token, which will need rows
    score_from: int | None = None  # the first position whose logits are still wanted, so no cache may skip it
    states_from: int | None = None  # and the same for final hidden states
    donor: "Sequence | None" = None  # whose blocks it starts from
    donor_tokens: int = 0  # how many leading tokens they have in common
    lookahead: list[int] = field(default_factory=list)  # guesses in flight, which `computed` does not count

    # Set by the scheduler.
    number: int = 0
    group: int = 0  # the number of the first sequence that it descends from by forks
    status: Status = Status.WAITING
    row: int = -1
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is written once every launched step has run
    settled: int = 0  # `computed` before the step being planned
    unread: int = 0  # tokens drawn on the device that the host has not seen
    steps_in_flight: int = 0
    published_blocks: int = 0
    cached_tokens: int = 0
    swapped_blocks: int = 0
    hashes: list[bytes] = field(default_factory=list)
    salts: dict[int, bytes] | None = None

    prompt_length: int = field(init=False)
    max_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.request.prompt_token_ids)
        self.max_length = self.prompt_length + self.request.params.max_tokens

    @property
    def finished(self) -> bool:
        return self.status is _FINISHED

    @property
    def seed(self) -> int:
        return self.request.seed + self.index

    @property
    def known(self) -> int:
        return len(self.token_ids) + self.unread

    @property
    def reusable(self) -> int:
        """How many leading tokens need not be computed. The last always is, because its logits are needed."""
        limits = self.known - 1, self.score_from, self.states_from
        return min(limit for limit in limits if limit is not None)

    @property
    def gap(self) -> int:
        """How many tokens could be computed now."""
        if self.paused or self.awaits_siblings:
            return 0
        known = len(self.token_ids) + self.unread
        if self.unread and (self.lockstep or self.lookahead or known >= self.max_length):
            return 0
        return known - self.computed

    @property
    def can_start(self) -> bool:
        """Whether a waiting sequence may be admitted now. A fork waits until its donor's KV is written."""
        donor = self.donor
        if self.held or (donor is not None and donor.held):
            return False
        if donor is not None and donor.status is Status.RUNNING and donor.settled < self.donor_tokens:
            return False
        return not self.steps_in_flight and self.gap > 0

    def urgency(self) -> tuple[int, int, int, int]:
        """Lower runs sooner and is preempted later. A group's sequences stay together in this order."""
        return self.request.priority, self.request.arrival_ms, self.group, self.number

    def group_urgency(self) -> tuple[int, int, int]:
        """The part of `urgency` that its whole group shares."""
        return self.urgency()[:-1]

    def hash_blocks(self, count: int, block_size: int) -> list[bytes]:
        """The chained hashes of at least the first `count` blocks."""
        if self.salts is None:
            self.salts = self.request.block_salts(block_size)
        for block in range(len(self.hashes), count):
            previous = self.hashes[-1] if block else root_hash(self.request.cache_salt)
            token_ids = self.token_ids[block * block_size : (block + 1) * block_size]
            self.hashes.append(chain_hash(previous + self.salts.get(block, b""), token_ids))
        return self.hashes
