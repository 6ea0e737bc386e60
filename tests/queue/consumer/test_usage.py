from copy import copy

import pytest
from structlog.testing import capture_logs

from tailrace.consumer import Commit
from tailrace_worker.options import WorkerOptions
from tests.support.consumers import BODY, tokens
from tests.support.raw_queue import KEYS


@pytest.fixture
def accountant(make_holder):
    return make_holder(accounting=True, usage_length=10)


async def usage(queue):
    entries = await queue.redis.xrange(KEYS.usage)
    return [{name.decode(): value.decode() for name, value in fields.items()} for _, fields in entries]


async def test_a_request_is_accounted_once_whatever_is_repeated(queue, accountant):
    await queue.add_many(["r", "r"], BODY, tenant="acme")
    [stale] = await accountant.take()
    await accountant.lapse(stale)
    await accountant.commit([Commit(*await accountant.take(), "hand_back", tokens(0, 5), b"progress")])
    [claim] = await accountant.take()
    for finisher in (stale, copy(claim), claim):
        await accountant.finish_with((finisher, 30, 7, 16))
    await queue.add("r", BODY, tenant="acme")
    await accountant.take()
    counts = {"prompt_tokens": "30", "completion_tokens": "7", "cached_tokens": "16"}
    served_by = {"model": "model", "revision": "1", "adapter": ""}
    assert await usage(queue) == [
        {"v": "1", "id": "r", "tenant": "acme", "outcome": "finished"} | counts | served_by
    ]


async def test_failures_and_cancels_are_accounted(queue, accountant):
    await queue.cancel("cancelled")
    await queue.add("cancelled", BODY)
    await queue.add("deadline_exceeded", BODY, deadline=1)
    await queue.add("invalid_request", BODY, tenant=b"\xff")
    await queue.add("too_large", BODY, **{f"aux{n}": "" for n in range(1, 70)})
    await queue.redis.set(KEYS.results("failed"), "a string")
    await queue.add("failed", BODY)
    for claim in await accountant.take():
        await accountant.finish(claim)
    entries = await usage(queue)
    assert [entry["outcome"] for entry in entries] == [entry["id"] for entry in entries]
    assert len(entries) == 5


async def test_the_stream_is_off_by_default_and_capped_when_on(queue, one, accountant):
    await queue.add_many([f"r{n}" for n in range(500)], BODY)
    await one.finish(*await one.take(slots=1))
    assert not await queue.redis.exists(KEYS.usage)
    await accountant.finish_with(*((claim, 1, 1) for claim in await accountant.take(slots=500)))
    entries = await usage(queue)
    assert 10 <= len(entries) <= 110
    assert entries[-1]["id"] == "r499"


async def test_a_usage_key_of_the_wrong_type_is_logged_and_fails_nothing(queue, accountant):
    await queue.redis.set(KEYS.usage, "a string")
    await queue.add("r", BODY)
    with capture_logs() as lines:
        assert await accountant.finish(*await accountant.take()) == []
    assert [(line["log_level"], line["request"]) for line in lines] == [("error", "r")]
    assert await queue.finished("r") == [{"finished": True}]


@pytest.mark.parametrize("length", [10**8, 10**17])
async def test_a_length_that_redis_would_write_with_an_exponent_loses_no_entry(queue, make_holder, length):
    """Redis 7.2.0 to 7.2.4 pass a script's 10**8 to a command with an exponent, as 7.0 does its 10**17."""
    accountant = make_holder(accounting=True, usage_length=length)
    await queue.add("r", BODY)
    [claim] = await accountant.take()
    await accountant.finish_with((claim, 30, 7, 16))
    assert [entry["id"] for entry in await usage(queue)] == ["r"]


async def test_by_default_no_entry_is_dropped_however_many_are_unread(queue, make_holder):
    unread = 1_000_200
    fill = "for _ = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'v', '1') end"
    for _ in range(10):
        await queue.redis.eval(fill, 1, KEYS.usage, unread // 10)
    accountant = make_holder(accounting=True, usage_length=WorkerOptions().usage_length)
    await queue.add("r", BODY)
    await accountant.finish(*await accountant.take())
    assert await queue.redis.xlen(KEYS.usage) == unread + 1
