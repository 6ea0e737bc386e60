"""A closed connection frees a worker's requests. No lease lapses here, so nothing else can."""

import asyncio
import math
from contextlib import AsyncExitStack, aclosing

import pytest
from structlog.testing import capture_logs

from tailrace.consumer import presence
from tailrace.redis_io.connection import connect
from tailrace.redis_io.retry import end_tasks
from tests.support.consumers import BODY, ids, tokens
from tests.support.raw_queue import KEYS, RawQueue
from tests.support.redis import Cluster, FaultyProxy, RedisServer, SentinelSet, eventually


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(presence, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(presence, "GRACE_SECONDS", 0.02)
    monkeypatch.setattr(presence, "NEWCOMER_GRACE_SECONDS", 600)


async def add(url, *names):
    async with aclosing(connect(url)) as redis:
        await RawQueue(redis).add_many(names, BODY)


async def see_a_death(judge, make_holder, url):
    """Once `judge` has taken over from a worker that died just now, it has judged every earlier absence."""
    await add(url, "canary")
    async with make_holder("canary", url=url).watching() as canary:
        assert ids(await canary.take()) == ["canary"]
    return ids(await eventually(judge.take))


@pytest.mark.parametrize("topology", [RedisServer, SentinelSet, Cluster])
async def test_only_the_dead_workers_requests_are_taken_over(make_holder, topology):
    with topology() as servers:
        judge, dying, alive, older = (make_holder(name, url=servers.url) for name in "jdao")
        await add(servers.url, "a", "b", "alive", "older")
        async with judge.watching(), alive.watching():
            async with dying.watching():
                [old, _] = await dying.take(slots=2)
                await alive.take(slots=1)
                await older.take(slots=1)  # Like an earlier release, it never subscribes.
            claims = await eventually(judge.take)
        assert [(claim.id, claim.attempts) for claim in claims] == [("a", 2), ("b", 2)]
        assert await dying.append(old, tokens(0, 5)) == [(old, None)]


async def test_a_request_that_passed_to_a_worker_without_a_subscription_stays_there(
    queue, redis_url, make_holder, one, two
):
    await queue.add("r", BODY)
    async with one.watching():
        async with make_holder("dying").watching() as dying:
            await dying.lapse(*await dying.take())
            assert ids(await two.take()) == ["r"]
        assert await see_a_death(one, make_holder, redis_url) == ["canary"]


async def test_a_worker_that_dies_between_two_looks_is_noticed(queue, one, two, monkeypatch):
    may_look = asyncio.Event()
    look = one._presence._look

    async def look_when_allowed():
        await may_look.wait()
        return await look()

    await queue.add("r", BODY)
    async with one.watching():
        monkeypatch.setattr(one._presence, "_look", look_when_allowed)
        async with two.watching():
            await two.take()
        may_look.set()
        assert ids(await eventually(one.take)) == ["r"]


async def test_a_worker_that_starts_after_the_death_takes_over_too(queue, one, two, make_holder, monkeypatch):
    monkeypatch.setattr(presence, "NEWCOMER_GRACE_SECONDS", 0.05)
    await queue.add_many(["older", "r"], BODY)
    await make_holder("older").take(slots=1)
    async with one.watching():
        await one.take()
    async with two.watching():
        assert ids(await eventually(two.take)) == ["r"]


@pytest.mark.parametrize("trouble", ["restart", "failover", "every connection is cut"])
async def test_trouble_with_redis_takes_no_worker_for_dead_however_late_it_returns(make_holder, trouble):
    durable = RedisServer("appendonly yes", "appendfsync always")
    with SentinelSet() if trouble == "failover" else durable as servers:
        server = servers.master if trouble == "failover" else servers
        await add(servers.url, "r")
        async with FaultyProxy(server) as proxy, AsyncExitStack() as stack:
            judge = await stack.enter_async_context(make_holder("judge", url=servers.url).watching())
            late = await stack.enter_async_context(make_holder("late", url=proxy.url).watching())
            await late.take()
            await eventually(lambda: late._instance in judge._presence._dead_at)
            proxy.refusing = True
            if trouble == "failover":
                await eventually(lambda: servers.replica.call("ZCARD", KEYS.leases))
                servers.fail_over()
            elif trouble == "restart":
                server.restart()
            else:
                server.call("CLIENT", "KILL", "TYPE", "pubsub")
            await eventually(lambda: judge._presence._num_subscriptions > 1 and judge._presence.is_subscribed)
            assert await see_a_death(judge, make_holder, servers.url) == ["canary"]


async def test_a_worker_whose_connection_is_cut_subscribes_again_and_keeps_its_requests(
    make_holder, monkeypatch
):
    with RedisServer() as server:
        await add(server.url, "r")
        async with FaultyProxy(server) as proxy:
            judge, cut = make_holder("judge", url=server.url), make_holder("cut", url=proxy.url)
            async with judge.watching():
                async with cut.watching():
                    await cut.take()
                    with monkeypatch.context() as patient:
                        patient.setattr(presence, "GRACE_SECONDS", 600)
                        proxy.refusing = True
                        proxy.cut()
                        await eventually(
                            lambda: judge._presence._dead_at.get(cut._instance, math.inf) < math.inf
                        )
                    proxy.refusing = False
                    await eventually(lambda: cut._presence.is_subscribed)
                    assert await see_a_death(judge, make_holder, server.url) == ["canary"]
                assert ids(await eventually(judge.take)) == ["r"]


async def test_workers_follow_a_slot_that_moves(make_holder):
    with Cluster() as cluster:
        judge, dying = make_holder("judge", url=cluster.url), make_holder("dying", url=cluster.url)
        await add(cluster.url, "r")
        async with judge.watching():
            async with dying.watching():
                await dying.take()
                cluster.move_slot_of(KEYS.requests)
                await eventually(lambda: all(c._presence._num_subscriptions > 1 for c in (judge, dying)))
                await eventually(lambda: dying._instance in judge._presence._dead_at)
                assert await judge.take() == []
            assert ids(await eventually(judge.take)) == ["r"]


@pytest.mark.parametrize("lacking", ["resetchannels", "-ssubscribe", "-spublish", "-pubsub"])
async def test_a_worker_without_the_rights_says_so_and_is_left_to_its_lease(make_holder, lacking):
    with RedisServer() as server, capture_logs() as lines:
        server.call("ACL", "SETUSER", "plain", "on", ">word", "~*", "&*", "+@all", lacking)
        plain = make_holder("plain", url=server.url.replace("//", "//plain:word@"))
        await add(server.url, "r")
        async with make_holder("judge", url=server.url).watching() as judge:
            watching = asyncio.create_task(plain.watch_workers())
            await eventually(lambda: lines)
            assert ids(await plain.take()) == ["r"]
            await end_tasks(watching)
            assert await see_a_death(judge, make_holder, server.url) == ["canary"]
        assert lines[0]["event"] == "takeovers wait for the lease"
        assert "+ssubscribe +spublish +pubsub|shardchannels &tailrace:{default}:*" in lines[0]["reason"]
        assert server.call("ACL", "LOG") == []
