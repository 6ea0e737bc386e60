import gc
from collections.abc import Sequence

import msgspec
import pytest

from tailrace.wire.logprobs import Logprob, Logprobs

POSITIONS = [{}, {5: Logprob(-0.5, 2, "a"), 9: Logprob(-0.1, 1, "b")}, {7: Logprob(-3.0, 8)}]


@pytest.fixture
def logprobs():
    logprobs = Logprobs()
    logprobs.extend([None, *POSITIONS[1:]])
    return logprobs


def test_it_reads_as_a_sequence_of_mappings(logprobs):
    assert isinstance(logprobs, Sequence)
    assert (len(logprobs), list(logprobs)) == (3, POSITIONS)
    assert [logprobs[index] for index in (1, -1, -3)] == [POSITIONS[1], POSITIONS[2], {}]
    for part in (slice(1, None), slice(None, None, -2), slice(5, 9), slice(-2, -1)):
        assert list(logprobs[part]) == POSITIONS[part]
    with pytest.raises(IndexError):
        logprobs[3]


def test_it_can_only_grow(logprobs):
    logprobs.extend(logprobs)
    assert list(logprobs) == POSITIONS * 2
    with pytest.raises(TypeError):
        logprobs[0] = {}
    with pytest.raises(TypeError):
        del logprobs[0]
    with pytest.raises(TypeError):
        logprobs.insert(0, {})


def test_it_is_flat_on_the_wire(logprobs):
    assert msgspec.json.decode(msgspec.json.encode(logprobs)) == {
        "start_indices": [0, 0, 2],
        "end_indices": [0, 2, 3],
        "token_ids": [5, 9, 7],
        "logprobs": [-0.5, -0.1, -3.0],
        "ranks": [2, 1, 8],
        "decoded_tokens": ["a", "b", None],
    }


def test_the_collector_tracks_no_more_objects_as_it_grows(logprobs):
    def tracked(value):
        children = [child for child in gc.get_referents(value) if gc.is_tracked(child)]
        return 1 + sum(tracked(child) for child in children if not isinstance(child, type))

    before = tracked(logprobs)
    logprobs.extend(POSITIONS * 1000)
    assert tracked(logprobs) == before == 7
