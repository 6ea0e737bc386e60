"""Gives a runner the connector that the options ask for."""

import importlib.metadata
import pkgutil

import torch
from msgspec.structs import replace

import tailrace
from tailrace.errors import TailraceError
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.execution import rehearsal
from tailrace_engine.execution.runner import ModelRunner
from tailrace_engine.kv_sharing.connector import KVConnector
from tailrace_engine.kv_sharing.host import HostConnector
from tailrace_engine.kv_sharing.remote import VERSION, RemoteConnector
from tailrace_engine.kv_sharing.stopwatch import Stopwatch, telling_prefill
from tailrace_engine.kv_sharing.transfers import Transfers
from tailrace_kernels.interface import Kernels


def connect(
    runner: ModelRunner, kernels: Kernels, checkpoint: Checkpoint, config: EngineConfig, host_bytes: int
) -> None:
    """`host_bytes` is this runner's share of the host's free memory."""
    kv, block_bytes = runner.kv, runner.kv[:, 0].nbytes
    window = config.kv_buffer_bytes // 2 // block_bytes
    if not window:
        raise TailraceError(f"--kv-buffer-bytes must hold two blocks, which is {2 * block_bytes} bytes here")
    connector = _connector(config, block_bytes, host_bytes)
    scope = (
        (VERSION, tailrace.__version__, *map(importlib.metadata.version, ("torch", "transformers"))),
        (checkpoint.name, checkpoint.revision, checkpoint.trusted, config.quantization),
        (*computed_by(kernels), config.deterministic),
        (kv.dtype, kv[:, 0].shape, kernels.block_size, runner.model.kv_part),
    )
    seconds = rehearsal.seconds_per_token(runner.model, kernels, runner.info, telling_prefill(runner.info))
    stopwatch = Stopwatch(runner.info, seconds)
    runner.transfers = Transfers(kernels, kv, connector, stopwatch, repr(scope).encode(), window)
    runner.transfers.probe()
    runner.info = replace(runner.info, transfer_blocks=window)


def computed_by(kernels: Kernels) -> tuple[object, ...]:
    """What a block's bits depend on in a back end. Tiles differ by card, and code by Triton's release."""
    device = kernels.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if kernels.name == "triton":
        import triton

        return kernels.name, triton.__version__, hardware, kernels.dtype
    return kernels.name, hardware, kernels.dtype


def _connector(config: EngineConfig, block_bytes: int, host_bytes: int) -> KVConnector:
    if transport := config.kv_transport:
        return RemoteConnector(pkgutil.resolve_name(transport.factory)(**transport.arguments))
    assert config.kv_host_bytes is not None
    if not block_bytes <= config.kv_host_bytes <= host_bytes:
        raise TailraceError(
            f"--kv-host-bytes must be from one block, {block_bytes}, to the free memory for each rank, "
            f"{host_bytes}, not {config.kv_host_bytes}"
        )
    return HostConnector(config.kv_host_bytes // block_bytes)
