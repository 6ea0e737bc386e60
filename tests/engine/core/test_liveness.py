"""Every request ends within a number of steps that an unrelated long stream cannot stretch."""

import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from tailrace_engine.core import engine_core
from tailrace_engine.messages import Grammar
from tests.support.simulated_core import VOCABULARY, expected_events, make_core, make_request, record

SEEDS = 60
LONGEST = 20  # tokens of any sequence but the long stream
STREAM_TOKENS = 4000


class SlowGrammars:
    """A STAND-IN that allows every token, and has each mask ready after a random number of steps."""

    def __init__(self, *_, **__):
        self._generator, self._delays = random.Random(0), {}

    def start(self, grammar, sequences):
        self.advance(None, sequences)

    def advance(self, parent, children, gained=1):
        for child in children:
            child.awaits_grammar, self._delays[child] = True, self._generator.randint(1, 3)

    def mask(self, sequence):
        return b""

    def forget(self, sequence):
        self._delays.pop(sequence, None)

    def resume_ready(self, idle):
        for sequence, delay in self._delays.items():
            sequence.awaits_grammar = delay > 1
        self._delays = {sequence: delay - 1 for sequence, delay in self._delays.items() if delay > 1}
        return []


def random_request(generator, key):
    prompt = generator.choices(range(VOCABULARY), k=generator.randint(1, 12))
    options = generator.choice(
        [{}, {"n": generator.randint(2, 9)}, *[{"beam_width": generator.randint(2, 9)}] * 2]
    )
    options |= {"grammar": Grammar("", False)} if generator.random() < 0.3 else {}
    options |= {"priority": generator.choice([0, 0, 0, 1, -1]), "eos_token_ids": frozenset([0])}
    request = make_request(key, prompt, generator.randint(1, LONGEST - len(prompt)), **options)
    return replace(request, arrival_ms=key // generator.choice([1, 100]))  # Many arrive in one millisecond.


def most_steps(request, budget):
    """Alone in one row, with every sequence computed anew for each token, and every mask at its slowest."""
    sequences = request.params.beam_width or len(request.outputs)
    return sequences * request.params.max_tokens * (-(-LONGEST // (budget - 1)) + 6)


def serve_beside_a_stream(requests, limit, *, blocks, block_size, priority=0, arrivals=None, **options):
    """Returns the core, the requests' events, and the share of the steps that gave the stream a token.

    The stream is given its blocks as it grows, so the requests have `blocks` for as long as it runs.
    """
    core, _ = make_core(blocks=blocks + STREAM_TOKENS // block_size + 1, block_size=block_size, **options)
    kept_back = core.scheduler.kv.pools[0].acquire([], STREAM_TOKENS // block_size)
    core.add(replace(make_request(-1, [1], STREAM_TOKENS, priority=priority), arrival_ms=-1))
    [stream] = core.scheduler.waiting
    queued, events, steps = list(requests), defaultdict(lambda: defaultdict(list)), 0
    while queued or len(core._groups) > 1:
        while queued and (arrivals is None or arrivals.random() < 0.4):
            core.add(queued.pop(0))
        if len(kept_back) * block_size + stream.num_tokens >= STREAM_TOKENS:
            core.scheduler.kv.pools[0].release([kept_back.pop()])
        record(events, core.step())
        steps += 1
        assert steps < min(limit, STREAM_TOKENS), f"{set(core._groups) - {-1}} did not end"
    return core, events, len(events.pop(-1, {0: []})[0]) / steps


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("run_ahead", "stages"), [(False, 1), (True, 1), (False, 3)])
def test_random_mixes_end_in_bounded_steps_beside_a_long_stream(monkeypatch, run_ahead, stages):
    monkeypatch.setattr(engine_core, "Grammars", SlowGrammars)
    preemptions = 0
    for seed in range(SEEDS):
        generator = random.Random(seed)
        budget, size = generator.choice([4, 9, 40]), generator.choice([2, 4])
        requests = [random_request(generator, key) for key in range(6)]
        core, events, _ = serve_beside_a_stream(
            requests,
            stages * sum(most_steps(request, budget) for request in requests),
            priority=generator.choice([0, 0, 1, -1]),
            arrivals=generator,
            blocks=LONGEST // size + generator.randint(2, 25),
            block_size=size,
            seqs=generator.randint(2, 10),
            budget=budget,
            swap=generator.choice([0, 100]),
            prefix_caching=generator.random() < 0.8,
            run_ahead=run_ahead,
            stages=stages,
        )
        assert events == {request.key: expected_events(request) for request in requests}, f"seed {seed}"
        preemptions += core.load().preemptions
    assert preemptions > 1000


@pytest.mark.parametrize(
    ("count", "width", "most_steps", "most_preemptions"), [(64, 2, 20, 12), (1, 64, 12, 4), (5, 30, 20, 20)]
)
def test_beams_that_overfill_the_rows_hold_up_nobody(count, width, most_steps, most_preemptions):
    requests = [
        replace(make_request(key, [2, key % 9], 5, beam_width=width), arrival_ms=0) for key in range(count)
    ]
    plain = make_request(count, [3], 1)
    core, events, share = serve_beside_a_stream(
        [*requests, plain], 400, blocks=999, block_size=4, seqs=64, budget=512
    )
    assert events == {request.key: expected_events(request) for request in [*requests, plain]}
    assert share == 1
    assert core._num_steps <= most_steps
    assert core.load().preemptions <= most_preemptions
