"""Fills each step's token budget from the running and the waiting sequences, most urgent first."""

from collections import Counter

from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.scheduling import priorities
from tailrace_engine.scheduling.budget import budget_for
from tailrace_engine.scheduling.placement import Placement
from tailrace_engine.scheduling.sequence import Sequence
from tailrace_engine.scheduling.step_plan import Span, StepPlan

_STEPS_OF_BACKLOG = 8
"""How much prefill to hold before reporting no room. The rest is better left where any worker can take it."""


class Scheduler:
    """It decides who runs. `Budget` says for how many tokens, and `Placement` in which row and blocks."""

    def __init__(self, info: CoreInfo, prefix_caching: bool) -> None:
        self._info, self._block_size = info, info.block_size
        self._placement = placement = Placement(info, prefix_caching)
        self._budget = budget_for(info, placement)
        self._planned: list[Sequence] = []
        self.pool, self.running, self.waiting = placement.pool, placement.running, placement.waiting
        self.computed_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting) or not self._placement.plan.is_empty

    @property
    def preemptions(self) -> int:
        return self._placement.preemptions

    def add(self, sequence: Sequence) -> None:
        self._placement.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Safe with a step in flight: whoever gets the blocks next writes them in a later step."""
        self._placement.finish(sequence)

    def schedule(self) -> tuple[StepPlan, list[Sequence]]:
        """The next step, which must be run, and the sequence of each of its spans."""
        self._budget.open(reserved=priorities.make_way(self._placement, self._info.max_step_tokens))
        preemptions = self.preemptions
        self._continue_running()
        self._budget.release_reserved()
        if self.preemptions == preemptions:  # or blocks are short already
            self._admit_waiting()
        self.computed_tokens += self._budget.close()
        planned, self._planned = self._planned, []
        return self._placement.take_plan(), planned

    def take_displaced(self) -> list[int]:
        """The keys of the requests that lost their room to a more urgent priority since the last call."""
        displaced = sorted(self._placement.displaced)
        self._placement.displaced.clear()
        return displaced

    def room(self) -> tuple[int, int]:
        """How many more sequences could start soon, and how many prompt tokens they could bring."""
        sequences = self._info.max_seqs - len(self.running) - len(self.waiting)
        if sequences > 0:
            sequences -= sum([s.forks_to_come for s in self.running + self.waiting])
        if sequences <= 0:
            return 0, 0
        waiting = sum([s.known - (s.donor_tokens if s.donor else 0) for s in self.waiting])
        prefilling = sum([s.prompt_length - s.computed for s in self.running if s.computed < s.prompt_length])
        free = (self.pool.free_count - len(self.running)) * self._block_size  # each keeps one to grow into
        backlog = _STEPS_OF_BACKLOG * self._info.max_step_tokens - prefilling
        return sequences, max(0, min(free, backlog) - waiting)

    def _continue_running(self) -> None:
        for sequence in self.running.copy():
            if not sequence.blocks:  # It was preempted for an earlier one.
                continue
            sequence.settled = sequence.computed
            if count := self._budget.allows(sequence):
                end = sequence.computed + count
                if end <= len(sequence.blocks) * self._block_size or self._placement.grow(sequence, end):
                    self._add_span(sequence, count)

    def _admit_waiting(self) -> None:
        """A group that has begun gets its rows before any later one, so its sequences run together.

        If it cannot have them all, its beams take turns in those that it has. So it never waits for an
        unrelated sequence to end.
        """
        if not self.waiting:
            return
        placement, place = self._placement, 0
        running_groups = {sequence.group for sequence in self.running}
        kept = Counter({s.group_urgency(): s.forks_to_come for s in self.running if s.forks_to_come})
        while self._budget.tokens and place < len(self.waiting):
            sequence = self.waiting[place]
            group = sequence.group_urgency()
            if not sequence.can_start:
                if sequence.group in running_groups:
                    kept[group] += 1
                place += 1
                continue
            kept_ahead = sum(rows for other, rows in kept.items() if other < group)
            if len(placement.free_rows) > kept_ahead and placement.admit(sequence):
                running_groups.add(sequence.group)
                if sequence.forks_to_come:
                    kept[group] += sequence.forks_to_come
                if count := self._budget.allows(sequence):
                    self._add_span(sequence, count)
            elif victim := placement.idle_beam(sequence):
                placement.preempt_for(sequence, victim)
            else:
                priorities.displace_overtaken(placement)
                break

    def _add_span(self, sequence: Sequence, count: int) -> None:
        end = sequence.computed + count
        draws = end == len(sequence.token_ids) + sequence.unread and end < sequence.max_length
        self._placement.plan.spans.append(Span(sequence.row, sequence.computed, count, draws))
        self._planned.append(sequence)
        self._budget.tokens -= count
        sequence.computed = end
        sequence.unread += draws
        sequence.steps_in_flight += 1
        if end // self._block_size > sequence.published_blocks:
            self._placement.publish(sequence)
