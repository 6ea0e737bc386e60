import random
import weakref
from collections import Counter, defaultdict

import pytest

from tailrace_engine.kv_cache.specs import NULL_BLOCK
from tailrace_engine.lora.messages import Adapter
from tailrace_engine.messages import Placeholder
from tailrace_engine.speculation.costs import StepCosts
from tailrace_engine.speculation.proposer import Draft, Proposer
from tailrace_engine.step_plan import StepResult
from tests.support.simulated_core import VOCABULARY, drain, expected_events, make_core, make_request, record
from tests.support.simulated_runner import next_token


def random_request(generator, key, stems, limit):
    prompt = generator.choice(stems)[: generator.randint(1, limit - 1)]
    if generator.random() < 0.5:
        prompt[-1] = generator.randrange(VOCABULARY)
    max_tokens = generator.randint(1, min(24, limit - len(prompt)))
    options = {
        "priority": generator.choice([0, 0, 1, -1]),
        "eos_token_ids": frozenset(generator.choice([[], [0]])),
    }
    kind = generator.random()
    if kind < 0.2:
        options["beam_width"] = generator.randint(1, 4)
    elif kind < 0.5:
        options["n"] = generator.randint(2, 5)
    if generator.random() < 0.3 and len(prompt) > 1:
        options["prompt_logprobs"] = 0
        max_tokens = 0 if kind > 0.9 else max_tokens
    return make_request(key, prompt, max_tokens, **options)


class MostlyRight(Proposer):
    """Drafts what the simulated model will sample, with a mistake now and then."""

    def __init__(self, generator):
        self._generator = generator

    def measure(self, target, largest):
        return StepCosts({1: 1.0})

    def propose(self, wanted):
        drafts = {}
        for sequence, count in wanted.items():
            token_ids = sequence.token_ids.copy()
            for _ in range(count):
                right = next_token(token_ids, sequence.seed, VOCABULARY)
                token_ids.append((right + (self._generator.random() < 0.2)) % VOCABULARY)
            drafts[sequence] = Draft(token_ids[-count:])
        return drafts


def assert_blocks_accounted_for(core):
    scheduler = core.scheduler
    for group, pool in scheduler.kv.pools.items():
        held = Counter(block for sequence in scheduler.running for block in sequence.tables.blocks[group])
        del held[NULL_BLOCK]
        assert all(pool._references[block] == held[block] for block in range(pool.size + 1))
        assert pool.num_free == pool.size - len(held)
    pool, states = scheduler.kv.states, [s.tables.state for s in scheduler.running if s.tables.state]
    held = Counter(slot for state in states for slot in (state.slot, state.snapshot, *state.draft_slots))
    del held[NULL_BLOCK]
    assert all(pool._references[slot] == held[slot] for slot in range(pool.size + 1))
    assert not any(sequence.tables.blocks for sequence in scheduler.waiting)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    ("has_windows_and_drafts", "recurrent"), [(False, False), (True, False), (True, True)]
)
@pytest.mark.parametrize(("run_ahead", "stages"), [(False, 1), (True, 1), (False, 4)])
def test_random_traffic_ends_with_the_right_tokens_and_every_block_free(
    run_ahead, stages, has_windows_and_drafts, recurrent
):
    seen = Counter()
    for seed in range(150):
        generator = random.Random(seed)
        more = {}
        if has_windows_and_drafts:
            more["windows"] = generator.choice([(1,), (5,), (8,), (0, 3), (6, 0), (2, 9), (4, 0, 7)])
            more |= {
                "proposer": generator.choice([None, MostlyRight(generator)]),
                "speculation_backoff": False,
            }
        core, runner = make_core(
            **more,
            recurrent=recurrent,
            blocks=generator.randint(4, 30),
            block_size=generator.choice([1, 2, 4]),
            seqs=generator.randint(1, 10),
            budget=generator.choice([1, 3, 8, 40]),
            swap=generator.choice([0, 6, 100]),
            prefix_caching=generator.random() < 0.8,
            run_ahead=run_ahead,
            stages=stages,
        )
        limit = min(48, core.info.context_limit)
        stems = [generator.choices(range(VOCABULARY), k=limit) for _ in range(2)]
        requests = [random_request(generator, key, stems, limit) for key in range(12)]
        queued, aborted, events = requests.copy(), set(), defaultdict(lambda: defaultdict(list))
        for _ in range(50_000):
            while queued and generator.random() < 0.3:
                core.add(queued.pop(0))
            if generator.random() < 0.02 and len(queued) < len(requests):
                aborted.add(key := generator.randrange(len(requests) - len(queued)))
                core.abort(key)
            record(events, core.step())
            assert_blocks_accounted_for(core)
            if not queued and not core.has_work:
                break
        assert not core.has_work, f"seed {seed} never ended"
        assert core.load().free_blocks == core.info.kv_blocks
        assert not runner.swapped
        for request in requests:
            expected, got = expected_events(request), events[request.key]
            if request.key in aborted:
                expected = {name: expected[name][: len(values)] for name, values in got.items()}
            assert got == expected, f"seed {seed}"
        seen["preemptions"] += core.load().preemptions
        seen["accepted"] += core.load().accepted_tokens
        for changes in (plan.blocks for plan in runner.plans):
            seen.update(
                swap_in=sum(bool(swap.blocks) for swap in changes.swap_in), copies=len(changes.copies)
            )
    assert min(seen[path] for path in ("preemptions", "swap_in", "copies")) > 100
    assert (seen["accepted"] > 100) == has_windows_and_drafts


def with_images(request, starts, length=7):
    fitting = [start for start in starts if start + length <= len(request.prompt_token_ids)]
    request.placeholders = tuple(
        Placeholder(start, length, b"image", None, "image", encoder_tokens=4, bidirectional=True)
        for start in fitting
    )
    return request


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("run_ahead", "stages"), [(False, 3), (False, 1), (True, 1)])
def test_no_chunk_of_random_traffic_ends_inside_a_bidirectional_placeholder(run_ahead, stages):
    seen = Counter()
    for seed in range(40):
        generator = random.Random(seed)
        budget = generator.choice([1, 3, 8, 40])
        core, runner = make_core(
            blocks=generator.randint(10, 30),
            seqs=generator.randint(1, 10),
            budget=budget,
            overrun=6,
            swap=generator.choice([0, 100]),
            windows=generator.choice([(0,), (0, 3), (9, 0), (5,)]),
            run_ahead=run_ahead,
            stages=stages,
        )
        stems = [generator.choices(range(VOCABULARY), k=40) for _ in range(2)]
        requests = [with_images(random_request(generator, key, stems, 40), [0, 8, 19]) for key in range(10)]
        events = defaultdict(lambda: defaultdict(list))
        for step in range(20_000):
            if step < len(requests):
                core.add(requests[step])
            record(events, core.step())
            if step >= len(requests) and not core.has_work:
                break
        assert [events[each.key] for each in requests] == list(map(expected_events, requests)), f"seed {seed}"
        assert core.load().free_blocks == core.info.kv_blocks
        assert core.load().computed_tokens == sum(span.count for plan in runner.plans for span in plan.spans)
        insides = {}
        for plan in runner.plans:
            for new in plan.new_rows:
                insides[new.row] = {
                    each.start + n for each in new.placeholders for n in range(1, each.length)
                }
            assert not any(span.start + span.count in insides[span.row] for span in plan.spans)
            seen["starts inside"] += sum(span.start in insides[span.row] for span in plan.spans)
            seen["overruns"] += sum(span.count for span in plan.spans) > budget
        seen["preemptions"] += core.load().preemptions
    assert min(seen.values()) > 20


def test_a_chunk_stops_before_a_bidirectional_placeholder_and_then_overruns_to_its_end():
    core, runner = make_core(budget=5, overrun=6)
    core.add(make_request(0, [1], 20))
    core.add(with_images(make_request(1, [2] * 14, 1), [2]))
    drain(core)
    assert [[span.count for span in plan.spans] for plan in runner.plans[:4]] == [
        [1, 2],
        [1, 7],
        [1, 4],
        [1, 1],
    ]


def test_an_overrun_takes_no_token_from_an_urgent_request():
    core, runner = make_core(budget=5, overrun=6)
    core.add(with_images(make_request(0, [2] * 14, 1), [2]))
    core.step()
    core.add(make_request(1, [1] * 4, 1, priority=-1))
    core.step()
    assert [span.count for span in runner.plans[-1].spans] == [7, 4]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    core, runner = make_core(budget=200)
    for key in range(4):
        core.add(make_request(key, [1] * 32 + [key + 2], 1))
    drain(core)
    assert [[span.count for span in plan.spans] for plan in runner.plans] == [[33, 1, 1, 1]]


def test_another_salt_gets_no_cache_hit():
    core, _ = make_core(budget=200)
    for key, salt in enumerate(["a", "b", "a", ""]):
        core.add(make_request(key, [1] * 17, 1, salt=salt))
    assert [update.cached_tokens for update in core.step().updates] == [0, 0, 16, 0]


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_children_fork_the_prompt_and_each_computes_only_its_last_token(prefix_caching):
    core, _ = make_core(prefix_caching=prefix_caching)
    core.add(make_request(0, [3] * 103, 5, n=8))
    drain(core)
    assert core.load().computed_tokens == 102 + 8 * 5


def test_a_long_prompt_is_chunked_beside_decoding():
    core, runner = make_core(budget=10)
    core.add(make_request(0, [1], 20))
    core.add(make_request(1, [2] * 20, 1))
    drain(core)
    assert [[span.count for span in plan.spans] for plan in runner.plans[:4]] == [[1, 9], [1, 9], [1, 2], [1]]


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0, 0), 2), ((5, 0, 0), 0), ((5, 5, 0), 1)])
def test_the_victim_is_the_least_urgent_then_the_newest(priorities, victim):
    core, _ = make_core(blocks=5)
    for key, priority in enumerate(priorities):
        core.add(make_request(key, [key + 1] * 4, 4, priority=priority))
    core.step()
    assert {update.key for update in core.step().updates} == {0, 1, 2} - {victim}


@pytest.mark.parametrize("sizes", [{"seqs": 2}, {"blocks": 8}])
@pytest.mark.parametrize(("priority", "displaced"), [(-1, [0]), (1, [0]), (5, [])])
def test_a_waiting_request_displaces_only_less_urgent_work(sizes, priority, displaced):
    core, _ = make_core(**sizes)
    core.add(make_request(0, [1] * 9, 20, priority=5))
    core.add(make_request(1, [2] * 9, 20))
    core.step()
    core.add(make_request(2, [3] * 13, 1, priority=priority))
    step = core.step()
    assert step.displaced == displaced
    assert {update.key for update in step.updates} == ({1, 2} if displaced else {0, 1})


@pytest.mark.parametrize("sizes", [{"seqs": 1}, {"blocks": 5}])
@pytest.mark.parametrize(("priorities", "displaced"), [((0, -1), [0]), ((-1, 0), []), ((0, 0), [])])
def test_a_request_whose_room_a_later_urgent_one_takes_is_displaced_before_it_starts(
    sizes, priorities, displaced
):
    core, _ = make_core(**sizes)
    for key, priority in enumerate(priorities):
        core.add(make_request(key, [key + 1] * 9, 3, priority=priority))
    assert core.step().displaced == displaced


def test_nothing_is_displaced_for_a_request_that_would_still_not_fit():
    core, _ = make_core(blocks=8)
    core.add(make_request(0, [1] * 17, 3, priority=-1))
    core.add(make_request(1, [2], 3))
    core.step()
    core.add(make_request(2, [3] * 17, 1, priority=-1))
    assert core.step().load.preemptions == 0


def test_an_urgent_request_does_not_wait_for_a_less_urgent_prefill():
    core, runner = make_core(budget=10)
    core.add(make_request(0, [1] * 100, 1))
    core.step()
    core.add(make_request(1, [2] * 6, 1, priority=-1))
    assert not core.step().displaced
    assert [span.count for span in runner.plans[-1].spans] == [4, 6]


def test_swapping_computes_nothing_twice_and_recomputing_does():
    computed = {}
    for swap in (0, 100):
        core, _ = make_core(blocks=8, swap=swap, prefix_caching=False)
        for key in range(3):
            core.add(make_request(key, [key + 1] * 8, 20))
        drain(core)
        assert core.load().preemptions
        computed[swap] = core.load().computed_tokens
    assert computed[100] == 3 * 27 < computed[0]


def test_capacity_shrinks_with_work_and_comes_back():
    core, _ = make_core(seqs=2)
    idle = core.load()
    core.add(make_request(0, [1] * 100, 2))
    assert (core.load().sequence_capacity, core.load().token_capacity) == (1, idle.token_capacity - 100)
    core.add(make_request(1, [2], 2))
    assert (core.load().sequence_capacity, core.load().token_capacity) == (0, 0)
    drain(core)
    assert (core.load().sequence_capacity, core.load().token_capacity) == (2, idle.token_capacity)


def test_an_idle_core_keeps_nothing_of_its_last_request():
    core, _ = make_core()
    core.runner.launch = lambda plan: lambda: StepResult(token_ids=[1] * len(plan.spans))
    request = make_request(0, [1, 2, 3], 1)
    request.attach(Adapter("digest", None, None))
    adapter = weakref.ref(request.attached(Adapter))
    core.add(request)
    del request
    assert drain(core)[0][0] == [1]
    assert adapter() is None
