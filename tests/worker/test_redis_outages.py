"""A worker outlives trouble with Redis. The model is the stand-in."""

import asyncio
import signal
from contextlib import aclosing
from unittest import mock

import pytest

from tailrace import AsyncClient
from tailrace.consumer import Consumer
from tailrace.control.status import WorkerInfo, live_workers
from tailrace.redis_io.connection import connect
from tailrace.wire.errors import TailraceError
from tailrace_worker.options import WorkerOptions
from tailrace_worker.worker import Worker
from tests.support.raw_queue import KEYS, RawQueue, token_request
from tests.support.redis import FaultyProxy, RedisServer, SentinelSet, eventually, tls_setup
from tests.support.stand_in import expected_tokens
from tests.support.step_gate import StepGate
from tests.support.workers import ENDLESS, assert_cut_short, assert_whole


async def restart(server, queue):
    server.restart()
    await queue.redis.connection_pool.disconnect()


async def test_output_is_whole_through_dropped_replies_cuts_a_restart_and_full_memory(start_worker):
    with RedisServer("appendonly yes", "appendfsync always", "maxmemory-policy allkeys-lru") as server:
        async with FaultyProxy(server) as proxy, aclosing(connect(server.url)) as redis:
            queue = RawQueue(redis)
            worker = await start_worker(url=proxy.url).ready()
            assert worker.logged("redis may evict requests; set maxmemory-policy to noeviction")
            await queue.add("r", token_request([5], ENDLESS))

            async def goes_on():
                length = await redis.xlen(KEYS.results("r"))

                async def has_grown():
                    return await redis.xlen(KEYS.results("r")) > length + 2

                await eventually(has_grown)

            await goes_on()
            for _ in range(5):
                proxy.drop_reply_to(b"append")
            await eventually(lambda: proxy.replies_dropped == 5)
            proxy.cut()
            await goes_on()
            await restart(server, queue)
            await goes_on()
            await queue.cancel("r")
            await assert_cut_short(queue, "r", [5], "cancelled")

            await queue.add_many([f"r{n}" for n in range(100)], token_request([6], 50))
            server.call("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", 1)
            await queue.emptied()
            await assert_whole(queue, "r99", [6], 50)


async def test_a_worker_serves_a_server_that_restarted_empty_and_can_stop_while_it_is_away(start_worker):
    with RedisServer() as server:
        async with aclosing(connect(server.url)) as redis:
            queue = RawQueue(redis)
            worker = await start_worker(url=server.url, max_seqs=1, lease_seconds=1, drain_seconds=0).ready()
            await queue.add("gone", token_request([5], ENDLESS))
            await queue.started("gone")
            await restart(server, queue)
            await queue.add("new", token_request([6], 20))
            await assert_whole(queue, "new", [6], 20)
            assert await queue.entries("gone") == []
            await eventually(lambda: live_workers(redis, KEYS))

            await queue.add("stranded", token_request([5], ENDLESS))
            await queue.started("stranded")
            server.kill()
            worker.send_signal(signal.SIGTERM)
            assert await worker.exited() == 0


async def test_a_worker_that_lost_redis_while_it_loaded_can_be_stopped():
    with RedisServer() as server:
        async with FaultyProxy(server) as proxy:
            proxy.refusing = True
            options, info = WorkerOptions(), WorkerInfo(name="one", model="model", revision="1")
            consumer = Consumer(proxy.url, KEYS, options.policy, options.limits)
            inbox, core = mock.sentinel.inbox, mock.sentinel.core
            worker = Worker(consumer, inbox, core, mock.Mock(), mock.Mock(), info, options)
            running = asyncio.create_task(worker.run())
            await eventually(lambda: proxy.connections_opened > 1)
            worker.drain()
            assert await asyncio.wait_for(running, 60) is None
            await consumer.close()


async def test_a_worker_that_loses_one_of_its_loops_stops_and_says_so(redis_url):
    async def be_cancelled():
        raise asyncio.CancelledError

    options, info = WorkerOptions(), WorkerInfo(name="one", model="model", revision="1")
    core = mock.Mock(attach=mock.AsyncMock(), wait_until_hung=lambda *_: asyncio.Event().wait())
    info.paused = True  # so that it never asks the core for its capacity
    consumer = Consumer(redis_url, KEYS, options.policy, options.limits)
    worker = Worker(consumer, mock.Mock(receive=be_cancelled), core, mock.Mock(), mock.Mock(), info, options)
    with pytest.raises(TailraceError, match="one of the worker's loops has ended"):
        await asyncio.wait_for(worker.run(), 60)
    await consumer.close()


async def test_a_reader_sees_no_gap_or_repeat_when_a_promoted_replica_lacks_the_last_tokens(start_worker):
    with SentinelSet() as servers, StepGate() as gate:
        worker = start_worker(url=servers.url, gate=gate, lease_seconds=600)
        async with AsyncClient(servers.url) as client:
            stream = await client.stream(token_request([5], 12), id="r", timeout=60)
            delivered = []

            async def deliver(count):
                for _ in range(count):
                    await gate.allow()
                    delivered.extend((await anext(stream)).outputs[0].token_ids)

            await deliver(3)
            await eventually(lambda: servers.replica.call("XLEN", KEYS.results("r")) == 3)
            await asyncio.to_thread(servers.stop_replicating)
            await deliver(4)
            await asyncio.to_thread(servers.fail_over)
            assert servers.master.call("XLEN", KEYS.results("r")) == 3

            await eventually(lambda: worker.logged("resuming"), seconds=60)
            gate.open()
            delivered += [token async for delta in stream for token in delta.outputs[0].token_ids]
            assert delivered == expected_tokens([5], 12)
            assert (await client.result("r")).metrics.attempts == 1


async def test_during_an_outage_a_worker_computes_on_and_afterwards_writes_it_all(start_worker):
    with RedisServer() as server, StepGate() as gate:
        async with FaultyProxy(server) as proxy, aclosing(connect(server.url)) as redis:
            queue = RawQueue(redis)
            await queue.add_many(["held", "waiting"], token_request([5], 50))
            worker = start_worker(url=proxy.url, gate=gate, max_seqs=1, lease_seconds=600)
            await gate.allow()
            await queue.started("held")
            proxy.refusing = True
            proxy.cut()
            await gate.allow(49)
            await eventually(lambda: worker.logged("redis call failed; retrying"))
            assert (await queue.state("waiting"))["status"] == "waiting"

            proxy.refusing = False
            gate.open()
            await assert_whole(queue, "held", [5], 50)
            await assert_whole(queue, "waiting", [5], 50)


@pytest.mark.parametrize("way", ["tls", "unix"])
async def test_a_worker_serves_over(start_worker, tmp_path_factory, way):
    folder = tmp_path_factory.mktemp(way)
    if way == "tls":
        config, url, certificate = tls_setup(folder)
        url += f"&ssl_ca_certs={certificate}"
    else:
        config, url = [f"unixsocket {folder}/s"], f"unix://{folder}/s"
    with RedisServer(*config):
        await start_worker(url=url).ready()
        async with AsyncClient(url) as client:
            result = await client.generate(token_request([5] * 20_000, 9), timeout=60)
    assert result.outputs[0].token_ids == expected_tokens([5] * 20_000, 9)
