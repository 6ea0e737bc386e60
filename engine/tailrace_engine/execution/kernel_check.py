"""Refuses to serve a model for which the Triton kernels disagree with plain torch."""

from collections.abc import Callable
from typing import TypeVar

import torch

from tailrace.errors import TailraceError
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.models import Model
from tailrace_engine.models.bert import Bert
from tailrace_kernels import self_check
from tailrace_kernels.interface import Kernels, RaggedBatch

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
            _run_trial_step(model, self._kernels)
        self._cases = recorder.cases
        if not isinstance(model, Bert):
            shapes = {(each.inputs, tuple(each.parts.values())) for each in model.projections if each.parts}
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


def _run_trial_step(model: Model | Bert, kernels: Kernels) -> None:
    """One token through every part of a model. The parts of a split layer all run it at the same point."""
    if isinstance(model, Bert):
        model.forward([[0]], [None])
        return

    def tensor(values: list[int] | list[list[int]], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=kernels.device)

    kv, first = model.allocate_kv(1), tensor([0], torch.int64)
    batch = RaggedBatch(tensor([0, 1]), tensor([1]), tensor([0]), tensor([[0]]), tensor([0]), first, 1, 1)
    hidden = model.forward(tensor([0]), batch, kv, first)
    if model.generates:
        model.logits(hidden)
    if model.tile_encoder:
        model.tile_encoder.rehearse()
    if sound := model.sound_encoder:  # Nothing reads what it stores, so one slot takes it all.
        sound.encode(tensor([0], torch.float32), kv, first.repeat(sound.window_positions))
