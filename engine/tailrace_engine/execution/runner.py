"""Runs step plans on one device. Nothing in `launch` waits for the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.execution.block_mover import BlockMover
from tailrace_engine.execution.cuda_graphs import StepGraphs
from tailrace_engine.execution.device import Moment
from tailrace_engine.execution.features import Feature, replayed_conditions
from tailrace_engine.execution.row_tables import BatchShape, Column, RowTables, describe
from tailrace_engine.execution.sampler import LOGIT_ROWS_AT_ONCE, Sampler
from tailrace_engine.execution.state_reader import StateReader
from tailrace_engine.execution.wanted_positions import WantedPositions
from tailrace_engine.kv_sharing.transfers import Transfers
from tailrace_engine.models import Model
from tailrace_engine.models.conditions import Conditions
from tailrace_engine.scheduling.step_plan import NewRow, StepPlan, StepResult
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        info: CoreInfo,
        *,
        graphs: bool = False,
        features: Sequence[Feature] = (),
    ) -> None:
        self.info, self.features = info, features
        self.kv = model.allocate_kv(1 + info.kv_blocks)
        self.model, self._device = model, kernels.device
        self.transfers: Transfers | None = None
        self._tables = RowTables(info, self._device)
        self._mover = BlockMover(kernels, self.kv)
        self._sampler = Sampler(kernels, self._tables.tokens, info.vocabulary_size)
        self._states = StateReader()
        self._to_score = WantedPositions()  # for prompt logprobs
        self._graphs = None
        if graphs:
            self._graphs = StepGraphs(
                model, kernels, self.kv, self._tables, info, replayed_conditions(features)
            )

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        # Triton and events use the current device, which another thread or engine may have set otherwise.
        with torch.cuda.device(self.kv.get_device()):  # -1 on a CPU, which selects nothing
            if self.transfers and plan.transfers:
                return self.transfers.launch(plan, self._launch)
            return self._launch(plan)

    def _launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        started = forwarded = Moment(self._device)
        self._mover.move(plan)
        self._tables.update(plan)
        for new in plan.new_rows:
            self._set_row(new)
        hidden = None
        if plan.spans:
            forwarded, hidden = self._compute(plan)
        read, read_states, finished = self._sampler.take(), self._states.take(), Moment(self._device)

        def wait() -> StepResult:
            execute_seconds = finished.seconds_since(started)
            result = read()
            result.states, result.hidden = read_states(), hidden
            result.forward_seconds, result.execute_seconds = forwarded.seconds_since(started), execute_seconds
            return result

        return wait

    def _set_row(self, new: NewRow) -> None:
        self._sampler.set_row(new)
        self._states.set_row(new)
        scored = None if new.score_from is None else range(new.score_from, new.prompt_length - 1)
        self._to_score.set_row(new.row, scored)
        for feature in self.features:
            feature.set_row(new)

    def _compute(self, plan: StepPlan) -> tuple[Moment, Tensor | None]:
        """Run the model and the sampler. Returns the moment between them, and any states to keep."""
        spans, conditions = plan.spans, Conditions()
        for feature in self.features:
            feature.prepare(spans, conditions)
        rows = np.array([span.row for span in spans], np.int32)
        starts = np.array([span.start for span in spans], np.int32)
        counts = np.array([span.count for span in spans], np.int32)
        drawing = np.flatnonzero(np.array([span.draws for span in spans], bool))

        # The model gives final states only for these places among the step's tokens, in this order.
        to_draw = counts.cumsum()[drawing] - 1
        scoring, to_score = self._to_score.find(spans)
        to_keep = list(range(counts.sum())) if plan.keeps_hidden else []
        to_read = self._states.find(spans)
        others = to_score + to_keep + to_read
        wanted = np.append(to_draw, others) if others else to_draw
        hidden = self._forward(rows, starts, counts, wanted, conditions)
        if to_read:
            self._states.fetch(hidden[-len(to_read) :])
        logits = self.model.logits(hidden[: len(to_draw)]) if len(to_draw) else None
        forwarded = Moment(self._device)

        if scoring:
            self._score(scoring, hidden[len(to_draw) :])
        if logits is not None:
            lengths = (starts + counts)[drawing]
            self._sampler.draw(rows[drawing], lengths, logits, plan.token_masks, plan.lookahead)
        return forwarded, hidden[len(to_draw) + len(to_score) :][: len(to_keep)].clone() if to_keep else None

    def _score(self, scoring: list[tuple[int, range]], hidden: Tensor) -> None:
        """`hidden` starts with the states of each row's prompt positions."""
        place = 0
        for row, positions in scoring:
            for start in positions[::LOGIT_ROWS_AT_ONCE]:
                count = min(LOGIT_ROWS_AT_ONCE, positions.stop - start)
                self._sampler.score_prompt(row, start, self.model.logits(hidden[place : place + count]))
                place += count

    def _forward(
        self, rows: Column, starts: Column, counts: Column, wanted: Column, conditions: Conditions
    ) -> Tensor:
        tokens = int(counts.sum())
        hidden = self._graphs.run(rows, starts, counts, conditions) if self._graphs else None
        if hidden is not None and np.array_equal(wanted, np.arange(tokens)):
            return hidden
        places = upload(wanted, np.int64, self._device)
        if hidden is not None:
            return hidden.index_select(0, places)
        shape = BatchShape(tokens, len(rows), int(counts.max()), int((starts + counts).max()))
        token_ids, batch = self._tables.batch(
            upload(describe(rows, starts, counts), np.int32, self._device), shape
        )
        return self.model.forward(token_ids, batch, self.kv, places, conditions)
