"""The check at start notes each recurrent operation, passes correct kernels, and finds planted faults."""

import pytest
import torch

from tailrace_kernels import load_kernels
from tailrace_kernels.interface.recurrent import NO_STATE
from tailrace_kernels.self_check import Recorder, find_faults
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.scans import convolution, delta_rule, selective_scan

pytestmark = quiet_interpreter
CPU = torch.device("cpu")
CASES = [convolution(4, 20), delta_rule(1, 1, 8, 2), selective_scan(1, 1, 8, 2)]


def recorded(kernels, *cases):
    with Recorder(kernels) as recorder:
        for case in cases:
            case.whole(kernels, case.inputs(1))
            case.whole(kernels, case.inputs(2))
    return recorder.cases


def faults(kernels, cases):
    return find_faults(kernels, cases, max_tokens=64, max_seqs=4, batch_invariant=True)


def test_each_operation_is_noted_once_and_passes_on_triton():
    kernels = load_kernels("triton", DEVICE, torch.float16)
    cases = recorded(kernels, *CASES)
    assert list(map(str, cases)) == [
        "convolve (width 20, state of 60)",
        "gated_delta (width 18, state of 16)",
        "selective_scan (width 18, state of 16)",
    ]
    assert faults(kernels, cases) == []


def forget_the_source(operation, *arguments, batch):
    return operation(*arguments, batch._replace(sources=batch.sources * NO_STATE))


def store_a_token_late(operation, *arguments, batch):
    return operation(*arguments, batch._replace(targets=batch.targets.roll(1)))


def lose_a_column(operation, *arguments, batch):
    return operation(*arguments, batch).index_fill(1, torch.tensor(0), 0)


def round_by_the_batch(operation, *arguments, batch):
    return operation(*arguments, batch) * (1 + 1e-6 * len(batch.sources))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (forget_the_source, "the result from a stored state is off"),
        (store_a_token_late, "the result from a stored state is off"),
        (lose_a_column, "a prompt's result is off"),
        (round_by_the_batch, "bits differ when a prompt is cut into steps"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, case, fault, complaint):
    kernels = load_kernels("cpu", CPU, torch.float32)
    cases, operation = recorded(kernels, case), getattr(kernels.recurrent, case.operation)
    assert faults(kernels, cases) == []
    monkeypatch.setattr(kernels.recurrent, case.operation, lambda *a: fault(operation, *a[:-1], batch=a[-1]))
    [found] = faults(kernels, cases)
    assert found.startswith(case.operation)
    assert complaint in found
