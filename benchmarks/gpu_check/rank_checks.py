"""What one GPU can show of a split model. NCCL refuses two ranks on it, so the group has one."""

import psutil
import torch

from benchmarks.gpu_check.bench import Bench, Figures
from tailrace_engine.parallel.network import Network, TensorParallelGroup
from tailrace_engine.parallel.rendezvous import LOOPBACK, Rendezvous
from tailrace_engine.runner.cuda_graphs import CudaRecorder


def collectives(bench: Bench) -> Figures:
    """A stage's collectives can be replayed in a graph, and their sockets listen on loopback."""
    earlier = _listening()
    network = Network(Rendezvous(world_size=1, local_world_size=1, serves_store=True))
    tp_group = TensorParallelGroup(network.group("check", 0, 1, bench.device.type), batch_invariant=False)
    x = torch.zeros(8, 64, device=bench.device)

    def step() -> torch.Tensor:
        return tp_group.all_gather(tp_group.all_reduce(2 * tp_group.broadcast(x)))[0]

    replay = CudaRecorder()(step) if bench.device.type == "cuda" else step
    for value in 1, 5:
        x.fill_(value)
        assert (replay() == 2 * value).all(), "a replay did not read its new input"
    addresses = [address for address, _ in _listening() - earlier]
    assert set(addresses) <= {LOOPBACK, "::1"}, f"it listens on {addresses}"
    del replay
    network.abort()
    return {"listening sockets": len(addresses)}


def _listening() -> set[tuple[str, int]]:
    sockets = psutil.Process().net_connections()
    return {(s.laddr.ip, s.laddr.port) for s in sockets if s.laddr and s.status == psutil.CONN_LISTEN}
