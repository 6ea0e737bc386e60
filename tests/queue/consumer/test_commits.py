from copy import copy

import pytest

from tailrace.consumer import Commit
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Output, Result
from tests.support.consumers import BODY, tokens
from tests.support.raw_queue import KEYS, joined


async def test_a_finished_request_leaves_only_keys_that_expire(queue, one):
    await queue.add("brief", BODY, result_ttl=50, notify="batch", deadline=2**52)
    await queue.add("usual", BODY)
    for claim in await one.take():
        await one.append(claim, tokens(0, 5))
        await one.finish(claim)
    assert await queue.redis.xlen(KEYS.requests) == 0
    assert await queue.keys_without_expiry() == {"requests"}
    assert 0 < await queue.redis.ttl(KEYS.results("brief")) <= 50
    assert 3000 < await queue.redis.ttl(KEYS.results("usual")) <= 3600
    assert await queue.notices("batch") == [("brief", "finished")]


async def test_the_next_owner_gets_the_progress_and_the_last_one_writes_nothing(queue, one, two):
    await queue.add("r", BODY)
    [old] = await one.take()
    await one.append(old, tokens(0, 5), b"first")
    await one.append(old, tokens(1, 6), b"second")
    assert await two.take() == []
    await one.lapse(old)
    [new] = await two.take()
    assert (new.attempts, (await two.load(new)).progress) == (2, [b"first", b"second"])

    lease = await queue.redis.zscore(KEYS.leases, new.ticket)
    for action in ("keep", "append", "hand_back", "abandon", "finish"):
        assert await one.commit([Commit(old, action, tokens(2, 99), b"stale")]) == [(old, None)]
    assert await queue.redis.zscore(KEYS.leases, new.ticket) == lease
    assert (await queue.state("r")).items() >= {"worker": "two", "status": "running"}.items()
    assert await two.append(new, tokens(2, 7)) == []
    assert joined(await queue.entries("r"), "token_ids") == [5, 6, 7]


@pytest.mark.parametrize("action", ["keep", "append"])
async def test_a_call_that_arrives_after_later_ones_changes_nothing(queue, one, action):
    await queue.add("r", BODY)
    [claim] = await one.take()
    delayed = [Commit(copy(claim), action, tokens(0, 5), b"progress") for _ in range(2)]
    await one.append(claim, tokens(0, 5))
    await one.append(claim, tokens(1, 6))
    await one.commit([delayed.pop()])
    assert await one.finish(claim) == []
    await one.commit([delayed.pop()])
    assert await one.take() == []
    assert joined(await queue.finished("r"), "token_ids") == [5, 6]


async def test_a_commit_renews_a_lease_that_nobody_has_taken(queue, one, two):
    await queue.add("r", BODY)
    [claim] = await one.take()
    await one.lapse(claim)
    assert await one.commit([Commit(claim, "keep")]) == []
    assert await two.take() == []


async def test_a_hand_back_keeps_its_place_and_is_no_failed_attempt(queue, one):
    await queue.add_many("ab", BODY)
    for offset in range(10):
        [claim] = await one.take(slots=1)
        assert (claim.id, claim.attempts, claim.quarantined, claim.progress_length) == ("a", 1, False, offset)
        await one.commit([Commit(claim, "hand_back", tokens(offset, 5), b"progress")])
    assert joined(await queue.entries("a"), "token_ids") == [5] * 10


async def test_a_batch_far_larger_than_luas_stack_is_committed(queue, one):
    await queue.add_many([f"r{n}" for n in range(2500)], BODY)
    claims = await one.take(slots=2500)
    await queue.redis.set(KEYS.cancel("r2400"), 1)
    stopped = await one.commit([Commit(claim, "append", tokens(0, 5), b"progress") for claim in claims])
    assert [(claim.id, error.code) for claim, error in stopped] == [("r2400", "cancelled")]
    assert joined(await queue.entries("r2499"), "token_ids") == [5]


@pytest.mark.parametrize("key", [KEYS.results, KEYS.progress, KEYS.state])
@pytest.mark.parametrize("while_running", [False, True])
async def test_a_key_of_the_wrong_type_fails_only_its_own_request(queue, one, key, while_running):
    await queue.add_many(["before", "broken", "after"], BODY)
    claims = await one.take() if while_running else []
    await queue.redis.set(key("broken"), "a string")
    claims = claims or await one.take()
    runnable = [claim for claim in claims if not claim.terminal_error]
    await one.commit([Commit(claim, "append", tokens(0, 5), b"progress") for claim in runnable])
    for claim in runnable:
        await (one.lapse(claim) if claim.id == "broken" else one.finish(claim))
    for claim in [claim for claim in claims if claim.terminal_error] + await one.take():
        await one.finish(claim)

    for name in ("before", "after"):
        assert joined(await queue.finished(name), "token_ids") == [5]
    assert [entry["id"] for entry in await queue.dead()] == ["broken"]
    assert await queue.redis.xlen(KEYS.requests) == 0


async def test_a_notify_key_of_the_wrong_type_fails_nothing(queue, one):
    await queue.redis.set(KEYS.done("batch"), "a string")
    await queue.add("r", BODY, notify="batch")
    await one.finish(*await one.take())
    assert "error" not in (await queue.finished("r"))[-1]


async def test_a_waiting_request_is_cancelled_from_behind_a_backlog_by_a_full_worker(queue, one):
    await queue.add_many([f"r{n}" for n in range(300)], BODY)
    await queue.add("last", {"prompt": "x", "sampling": {"n": 2}})
    assert await one.take(slots=0) == []
    await queue.cancel("last")
    assert await one.wait_for_event()
    await one.finish(*await one.take(slots=0))
    [last] = await queue.finished("last")
    assert last["error"]["code"] == "cancelled"
    assert last["outputs"] == [{"finish_reason": "abort"}, {"index": 1, "finish_reason": "abort"}]
    assert not await queue.redis.exists(KEYS.cancels)


async def test_a_cancel_or_deadline_from_before_the_request_was_seen_holds(queue, one):
    await queue.cancel("cancelled")
    await one.take()
    await queue.add("cancelled", BODY)
    await queue.add("late", BODY, deadline=1)
    assert [claim.terminal_error.code for claim in await one.take(slots=0)] == [
        "cancelled",
        "deadline_exceeded",
    ]


async def test_the_cancel_key_alone_is_seen_at_claim_and_commit(queue, one):
    await queue.add_many(["running", "waiting"], BODY)
    [running] = await one.take(slots=1)
    for name in ("running", "waiting"):
        await queue.redis.set(KEYS.cancel(name), 1, ex=60)
    [(_, error)] = await one.commit([Commit(running, "keep")])
    [waiting] = await one.take()
    assert error.code == waiting.terminal_error.code == "cancelled"


async def test_progress_of_another_model_ends_with_abort_on_the_open_outputs(queue, one, make_holder):
    await queue.add("begun", {"prompt": "x", "sampling": {"n": 3}})
    await queue.add("untouched", BODY)
    begun, untouched = await one.take()
    outputs = [Output(token_ids=[5, 6], text="é"), Output(index=1, token_ids=[7], finish_reason="stop")]
    await one.commit(
        [Commit(begun, "hand_back", Result(outputs=outputs), b"progress"), Commit(untouched, "hand_back")]
    )

    other = make_holder("other", model="other-model")
    untouched, begun = await other.take()
    assert untouched.terminal_error is None
    await other.finish(begun)
    last = (await queue.finished("begun"))[-1]
    assert last["error"]["code"] == "model_changed"
    assert last["outputs"] == [
        {"offset": 2, "text_offset": 2, "finish_reason": "abort"},
        {"index": 2, "finish_reason": "abort"},
    ]
    assert last["usage"]["completion_tokens"] == 3


async def test_a_begun_request_that_its_next_worker_refuses_ends_with_abort(queue, one, two):
    await queue.add("r", BODY)
    await one.commit([Commit(*await one.take(), "hand_back", tokens(0, 5, 6), b"progress")])
    last = await two.error_result(*await two.take(), RequestError("too_large", "past this worker's context"))
    assert (last.outputs, last.usage.completion_tokens) == ([Output(offset=2, finish_reason="abort")], 2)


async def test_a_request_that_keeps_losing_workers_is_quarantined_and_then_dead_lettered(queue, one):
    await queue.add_many(["poison", "innocent"], BODY)
    for _ in range(2):
        claims = await one.take()
        assert [claim.quarantined for claim in claims] == [False, False]
        for claim in claims:
            await one.lapse(claim)
    for attempt in (3, 4):
        [claim] = await one.take()
        assert (claim.id, claim.quarantined, claim.attempts) == ("poison", True, attempt)
        await one.commit([Commit(claim, "abandon")])

    innocent, poison = await one.take()
    await one.finish(poison)
    assert (await queue.finished("poison"))[-1]["error"]["code"] == "failed"
    assert [entry["id"] for entry in await queue.dead()] == ["poison"]
    assert innocent.quarantined
    await one.commit([Commit(innocent, "acquit")])
    [innocent] = await one.take()
    assert not innocent.quarantined


async def test_a_request_that_makes_progress_survives_many_unrelated_kills(queue, one):
    await queue.add("r", BODY)
    for kills in range(6):
        [claim] = await one.take()
        assert (claim.quarantined, claim.terminal_error, claim.attempts) == (False, None, kills + 1)
        await one.append(claim, tokens(kills, 5))
        await one.lapse(claim)


async def test_a_request_that_makes_progress_alone_gets_three_times_the_attempts(queue, one):
    await queue.add("r", BODY)
    for _ in range(2):
        await one.lapse(*await one.take())
    for kills in range(6):
        [claim] = await one.take()
        assert (claim.quarantined, claim.terminal_error) == (True, None)
        await one.append(claim, tokens(kills, 5))
        await one.lapse(claim)

    await one.finish(*await one.take())
    error = (await queue.finished("r"))[-1]["error"]
    assert error["code"] == "failed"
    assert "lost 8 times while running this request, 6 of them with no other" in error["message"]
