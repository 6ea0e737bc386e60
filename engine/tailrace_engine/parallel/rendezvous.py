"""A process's rank, and the store at which the ranks find each other."""

import os

import msgspec

from tailrace.wire.errors import TailraceError
from tailrace_engine.config import EngineConfig

LOOPBACK = "127.0.0.1"


class Rendezvous(msgspec.Struct, frozen=True, kw_only=True):
    rank: int = 0
    world_size: int
    local_rank: int = 0  # among the ranks on this host
    local_world_size: int
    store_host: str = LOOPBACK
    store_port: int = 0
    serves_store: bool = False


def torchrun_rendezvous(config: EngineConfig) -> Rendezvous | None:
    """None unless torchrun started this process, as one rank of a split model."""
    variables = os.environ
    if config.ranks == 1 or "TORCHELASTIC_RUN_ID" not in variables:
        return None
    rank, ranks = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    if ranks != config.ranks:
        raise TailraceError(
            f"--pipeline-parallel {config.pipeline_parallel} and --tensor-parallel {config.tensor_parallel} "
            f"need {config.ranks} ranks, but torchrun started {ranks}"
        )
    local_ranks = int(variables["LOCAL_WORLD_SIZE"])
    agent_serves = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Rendezvous(
        rank=rank,
        world_size=ranks,
        local_rank=int(variables["LOCAL_RANK"]),
        local_world_size=local_ranks,
        store_host=variables["MASTER_ADDR"] if agent_serves or local_ranks < ranks else LOOPBACK,
        store_port=int(variables["MASTER_PORT"]),
        serves_store=rank == 0 and not agent_serves,
    )
