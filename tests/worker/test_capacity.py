"""The lifecycle keeps its capacity up to date as requests move. Here it is counted afresh, to compare."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock, patch

from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.wire.errors import RequestError
from tailrace_engine.messages import CoreRequest, RequestUpdate, SamplingParams, StepOutput
from tailrace_worker.lifecycle import MAX_PREEMPTING, MAX_TERMINAL, RequestLifecycle

PRIORITY, IS_TERMINAL = st.integers(-2, 2), st.sampled_from([False, False, False, True])
# Each request makes the first few of these moves. One with a terminal error never reaches the core.
MOVES, TERMINAL_MOVES = ["claim", "submit", "step", "cancel", "lose"], ["claim", "cancel", "lose"]
CANCELLED = RequestError("cancelled", "the request was cancelled")


def claim_of(key, priority, is_terminal):
    error = CANCELLED if is_terminal else None
    claim = Mock(prefix="", id=str(key), size=3, priority=priority, terminal_error=error, quarantined=False)
    claim.clock.ahead_ms, claim.width = 0, 1
    return claim


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(PRIORITY, IS_TERMINAL, st.integers(1, 5)), max_size=30), st.randoms())
def test_capacity_follows_from_the_states_of_the_requests(lives, random):
    with patch("tailrace_worker.lifecycle.SLOW_PREPARATION_SECONDS", 3600):
        asyncio.run(compare_after_each_move(lives, random))


async def compare_after_each_move(lives, random):
    core = Mock(info=SimpleNamespace(max_seqs=64, block_size=16), load=SimpleNamespace(free_blocks=9))
    core.capacity.return_value = 40, 1000
    opened = defaultdict(asyncio.Future)
    requests = RequestLifecycle(core, Mock(open=opened.__getitem__), Mock(paused=False), Mock(), Mock())
    claims = [claim_of(key, priority, is_terminal) for key, (priority, is_terminal, _) in enumerate(lives)]
    plans = [(TERMINAL_MOVES if is_terminal else MOVES)[:count] for _, is_terminal, count in lives]
    turns, last_move = [key for key, plan in enumerate(plans) for _ in plan], {}
    random.shuffle(turns)

    for key in turns:
        claim = claims[key]
        move = last_move[claim] = plans[key].pop(0)
        if move == "claim":
            requests.add(claim)
        elif move == "submit":
            work = CoreRequest(key=key, prompt_token_ids=[1], params=SamplingParams(max_tokens=1), outputs={})
            opened[claim].set_result(Mock(key=key, core_request=work, finished=False))
        elif move == "step":
            requests.process_step(StepOutput([RequestUpdate(key, 0)], None))
        else:
            requests.stop(claim, CANCELLED if move == "cancel" else None)
        await asyncio.sleep(0)

        active = {c: m for c, m in last_move.items() if m in MOVES[:3] and not c.terminal_error}
        priorities = sorted((c.priority for c in active), reverse=True)
        urgent = sum(m != "step" and c.priority < priorities[0] for c, m in active.items())
        preparing = sum(m == "claim" for m in active.values())
        terminal = sum(bool(c.terminal_error) and m != "lose" for c, m in last_move.items())
        capacity = requests.capacity()
        assert (capacity.slots, capacity.tokens) == (40 - preparing, 1000 - preparing)
        assert (capacity.running, capacity.terminal) == (len(active), MAX_TERMINAL - terminal)
        assert capacity.preemptible == tuple(priorities[urgent:MAX_PREEMPTING])
