"""What every rank does with a step's plan.

The stages form a ring. The last sends its output back to the first, which has the head, so tied embeddings
are held once and tokens are drawn beside the scheduler.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import tailrace
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.execution.device_choice import choose_gpu
from tailrace_engine.execution.runner import ModelRunner
from tailrace_engine.execution.startup import start_runner
from tailrace_engine.parallel import plans
from tailrace_engine.parallel.network import Activations, Link, Network, Peers
from tailrace_engine.parallel.place import Place
from tailrace_engine.parallel.split import Share
from tailrace_engine.parallel.stage import Head, Part, Stage, load_share
from tailrace_engine.scheduling.step_plan import StepPlan, StepResult
from tailrace_kernels.interface import Kernels

_MUST_AGREE = (
    *("pipeline_parallel", "tensor_parallel", "dtype", "kv_cache_dtype", "quantization", "kernels"),
    *("deterministic", "cuda_graphs", "max_seqs", "max_step_tokens", "max_model_len", "max_loras"),
    "max_lora_rank",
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


def _own_config(config: EngineConfig, place: Place) -> EngineConfig:
    """A host's ranks take a GPU each, or share its cores."""
    if (first := first_gpu(config)) is not None:
        return dataclasses.replace(config, device=f"cuda:{first + place.local_rank}")
    from tailrace_kernels.cpu.machine import usable_cores

    return dataclasses.replace(config, threads=config.threads or max(1, usable_cores() // place.local_ranks))


class Rank:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, share: Share, network: Network) -> None:
        def load(folder: Path, kernels: Kernels, max_positions: int | None) -> Part:
            self._kernels = kernels
            peers = network.unless_lost(lambda: self._connect(network, share, config.deterministic))
            return load_share(folder, kernels, max_positions, share, peers)

        place = network.place
        self.runner = start_runner(checkpoint, _own_config(config, place), load, place.local_ranks)
        self._head: ModelRunner | None = None
        if isinstance(stage := self.runner.model, Stage) and stage.has_ends:
            self._head = ModelRunner(Head(stage, self._kernels.device), self._kernels, self.runner.info)

    def _connect(self, network: Network, share: Share, deterministic: bool) -> Peers | None:
        """NCCL connects and takes its memory at the first use, so each group is used here, before sizing."""
        kind, probe = self._kernels.device.type, torch.zeros(1, device=self._kernels.device)
        senders = [(share.stage - 1) % share.stages, share.stage] if share.stages > 1 else []
        with torch.cuda.device(probe.get_device()):
            for sender in sorted(senders):  # in one order on every rank, or all would wait
                group = network.group(f"link/{sender}/{share.part}", int(sender != share.stage), 2, kind)
                if sender == share.stage:
                    self._outward = Link(group, share.stages)
                    self._outward.send(Activations(probe, probe))
                else:
                    self._inward = Link(group, share.stages)
                    self._inward.receive(probe)()
            if share.parts == 1:
                return None
            group = network.group(f"stage/{share.stage}", share.part, share.parts, kind)
            peers = Peers(group, batch_invariant=kind == "cpu" or deterministic)
            peers.sum(probe)
            return peers

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """The first stage's ranks must all call the result, at the same point among their launches."""
        stage, head = self.runner.model, self._head
        if not isinstance(stage, Stage):
            return self.runner.launch(plan)
        tokens = sum(span.count for span in plan.spans)
        carried = stage.carried(tokens)
        if tokens and not stage.has_ends:
            for buffer, received in zip(carried, self._inward.receive(carried.hidden)(), strict=True):
                buffer.copy_(received)
        wait_for_layers = self.runner.launch(plans.for_layers(plan))
        if tokens:
            self._outward.send(carried)
        if head is None:
            return wait_for_layers
        # Asked for now, so that the last stage never waits for this one.
        receive = self._inward.receive(carried.hidden) if tokens else None

        def finish() -> StepResult:
            assert isinstance(head.model, Head)
            if receive:
                head.model.received = receive()
            result, layers = head.launch(plans.for_head(plan))(), wait_for_layers()
            result.transfers = layers.transfers
            return result

        return finish
