"""Runs a model's tensor-parallel ranks in threads, which stand in for their processes."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tailrace_engine import EngineConfig
from tailrace_engine.parallel.network import Network, TensorParallelGroup
from tailrace_engine.parallel.rendezvous import Rendezvous
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_kernels import load_kernels
from tests.support.models import Run


def on_each_rank(folder, size, work, backend="reference", **options):
    """What `work` returns for each rank's model."""
    sizes = {"world_size": size, "local_world_size": size}
    first = Network(Rendezvous(serves_store=True, **sizes))
    others = [Network(Rendezvous(rank=n, store_port=first.store_port, **sizes)) for n in range(1, size)]

    def run(network, shard, kernels):
        group = TensorParallelGroup(network.group("stage", shard.tp_rank, size), batch_invariant=True)
        return work(load_shard(folder, kernels, 128, shard, group))

    shards = split_model(folder, EngineConfig(tensor_parallel=size))
    kernels = [load_kernels(backend, torch.device("cpu"), torch.float32, **options) for _ in shards]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, (first, *others), shards, kernels))


def tensor_parallel_logits(folder, prompts):
    return on_each_rank(folder, 2, lambda model: Run(model, prompts).prefill())[0]
