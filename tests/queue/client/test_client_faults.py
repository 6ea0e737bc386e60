"""The client against servers of its own, which the tests cut off, kill, fill and count connections on."""

import asyncio
import logging
from contextlib import aclosing

import numpy as np
import pytest

from tailrace import (
    AsyncClient,
    RedisAccessError,
    RedisFullError,
    Request,
    RequestGoneError,
    StreamMismatchError,
    WaitTimeoutError,
    WireLimits,
)
from tailrace.client import read
from tailrace.redis_io import connection, retry
from tailrace.redis_io.connection import connect
from tailrace.wire.results import encode_result
from tests.support.redis import Cluster, FaultyProxy, RedisServer, SentinelSet, eventually
from tests.support.scripted_output import KEYS, entries_of, tokens_in, write

TOKENS = [5, 6, 7, 8, 9]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def redis(server):
    async with aclosing(connect(server.url)) as redis:
        yield redis


@pytest.fixture
async def proxy(server):
    async with FaultyProxy(server) as proxy:
        yield proxy


@pytest.fixture
async def client(proxy):
    async with AsyncClient(proxy.url) as client:
        yield client


async def until_blocked(server):
    await eventually(lambda: server.call("INFO")["blocked_clients"])


async def test_5000_streams_share_a_few_connections(server, redis):
    async with AsyncClient(server.url) as client:
        ids = await client.submit_many(["Hi"] * 5000)
        results = asyncio.gather(*map(client.result, ids))
        await until_blocked(server)
        pipeline = redis.pipeline(transaction=False)
        for number, request_id in enumerate(ids):
            pipeline.xadd(KEYS.results(request_id), encode_result(entries_of([number])[0], as_json=False))
        await pipeline.execute()
        assert tokens_in(await results) == list(range(5000))
        ours = sum(entry["cmd"] != "client|list" for entry in await redis.client_list())
        assert 0 < ours <= read.MAX_READERS + retry.COMMAND_CONNECTIONS


async def test_a_new_stream_does_not_wait_for_another_reads_block(server, redis, monkeypatch):
    monkeypatch.setattr(read, "LONGEST_BLOCK_MS", 0)
    monkeypatch.setattr(connection, "SOCKET_TIMEOUT_SECONDS", None)
    async with AsyncClient(server.url) as client:
        idle = asyncio.create_task(client.generate("Hi"))
        for number in range(3):
            await until_blocked(server)
            await write(redis, f"r{number}", *entries_of(TOKENS))
            assert tokens_in([await asyncio.wait_for(client.result(f"r{number}"), 20)]) == TOKENS
        idle.cancel()
    (own_key,) = await redis.keys(KEYS.reader("*"))
    assert await redis.ttl(own_key) > 0


async def test_a_wait_longer_than_the_socket_timeout_keeps_its_connection(server, proxy, monkeypatch, caplog):
    assert connection.LONGEST_BLOCK_MS / 1000 <= connection.SOCKET_TIMEOUT_SECONDS / 2
    async with AsyncClient(f"{proxy.url}?socket_timeout=0.01") as client:
        monkeypatch.setattr(read, "LONGEST_BLOCK_MS", 100)
        waiting = asyncio.create_task(client.generate("Hi"))
        await eventually(
            lambda: server.call("INFO", "commandstats").get("cmdstat_xread", {}).get("calls", 0) > 2
        )
        assert not waiting.done()
        waiting.cancel()
    assert proxy.connections_opened <= 2
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_a_submit_whose_reply_is_lost_is_sent_again_with_the_same_bytes(client, proxy, redis):
    proxy.drop_reply_to(b"XADD")
    await client.submit("Hi")
    first, second = (fields for _, fields in await redis.xrange(KEYS.requests))
    assert first == second


async def test_a_submit_that_took_the_last_room_is_not_refused_for_a_lost_reply(proxy, redis):
    proxy.drop_reply_to(b"EVAL")
    async with AsyncClient(proxy.url, max_queue_length=1, full_queue_seconds=0) as client:
        await client.submit("Hi", id="r")
    assert proxy.replies_dropped == 1
    assert {fields[b"id"] for _, fields in await redis.xrange(KEYS.requests)} == {b"r"}


async def test_cuts_and_lost_replies_leave_no_gap_or_repeat(client, proxy, redis):
    tokens = list(range(12))
    stream = await client.stream("Hi")
    deltas = []
    for number, entry in enumerate(entries_of(tokens, *range(1, 12))):
        if number % 2:
            proxy.drop_reply_to(b"XREAD")
        proxy.cut()
        await write(redis, stream.id, entry)
        deltas.append(await anext(stream))
    assert tokens_in(deltas) == tokens
    assert proxy.replies_dropped >= 3


@pytest.mark.parametrize("regenerated", [TOKENS, [5, 6, 0, 8, 9]])
async def test_lost_entries_that_are_written_again_are_checked_and_skipped(client, proxy, redis, regenerated):
    await write(redis, "r", *entries_of(TOKENS, 1, 3)[:2])
    stream = client.follow("r")
    assert tokens_in([await anext(stream), await anext(stream)]) == TOKENS[:3]
    await redis.delete(KEYS.results("r"))
    # The other server's clock is behind, so these IDs are below those already read.
    await write(redis, "r", *entries_of(regenerated, 2, 4)[:2], entry_id="1-*")
    proxy.cut()
    if regenerated == TOKENS:
        assert tokens_in([await anext(stream)]) == [8]
    else:
        with pytest.raises(StreamMismatchError, match="differs from what was already delivered"):
            await anext(stream)


async def test_a_stream_survives_a_restart_that_keeps_the_data():
    with RedisServer("appendonly yes", "appendfsync always") as server:
        async with AsyncClient(server.url) as client, aclosing(connect(server.url)) as redis:
            first, last = entries_of(TOKENS, 2)
            stream = await client.stream("Hi")
            await write(redis, stream.id, first)
            assert await anext(stream) == first
            server.kill()
            submitting = asyncio.create_task(client.submit("During the outage"))
            await asyncio.to_thread(server.start)
            await submitting
            await write(redis, stream.id, last)
            assert [delta async for delta in stream] == [last]


async def test_a_request_lost_in_an_empty_restart_is_reported_even_behind_a_new_backlog(server, client):
    waiting = asyncio.create_task(client.generate("Hi"))
    await until_blocked(server)
    server.restart()
    await client.submit("Another")
    with pytest.raises(RequestGoneError, match="Redis lost it"):
        await waiting


async def test_an_outage_that_lasts_is_reported(server):
    async with AsyncClient(server.url, reconnect_seconds=0.1) as client:
        waiting = asyncio.create_task(client.generate("Hi"))
        await until_blocked(server)
        server.kill()
        with pytest.raises(RedisAccessError, match="cannot reach Redis"):
            await waiting


async def test_a_timeout_during_an_outage_blames_redis(server, client):
    request_id = await client.submit("Hi")
    server.kill()
    with pytest.raises(WaitTimeoutError, match="Redis is not answering"):
        await client.result(request_id, timeout=0)


async def test_a_cancelled_call_does_not_shift_the_next_reply(server, redis):
    blocked = asyncio.create_task(redis.xread({"stream": "$"}, block=0))
    await until_blocked(server)
    blocked.cancel()
    await asyncio.wait([blocked])
    server.call("XADD", "stream", "*", "late", "reply")
    assert await redis.echo("mine") == b"mine"


async def test_over_maxmemory_submit_says_so_and_cancel_and_reading_still_work(server, redis, client):
    await write(redis, "done", *entries_of(TOKENS))
    waiting = asyncio.create_task(client.generate("Hi", id="r"))
    await until_blocked(server)
    server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(RedisFullError, match="maxmemory") as caught:
        await client.submit("a secret prompt")
    assert "secret" not in str(caught.value)
    async with AsyncClient(server.url, max_queue_length=9) as limited:
        with pytest.raises(RedisFullError, match="maxmemory"):
            await limited.submit("Hi")
    await client.cancel("r")
    assert await redis.exists(KEYS.cancel("r"), KEYS.cancels) == 2
    assert tokens_in([await client.result("done")]) == TOKENS
    waiting.cancel()


async def test_the_blob_of_a_refused_request_is_removed(server, redis):
    await redis.set(KEYS.requests, "not a stream")
    async with AsyncClient(server.url, limits=WireLimits(max_entry_bytes=999)) as client:
        with pytest.raises(RedisAccessError, match="WRONGTYPE"):
            await client.submit(Request(prompt_embeds=np.zeros(999)))
    assert await redis.keys() == [KEYS.requests.encode()]


async def test_a_stream_survives_a_sentinel_failover_that_loses_its_last_entry():
    with SentinelSet() as servers:
        async with AsyncClient(servers.url) as client, aclosing(connect(servers.url)) as redis:
            stream = await client.stream("Hi")
            kept, lost, _ = entries_of(TOKENS, 1, 3)
            await write(redis, stream.id, kept)
            await eventually(lambda: servers.replica.call("EXISTS", KEYS.state(stream.id)))
            await asyncio.to_thread(servers.stop_replicating)
            await write(redis, stream.id, lost)
            deltas = [await anext(stream), await anext(stream)]
            await asyncio.to_thread(servers.fail_over)
            assert await redis.xlen(KEYS.results(stream.id)) == 1
            await write(redis, stream.id, *entries_of(TOKENS, 1, 2, 4)[1:])
            assert tokens_in(deltas + [delta async for delta in stream]) == TOKENS


async def test_a_stream_follows_its_slot_to_another_cluster_node():
    with Cluster() as cluster:
        async with AsyncClient(cluster.url) as client, aclosing(connect(cluster.url)) as redis:
            first, last = entries_of(TOKENS, 2)
            stream = await client.stream("Hi")
            await write(redis, stream.id, first)
            assert await anext(stream) == first
            await asyncio.to_thread(cluster.move_slot_of, KEYS.requests)
            await client.cancel(await client.submit("Another"))
            await write(redis, stream.id, last)
            assert [delta async for delta in stream] == [last]
        for node in cluster.nodes:
            async with AsyncClient(node.url) as client:
                try:
                    await client.submit("Hi")
                except RedisAccessError as error:
                    advice = str(error)
        assert "redis+cluster://" in advice


async def test_a_cancel_is_not_lost_wherever_in_a_call_it_arrives():
    async def poll(client):
        while True:
            await client.status()

    with RedisServer() as server:
        async with AsyncClient(server.url) as client:
            await client.status()
            for turns in range(60):  # of the event loop, so that one cancel meets the end of a write
                polling = asyncio.create_task(poll(client))
                for _ in range(turns):
                    await asyncio.sleep(0)
                polling.cancel()
                await asyncio.wait([polling], timeout=10)
                assert polling.cancelled(), f"lost after {turns} turns"
