"""Where recurrent layers keep snapshots, on the simulated runner, which checks every state that is read."""

import random

import pytest

from tests.support.simulated_core import VOCABULARY, drain, expected_events, make_core, make_request

DOCUMENT = random.Random(0).choices(range(VOCABULARY), k=100)


@pytest.fixture
def core():
    return make_core(recurrent=True, blocks=400, seqs=4, budget=32)[0]


def computed_for(core, *requests):
    """How many tokens the requests compute together, once their output has been checked."""
    before = core.load().computed_tokens
    for request in requests:
        core.add(request)
    events = drain(core)
    assert all(events[request.key] == expected_events(request) for request in requests)
    return core.load().computed_tokens - before


def question(key, max_tokens=1, **options):
    return make_request(key, DOCUMENT + [key] * 10, max_tokens, **options)


def test_the_third_question_starts_where_the_first_two_diverged(core):
    assert [computed_for(core, question(key)) for key in range(4)] == [110, 110, 10, 10]


def test_questions_that_arrive_together_wait_a_step_for_the_snapshot(core):
    assert computed_for(core, *map(question, range(4))) == 110 + 110 + 10 + 10


def test_the_same_prompt_again_starts_at_its_last_full_block(core):
    assert [computed_for(core, make_request(key, DOCUMENT[:99], 1)) for key in range(2)] == [99, 3]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_the_next_turn_starts_at_the_end_of_the_answer(run_ahead):
    core, _ = make_core(recurrent=True, blocks=400, run_ahead=run_ahead)
    first = make_request(0, DOCUMENT, 43)
    computed_for(core, first)
    history = DOCUMENT + expected_events(first)[0] + [1] * 7
    assert computed_for(core, make_request(1, history, 1)) == 150 - 140


def test_a_long_answer_does_not_evict_other_snapshots():
    core, _ = make_core(recurrent=True, blocks=150, seqs=2)
    assert core.scheduler.kv.states.size < 340 // core.info.block_size
    computed_for(core, question(0), question(1))
    computed_for(core, make_request(2, [1], 340))
    assert computed_for(core, question(3)) == 10


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_samples_and_beams_compute_their_prompt_once(prefix_caching):
    core, _ = make_core(recurrent=True, blocks=400, prefix_caching=prefix_caching)
    assert computed_for(core, question(0, 5, n=4)) == 109 + 4 * 5
    assert computed_for(core, make_request(1, DOCUMENT[::-1], 20, beam_width=3)) == 100 + 3 * 19


def test_no_snapshot_outlives_a_reset(core):
    computed_for(core, question(0), question(1))
    core.reset_prefix_cache()
    assert computed_for(core, question(2)) == 110
