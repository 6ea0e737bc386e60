"""FP8 products: on a GPU that has them, else under Triton's interpreter."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.triton import fp8_matmul
from tailrace_kernels.triton.backend import TritonKernels
from tests.support.fp8 import random_fp8_matrix, rounded_product
from tests.support.interpreter import (
    DEVICE,
    INTERPRETED,
    multiply_in_order,
    quiet_interpreter,
    with_each_choice_of_tiles,
)

pytestmark = quiet_interpreter
INPUTS = 272  # two groups of 128 and a part
TOLERANCE = 1e-5 if INTERPRETED else 5e-3  # tensor cores sum FP8 with about 14 bits


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    kernels = TritonKernels(DEVICE, torch.float32)
    if not kernels.gpu.multiplies_fp8:
        pytest.skip("this GPU has no FP8 product")
    return kernels


def assert_near(actual, exact):
    assert_close(actual.double(), exact, atol=TOLERANCE, rtol=TOLERANCE)


def plain_product(x, weight):
    return x.double() @ weight.to(DEVICE).double().T


@pytest.mark.parametrize(
    ("group", "input_group", "input_scale"),
    [(INPUTS, INPUTS, None), (INPUTS, INPUTS, 0.005), (128, 128, None), (256, INPUTS, None)],
    ids=["by row", "static and saturating", "by block", "blocks with inputs by row"],
)
def test_a_scaled_product_matches_float64_in_any_batch(kernels, monkeypatch, group, input_group, input_scale):
    multiply_in_order(monkeypatch)
    monkeypatch.setattr(fp8_matmul, "_INPUTS_AT_ONCE", 256)  # so that a row takes two turns
    matrix = dataclasses.replace(random_fp8_matrix(70, INPUTS, group, input_scale), input_group=input_group)
    x = (torch.randn(4, INPUTS) * torch.tensor([[1], [0], [1e-3], [1]])).to(DEVICE)
    packed, bias = kernels.pack(matrix), torch.randn(70).to(DEVICE)
    together = kernels.linear(x, packed, bias)
    assert_near(together, rounded_product(x, matrix) + bias)
    assert torch.equal(kernels.linear(x[2:3], packed, bias), together[2:3])


@pytest.mark.parametrize("group", [INPUTS, 128], ids=["by row", "by block"])
def test_every_choice_of_tiles_gives_a_scaled_product_the_same_bits(kernels, monkeypatch, group):
    multiply_in_order(monkeypatch)
    kernels.gpu = kernels.gpu._replace(processors=132)
    matrix, x = random_fp8_matrix(40, INPUTS, group), torch.randn(3, INPUTS).to(DEVICE)
    packed = kernels.pack(matrix)
    results = list(with_each_choice_of_tiles(monkeypatch, lambda: kernels.linear(x, packed)))
    assert len(results) >= 4
    assert_near(results[0], rounded_product(x, matrix))
    assert all(torch.equal(result, results[0]) for result in results)


def test_stacked_parts_keep_their_own_scales_and_share_a_product_where_they_can(kernels):
    parts = [random_fp8_matrix(n, INPUTS, INPUTS, scale) for n, scale in [(9, 0.01), (5, 0.01), (7, 0.03)]]
    plain, x, bias = (
        torch.randn(3, INPUTS) / 16,
        torch.randn(2, INPUTS).to(DEVICE),
        torch.randn(24).to(DEVICE),
    )
    packed = kernels.pack(*parts, plain)
    exact = torch.cat([*(rounded_product(x, part) for part in parts), plain_product(x, plain)], dim=1)
    assert len(packed) == 3
    assert_near(kernels.linear(x, packed, bias), exact + bias)
    assert_near(kernels.logits(x, packed), exact)


@pytest.mark.parametrize(
    ("group", "input_group", "multiplies_fp8"),
    [(128, 128, False), (128, None, True), (32, 32, True)],
    ids=["an older GPU", "weights only", "small groups"],
)
def test_what_has_no_scaled_product_stays_packed_and_leaves_its_inputs(
    kernels, group, input_group, multiplies_fp8
):
    kernels.gpu = kernels.gpu._replace(multiplies_fp8=multiplies_fp8)
    matrix = dataclasses.replace(random_fp8_matrix(10, INPUTS, group), input_group=input_group)
    x = torch.randn(2, INPUTS).to(DEVICE)
    weight = matrix.values.double() * matrix.scales.repeat_interleave(group, dim=1)[:, :INPUTS]
    packed = kernels.pack(matrix)
    assert packed.code == "e4m3"
    assert_near(kernels.linear(x, packed), plain_product(x, weight))
