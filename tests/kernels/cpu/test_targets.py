"""The CPU kernels on processors other than the one that runs the tests."""

import os
import re
import subprocess
import sys

import numba
import pytest
import torch
from llvmlite import binding as llvm

from tailrace_kernels.cpu import compiler, machine, tiles, weights
from tailrace_kernels.cpu.backend import CpuKernels
from tests.support.processors import lesser_processors
from tests.support.ragged import AttentionCase, sampling_batch


def one_of_each(kernels):
    """The inputs are whole numbers, scaled, so that every process makes the same ones."""
    generator = torch.Generator().manual_seed(0)
    x, weight, norm = (
        torch.randint(-999, 999, s, generator=generator) / 997 for s in [(14, 70), (128, 70), (70,)]
    )
    results = [kernels.linear(x[:rows], kernels.pack(weight.half())) for rows in (1, 14)]
    results.append(kernels.add_norm_linear(x, x.clone(), norm, 1e-5, kernels.pack(weight.half()), gated=True))
    results.append(AttentionCase([(40, 1), (3, 30)]).attend(kernels))
    results.append(kernels.sample(results[1], sampling_batch(14, top_p=0.9, position=range(14))))
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "features"), lesser_processors())
def test_a_build_for_a_lesser_processor_gives_the_same_results(tmp_path, processor, features):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", __name__, tmp_path / "results"], env=environment, check=True)
    built_for, results = torch.load(tmp_path / "results")
    assert built_for == processor
    tolerance = 0 if "+fma" in features else 1e-4
    torch.testing.assert_close(results, one_of_each(CpuKernels(2)), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("triple", "processor", "tile", "multiply_add", "sums"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", machine.NARROW_TILE, r"vfmadd\w+ps\s.*(%ymm\d+)", 12),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", machine.WIDE_TILE, r"vfmadd\w+ps\s.*(%zmm\d+)", 24),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", machine.NARROW_TILE, r"fmla\s+(v\d+)\.4s", 24),
    ],
)
def test_the_product_keeps_its_sums_in_vector_registers(triple, processor, tile, multiply_add, sums):
    product = tiles.product_tile(tile.rows, *tile, weights.BFLOAT16)
    *arguments, result = map(compiler.numba_type, product.__annotations__.values())
    module = llvm.parse_assembly(numba.cfunc(result(*arguments), **compiler.OPTIONS)(product).inspect_llvm())
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    module.triple, module.data_layout = triple, str(target.target_data)

    blocks = re.split(r"^\.LBB\w+:", target.emit_assembly(module), flags=re.MULTILINE)
    loops = [block for block in blocks if re.search(multiply_add, block)]
    assert loops
    for loop in loops:
        lines = loop.splitlines()
        last = max(index for index, line in enumerate(lines) if re.search(multiply_add, line))
        assert len(set(re.findall(multiply_add, loop))) >= sums
        assert not [line for line in lines[:last] if re.search(r"mm\d+, .*\(%r[sb]p\)|st[rp]\sq.*\[sp", line)]


if __name__ == "__main__":
    torch.save((machine.target_description()[1], one_of_each(CpuKernels(2))), sys.argv[1])
