"""Runs step plans for an encoder, which keeps no keys or values and draws no tokens."""

from collections.abc import Callable

import numpy as np
import torch

from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.execution.device import Moment
from tailrace_engine.execution.state_reader import StateReader
from tailrace_engine.models.bert import Bert
from tailrace_engine.scheduling.step_plan import NewRow, Span, StepPlan, StepResult
from tailrace_kernels.staging import upload


class EncoderRunner:
    """Every token sees the whole input, so an input runs whole, in the step that has its last chunk."""

    def __init__(self, model: Bert, device: torch.device, info: CoreInfo) -> None:
        self.info, self._model, self._device = info, model, device
        self._rows: dict[int, NewRow] = {}
        self._states = StateReader()
        # This compiles the kernels, and shows that a GPU has room for the longest input.
        longest = min(info.context_limit, 64) if device.type == "cpu" else info.context_limit
        for length in 1, longest:
            model.forward([[0] * length], [None])

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            started = Moment(self._device)
            for new in plan.new_rows:
                self._rows[new.row] = new
                self._states.set_row(new)
            rows = [self._rows[span.row] for span in plan.spans]
            ends = (span.start + span.count for span in plan.spans)
            if ready := [row for row, end in zip(rows, ends, strict=True) if end == row.prompt_length]:
                self._compute(ready)
            read, finished = self._states.take(), Moment(self._device)

        def wait() -> StepResult:
            seconds = finished.seconds_since(started)
            return StepResult(states=read(), forward_seconds=seconds, execute_seconds=seconds)

        return wait

    def _compute(self, rows: list[NewRow]) -> None:
        hidden = self._model.forward(
            [row.token_ids for row in rows], [row.extras.token_type_ids for row in rows]
        )
        places = self._states.find([Span(row.row, 0, row.prompt_length, draws=False) for row in rows])
        self._states.fetch(hidden.index_select(0, upload(places, np.int64, self._device)))
