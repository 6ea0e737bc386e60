"""How many blocks the KV cache and the swap space hold."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.specs import CacheShape, CrossAttentionSpec
from tailrace_engine.runner import host_memory
from tailrace_engine.runner.model_runner import ModelRunner

GPU_HEADROOM_BYTES = 512 << 20
"""For what a profile run does not show: fragmentation by steps of other sizes, and blocks on the move."""


class MemoryBudget(NamedTuple):
    """Bytes for the cache."""

    free: int
    share: int  # what the cache takes if no option gives its size
    advice: str  # how to get a larger share

    def without(self, size: int, options: str) -> "MemoryBudget":
        """What is left beside `size` bytes that these options set aside."""
        advice = f"{self.advice}, lower {options} (now {size >> 20} MiB)"
        return MemoryBudget(self.free - size, self.share - size, advice) if size else self


def host_budget(free: int, fraction: float, shape: CacheShape, block_bytes: Sequence[int]) -> MemoryBudget:
    """What each row takes is set aside first, as `max_seqs` has been fitted to that already."""
    rows_bytes = cache_bytes(shape._replace(num_blocks=0), block_bytes)
    share = min(free, rows_bytes + int((free - rows_bytes) * fraction))
    return MemoryBudget(free, share, "raise --cpu-memory-fraction")


def gpu_budget(fraction: float, profile_run: Callable[[], ModelRunner]) -> MemoryBudget:
    """torch keeps the memory that it has freed, so what it holds after a profile run is that run's peak."""
    torch.cuda.empty_cache()
    runner = profile_run()
    scratch_bytes = sum(cache.nbytes for cache in runner.caches)
    free, total = torch.cuda.mem_get_info()
    free += scratch_bytes - GPU_HEADROOM_BYTES
    needed = torch.cuda.memory_reserved() - scratch_bytes + GPU_HEADROOM_BYTES
    del runner
    torch.cuda.empty_cache()
    share = int(total * fraction) - needed
    remedy = "raise --gpu-memory-fraction" if share < free else "stop what else uses the GPU"
    return MemoryBudget(free, min(share, free), f"{remedy}, lower --max-step-tokens or --max-seqs")


def cache_bytes(shape: CacheShape, block_bytes: Sequence[int]) -> int:
    """`block_bytes` has the size of one block of each group."""
    return sum(shape.group_blocks(group) * size for group, size in enumerate(block_bytes))


def rows_beside_context(
    budget: MemoryBudget, shape: CacheShape, block_bytes: Sequence[int], config: EngineConfig
) -> int:
    """Each row's windows and states take memory, so a default `max_seqs` gives way to `--max-model-len`."""
    if config.max_seqs or config.kv_cache_tokens or not config.max_model_len:
        return shape.max_seqs
    whole = shape._replace(num_blocks=shape.blocks_for(config.max_model_len))

    def size(rows: int) -> int:
        return cache_bytes(whole._replace(max_seqs=rows), block_bytes)

    return max(1, bisect_right(range(1, 1 + shape.max_seqs), budget.share, key=size))


def kv_blocks(
    budget: MemoryBudget,
    shape: CacheShape,
    block_bytes: Sequence[int],
    context_limit: int,
    config: EngineConfig,
) -> int:
    """The main group's blocks: as many as the options ask for, or as fit, up to a full batch's."""

    def size(blocks: int) -> int:
        return cache_bytes(shape._replace(num_blocks=blocks), block_bytes)

    if config.kv_cache_tokens is not None:
        blocks, advice = shape.blocks_for(config.kv_cache_tokens), "raise --kv-cache-tokens"
        if size(blocks) > budget.free:
            raise TailraceError(
                f"--kv-cache-tokens {config.kv_cache_tokens} needs {size(blocks) >> 20} "
                f"MiB, but {max(0, budget.free) >> 20} MiB are free: lower it, or leave it unset"
            )
    else:
        full_batch = shape.max_seqs * shape.blocks_for(context_limit)
        blocks = bisect_right(range(1, 1 + full_batch), budget.share, key=size)
        advice = f"{budget.advice}, or use a smaller model"
        if not blocks:
            raise TailraceError(f"no memory is left for a KV cache: {advice}")
    if config.max_model_len and (tokens := blocks * shape.block_size) < config.max_model_len:
        raise TailraceError(
            f"the KV cache holds {tokens} tokens, fewer than --max-model-len {config.max_model_len}: "
            f"lower that, or {advice}"
        )
    return blocks


def swap_blocks(shape: CacheShape, host_blocks: int, swap_is_faster: bool, config: EngineConfig) -> int:
    """`host_blocks` is how many this runner's share of the host's free memory would hold."""
    if config.preemption == "recompute" or (config.preemption == "auto" and not swap_is_faster):
        return 0
    if config.swap_tokens is None:
        return min(shape.num_blocks, host_blocks) // 4
    return config.swap_tokens // shape.block_size


def max_seqs(
    shape: CacheShape,
    block_bytes: Sequence[int],
    context_limit: int,
    device: torch.device,
    config: EngineConfig,
    local_ranks: int = 1,
) -> int:
    """`--max-seqs`, or else the shape's. Where every row takes memory of its own, fewer may fit."""
    if (recurrent := shape.recurrent_group) is not None:
        return _recurrent_rows(shape.max_seqs, 2 * block_bytes[recurrent], device, config, local_ranks)
    if not any(isinstance(spec, CrossAttentionSpec) and spec.is_padded for spec in shape.specs):
        return config.max_seqs or shape.max_seqs
    each = cache_bytes(
        shape._replace(max_seqs=1, num_blocks=shape.blocks_for(context_limit) + 1), block_bytes
    )
    if device.type == "cpu":
        free = host_memory.available_bytes()
        share = free * config.cpu_memory_fraction
    else:
        (free, total), fraction = torch.cuda.mem_get_info(), config.gpu_memory_fraction
        share = min(free * fraction, total * fraction - torch.cuda.memory_reserved())
    rows = config.max_seqs or max(1, min(shape.max_seqs, int(share) // each))
    if rows * each > free:
        raise TailraceError(
            f"{rows} sequences with their sound need {rows * each >> 20} MiB, but {free >> 20} MiB "
            "are free: lower --max-seqs, or use a smaller model"
        )
    return rows


def _recurrent_rows(
    usual: int, row_bytes: int, device: torch.device, config: EngineConfig, local_ranks: int
) -> int:
    """A power of two that leaves attention about as much memory. Ranks on like GPUs choose alike."""
    if device.type == "cpu":
        free = host_memory.available_bytes() // local_ranks
        share = free * min(config.cpu_memory_fraction, 0.5)
    else:
        free, total = torch.cuda.mem_get_info()
        share = (total * config.gpu_memory_fraction - torch.cuda.memory_allocated()) / 2
    rows = config.max_seqs or min(usual, 2 ** int(math.log2(max(1, share / max(1, row_bytes)))))
    if rows * row_bytes > free:
        raise TailraceError(
            f"the recurrent states of {rows} sequences need {rows * row_bytes >> 20} MiB, but "
            f"{free >> 20} MiB are free: lower --max-seqs, or use a smaller model"
        )
    return rows
