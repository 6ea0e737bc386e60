"""Compiles what the Triton launchers pick, with no GPU, and checks each build's resources.

    python -m tests.kernels.triton_builds [--quick] [--only PATTERN] [--cases START END]

The real launchers run on tensors without storage, against a stand-in driver that only names a target. So
each build has the signature, constants and alignment hints that it would have on that GPU. This needs a
process of its own, because Triton chooses between interpreter and compiler when it is imported.
"""

import argparse
import ast
import itertools
import linecache
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import tailrace_kernels
from tailrace_kernels.interface import HeadNorms, LayerNorm, RaggedBatch
from tailrace_kernels.quantization import Fp8Matrix
from tests.kernels import machine_code, triton_packed
from tests.kernels.triton_experts import SMALL, run_experts
from tests.kernels.triton_options import run_request_options
from tests.kernels.triton_recurrent import run_recurrent_layers

SHARED_MEMORY_LIMITS = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # sm_86 has less than sm_80's 163 KiB
TARGETS = 80, 90

# A kernel must load its tiles 16 bytes at a time if the lengths of the rows that it reads are multiples of
# 16. Those lengths are the hidden size and the vocabulary, except for these kernels.
ROW_LENGTHS = {
    "attention": lambda shape: [shape.head_size],
    "matmul": lambda shape: [shape.hidden, 7 * shape.hidden // 2],
    "round_inputs": lambda shape: [shape.hidden, 7 * shape.hidden // 2],
    "merge_splits": lambda shape: [shape.head_size],
    "rotate_and_store": lambda shape: [shape.head_size // 2, shape.rotary_size // 2, shape.value_size // 2],
}
# These read one number for each sequence or choice, at any alignment.
FILES_THAT_LOAD_INDICES = ("attention_plan.py", "experts_sort.py")
GATHERS = "penalize_logits", "reorder_inputs"  # These kernels read single numbers by their indices.


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    window: int = 0
    softcap: float = 0.0
    causal: bool = True
    vocabulary: int = 128256
    value_size: int = 0
    rotary_size: int = 0  # of a partial rotation
    sinks: bool = False
    reach: int = 0  # of a position bias
    lookahead: bool = False
    latent: bool = False  # `head_size` is then the latent's size, and `value_size` the rotary key's


LLAMA_8B = Shape(32, 8, 128, 4096)
# Tiles follow from the padded head size, the type, the target and the mode. These reach every choice.
TILE_SHAPES = [
    LLAMA_8B,
    Shape(9, 3, 64, 576, vocabulary=49152),
    Shape(8, 4, 256, 2304, window=1024),
    Shape(32, 4, 512, 5376, rotary_size=128, vocabulary=262144),
    Shape(128, 1, 512, 7168, value_size=64, latent=True, vocabulary=129280),
    Shape(4, 1, 32, 128, window=8),
    Shape(4, 2, 16, 64, vocabulary=384),
]
# Partly full tiles, windows, caps, encoders and groups from 1 to 71, built in the default type and mode.
OTHER_SHAPES = [
    Shape(32, 8, 128, 4096, window=4096),
    Shape(16, 8, 128, 1024, vocabulary=151936),
    Shape(8, 4, 256, 2304, window=4096, softcap=50.0),
    Shape(32, 16, 128, 4608, window=4096, softcap=50.0),
    Shape(12, 12, 32, 384, causal=False),
    Shape(12, 12, 64, 768, causal=False),
    Shape(16, 16, 72, 1152, causal=False),
    Shape(28, 4, 128, 3584),
    Shape(128, 8, 128, 16384),
    Shape(71, 1, 64, 4544, window=128),
    Shape(32, 32, 80, 2560, vocabulary=50257),
    Shape(32, 32, 96, 3072, window=2047),
    Shape(12, 2, 192, 2304),
    Shape(16, 16, 192, 2048, value_size=128),
    Shape(16, 16, 256, 3072),
    Shape(16, 2, 256, 2048, rotary_size=64, vocabulary=248320),
    Shape(64, 8, 64, 2880, window=128, sinks=True, vocabulary=201088),
    Shape(64, 8, 64, 2880, sinks=True, vocabulary=201088),
    Shape(8, 1, 512, 1536, vocabulary=262144),
    Shape(16, 1, 512, 2048, value_size=64, latent=True, vocabulary=102400),
    Shape(40, 1, 256, 2560, value_size=32, latent=True),
    Shape(4, 1, 32, 64, value_size=16, latent=True),
    Shape(4, 2, 8, 32, vocabulary=20),
    Shape(6, 2, 24, 144, vocabulary=384),
    Shape(16, 16, 80, 1280, causal=False),
    Shape(6, 6, 64, 512, reach=128, vocabulary=32128),
    Shape(6, 6, 64, 512, reach=128, causal=False, vocabulary=32128),
    Shape(32, 32, 128, 1024, reach=128, vocabulary=32128),
    Shape(8, 4, 256, 2560, lookahead=True, vocabulary=262208),
    Shape(8, 4, 256, 2560, window=1024, lookahead=True, vocabulary=262208),
    Shape(32, 16, 128, 5376, window=1024, lookahead=True, vocabulary=262208),
]
MODES = [{}, {"deterministic": True}, {"fp8_kv": True}, {"deterministic": True, "fp8_kv": True}]


class StandInDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps one table of builds for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def run_layer(kernels, shape, sequences, query_length, misalignment=0):
    def empty(*size, dtype=kernels.dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def indices(count, dtype=torch.int32):
        return empty(count + misalignment, dtype=dtype)[misalignment:]

    tokens = sequences * query_length
    batch = RaggedBatch(
        query_starts=indices(sequences + 1),
        context_lengths=indices(sequences),
        rows=indices(sequences),
        block_table=empty(sequences, 64 + misalignment, dtype=torch.int32),
        positions=indices(tokens),
        slots=indices(tokens, torch.int64),
        max_query_length=query_length,
        max_context_length=1024,
    )
    kv = kernels.allocate_kv(1, 64 + misalignment, shape.kv_heads, shape.head_size, shape.value_size)
    layer_kv, blocks = kv[0], indices(sequences, torch.int64)
    kernels.scatter_blocks(kv, blocks, kernels.gather_blocks(kv, blocks))
    value_size = shape.value_size or shape.head_size
    qkv = empty(tokens, (shape.heads + shape.kv_heads) * shape.head_size + shape.kv_heads * value_size)
    cos_sin = empty(1024, shape.rotary_size or shape.head_size, dtype=torch.float32)
    gain, wide_gain = empty(shape.head_size), empty(shape.head_size, dtype=torch.float32)
    queries = kernels.store_kv(qkv, shape.head_size, layer_kv, batch.slots, value_size)
    if shape.latent:
        latent, heads = kernels.latent, shape.heads
        latent.store(empty(tokens, shape.head_size), empty(tokens, value_size), layer_kv, batch.slots)
        turned = kernels.rotate(empty(tokens, heads * value_size), cos_sin[:, :value_size], batch.positions)
        attended = latent.attention(queries, turned, layer_kv, batch, 0.1)
        narrow = latent.head_linear(attended, empty(heads, 128, shape.head_size))
        latent.head_linear(narrow, empty(heads, shape.head_size, 128))
    else:
        for norms in None, HeadNorms(gain, gain, 1e-6), HeadNorms(wide_gain, wide_gain, 1e-6, values=True):
            kernels.rotate_and_store(
                qkv, cos_sin, batch.positions, layer_kv, batch.slots, norms, value_size, shape.head_size
            )
        bias = empty(shape.heads, 2 * shape.reach + 1, dtype=torch.float32)
        kernels.attention(
            queries,
            layer_kv,
            batch,
            0.1,
            window=shape.window,
            causal=shape.causal,
            softcap=shape.softcap,
            value_size=value_size,
            sinks=empty(shape.heads, dtype=torch.float32) if shape.sinks else None,
            position_bias=bias if shape.reach else None,
            lookahead=indices(tokens) if shape.lookahead else None,
        )
    hidden = empty(tokens, shape.hidden)
    kernels.rms_norm(hidden, empty(shape.hidden), 1e-5)
    kernels.add_rms_norm(hidden, hidden, empty(shape.hidden), 1e-5)
    kernels.add_rms_norm(hidden, hidden, empty(shape.hidden, dtype=torch.float32), 1e-5)
    for start in 0, 1:  # A slice of one row is contiguous, but a slice of several is not.
        kernels.rms_norm(
            empty(tokens, 3 * shape.hidden)[:, start : start + 2 * shape.hidden], empty(2, shape.hidden), 1e-5
        )
    norm = LayerNorm(empty(shape.hidden), empty(shape.hidden), 1e-5)
    kernels.layer_norm(hidden, norm)
    kernels.add_layer_norm(hidden, hidden, norm)
    for kind in "gelu", "gelu_tanh", "quick_gelu", "relu":
        kernels.activate(hidden, kind)
    kernels.activate(hidden[:, 1:2], "sigmoid", hidden)
    kernels.activate(empty(tokens, shape.vocabulary, dtype=torch.float32), "tanh")
    kernels.gated_silu(empty(tokens, 7 * shape.hidden))
    kernels.linear(hidden, empty(shape.hidden, shape.hidden))
    kernels.linear(hidden, empty(7 * shape.hidden, shape.hidden), empty(7 * shape.hidden))
    for outputs, inputs, group, input_scale in [
        (shape.hidden, 7 * shape.hidden // 2, 7 * shape.hidden // 2, None),
        (shape.hidden, shape.hidden, shape.hidden, 0.5),
        (7 * shape.hidden, shape.hidden, 128, None),
    ]:
        values, scales = (
            empty(outputs, inputs, dtype=torch.float8_e4m3fn),
            empty(outputs, -(-inputs // group), dtype=torch.float32),
        )
        if kernels.gpu.multiplies_fp8:
            kernels.linear(empty(tokens, inputs), (Fp8Matrix(values, scales, group, group, input_scale),))
    kernels.logits(hidden, empty(shape.vocabulary, shape.hidden))
    run_request_options(kernels, shape, sequences, tokens, misalignment)
    run_recurrent_layers(kernels, "qwen3-next", sequences, query_length, misalignment)
    run_experts(kernels, SMALL, sequences, query_length, misalignment)
    triton_packed.run_packed(kernels, triton_packed.SMALL, sequences, query_length, misalignment)


def role_of(kernel):
    return kernel.__name__.strip("_").removesuffix("_kernel")


def compile_layer(capability, dtype, shape, options, only):
    """The builds that a step of one token asks for, which must serve every other step too."""
    from triton.runtime import JITFunction, driver

    from tailrace_kernels.triton.backend import TritonKernels

    builds = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            role = role_of(kernel)
            if re.search(only, role):
                build = kernel.run(*arguments, grid=grid, warmup=True, **options)
                builds[build.hash] = (role, build)

        return launch

    JITFunction.__getitem__ = compile_only
    driver.set_active(StandInDriver(capability))
    kernels = TritonKernels(torch.device("meta"), dtype, **options)
    kernels.gpu = kernels.gpu._replace(
        processors=132, is_hopper=capability == 90, multiplies_fp8=capability >= 89
    )
    run_layer(kernels, shape, sequences=1, query_length=1)
    count = len(builds)
    for sequences, query_length, misalignment in itertools.product([1, 3, 16, 23, 1024], [1, 5, 512], [0, 1]):
        run_layer(kernels, shape, sequences, query_length, misalignment)
    assert len(builds) == count, "a batch's size or alignment caused another compilation"
    check_invariance(builds.values())
    return builds


def check_invariance(builds):
    """Looks for what would make a row's bits depend on the build that it meets."""
    roles, ways_to_sum = [role for role, _ in builds], {}
    assert roles.count("attention") <= 1, "prefill and decode must share one build of attention"
    for role, build in builds:
        if role in ("attention", "merge_splits", "matmul"):
            assert not build.metadata.enable_fp_fusion, f"the compiler may choose what {role} rounds"
        if role == "matmul":
            way = ways_to_sum.setdefault(build.src.signature["x"], machine_code.way_to_sum(build))
            assert way == machine_code.way_to_sum(build), f"{way} is not {machine_code.way_to_sum(build)}"


def launched_kernels():
    """The roles of the package's Triton functions that no other one calls, so that the host must."""
    from triton.runtime import JITFunction

    from tests.support.interpreter import backend_modules

    members = [member for module in backend_modules() for member in vars(module).values()]
    functions = [member for member in members if isinstance(member, JITFunction)]
    nodes = [node for function in functions for node in ast.walk(function.parse())]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    return {role_of(function) for function in functions if function.__name__ not in used}


def gathers_bias(line):
    """Each score reads one number of a position bias, by its distance."""
    name, number = line.split(":")
    source = Path(tailrace_kernels.__file__).parent / "triton" / name
    return "tl.load(position_bias" in linecache.getline(str(source), int(number))


def check(capability, dtype, shape, role, build):
    """Prints one line, and returns whether the build is sound. float32 has only to fit."""
    registers, spilled = machine_code.registers_and_stack(build)
    instruction = next((name for name in ("wgmma", "mma.sync") if name in build.asm["ptx"]), "")
    faults = []
    if build.metadata.shared > SHARED_MEMORY_LIMITS[capability]:
        faults.append("too much shared memory")
    if dtype != torch.float32 and spilled:
        faults.append(f"{spilled} bytes spilled")
    if dtype != torch.float32 and role in ("attention", "matmul") and not instruction:
        faults.append("no tensor-core instruction")
    lengths = ROW_LENGTHS.get(role, lambda shape: [shape.hidden, shape.vocabulary])(shape)
    if dtype != torch.float32 and role not in GATHERS and not any(n % 16 for n in lengths):
        # Triton's layout for 8-bit values on their way to `mma.sync` takes only 8 bytes at a time.
        widens_fp8 = (
            role == "attention"
            and instruction == "mma.sync"
            and build.src.signature["layer_kv"] in ("*i8", "*fp8e4nv")
        )
        narrow = machine_code.narrow_loads(build)
        faults += [
            f"{line} loads {width} bytes at a time"
            for line, width in narrow.items()
            if not (
                line.startswith(FILES_THAT_LOAD_INDICES) or gathers_bias(line) or (widens_fp8 and width == 8)
            )
        ]
    verdict = "FAILED: " + ", ".join(faults) if faults else "ok"
    print(f"  {role:18} {registers:3} registers {build.metadata.shared:6} shared {instruction:8} {verdict}")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one shape, and one dtype for each target")
    parser.add_argument("--only", default="", help="a pattern for the kernels to compile, such as matmul")
    parser.add_argument("--cases", type=int, nargs=2, default=[None], metavar=("START", "END"), help="a part")
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "0"
    if arguments.quick:
        cases = [(torch.bfloat16, LLAMA_8B, 90, MODES[0]), (torch.float16, LLAMA_8B, 80, MODES[-1])]
    else:
        dtypes = [torch.bfloat16, torch.float16, torch.float32]
        cases = [
            *itertools.product(dtypes[:2], TILE_SHAPES, TARGETS, MODES),
            *itertools.product(dtypes[:1], OTHER_SHAPES, TARGETS, MODES[:1]),
            *itertools.product(dtypes[:1], [LLAMA_8B], [89], MODES[::3]),  # the oldest with FP8 instructions
            *itertools.product(dtypes[:1], OTHER_SHAPES[:4], TARGETS, MODES[2:3]),
            # float32 has one choice of tiles, which needs the most memory for the widest heads.
            *itertools.product(dtypes[2:], TILE_SHAPES[2:5], TARGETS, MODES),
        ]
    sound, built = {}, set()
    for dtype, shape, capability, options in cases[slice(*arguments.cases)]:
        print(f"sm_{capability} {dtype} {shape} {' '.join(options)}", flush=True)
        for key, (role, build) in compile_layer(capability, dtype, shape, options, arguments.only).items():
            built.add(role)
            if key not in sound:
                sound[key] = check(capability, dtype, shape, role, build)
    print(f"{sum(sound.values())} of {len(sound)} builds are sound")
    missed = {role for role in launched_kernels() - built if re.search(arguments.only, role)}
    if missed and arguments.cases == [None]:
        print(f"FAILED: no case launches {', '.join(sorted(missed))}; add a call to run_layer")
        return 1
    return 0 if all(sound.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
