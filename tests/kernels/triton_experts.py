"""Launches the kernels for experts at real models' sizes, for `triton_builds` to compile.

python -m tests.kernels.triton_experts [MODEL ...]
"""

import functools
import itertools
import os
import sys
from typing import NamedTuple
from unittest import mock

import torch

from tailrace_kernels.interface.experts import ClampedSwiglu, Expert, Routing
from tests.kernels import machine_code

VECTOR = object()  # stands for a number for each expert


class Model(NamedTuple):
    count: int
    hidden: int
    inner: int
    routing: Routing
    activation: object = "silu"
    gated: bool = True
    biased: bool = False


SIGMOID = {"scoring": "sigmoid", "choice_bias": VECTOR, "scales": VECTOR}
SMALL = Model(8, 256, 128, Routing(2))
MODELS = {
    "qwen3-30b": Model(128, 2048, 768, Routing(8)),
    "qwen3.5-35b": Model(256, 2048, 512, Routing(8)),
    "qwen3-next": Model(512, 2048, 512, Routing(10)),
    "qwen2-moe": Model(60, 2048, 1408, Routing(4, renormalize=False)),
    "mixtral": Model(8, 4096, 14336, Routing(2)),
    "gpt-oss-20b": Model(32, 2880, 2880, Routing(4, VECTOR), ClampedSwiglu(1.702, 7.0), biased=True),
    "gpt-oss-120b": Model(128, 2880, 2880, Routing(4, VECTOR), ClampedSwiglu(1.702, 7.0), biased=True),
    "deepseek-v3": Model(256, 7168, 2048, Routing(8, groups=8, top_groups=4, **SIGMOID)),
    "nemotron-h": Model(128, 2688, 1856, Routing(6, **SIGMOID), "relu2", gated=False),
    "gemma-4": Model(128, 2816, 704, Routing(8, scales=VECTOR), "gelu_tanh"),
    "odd": Model(15, 37, 21, Routing(3, groups=3, top_groups=2, **SIGMOID), biased=True),
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@functools.lru_cache(maxsize=1)
def pack(kernels, model):
    up, down = empty(model.inner, model.hidden), empty(model.hidden, model.inner)
    biases = (up[:, 0], up[:, 0], down[:, 0]) if model.biased else None
    expert = Expert(up if model.gated else None, up, down, biases)
    return kernels.experts.pack(model.count, lambda _: expert, model.activation)


def run_experts(kernels, model, sequences, query_length, misalignment=0):
    def rows(width, dtype):
        return empty(tokens * width + misalignment, dtype=dtype)[misalignment:].view(tokens, width)

    tokens = sequences * query_length
    routing = Routing(*(empty(model.count) if each is VECTOR else each for each in model.routing))
    choice = kernels.experts.route(rows(model.count, torch.float32), routing)
    kernels.experts.apply(rows(model.hidden, kernels.dtype), pack(kernels, model), choice)


def main():
    from tests.kernels import triton_builds

    os.environ["TRITON_INTERPRET"] = "0"
    sound = []
    for name, capability in itertools.product(sys.argv[1:] or MODELS, triton_builds.TARGETS):
        model, dtype = MODELS[name], torch.float16 if name == "odd" else torch.bfloat16
        print(f"sm_{capability} {dtype} {name}", flush=True)
        with mock.patch.object(triton_builds, "run_layer", run_experts):
            builds = triton_builds.compile_layer(capability, dtype, model, {}, only="").values()
        products = [build for role, build in builds if role == "expert_product"]
        [way] = {frozenset(machine_code.way_to_sum(build)) for build in products}
        assert any("mma" in instruction for instruction in way), "no tensor-core instruction"
        assert not any(build.metadata.enable_fp_fusion for build in products)
        shape = triton_builds.Shape(1, 1, 1, hidden=model.hidden)
        sound += [triton_builds.check(capability, dtype, shape, role, build) for role, build in builds]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
