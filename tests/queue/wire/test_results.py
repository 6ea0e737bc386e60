import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tailrace import Logprob, Logprobs, Output, Result, StreamMismatchError, TailraceError
from tailrace.wire.results import Deduplicator, Merger, OffsetGapError
from tests.support.scripted_output import entries_of, stretch, text_of

TOKENS = list(range(100, 112))
cuts = st.lists(st.integers(0, len(TOKENS)), max_size=6).map(sorted)


def with_logprobs_and_lagging_text(token_cuts, text_cuts):
    """Text is cut independently of tokens, as when a stop string is held back."""
    entries = entries_of(TOKENS, *token_cuts)
    text_cuts = [min(pair) for pair in zip([*text_cuts, *[99] * 6], token_cuts, strict=False)]
    for entry, text_entry in zip(entries, entries_of(TOKENS, *text_cuts), strict=True):
        output, text = entry.outputs[0], text_entry.outputs[0]
        output.text, output.text_offset, output.logprobs = text.text, text.text_offset, Logprobs()
        output.logprobs.extend({token: Logprob(-token, 1)} for token in output.token_ids)
    entries[0].prompt_logprobs = Logprobs([0], [0])
    return entries


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(st.lists(st.tuples(cuts, cuts, st.integers(0, 6), st.booleans()), max_size=4), cuts, cuts)
def test_any_rereadings_with_any_cuts_deliver_everything_once(interrupted, token_cuts, text_cuts):
    delivery, deltas = Deduplicator("r"), []
    for some_token_cuts, some_text_cuts, count, in_new_process in interrupted:
        deltas += map(
            delivery.take_new, with_logprobs_and_lagging_text(some_token_cuts, some_text_cuts)[:-1][:count]
        )
        if in_new_process:
            delivery = Deduplicator("r", delivery.position)
    deltas += map(delivery.take_new, with_logprobs_and_lagging_text(token_cuts, text_cuts))

    merger = Merger()
    for delta in filter(None, deltas):
        for output in delta.outputs:
            before = (merger.snapshot().outputs or [Output()])[0]
            assert not output.token_ids or output.offset == len(before.token_ids)
            assert not output.text or output.text_offset == len(before.text.encode())
        merger.add(delta)
    (output,) = merger.snapshot().outputs
    assert (output.token_ids, output.text, output.finish_reason) == (TOKENS, text_of(TOKENS), "length")
    assert list(output.logprobs) == [{token: Logprob(-token, 1)} for token in TOKENS]
    assert sum(delta.prompt_logprobs is not None for delta in filter(None, deltas)) == 1


@pytest.mark.parametrize(
    "again",
    [
        Output(token_ids=[1, 9, 3, 4], text="abcd"),
        Output(token_ids=[1, 2, 3, 4], text="aXcd"),
        Output(token_ids=[1, 2], text="ab", finish_reason="stop"),
    ],
)
def test_an_overlap_that_differs_is_an_error(again):
    delivery = Deduplicator("r")
    delivery.take_new(Result(outputs=[Output(token_ids=[1, 2, 3], text="abc")]))
    with pytest.raises(StreamMismatchError, match="output 0 of request r"):
        Deduplicator("r", delivery.position).take_new(Result(outputs=[again]))


def test_an_output_finishes_once_and_cannot_grow_afterwards():
    delivery = Deduplicator("r")
    assert delivery.take_new(Result(outputs=[stretch(TOKENS, 0, 2, index=1, finish="stop")]))
    assert delivery.take_new(Result(outputs=[stretch(TOKENS, 0, 2, index=1, finish="stop")])) is None
    with pytest.raises(StreamMismatchError):
        delivery.take_new(Result(outputs=[stretch(TOKENS, 0, 3, index=1)]))


def test_a_gap_in_one_output_delivers_nothing_of_the_entry():
    delivery = Deduplicator("r")
    with pytest.raises(OffsetGapError):
        delivery.take_new(Result(outputs=[stretch(TOKENS, 0, 2), stretch(TOKENS, 1, 2, index=1)]))
    assert delivery.take_new(Result(outputs=[stretch(TOKENS, 0, 2)])).outputs[0].token_ids == TOKENS[:2]


def test_a_position_of_version_1_is_read_and_a_false_one_is_refused():
    entry = Result(outputs=[Output(text="abcd")])
    assert Deduplicator("r", "1.0.0_0.0.0.3.891568578.0").take_new(entry).text == "d"
    with pytest.raises(TailraceError, match="not a position"):
        Deduplicator("r", "1700000000000-0")
