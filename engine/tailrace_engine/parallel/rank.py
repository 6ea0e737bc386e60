"""What every rank does: load its shard of the model, and run its part of each step's plan."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

import tailrace
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.manager import BlockChanges
from tailrace_engine.layers.loader import ModelShard
from tailrace_engine.messages import SamplingParams
from tailrace_engine.models.model import Model
from tailrace_engine.parallel.network import Network, StageLink, TensorParallelGroup
from tailrace_engine.parallel.pipeline import PipelineHead, PipelineStage
from tailrace_engine.parallel.rendezvous import Rendezvous
from tailrace_engine.parallel.sharding import load_shard
from tailrace_engine.runner.device_choice import choose_gpu
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.runner.startup import start_runner
from tailrace_engine.step_plan import StepPlan, StepResult
from tailrace_kernels.interface import Kernels

GREEDY = SamplingParams(max_tokens=1)
"""For rows on a runner that samples nothing which is kept."""

_MUST_AGREE = (
    *("pipeline_parallel", "tensor_parallel", "dtype", "kv_cache_dtype", "quantization", "kernels"),
    *("deterministic", "cuda_graphs", "max_seqs", "max_step_tokens", "max_model_len", "max_loras"),
    *("max_lora_rank", "language_model_only"),
    "check_kernels",  # because its trial step runs collectives
)


def shared_settings(checkpoint: Checkpoint, config: EngineConfig) -> dict[str, Any]:
    flags = {"--" + name.replace("_", "-"): getattr(config, name) for name in _MUST_AGREE}
    having = {"having a GPU": first_gpu(config) is not None, "having a KV store": config.has_kv_store}
    version = tailrace.__version__
    return {"Tailrace's version": version, "the model's revision": checkpoint.revision, **having, **flags}


def first_gpu(config: EngineConfig) -> int | None:
    """The number of the GPU of a host's first rank."""
    return choose_gpu(config.device)


def _own_config(config: EngineConfig, rendezvous: Rendezvous) -> EngineConfig:
    """A host's ranks take a GPU each, or share its cores."""
    if (first := first_gpu(config)) is not None:
        return dataclasses.replace(config, device=f"cuda:{first + rendezvous.local_rank}")
    from tailrace_kernels.cpu.machine import usable_cores

    return dataclasses.replace(
        config, threads=config.threads or max(1, usable_cores() // rendezvous.local_world_size)
    )


class Rank:
    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, shard: ModelShard, network: Network
    ) -> None:
        def load(folder: Path, kernels: Kernels, max_positions: int | None) -> Model:
            self._kernels = kernels
            tp_group = network.unless_lost(lambda: self._connect(network, shard, config.deterministic))
            return load_shard(folder, kernels, max_positions, shard, tp_group, config.language_model_only)

        rendezvous = network.rendezvous
        self.runner = start_runner(
            checkpoint, _own_config(config, rendezvous), load, rendezvous.local_world_size
        )
        self._head: ModelRunner | None = None
        if isinstance(stage := self.runner.model, PipelineStage) and stage.is_first:
            self._head = ModelRunner(PipelineHead(stage.decoder), self._kernels, self.runner.info)

    def _connect(
        self, network: Network, shard: ModelShard, deterministic: bool
    ) -> TensorParallelGroup | None:
        """NCCL connects and takes its memory at the first use, so each group is used here, before sizing."""
        kind, probe = self._kernels.device.type, torch.zeros(1, device=self._kernels.device)
        senders = [(shard.stage - 1) % shard.stages, shard.stage] if shard.stages > 1 else []
        with torch.cuda.device(probe.get_device()):
            for sender in sorted(senders):  # Every rank takes the same order, or they would deadlock.
                group = network.group(f"link/{sender}/{shard.tp_rank}", int(sender != shard.stage), 2, kind)
                if sender == shard.stage:
                    self._outward = StageLink(group, shard.stages)
                    self._outward.send(probe)
                else:
                    self._inward = StageLink(group, shard.stages)
                    self._inward.receive(probe)()
            if shard.tp_size == 1:
                return None
            group = network.group(f"stage/{shard.stage}", shard.tp_rank, shard.tp_size, kind)
            tp_group = TensorParallelGroup(group, batch_invariant=kind == "cpu" or deterministic)
            tp_group.all_reduce(probe)
            return tp_group

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """The first stage's ranks must all call the result, at the same point among their launches."""
        stage, head = self.runner.model, self._head
        if not isinstance(stage, PipelineStage):
            return self.runner.launch(plan)
        tokens = sum(span.count for span in plan.spans)
        activations = stage.activations(tokens)
        if tokens and not stage.is_first:
            activations.copy_(self._inward.receive(activations)())
        wait_for_layers = self.runner.launch(_without_outputs(plan))
        if tokens:
            self._outward.send(activations)
        if head is None:
            return wait_for_layers
        # The receive starts now, so that the last stage never waits for this one.
        receive = self._inward.receive(activations) if tokens else None

        def finish() -> StepResult:
            assert isinstance(head.model, PipelineHead)
            if receive:
                head.model.received = receive()
            result = head.launch(replace(plan, blocks=BlockChanges()))()  # The head has no KV to move.
            result.attachments = wait_for_layers().attachments
            return result

        return finish


def _without_outputs(plan: StepPlan) -> StepPlan:
    """A stage's layers only compute. The head samples, scores prompts and returns hidden states."""
    rows = [replace(new, params=GREEDY, prompt_logprobs_from=None, state_range=None) for new in plan.new_rows]
    spans = [replace(span, samples=False) for span in plan.spans]
    return replace(plan, new_rows=rows, spans=spans)
