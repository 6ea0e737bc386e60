"""The types, tolerances and cache layout with which Triton kernels are compared with the reference."""

import torch
from torch.testing import assert_close

from tests.support.interpreter import (
    INTERPRETED,
)

DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_near(actual, expected):
    assert_close(actual, expected, atol=TOLERANCES[expected.dtype], rtol=TOLERANCES[expected.dtype])


def in_triton_layout(reference_kv):
    """Keys and values must be of one size."""
    return reference_kv.unflatten(3, (2, -1)).permute(0, 3, 2, 1, 4).flatten(1)
