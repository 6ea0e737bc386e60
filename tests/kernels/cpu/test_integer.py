"""The integer products of `w8a8` and `int4`, against exact arithmetic in torch."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from llvmlite import binding as llvm
from llvmlite import ir
from torch.nn import functional
from torch.testing import assert_close

from tailrace_kernels.cpu import machine
from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.cpu.integer_dots import DOTS, usable_dots
from tailrace_kernels.cpu.integer_formats import EIGHT_BITS, FOUR_BITS
from tailrace_kernels.cpu.integer_tile import PanelProduct
from tailrace_kernels.cpu.integer_weights import IntegerMatrix
from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Expert
from tailrace_kernels.quantization import GroupedMatrix
from tests.support.experts import exact_mixture, random_choice, random_experts
from tests.support.packed_formats import FORMATS, grouped, random_values
from tests.support.processors import lesser_processors

MODES = ["w8a8", "int4"]
OWN_CODES = FORMATS | {"mxfp4": grouped("e2m1", 32, torch.bfloat16)}
KEPT = [
    "awq",
    "8-bit-by-row",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("nvfp4", "mxfp4", "activation-order", "8-bit-activation-order")
    ),
]


@functools.cache
def kernels_for(mode):
    return CpuKernels(3, quantization=mode)


@pytest.fixture(params=MODES)
def kernels(request):
    return kernels_for(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def unpacked(packed):
    return packed.rows(torch.arange(packed.outputs))


def rounded(x, group, order=None):
    """Each group of a row as whole multiples of a 127th of its largest size, in float64."""
    if order is not None:
        return rounded(x[:, order], group)[:, order.argsort()]
    groups = functional.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    largest = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20)
    whole = (groups * (torch.tensor(127.0) / largest)).round()
    return (whole.double() * largest / 127).flatten(1)[:, : x.shape[1]]


def relative_error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.mark.parametrize("shape", [(64, 1), (64, 256), (75, 330), (200, 47)], ids=str)
def test_the_product_is_that_of_the_rounded_inputs_and_weights(kernels, shape):
    packed = kernels.pack(torch.randn(shape) / 16)
    x, bias = torch.randn(29, shape[1]), torch.randn(shape[0])
    x[3], x[4, :40] = 0, 0
    exact = rounded(x, packed.format.group) @ unpacked(packed).double().T + bias
    assert_close(kernels.linear(x, packed, bias).double(), exact, atol=1e-5, rtol=1e-5)


def test_8_bit_weights_are_the_nearest_to_the_originals():
    weight = torch.randn(2300, 1000).bfloat16()
    found = unpacked(kernels_for("w8a8").pack(weight[:70], weight[70:1500], weight[1500:]))
    steps = weight.float().abs().amax(dim=1, keepdim=True) / 127
    assert ((found - weight).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("tails", [30.0, 4.0])
def test_4_bit_weights_take_fewer_bits_than_plain_rounding_and_are_closer(tails):
    weight = torch.distributions.StudentT(tails).sample((256, 1024)) * torch.rand(256, 1)
    groups = weight.view(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(dim=1, keepdim=True)) / -8
    plain = (groups / steps).round().clamp(-8, 7) * steps
    packed = kernels_for("int4").pack(weight)
    assert 8 * packed.panels.nbytes / weight.numel() == 4.25
    assert relative_error(unpacked(packed), weight) < 0.93 * relative_error(plain, groups)


def test_rows_of_zeros_stay_zero_and_broken_weights_stay_visible(kernels):
    weight = torch.randn(64, 100)
    weight[1], weight[2, 32:64], weight[3, 7], weight[4, 99] = 0, 0, torch.nan, torch.inf
    packed = kernels.pack(weight)
    assert not unpacked(packed)[1].any()
    assert not unpacked(packed)[2, 32:64].any()
    assert (~kernels.linear(torch.randn(1, 100), packed)[0].isfinite()).nonzero().flatten().tolist() == [3, 4]


def test_an_outlier_costs_only_its_own_group_any_precision(kernels):
    weight, x = torch.randn(64, 512), torch.randn(5, 512)
    weight[:, :64], x[:, 5] = 0, 1e4
    packed = kernels.pack(weight)
    assert relative_error(kernels.linear(x, packed), x @ unpacked(packed).T) < 0.01


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_input_spoils_all_of_its_own_row_and_no_other(kernels, broken):
    packed, x = kernels.pack(torch.randn(70, 150)), torch.randn(20, 150)
    expected = kernels.linear(x, packed)
    x[3, 0] = x[13, 149] = broken
    expected[[3, 13]] = torch.nan
    assert_close(kernels.linear(x, packed), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", KEPT)
def test_a_checkpoint_keeps_its_own_codes(name):
    kernels, first = kernels_for("w8a8"), OWN_CODES[name](75, 330)
    parts = first, replace(OWN_CODES[name](40, 330), order=first.order)
    packed, x = kernels.pack(*parts), torch.randn(29, 330)
    wide = torch.cat([part.widened() for part in parts])
    assert torch.equal(unpacked(packed), wide)
    exact = rounded(x, packed.format.group, first.order) @ wide.double().T
    assert_close(kernels.linear(x, packed).double(), exact, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "names", [["fp8-by-block"], ["4-bit-odd-groups"], ["awq", "nvfp4"], ["activation-order"] * 2], ids=str
)
def test_codes_that_do_not_fit_are_rounded_again(kernels, names):
    parts = [FORMATS[name](70, 330) for name in names]
    again = kernels.pack(*(part.widened() for part in parts))
    assert torch.equal(unpacked(kernels.pack(*parts)), unpacked(again))


def test_an_order_that_names_a_missing_input_is_refused():
    matrix = FORMATS["awq"](64, 128)
    with pytest.raises(ValueError, match="each of the 128 inputs once"):
        kernels_for("w8a8").pack(replace(matrix, order=torch.arange(1, 129).int()))


def test_heads_keep_8_bits_and_sensitive_or_narrow_matrices_are_not_rounded():
    kernels, weight = kernels_for("int4"), torch.randn(128, 64)
    assert kernels.pack_head(weight).format == EIGHT_BITS
    assert kernels.pack(FORMATS["8-bit-by-row"](64, 64)).format == FOUR_BITS
    for packed in kernels.pack_sensitive(weight), kernels.pack(weight[:8]):
        assert not isinstance(packed, IntegerMatrix)
        assert torch.equal(unpacked(packed), weight[: packed.outputs])


def test_a_row_has_the_same_bits_alone_and_in_any_crowd(kernels):
    packed, x = kernels.pack(torch.randn(70, 4100)), torch.randn(250, 4100)
    alone = torch.cat([kernels.linear(row, packed) for row in x.split(1)])
    for rows in [*range(2 * kernels.tile.rows + 2), 101, 250]:
        assert torch.equal(kernels.linear(x[250 - rows :], packed), alone[250 - rows :])


def test_threads_that_own_row_blocks_or_split_a_task_change_no_bit(kernels):
    packed, x = kernels.pack(torch.randn(200, 130)), torch.randn(301, 130)
    alone = torch.cat([kernels.linear(row, packed) for row in x.split(1)])
    for rows in 40, 301:
        assert torch.equal(kernels.linear(x[:rows], packed), alone[:rows])


@pytest.mark.parametrize("inner", [96, 37])
@pytest.mark.parametrize("rows", [1, 29])
def test_fused_products_have_the_bits_of_their_parts(kernels, inner, rows):
    packed, bias = kernels.pack(torch.randn(2 * inner, 70) / 8), torch.randn(2 * inner)
    x, residual, norm = torch.randn(rows, 70), torch.randn(rows, 70), torch.randn(70)
    summed = residual.clone()
    halves = kernels.linear(kernels.add_rms_norm(x, summed, norm, 1e-5), packed, bias)
    fused = kernels.add_norm_linear(x, residual, norm, 1e-5, packed, bias, gated=True)
    assert torch.equal(fused, kernels.gated_silu(halves))
    assert torch.equal(residual, summed)
    separate = kernels.activate(kernels.linear(x, packed, bias), "gelu")
    assert torch.equal(kernels.linear_gelu(x, packed, bias, "gelu"), separate)


def test_each_expert_gives_the_bits_of_linear_in_any_crowd():
    kernels, ordered = kernels_for("int4"), replace(FORMATS["awq"](96, 130), order=torch.randperm(130).int())
    experts = [
        *random_experts(1, 130, 96),
        Expert(FORMATS["awq"](96, 130), FORMATS["awq"](96, 130), FORMATS["awq"](130, 96)),
        Expert(ordered, replace(FORMATS["awq"](96, 130), order=ordered.order), torch.randn(130, 96)),
        Expert(FORMATS["awq"](96, 130), torch.randn(96, 130), FORMATS["fp8-by-row"](130, 96)),
    ]
    x, chosen = torch.randn(450, 130), torch.randint(4, (450, 1), dtype=torch.int32)
    by_expert = [
        kernels.linear(kernels.gated_silu(kernels.linear(x, kernels.pack(gate, up))), kernels.pack(down))
        for gate, up, down, _ in experts
    ]
    expected = torch.stack(by_expert)[chosen[:, 0], torch.arange(450)]
    packed = kernels.experts.pack(4, experts.__getitem__, "silu")
    for rows in 1, 7, 450:
        found = kernels.experts.apply(x[:rows], packed, Choice(chosen[:rows], torch.ones(rows, 1)))
        assert torch.equal(found, expected[:rows])


@pytest.mark.parametrize(("gated", "activation"), [(True, ClampedSwiglu(1.702, 2.0)), (False, "relu2")])
def test_a_mixture_is_close_to_the_unrounded_one(gated, activation):
    kernels, experts = kernels_for("w8a8").experts, random_experts(4, 100, 11, gated, biased=True)
    x, choice = torch.randn(300, 100), random_choice(300, 4, 2)
    found = kernels.apply(x, kernels.pack(4, experts.__getitem__, activation), choice)
    assert 1e-4 < relative_error(found, exact_mixture(x, experts, activation, choice)) < 0.03


def assert_extremes_are_exact(kernels):
    """Pairs of these products overflow 16 bits. Every scale is 1, so the results are whole numbers."""
    signs = torch.tensor([[1, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(kernels.tile.rows // 4 + 1, 128)
    codes = torch.tensor([[255, 255], [0, 0], [255, 0], [1, 255]], dtype=torch.uint8).repeat(16, 128)
    packed = kernels.pack(GroupedMatrix("uint8", codes, 256, torch.ones(64, 1)))
    assert torch.equal(kernels.linear(127.0 * signs, packed).long(), 127 * signs @ (codes.long() - 128).T)


def test_extremes_do_not_saturate():
    assert_extremes_are_exact(kernels_for("w8a8"))


def one_of_each(kernels):
    torch.manual_seed(0)
    x, weight, asymmetric = (
        random_values(13, 330),
        random_values(70, 330),
        grouped("uint8", 64, torch.float32, zeros=True),
    )
    formats = kernels.pack(weight), kernels.pack_head(weight), kernels.pack_head(asymmetric(70, 330))
    return [kernels.linear(x, packed) for packed in formats]


@pytest.mark.slow
@pytest.mark.parametrize("dots", usable_dots(machine.best_tile().columns)[1:], ids=lambda dots: dots.name)
def test_each_way_to_multiply_gives_the_same_bits(dots):
    kernels = CpuKernels(2, quantization="int4", tile=machine.best_tile()._replace(rows=3))
    kernels.products.integers.dots = dots
    assert_close(one_of_each(kernels), one_of_each(kernels_for("int4")), atol=0, rtol=0)
    kernels = CpuKernels(2, quantization="w8a8", tile=kernels.tile)
    kernels.products.integers.dots = dots
    assert_extremes_are_exact(kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "features"), lesser_processors())
def test_a_build_for_a_lesser_processor_gives_the_same_results(tmp_path, processor, features):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", __name__, tmp_path / "results"], env=environment, check=True)
    found, expected = torch.load(tmp_path / "results"), one_of_each(kernels_for("int4"))
    if "+fma" not in features:  # Without it, the search may settle on another of two near-equal 4-bit scales.
        assert relative_error(found.pop(0), expected.pop(0)) < 0.02
    assert_close(found, expected, atol=0 if "+fma" in features else 1e-4, rtol=0)


@pytest.mark.parametrize("layout", [EIGHT_BITS, FOUR_BITS], ids=["8 bits", "4 bits"])
@pytest.mark.parametrize(
    ("name", "machine_type", "processor", "tile", "instruction"),
    [
        ("avx512-vnni", "x86_64", "cascadelake", machine.WIDE_TILE, r"vpdpbusd.*%zmm"),
        ("avx512bw", "x86_64", "skylake-avx512", machine.WIDE_TILE, r"vpmaddubsw.*%zmm"),
        ("avx-vnni", "x86_64", "alderlake", machine.NARROW_TILE, r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("avx2", "x86_64", "haswell", machine.NARROW_TILE, r"vpmaddubsw.*%ymm"),
        ("arm-dotprod", "aarch64", "neoverse-n1", machine.NARROW_TILE, r"sdot\s"),
    ],
)
def test_each_processor_gets_its_instruction_and_keeps_its_sums_in_registers(
    name, machine_type, processor, tile, instruction, layout
):
    module, pointer, word = ir.Module(), ir.IntType(8).as_pointer(), ir.IntType(64)
    signature = ir.FunctionType(ir.VoidType(), [pointer, word, pointer, pointer, pointer, word])
    function = ir.Function(module, signature, "product")
    builder, [dots] = (
        ir.IRBuilder(function.append_basic_block()),
        [each for each in DOTS if each.name == name],
    )
    product = PanelProduct(tile.rows, *tile, dots, layout)
    product.emit(builder, *function.args)
    if product.takes_pairs:
        product.emit_pair(builder, *function.args[:3], function.args[5], *function.args[3:])
    builder.ret_void()

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed, triple = llvm.parse_assembly(str(module)), f"{machine_type}-unknown-linux-gnu"
    target = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    parsed.triple, parsed.data_layout = triple, str(target.target_data)
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)

    blocks = re.split(r"^\.LBB\w+:", target.emit_assembly(parsed), flags=re.MULTILINE)
    loops = [block for block in blocks if re.search(instruction, block)]
    assert loops
    for loop in loops:
        products = list(re.finditer(instruction, loop))
        between = loop[products[0].start() : products[-1].end()]
        assert not re.findall(r"mm\d+, .*\(%r[sb]p\).*Spill|st[rp]\sq.*\[sp", between)


if __name__ == "__main__":
    assert_extremes_are_exact(kernels_for("w8a8"))
    torch.save(one_of_each(kernels_for("int4")), sys.argv[1])
