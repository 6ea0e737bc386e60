"""Where each sequence is: running in a row and some blocks, swapped to the host, or waiting with nothing."""

import itertools
from bisect import insort

from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.scheduling.block_pool import BlockPool
from tailrace_engine.scheduling.sequence import Sequence, Status
from tailrace_engine.scheduling.step_plan import NewRow, StepPlan, SwapIn


class Placement:
    """Every move is written in `plan`, for the runner to repeat."""

    def __init__(self, info: CoreInfo, prefix_caching: bool) -> None:
        self.running: list[Sequence] = []  # both in order of urgency
        self.waiting: list[Sequence] = []  # the swapped ones too
        self.pool = BlockPool(info.kv_blocks)
        self.free_rows = list(reversed(range(info.max_seqs)))
        self.plan = StepPlan()
        self.preemptions = 0
        self.displaced: set[int] = set()  # keys of the requests that lost their room to a higher priority
        self._block_size, self._prefix_caching = info.block_size, prefix_caching
        self._free_swap_blocks = info.swap_blocks
        self._numbers = itertools.count()

    def take_plan(self) -> StepPlan:
        plan, self.plan = self.plan, StepPlan()
        return plan

    def add(self, sequence: Sequence) -> None:
        sequence.number = next(self._numbers)
        sequence.group = sequence.donor.group if sequence.donor else sequence.number
        insort(self.waiting, sequence, key=Sequence.urgency)

    def finish(self, sequence: Sequence) -> None:
        if sequence.status is Status.RUNNING:
            self._vacate(sequence)
        elif not sequence.finished:
            self.waiting.remove(sequence)
            self._leave_swap(sequence, 0, [])
        sequence.status, sequence.donor, sequence.held = Status.FINISHED, None, False

    def needs(self, sequence: Sequence) -> tuple[int, int]:
        """The free blocks that admitting it would take, and the tokens that it would have to compute."""
        source, reused = self._reusable_kv(sequence)
        in_use = self.pool.count_in_use(source[: reused // self._block_size])
        return self._blocks_for(sequence.known) - in_use, sequence.known - max(reused, sequence.computed)

    def admit(self, sequence: Sequence) -> bool:
        """Give it a row and blocks for all its known tokens, starting from as much KV as exists."""
        if not self.free_rows:
            return False
        source, reused = self._reusable_kv(sequence)
        shared = reused // self._block_size
        blocks = self.pool.acquire(source[:shared], self._blocks_for(sequence.known) - shared)
        if blocks is None:
            return False
        if sequence.computed > reused:  # only a swapped sequence keeps its count
            self._leave_swap(sequence, shared, blocks[shared : sequence.swapped_blocks])
        else:
            self._leave_swap(sequence, 0, [])
            if reused % self._block_size:  # it is about to write to a block that its donor holds
                self.plan.copies.append((source[shared], blocks[shared]))
            sequence.computed = sequence.cached_tokens = reused
        sequence.status, sequence.row, sequence.blocks = Status.RUNNING, self.free_rows.pop(), blocks
        sequence.settled, sequence.published_blocks, sequence.donor = 0, shared, None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=Sequence.urgency)
        self.plan.new_rows.append(_new_row(sequence))
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Find blocks for `length` tokens, at the cost of the least urgent, which may be this one."""
        while length > len(sequence.blocks) * self._block_size:
            if blocks := self.pool.acquire([], 1):
                self.plan.new_blocks.append((sequence.row, len(sequence.blocks), blocks[0]))
                sequence.blocks += blocks
            elif self.preempt_for(sequence) is sequence:
                return False
        return True

    def publish(self, sequence: Sequence) -> None:
        """Put its full blocks in the prefix cache.

        That is done before they are written, so that requests which arrive together share them: each layer
        stores the whole batch's KV before it attends.
        """
        full_blocks = min(sequence.computed, len(sequence.token_ids)) // self._block_size
        if self._prefix_caching:
            hashes = sequence.hash_blocks(full_blocks, self._block_size)
            for place in range(sequence.published_blocks, full_blocks):
                self.pool.publish(sequence.blocks[place], hashes[place])
        sequence.published_blocks = max(sequence.published_blocks, full_blocks)

    def idle_beam(self, claimant: Sequence) -> Sequence | None:
        """The least urgent sequence that only waits for its siblings, in the claimant's group or behind it.

        One that this step copies a block from is passed over, because that block must not change hands yet.
        """
        sources, place = {source for source, _ in self.plan.copies}, claimant.group_urgency()
        for other in reversed(self.running):
            if other.group_urgency() < place:
                break
            if other.awaits_siblings and sources.isdisjoint(other.blocks):
                return other
        return None

    def preempt_for(self, claimant: Sequence, victim: Sequence | None = None) -> Sequence:
        """Swap out a running sequence, or drop its KV if there is no room. Returns it.

        By default it is the least urgent, or an idle beam of that one's group, whose siblings can then go on.
        """
        victim = victim or self.idle_beam(self.running[-1]) or self.running[-1]
        if victim.request.priority > claimant.request.priority:
            self.displaced.add(victim.request.key)
        used = victim.blocks[: self._blocks_for(victim.computed)]
        if len(used) <= self._free_swap_blocks:
            self.plan.swap_out[victim.number] = used
            self._free_swap_blocks -= len(used)
            victim.status, victim.swapped_blocks = Status.SWAPPED, len(used)
        else:
            victim.status, victim.computed = Status.WAITING, 0
        self._vacate(victim)
        insort(self.waiting, victim, key=Sequence.urgency)
        self.preemptions += 1
        return victim

    def _reusable_kv(self, sequence: Sequence) -> tuple[list[int], int]:
        """Blocks that hold the sequence's start, from the prefix cache or its donor, and how many tokens."""
        limit = sequence.reusable
        count = limit // self._block_size if self._prefix_caching else 0
        cached = self.pool.find_prefix(sequence.hash_blocks(count, self._block_size)[:count])
        donor, donated = sequence.donor, min(limit, sequence.donor_tokens)
        if donor is not None and donor.status is Status.RUNNING and donated > len(cached) * self._block_size:
            return donor.blocks, donated
        return cached, len(cached) * self._block_size

    def _leave_swap(self, sequence: Sequence, skipped: int, blocks: list[int]) -> None:
        """If it is swapped, free its host memory, after restoring to `blocks` what follows `skipped`."""
        if sequence.status is Status.SWAPPED:
            self.plan.swap_in.append(SwapIn(sequence.number, skipped, blocks))
            self._free_swap_blocks += sequence.swapped_blocks

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        self.free_rows.append(sequence.row)
        sequence.blocks = []

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _new_row(sequence: Sequence) -> NewRow:
    return NewRow(
        row=sequence.row,
        token_ids=sequence.token_ids.copy(),
        blocks=sequence.blocks.copy(),
        prompt_length=sequence.prompt_length,
        params=sequence.request.params,
        seed=sequence.seed,
        score_from=sequence.score_from,
        extras=sequence.request.extras,
    )
