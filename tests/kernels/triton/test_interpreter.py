"""Faults that Triton's own interpreter would hide are planted here, and must show."""

import pytest
import torch
import triton
import triton.language as tl

from tailrace_kernels.triton import activation
from tailrace_kernels.triton.backend import TritonKernels
from tests.support.interpreter import DEVICE, INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="these test the interpreter")


@triton.jit
def _count_from_neighbour(counts, visits):
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(counts + place + 1, tl.load(counts + place) + 1)
    tl.store(visits + place, tl.load(visits + place) + 1)


@pytest.mark.parametrize("grid", [(2, 1), (1, 2), (3, 1), (4, 5)], ids=str)
def test_a_kernel_that_needs_its_programs_in_order_goes_wrong(grid):
    programs = grid[0] * grid[1]
    counts, visits = torch.zeros(programs + 1), torch.zeros(programs)
    _count_from_neighbour[grid](counts, visits)
    assert visits.tolist() == [1] * programs
    assert counts[-1] < programs


def test_what_a_launch_leaves_unwritten_is_nan(monkeypatch):
    """The right result is zero, which fresh memory often holds already."""
    kernels, zeros = TritonKernels(DEVICE, torch.float32), torch.zeros(2, 1030)
    assert not kernels.activate(zeros, "gelu").any()
    monkeypatch.setattr(activation.triton, "cdiv", lambda a, b: a // b)  # The grid loses its last tile.
    result = kernels.activate(zeros, "gelu")
    assert not result[:, :1024].any()
    assert result[:, 1024:].isnan().all()


@pytest.mark.parametrize("fp8_kv", [False, True])
def test_a_fresh_cache_is_nan(fp8_kv):
    assert TritonKernels(DEVICE, torch.float16, fp8_kv=fp8_kv).allocate_kv(1, 2, 1, 8).float().isnan().all()
