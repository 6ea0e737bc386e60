"""Quantized matrices on Triton: they stay packed, and agree with their widened weights in any batch."""

import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Expert
from tailrace_kernels.quantization import stack_widened
from tailrace_kernels.self_check import Recorder, find_faults
from tailrace_kernels.triton import experts_product, packed_matmul
from tailrace_kernels.triton.backend import TritonKernels
from tailrace_kernels.triton.packed import PackedMatrix
from tests.kernels.triton_packed import MODELS
from tests.support.experts import exact_mixture, random_choice
from tests.support.grouped_matrices import FORMATS, random_grouped
from tests.support.interpreter import (
    DEVICE,
    INTERPRETED,
    add_like_tensor_cores,
    compute_in_bfloat16,
    multiply_in_order,
    quiet_interpreter,
)

pytestmark = quiet_interpreter
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return TritonKernels(DEVICE, torch.float16)


def randn(kernels, *shape):
    return torch.randn(shape).to(DEVICE, kernels.dtype)


def assert_rows_agree(kernels, found, exact):
    errors = (found.cpu().double() - exact).norm(dim=1) / exact.norm(dim=1)
    assert found.shape == exact.shape
    assert errors.max() < TOLERANCES[kernels.dtype]


def exact_product(x, *parts):
    return x.cpu().double() @ stack_widened(parts).double().T


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_agrees_with_its_widened_weights(kernels, monkeypatch, name, dtype):
    if INTERPRETED:
        compute_in_bfloat16(monkeypatch)
    kernels.dtype, matrix = dtype, FORMATS[name](70, 208)
    packed, x, bias = kernels.pack(matrix), randn(kernels, 3, 208), randn(kernels, 70)
    assert isinstance(packed, PackedMatrix)
    assert_rows_agree(kernels, kernels.linear(x, packed, bias), exact_product(x, matrix) + bias.cpu())
    ids = torch.tensor([69, 9], dtype=torch.int32)
    assert_close(
        kernels.embed(ids.to(DEVICE), packed).cpu().float(),
        matrix.widened()[ids],
        atol=1e-7,
        rtol=TOLERANCES[dtype],
    )


@pytest.mark.parametrize("name", ["mxfp4", "fp8-by-block", "int8-by-group"])
def test_scales_need_not_fit_the_range_of_float16(kernels, name):
    matrix, x = FORMATS[name](4, 256), randn(kernels, 8, 256)
    factors = torch.tensor([[1e-20], [1e-4], [1e20], [0]])
    matrix = replace(matrix, scales=matrix.scales.float() * factors)
    found = kernels.logits(x, kernels.pack(matrix)).cpu()
    assert_rows_agree(kernels, found.T[:3], exact_product(x, matrix).T[:3])
    assert not found[:, 3].any()


def test_every_choice_of_tiles_adds_the_segments_of_a_sum_alike(kernels, monkeypatch):
    if INTERPRETED:
        add_like_tensor_cores(monkeypatch)
    monkeypatch.setattr(packed_matmul, "_SHORTEST_SEGMENT", 64)
    matrix, x, results = FORMATS["awq"](20, 304), randn(kernels, 19, 304), []
    packed = kernels.pack(matrix)
    assert packed_matmul.segment_length(packed, x.dtype) == 128
    for tiles in packed_matmul.candidate_tiles(packed, x.dtype):
        monkeypatch.setattr(packed_matmul, "choose_tiles", lambda *_, tiles=tiles: tiles)
        results.append(kernels.logits(x, packed))
    assert_rows_agree(kernels, results[0], exact_product(x, matrix))
    assert all(torch.equal(result, results[0]) for result in results[1:])
    assert torch.equal(kernels.logits(x[17:], packed), results[0][17:])


def test_stacked_parts_share_a_product_where_they_can(kernels):
    ordered = FORMATS["gptq"](5, 192)
    parts = [
        FORMATS["awq"](9, 192),
        random_grouped("uint4", 128, torch.float32, 6, 192, row_scales=True),
        ordered,
        replace(FORMATS["gptq"](4, 192), order=ordered.order.clone()),
        FORMATS["gptq"](3, 192),
        torch.randn(2, 192) / 14,
    ]
    packed, x, bias = kernels.pack(*parts), randn(kernels, 2, 192), randn(kernels, 29)
    assert [piece.shape[0] for piece in packed] == [15, 9, 3, 2]
    assert_rows_agree(kernels, kernels.linear(x, packed, bias), exact_product(x, *parts) + bias.cpu())
    with pytest.raises(ValueError, match="one format"):
        kernels.embed(torch.zeros(1, dtype=torch.int32, device=DEVICE), packed)


@pytest.mark.parametrize(
    ("name", "inputs", "bits_in_a_file"),
    [("awq", 768, 4 + 20 / 128), ("mxfp4", 2880, 4.25), ("nvfp4", 704, 4.5), ("fp8-by-block", 768, 8)],
)
def test_a_matrix_takes_within_15_percent_of_its_file(kernels, name, inputs, bits_in_a_file):
    packed = kernels.pack(FORMATS[name](48, inputs))
    tensors = filter(torch.is_tensor, (getattr(packed, field.name) for field in fields(packed)))
    assert sum(8 * each.untyped_storage().nbytes() for each in tensors) < 1.15 * bits_in_a_file * 48 * inputs


def random_expert(make, hidden=144, inner=20, gated=True):
    gate, up = make(inner, hidden), make(inner, hidden)
    if getattr(up, "order", None) is not None:
        gate = replace(gate, order=up.order)
    biases = tuple(torch.randn(size).half() for size in (inner, inner, hidden))
    return Expert(gate if gated else None, up, make(hidden, inner), biases)


def mix(kernels, experts, activation="silu"):
    """Checks a mixture in which every expert has a token, and returns the packed experts."""
    packed = kernels.experts.pack(len(experts), dict(enumerate(experts)).pop, activation)
    x, choice = randn(kernels, 2, 144), random_choice(2, len(experts), len(experts))
    found = kernels.experts.apply(x, packed, Choice(*(each.to(DEVICE) for each in choice)))
    assert_rows_agree(kernels, found, exact_mixture(x.cpu(), experts, activation, choice))
    return packed


@pytest.mark.parametrize(
    ("name", "activation"),
    [("mxfp4", ClampedSwiglu(1.702, 1.0)), ("fp8-by-block", "silu"), ("groups-of-7", "relu2")],
)
def test_experts_stay_packed(kernels, name, activation):
    experts = [random_expert(FORMATS[name], gated=activation != "relu2") for _ in range(2)]
    assert all(isinstance(each.weights, PackedMatrix) for each in mix(kernels, experts, activation))


def test_only_some_experts_may_have_zero_points_or_an_activation_order(kernels):
    experts = [
        random_expert(lambda *shape, more=more: random_grouped("uint4", 16, torch.half, *shape, **more))
        for more in ({}, {"order": True}, {"zeros": True})
    ]
    assert all(isinstance(each.weights, PackedMatrix) for each in mix(kernels, experts))


def test_a_projection_whose_experts_differ_in_format_is_widened(kernels):
    experts = [random_expert(FORMATS["gptq"]) for _ in range(3)]
    experts[1] = experts[1]._replace(up=FORMATS["nvfp4"](20, 144))
    assert [type(each.weights) for each in mix(kernels, experts)] == [torch.Tensor, PackedMatrix]


def test_every_choice_of_tiles_gives_packed_experts_the_same_bits(kernels, monkeypatch):
    if INTERPRETED:
        add_like_tensor_cores(monkeypatch)
    packed = kernels.experts.pack(1, lambda _: random_expert(FORMATS["nvfp4"]), "silu")
    x, choice = randn(kernels, 18, 144), Choice(*(each.to(DEVICE) for each in random_choice(18, 1, 1)))
    results = []
    for tiles in experts_product.candidate_tiles(packed.up.weights, x.dtype, kernels.gpu):
        monkeypatch.setattr(experts_product, "choose_tiles", lambda *_, tiles=tiles: tiles)
        results.append(kernels.experts.apply(x, packed, choice))
    assert len(results) == 3
    assert all(torch.equal(result, results[0]) for result in results[1:])


def test_the_check_at_start_has_a_case_for_each_format_and_finds_a_fault_in_one(kernels, monkeypatch):
    if INTERPRETED:
        multiply_in_order(monkeypatch)
    x, choice = randn(kernels, 1, 32), Choice(*(each.to(DEVICE) for each in random_choice(1, 1, 1)))
    with Recorder(kernels) as recorder:
        dense = [kernels.pack(FORMATS[name](16, 32)) for name in ("nvfp4", "nvfp4", "awq")]
        for weight in dense:
            kernels.linear(x, weight)
        for expert in (random_expert(FORMATS[name], hidden=32) for name in ("nvfp4", "awq")):
            layer = kernels.experts.pack(1, [expert].__getitem__, "silu")
            kernels.experts.apply(x, layer, choice)
    assert len(recorder.cases) == 4
    dense[2].words.bitwise_not_()
    layer.down.weights.words.bitwise_not_()
    faults = find_faults(kernels, recorder.cases, max_tokens=2, max_seqs=1, batch_invariant=True)
    assert [fault.split(":")[0] for fault in faults] == [
        "linear (16 by 32, uint4)",
        "experts (1 of 1, each 20 by 32, uint4)",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_build_for_a_real_model_is_sound(model):
    command = [sys.executable, "-Werror", "-m", "tests.kernels.triton_packed", model]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
