"""The ranks on a host share its memory. Only rank 0 sees the made-up amount, and the smallest decides."""

import pytest

from tailrace.wire.errors import TailraceError
from tailrace_engine.runner import cache_size, host_memory
from tests.support.engines import split

FREE_BYTES = 1 << 20
BYTES_PER_TOKEN = 5 * 2 * 16 * 4  # on one rank: layers, key and value, one head's size, float32


@pytest.fixture(autouse=True)
def small_host(monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: FREE_BYTES)


@pytest.mark.slow
def test_each_rank_swaps_to_a_quarter_of_its_own_share(rig, monkeypatch):
    """As on a GPU, the KV cache is elsewhere and far larger than the host's memory."""
    monkeypatch.setattr(cache_size, "host_budget", lambda *_: cache_size.MemoryBudget(1 << 30, 1 << 30, ""))
    with split(rig, tensor_parallel=2, preemption="swap") as core:
        assert core.info.swap_blocks == FREE_BYTES // 2 // 4 // BYTES_PER_TOKEN // core.info.block_size


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_tokens": 1200}, "--kv-cache-tokens 1200 needs"),
        ({"kv_cache_tokens": 64, "kv_host_bytes": 600_000}, "free memory for each rank, 524288"),
    ],
)
def test_what_would_fit_one_rank_but_not_both_is_refused(rig, options, message):
    with pytest.raises(TailraceError, match=message):
        rig.core(tensor_parallel=2, threads=1, **options)
