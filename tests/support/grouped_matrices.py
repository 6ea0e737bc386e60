"""Random quantized matrices, in each format that a back end may keep packed."""

from dataclasses import replace
from functools import partial

import torch

from tailrace_kernels.quantization import GroupedMatrix
from tests.support.fp8 import random_fp8_matrix


def random_grouped(code, group, scale_type, outputs, inputs, *, zeros=False, row_scales=False, order=False):
    """A `group` of None is a whole row. Unit normal inputs give results of about 1."""
    group, limit = group or inputs, 256 if code == "uint8" else 16
    groups, factor = (outputs, -(-inputs // group)), 1000 if row_scales else 1
    scales = (0.5 + torch.rand(groups)) * torch.randn(groups).sign() * factor * 3 / (limit * inputs**0.5)
    return GroupedMatrix(
        code,
        torch.randint(256, (outputs, inputs if code == "uint8" else inputs // 2), dtype=torch.uint8),
        group,
        scales.to(scale_type),
        torch.randint(limit, groups, dtype=torch.uint8) if zeros else None,
        (0.5 + torch.rand(outputs)) / factor if row_scales else None,
        torch.randperm(inputs, device="cpu").int() if order else None,
    )


def random_unrounded_fp8(group, outputs, inputs):
    return replace(random_fp8_matrix(outputs, inputs, group or inputs), input_group=None)


FORMATS = {
    "awq": partial(random_grouped, "uint4", 128, torch.float16, zeros=True),
    "gptq": partial(random_grouped, "uint4", 64, torch.float16, order=True),
    "mxfp4": partial(random_grouped, "e2m1", 32, torch.bfloat16),
    "nvfp4": partial(random_grouped, "e2m1", 16, torch.bfloat16, row_scales=True),
    "int8-by-row": partial(random_grouped, "uint8", None, torch.float32),
    "int8-by-group": partial(random_grouped, "uint8", 32, torch.float16, zeros=True),
    "fp8-by-block": partial(random_unrounded_fp8, 128),
    "fp8-by-row": partial(random_unrounded_fp8, None),
    "groups-of-48": partial(random_grouped, "e2m1", 48, torch.float32, zeros=True),
    "groups-of-7": partial(random_grouped, "uint4", 7, torch.float32, zeros=True),
}
"""Each makes a matrix of `(outputs, inputs)`."""
