"""Drafts with a smaller model, which samples with the target's seed at the same positions."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile

from tailrace_engine.core.sequence import Sequence
from tailrace_engine.kv_cache.manager import BlockTables, KVCacheManager
from tailrace_engine.messages import SamplingParams
from tailrace_engine.speculation.costs import StepCosts
from tailrace_engine.speculation.proposer import Draft, Proposer
from tailrace_engine.step_plan import NewRow, Runner, Span, StepPlan

_LEAST_TO_COME = 64  # A sequence is expected to sample at least this many more tokens, if its limit allows.
# Options that name tokens are left to the target, whose padded vocabulary may be the larger.
_SHARED_PARAMS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


@dataclass(slots=True)
class _Row:
    """What the draft model has computed of a sequence."""

    tables: BlockTables
    num_computed_tokens: int = 0  # Only the sequence's real tokens count.
    drafts: list[int] = field(default_factory=list)  # These follow the real tokens, and have KV too.


class DraftModel(Proposer):
    """It has its own runner and KV cache, and catches up with a sequence only when it must draft for it."""

    def __init__(self, runner: Runner, target_vocabulary_size: int) -> None:
        self._runner, self._info = runner, runner.info
        self._target_vocabulary_size = target_vocabulary_size
        self._kv = KVCacheManager(self._info.cache_shape)
        self._rows: OrderedDict[int, _Row] = OrderedDict()  # the least recently used first

    def measure(self, target: Runner, largest: int) -> StepCosts:
        target_costs, self.costs = StepCosts.measure([target, self._runner], largest)
        return target_costs

    def set_row(self, new: NewRow) -> None:
        self._drop(new.row)

    def seconds(self, sequences: list[Sequence], depth: int) -> float:
        """Catching up is paid for once, so its cost is spread over the steps that are likely to follow."""
        catching_up = 0.0
        for sequence in sequences:
            row, length = self._rows.get(sequence.row), len(sequence.token_ids)
            behind = max(0, length - 1 - (row.num_computed_tokens + len(row.drafts) if row else 0))
            to_come = min(sequence.max_length - length, max(_LEAST_TO_COME, length - sequence.prompt_length))
            catching_up += behind * min(1, (1 + depth) / to_come)
        return depth * float(self.costs.seconds(len(sequences))) + catching_up * self.costs.token_seconds

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        """Each draft token feeds the next on the device, so the host waits only once."""
        plan, budget, ready = StepPlan(), self._info.max_step_tokens, {}
        for sequence in wanted:
            if sequence.row in self._rows:
                self._rows.move_to_end(sequence.row)
        for sequence, count in wanted.items():
            if budget and (span := self._catch_up(sequence, count, budget, plan, wanted)):
                budget -= span.count
                if span.samples:
                    ready[sequence] = count
        plan.blocks = self._kv.take_changes()
        plans, batches = [plan], [list(ready)]
        for place in range(1, max(ready.values(), default=0)):
            batches.append([sequence for sequence, count in ready.items() if place < count])
            plans.append(StepPlan([Span(s.row, len(s.token_ids) + place - 1, 1, True) for s in batches[-1]]))
        sampled: dict[Sequence, list[int]] = {sequence: [] for sequence in ready}
        for batch, wait in zip(batches, [self._runner.launch(each) for each in plans], strict=True):
            for sequence, token_id in zip(batch, wait().token_ids, strict=True):
                sampled[sequence].append(token_id)
        drafts = {}
        for sequence, token_ids in sampled.items():
            usable = list(takewhile(lambda token_id: 0 <= token_id < self._target_vocabulary_size, token_ids))
            self._rows[sequence.row].drafts, drafts[sequence] = usable[:-1], Draft(usable)
        return drafts

    def _catch_up(
        self, sequence: Sequence, count: int, budget: int, plan: StepPlan, wanted: dict[Sequence, int]
    ) -> Span | None:
        """Plan the real tokens whose KV is missing, with slots for `count` more. None if they do not fit."""
        token_ids = sequence.token_ids
        if len(token_ids) + count > self._info.context_limit:
            self._drop(sequence.row)
            return None
        row = self._rows.get(sequence.row) or self._add_row(sequence, plan)
        for draft, token_id in zip(row.drafts, token_ids[row.num_computed_tokens :], strict=False):
            if draft != token_id:
                break
            row.num_computed_tokens += 1
        row.drafts = []
        start = min(row.num_computed_tokens, len(token_ids) - 1)
        end = min(len(token_ids), start + budget)
        while not self._kv.append_slots(row.tables, sequence.row, start, end + count):
            oldest = next(iter(self._rows))
            if any(other.row == oldest for other in wanted):  # Only rows that are not drafting are evicted.
                return None
            self._drop(oldest)
        for position in range(start, end):  # The two vocabularies may be padded to different sizes.
            plan.new_tokens.append((sequence.row, position, token_ids[position] % self._info.vocabulary_size))
        span = Span(sequence.row, start, end - start, samples=end == len(token_ids))
        if span.count == 2:  # This follows a fully accepted draft. Single tokens can replay a graph.
            plan.spans += [
                Span(sequence.row, start, 1, False),
                Span(sequence.row, start + 1, 1, span.samples),
            ]
        else:
            plan.spans.append(span)
        row.num_computed_tokens = end
        return span

    def _add_row(self, sequence: Sequence, plan: StepPlan) -> _Row:
        tables = self._kv.allocate(self._kv.find_prefix([]), 0, 0)
        assert tables is not None  # Empty tables take no blocks.
        given = sequence.request.params
        params = SamplingParams(**{name: getattr(given, name) for name in _SHARED_PARAMS})
        plan.new_rows.append(NewRow(sequence.row, [], {}, sequence.prompt_length, params, sequence.seed))
        row = self._rows[sequence.row] = _Row(tables)
        return row

    def _drop(self, number: int) -> None:
        if row := self._rows.pop(number, None):
            self._kv.free(row.tables)
