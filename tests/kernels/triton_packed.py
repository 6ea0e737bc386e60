"""Launches the kernels for packed weights at real models' sizes, for `triton_builds` to compile.

python -m tests.kernels.triton_packed [MODEL ...]
"""

import functools
import itertools
import os
import sys
from typing import NamedTuple
from unittest import mock

import torch

from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Expert
from tests.kernels import machine_code
from tests.kernels.triton_experts import empty
from tests.support.grouped_matrices import FORMATS

PRODUCTS = "packed_matmul", "expert_product"


class Model(NamedTuple):
    format: str
    dtype: torch.dtype = torch.bfloat16
    matrices: tuple = ()  # outputs and inputs of linear layers
    head: tuple | None = None  # of a matrix that gives logits and embeddings
    experts: tuple | None = None  # their count, hidden size, inner size and activation


LLAMA_8B = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
QWEN3_30B = 128, 2048, 768, "silu"
SMALL = Model("gptq", matrices=((256, 2048),), head=(256, 2048), experts=(4, 256, 128, "silu"))
MODELS = {
    "gpt-oss-20b-mxfp4": Model("mxfp4", experts=(32, 2880, 2880, ClampedSwiglu(1.702, 7.0))),
    "llama-8b-awq": Model("awq", torch.float16, LLAMA_8B),
    "llama-8b-gptq": Model("gptq", matrices=LLAMA_8B[2:], head=(128256, 4096)),
    "llama-8b-nvfp4": Model("nvfp4", matrices=LLAMA_8B[2:]),
    "llama-8b-fp8": Model("fp8-by-row", matrices=LLAMA_8B[3:]),
    "llama-8b-int8": Model("int8-by-group", matrices=LLAMA_8B[3:]),
    "qwen3-30b-fp8": Model("fp8-by-block", matrices=((5120, 2048),), experts=QWEN3_30B),
    "qwen3-30b-awq": Model("awq", torch.float16, experts=QWEN3_30B),
    "qwen3-30b-gptq": Model("gptq", experts=QWEN3_30B),
    "qwen3-30b-nvfp4": Model("nvfp4", experts=QWEN3_30B),
    "odd": Model("groups-of-7", matrices=((1000, 1038),), experts=(3, 38, 22, "silu")),
    "float32": Model("awq", torch.float32, LLAMA_8B[1:2]),
}


@functools.lru_cache(maxsize=1)
def pack(kernels, model):
    def make(shape):
        with torch.device("meta"):
            return FORMATS[model.format](*shape)

    experts = None
    if model.experts:
        count, hidden, inner, activation = model.experts
        up, down = make((inner, hidden)), make((hidden, inner))
        biases = None if activation == "silu" else (empty(inner), empty(inner), empty(hidden))
        experts = kernels.experts.pack(count, lambda _: Expert(up, up, down, biases), activation)
    head = model.head and kernels.pack(make(model.head))
    return [kernels.pack(make(shape)) for shape in model.matrices], head, experts


def run_packed(kernels, model, sequences, query_length, misalignment=0):
    def rows(width, dtype=kernels.dtype):
        return empty(tokens * width + misalignment, dtype=dtype)[misalignment:].view(tokens, width)

    tokens, (matrices, head, experts) = sequences * query_length, pack(kernels, model)
    for matrix in matrices:
        kernels.linear(rows(matrix.inputs), matrix)
    if head:
        kernels.logits(kernels.embed(rows(1, torch.int32)[:, 0], head), head)
    if experts:
        choice = Choice(rows(4, torch.int32), rows(4, torch.float32))
        kernels.experts.apply(rows(model.experts[1]), experts, choice)


def main():
    from tests.kernels import triton_builds

    os.environ["TRITON_INTERPRET"] = "0"
    sound = []
    for name, capability in itertools.product(sys.argv[1:] or MODELS, triton_builds.TARGETS):
        model = MODELS[name]
        print(f"sm_{capability} {model.dtype} {name}", flush=True)
        with mock.patch.object(triton_builds, "run_layer", run_packed):
            only = "packed|segments|expert_product|reorder"
            builds = triton_builds.compile_layer(capability, model.dtype, model, {}, only).values()
        products = [build for role, build in builds if role in PRODUCTS]
        [way] = {frozenset(machine_code.way_to_sum(build)) for build in products}
        assert model.dtype == torch.float32 or any("mma" in each for each in way), "no tensor cores"
        assert not any(build.metadata.enable_fp_fusion for build in products)
        shape = triton_builds.Shape(1, 1, 1, hidden=1 if name == "odd" else 16)
        sound += [triton_builds.check(capability, model.dtype, shape, role, build) for role, build in builds]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
