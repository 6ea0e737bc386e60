"""Drafts with a smaller model, which samples with the target's seed at the same positions."""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from tailrace.wire.errors import TailraceError
from tailrace_engine.config import EngineConfig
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
_SHARED_OPTIONS = (
    *("trust_remote_code", "device", "dtype", "kv_cache_dtype", "kernels", "quantization", "threads"),
    *("max_seqs", "max_step_tokens", "cuda_graphs", "check_kernels"),
)


def draft_options(config: EngineConfig, usual_kv_cache_tokens: int) -> EngineConfig:
    """The options of a proposer's own runner."""
    return EngineConfig(
        **{name: getattr(config, name) for name in _SHARED_OPTIONS},
        kv_cache_tokens=config.draft_kv_cache_tokens or usual_kv_cache_tokens,
        preemption="recompute",
        language_model_only=True,  # A draft model is given only tokens.
    )


@contextlib.contextmanager
def naming_draft_options(subject: str = "--draft-model") -> Iterator[None]:
    try:
        yield
    except TailraceError as error:
        reason = re.sub("--(kv-cache-tokens|revision)", r"--draft-\1", str(error))
        raise TailraceError(f"cannot load {subject}: {reason}") from error


@dataclass(slots=True)
class _Row:
    """What the draft model has computed of a sequence."""

    tables: BlockTables
    num_computed_tokens: int = 0  # Only the sequence's real tokens count.
    drafts: list[int] = field(default_factory=list)  # These follow the real tokens, and have KV too.


class DraftModel(Proposer):
    """It has its own runner and KV cache, and catches up with a sequence only when it must draft for it."""

    _lookahead = 0  # A position reads the token that is this far ahead of it.
    _keeps_drafts = True  # An accepted draft's KV is what the real token's would be.
    _most_single_tokens = 2  # It catches up with so many as single tokens, which can be replayed.

    def __init__(self, runner: Runner, target_vocabulary_size: int) -> None:
        self._runner, self._info = runner, runner.info
        self._target_vocabulary_size = target_vocabulary_size
        self._kv = KVCacheManager(self._info.cache_shape)
        self._rows: OrderedDict[int, _Row] = OrderedDict()  # the least recently used first

    def measure(self, target: Runner, largest: int) -> StepCosts:
        target_costs, self.costs = StepCosts.measure([target, self._runner], largest)
        # Both are indexed by a step's number of sequences.
        self._first_seconds: list[float] = self.costs.seconds(range(1 + largest)).tolist()
        self._deeper_seconds: list[float] = self._first_seconds
        self._catch_up_seconds: float = self.costs.token_seconds
        return target_costs

    def set_row(self, new: NewRow) -> None:
        self._drop(new.row)

    def seconds(self, sequences: list[Sequence], depth: int) -> float:
        """Catching up is paid for once, so its cost is spread over the steps that are likely to follow."""
        catching_up = 0.0
        for sequence in sequences:
            row, length = self._rows.get(sequence.row), len(sequence.token_ids)
            computed = row.num_computed_tokens + len(row.drafts) if row else 0
            behind = max(0, length - 1 - self._lookahead - computed)
            to_come = min(sequence.max_length - length, max(_LEAST_TO_COME, length - sequence.prompt_length))
            catching_up += behind * min(1, (1 + depth) / to_come)
        steps = self._first_seconds[len(sequences)] + (depth - 1) * self._deeper_seconds[len(sequences)]
        return steps + catching_up * self._catch_up_seconds

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        """Each draft token feeds the next on the device, so the host waits only once."""
        plan, budget, ready = StepPlan(), self._info.max_step_tokens, {}
        for sequence in wanted:
            if sequence.row in self._rows:
                self._rows.move_to_end(sequence.row)
        # The deepest go first, so each step's sequences are the first ones of the step before.
        for sequence, count in sorted(wanted.items(), key=lambda item: -item[1]):
            if budget and (span := self._catch_up(sequence, count, budget, plan, wanted)):
                budget -= span.count
                if span.samples:
                    ready[sequence] = count
        plan.blocks = self._kv.take_changes()
        self._load_inputs(plan.spans, wanted)
        plans, batches = [plan], [list(ready)]
        for place in range(1, max(ready.values(), default=0)):
            batches.append([sequence for sequence, count in ready.items() if place < count])
            offset = place - 1 - self._lookahead
            plans.append(StepPlan([Span(s.row, len(s.token_ids) + offset, 1, True) for s in batches[-1]]))
        sampled: dict[Sequence, list[int]] = {sequence: [] for sequence in ready}
        for batch, wait in zip(batches, [self._runner.launch(each) for each in plans], strict=True):
            for sequence, token_id in zip(batch, wait().token_ids, strict=True):
                sampled[sequence].append(token_id)
        drafts = {}
        for sequence, token_ids in sampled.items():
            usable = list(takewhile(lambda token_id: 0 <= token_id < self._target_vocabulary_size, token_ids))
            drafts[sequence] = Draft(usable)
            if self._keeps_drafts:
                self._rows[sequence.row].drafts = usable[:-1]
        return drafts

    def _new_row(self, sequence: Sequence) -> NewRow:
        params = SamplingParams(**{name: getattr(sequence.request.params, name) for name in _SHARED_PARAMS})
        return NewRow(sequence.row, [], {}, sequence.prompt_length, params, sequence.seed)

    def _load_inputs(self, spans: list[Span], sequences: Iterable[Sequence]) -> None:
        """Give the first step whatever it reads besides tokens."""

    def _catch_up(
        self, sequence: Sequence, count: int, budget: int, plan: StepPlan, wanted: dict[Sequence, int]
    ) -> Span | None:
        """Plan the real tokens whose KV is missing, with slots for `count` more. None if they do not fit."""
        token_ids, length = sequence.token_ids, len(sequence.token_ids) - self._lookahead
        if not length or len(token_ids) + count > self._info.context_limit:
            self._drop(sequence.row)
            return None
        row = self._rows.get(sequence.row) or self._add_row(sequence, plan)
        for draft, token_id in zip(row.drafts, token_ids[row.num_computed_tokens :], strict=False):
            if draft != token_id:
                break
            row.num_computed_tokens += 1
        row.drafts = []
        start = min(row.num_computed_tokens, length - 1)
        end = min(length, start + budget)
        while not self._kv.append_slots(row.tables, sequence.row, start, end + count):
            oldest = next(iter(self._rows))
            if any(other.row == oldest for other in wanted):  # Only rows that are not drafting are evicted.
                return None
            self._drop(oldest)
        for position in range(start, end + self._lookahead):  # The vocabularies may be padded differently.
            plan.new_tokens.append((sequence.row, position, token_ids[position] % self._info.vocabulary_size))
        span = Span(sequence.row, start, end - start, samples=end == length)
        if span.count <= self._most_single_tokens:
            plan.spans += [Span(span.row, at, 1, span.samples and at == end - 1) for at in range(start, end)]
        else:
            plan.spans.append(span)
        row.num_computed_tokens = end
        return span

    def _add_row(self, sequence: Sequence, plan: StepPlan) -> _Row:
        tables = self._kv.allocate(self._kv.find_prefix([]), 0, 0)
        assert tables is not None  # Empty tables take no blocks.
        plan.new_rows.append(self._new_row(sequence))
        row = self._rows[sequence.row] = _Row(tables)
        return row

    def _drop(self, number: int) -> None:
        if row := self._rows.pop(number, None):
            self._kv.free(row.tables)
