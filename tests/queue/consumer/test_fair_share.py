"""Fair share, with no engine: each held request gets four tokens a round."""

import asyncio
from collections import Counter

import pytest

from tailrace.consumer import Commit
from tailrace.routing.weights import set_weight
from tests.support.consumers import BODY, ids
from tests.support.raw_queue import KEYS

STRIDE = 4
# Prompt and output tokens, which cannot be told from the size of an entry.
SHAPES = {"long": (8, 80), "short": (8, 8), "wordy": (200, 12)}


async def serve(holders, slots, total):
    """The tokens that each tenant has had when all have had `total`."""
    served, held = Counter(), {holder: {} for holder in holders}
    while served.total() < total:
        for holder, made in held.items():
            if len(made) < slots:
                made |= dict.fromkeys(await holder.take(slots - len(made), running=len(made)), 0)
            appends, ends = [], []
            for claim in list(made):
                prompt, output = SHAPES[claim.tenant]
                served[claim.tenant] += STRIDE + (0 if made[claim] else prompt)
                made[claim] += STRIDE
                if made[claim] < output:
                    appends.append(Commit(claim, "append", None, b"progress", prompt + made[claim]))
                else:
                    ends.append((claim, prompt, made.pop(claim)))
            await holder.commit(appends)
            await holder.finish_with(*ends)
    return served


async def flood(queue, tenant, tokens, **fields):
    count = tokens // sum(SHAPES[tenant])
    await queue.add_many([f"{tenant}{n}" for n in range(count)], BODY, tenant=tenant, **fields)


@pytest.mark.parametrize(("workers", "slots"), [(1, 1), (1, 16), (8, 2)])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("with_affinity", [False, True])
async def test_tenants_get_tokens_in_proportion_to_their_weights(
    queue, make_holder, workers, slots, order, with_affinity
):
    weights, unit = {"long": 1, "short": 0.5, "wordy": 3}, 4000
    for tenant, weight in list(weights.items())[::order]:
        await set_weight(queue.redis, KEYS, tenant, weight)
        await flood(
            queue, tenant, int(1.5 * unit * weight), **({"affinity": tenant} if with_affinity else {})
        )
    # No affinity hold or load report lapses, so the outcome does not depend on the machine's speed.
    holders = [make_holder(f"w{n}", affinity_seconds=600) for n in range(workers)]
    served = await serve(holders, slots, unit * sum(weights.values()))
    assert served == pytest.approx({tenant: unit * weight for tenant, weight in weights.items()}, rel=0.1)


@pytest.mark.parametrize("was_here_before", [False, True])
async def test_an_idle_tenant_saves_up_nothing(queue, one, was_here_before):
    if was_here_before:
        await queue.add("early", BODY, tenant="long")
    await flood(queue, "short", 16_000)
    await serve([one], 8, 8000)
    await flood(queue, "long", 8000)
    served = await serve([one], 8, 8000)
    assert served["long"] == pytest.approx(4000, rel=0.1)


async def test_a_tenant_that_sends_one_request_at_a_time_keeps_its_debt(queue, one):
    await flood(queue, "short", 4000)
    await queue.add("large", BODY, tenant="other")
    claims = await one.take(slots=2)
    await one.finish_with(*((claim, 2000 if claim.id == "large" else 8, 8) for claim in claims))
    await queue.add("again", BODY, tenant="other")
    assert (await serve([one], 1, 1600)).keys() == {"short"}


async def test_a_stream_of_new_tenants_does_not_starve_an_old_one(queue, one):
    await queue.add_many([f"old{n}" for n in range(50)], BODY, tenant="old")
    served = Counter()
    for number in range(100):
        if served["new"] == served["added"]:
            await queue.add(f"new{number}", BODY, tenant=f"new{number}")
            served["added"] += 1
        [claim] = await one.take(slots=1)
        served[claim.id[:3]] += 1
        await one.finish_with((claim, 8, 8))
    assert min(served["old"], served["new"]) >= 20


async def test_priority_comes_before_fair_share(queue, one):
    await queue.add_many("abc", BODY, tenant="heavy", priority="-01")
    await queue.add("light", BODY, tenant="light")
    assert ids(await one.take()) == ["a", "b", "c", "light"]


async def test_odd_names_and_weights_are_safe_and_departed_tenants_leave_only_keys_that_expire(queue, one):
    tenants = ["{other}", "a b", "a\n", "a\0", "%s", "é" * 128, *map(str, range(50))]
    await queue.redis.hset(KEYS.weights, mapping={"a b": "nan", "%s": 0, "0": "-1", "1": "inf", "2": "x"})
    for number, tenant in enumerate(tenants):
        await queue.add_many([f"{number}.0", f"{number}.1"], BODY, tenant=tenant, affinity=tenant)
    claims = await one.take(slots=len(tenants))
    assert sorted(claim.tenant for claim in claims) == sorted(tenants)
    for number in range(len(tenants)):
        await queue.cancel(f"{number}.1")
    for claim in claims + await one.take(slots=0):
        await one.finish(claim)
    assert await queue.keys_without_expiry() == {"requests", "weights"}


async def test_an_entry_far_larger_than_its_prompt_does_not_set_later_tenants_back(queue, one):
    await queue.add("picture", BODY | {"padding": bytes(300_000)}, tenant="short")
    await flood(queue, "short", 8000)
    await one.finish_with(*((claim, 8, 8) for claim in await one.take(slots=2)))
    await flood(queue, "long", 8000)
    assert (await serve([one], 1, 8000))["long"] == pytest.approx(4000, rel=0.1)


async def test_a_large_entry_that_is_refused_costs_its_tenant_little(queue, one):
    await queue.add("refused", BODY | {"padding": bytes(300_000)}, tenant="long", deadline="soon")
    await flood(queue, "long", 8000)
    await flood(queue, "short", 8000)
    for claim in await one.take(slots=2):
        await one.finish(claim)
    assert (await serve([one], 1, 8000))["long"] == pytest.approx(4000, rel=0.1)


async def test_after_a_long_standstill_a_new_tenant_does_not_start_from_anothers_debt(queue, one):
    await queue.add_many(["huge", "unwanted"], BODY, tenant="debtor")
    await flood(queue, "short", 8000)
    claims = await one.take(slots=2)
    await one.finish_with(*((claim, 100_000 if claim.id == "huge" else 8, 8) for claim in claims))
    for key in await queue.keys_like("share:*"):
        if await queue.redis.ttl(key) > 0:
            await queue.redis.delete(key)
    await queue.cancel("unwanted")
    await one.finish(*await one.take(slots=0))
    await flood(queue, "long", 8000)
    assert (await serve([one], 1, 8000))["long"] == pytest.approx(4000, rel=0.1)


async def test_a_prioritys_key_of_the_wrong_type_holds_up_nothing(queue, one):
    await queue.redis.set(f"{KEYS.prefix}turns:-1", "a string")
    await queue.add("plain", BODY)
    await queue.add("urgent", BODY, priority=-1)
    assert ids(await asyncio.wait_for(one.take(), 10)) == ["urgent", "plain"]
