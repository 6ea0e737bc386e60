import dataclasses
import math

import pytest
import torch
from scipy.stats import binomtest, chisquare
from torch.testing import assert_close

from tailrace_kernels.interface import NO_TOKEN
from tailrace_kernels.reference.sampling import (
    filtered_logits,
    gumbel_noise,
    noise_keys,
    sample,
    top_logprobs,
)
from tests.support.logits import FILTERS, random_logits
from tests.support.ragged import sampling_batch


def warped_probabilities(logits, temperature, min_p=0.0, top_k=0, top_p=1.0):
    from transformers.generation import logits_process

    scores = logits_process.TemperatureLogitsWarper(temperature)(None, logits.double())
    scores = logits_process.MinPLogitsWarper(min_p)(None, scores)
    scores = logits_process.TopKLogitsWarper(top_k or logits.shape[1])(None, scores)
    return logits_process.TopPLogitsWarper(top_p)(None, scores).softmax(dim=1)


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_filters_match_transformers(settings):
    logits = random_logits(50)
    weights = filtered_logits(logits, sampling_batch(50, **settings)).exp()
    expected = warped_probabilities(logits, **settings)
    assert torch.equal(weights > 0, expected > 0)
    assert_close(weights / weights.sum(dim=1, keepdim=True), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_samples_follow_the_distribution(settings, varied):
    count, logits = 20_000, random_logits(1)
    batch = sampling_batch(count, **settings, **{varied: torch.arange(count)})
    counts = sample(logits.expand(count, -1), batch).bincount(minlength=40)
    expected = warped_probabilities(logits, **settings)[0] * count
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_noise_keys_are_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # from a state of zero
    keys = noise_keys(torch.zeros(3, dtype=torch.int64), torch.arange(3))
    assert [key % 2**64 for key in keys.tolist()] == published


def uniforms(seed, positions, vocabulary):
    """The noise, through the Gumbel distribution function."""
    return (-(-gumbel_noise(torch.tensor([seed]), positions, vocabulary)).exp()).exp()


def assert_independent(first, second):
    cells = (first * 8).long() * 8 + (second * 8).long()
    assert chisquare(cells.flatten().bincount(minlength=64)).pvalue > 0.01


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_neighbouring_seeds_are_independent(shift):
    positions = torch.arange(1, 20_001)
    assert_independent(uniforms(7, positions, 2), uniforms(8, positions + shift, 2))


@pytest.mark.parametrize("distance", [1, 16, 2**17])
def test_the_tokens_of_a_row_have_independent_noise(distance):
    values = uniforms(7, torch.arange(4), 2**18).view(4, -1, 2, distance)
    assert_independent(values[:, :, 0], values[:, :, 1])


def test_the_unlikely_tokens_of_a_large_vocabulary_get_their_share():
    logits = torch.full((1, 2**14), -math.log(2**14 - 1), dtype=torch.float64)
    logits[0, 0] = 0  # as likely as all the others together
    tokens = (logits + gumbel_noise(torch.arange(1000), torch.tensor([3]), 2**14)).argmax(dim=1)
    assert binomtest(int((tokens == 0).sum()), 1000).pvalue > 0.01


def test_a_small_change_in_the_logits_rarely_changes_the_token():
    logits, batch = random_logits(2000, 1000), sampling_batch(2000, seed=torch.arange(2000))
    changed = logits + 0.03 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    distance = (logits.softmax(dim=1) - changed.softmax(dim=1)).abs().sum(dim=1).mean() / 2
    assert (sample(logits, batch) != sample(changed, batch)).float().mean() < 2 * distance


def test_a_row_samples_the_same_alone_and_in_a_batch():
    logits = random_logits(30)
    settings = [{"temperature": row % 3 * 0.8, "top_k": row % 7, "seed": -row} for row in range(30)]
    together = sampling_batch(30, **{name: [each[name] for each in settings] for name in settings[0]})
    alone = [sample(logits[row, None], sampling_batch(1, **settings[row])).item() for row in range(30)]
    assert sample(logits, together).tolist() == alone
    assert torch.equal(logits, random_logits(30))


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.6}], ids=str)
def test_filters_keep_logits_equal_to_the_last_one_kept(settings):
    weights = filtered_logits(torch.tensor([[1.0, 2.0, 0.0, 1.0, 1.0]]), sampling_batch(1, **settings)).exp()
    assert (weights[0] > 0).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-4}, {"temperature": 1e-44}, {"top_p": 1e-30}, {"min_p": 1.0}], ids=str
)
def test_extreme_settings_take_the_largest_logit(settings):
    logits = random_logits(20) * 100
    assert torch.equal(sample(logits, sampling_batch(20, **settings)), logits.argmax(dim=1).int())


def test_greedy_takes_the_lowest_id_among_equals():
    assert sample(torch.tensor([[0.0, 3.0, 3.0]]), sampling_batch(1, temperature=0.0)).tolist() == [1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_gives_no_token_and_spares_its_neighbours(temperature):
    logits = torch.tensor([[0, math.nan, 1], [-math.inf] * 3, [0, math.inf, 1], [-math.inf, -math.inf, 1]])
    tokens = sample(logits, sampling_batch(4, temperature=temperature, top_p=0.9))
    assert tokens.tolist() == [NO_TOKEN, NO_TOKEN, 1, 2]
    assert top_logprobs(logits, tokens, 1).logprobs[3].tolist() == [0, 0]


@pytest.mark.parametrize("k", [0, 5, 40])
def test_logprobs_match_float64_and_rank_ties_by_id(k):
    logits = random_logits(40).round()  # many ties, and zeros of both signs
    logits[:, 3] = -math.inf
    chosen = torch.arange(40, dtype=torch.int32)
    top = top_logprobs(logits, chosen, k)
    for row, values in enumerate(logits.tolist()):
        order = [token for _, token in sorted((-value, token) for token, value in enumerate(values))]
        assert top.token_ids[row].tolist() == [row, *order[:k]]
        assert top.ranks[row] == order.index(row) + 1
    assert_close(top.logprobs, logits.double().log_softmax(dim=1).gather(1, top.token_ids.long()).float())


def test_the_host_never_reads_a_value():
    # A meta tensor has no values, so whatever would wait for a device raises here.
    batch = sampling_batch(3)
    tensors = [field.name for field in dataclasses.fields(batch) if field.type is torch.Tensor]
    batch = dataclasses.replace(batch, **{name: getattr(batch, name).to("meta") for name in tensors})
    logits = torch.empty(3, 40, device="meta")
    assert top_logprobs(logits, sample(logits, batch), 2).token_ids.shape == (3, 3)
