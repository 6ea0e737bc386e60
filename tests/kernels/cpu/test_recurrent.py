"""What only the CPU's recurrent kernels promise, beyond the contract of every back end."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.cpu import machine
from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.interface.recurrent import NO_STATE
from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.scans import convolution, delta_rule, selective_scan, state_batch

CASES = [convolution(4, 1100), delta_rule(2, 6, 22, 87), selective_scan(1, 7, 21, 80)]
each_operation = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(2)


def results_and_states(kernels, case):
    x, states = case.inputs(80), case.empty_states(kernels, 4)
    results = case.step(kernels, states, (x[:70], NO_STATE, {31: 1, 69: 2}), (x[70:73], NO_STATE, {2: 3}))
    results += case.step(kernels, states, (x[73:79], 2, {5: 2}), (x[79:], 1, {0: 1}))
    return torch.cat(results), states[1:].clone()


@each_operation
@pytest.mark.parametrize(
    ("threads", "tile"),
    [(1, machine.WIDE_TILE), (1, machine.NARROW_TILE), (3, machine.NARROW_TILE), (7, None)],
)
def test_results_and_states_have_the_same_bits_with_any_threads_and_tile(kernels, case, threads, tile):
    found = results_and_states(CpuKernels(threads, tile=tile), case)
    assert_close(found, results_and_states(kernels, case), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(machine.best_tile() != machine.WIDE_TILE, reason="this processor has no AVX-512")
def test_avx2_gives_the_same_bits_as_avx512(kernels, tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    subprocess.run([sys.executable, "-m", __name__, tmp_path / "results"], env=environment, check=True)
    built_for, results = torch.load(tmp_path / "results")
    assert built_for == "haswell"
    assert_close(results, [results_and_states(kernels, case) for case in CASES], atol=0, rtol=0)


@pytest.mark.parametrize(
    "case",
    [
        convolution(4, 12288),
        delta_rule(16, 32, 128, 128),
        selective_scan(1, 48, 128, 64),
        selective_scan(8, 64, 128, 80),
    ],
    ids=str,
)
def test_a_real_size_agrees_with_the_reference(kernels, case):
    x = case.inputs(35)
    expected = case.whole(ReferenceKernels(kernels.device, kernels.dtype), x)
    assert_close(case.whole(kernels, x), expected, atol=2e-6 * float(expected.abs().max()), rtol=0)


@each_operation
def test_a_replay_follows_new_inputs_and_slots(kernels, case):
    x, states = case.inputs(12), case.empty_states(kernels, 4)
    whole, calls = case.whole(kernels, x), []

    def stack(x, residual, batches, caches, extras):
        calls.append(None)
        return case.call(kernels, x, caches[0], batch._make(extras))

    replayed = kernels.replayable(stack)
    for tokens, sequences in [
        ([0, 1, 2, 0], [(3, NO_STATE, {2: 1}), (1, NO_STATE, {0: 2})]),
        ([1, 3, 4, 5], [(1, 2, {0: 2}), (3, 1, {2: 3})]),
        ([6, 7, 8, 9], [(0, NO_STATE, {}), (4, 3, {})]),
    ]:
        batch = state_batch(kernels, *sequences)
        assert torch.equal(replayed(x[tokens], x[tokens], [], [states], batch), whole[tokens])
    assert len(calls) == 1

    batch.sources[1] = 4
    with pytest.raises(IndexError, match="state slot"):
        replayed(x[:4], x[:4], [], [states], batch)


@each_operation
@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("starts", 0, 1),
        ("starts", 1, -1),
        ("starts", 1, 5),
        ("starts", 2, 3),
        ("starts", 2, 5),
        ("sources", 1, -1),
        ("sources", 1, 3),
        ("targets", 3, -1),
        ("targets", 3, 3),
    ],
)
def test_a_bad_index_is_refused_before_anything_is_written(kernels, case, field, index, value):
    states, batch = case.empty_states(kernels, 3), state_batch(kernels, (2, 0, {1: 1}), (2, 0, {1: 2}))
    getattr(batch, field)[index] = value
    with pytest.raises(IndexError, match=r"from 0 to its 4 tokens, or it names a state slot outside 0\.\.2"):
        case.call(kernels, case.inputs(4), states, batch)
    assert states.isnan().all()


@each_operation
def test_a_tensor_of_the_wrong_form_is_refused(kernels, case):
    x, states, batch = case.inputs(4), case.empty_states(kernels, 2), state_batch(kernels, (4, 0, {}))
    for arguments in [
        (x.T.contiguous().T, states, batch),
        (x.double(), states, batch),
        (x, states[:, 1:], batch),
        (x[:3], states, batch),
        (x, states, batch._replace(sources=batch.sources.long())),
    ]:
        with pytest.raises(ValueError, match="expected a"):
            case.call(kernels, *arguments)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow with subnormal numbers")
@pytest.mark.parametrize("case", CASES[1:], ids=str)
def test_a_state_that_only_decays_reaches_zero_and_the_thread_keeps_its_subnormals(case):
    """A decay above 1/2 rounds the least subnormal number to itself, so it would stay for good."""
    kernels, heads = CpuKernels(1), case.widths[1]
    case = case.with_layer(decay_rates=torch.full([heads], -0.7), dt_bias=torch.zeros(heads))
    x, states = case.inputs(300), case.empty_states(kernels, 3)
    x[1:] = 0
    case.step(kernels, states, (x, NO_STATE, {100: 1, 299: 2}))
    assert states[1].any()
    assert not states[2].view(torch.int32).bitwise_and(0x7FFFFFFF).any()
    assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) > 0


def test_states_take_no_memory_until_they_are_written(kernels):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes()
    states = kernels.recurrent.allocate(4, 256, 1 << 18)
    states[2, 100] = 1
    assert resident_bytes() - before < states.nbytes / 16


if __name__ == "__main__":
    built = CpuKernels(2)
    torch.save(
        (machine.target_description()[1], [results_and_states(built, case) for case in CASES]), sys.argv[1]
    )
