"""Bundles, which read a shared prefix once, and the float16 KV cache."""

import ctypes
import dataclasses

import pytest
import torch

from tailrace_kernels.cpu import attention, machine
from tailrace_kernels.cpu.backend import CpuKernels
from tests.support.ragged import AttentionCase, LatentCase, random_lengths


@pytest.fixture(scope="module")
def full():
    return CpuKernels(threads=2)


@pytest.fixture(scope="module")
def half():
    return CpuKernels(threads=3, kv_dtype=torch.float16)


def positions_read(kernels, queries, layer_kv, batch, monkeypatch):
    """How many cached positions attention reads for each KV head, by the bundles that it formed."""
    jobs, run = [], kernels.launcher.run
    monkeypatch.setattr(kernels.launcher, "run", lambda job, *stages: jobs.append(job) or run(job, *stages))
    kernels.attention(queries, layer_kv, batch, 1.0)
    (job,) = jobs
    bundles = (ctypes.c_int64 * 3 * ctypes.c_int64.from_address(job.bundles).value).from_address(
        job.bundles + 8
    )
    saved = sum((bundle[attention.COUNT] - 1) * bundle[attention.SHARED] for bundle in bundles)
    return int(batch.context_lengths.sum()) - saved


@pytest.mark.parametrize("prefixes", [1, 2, 4])
def test_a_shared_prefix_is_read_once_for_its_sequences_in_any_order(full, monkeypatch, prefixes):
    own = range(1, 17)
    case = AttentionCase([(255 + length, 1) for length in own], heads=9, kv_heads=3)
    queries, layer_kv, batch = case.prepare(full)
    for sequence, row in enumerate(batch.rows):
        batch.block_table[row, :16] = batch.block_table[batch.rows[sequence % prefixes], :16].clone()
    assert positions_read(full, queries, layer_kv, batch, monkeypatch) == prefixes * 256 + sum(own)


@pytest.mark.parametrize("causal", [True, False])
def test_sequences_that_share_a_prefix_keep_their_own_position_bias_and_bits(full, causal):
    case = AttentionCase([(63 + 5 * own, 1) for own in range(1, 9)], heads=4, kv_heads=2)
    queries, layer_kv, batch = case.prepare(full)
    batch.block_table[batch.rows, :4] = batch.block_table[batch.rows[0], :4].clone()
    options = {"causal": causal, "position_bias": torch.linspace(-3, 3, 4 * 41).sin().view(4, 41)}
    together = full.attention(queries, layer_kv, batch, case.scale, **options)
    for index in range(len(queries)):
        own = slice(index, index + 1)
        alone = dataclasses.replace(
            batch,
            query_starts=batch.query_starts[:2],
            context_lengths=batch.context_lengths[own],
            rows=batch.rows[own],
        )
        assert torch.equal(
            full.attention(queries[own], layer_kv, alone, case.scale, **options), together[own]
        )


def test_a_negative_lookahead_is_refused(full):
    with pytest.raises(IndexError):
        AttentionCase([(0, 2)]).attend(full, lookahead=torch.tensor([0, -9], dtype=torch.int32))


def attend_unrotated(kernels, case, **options):
    cache = case.empty_cache(kernels)
    every = cache.batch([(s, 0, length) for s, length in enumerate(case.context_lengths)])
    kernels.store_kv(torch.cat(case.qkv), case.head_size, cache.layer_kv, every.slots, case.value_size)
    queries = torch.cat([case.qkv[s][start:end] for s, start, end in case.new_spans])
    queries = queries[:, : case.heads * case.head_size].unflatten(1, (case.heads, -1))
    batch = cache.batch(case.new_spans)
    return kernels.attention(
        queries, cache.layer_kv, batch, case.scale, value_size=case.value_size, **options
    )


@pytest.mark.parametrize("options", [{}, {"window": 37, "softcap": 2.0}, {"causal": False}], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "value_size"), [(9, 3, 64, 0), (7, 1, 22, 0), (4, 4, 48, 112)]
)
def test_a_float16_cache_gives_the_bits_of_rounded_keys_and_values(
    full, half, heads, kv_heads, head_size, value_size, options
):
    lengths = [(0, 1), (16, 1), *random_lengths(heads, sequences=6, longest=200)]
    case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, value_size=value_size)
    found, first_key = attend_unrotated(half, case, **options), heads * head_size
    for qkv in case.qkv:
        qkv[:, first_key:] = qkv[:, first_key:].half()
    assert torch.equal(found, attend_unrotated(full, case, **options))


def test_a_float16_latent_cache_gives_the_bits_of_rounded_latents(full, half):
    case = LatentCase([90, 17, 81], heads=6, latent_size=40, rotary_size=8)
    spans, cache = [(0, 89, 90), (2, 50, 81), (1, 0, 17)], case.filled_cache(half)
    assert cache.layer_kv.dtype == torch.float16
    case.keys = [keys.half().float() for keys in case.keys]
    assert torch.equal(case.attend(half, cache, spans), case.attend(full, case.filled_cache(full), spans))


def test_a_float16_cache_saturates_and_keeps_nan(half):
    case = AttentionCase([(0, 1)], heads=1, kv_heads=1)
    _, key, value = case.qkv[0].view(3, 16)
    key[:2], value[:5] = torch.tensor([1e9, -1e9]), torch.tensor([65520, -1e9, torch.inf, 65504, torch.nan])
    found = attend_unrotated(half, case)[0]
    assert found[:4].tolist() == [65504, -65504, 65504, 65504]
    assert found[4].isnan()


def test_a_float16_cache_takes_half_the_memory_unless_it_is_exact(full, half):
    assert 2 * half.allocate_kv(2, 3, 4, 64).nbytes == full.allocate_kv(2, 3, 4, 64).nbytes
    case = AttentionCase([(0, 40)])
    cache = case.empty_cache(full)
    cache.layer_kv = half.allocate_kv(1, len(cache.layer_kv), case.kv_heads, case.head_size, exact=True)[0]
    queries, batch = case.store(half, cache, case.new_spans)
    assert torch.equal(half.attention(queries, cache.layer_kv, batch, case.scale), case.attend(full))


def test_a_processor_that_cannot_convert_float16_refuses_such_a_cache(monkeypatch):
    monkeypatch.setattr(machine, "converts_float16", lambda: False)
    with pytest.raises(ValueError, match=r"float16 KV cache needs .*F16C.* unset --kv-cache-dtype"):
        CpuKernels(1, kv_dtype=torch.float16)
