"""Connects a runner's cache to the KV store that the options ask for."""

import importlib.metadata
import pkgutil
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import tailrace
from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.specs import CrossAttentionSpec
from tailrace_engine.kv_transfer.connector import KVConnector
from tailrace_engine.kv_transfer.host import HostConnector
from tailrace_engine.kv_transfer.remote import VERSION, RemoteConnector
from tailrace_engine.kv_transfer.stopwatch import Stopwatch, timed_prefill_tokens
from tailrace_engine.kv_transfer.transfers import Transfers
from tailrace_engine.messages import CoreInfo
from tailrace_kernels.interface import Kernels


def connect(
    kernels: Kernels,
    caches: Sequence[Tensor],
    info: CoreInfo,
    shard: str,
    checkpoint: Checkpoint,
    config: EngineConfig,
    host_bytes: int,
    time_prefill: Callable[[int], float],
) -> Transfers:
    """Also sets `info.transfer_blocks`.

    `shard` names this rank's layers and heads, and `host_bytes` is its share of the host's free memory.
    `time_prefill` gives the seconds for each token of a prefill of about so many.
    """
    stored = {
        group: cache
        for group, (cache, spec) in enumerate(zip(caches, info.kv_specs, strict=True))
        if len(cache) and not isinstance(spec, CrossAttentionSpec)
    }
    block_bytes = sum(cache[:, 0].nbytes for cache in stored.values())
    info.transfer_blocks = config.kv_buffer_bytes // 2 // block_bytes
    if not info.transfer_blocks:
        raise TailraceError(f"--kv-buffer-bytes must hold two blocks, which is {2 * block_bytes} bytes here")
    connector = _connector(config, block_bytes, host_bytes)
    scope = (
        (VERSION, tailrace.__version__, *map(importlib.metadata.version, ("torch", "transformers"))),
        (checkpoint.name, checkpoint.revision, checkpoint.trusted, config.quantization),
        (*computed_by(kernels), config.deterministic),
        ([(cache.dtype, cache[:, 0].shape) for cache in stored.values()], kernels.block_size, shard),
    )
    stopwatch = Stopwatch(info, time_prefill(timed_prefill_tokens(info)))
    transfers = Transfers(kernels, stored, connector, stopwatch, repr(scope).encode(), info.transfer_blocks)
    transfers.probe()
    return transfers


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
