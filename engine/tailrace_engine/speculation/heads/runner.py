"""Runs a head's steps, in which each position has the token after it, and samples the one after that."""

import torch
from msgspec.structs import replace
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import CoreInfo
from tailrace_engine.runner.input_batch import BatchShape, InputBatch, queries_of
from tailrace_engine.runner.model_runner import Computed, ModelRunner
from tailrace_engine.speculation.heads.head import DraftHead
from tailrace_engine.step_plan import StepPlan
from tailrace_kernels.staging import DeviceEvent


class _NextTokenBatch(InputBatch):
    """Its rows hold each token at its true position, where the penalties and the sampler expect it."""

    def __init__(self, info: CoreInfo, device: torch.device) -> None:
        super().__init__(replace(info, context_limit=info.context_limit + 1), device)

    def gather(self, packed: Tensor, shape: BatchShape, context: ForwardContext) -> Tensor:
        super().gather(packed, shape, context)
        rows, positions, *_ = packed.split_with_sizes(self.sizes(shape))
        return self.tokens[rows, positions + 1]


class HeadRunner(ModelRunner):
    """A step reads `model.states`, and leaves there the output of each sample, for the next step to read."""

    model: DraftHead
    batch_class = _NextTokenBatch

    def _compute(self, plan: StepPlan) -> Computed:
        (queries, sampled), context = queries_of(plan.spans), ForwardContext(self.caches)
        for extension in self.extensions:  # A head has at most M-RoPE's.
            extension.prepare(plan.spans, context)
        hidden = self._forward(queries, queries.counts.cumsum()[sampled] - 1, context)
        if len(sampled):
            self.model.states[: len(sampled)] = hidden
            positions = (queries.starts + queries.counts)[sampled] + 1
            self._sampler.sample(queries.rows[sampled], positions, self.model.logits(hidden), {})
        return Computed(DeviceEvent(self._device), dict)
