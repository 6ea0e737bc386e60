"""A request that is slow to prepare, or is refused, harms no other. The model is the stand-in."""

import asyncio
import signal
import threading

import pytest

from tailrace.control.status import now_ms
from tailrace_engine.frontend.input_processor import Frontend
from tailrace_worker.preprocess import FairThreadPool
from tests.support.raw_queue import token_request
from tests.support.redis import eventually
from tests.support.scraping import probe
from tests.support.workers import assert_whole

HANGS = "hangs"
SHORT_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "cache_salt": HANGS}
LONG_TEXT = {"prompt": "word " * 260_000, "cache_salt": HANGS}


def hang_on_marked_requests():
    process_inputs = Frontend.process_inputs

    def process_or_hang(self, request, *arguments, **keywords):
        if request.cache_salt == HANGS:
            threading.Event().wait()
        return process_inputs(self, request, *arguments, **keywords)

    Frontend.process_inputs = process_or_hang


async def code_of(queue, request_id):
    return (await queue.finished(request_id))[-1]["error"]["code"]


async def test_claims_cancels_deadlines_and_a_drain_wait_for_no_preparation(queue, start_worker):
    worker = await start_worker(before_serving=hang_on_marked_requests, max_seqs=2, drain_seconds=0).ready()
    await queue.add_many([f"long{n}" for n in range(6)], LONG_TEXT)
    await queue.add("chat", SHORT_CHAT)
    await queue.add("bystander", token_request([5] * 3000, 9))
    await assert_whole(queue, "bystander", [5] * 3000, 9)
    assert probe(worker.url, "/healthz") == (200, "ok")

    for name in ("long0", "long5", "chat"):
        assert (await queue.state(name))["status"] == "running"
        await queue.cancel(name)
        assert await code_of(queue, name) == "cancelled"
    await queue.add("late", SHORT_CHAT, deadline=await now_ms(queue.redis) + 500)
    assert await code_of(queue, "late") == "deadline_exceeded"

    worker.send_signal(signal.SIGTERM)
    assert await worker.exited() == 0
    assert [(await queue.state(f"long{n}"))["status"] for n in range(1, 5)] == ["waiting"] * 4


async def test_a_timeout_ends_only_its_request_and_the_log_gives_causes_without_prompts(queue, start_worker):
    worker = await start_worker(before_serving=hang_on_marked_requests, step_timeout=2).ready()
    await queue.add("hung", SHORT_CHAT)
    causes = {
        "too-large": (token_request([5] * (2**17 + 1), 1), "the prompt is too long"),
        "field": ({"prompt": "x", "SECRET": 1}, "unknown field"),
        "adapter": ({"prompt": "x", "lora": "SECRET"}, "lora"),
        "grammar": ({"prompt": "x", "sampling": {"structured_outputs": {"regex": "(SECRET"}}}, "structured"),
    }
    for name, (body, _) in causes.items():
        await queue.add(name, body)
        await queue.finished(name)
    assert await code_of(queue, "hung") == "failed"
    await queue.add("after", token_request([5], 9))
    await assert_whole(queue, "after", [5], 9)

    logged = {line["request"]: line.get("cause") for line in worker.logged("finished")}
    assert logged["hung"].startswith("preparing the request took longer than --step-timeout")
    assert all(cause in logged[name] for name, (_, cause) in causes.items()), logged
    assert logged["after"] is None
    assert "SECRET" in (await queue.entries("adapter"))[-1]["error"]["message"]
    assert "SECRET" not in worker.log_text


async def test_cancelled_work_keeps_its_thread_and_late_work_gives_it_up():
    begun, may_end = [], threading.Event()

    def work():
        begun.append(threading.current_thread())
        may_end.wait()

    pool = FairThreadPool("test", 1, 600)
    try:
        first = asyncio.create_task(pool.run(work))
        await eventually(lambda: begun)
        first.cancel()
        second = asyncio.create_task(pool.run(may_end.is_set))
        await asyncio.wait([first])

        hasty = FairThreadPool("test", 1, 0.01)
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await hasty.run(work)
        await eventually(lambda: len(begun) == 3)
    finally:
        may_end.set()
    assert await second
    for thread in begun:
        await asyncio.to_thread(thread.join)


async def test_one_owners_backlog_does_not_stand_before_anothers_work():
    pool, order = FairThreadPool("test", 1, 600), []
    await asyncio.gather(*(pool.run(lambda name=name: order.append(name), name) for name in "aaaab"))
    assert order == list("abaaa")
