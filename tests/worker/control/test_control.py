"""Named methods on worker processes whose model is the stand-in."""

import asyncio
import json
import signal

import pytest

from tailrace import AsyncClient, RequestFailedError
from tailrace.cli import main
from tailrace.control.methods import Stats
from tests.support.raw_queue import KEYS, token_request
from tests.support.redis import RedisServer, eventually
from tests.support.step_gate import StepGate
from tests.support.workers import ENDLESS, assert_whole


@pytest.fixture
async def client(redis_url):
    async with AsyncClient(redis_url) as client:
        yield client


async def one(client, method, **arguments):
    [reply] = await client.call(method, arguments, timeout=60)
    assert reply.error is None
    return reply.result


async def test_a_fleet_is_paused_resumed_and_drained(start_worker, client, queue):
    first, second = start_worker("a"), start_worker("b")
    await first.ready(), await second.ready()
    replies = await client.call("pause", timeout=60)
    assert [(reply.worker, reply.result.paused) for reply in replies] == [("a", True), ("b", True)]

    async def all_are_listed_as_paused():
        return [worker.paused for worker in (await client.status()).workers] == [True, True]

    await eventually(all_are_listed_as_paused)

    await client.submit(token_request([5], 400), id="held", priority=-5)
    await client.submit(token_request([5], 4), id="cancelled")
    await client.cancel("cancelled")
    with pytest.raises(RequestFailedError, match="cancelled"):
        await client.result("cancelled", timeout=60)
    assert (await queue.state("held"))["status"] == "waiting"

    await client.call("resume", worker="b", timeout=60)
    await queue.started("held")
    stats = [reply.result for reply in await client.call("stats", timeout=60)]
    assert [(type(s), s.paused, s.computed_tokens > 0) for s in stats] == [
        (Stats, True, False),
        (Stats, False, True),
    ]
    assert [reply.result.draining for reply in await client.call("drain", timeout=60)] == [True, True]
    assert (await assert_whole(queue, "held", [5], 400))["worker"] == "b"
    assert (await first.exited(), await second.exited()) == (0, 0)
    assert not first.logged("pickles are enabled")
    assert not [key for key in await queue.keys_without_expiry() if key.startswith(("calls", "replies"))]


async def test_the_cache_is_reset_and_a_busy_worker_is_profiled_and_stopped(start_worker, client, queue):
    worker = await start_worker(drain_seconds=600).ready()

    async def cached_tokens():
        return (await client.generate(token_request([5] * 65, 1), timeout=60)).usage.cached_tokens

    assert [await cached_tokens(), await cached_tokens()] == [0, 64]
    assert (await one(client, "reset-prefix-cache")).blocks == 4
    assert await cached_tokens() == 0

    await client.submit(token_request([5], ENDLESS), id="r")
    await queue.started("r")
    profile = await one(client, "profile", seconds=0.3)
    assert profile.step_seconds.shape[0] > 0
    assert (profile.step_seconds.dtype, profile.step_seconds.shape[1]) == ("float32", 3)
    assert any("time.sleep" in function.name for function in profile.functions)

    for method, arguments, problem in (
        ("__init__", {}, "there is no method '__init__'"),
        ("stats", {"verbose": True}, "unknown field `verbose`"),
        ("profile", {"seconds": -1}, "$.seconds"),
        ("profile", {"seconds": 60}, "timeout must be longer"),
        ("run", {"function": b"\x80\x05N.", "keywords": "os.system"}, "$.function"),
    ):
        assert problem in (await client.call(method, arguments, timeout=60))[0].error.message

    for _ in range(2):
        assert (await one(client, "drain")).requests == 1
    await one(client, "drain", now=True)
    assert await worker.exited() == 0
    assert (await queue.state("r"))["status"] == "waiting"


async def test_a_call_is_never_run_late(start_worker, client, queue):
    with StepGate() as gate:
        worker = await start_worker(gate=gate, lease_seconds=60).ready()
        await client.submit(token_request([5] * 65, 2), id="r")
        await gate.allow()
        await gate.blocks_in_use()
        assert (await one(client, "stats")).requests == 1  # The core is in the middle of a step.
        assert (await client.call("reset_prefix_cache", timeout=0.3))[0].error.code == "no_answer"
        gate.open()
        await queue.finished("r")
        assert (await client.generate(token_request([5] * 65, 1), timeout=60)).usage.cached_tokens == 64

        worker.send_signal(signal.SIGSTOP)
        assert (await client.call("drain", timeout=0.3))[0].error.code == "no_answer"
        worker.send_signal(signal.SIGCONT)
        assert not (await one(client, "stats")).draining

        worker.kill()
        [listed] = (await client.status()).workers
        calling = asyncio.create_task(client.call("drain", timeout=60))
        await eventually(lambda: queue.redis.exists(KEYS.calls(listed.instance)))
        successor = await start_worker().ready()  # The successor has the same name.
        await client.generate(token_request([5], 2), timeout=60)
        assert not successor.logged("called")
        calling.cancel()


async def test_a_worker_answers_while_redis_is_full_and_after_it_restarts_empty(start_worker):
    with RedisServer() as server:
        await start_worker(url=server.url).ready()
        async with AsyncClient(server.url) as client:

            async def is_listed():
                return (await client.status()).workers

            server.call("CONFIG", "SET", "maxmemory", 1)
            assert (await one(client, "pause")).paused
            server.restart()
            await eventually(is_listed)
            assert (await one(client, "stats")).paused


async def test_the_command_and_plain_redis_commands_call_too(start_worker, client, queue, redis_url, capsys):
    await start_worker().ready()

    async def command(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            await asyncio.to_thread(main, ["call", *arguments, "--redis", redis_url, "--timeout", "60"])
        assert stopped.value.code == status
        return capsys.readouterr().out

    assert (await command("stats")).startswith("one:\n  paused: False\n")
    reply = json.loads(await command("profile", "seconds=0.05", "--json", "--worker", "one"))
    assert (reply["worker"], reply["result"]["step_seconds"]) == ("one", ["<f4", [0, 3], ""])
    assert (await command("\x1b[2J", status=1)).startswith("one: unsupported: there is no method '\\x1b[2J'")

    [worker] = (await client.status()).workers
    await queue.redis.xadd(KEYS.calls(worker.instance), {"id": "c1", "json": '{"method":"pause"}'})
    [(_, fields)] = await eventually(lambda: queue.redis.xrange(KEYS.replies("c1")))
    assert fields[b"instance"] == worker.instance.encode()
    assert json.loads(fields[b"json"]) == {"result": {"paused": True, "draining": False, "requests": 0}}
