"""Work passes from one worker to another. The model is the stand-in."""

import os
import shutil
import signal

import msgspec

from tailrace.control.status import live_workers
from tests.support.raw_queue import KEYS, token_request
from tests.support.redis import eventually
from tests.support.workers import ENDLESS, assert_cut_short, assert_whole, descendants, is_running


async def running_on(queue, request_id, name):
    """Wait until that worker has committed tokens of the request."""

    async def has_committed():
        state = await queue.state(request_id)
        return (state.get("status"), state.get("worker")) == ("running", name) and state["commit"] != "0"

    await eventually(has_committed)


async def test_a_killed_workers_request_resumes_on_a_busy_one_and_its_core_dies_with_it(queue, start_worker):
    # With such a lease, only the closed connection can free the request within this test.
    killed = await start_worker("killed", lease_seconds=600, max_seqs=1).ready()
    await queue.add("r", token_request([5], ENDLESS))
    await running_on(queue, "r", "killed")
    await start_worker("busy").ready()
    await queue.add("other", token_request([6], ENDLESS))
    await running_on(queue, "other", "busy")

    [core] = descendants(killed.pid)
    os.kill(core, signal.SIGSTOP)  # A stopped core cannot exit by itself, so the kernel must kill it.
    killed.kill()
    await running_on(queue, "r", "busy")
    await queue.cancel("r")
    await assert_cut_short(queue, "r", [5], "cancelled")
    assert (await queue.state("r"))["attempts"] == "2"
    await eventually(lambda: not is_running(core))


async def test_a_paused_worker_that_comes_back_writes_nothing_and_frees_the_slot(queue, start_worker):
    paused = await start_worker("paused", lease_seconds=6, max_seqs=1, step_timeout=4).ready()
    await queue.add("r", token_request([5], ENDLESS))
    await running_on(queue, "r", "paused")
    paused.send_signal(signal.SIGSTOP)
    await start_worker("other", max_seqs=1).ready()
    await running_on(queue, "r", "other")

    paused.send_signal(signal.SIGCONT)
    await queue.add("next", token_request([6], 20))
    assert (await assert_whole(queue, "next", [6], 20))["worker"] == "paused"
    assert [line["request"] for line in paused.logged("lease lost")] == ["r"]
    await queue.cancel("r")
    await assert_cut_short(queue, "r", [5], "cancelled")


async def test_a_drain_finishes_what_it_can_and_a_second_signal_hands_back_the_rest(queue, start_worker):
    # With such a lease, only a hand-back can free a request within this test.
    draining = await start_worker("draining", lease_seconds=600, drain_seconds=600).ready()
    await queue.add("long", token_request([5], ENDLESS))
    await queue.add("short", token_request([6], 300))
    await queue.started("short")
    draining.send_signal(signal.SIGTERM)
    await eventually(lambda: draining.logged("draining"))
    await queue.add("unclaimed", token_request([7], 5))
    assert (await assert_whole(queue, "short", [6], 300))["worker"] == "draining"

    draining.send_signal(signal.SIGTERM)
    assert await draining.exited() == 0
    assert await live_workers(queue.redis, KEYS) == []
    assert await queue.entries("unclaimed") == []

    hurried = await start_worker("hurried", lease_seconds=600, drain_seconds=0.1).ready()
    await running_on(queue, "long", "hurried")
    hurried.send_signal(signal.SIGTERM)
    assert await hurried.exited() == 0
    assert (await queue.state("long")).items() >= {"status": "waiting", "attempts": "1"}.items()

    await queue.cancel("long")
    start_worker("last")
    token_ids = await assert_cut_short(queue, "long", [5], "cancelled")
    usage = (await queue.finished("long"))[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1, len(token_ids))


async def test_another_model_is_refused_and_later_ends_what_the_first_began(
    queue, start_worker, tiny_model, tmp_path
):
    other_model = str(shutil.copytree(tiny_model, tmp_path / "other-model"))
    first = await start_worker("first", drain_seconds=0).ready()
    await queue.add("r", json=msgspec.json.encode(token_request([5], ENDLESS)))
    await queue.started("r")
    refused = start_worker("refused", model=other_model)
    assert await refused.exited() == 1
    [line] = refused.log_text.splitlines()
    assert "not other-model" in line

    first.send_signal(signal.SIGTERM)
    await first.exited()
    start_worker("successor", model=other_model)
    assert await assert_cut_short(queue, "r", [5], "model_changed")
