"""Runs step plans on one device. Nothing in `launch` waits for the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import NULL_BLOCK
from tailrace_engine.kv_transfer.transfers import Transfers
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import allocate_caches
from tailrace_engine.messages import CoreInfo, States
from tailrace_engine.models.model import Model
from tailrace_engine.runner import hidden_states
from tailrace_engine.runner.block_mover import BlockMover
from tailrace_engine.runner.cuda_graphs import StepGraphs
from tailrace_engine.runner.extensions import Extension, lora_variants
from tailrace_engine.runner.input_batch import BatchShape, InputBatch, Queries, queries_of
from tailrace_engine.sampling.sampler import LOGIT_ROWS_AT_ONCE, LogitsHook, Sampler
from tailrace_engine.step_plan import NewRow, StepPlan, StepResult
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import DeviceEvent, Int32s, upload

_NOTHING = hidden_states.Selection([], [])


class Computed(NamedTuple):
    forwarded: DeviceEvent  # It marks the end of the forward pass, before sampling starts.
    read_states: Callable[[], dict[int, States]]


class ModelRunner:
    batch_class = InputBatch

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        info: CoreInfo,
        *,
        graphs: bool = False,
        extensions: Sequence[Extension] = (),
        logits_hook: LogitsHook | None = None,
    ) -> None:
        self.model, self.info, self.extensions, self._device = model, info, extensions, kernels.device
        sizes = [1 + info.cache_shape.group_blocks(group) for group in range(len(model.kv_groups))]
        self.caches = allocate_caches(kernels, model.kv_groups, sizes)
        for cache in self.caches:  # Padding attends to the null block of a cross-attention group unwritten.
            cache[:, NULL_BLOCK].zero_()
        self.kv = self.caches[info.cache_shape.main_group]
        self.transfers: Transfers | None = None
        self._batch = self.batch_class(info, self._device)
        self._mover = BlockMover(kernels, self.caches)
        self._sampler = Sampler(kernels, self._batch.tokens, info.vocabulary_size, logits_hook)
        self._graphs = None
        if graphs:
            self._graphs = StepGraphs(
                model, kernels, self.caches, self._batch, info, lora_variants(extensions)
            )
        # Each of these holds only the rows that need it, so that plain requests pay for none of them.
        self._extended_rows: set[int] = set()
        self._scored_positions: dict[int, range] = {}
        self._state_positions: dict[int, range] = {}

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        # Triton and events use the current device, which another thread or engine may have changed.
        with torch.cuda.device(self.kv.get_device()):  # It is -1 on a CPU, which selects nothing.
            return self.transfers.launch(plan, self._launch) if self.transfers else self._launch(plan)

    def _launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        started = DeviceEvent(self._device)
        if plan.blocks.swap_out or plan.blocks.swap_in or plan.blocks.copies:
            self._mover.move(plan.blocks)
        self._batch.update(plan)
        for new in plan.new_rows:
            self._set_row(new)
        computed = self._compute(plan) if plan.spans else Computed(started, dict)
        read_samples, finished = self._sampler.take(), DeviceEvent(self._device)

        def wait() -> StepResult:
            execute_seconds = finished.seconds_since(started)
            result = read_samples()
            result.states = computed.read_states()
            result.forward_seconds = computed.forwarded.seconds_since(started)
            result.execute_seconds = execute_seconds
            return result

        return wait

    def _set_row(self, new: NewRow) -> None:
        self._sampler.set_row(new)
        self._scored_positions.pop(new.row, None)
        if new.prompt_logprobs_from is not None:
            self._scored_positions[new.row] = range(new.prompt_logprobs_from, new.prompt_length - 1)
        self._state_positions.pop(new.row, None)
        if new.state_range:
            self._state_positions[new.row] = range(*new.state_range)
        is_extended = bool(new.attachments or new.placeholders or new.encoder_input)
        if is_extended or new.row in self._extended_rows:
            for extension in self.extensions:
                extension.set_row(new, self.caches)
        (self._extended_rows.add if is_extended else self._extended_rows.discard)(new.row)

    def _compute(self, plan: StepPlan) -> Computed:
        """Run the model, and then the sampler."""
        spans, context = plan.spans, ForwardContext(self.caches)
        if self._extended_rows:
            for extension in self.extensions:
                extension.prepare(spans, context)
        queries, sampled = queries_of(spans)

        # The model gives final states only for these of the step's tokens, in this order.
        to_sample = queries.counts.cumsum()[sampled] - 1
        to_score = hidden_states.select(self._scored_positions, spans) if self._scored_positions else _NOTHING
        to_read = hidden_states.select(self._state_positions, spans) if self._state_positions else _NOTHING
        others = to_score.indices + to_read.indices
        hidden = self._forward(queries, np.append(to_sample, others) if others else to_sample, context)
        if others:
            sizes = [len(to_sample), len(to_score.indices), len(to_read.indices)]
            hidden, scored, read = hidden.split_with_sizes(sizes)
        read_states = hidden_states.fetch(to_read, read) if to_read.indices else dict
        logits = self.model.logits(hidden) if len(to_sample) else None
        forwarded = DeviceEvent(self._device)

        if to_score.indices:
            self._score_prompts(to_score, scored)
        if logits is not None:
            lengths = (queries.starts + queries.counts)[sampled]
            self._sampler.sample(queries.rows[sampled], lengths, logits, plan.token_masks)
        return Computed(forwarded, read_states)

    def _forward(self, queries: Queries, wanted: Int32s, context: ForwardContext) -> Tensor:
        """The final states of the `wanted` tokens, from a graph if one holds this kind of step."""
        tokens = int(queries.counts.sum())
        hidden = self._graphs.run(queries, context) if self._graphs else None
        if hidden is not None and np.array_equal(wanted, np.arange(tokens)):
            return hidden
        indices = upload(wanted, np.int64, self._device)
        if hidden is not None:
            return hidden.index_select(0, indices)
        rows, starts, counts, _ = queries
        shape = BatchShape(tokens, len(rows), int(counts.max()), int((starts + counts).max()))
        token_ids = self._batch.gather(
            upload(self._batch.pack(queries), np.int32, self._device), shape, context
        )
        return self.model.forward(token_ids, context, indices)

    def _score_prompts(self, selection: hidden_states.Selection, hidden: Tensor) -> None:
        first = 0
        for row, positions in selection.rows:
            for start in positions[::LOGIT_ROWS_AT_ONCE]:
                count = min(LOGIT_ROWS_AT_ONCE, positions.stop - start)
                self._sampler.score_prompt(row, start, self.model.logits(hidden[first : first + count]))
                first += count
