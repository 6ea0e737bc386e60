"""Fills each step's token budget: the most urgent priority first, running before waiting, then by arrival."""

import itertools
from bisect import insort
from collections import Counter, deque

from tailrace_engine.core.sequence import Sequence, Status
from tailrace_engine.kv_cache.manager import KVCacheManager, Prefix
from tailrace_engine.messages import CoreInfo
from tailrace_engine.step_plan import NewRow, Span, StepPlan

_STEPS_OF_BACKLOG = 8
"""How much prefill to hold before reporting no capacity. The rest is better left for any worker to take."""


class Scheduler:
    """It decides which sequences run, in which rows and for how many tokens. `kv` decides their blocks."""

    def __init__(self, info: CoreInfo, prefix_caching: bool, max_drafts: int = 0) -> None:
        self.kv = KVCacheManager(info.cache_shape, info.swap_blocks)
        self.running: list[Sequence] = []  # in order of rank
        self.waiting: list[Sequence] = []  # in order of rank, swapped sequences included
        self.computed_tokens = self.preemptions = self.drafted_tokens = self.accepted_tokens = 0
        # Memory and graphs are prepared for a full batch, so drafts take only the places of absent rows.
        self.max_samples = min(info.max_step_tokens, max(info.max_seqs, 1 + max_drafts))
        self._info, self._block_size, self._prefix_caching = info, info.block_size, prefix_caching
        self._max_tokens = info.max_step_tokens - info.overrun_tokens
        self._free_rows = list(reversed(range(info.max_seqs)))
        self._ids = itertools.count()
        self._displaced: set[int] = set()
        self._sizes_in_flight: deque[int] = deque(maxlen=info.stages - 1)
        # These describe the step that is being planned.
        self._plan, self._scheduled = StepPlan(), list[Sequence]()
        self._token_budget = self._encoder_tokens = self._overrun = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.kv.changes.swap_in)

    def add(self, sequence: Sequence) -> None:
        sequence.id = sequence.group_id = next(self._ids)
        if parent := sequence.fork_parent:
            sequence.group_id, parent.fork_position = parent.group_id, sequence.num_forked_tokens
        self._start_waiting(sequence)

    def finish(self, sequence: Sequence) -> None:
        if sequence.status is Status.RUNNING:
            self._vacate(sequence)
        elif not sequence.finished:
            self._stop_waiting(sequence)
            if sequence.status is Status.SWAPPED:
                self.kv.swap_in(sequence.id)
        sequence.status, sequence.fork_parent, sequence.awaits_kv = Status.FINISHED, None, False

    def schedule(self) -> tuple[StepPlan, list[Sequence]]:
        """The next step, which must be run, and the sequence of each of its spans."""
        reserved = self._preempt_lower_priorities()
        size = self._step_size(reserved)
        self._token_budget, self._encoder_tokens, self._overrun = size - reserved, 0, 0
        preemptions = self.preemptions
        self._schedule_running()
        self._token_budget += reserved
        if self.waiting and self.preemptions == preemptions:  # After a preemption, blocks are short already.
            self._schedule_waiting()
        num_tokens = size + self._overrun - self._token_budget
        self._sizes_in_flight.append(num_tokens)
        self.computed_tokens += num_tokens + self._schedule_drafts(num_tokens)

        plan, scheduled = self._plan, self._scheduled
        self._plan, self._scheduled = StepPlan(), []
        plan.blocks = self.kv.take_changes()
        return plan, scheduled

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Keep the KV of the first `count` scheduled drafts, and roll the others back.

        The prefix cache, swapping and forks all go by `num_computed_tokens`, so none of them ever meets a
        rejected token's KV, and the sequence's next step overwrites it.
        """
        sequence.scheduled_drafts = []
        self.accepted_tokens += count
        if sequence.status is Status.RUNNING:  # Otherwise it has ended or was preempted, and has no blocks.
            sequence.num_computed_tokens += count
            length = sequence.num_computed_tokens
            self.kv.roll_back(sequence.tables, length, self._hashes(sequence, length))

    def take_displaced(self) -> list[int]:
        """The keys of the requests that have lost their place to a higher priority since the last call."""
        displaced, self._displaced = self._displaced, set()
        return sorted(displaced)

    def capacity(self) -> tuple[int, int]:
        """How many more sequences could start soon, and how many prompt tokens they could bring."""
        rows = self._info.max_seqs - len(self.running) - len(self.waiting)
        if rows > 0:
            rows -= sum([s.num_pending_forks for s in self.running + self.waiting])
        if rows <= 0:
            return 0, 0
        waiting = sum([s.num_own_tokens for s in self.waiting])
        waiting -= self.kv.num_shared_waiting_tokens()
        prefilling = sum(
            [
                s.prompt_length - s.num_computed_tokens
                for s in self.running
                if s.num_computed_tokens < s.prompt_length
            ]
        )
        free = self.kv.num_free_prompt_tokens(spare=len(self.running))
        backlog = _STEPS_OF_BACKLOG * self._max_tokens - prefilling
        return rows, max(0, min(free, backlog) - waiting)

    def num_ready_tokens(self) -> int:
        """About how many tokens the next step would compute if it had no budget."""
        tokens = sum([sequence.num_ready_tokens for sequence in self.running])
        free_tokens = self.kv.num_free_blocks * self._block_size
        for sequence in self.waiting[: len(self._free_rows)]:
            free_tokens -= sequence.num_tokens
            if free_tokens < 0:
                break
            tokens += sequence.num_ready_tokens
        return tokens

    def _start_waiting(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=Sequence.rank)
        if not sequence.fork_parent:  # A fork's prefix is in its parent's blocks.
            self.kv.want(sequence.id, self._hashes(sequence, sequence.num_reusable_tokens))

    def _stop_waiting(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.kv.stop_wanting(sequence.id)

    def _step_size(self, reserved: int) -> int:
        """A pipeline's stages idle when its steps are unequal, so each step takes one stage's share."""
        if self._info.stages == 1:
            return self._max_tokens
        share = -(-(sum(self._sizes_in_flight) + self.num_ready_tokens()) // self._info.stages)
        return min(self._max_tokens, max(1, share) + reserved)

    def _schedule_running(self) -> None:
        for sequence in self.running.copy():
            if not sequence.tables.capacity:  # It has just been preempted for an earlier sequence.
                continue
            sequence.num_launched_tokens = sequence.num_computed_tokens
            if count := self._tokens_in_budget(sequence):
                end = sequence.num_computed_tokens + count
                if end <= sequence.tables.capacity or self._grow(sequence, end):
                    self._add_span(sequence, count)

    def _schedule_waiting(self) -> None:
        """A group that has begun gets its rows before any later one, so its sequences run together.

        If a group cannot have all its rows, its beams take turns in those that it has. So it never waits for
        an unrelated sequence to end.
        """
        running_groups = {sequence.group_id for sequence in self.running}
        kept_rows = Counter(
            {s.group_rank(): s.num_pending_forks for s in self.running if s.num_pending_forks}
        )
        place = 0
        while self._token_budget and place < len(self.waiting):
            sequence = self.waiting[place]
            group = sequence.group_rank()
            if not sequence.can_start or not self._fits_encoder_budget(self._encoder_cost(sequence)):
                if sequence.group_id in running_groups:
                    kept_rows[group] += 1
                place += 1
                continue
            if self._awaits_snapshot(sequence):
                break
            kept_ahead = sum(rows for other, rows in kept_rows.items() if other < group)
            if len(self._free_rows) > kept_ahead and self._admit(sequence):
                running_groups.add(sequence.group_id)
                if sequence.num_pending_forks:
                    kept_rows[group] += sequence.num_pending_forks
                if count := self._tokens_in_budget(sequence):
                    self._add_span(sequence, count)
            elif victim := self._idle_beam(sequence):
                self._preempt(sequence, victim)
            else:
                self._note_overtaken()
                break

    def _awaits_snapshot(self, sequence: Sequence) -> bool:
        """Unlike KV, a recurrent state cannot be shared in the step that writes it, only in the next."""
        unwritten = self.kv.states.unwritten.keys()
        return bool(unwritten) and not unwritten.isdisjoint(
            self._hashes(sequence, sequence.num_reusable_tokens)
        )

    def _schedule_drafts(self, num_tokens: int) -> int:
        """Lengthen decode spans with their proposed drafts, in the room that real tokens have left."""
        plan, total = self._plan, 0
        room = min(self._max_tokens - num_tokens, self.max_samples - len(plan.spans))
        for span, sequence in zip(plan.spans, self._scheduled, strict=True):
            if not (sequence.draft_token_ids and span.samples and span.count == 1):
                continue
            drafts, first = sequence.draft_token_ids[: max(0, room - total)], span.start + 1
            # Drafts preempt nothing, and leave each running sequence a block to grow into.
            tables, end = sequence.tables, first + len(drafts)
            if end > tables.capacity:
                self.kv.append_slots(tables, span.row, span.start, end, spare=len(self.running))
            count = min(len(drafts), tables.capacity - first)
            if tables.state and span.state:
                count = self.kv.plan_draft_states(tables.state, span.state, count, len(self.running))
            drafts = sequence.scheduled_drafts = drafts[:count]
            plan.new_tokens += [(span.row, position, token) for position, token in enumerate(drafts, first)]
            span.count, span.num_drafts = 1 + len(drafts), len(drafts)
            total += len(drafts)
        self.drafted_tokens += total
        return total

    def _tokens_in_budget(self, sequence: Sequence) -> int:
        """How many tokens a sequence gets now. The encoder's work for their placeholders is then spent."""
        ready = sequence.num_ready_tokens
        count = ready if ready < self._token_budget else self._token_budget  # `min` is slow on this hot path.
        start = sequence.num_computed_tokens
        if start < sequence.prompt_length:
            for each in sequence.request.placeholders:
                if count and each.start < start + count and start < each.start + each.length:
                    if not self._fits_encoder_budget(each.encoder_tokens):
                        return max(0, each.start - start)
                    if each.bidirectional and (missing := each.start + each.length - start - count) > 0:
                        if start < each.start or not self._take_overrun(missing):
                            return max(0, each.start - start)
                        count += missing
                    self._encoder_tokens += each.encoder_tokens
        return count

    def _take_overrun(self, tokens: int) -> bool:
        """Raise the step's budget, for a chunk that can neither end inside a placeholder nor stop before it.

        The tokens of a bidirectional placeholder need each other's keys. A chunk may still start inside one,
        after a prefix hit, because the hash of those cached blocks covers the whole placeholder.
        """
        if self._overrun + tokens > self._info.overrun_tokens:
            return False
        self._overrun += tokens
        self._token_budget += tokens
        return True

    def _fits_encoder_budget(self, tokens: int) -> bool:
        """Encoders have their own budget, so they never crowd out a decode. A step's first item fits."""
        return not (tokens and self._encoder_tokens) or self._encoder_tokens + tokens <= self._max_tokens

    def _encoder_cost(self, sequence: Sequence) -> int:
        encoder_input = sequence.request.encoder_input
        return self.kv.cross.num_encoder_tokens(encoder_input) if encoder_input else 0

    def _add_span(self, sequence: Sequence, count: int) -> None:
        end = sequence.num_computed_tokens + count
        samples = end == len(sequence.token_ids) + sequence.num_unread_tokens and end < sequence.max_length
        span = Span(sequence.row, sequence.num_computed_tokens, count, samples)
        if state := sequence.tables.state:
            hashes = self._hashes(sequence, end)
            span.state = self.kv.plan_state(
                state, end, hashes, sequence.prompt_length, sequence.fork_position
            )
        self._plan.spans.append(span)
        self._scheduled.append(sequence)
        self._token_budget -= count
        sequence.num_computed_tokens = end
        sequence.num_unread_tokens += samples
        sequence.steps_in_flight += 1
        if end // self._block_size > sequence.tables.num_hashed and self._prefix_caching:
            hashes = self._hashes(sequence, end)
            self.kv.cache_blocks(sequence.tables, hashes, len(hashes))

    def _hashes(self, sequence: Sequence, end: int) -> list[bytes]:
        """The hashes of the full blocks before `end`, as far as the host has read the tokens."""
        count = min(end, len(sequence.token_ids)) // self._block_size if self._prefix_caching else 0
        return sequence.hash_blocks(count, self._block_size)[:count]

    def _admit(self, sequence: Sequence) -> bool:
        """Give a sequence a row and blocks, starting from as much KV as exists."""
        prefix, start = self._reusable_kv(sequence)
        request, encoder_cost = sequence.request, self._encoder_cost(sequence)
        tables = self.kv.allocate(prefix, start, sequence.num_tokens, request.encoder_input)
        if tables is None:
            return False
        is_restored = start > prefix.num_tokens
        if sequence.status is Status.SWAPPED:
            self.kv.swap_in(sequence.id, tables if is_restored else None)
        if not is_restored:
            sequence.num_computed_tokens = sequence.num_cached_tokens = start
        if not encoder_cost:
            sequence.num_cached_tokens += request.source_length
        self._encoder_tokens += encoder_cost
        sequence.status, sequence.row, sequence.tables = Status.RUNNING, self._free_rows.pop(), tables
        sequence.num_launched_tokens, sequence.fork_parent = 0, None
        self._stop_waiting(sequence)
        insort(self.running, sequence, key=Sequence.rank)
        self._plan.new_rows.append(
            NewRow(
                row=sequence.row,
                token_ids=sequence.token_ids.copy(),
                blocks={group: table.copy() for group, table in tables.blocks.items()},
                prompt_length=sequence.prompt_length,
                params=request.params,
                seed=sequence.seed,
                prompt_logprobs_from=sequence.prompt_logprobs_from,
                state_range=request.state_range,
                placeholders=request.placeholders,
                encoder_input=request.encoder_input if encoder_cost else None,
                encoder_length=request.source_length,
                attachments=request.attachments,
            )
        )
        return True

    def _reusable_kv(self, sequence: Sequence) -> tuple[Prefix, int]:
        """The longest prefix that a waiting sequence can share, and the position at which it would go on.

        That position is past the prefix only for a swapped sequence.
        """
        limit = sequence.num_reusable_tokens
        prefix = self.kv.find_prefix(self._hashes(sequence, limit))
        parent, forked = sequence.fork_parent, min(limit, sequence.num_forked_tokens)
        if parent is not None and parent.status is Status.RUNNING and forked > prefix.num_tokens:
            prefix = self.kv.fork_prefix(parent.tables, forked) or prefix
        return prefix, max(prefix.num_tokens, sequence.num_computed_tokens)

    def _grow(self, sequence: Sequence, end: int) -> bool:
        """Find slots up to `end`, by preempting the last in rank, which may be this sequence."""
        while not self.kv.append_slots(sequence.tables, sequence.row, sequence.num_computed_tokens, end):
            if self._preempt(sequence) is sequence:
                return False
        return True

    def _preempt(self, claimant: Sequence, victim: Sequence | None = None) -> Sequence:
        """Swap out a running sequence, or drop its KV if the host has no room. Returns that sequence.

        By default it is the last in rank, or an idle beam of that one's group, whose siblings can then go on.
        """
        victim = victim or self._idle_beam(self.running[-1]) or self.running[-1]
        if victim.request.priority > claimant.request.priority:
            self._displaced.add(victim.request.key)
        if self.kv.swap_out(victim.id, victim.tables, victim.num_computed_tokens):
            victim.status = Status.SWAPPED
        else:
            victim.status, victim.num_computed_tokens = Status.WAITING, 0
        self._vacate(victim)
        self._start_waiting(victim)
        self.preemptions += 1
        return victim

    def _idle_beam(self, claimant: Sequence) -> Sequence | None:
        """The last beam that only waits for its siblings, in the claimant's group or behind it."""
        group = claimant.group_rank()
        for other in reversed(self.running):
            if other.group_rank() < group:
                break
            if other.awaits_siblings and not self.kv.is_copy_source(other.tables):
                return other
        return None

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.kv.free(sequence.tables)
        self._free_rows.append(sequence.row)

    def _preempt_lower_priorities(self) -> int:
        """Free rows and blocks for waiting sequences of a higher priority. Returns the tokens they need."""
        running, kv = self.running, self.kv
        rows = blocks = reserved = 0
        claimants: list[Sequence] = []
        for sequence in self.waiting:  # Victims join this list behind the sequence, so the loop is safe.
            priority = sequence.request.priority
            if not running or running[-1].request.priority <= priority:
                break
            if not sequence.can_start:
                continue
            peers = [other for other in running if other.request.priority <= priority]
            preemptible_blocks = sum(kv.num_held_blocks(other.tables) for other in running[len(peers) :])
            prefix, start = self._reusable_kv(sequence)
            rows, blocks = rows + 1, blocks + kv.allocation_cost(prefix, start, sequence.num_tokens)
            tokens_left = self._max_tokens - reserved - sum(p.num_ready_tokens for p in peers)
            if tokens_left <= 0 or blocks > kv.num_free_blocks + preemptible_blocks:
                break
            claimants.append(sequence)
            if not self._sources_fit(claimants, peers):
                break
            while (
                rows > len(self._free_rows)
                or blocks > kv.num_free_blocks
                or not self._sources_fit(claimants, running)
            ):
                if len(running) == len(peers):
                    return reserved
                self._preempt(sequence)
            reserved += min(tokens_left, sequence.num_tokens - start)
        return reserved

    def _sources_fit(self, waiting: list[Sequence], running: list[Sequence]) -> bool:
        """Whether the cross-attention blocks can hold all these sequences' prompts at once."""
        return self.kv.can_hold(s.request.encoder_input for s in itertools.chain(waiting, running))

    def _note_overtaken(self) -> None:
        """Report the waiting requests whose place a higher priority has taken, so they can be handed back.

        Only a request that was added later counts. Otherwise one that is handed back and added again would
        go round for ever.
        """
        running = self.running
        for sequence in reversed(self.waiting):
            request = sequence.request
            if not running or running[0].request.priority >= request.priority:
                break
            more_urgent = (other.request for other in running if other.request.priority < request.priority)
            if any(other.key > request.key for other in more_urgent):
                self._displaced.add(request.key)
