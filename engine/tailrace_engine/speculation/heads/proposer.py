"""Drafts with a head, from the hidden states that the target has left in its KV cache."""

from collections.abc import Iterable

import numpy as np
import torch
from msgspec.structs import replace

from tailrace_engine.core.sequence import Sequence
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.speculation.costs import StepCosts
from tailrace_engine.speculation.draft_model import DraftModel
from tailrace_engine.speculation.heads.runner import HeadRunner
from tailrace_engine.step_plan import NewRow, Runner, Span, StepPlan
from tailrace_kernels.staging import upload

_TIMED_TOKENS = 128


class HeadProposer(DraftModel):
    """A draft's KV came from the head's guess at a state, so it is computed again from the target's."""

    _lookahead, _keeps_drafts, _most_single_tokens = 1, False, 16

    def __init__(self, runner: HeadRunner, target: ModelRunner) -> None:
        super().__init__(runner, target.info.vocabulary_size)
        self.target, self._inputs = target, runner.model.states
        self._group = len(target.caches) - 1
        self._states = target.caches[self._group].view(-1, runner.model.hidden_size)  # by slot

    def measure(self, target: Runner, largest: int) -> StepCosts:
        """A deeper step finds the processor's caches warm, and catching up needs no logits."""
        costs, count = super().measure(target, largest), min(_TIMED_TOKENS, self._info.context_limit - 1)
        (alone,) = StepCosts.measure([self._runner], largest)
        self._deeper_seconds = alone.seconds(range(1 + largest)).tolist()
        plan = StepPlan([Span(0, 0, count, samples=False)])
        self._catch_up_seconds = min(self._runner.launch(plan)().execute_seconds for _ in range(3)) / count
        return costs

    def _new_row(self, sequence: Sequence) -> NewRow:
        """A head has the target's token IDs and positions, so it takes the options that name tokens too."""
        request = sequence.request
        params = replace(request.params, grammar=None, logprobs=None, prompt_logprobs=None)
        return replace(super()._new_row(sequence), params=params, placeholders=request.placeholders)

    def _load_inputs(self, spans: list[Span], sequences: Iterable[Sequence]) -> None:
        tables = {sequence.row: sequence.tables.blocks[self._group] for sequence in sequences}
        size = self._info.block_size
        slots = [
            tables[span.row][position // size] * size + position % size
            for span in spans
            for position in range(span.start, span.start + span.count)
        ]
        if slots:
            indices = upload(slots, np.int64, self._states.device)
            torch.index_select(self._states, 0, indices, out=self._inputs[: len(slots)])
