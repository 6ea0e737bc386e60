"""Triton's sampling and logprobs against plain torch's, which other tests hold to float64."""

import math

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.interface import NO_TOKEN
from tailrace_kernels.reference import sampling as torch_sampling
from tailrace_kernels.triton import logit_tiles, logprobs
from tailrace_kernels.triton.backend import TritonKernels
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.logits import FILTERS, random_logits
from tests.support.ragged import sampling_batch

pytestmark = quiet_interpreter


@pytest.fixture
def kernels(monkeypatch):
    # 40 logits then take three programs, and the last of them has a tile and no more.
    monkeypatch.setattr(logit_tiles, "_TILE", 8)
    monkeypatch.setattr(logit_tiles, "_TILES_AT_ONCE", 2)
    monkeypatch.setattr(logprobs, "_MOST_SEARCHED", 32)
    return TritonKernels(DEVICE, torch.float16)


def sample_tokens(kernels, logits, **settings):
    return kernels.sample(logits.to(DEVICE), sampling_batch(len(logits), device=DEVICE, **settings)).cpu()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("settings", [{"temperature": 0.0}, *FILTERS], ids=str)
def test_samples_are_those_of_the_reference(kernels, settings):
    logits = random_logits(6)
    logits[:2] = logits[:2].round()  # ties at the cut-off
    logits[2, 5:] = -math.inf
    settings = settings | {"seed": [0, -1, 2**63 - 1, -(2**63), 5, 5], "position": [0, 1, 2, 3, 4, 2**31 - 1]}
    expected = torch_sampling.sample(logits, sampling_batch(6, **settings))
    assert sample_tokens(kernels, logits, **settings).tolist() == expected.tolist()


def test_a_seed_gives_the_same_tokens_on_triton_and_on_the_cpu_at_full_size():
    logits = 2 * random_logits(12, 9001)
    settings = {"temperature": [0.7, 1.0, 3.0] * 4, "min_p": [0] * 10 + [0.01] * 2, "seed": torch.arange(12)}
    settings |= {"top_k": [0, 0, 0, 20, 20, 500] * 2, "top_p": [1, 0.9, 0.3, 0.8] * 3}
    expected = CpuKernels(threads=1).sample(logits, sampling_batch(12, **settings))
    assert (
        sample_tokens(TritonKernels(DEVICE, torch.float16), logits, **settings).tolist() == expected.tolist()
    )
    assert (expected != logits.argmax(dim=1)).sum() > 6


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.4}, {"min_p": 0.85}], ids=str)
def test_a_filter_keeps_its_last_token_and_that_ones_equals_and_no_more(kernels, settings):
    logits = torch.tensor([-0.0, 0.1, -0.1, 0.0]).expand(14, 4)
    assert set(sample_tokens(kernels, logits, seed=torch.arange(14), **settings).tolist()) == {0, 1, 3}


def test_extreme_settings_take_the_largest_logit(kernels):
    logits = random_logits(4) * 100
    settings = {"temperature": [1e-4, 1e-44, 1, 1], "top_p": [1, 1, 1e-30, 1], "min_p": [0, 0, 0, 1]}
    assert sample_tokens(kernels, logits, **settings).tolist() == logits.argmax(dim=1).tolist()


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")  # NumPy's, in the broken rows
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_gives_no_token_and_spares_its_neighbours(kernels, temperature):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[0, nan, 1], [0, -nan, 1], [-inf] * 3, [0, inf, 1], [-inf, -inf, 1]])
    tokens = sample_tokens(kernels, logits, temperature=temperature, top_p=0.9)
    assert tokens.tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 1, 2]
    top = kernels.top_logprobs(logits.to(DEVICE), tokens.to(DEVICE), 3)
    assert top.logprobs[4].tolist() == [0, 0, -inf, -inf]
    assert top.token_ids[:, 1:].sort().values.tolist() == [[0, 1, 2]] * 5


@pytest.mark.parametrize("k", [0, 1, 5, 40])
def test_logprobs_are_those_of_the_reference(kernels, k):
    rows = 9 if k == 40 else 3
    logits = random_logits(rows).round().to(DEVICE)  # many ties, and zeros of both signs
    logits[:, 3] = -math.inf
    chosen = torch.tensor([3, 39, 0] * (rows // 3), dtype=torch.int32, device=DEVICE)
    assert_close(kernels.top_logprobs(logits, chosen, k), torch_sampling.top_logprobs(logits, chosen, k))


def test_more_logprobs_than_tokens_are_refused(kernels):
    with pytest.raises(ValueError, match="41 likeliest tokens of a vocabulary of 40"):
        kernels.top_logprobs(random_logits(1).to(DEVICE), torch.zeros(1, device=DEVICE).int(), 41)
