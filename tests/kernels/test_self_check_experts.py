"""The check at start notes routing and experts, passes correct kernels, and finds planted faults."""

import math

import pytest
import torch

from tailrace_kernels import load_kernels
from tailrace_kernels.interface.experts import ClampedSwiglu, Routing
from tailrace_kernels.self_check import Recorder, find_faults
from tests.support.experts import random_experts
from tests.support.interpreter import DEVICE, INTERPRETED, multiply_in_order, quiet_interpreter

pytestmark = quiet_interpreter


@pytest.fixture
def on_cpu():
    return load_kernels("cpu", torch.device("cpu"), torch.float32)


def recorded(kernels, routing, activation="silu", experts=None, hidden=200):
    torch.manual_seed(0)
    experts, device = experts or random_experts(6, hidden, 12, biased=True), kernels.device
    with Recorder(kernels) as recorder:
        for _ in range(2):
            packed = kernels.experts.pack(6, dict(enumerate(experts)).pop, activation)
            choice = kernels.experts.route(torch.zeros(1, 6, device=device), routing)
            kernels.experts.apply(torch.zeros(1, hidden, device=device, dtype=kernels.dtype), packed, choice)
    return recorder.cases


def faults(kernels, cases):
    return find_faults(kernels, cases, max_tokens=30, max_seqs=4, batch_invariant=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, for the row of NaN
def test_layers_of_one_shape_are_noted_once_and_pass_on_triton(monkeypatch):
    if INTERPRETED:
        multiply_in_order(monkeypatch)
    kernels, bias = load_kernels("triton", DEVICE, torch.float16), torch.zeros(6, device=DEVICE)
    cases = recorded(kernels, Routing(2, None, "sigmoid", bias, 3, 2), ClampedSwiglu(1.702, 1.0), hidden=20)
    assert list(map(str, cases)) == ["route (2 of 6 experts by sigmoid)", "experts (2 of 6, each 12 by 20)"]
    assert faults(kernels, cases) == []


@pytest.mark.parametrize(
    ("operation", "fault", "complaint"),
    [
        ("route", lambda run, x, routing: run(x, routing._replace(choice_bias=None)), "the choice has"),
        ("route", lambda run, x, routing: run(x, routing._replace(renormalize=False)), "weights is off"),
        ("route", lambda run, *given: run(*given)._replace(experts=run(*given)[0] * 0), "a row of NaN"),
        ("apply", lambda run, x, layer, by: run(x, layer, by._replace(experts=by[0].clamp(max=4))), "is off"),
        ("apply", lambda run, x, *rest: run(x, *rest) * (1 + (len(x) > 24)), "for 30 tokens is off"),
        ("apply", lambda run, x, *rest: run(x, *rest) * (1 + 1e-6 * len(x)), "bits differ"),
    ],
)
def test_a_planted_fault_is_found(on_cpu, monkeypatch, operation, fault, complaint):
    cases, run = recorded(on_cpu, Routing(2, choice_bias=torch.zeros(6))), getattr(on_cpu.experts, operation)
    assert faults(on_cpu, cases) == []
    monkeypatch.setattr(on_cpu.experts, operation, lambda *arguments: fault(run, *arguments))
    [found] = faults(on_cpu, cases)
    assert complaint in found


def test_a_damaged_weight_is_no_fault_of_the_kernels(on_cpu):
    experts = random_experts(6, 200, 12, gated=False)
    experts[0].up[3, 4] = math.nan
    assert faults(on_cpu, recorded(on_cpu, Routing(2), "relu2", experts)) == []
