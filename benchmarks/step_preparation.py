"""The host's time for one decode step, with the real scheduler and runner around a stand-in model."""

import random
import time
from statistics import median, quantiles

import torch
from torch import Tensor

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.kv_cache.specs import FullAttentionSpec, KVGroup
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import CoreInfo, CoreRequest, SamplingParams
from tailrace_engine.models.model import Model
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.startup import start_core
from tailrace_kernels.interface import SamplingBatch
from tailrace_kernels.reference.backend import ReferenceKernels

_VOCABULARY = 1000
_STEP_TOKENS = 8192


class StandInModel(Model):
    """A STAND-IN that computes nothing."""

    hidden_size = context_limit = 1
    kv_groups = (KVGroup(FullAttentionSpec(1, 1, 1), 1),)
    vocabulary_size = _VOCABULARY
    generates = capturable = True

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        return wanted

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden


class StandInKernels(ReferenceKernels):
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return batch.positions % _VOCABULARY


def time_steps(sequences: int, prompt_tokens: int, steps: int, graphs: bool) -> dict[str, list[float]]:
    """Seconds for each step in which every sequence decodes. Lengths differ, so blocks fill in every step."""
    kernels, generator = StandInKernels(torch.device("cpu"), torch.float32), random.Random(0)
    max_tokens = 2 * (steps + sequences * prompt_tokens // _STEP_TOKENS + 2)
    limit, block = prompt_tokens + max_tokens, kernels.block_size
    blocks = sequences * (limit // block + 1)
    info = CoreInfo("cpu", "stand-in", _VOCABULARY, limit, sequences, _STEP_TOKENS, block, blocks, 0)
    runner = ModelRunner(StandInModel(), kernels, info, graphs=graphs)
    core = start_core(Checkpoint("stand-in", "", ""), EngineConfig(run_ahead=True), runner)
    params = SamplingParams(max_tokens=max_tokens, temperature=0.8, top_p=0.95)
    for key in range(sequences):
        prompt = generator.choices(
            range(_VOCABULARY), k=generator.randint(prompt_tokens // 2 + 1, prompt_tokens)
        )
        core.add(CoreRequest(key=key, prompt_token_ids=prompt, params=params, outputs={0: []}, seed=key))
    while sum(update.token_id is not None for update in core.step().updates) < sequences:
        pass

    prepared, whole = [], []
    for _ in range(steps):
        started = time.perf_counter()
        step = core.step()
        whole.append(time.perf_counter() - started)
        prepared.append(step.scheduler_seconds + step.execute_seconds)
        assert len(step.updates) == sequences
    return {"scheduling and input preparation": prepared, "whole step": whole}


def benchmark(*, sequences: Positive = 256, prompt_tokens: Positive = 2048, steps: Positive = 1000) -> None:
    """Time decode steps on one thread. Table look-ups that a GPU would do are done here, and are counted."""
    torch.set_num_threads(1)
    print(f"{sequences} sequences, a stand-in model, one thread on {describe_machine()}")
    for graphs in True, False:
        for name, seconds in time_steps(sequences, prompt_tokens, max(2, steps), graphs).items():
            middle, slow = 1e3 * median(seconds), 1e3 * quantiles(seconds, n=100, method="inclusive")[-1]
            print(f"{'graphs' if graphs else 'eager'}, {name}: {middle:.2f} ms, p99 {slow:.2f} ms")


if __name__ == "__main__":
    run_command(benchmark)
