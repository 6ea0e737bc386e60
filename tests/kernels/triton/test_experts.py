"""What Triton's experts promise beyond `ExpertKernels`: 16-bit tiles, equal bits and sound builds."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels import load_kernels
from tailrace_kernels.interface.experts import Choice, ClampedSwiglu
from tailrace_kernels.quantization import Fp8Matrix
from tailrace_kernels.triton import experts_product, experts_sort
from tests.kernels.triton_experts import MODELS
from tests.support.experts import exact_mixture, random_choice, random_experts
from tests.support.interpreter import DEVICE, INTERPRETED, add_like_tensor_cores, quiet_interpreter

pytestmark = quiet_interpreter


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return load_kernels("triton", DEVICE, torch.float16)


def apply(kernels, packed, x, choice, rows=slice(None)):
    return kernels.experts.apply(
        x[rows].to(DEVICE), packed, Choice(*(each[rows].to(DEVICE) for each in choice))
    ).cpu()


@pytest.mark.parametrize("is_hopper", [True, False] if INTERPRETED else [None])
def test_a_token_has_the_same_bits_in_any_crowd_and_with_any_tiles(kernels, monkeypatch, is_hopper):
    if INTERPRETED:
        add_like_tensor_cores(monkeypatch)
        kernels.gpu = kernels.gpu._replace(is_hopper=is_hopper)
    activation, experts = (
        ClampedSwiglu(1.702, 2.0),
        random_experts(3, 144, 48, biased=True, dtype=torch.float16),
    )
    packed = kernels.experts.pack(3, experts.__getitem__, activation)
    x, choice, counts = torch.randn(150, 144).half(), random_choice(150, 3, 2), (1, 30, 150)
    weights = packed.up.weights
    chosen = [experts_product.choose_tiles(2 * count, weights, x.dtype, kernels.gpu) for count in counts]
    assert tuple(chosen) == experts_product.candidate_tiles(weights, x.dtype, kernels.gpu)
    crowd = apply(kernels, packed, x, choice)
    assert_close(crowd.double(), exact_mixture(x, experts, activation, choice), atol=5e-3, rtol=5e-3)
    for count in counts[:2]:
        rows = torch.randperm(150)[:count]
        assert torch.equal(apply(kernels, packed, x, choice, rows), crowd[rows])


def test_a_quantized_matrix_beside_a_plain_gate_is_widened(kernels):
    [expert] = random_experts(1, 40, 24, dtype=torch.float16)
    up = Fp8Matrix(expert.up.to(torch.float8_e4m3fn), torch.rand(24, 2), 32, None, None)
    experts, x, choice = [expert._replace(up=up)], torch.randn(3, 40).half(), random_choice(3, 1, 1)
    found = apply(kernels, kernels.experts.pack(1, experts.__getitem__, "silu"), x, choice)
    assert_close(found.double(), exact_mixture(x, experts, "silu", choice), atol=2e-3, rtol=2e-3)


def test_more_pairs_than_a_chunk_are_sorted_in_order(kernels):
    chosen = torch.tensor([0, 1, 3, 5], dtype=torch.int32)[torch.randint(4, (1500, 3))]
    order, starts, counts = (each.cpu() for each in experts_sort.sort_pairs(chosen.to(DEVICE), 7))
    assert order.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert counts.tolist() == chosen.flatten().bincount(minlength=7).tolist()
    assert starts.tolist() == (counts.cumsum(0) - counts).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_build_for_a_real_model_is_sound(model):
    command = [sys.executable, "-Werror", "-m", "tests.kernels.triton_experts", model]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    built = {line.split()[0] for line in run.stdout.splitlines() if line.endswith(" ok")}
    assert built == {"route", "sort_pairs", "expert_product", "sum_experts"}
