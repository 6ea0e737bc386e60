"""What only Triton's recurrent kernels need, beyond the contract of every back end."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.interface.recurrent import NO_STATE
from tailrace_kernels.reference.backend import ReferenceKernels
from tailrace_kernels.triton.backend import TritonKernels
from tests.kernels.triton_recurrent import MODELS
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.scans import convolution, delta_rule, selective_scan, state_batch

pytestmark = quiet_interpreter
each_operation = pytest.mark.parametrize(
    "case", [convolution(4, 20), delta_rule(1, 1, 8, 4), selective_scan(1, 1, 8, 4)], ids=str
)


@each_operation
def test_float16_rounds_only_the_result_and_never_the_state(case):
    kernels, x = TritonKernels(DEVICE, torch.float16), case.inputs(9)
    states = case.empty_states(kernels, 2)
    found = case.step(kernels, states, (x[:4], NO_STATE, {3: 1})) + case.step(kernels, states, (x[4:], 1, {}))
    assert torch.equal(torch.cat(found), case.whole(kernels, x))
    expected = case.whole(ReferenceKernels(torch.device("cpu"), torch.float32), x)
    assert_close(torch.cat(found).float(), expected, atol=2e-6, rtol=2**-11)


@each_operation
def test_rows_that_are_not_contiguous_are_refused(case):
    kernels = TritonKernels(DEVICE, torch.float32)
    rows, batch = case.inputs(4).to(DEVICE).T.contiguous().T, state_batch(kernels, (4, NO_STATE, {}))
    with pytest.raises(ValueError, match="must be contiguous"):
        case.call(kernels, rows, case.empty_states(kernels, 1), batch)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_model_compiles_once_for_ampere_and_hopper_without_spills(model):
    command = [sys.executable, "-Werror", "-m", "tests.kernels.triton_recurrent", model]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count(" ok\n") == 3 * len(MODELS[model])
