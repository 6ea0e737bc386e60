"""The reference recurrences against transformers' chunked forms, which share none of their arithmetic."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import causal_conv1d_fn, torch_chunk_gated_delta_rule

from tailrace_kernels.interface.recurrent import NO_STATE
from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.scans import convolution, delta_rule, selective_scan

KERNELS = ReferenceKernels(torch.device("cpu"), torch.float32)
TOKENS = 40


def assert_matches_in_two_steps(case, x, expected):
    states = case.empty_states(KERNELS, 2)
    first = case.step(KERNELS, states, (x[:11], NO_STATE, {10: 1}))
    second = case.step(KERNELS, states, (x[11:], 1, {}))
    assert_close(torch.cat(first + second), expected.reshape(TOKENS, -1), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("case", [convolution(4, 9), convolution(3, 5, bias=False, silu=False)], ids=str)
def test_the_convolution(case):
    x, (weight, bias, silu) = case.inputs(TOKENS), case.layer
    expected = causal_conv1d_fn(x.T[None], weight.T, bias, "silu" if silu else None)
    assert_matches_in_two_steps(case, x, expected[0].T)


def test_the_gated_delta_rule():
    case = delta_rule(key_heads=2, heads=4, key_size=6, value_size=5)
    x, layer = case.inputs(TOKENS), case.layer
    queries, keys, values, a, b = x[None].split([12, 12, 20, 4, 4], dim=2)
    expected, _ = torch_chunk_gated_delta_rule(
        *(part.unflatten(2, (2, 6)).repeat_interleave(2, dim=2) for part in (queries, keys)),
        values.unflatten(2, (4, 5)),
        g=layer.decay_rates * functional.softplus(a + layer.dt_bias),
        beta=b.sigmoid(),
        chunk_size=16,
        use_qk_l2norm_in_kernel=True,
    )
    assert_matches_in_two_steps(case, x, expected)


def test_the_selective_scan():
    case = selective_scan(groups=2, heads=4, state_size=6, head_size=5, dt_limits=(0.2, 1.5))
    x, layer = case.inputs(TOKENS), case.layer
    values, b, c, dt = x[None].split([20, 12, 12, 4], dim=2)
    expected = mamba2_chunk_scan(
        values.unflatten(2, (4, 5)),
        dt,
        layer.decay_rates,
        *(part.unflatten(2, (2, 6)) for part in (b, c)),
        chunk_size=16,
        D=layer.skip,
        dt_bias=layer.dt_bias,
        dt_softplus=True,
        dt_limit=layer.dt_limits,
    )
    assert_matches_in_two_steps(case, x, expected)
