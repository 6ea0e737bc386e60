import asyncio
from contextlib import aclosing
from unittest import mock

import pytest
from redis.crc import key_slot
from structlog.testing import capture_logs

from tailrace.consumer import Commit
from tailrace.redis_io import retry
from tailrace.redis_io.connection import connect
from tailrace.wire.errors import TailraceError
from tests.support.consumers import BODY, tokens
from tests.support.raw_queue import KEYS, RawQueue, joined
from tests.support.redis import Cluster, FaultyProxy, RedisServer, SentinelSet, eventually


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def queue(server):
    async with aclosing(connect(server.url)) as redis:
        yield RawQueue(redis)


async def test_lost_replies_strand_no_claim_and_double_no_entry(server, queue, make_holder):
    async with FaultyProxy(server) as proxy:
        one = make_holder(url=proxy.url)
        await one.check()
        await one.take()
        await queue.add_many("abc", BODY, notify="batch")
        proxy.drop_reply_to(b"EVALSHA")
        claims = await one.take(slots=2)
        assert [(claim.id, claim.attempts) for claim in claims] == [("a", 1), ("b", 1)]
        assert (await queue.state("c"))["status"] == "waiting"

        for offset in range(2):
            proxy.drop_reply_to(b"EVALSHA")
            assert await one.append(claims[0], tokens(offset, 5)) == []
        assert await queue.redis.llen(KEYS.progress("a")) == 2
        proxy.drop_reply_to(b"EVALSHA")
        await one.finish(claims[0])
        proxy.drop_reply_to(b"EVALSHA")
        await one.commit([Commit(claims[1], "hand_back", tokens(0, 6), b"progress")])
        assert proxy.replies_dropped == 5
    assert joined(await queue.finished("a"), "token_ids") == [5, 5]
    assert joined(await queue.entries("b"), "token_ids") == [6]
    assert await queue.notices("batch") == [("a", "finished")]


async def test_an_idle_wait_ends_before_the_socket_times_out_and_logs_nothing(server, make_holder):
    one = make_holder(url=f"{server.url}?socket_timeout=0.2")
    await one.take()
    with capture_logs() as lines:
        assert not await one.wait_for_event()
    assert lines == []


@pytest.mark.parametrize("event", ["request", "hand_back", "cancel"])
async def test_an_idle_worker_is_woken(server, queue, make_holder, monkeypatch, event):
    monkeypatch.setattr("tailrace.consumer.consumer.LONGEST_BLOCK_MS", 0)
    one, idle = make_holder(url=server.url), make_holder("idle", url=server.url)
    await queue.add("held", BODY)
    [claim] = await one.take()
    await idle.take()
    waiting = asyncio.create_task(idle.wait_for_event())
    await eventually(lambda: server.call("INFO")["blocked_clients"] == 1)
    if event == "hand_back":
        await one.commit([Commit(claim, "hand_back")])
    else:
        await (queue.add("new", BODY) if event == "request" else queue.cancel("held"))
    assert await asyncio.wait_for(waiting, 30) == (event == "cancel")


@pytest.mark.parametrize("options", ["protocol=2", "protocol=3", "decode_responses=true"])
async def test_replies_are_read_alike_whatever_the_url_asks(server, queue, make_holder, options):
    one = make_holder(url=f"{server.url}?{options}")
    await queue.add("r", {"prompt": "x" * 100_000})
    await one.wait_for_event()
    await one.finish(*await one.take())
    assert await queue.finished("r") == [{"finished": True}]


async def test_a_server_that_restarts_empty_is_served_again(server, queue, make_holder):
    one = make_holder(url=server.url)
    await queue.add("gone", BODY)
    [gone] = await one.take()
    server.restart()
    await queue.redis.connection_pool.disconnect()
    assert await one.append(gone, tokens(0, 5)) == [(gone, None)]
    assert server.call("DBSIZE") == 0
    await queue.add("new", BODY)
    await one.finish(*await one.take())
    assert await queue.finished("new") == [{"finished": True}]


async def test_a_backlog_that_fills_memory_still_drains(server, queue, make_holder):
    await queue.add_many([f"r{n}" for n in range(20)] + ["r0", "bad id"], BODY, notify="batch")
    server.call("CONFIG", "SET", "maxmemory", 1)
    one = make_holder(url=server.url)
    await one.check(one.info)
    await one.announce(one.info)
    for claim in await one.take():
        await one.append(claim, tokens(0, 5))
        await one.finish(claim)
    assert await queue.redis.xlen(KEYS.requests) == 0
    assert joined(await queue.finished("r19"), "token_ids") == [5]


async def test_a_cluster_is_refused_if_any_of_its_primaries_can_evict(make_holder):
    with Cluster() as cluster:
        one = make_holder(url=cluster.url)
        await one.refuse_eviction()
        for node in cluster.nodes:
            node.call("CONFIG", "SET", "maxmemory-policy", "volatile-ttl", "maxmemory", "1gb")
            with pytest.raises(TailraceError, match="has maxmemory-policy volatile-ttl"):
                await one.refuse_eviction()
            node.call("CONFIG", "SET", "maxmemory-policy", "noeviction")


@pytest.mark.parametrize("action", ["append", "keep"])
async def test_a_promoted_replica_that_lacks_the_last_commit_resumes_from_what_it_has(make_holder, action):
    with SentinelSet() as servers:
        one = make_holder(url=servers.url)
        async with aclosing(connect(servers.master.url)) as redis:
            await RawQueue(redis).add("r", BODY)
        [claim] = await one.take()
        await one.append(claim, tokens(0, 5), b"kept")
        await eventually(lambda: servers.replica.call("LLEN", KEYS.progress("r")) == 1)
        await asyncio.to_thread(servers.stop_replicating)
        await one.append(claim, tokens(1, 6), b"lost")
        servers.fail_over()

        assert await one.commit([Commit(claim, action, tokens(2, 7), b"after a gap")]) == [(claim, None)]
        [again] = await one.take()
        assert (again.attempts, (await one.load(again)).progress) == (1, [b"kept"])
        await one.append(again, tokens(1, 6, 7))
        async with aclosing(connect(servers.url)) as redis:
            assert joined(await RawQueue(redis).entries("r"), "token_ids") == [5, 6, 7]


async def test_nothing_is_half_written_while_a_cluster_slot_migrates(make_holder):
    with Cluster() as cluster:
        async with aclosing(connect(cluster.url)) as redis:
            queue, one = RawQueue(redis), make_holder(url=cluster.url)
            await queue.add_many("abc", BODY)
            claims = await one.take(slots=2)
            await one.commit([Commit(claim, "append", tokens(0, 5), b"first") for claim in claims])

            slot = key_slot(KEYS.requests.encode())
            source = cluster.nodes[slot * 3 // 16384]
            target = next(node for node in cluster.nodes if node is not source)
            source_id, target_id = source.call("CLUSTER", "MYID"), target.call("CLUSTER", "MYID")
            target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
            source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
            move = ("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS")
            source.call(*move, KEYS.results("b"), KEYS.state("c"))

            committing = asyncio.create_task(
                one.commit([Commit(claim, "append", tokens(1, 6), b"second") for claim in claims])
            )
            claiming = asyncio.create_task(one.take())
            await eventually(
                lambda: source.call("INFO", "errorstats").get("errorstat_TRYAGAIN", {}).get("count", 0) > 3
            )
            assert source.call("XLEN", KEYS.results("a")) == 1

            source.call(*move, *source.call("CLUSTER", "GETKEYSINSLOT", slot, 1000))
            for node in [target, *cluster.nodes]:
                node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
            assert await committing == [], [
                (node.call("KEYS", "*"), await queue.state("a")) for node in cluster.nodes
            ]
            assert [claim.id for claim in await claiming] == ["c"]
            for name in "ab":
                assert joined(await queue.entries(name), "token_ids") == [5, 6]


@pytest.mark.parametrize("turns", range(1, 9))
async def test_a_call_cancelled_at_any_moment_stops_and_shifts_no_reply(server, queue, make_holder, turns):
    one = make_holder(url=server.url)
    await queue.add("r", {"prompt": "x" * 100_000})
    [claim] = await one.take()

    async def load_forever():
        while True:
            claim.fields = {}
            await one.load(claim)

    loading = asyncio.create_task(load_forever())
    for _ in range(turns):
        await asyncio.sleep(0)
    loading.cancel()
    await eventually(loading.cancelled, seconds=10)
    assert await one.append(claim, tokens(0, 5)) == []


async def test_pauses_grow_to_a_second_and_an_outage_is_logged_once(monkeypatch):
    pauses = []

    async def note(seconds):
        pauses.append(seconds)

    async def call():
        if len(pauses) < 20:
            raise ConnectionRefusedError
        return "reply"

    monkeypatch.setattr(retry, "asyncio", mock.Mock(wraps=asyncio, sleep=note))
    with capture_logs() as lines:
        assert await retry.Retrying("redis://127.0.0.1:1")(call) == "reply"
    assert pauses[0] <= 0.02
    assert all(0.5 <= pause <= 1 for pause in pauses[6:])
    assert [line["event"] for line in lines] == ["redis call failed; retrying", "redis answers again"]
