"""What the prefix cache does for sequences that are still waiting."""

import pytest

from tests.support.simulated_core import drain, expected_events, make_core, make_request

DOCUMENT = [1, 2, 3, 4] * 4


def other_prompt(key):
    return [5 + key % 7, 5 + key // 7] * 8


def tokens_to_ask_again(*, waits=False, gives_up=False, **options):
    """One row serves a document, then enough others to fill the cache twice, then the document again."""
    core, _ = make_core(blocks=14, seqs=1, **options)
    core.add(make_request(0, [*DOCUMENT, 5], 1))
    drain(core)
    others = [make_request(key, other_prompt(key), 1) for key in range(1, 8)]
    again = make_request(9, [*DOCUMENT, 6], 1)
    before = core.scheduler.computed_tokens
    for request in others + [again] * waits + [make_request(8, [*DOCUMENT, 7], 1)] * gives_up:
        core.add(request)
    if gives_up:
        core.abort(8)
    events = drain(core)
    if not waits:
        core.add(again)
        events = drain(core)
    assert events[9] == expected_events(again)
    return core.scheduler.computed_tokens - before - 7 * 16


@pytest.mark.parametrize("options", [{}, {"windows": (0, 6)}, {"recurrent": True}], ids=str)
def test_a_waiting_sequences_prefix_outlasts_more_recent_blocks(options):
    assert tokens_to_ask_again(waits=True, **options) == 1
    assert tokens_to_ask_again(**options) == 17


def test_a_prefix_is_kept_only_while_some_sequence_waits_for_it():
    assert tokens_to_ask_again(gives_up=True) == 17
    assert tokens_to_ask_again(waits=True, gives_up=True) == 1


def test_a_wanted_prefix_gives_way_when_no_other_block_is_left():
    core, _ = make_core(blocks=8, seqs=1)
    core.add(make_request(0, [*DOCUMENT, 5], 1))
    drain(core)
    requests = [make_request(1, [7] * 30, 2), make_request(2, [*DOCUMENT, 6], 1)]
    for request in requests:
        core.add(request)
    events = drain(core)
    assert [events[request.key] for request in requests] == list(map(expected_events, requests))
    assert core.scheduler.kv.num_free_blocks == 8


def test_capacity_counts_a_prefix_that_waiting_sequences_share_once():
    core, _ = make_core()
    idle = core.load().token_capacity
    for key in range(4):
        core.add(make_request(key, [*DOCUMENT, 5 + key], 1))
    assert core.load().token_capacity == idle - 16 - 4
