import math

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.interface import NO_TOKEN
from tailrace_kernels.reference import sampling as torch_sampling
from tests.support.ragged import sampling_batch

SIGNIFICANCE = 1e-4


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(threads=2)


def random_logits(*shape, seed=0):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sample_tokens(kernels, row, count, **settings):
    settings = {"seed": torch.arange(count)} | settings
    return kernels.sample(row.expand(count, -1), sampling_batch(count, **settings)).long()


def transformers_distribution(row, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    scores = row[None].double()
    for warper in (
        TemperatureLogitsWarper(temperature),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or len(row)),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(dim=0)


def assert_sampled_from(tokens, probabilities):
    counts, expected = tokens.bincount(minlength=len(probabilities)).double(), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    counts, expected = ([*x[common], *([x[rare].sum()] if rare.any() else [])] for x in (counts, expected))
    assert stats.chisquare(counts, expected).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 1e4},
        {"top_k": 20},
        {"top_p": 0.8},
        {"min_p": 0.05},
        {"temperature": 1.7, "min_p": 0.02, "top_k": 40, "top_p": 0.9},
        {"temperature": 1.7, "min_p": 0.3, "top_k": 400, "top_p": 0.9},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(kernels, settings):
    row = random_logits(601)
    row[::7] = -math.inf
    assert_sampled_from(
        sample_tokens(kernels, row, 20_000, **settings), transformers_distribution(row, **settings)
    )


@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_a_seed_gives_the_tokens_of_the_reference(kernels, spread):
    logits, rows = spread * random_logits(600, 5003), torch.arange(600)
    logits[::5] = logits[::5].sort().values  # the worst order for a search that keeps its best so far
    batch = sampling_batch(
        600,
        temperature=[0.3, 1.0, 2.0] * 200,
        min_p=[0, 0, 0, 0.05] * 150,
        top_k=[0, 0, 3, 50, 2000] * 120,
        top_p=[1, 1, 0.95, 0.5, 0.05, 1, 0.9, 0.8] * 75,
        seed=rows * 2**54 - 9,
        position=rows**3,
    )
    assert torch.equal(kernels.sample(logits, batch), torch_sampling.sample(logits, batch))


@pytest.mark.parametrize("seed", range(12))
def test_the_tokens_kept_are_those_that_transformers_keeps(kernels, seed):
    row = random_logits(9001, seed=seed) * 0.1
    row[seed::13] = -1e30
    settings = [{"top_k": 1 + 3 * seed}, {"top_p": 0.005}, {"top_k": 45, "top_p": 0.6}, {"min_p": 0.8}][
        seed % 4
    ]
    kept = transformers_distribution(row, **settings).nonzero().flatten()
    assert torch.equal(sample_tokens(kernels, row, 1000, **settings).unique(), kept)


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_logits_equal_to_the_last_one_kept_are_kept(kernels, settings):
    row = torch.tensor([1.0, 2.0, 0.5, 1.0, 1.0, -1.0])
    assert sample_tokens(kernels, row, 500, **settings).unique().tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("first_seed", [0, -5000, 2**63 - 10_001, -(2**63)])
def test_neighbouring_seeds_and_positions_are_independent(kernels, first_seed):
    row, steps = torch.zeros(6), torch.arange(10_000)
    tokens = sample_tokens(kernels, row, 10_000, seed=first_seed + steps, position=1)
    along_one_seed = sample_tokens(kernels, row, 10_000, seed=first_seed, position=steps)
    pairs = [
        (tokens[::2], tokens[1::2]),
        (along_one_seed[::2], along_one_seed[1::2]),
        (tokens, sample_tokens(kernels, row, 10_000, seed=first_seed + steps, position=2)),
        (tokens, sample_tokens(kernels, row, 10_000, seed=first_seed + 1 + steps, position=0)),
    ]
    for first, second in pairs:
        assert_sampled_from(6 * first + second, torch.full((36,), 1 / 36, dtype=torch.float64))


def test_a_row_gives_the_same_results_alone_and_its_logits_stay_as_they_are(kernels):
    logits, alone = random_logits(24, 3001), CpuKernels(threads=1)
    settings = {
        "temperature": [0.0, 0.7, 1.5] * 8,
        "top_k": [0, 50] * 12,
        "top_p": [1.0, 0.9, 0.5, 0.95] * 6,
        "seed": list(range(24)),
    }
    tokens = kernels.sample(logits, sampling_batch(24, **settings))
    together = kernels.top_logprobs(logits, tokens, 5)
    assert torch.equal(logits, random_logits(24, 3001))
    for row in range(24):
        token = alone.sample(logits[row, None], sampling_batch(1, **{k: v[row] for k, v in settings.items()}))
        assert token == tokens[row]
        for one, many in zip(alone.top_logprobs(logits[row, None], token, 5), together, strict=True):
            assert torch.equal(one[0], many[row])


@pytest.mark.parametrize("vocabulary", [1, 15, 16, 257, 1000])
def test_greedy_takes_the_lowest_id_among_equals(kernels, vocabulary):
    logits = random_logits(50, vocabulary).round().clamp(max=4)
    assert torch.equal(kernels.sample(logits, sampling_batch(50, temperature=0)).long(), logits.argmax(dim=1))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-30}, {"temperature": 1e-44}, {"top_p": 1e-30}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_take_the_likeliest_token(kernels, settings):
    row = random_logits(500)
    assert sample_tokens(kernels, row, 200, **settings).unique().tolist() == [row.argmax()]


@pytest.mark.parametrize("settings", [{}, {"temperature": 3e38}, {"top_k": 100}, {"top_p": 0.999}], ids=str)
def test_minus_infinity_is_never_sampled(kernels, settings):
    row = torch.full((700,), -math.inf)
    row[[3, 699]] = -1e30
    assert sample_tokens(kernels, row, 200, **settings).unique().tolist() == [3, 699]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 3, "top_p": 0.5}], ids=str)
def test_an_unusable_row_gives_no_token_and_harms_no_other(kernels, settings):
    logits = random_logits(5, 300)
    clean = kernels.sample(logits, sampling_batch(5, **settings))
    logits[0, 299], logits[1], logits[2], logits[3, 17] = math.nan, -math.inf, math.inf, math.inf
    tokens = kernels.sample(logits, sampling_batch(5, **settings))
    assert tokens.tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 17, clean[4]]
    top = kernels.top_logprobs(logits, tokens, 3)
    assert ((top.token_ids >= 0) & (top.token_ids < 300)).all()
    assert torch.equal(top.logprobs[4], kernels.top_logprobs(logits[4:], tokens[4:], 3).logprobs[0])


@pytest.mark.parametrize(
    ("vocabulary", "k"), [(1, 1), (33, 0), (33, 33), (1000, 5), (1000, 1000), (49_152, 20)]
)
def test_top_logprobs_agree_with_a_stable_sort(kernels, vocabulary, k):
    logits = random_logits(8, vocabulary)
    logits[1] = logits[1].round()
    logits[2] = 0
    logits[3, 3:] = -math.inf
    logits[4, 1::2] = torch.finfo(torch.float32).min
    logits[5] = torch.arange(vocabulary) * 1e-3
    logits[6] *= 1e-20
    chosen = torch.randint(vocabulary, (8, 1), generator=torch.Generator().manual_seed(1))
    order = logits.argsort(dim=1, descending=True, stable=True)
    token_ids = torch.cat([chosen, order[:, :k]], dim=1)

    top = kernels.top_logprobs(logits, chosen.flatten().int(), k)

    assert torch.equal(top.token_ids.long(), token_ids)
    assert torch.equal(top.ranks.long(), (order == chosen).nonzero()[:, 1] + 1)
    torch.testing.assert_close(top.logprobs, logits.double().log_softmax(dim=1).gather(1, token_ids).float())
