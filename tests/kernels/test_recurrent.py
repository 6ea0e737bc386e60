"""The contract of `RecurrentKernels`, on the CPU and Triton back ends against the reference."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels import load_kernels
from tailrace_kernels.interface.recurrent import NO_STATE
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.scans import MARGIN, convolution, delta_rule, selective_scan

pytestmark = quiet_interpreter

REFERENCE = load_kernels("reference", torch.device("cpu"), torch.float32)
CONVOLUTION, DELTA_RULE, SCAN = convolution(4, 37), delta_rule(1, 1, 7, 37), selective_scan(1, 1, 10, 35)
each_operation = pytest.mark.parametrize("case", [CONVOLUTION, DELTA_RULE, SCAN], ids=str)
each_scan = pytest.mark.parametrize("case", [DELTA_RULE, SCAN], ids=str)


@pytest.fixture(scope="module", params=["cpu", "triton"])
def kernels(request):
    device = DEVICE if request.param == "triton" else torch.device("cpu")
    return load_kernels(request.param, device, torch.float32)


def assert_near(actual, expected):
    """Each token's results are judged by their largest."""
    scale = expected.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    assert_close(actual / scale, expected / scale, atol=2e-5, rtol=0)


def assert_same_bits(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "case",
    [
        convolution(4, 1100, bias=False),
        convolution(3, 64, silu=False),
        convolution(1, 5),
        convolution(2, 1),
        convolution(7, 17),
        delta_rule(1, 1, 128, 18),
        delta_rule(2, 4, 6, 3),
        delta_rule(1, 1, 1, 1),
        selective_scan(1, 1, 128, 16),
        selective_scan(2, 4, 5, 3, dt_limits=(0.4, 0.9)),
    ],
    ids=str,
)
def test_two_ragged_steps_agree_with_the_reference(kernels, case):
    def run(kernels):
        x, states = case.inputs(14).split([5, 1, 0, 2, 1, 3, 2]), case.empty_states(kernels, 4)
        results = case.step(
            kernels, states, (x[0], NO_STATE, {4: 3}), (x[2], 2, {}), (x[1], NO_STATE, {0: 1})
        )
        results += case.step(kernels, states, (x[3], 1, {1: 1}), (x[4], NO_STATE, {}), (x[5], 3, {}))
        return torch.cat(results + case.step(kernels, states, (x[6], 1, {}), (x[2], NO_STATE, {})))

    assert_near(run(kernels), run(REFERENCE))


@pytest.mark.slow(keep=4)
@each_operation
def test_a_long_sequence_has_the_same_bits_in_any_steps_and_company(kernels, case):
    x, draws = case.inputs(70), random.Random(0)
    whole = case.whole(kernels, x)
    assert_near(whole, case.whole(REFERENCE, x))

    states, source = case.empty_states(kernels, 6), NO_STATE
    for start, end in itertools.pairwise([0, 1, 3, 4, 7, 41, 42, 46, 70]):
        target = draws.choice([1, 2, 3])
        own = x[start:end], source, {end - start - 1: target}
        before, after = ((case.inputs(draws.randrange(3), seed=end), NO_STATE, {0: slot}) for slot in (4, 5))
        assert_same_bits(case.step(kernels, states, before, own, after)[1], whole[start:end])
        source = target


@pytest.mark.slow(keep=4)
@each_operation
def test_a_state_that_is_stored_after_any_token_continues_with_the_same_bits(kernels, case):
    x, states = case.inputs(42), case.empty_states(kernels, 8)
    whole, stores = case.whole(kernels, x), {0: 1, 1: 2, 2: 3, 15: 4, 31: 5, 32: 6, 37: 7}
    assert_same_bits(case.step(kernels, states, (x[:40], NO_STATE, stores))[0], whole[:40])
    results = case.step(kernels, states, *((x[at + 1 : at + 5], slot, {}) for at, slot in stores.items()))
    assert_same_bits(results, [whole[at + 1 : at + 5] for at in stores])


@each_operation
@pytest.mark.parametrize("overwritten_at", [0, 1, 7])
def test_a_sequence_may_overwrite_its_source_and_go_on(kernels, case, overwritten_at):
    """As a step with draft tokens does, which stores a state after each."""
    x, states = case.inputs(13), case.empty_states(kernels, 5)
    whole, stores = case.whole(kernels, x), {0: 2, 1: 3, 2: 4} | {overwritten_at: 1}
    case.step(kernels, states, (x[:3], NO_STATE, {2: 1}))
    assert_same_bits(case.step(kernels, states, (x[3:11], 1, stores))[0], whole[3:11])
    results = case.step(kernels, states, *((x[at + 4 : at + 6], slot, {}) for at, slot in stores.items()))
    assert_same_bits(results, [whole[at + 4 : at + 6] for at in stores])


@each_operation
def test_sequences_may_share_a_source_and_only_targets_are_written(kernels, case):
    x, states = case.inputs(6), case.empty_states(kernels, 6)
    case.step(kernels, states, (x[:4], NO_STATE, {3: 2}))
    source = states[2].clone()
    one, _, other = case.step(kernels, states, (x[4:], 2, {1: 4}), (x[:0], 5, {}), (x[4:], 2, {1: 1}))
    assert_same_bits(one, other)
    assert_same_bits(states[1], states[4])
    assert_same_bits(states[2], source)
    written = torch.zeros_like(states._base, dtype=torch.bool)
    written[[1, 2, 4], MARGIN:-MARGIN] = True
    assert torch.equal(states._base.isfinite(), written)


@each_operation
def test_a_step_may_have_no_tokens(kernels, case):
    assert case.whole(kernels, case.inputs(0)).shape == case.whole(REFERENCE, case.inputs(0)).shape


@each_scan
def test_extreme_gates_agree_with_the_reference(kernels, case):
    """They reach both sides of torch's threshold for softplus, and decays that round to 0 and to 1."""
    gates = torch.tensor([0, -1e4, -100, -30, -16, -8, 8, 19.9, 20.1, 90, 1e4, -60, 0])
    x = case.inputs(len(gates))
    x[:, case.widths[0] :] = gates[:, None]
    if case is DELTA_RULE:
        x[:, -case.widths[2] :] = gates.roll(-7)[:, None]
    assert_near(case.whole(kernels, x), case.whole(REFERENCE, x))


@pytest.mark.parametrize("dt", [-40.0, -17.0, -12.0, -5.0])
def test_a_tiny_time_step_keeps_its_precision(kernels, dt):
    """With no skip connection, a result is in proportion to the step, which `log(1 + x)` would round to 0."""
    case, x = SCAN.with_layer(skip=torch.zeros(1)), SCAN.inputs(3)
    x[:, case.widths[0] :] = dt
    assert_near(case.whole(kernels, x), case.whole(REFERENCE, x))


def test_a_convolution_finds_each_start_and_target_in_a_large_step(kernels):
    x, states = CONVOLUTION.inputs(140), CONVOLUTION.empty_states(kernels, 3)
    whole, lengths = CONVOLUTION.whole(kernels, x), [0] * 63 + [5, 1, 0, 6]
    crowd = [(x[:length], NO_STATE, {}) for length in lengths]
    results = CONVOLUTION.step(kernels, states, *crowd, (x[:135], NO_STATE, {63: 1, 130: 2}))
    assert_same_bits(results, [whole[:length] for length in (*lengths, 135)])
    results = CONVOLUTION.step(kernels, states, (x[64:68], 1, {}), (x[131:], 2, {}))
    assert_same_bits(results, [whole[64:68], whole[131:]])


def test_a_query_and_key_of_zeros_give_zeros(kernels):
    x = DELTA_RULE.inputs(2)
    x[:, :14] = 0
    assert not DELTA_RULE.whole(kernels, x).any()


def test_a_slot_moves_as_a_block(kernels):
    states = kernels.recurrent.allocate(2, 4, 21)
    assert (states.shape, states.dtype) == ((2, 4, 21), torch.float32)
    values = torch.randn(2, 4, 21).to(kernels.device)
    states.copy_(values)
    source, target = torch.tensor([[3, 1], [2, 3]], device=kernels.device)
    kernels.scatter_blocks(states, target, kernels.gather_blocks(states, source))
    assert_same_bits(states, values[:, [0, 1, 3, 1]])
