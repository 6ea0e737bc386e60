"""Launches the recurrent kernels at real models' sizes, for `triton_builds` to compile.

python -m tests.kernels.triton_recurrent [MODEL ...]
"""

import itertools
import os
import sys
from unittest import mock

import torch

from tailrace_kernels.interface.recurrent import StateBatch
from tests.support.scans import convolution, delta_rule, selective_scan

MODELS = {
    "qwen3.5-small": [convolution(4, 6144, bias=False), delta_rule(16, 16, 128, 128)],
    "qwen3-next": [convolution(4, 8192, bias=False), delta_rule(16, 32, 128, 128)],
    "qwen3.5-large": [convolution(4, 12288, bias=False), delta_rule(16, 64, 128, 128)],
    "granite-4-tiny": [convolution(4, 3328), selective_scan(1, 48, 128, 64)],
    "granite-4-small": [convolution(4, 8448), selective_scan(1, 128, 128, 64)],
    "nemotron-h-64": [convolution(4, 6144), selective_scan(8, 64, 128, 64)],
    "nemotron-h-80": [convolution(4, 12288), selective_scan(8, 128, 128, 80)],
    "lfm2": [convolution(3, 2048, bias=False, silu=False)],
    "odd": [convolution(2, 37), convolution(1, 5), delta_rule(1, 2, 7, 37), selective_scan(2, 4, 1, 3)],
}


def run_recurrent_layers(kernels, model, sequences, query_length, misalignment=0):
    def indices(count):
        return torch.empty(count + misalignment, dtype=torch.int32, device="meta")[misalignment:]

    tokens = sequences * query_length
    batch = StateBatch(indices(sequences + 1), indices(sequences), indices(tokens))
    for case in MODELS[model]:
        rows = torch.empty(tokens, sum(case.widths), dtype=kernels.dtype, device="meta")
        case.call(kernels, rows, kernels.recurrent.allocate(1, 1 + sequences, case.floats)[0], batch)


def main():
    from tests.kernels import triton_builds

    os.environ["TRITON_INTERPRET"] = "0"
    sound = []
    types = (torch.bfloat16, 90), (torch.bfloat16, 80), (torch.float16, 90)
    for model, (dtype, capability) in itertools.product(sys.argv[1:] or MODELS, types):
        print(f"sm_{capability} {dtype} {model}", flush=True)
        with mock.patch.object(triton_builds, "run_layer", run_recurrent_layers):
            builds = triton_builds.compile_layer(capability, dtype, model, {}, only="").values()
        for role, build in builds:
            assert not build.metadata.enable_fp_fusion, f"the compiler may choose what {role} rounds"
            # Only a model whose rows have aligned lengths must load them in wide pieces.
            shape = triton_builds.Shape(1, 1, 1, hidden=1 if model == "odd" else 16)
            sound.append(triton_builds.check(capability, dtype, shape, role, build))
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
