"""Latent attention on every back end, against float64."""

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels import load_kernels
from tests.support.interpreter import DEVICE, multiply_in_order, quiet_interpreter
from tests.support.ragged import LatentCase

pytestmark = quiet_interpreter
invariant = pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def kernels(request):
    device = DEVICE if request.param == "triton" else torch.device("cpu")
    return load_kernels(request.param, device, torch.float32)


def assert_near(actual, exact):
    assert_close(actual.double().cpu(), exact, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("heads", "latent_size", "rotary_size"), [(3, 22, 6), (5, 16, 34), (1, 48, 16)])
def test_attention_over_scattered_blocks(kernels, heads, latent_size, rotary_size):
    case = LatentCase([5, 301, 84], heads=heads, latent_size=latent_size, rotary_size=rotary_size)
    spans = [(0, 0, 5), (1, 300, 301), (2, 75, 84)]  # Triton spreads the longest over two splits.
    assert_near(case.attend(kernels, case.filled_cache(kernels), spans), case.exact(spans))


def test_attention_at_the_sizes_of_deepseek_v3(kernels):
    case, spans = LatentCase([3, 70], heads=128, latent_size=512, rotary_size=64), [(0, 1, 3), (1, 69, 70)]
    cache = case.filled_cache(kernels)
    assert cache.layer_kv[0].numel() == kernels.block_size * (512 + 64)
    assert_near(case.attend(kernels, cache, spans), case.exact(spans))


@invariant
def test_a_token_has_the_same_bits_alone_in_a_chunk_and_in_a_crowd(kernels, monkeypatch):
    multiply_in_order(monkeypatch)
    case = LatentCase([290, 20, 7], heads=4, latent_size=24, rotary_size=8)
    cache, other_blocks = case.filled_cache(kernels), case.filled_cache(kernels, seed=1)
    crowd = case.attend(kernels, cache, [(1, 19, 20), (0, 268, 290), (2, 0, 7)])
    for row, span in (0, (1, 19, 20)), (22, (0, 289, 290)), (4, (0, 271, 272)), (25, (2, 2, 3)):
        assert torch.equal(case.attend(kernels, other_blocks, [span])[0], crowd[row])


@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(3, 21, 7), (2, 128, 512), (2, 512, 128)])
def test_each_head_is_multiplied_by_its_own_matrix(kernels, heads, outputs, inputs):
    torch.manual_seed(0)
    x, weights = torch.randn(37, heads * inputs + 3), torch.randn(heads, outputs, inputs) * inputs**-0.5
    exact = (x[:, 3:].double().view(37, heads, 1, inputs) * weights).sum(dim=3).flatten(1)
    packed = kernels.latent.pack_heads(weights)
    assert_near(kernels.latent.head_linear(x.to(kernels.device)[:, 3:], packed), exact)


@invariant
def test_a_product_by_heads_gives_a_row_the_same_bits_alone(kernels, monkeypatch):
    multiply_in_order(monkeypatch)
    x, packed = torch.randn(40, 3 * 50).to(kernels.device), kernels.latent.pack_heads(torch.randn(3, 70, 50))
    together = kernels.latent.head_linear(x, packed)
    for row in 0, 13, 39:
        assert torch.equal(kernels.latent.head_linear(x[row : row + 1], packed)[0], together[row])


def test_latent_blocks_move_whole(kernels):
    cache = kernels.latent.allocate(2, 5, 22, 6).normal_()
    sources, targets = torch.tensor([[3, 1], [0, 4]], device=kernels.device)
    expected = cache.index_copy(1, targets, cache[:, sources])
    kernels.scatter_blocks(cache, targets, kernels.gather_blocks(cache, sources))
    assert torch.equal(cache, expected)
