"""One sample or beam of a request, as the scheduler sees it."""

import enum
from dataclasses import dataclass, field

from tailrace_engine.kv_cache.block_pool import chain_hash, root_hash
from tailrace_engine.kv_cache.manager import BlockTables
from tailrace_engine.messages import CoreRequest


class Status(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    SWAPPED = enum.auto()
    FINISHED = enum.auto()


_FINISHED = Status.FINISHED  # Looking up an enum's member is slow, and every step tests every sequence.


@dataclass(eq=False, slots=True)
class Sequence:
    """Each step brings `num_computed_tokens` closer to `num_tokens`. That covers prefill and decode alike."""

    request: CoreRequest
    index: int
    token_ids: list[int]  # The prompt and the output. The list only grows.

    # The sequence's group and the core's plugins set these, to steer the scheduler.
    lockstep: bool = False  # The host must see each token before the next is sampled.
    awaits_grammar: bool = False  # Its next token mask is being computed.
    awaits_kv: bool = False  # A KV store may have its prompt, so neither it nor its forks are admitted yet.
    awaits_siblings: bool = False  # It is a beam that cannot go on until the other beams have run.
    num_pending_forks: int = 0  # It forks into this many more beams at its first token, which need rows.
    prompt_logprobs_from: int | None = None  # No cache hit may skip this position, whose logits are wanted.
    states_from: int | None = None  # No cache hit may skip this position, whose hidden state is wanted.
    fork_parent: "Sequence | None" = None
    num_forked_tokens: int = 0  # how many leading tokens it has in common with `fork_parent`
    draft_token_ids: list[int] = field(default_factory=list)  # a proposal for the next step only
    draft_masks: list[bytes] = field(default_factory=list)  # its grammar's mask after each draft token

    # The scheduler sets these.
    id: int = 0
    group_id: int = 0  # the ID of the first sequence that it descends from by forks
    status: Status = Status.WAITING
    row: int = -1  # in the runner's input batch
    tables: BlockTables = field(default_factory=BlockTables)
    num_computed_tokens: int = 0  # These have KV once every planned step has run. Drafts do not count.
    num_launched_tokens: int = 0  # `num_computed_tokens` before the step that is being planned
    num_unread_tokens: int = 0  # Steps in flight sample these, and the host has not read them yet.
    num_cached_tokens: int = 0
    fork_position: int = 0  # where its newest fork starts
    steps_in_flight: int = 0
    scheduled_drafts: list[int] = field(default_factory=list)  # A step in flight is verifying these.
    block_hashes: list[bytes] = field(default_factory=list)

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
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_unread_tokens

    @property
    def num_own_tokens(self) -> int:
        """Those that it will not get from a fork's parent, with any that go to an encoder."""
        if self.fork_parent:
            return self.num_tokens - self.num_forked_tokens
        return self.num_tokens + self.request.source_length

    @property
    def num_reusable_tokens(self) -> int:
        """How many leading tokens may come from a cache. The last never does, as its logits are needed."""
        limits = self.num_tokens - 1, self.prompt_logprobs_from, self.states_from
        return min(limit for limit in limits if limit is not None)

    @property
    def num_ready_tokens(self) -> int:
        """How many tokens could be computed now."""
        if self.awaits_grammar or self.awaits_siblings:
            return 0
        num_tokens = len(self.token_ids) + self.num_unread_tokens
        if self.num_unread_tokens and (
            self.lockstep or self.scheduled_drafts or num_tokens >= self.max_length
        ):
            return 0
        return num_tokens - self.num_computed_tokens

    @property
    def can_start(self) -> bool:
        """Whether a waiting sequence may be admitted now. A fork waits until its parent's KV is written."""
        parent = self.fork_parent
        if self.awaits_kv or (parent is not None and parent.awaits_kv):
            return False
        if parent and parent.status is Status.RUNNING and parent.num_launched_tokens < self.num_forked_tokens:
            return False
        return not self.steps_in_flight and self.num_ready_tokens > 0

    def rank(self) -> tuple[int, int, int, int]:
        """A lower rank runs sooner and is preempted later. A group's sequences stay together."""
        return self.request.priority, self.request.arrival_ms, self.group_id, self.id

    def group_rank(self) -> tuple[int, int, int]:
        return self.rank()[:-1]

    def hash_blocks(self, count: int, block_size: int) -> list[bytes]:
        """The chained hashes of at least the first `count` blocks.

        A placeholder's digest joins the chain at the block in which the placeholder starts.
        """
        hashes, salts = self.block_hashes, dict[int, bytes]()
        if len(hashes) < count:
            for each in self.request.placeholders:
                block = each.start // block_size
                salts[block] = salts.get(block, b"") + b"%d:%d:%s" % (each.start, each.length, each.digest)
        for block in range(len(hashes), count):
            previous = hashes[-1] if block else root_hash(self.request.cache_salt)
            token_ids = self.token_ids[block * block_size : (block + 1) * block_size]
            hashes.append(chain_hash(previous + salts.get(block, b""), token_ids))
        return hashes
