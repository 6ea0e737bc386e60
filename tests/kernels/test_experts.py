"""The contracts of `ExpertKernels` that every back end must meet, against float64."""

import math

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels import load_kernels
from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Routing
from tests.support.experts import exact_mixture, random_choice, random_experts
from tests.support.interpreter import DEVICE, quiet_interpreter

pytestmark = quiet_interpreter


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def kernels(request):
    device = DEVICE if request.param == "triton" else torch.device("cpu")
    return load_kernels(request.param, device, torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moved(kernels, fields):
    return fields._make(each.to(kernels.device) if torch.is_tensor(each) else each for each in fields)


def route(kernels, logits, routing):
    experts, weights = kernels.experts.route(logits.to(kernels.device), moved(kernels, routing))
    assert (experts.dtype, weights.dtype) == (torch.int32, torch.float32)
    return experts.cpu(), weights.cpu()


def route_by_hand(logits, routing):
    logits = logits.double() + (0 if routing.logit_bias is None else routing.logit_bias)
    scores = logits.softmax(0) if routing.scoring == "softmax" else logits.sigmoid()
    ranks = (scores + (0 if routing.choice_bias is None else routing.choice_bias)).tolist()
    groups = torch.arange(len(ranks)).view(routing.groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(ranks[expert] for expert in group)[-2:]))
    eligible = [expert for group in groups[: routing.top_groups] for expert in group]
    chosen = sorted(eligible, key=lambda expert: (-ranks[expert], expert))[: routing.top_k]
    weights = scores[chosen] / (scores[chosen].sum() + routing.epsilon if routing.renormalize else 1)
    return chosen, weights * (1 if routing.scales is None else routing.scales[chosen])


@pytest.mark.parametrize(
    ("count", "routing", "vectors"),
    [
        (1, Routing(1), []),
        (5, Routing(5, renormalize=False), []),
        (128, Routing(8), ["scales"]),
        (32, Routing(4), ["logit_bias"]),
        (512, Routing(10), []),
        (37, Routing(3, scoring="sigmoid", epsilon=0.5), ["choice_bias"]),
        (256, Routing(8, scoring="sigmoid", groups=8, top_groups=4), ["choice_bias", "scales"]),
        (60, Routing(6, groups=20, top_groups=2, renormalize=False), ["logit_bias", "choice_bias"]),
    ],
    ids=str,
)
def test_routing_follows_each_setting(kernels, count, routing, vectors):
    routing = routing._replace(**{name: torch.randn(count) for name in vectors})
    logits = (2 * torch.randn(6, count + 3))[:, 1:-2]
    experts, weights = route(kernels, logits, routing)
    expected = [route_by_hand(row, routing) for row in logits]
    assert experts.tolist() == [chosen for chosen, _ in expected]
    assert_close(weights.double(), torch.stack([exact for _, exact in expected]), atol=0, rtol=1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_lower_index_wins_among_equal_experts_and_groups(kernels, scoring):
    logits = torch.zeros(2, 40)
    logits[1, [38, 21, 33]] = 1.0
    assert route(kernels, logits, Routing(4, scoring=scoring))[0].tolist() == [[0, 1, 2, 3], [21, 33, 38, 0]]
    grouped = Routing(6, scoring=scoring, groups=10, top_groups=2)
    assert route(kernels, logits, grouped)[0].tolist() == [[0, 1, 2, 3, 4, 5], [21, 33, 20, 22, 23, 32]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in Triton's interpreter
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("groups", [1, 6])
def test_a_row_that_is_not_finite_gets_distinct_experts_and_shows_its_nan(kernels, scoring, groups):
    logits = torch.randn(6, 18)
    logits[0], logits[1, 7], logits[2], logits[3], logits[4, 1:] = (
        math.nan,
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
    )
    routing = Routing(5, scoring=scoring, groups=groups, top_groups=min(groups, 2))
    experts, weights = route(kernels, logits, routing)
    assert all(len(set(row) & set(range(18))) == 5 for row in experts.tolist())
    assert weights[:2].isnan().any(dim=1).all()
    assert experts[5].tolist() == route_by_hand(logits[5], routing)[0]


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        (Routing(0), "from 1 to 8 experts, not 0"),
        (Routing(9), "from 1 to 8 experts, not 9"),
        (Routing(3, groups=4), "from 1 to 2 experts, not 3"),
        (Routing(1, groups=3), "cannot form 3 groups"),
        (Routing(1, groups=2, top_groups=3), "and keep 3"),
        (Routing(1, groups=8), "one each"),
    ],
)
def test_routing_that_cannot_work_is_refused(kernels, routing, message):
    with pytest.raises(ValueError, match=message):
        route(kernels, torch.zeros(1, 8), routing)


@pytest.mark.parametrize(
    ("activation", "gated", "biased", "count", "top_k", "hidden", "inner", "tokens"),
    [
        ("silu", True, False, 8, 2, 64, 96, 9),
        ("silu", True, True, 1, 1, 1, 1, 1),
        ("silu", False, False, 3, 1, 17, 5, 4),
        ("gelu_tanh", True, False, 40, 3, 50, 33, 1),
        ("relu2", False, True, 5, 2, 70, 131, 7),
        ("relu2", True, False, 2, 2, 24, 40, 150),
        (ClampedSwiglu(1.702, 0.8), True, True, 4, 3, 135, 72, 20),
    ],
    ids=str,
)
def test_a_token_gets_the_weighted_sum_of_its_experts(
    kernels, activation, gated, biased, count, top_k, hidden, inner, tokens
):
    experts, read = random_experts(count, hidden, inner, gated=gated, biased=biased), []
    packed = kernels.experts.pack(count, lambda index: read.append(index) or experts[index], activation)
    assert read == list(range(count))
    wide, choice = torch.randn(tokens, hidden + 5), random_choice(tokens, count, top_k)
    found = kernels.experts.apply(wide.to(kernels.device)[:, 3:-2], packed, moved(kernels, choice))
    assert_close(
        found.cpu().double(), exact_mixture(wide[:, 3:-2], experts, activation, choice), atol=2e-5, rtol=1e-5
    )


def test_a_nan_stays_in_its_own_row(kernels):
    experts, x, choice = random_experts(2, 20, 9), torch.randn(5, 20), random_choice(5, 2, 2)
    x[2] = math.nan
    packed = kernels.experts.pack(2, experts.__getitem__, "silu")
    found = kernels.experts.apply(x.to(kernels.device), packed, moved(kernels, choice))
    assert_close(found.cpu(), exact_mixture(x, experts, "silu", choice).float(), equal_nan=True)


def test_no_tokens_give_no_rows(kernels):
    packed = kernels.experts.pack(3, random_experts(3, 16, 8).__getitem__, "silu")
    choice = moved(kernels, Choice(*route(kernels, torch.zeros(0, 3), Routing(2))))
    assert kernels.experts.apply(torch.zeros(0, 16, device=kernels.device), packed, choice).shape == (0, 16)


def test_experts_that_do_not_fit_together_are_refused(kernels):
    [plain], [wider], [biased] = (random_experts(1, 16, *rest) for rest in [(8,), (9,), (8, True, True)])
    for other in wider, biased, plain._replace(gate=None), plain._replace(down=plain.up):
        with pytest.raises(ValueError, match="of expert 1 have shapes"):
            kernels.experts.pack(2, [plain, other].__getitem__, "silu")
    with pytest.raises(ValueError, match="needs experts with a gate"):
        kernels.experts.pack(1, lambda _: plain._replace(gate=None), ClampedSwiglu(1.0, 7.0))
