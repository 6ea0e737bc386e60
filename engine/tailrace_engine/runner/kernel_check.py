"""Refuses to serve a model for which the Triton kernels disagree with plain torch."""

from collections.abc import Callable
from typing import TypeVar

import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.specs import RecurrentSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import allocate_caches, scratch_batch
from tailrace_engine.messages import CoreInfo
from tailrace_engine.models.bert import Bert
from tailrace_engine.models.model import Model
from tailrace_kernels import self_check
from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.recurrent import NO_STATE, StateBatch

_Loaded = TypeVar("_Loaded", bound=Model | Bert)
_FAULTS_SHOWN = 3
_MOST_LOGPROBS = 20


class KernelCheck:
    """It does nothing unless the options ask for it. Each rank and each draft model has its own."""

    def __init__(self, kernels: Kernels, config: EngineConfig) -> None:
        self._kernels, self._config = kernels, config
        wanted = kernels.device.type == "cuda" if config.check_kernels is None else config.check_kernels
        self._is_on = wanted and kernels.name == "triton"
        self._cases: list[self_check.Case] = []

    def load(self, load_model: Callable[[], _Loaded]) -> _Loaded:
        """Load a model, and note what it asks of the kernels in one trial step."""
        if not self._is_on:
            return load_model()
        with self_check.Recorder(self._kernels) as recorder:
            model = load_model()
            run_trial_step(model, self._kernels)
        self._cases = recorder.cases
        if not isinstance(model, Bert):
            shapes = {
                (each.inputs, tuple(each.outputs.values())) for each in model.lora_layers if each.outputs
            }
            self._cases += [self_check.LoraProduct(*shape) for shape in sorted(shapes)]
        return model

    def run(self, info: CoreInfo) -> None:
        if not self._is_on:
            return
        kernels, cases, self._cases = self._kernels, self._cases, []
        if info.generates:
            limit = self._config.max_logprobs
            most = min(_MOST_LOGPROBS, info.vocabulary_size, _MOST_LOGPROBS if limit < 0 else limit)
            cases += self_check.ProcessLogits(info.vocabulary_size), self_check.Sample(info.vocabulary_size)
            cases += [self_check.TopLogprobs(info.vocabulary_size, k) for k in sorted({0, most})]
        faults = self_check.find_faults(
            kernels,
            cases,
            max_tokens=info.max_step_tokens,
            max_seqs=info.max_seqs,
            batch_invariant=self._config.deterministic,
        )
        if faults:
            raise TailraceError(
                f"the Triton kernels on {kernels.device} failed {len(faults)} of {len(cases)} checks against "
                f"plain torch; try another release of Triton, or --kernels reference, which is slow. "
                + "; ".join(faults[:_FAULTS_SHOWN])
            )


def run_trial_step(model: Model | Bert, kernels: Kernels) -> None:
    """One token through every part of a model. All ranks of a stage run it at the same point."""
    if isinstance(model, Bert):
        model.forward([[0]], [None])
        return
    caches = allocate_caches(kernels, model.kv_groups, [1] * len(model.kv_groups))
    batch = scratch_batch(kernels, [1])
    token_ids, first = torch.zeros_like(batch.positions), torch.zeros_like(batch.slots)
    context = ForwardContext(caches, [batch] * len(caches))
    if any(isinstance(group.spec, RecurrentSpec) for group in model.kv_groups):
        context.states = StateBatch(batch.query_starts, *[torch.full_like(token_ids, NO_STATE)] * 2)
    hidden = model.forward(token_ids, context, first)
    if model.generates:
        model.logits(hidden)
    if model.vision_encoder:
        model.vision_encoder.profile_run(max_tokens=4)
    if audio := model.audio_encoder:  # Nothing reads what it stores, so one slot takes it all.
        audio.encode(torch.zeros(1, device=kernels.device), caches[-1], first.repeat(audio.positions))
    if model.text_encoder:
        model.text_encoder.encode(token_ids, [1], caches[-1], first)
