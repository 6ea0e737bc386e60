import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.ragged import AttentionCase, random_lengths


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return ReferenceKernels(torch.device("cpu"), torch.float32)


def dense_attention(case, window):
    """float64 SDPA over each whole sequence, with rotary embedding as a complex product."""
    outputs = []
    for sequence, start, end in case.new_spans:
        heads = case.qkv[sequence].double().unflatten(1, (-1, case.head_size)).transpose(0, 1)
        turns = torch.complex(*case.cos_sin[:end].double().chunk(2, dim=-1))
        turned = torch.complex(*heads[: -case.kv_heads].chunk(2, dim=-1)) * turns
        queries, keys = torch.cat([turned.real, turned.imag], dim=-1).split([case.heads, case.kv_heads])
        mask = torch.ones(end, end, dtype=torch.bool).tril().triu(1 - (window or end))
        values = heads[-case.kv_heads :]
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
        outputs.append(attended.transpose(0, 1).flatten(1)[start:])
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [0, 1, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(4, 4, 16), (9, 3, 64), (7, 1, 24)])
def test_paged_attention_matches_dense_float64(kernels, heads, kv_heads, head_size, window):
    case = AttentionCase(random_lengths(heads), heads=heads, kv_heads=kv_heads, head_size=head_size)
    assert_close(case.attend(kernels, window=window), dense_attention(case, window).float())


def test_a_case_leaves_nan_in_every_slot_that_holds_no_token(kernels):
    case = AttentionCase(random_lengths(0))
    _, layer_kv, _ = case.prepare(kernels)
    written = layer_kv.flatten(0, 1).isfinite().flatten(1)
    assert written.all(dim=1).sum() == written.any(dim=1).sum() == sum(case.context_lengths) < len(written)


def test_norm_adds_to_the_residual_and_matches_float64(kernels):
    x, residual, weight = torch.randn(5, 72), torch.randn(5, 72), torch.randn(72)
    total = x.double() + residual.double()
    normed = kernels.add_rms_norm(x, residual, weight, 0.1)
    assert_close(residual, total.float())
    assert_close(normed, functional.rms_norm(total, [72], weight.double(), 0.1).float())


def test_the_first_half_gates_the_second(kernels):
    gate, up = 5 * torch.randn(2, 3, 40, dtype=torch.float64)
    gated = kernels.gated_silu(torch.cat([gate, up], dim=1).float())
    assert_close(gated, (gate / (1 + (-gate).exp()) * up).float())


def test_one_packed_matrix_serves_products_and_lookups(kernels):
    weight, x, bias = torch.randn(30, 20).bfloat16(), torch.randn(4, 20), torch.randn(30)
    packed = kernels.pack(weight)
    assert_close(kernels.linear(x, packed, bias), (x.double() @ weight.double().T + bias).float())
    assert torch.equal(kernels.embed(torch.tensor([29, 0]).int(), packed), weight[[29, 0]].float())
