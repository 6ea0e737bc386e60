"""Runs step plans for an encoder, which keeps no keys or values and samples no tokens."""

from collections.abc import Callable

import numpy as np
import torch

from tailrace_engine.messages import CoreInfo, States
from tailrace_engine.models.bert import Bert
from tailrace_engine.pooling.messages import PoolingWork
from tailrace_engine.runner import hidden_states
from tailrace_engine.step_plan import NewRow, Span, StepPlan, StepResult
from tailrace_kernels.staging import DeviceEvent, upload


class EncoderRunner:
    """Every token sees the whole input, so an input runs whole, in the step that has its last chunk."""

    def __init__(self, model: Bert, device: torch.device, info: CoreInfo) -> None:
        self.info, self._model, self._device = info, model, device
        self._rows: dict[int, NewRow] = {}
        # This compiles the kernels, and shows that a GPU has room for the longest input.
        longest = min(info.context_limit, 64) if device.type == "cpu" else info.context_limit
        for length in 1, longest:
            model.forward([[0] * length], [None])

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            started = DeviceEvent(self._device)
            for new in plan.new_rows:
                self._rows[new.row] = new
            rows = [self._rows[span.row] for span in plan.spans]
            ends = (span.start + span.count for span in plan.spans)
            ready = [row for row, end in zip(rows, ends, strict=True) if end == row.prompt_length]
            read = self._compute(ready) if ready else dict
            finished = DeviceEvent(self._device)

        def wait() -> StepResult:
            seconds = finished.seconds_since(started)
            return StepResult(states=read(), forward_seconds=seconds, execute_seconds=seconds)

        return wait

    def _compute(self, rows: list[NewRow]) -> Callable[[], dict[int, States]]:
        types = [work.token_type_ids if (work := row.attached(PoolingWork)) else None for row in rows]
        hidden = self._model.forward([row.token_ids for row in rows], types)
        wanted = {row.row: range(*row.state_range) for row in rows if row.state_range}
        selection = hidden_states.select(wanted, [Span(row.row, 0, row.prompt_length, False) for row in rows])
        indices = upload(selection.indices, np.int64, self._device)
        return hidden_states.fetch(selection, hidden.index_select(0, indices))
