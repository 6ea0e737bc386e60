"""What the CPU's experts promise beyond `ExpertKernels`: narrow weights, equal bits and replay."""

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.cpu import machine
from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Expert, Routing
from tailrace_kernels.quantization import Fp8Matrix
from tests.support.experts import exact_mixture, random_choice, random_experts

SWIGLU = ClampedSwiglu(1.702, 2.0)


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mix(kernels, experts, activation, x, choice):
    return kernels.experts.apply(
        x, kernels.experts.pack(len(experts), experts.__getitem__, activation), choice
    )


def as_fp8(expert, group):
    def quantize(matrix):
        size = group or matrix.shape[1]
        scales = torch.rand(len(matrix), -(-matrix.shape[1] // size)) + 0.5
        return Fp8Matrix(matrix.to(torch.float8_e4m3fn), scales, size, None, None)

    return Expert(*(None if matrix is None else quantize(matrix) for matrix in expert[:3]), expert.biases)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_16_bit_experts_take_16_bits_and_give_the_bits_of_linear(kernels, dtype):
    experts, x = random_experts(3, 80, 70, dtype=dtype), torch.randn(30, 80)
    packed = kernels.experts.pack(3, experts.__getitem__, "silu")
    if dtype == torch.bfloat16 or machine.converts_float16():
        assert {part.matrix.panels.dtype for each in packed for part in each.parts[0]} == {dtype}
    gate, up, down, _ = experts[1]
    expected = kernels.linear(
        kernels.gated_silu(kernels.linear(x, kernels.pack(gate, up))), kernels.pack(down)
    )
    choice = Choice(torch.ones(30, 1, dtype=torch.int32), torch.ones(30, 1))
    assert torch.equal(kernels.experts.apply(x, packed, choice), expected)


@pytest.mark.parametrize("gated", [True, False])
def test_each_expert_of_a_layer_may_be_stored_in_its_own_way(kernels, gated):
    by_row, by_group, plain = random_experts(3, 100, 75, gated, biased=True)
    experts = [as_fp8(by_row, None), as_fp8(by_group, 32), plain]
    x, choice = torch.randn(20, 100), random_choice(20, 3, 2)
    exact = exact_mixture(x, experts, "silu", choice)
    assert_close(mix(kernels, experts, "silu", x, choice).double(), exact, atol=2e-5, rtol=1e-5)


def test_a_gate_and_an_up_projection_of_different_types_are_refused(kernels):
    [expert] = random_experts(1, 16, 16)
    with pytest.raises(ValueError, match="same type"):
        kernels.experts.pack(1, lambda _: expert._replace(gate=expert.gate.bfloat16()), "silu")


@pytest.mark.slow
def test_int8_experts_are_close():
    experts, x, choice = (
        random_experts(4, 100, 75, biased=True),
        torch.randn(20, 100),
        random_choice(20, 4, 2),
    )
    exact = exact_mixture(x, experts, "silu", choice)
    error = (
        mix(CpuKernels(2, quantization="int8"), experts, "silu", x, choice) - exact
    ).norm() / exact.norm()
    assert 1e-4 < error < 0.02


@pytest.mark.parametrize(
    ("threads", "tile"), [(1, None), (5, None), pytest.param(2, machine.NARROW_TILE, marks=pytest.mark.slow)]
)
def test_a_token_has_the_same_bits_in_any_crowd_and_on_any_threads(kernels, threads, tile):
    experts, routing = random_experts(9, 150, 130, biased=True), Routing(3, groups=3, top_groups=2)
    x, logits = torch.randn(300, 150), torch.randn(300, 9) + torch.arange(9) / 2
    expected = mix(kernels, experts, SWIGLU, x, kernels.experts.route(logits, routing))
    other = CpuKernels(threads, tile=tile).experts
    packed = other.pack(9, experts.__getitem__, SWIGLU)
    for count in 1, 2, 5, 13, 40, 300:
        rows = torch.randperm(300)[:count]
        assert torch.equal(other.apply(x[rows], packed, other.route(logits[rows], routing)), expected[rows])


def test_a_replay_routes_its_own_tokens(kernels):
    packed, calls = kernels.experts.pack(12, random_experts(12, 40, 24).__getitem__, "silu"), []

    def stack(x, residual, batches, caches, extras):
        calls.append(len(x))
        for _ in range(3):
            x = kernels.experts.apply(x, packed, kernels.experts.route(x[:, 5:17], Routing(3)))
        return x

    replayed, steps = kernels.replayable(stack), [4 * torch.randn(count, 40) for count in (1, 7, 1, 7, 7)]
    found = [replayed(x, x.clone(), [], [], []) for x in steps]
    assert calls == [1, 7]
    assert all(torch.equal(result, stack(x, x, [], [], [])) for x, result in zip(steps, found, strict=True))


@pytest.mark.parametrize("index", [-1, 2])
def test_an_expert_that_does_not_exist_is_refused(kernels, index):
    choice = Choice(torch.tensor([[0, index]], dtype=torch.int32), torch.ones(1, 2))
    with pytest.raises(IndexError, match=r"outside 0\.\.1"):
        mix(kernels, random_experts(2, 16, 16), "silu", torch.ones(1, 16), choice)
