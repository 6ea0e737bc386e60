"""Quantized matrices on the CPU: they stay packed, and multiply exactly as their widened weights do."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.cpu import machine
from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.interface.experts import Choice, Expert
from tailrace_kernels.quantization import stack_widened
from tests.support.experts import exact_mixture, random_choice
from tests.support.packed_formats import FORMATS, random_values
from tests.support.processors import lesser_processors

COMMON = ["awq", "nvfp4", "fp8-by-block", "activation-order"]
EACH_FORMAT = [name if name in COMMON else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_holds(kernels, *parts):
    packed, wide = kernels.pack(*parts), stack_widened(parts).float()
    (outputs, inputs), bias = wide.shape, torch.randn(len(wide))
    x, token_ids = torch.randn(29, inputs), torch.randperm(outputs).int()
    exact = x.double() @ wide.double().T + bias
    assert_close(kernels.linear(x, packed, bias).double(), exact, atol=1e-5, rtol=1e-5)
    assert torch.equal(kernels.linear(torch.eye(inputs), packed).T, wide)
    assert torch.equal(kernels.embed(token_ids, packed), wide[token_ids])


@pytest.mark.parametrize("name", EACH_FORMAT)
def test_every_weight_has_its_widened_value(kernels, name):
    for shape in (1, 2), (64, 256), (75, 330):
        assert_holds(kernels, FORMATS[name](*shape))


def test_a_matrix_of_many_slabs_is_packed_whole(kernels):
    matrix = FORMATS["awq"](2300, 1024)
    assert torch.equal(kernels.embed(torch.arange(2300).int(), kernels.pack(matrix)), matrix.widened())


@pytest.mark.parametrize("name", EACH_FORMAT)
def test_a_row_has_the_same_bits_alone_and_in_any_crowd(kernels, name):
    packed, x = kernels.pack(FORMATS[name](70, 1530)), torch.randn(250, 1530)
    alone = torch.cat([kernels.linear(row, packed) for row in x.split(1)])
    for rows in [*range(2 * kernels.tile.rows + 2), 101, 250]:
        assert torch.equal(kernels.linear(x[250 - rows :], packed), alone[250 - rows :])


@pytest.mark.parametrize("sizes", [(64, 32, 32, 32, 64), (40, 3, 70, 15, 9), (5, 5, 5, 5, 5)], ids=str)
def test_stacked_parts_may_differ_in_format(kernels, sizes):
    makers = [FORMATS[name] for name in COMMON]
    makers.insert(2, lambda *shape: random_values(*shape).bfloat16())
    assert_holds(kernels, *(make(size, 200) for make, size in zip(makers, sizes, strict=True)))


@pytest.mark.parametrize("inner", [96, 37])
@pytest.mark.parametrize("rows", [1, 29])
def test_the_fused_projection_has_the_bits_of_its_parts(kernels, inner, rows):
    gate, up = FORMATS["activation-order"](inner, 70), FORMATS["nvfp4"](inner, 70)
    x, residual, norm = torch.randn(rows, 70), torch.randn(rows, 70), torch.randn(70)
    normed = kernels.add_rms_norm(x, residual.clone(), norm, 1e-5)
    halves = torch.cat([kernels.linear(normed, kernels.pack(part)) for part in (gate, up)], dim=1)
    fused = kernels.add_norm_linear(x, residual, norm, 1e-5, kernels.pack(gate, up), gated=True)
    assert torch.equal(fused, kernels.gated_silu(halves))


@pytest.mark.parametrize(
    ("name", "file_bits"),
    [("awq", 4 + 20 / 128), ("nvfp4", 4 + 8 / 16), ("fp8-by-block", 8), ("activation-order", 4 + 16 / 32)],
)
def test_a_packed_matrix_is_about_as_large_as_its_file(kernels, name, file_bits):
    packed = kernels.pack(FORMATS[name](512, 1024), FORMATS[name](512, 1024))
    held = [packed.panels, *packed.memory, *([] if packed.output_scales is None else [packed.output_scales])]
    assert 1 <= sum(tensor.nbytes for tensor in held) / (1024 * 1024 * file_bits / 8) < 1.15


@pytest.mark.parametrize("gated", [True, False])
def test_experts_match_float64_and_have_the_same_bits_in_any_crowd(kernels, gated):
    experts = [
        Expert(make(70, 150) if gated else None, make(70, 150), make(150, 70), None)
        for make in map(FORMATS.get, COMMON)
    ]
    x, choice = torch.randn(130, 150), random_choice(130, 4, 2)
    packed = kernels.experts.pack(4, experts.__getitem__, "silu")
    found = kernels.experts.apply(x, packed, choice)
    assert_close(found.double(), exact_mixture(x, experts, "silu", choice), atol=1e-4, rtol=1e-5)
    for count in 1, 3, 20:
        few = Choice(choice.experts[:count], choice.weights[:count])
        assert torch.equal(kernels.experts.apply(x[:count], packed, few), found[:count])


def test_a_replay_multiplies_its_own_tokens(kernels):
    packed, calls = kernels.pack(FORMATS["awq"](40, 40)), []

    def stack(x, residual, batches, caches, extras):
        calls.append(len(x))
        return kernels.linear(kernels.linear(x, packed), packed)

    replayed, steps = kernels.replayable(stack), [torch.randn(count, 40) for count in (1, 7, 1, 7)]
    found = [replayed(x, x.clone(), [], [], []) for x in steps]
    assert calls == [1, 7]
    assert all(torch.equal(result, stack(x, x, [], [], [])) for x, result in zip(steps, found, strict=True))


def test_a_nan_in_fp8_reaches_its_own_output_alone(kernels):
    matrix = FORMATS["fp8-by-block"](40, 200)
    matrix.values.view(torch.uint8)[33, 150] = 0xFF
    found = kernels.linear(torch.randn(1, 200), kernels.pack(matrix))
    assert found.isnan().nonzero().tolist() == [[0, 33]]


def test_int8_rounds_a_quantized_matrix_as_it_does_the_widened_one():
    kernels, matrix, x = CpuKernels(2, quantization="int8"), FORMATS["awq"](40, 200), torch.randn(3, 200)
    assert torch.equal(*(kernels.linear(x, kernels.pack(each)) for each in (matrix, matrix.widened())))


def test_tensors_that_do_not_fit_the_codes_are_refused(kernels):
    matrix = FORMATS["awq"](8, 256)
    for name, change in [
        ("scales", {"group": 64}),
        ("zero points", {"zeros": matrix.zeros[:, :1]}),
        ("order", {"order": torch.arange(255).int()}),
    ]:
        with pytest.raises(ValueError, match=f"needs {name} of shape"):
            kernels.pack(replace(matrix, **change))
    with pytest.raises(ValueError, match="equal inputs"):
        kernels.pack(matrix, FORMATS["awq"](8, 128))


def one_of_each(kernels):
    torch.manual_seed(0)
    packed = kernels.pack(*(make(48, 330) for make in FORMATS.values()))
    x, weights = random_values(15, 330), kernels.embed(torch.arange(packed.outputs).int(), packed)
    return weights, [kernels.linear(x[:rows], packed) for rows in (1, 2, 15)]


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "features"), lesser_processors())
def test_a_build_for_a_lesser_processor_gives_the_same_results(kernels, tmp_path, processor, features):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", __name__, tmp_path / "results"], env=environment, check=True)
    built_for, (weights, products) = torch.load(tmp_path / "results")
    own_weights, own_products = one_of_each(kernels)
    assert built_for == processor
    assert torch.equal(weights, own_weights)
    assert_close(products, own_products, atol=0 if "+fma" in features else 1e-4, rtol=0)


if __name__ == "__main__":
    torch.save((machine.target_description()[1], one_of_each(CpuKernels(2))), sys.argv[1])
