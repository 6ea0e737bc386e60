import random
from collections import Counter
from itertools import count

import pytest

from tailrace.consumer import Capacity
from tests.support.consumers import BODY, ids
from tests.support.raw_queue import KEYS
from tests.support.redis import eventually
from tests.support.simulated_core import make_core, make_request

PREFIXES, PREFIX_TOKENS, SLOTS, REQUESTS = 32, 128, 4, 800  # a cache holds 10 prefixes


@pytest.fixture
def holders(make_holder):
    """No affinity hold or load report lapses within a test."""
    return [make_holder(f"w{n}", affinity_seconds=600) for n in range(4)]


async def warm(queue, holder, *affinities):
    for affinity in affinities:
        await queue.add(f"warm-{affinity}", BODY, affinity=affinity)
        await holder.finish(*await holder.take(slots=1))


async def test_a_request_is_left_for_the_worker_that_has_its_prefix(queue, holders):
    home, other, *_ = holders
    await warm(queue, home, "x")
    await queue.add("r", BODY, affinity="x")
    await queue.add("plain", BODY)
    capacity = Capacity(slots=9, tokens=999)
    claimed = await other.claim(other.info, capacity)
    assert ids(claimed.claims) == ["plain"]
    assert not claimed.backlog.has_work_for(capacity)
    assert claimed.seconds_until_due < 0.1
    assert ids(await home.take()) == ["r"]


@pytest.mark.parametrize("busy", [{"slots": 0, "running": 2}, {"running": 8}, {"slots": 0}])
async def test_an_idle_worker_takes_it_if_that_one_is_full_overloaded_or_paused(queue, holders, busy):
    home, other, *_ = holders
    await warm(queue, home, "x")
    await home.take(**busy)
    await queue.add("r", BODY, affinity="x")
    assert ids(await other.take()) == ["r"]


async def test_a_loaded_worker_waits_for_a_full_home_unless_the_request_is_urgent(queue, holders):
    home, other, *_ = holders
    await warm(queue, home, "x")
    await home.take(slots=0, running=4)
    await queue.add("r", BODY, affinity="x")
    assert await other.take(running=3, preemptible=(0,)) == []
    assert ids(await other.take(running=3, preemptible=(1,))) == ["r"]


@pytest.mark.parametrize(("affinity", "waits"), [("group:x", True), ("x", False)])
async def test_a_group_is_split_only_by_a_worker_that_is_running_out_of_work(queue, holders, affinity, waits):
    home, other, *_ = holders
    await queue.add_many(["first", "second", "third"], BODY, affinity=affinity)
    assert ids(await home.take(slots=1)) == ["first"]
    await home.take(slots=0, running=8)
    assert (await other.take(slots=1, running=3) == []) == waits
    assert await other.take(slots=1, running=2) != []


async def test_a_silent_workers_homes_lapse(queue, make_holder, holders):
    other, third, *_ = holders
    await warm(queue, make_holder("dead", affinity_seconds=0.05), "x")
    await queue.add("r", BODY, affinity="x")
    await other.finish(*await eventually(other.take))
    await queue.add("next", BODY, affinity="x")
    assert (await third.take(), ids(await other.take())) == ([], ["next"])


async def test_a_request_whose_home_stays_full_is_passed_over_a_bounded_number_of_times(queue, holders):
    home, other, *_ = holders
    await warm(queue, home, "x")
    await home.take(slots=0, running=1)
    await queue.add("r", BODY, affinity="x")
    await queue.add_many([f"own{n}" for n in range(200)], BODY, affinity="y")
    await queue.add("patient", BODY, affinity="y", priority=1)
    order = ids(await other.take(slots=300))
    assert (order.index("r"), order[-1]) == (64, "patient")


async def test_a_worker_that_thrashes_gives_homes_to_one_that_joins(queue, holders):
    first, joiner, *_ = holders
    await warm(queue, first, *"abcd")
    await joiner.take()

    async def visit(number, affinity, cached):
        await queue.add(f"{affinity}{number}", BODY, affinity=affinity)
        for holder in (first, joiner):
            for claim in await holder.take():
                await holder.finish_with((claim, 100, 1, cached))
                return holder

    for number, (cached, moved) in enumerate([(96, 0), (0, 0), (96, 2)]):
        assert [await visit(number, affinity, cached) for affinity in "abcd"].count(joiner) == moved


async def test_a_worker_remembers_a_bounded_number_of_affinities(queue, one):
    async with queue.redis.pipeline(transaction=False) as pipeline:
        for number in range(1300):
            pipeline.xadd(KEYS.requests, {"json": "{}", "affinity": number})
        await pipeline.execute()
    await one.take(slots=1300)
    assert len(await queue.keys_like("home:*")) in (1023, 1024)


async def hit_rate(queue, holders, placement, in_flight):
    """Real schedulers and block pools step in turn, each around a SIMULATED model."""
    generator, numbers, seen = random.Random(0), count(), Counter()
    prefixes = [generator.choices(range(12), k=PREFIX_TOKENS) for _ in range(PREFIXES)]
    cores = [make_core(blocks=84, block_size=16, seqs=SLOTS, budget=512)[0] for _ in holders]
    requests, claims, cached, made = {}, [{} for _ in holders], {}, Counter()
    while seen["ended"] < REQUESTS:
        while len(requests) < min(REQUESTS, seen["ended"] + in_flight):
            key, prefix = next(numbers), generator.randrange(PREFIXES)
            requests[key] = make_request(key, [*prefixes[prefix], 1], generator.randint(2, 8))
            if placement == "ideal":
                cores[prefix % len(cores)].add(requests[key])
            else:
                labels = {"affinity": prefix, "tenant": prefix if placement == "tenants" else "all"}
                await queue.add(f"{placement}-{key}", BODY, **({} if placement == "none" else labels))
        for holder, core, held in generator.sample(
            list(zip(holders, cores, claims, strict=True)), len(cores)
        ):
            for claim in await holder.take(SLOTS - len(held), running=len(held)):
                held[key := int(claim.id.partition("-")[2])] = claim
                core.add(requests[key])
            for update in core.step().updates:
                cached.setdefault(key := update.key, update.cached_tokens)
                made[key] += update.token_id is not None
                if made[key] == requests[key].params.max_tokens:
                    seen["ended"] += 1
                    if key in held:
                        await holder.finish_with((held.pop(key), PREFIX_TOKENS + 1, made[key], cached[key]))
    return sum(cached.values()) / (REQUESTS * PREFIX_TOKENS)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("placement", "in_flight"),
    [("affinity", 8), ("affinity", REQUESTS), ("tenants", REQUESTS), ("none", REQUESTS)],
)
async def test_four_workers_come_near_the_ideal_hit_rate_only_with_affinity(
    queue, holders, placement, in_flight
):
    ideal = await hit_rate(queue, holders, "ideal", in_flight)
    share = await hit_rate(queue, holders, placement, in_flight) / ideal
    assert share < 0.5 if placement == "none" else share >= 0.9
