"""A pooling request in the core: a sequence for each input, a few steps' worth of them at a time."""

from collections import deque

import numpy as np
from msgspec.structs import replace

from tailrace.wire.errors import RequestError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.core.engine_core import EngineCore
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.core.sequence_group import SequenceGroup
from tailrace_engine.messages import CoreRequest, RequestUpdate, States
from tailrace_engine.pooling.messages import PoolingWork
from tailrace_engine.pooling.pooler import Pooler

# One request may have two steps' worth of tokens in the scheduler, which keeps a device that runs ahead busy,
# and a quarter of the batch's rows.
_STEPS_AT_ONCE = 2
_ROWS_DIVISOR = 4


def enable_pooling(core: EngineCore, checkpoint: Checkpoint) -> None:
    pooler = Pooler(checkpoint, core.info.hidden_size)
    core.group_types[PoolingWork.__name__] = lambda request: PoolingGroup(request, core, pooler)


class PoolingGroup(SequenceGroup):
    """Each input joins the back of its priority's queue, so that a large request cannot starve the others."""

    def __init__(self, request: CoreRequest, core: EngineCore, pooler: Pooler) -> None:
        super().__init__(request, {}, core.scheduler, core.grammars)
        work, info = request.attached(PoolingWork), core.info
        assert work is not None
        self._work, self._pooler = work, pooler
        self._pending = deque(work.inputs)
        self._gathered: dict[int, list[np.ndarray]] = {}
        self._max_sequences = max(1, info.max_seqs // _ROWS_DIVISOR)
        self._token_budget = _STEPS_AT_ONCE * info.max_step_tokens
        self._add_inputs(request.arrival_ms)

    def finish(self, index: int | None = None) -> None:
        if index is None:
            self._pending.clear()
        elif index in self.sequences:
            self._token_budget += self.sequences[index].prompt_length
        super().finish(index)
        if self._pending:
            queued = self._scheduler.waiting[-1:] + self._scheduler.running[-1:]
            self._add_inputs(self._last_arrival(queued))

    def resalt(self, salt: str) -> None:
        for sequence in self.sequences.values():
            if sequence.num_computed_tokens:
                sequence.request.cache_salt, sequence.block_hashes = salt, []

    def _take_states(self, sequence: Sequence, states: States, update: RequestUpdate) -> None:
        pieces = self._gathered.setdefault(sequence.index, [])
        pieces.append(self._new_states(sequence, states).rows)
        assert sequence.request.state_range is not None
        if sequence.states_from == sequence.request.state_range[1]:
            update.pooled = self._pooler.pool(np.concatenate(pieces), self._work.params)
            if not np.isfinite(update.pooled).all():
                raise RequestError("failed", f"the model's output for input {sequence.index} is not finite")
            del self._gathered[sequence.index]
            self.finish(sequence.index)

    def _last_arrival(self, queued: list[Sequence]) -> int:
        priority = self._request.priority
        if any(other.request.priority != priority for other in queued):  # Another priority is last.
            queued = [
                s for s in self._scheduler.waiting + self._scheduler.running if s.request.priority == priority
            ]
        return max((other.request.arrival_ms for other in queued), default=self._request.arrival_ms)

    def _add_inputs(self, arrival_ms: int) -> None:
        request, types = self._request, self._work.token_type_ids
        while self._pending and self._token_budget > 0 and len(self.sequences) < self._max_sequences:
            index, start, stop = self._pending.popleft()
            length = stop - start
            wanted = {"cls": (0, 1), "last": (length - 1, length)}.get(self._work.params.type, (0, length))
            token_ids = request.prompt_token_ids[start:stop]
            own = replace(request, prompt_token_ids=token_ids, arrival_ms=arrival_ms, state_range=wanted)
            own.attach(PoolingWork(self._work.params, [], types and types[start:stop]))
            self.sequences[index] = Sequence(own, index, token_ids, states_from=wanted[0])
            self._scheduler.add(self.sequences[index])
            self._token_budget -= length
