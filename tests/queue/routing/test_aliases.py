"""Aliases, with consumers that the tests drive call by call."""

import asyncio
import json
from contextlib import aclosing

import pytest

from tailrace import RequestError, RequestFailedError, TailraceError
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace.routing.aliases import point_alias
from tailrace.routing.routes import REMEMBERED_SECONDS, logical_names, read_route
from tests.support.raw_queue import RawQueue
from tests.support.redis import RedisServer, eventually
from tests.support.shards import CHAT


@pytest.fixture(autouse=True)
def short_freshness(monkeypatch):
    for module in ("client.submit", "routing.router", "routing.aliases"):
        monkeypatch.setattr(f"tailrace.{module}.FRESH_SECONDS", 0.02)


@pytest.mark.parametrize(("old_name", "shards"), [("chat", 1), ("v1", 3)])
async def test_requests_from_before_a_switch_are_resent_cancelled_and_read(
    make_client, make_holder, redis, tailrace, old_name, shards
):
    old, new = await make_holder(old_name, shards), await make_holder("v2", 2)
    await point_alias(redis, CHAT, old_name)
    first, client = make_client(), make_client()
    await first.submit("Hi", id="running")
    (running,) = await old.take()
    await first.submit_many(["Hi"] * 42, ids=[*map(str, range(40)), "unseen", "unwanted"])
    await point_alias(redis, CHAT, "v2")

    await client.submit_many(["Hi"] * 3, ids=["running", "unseen", "fresh"])
    await client.cancel("unwanted")
    await first.submit("Hi", id="after")
    assert {claim.id for claim in await new.take()} == {"fresh", "after"}
    assert "running on one" in await tailrace("inspect", "running")
    claims = await old.take()
    assert len(claims) == 42
    for claim in (running, *claims):
        await old.finish(claim)
    reader = make_client()
    assert (await reader.result("unseen", timeout=30)).finished
    with pytest.raises(RequestFailedError, match="cancelled"):
        await reader.result("unwanted", timeout=30)


@pytest.mark.parametrize("max_queue_length", [None, 9])
async def test_a_resend_needs_no_worker_of_the_old_queue(make_client, make_holder, redis, max_queue_length):
    old, client = await make_holder(), make_client(max_queue_length=max_queue_length)
    await client.submit("Hi", id="r")
    await old.finish(*await old.take())
    await point_alias(redis, CHAT, "v2")
    assert (await client.generate("Hi", id="r", notify="n", timeout=30)).finished
    with pytest.raises(RequestError, match="conflict"):
        await client.submit("Another", id="r", notify="n")
    assert await RawQueue(redis, CHAT).notices("n") == [("r", "finished"), ("r", "conflict")]
    assert (await client.status()).waiting == 0

    await redis.unlink(CHAT.state("r"), CHAT.results("r"))  # as when they expire
    await client.submit("Hi", id="r")
    assert await redis.xlen(QueueKeys(queue="v2").requests) == 1


async def test_a_producer_that_waits_for_room_follows_the_switch(make_client, redis):
    client = make_client(max_queue_length=1)
    waiting = asyncio.create_task(client.submit_many(["Hi"] * 2))
    await eventually(lambda: redis.xlen(CHAT.requests))
    await point_alias(redis, CHAT, "v2")
    await asyncio.wait_for(waiting, 30)
    assert [await redis.xlen(keys.requests) for keys in (CHAT, QueueKeys(queue="v2"))] == [1, 1]


async def test_the_new_queue_is_known_before_it_is_used_and_a_rival_change_is_refused(redis, monkeypatch):
    seen = []

    async def look(seconds):
        seen.append([queue.name for queue in (await read_route(redis, CHAT)).queues])
        if len(seen) == 3:
            await redis.hset(CHAT.route, "alias", '{"target":"rival"}')

    monkeypatch.setattr("tailrace.routing.aliases.sleep", look)
    await point_alias(redis, CHAT, "v2")
    assert seen == [["chat", "v2"], ["v2", "chat"]]
    with pytest.raises(TailraceError, match="another command changed"):
        await point_alias(redis, CHAT, "v3")


async def test_an_earlier_queue_is_forgotten_after_a_week(redis):
    now, _ = await redis.time()
    others = {"old": now - REMEMBERED_SECONDS - 60, "recent": now - REMEMBERED_SECONDS + 600}
    await redis.hset(CHAT.route, "alias", json.dumps({"target": "v3", "others": others}))
    assert [queue.name for queue in (await read_route(redis, CHAT)).queues] == ["v3", "recent"]


async def test_the_commands(tailrace, make_holder, make_client):
    assert await tailrace("alias", "list") == "no aliases"
    assert await tailrace("alias", "chat", "v1") == (
        "chat -> v1\ntailrace: 'v1' has no live worker, so its requests wait"
    )
    id = await tailrace("submit", "Hi")
    assert "itself an alias" in await tailrace("alias", "other", "chat")
    assert "queue name" in await tailrace("alias", "chat", "a{b")
    old = await make_holder("v1")
    (claim,) = await old.take()

    switching = asyncio.create_task(tailrace("alias", "chat", "v2", "--drain"))
    client = make_client()

    async def has_switched():
        return (await client._submitter.router.route()).queues[0].name == "v2"

    await eventually(has_switched)
    assert not (await asyncio.wait([switching], timeout=0.3))[0]
    await old.finish(claim)
    assert (await switching).startswith("chat -> v2")
    assert await tailrace("alias", "show", "chat") == (
        "chat -> v2: 0 waiting, 0 running, 0 worker(s)\nearlier v1: 0 waiting, 0 running, 0 worker(s)"
    )
    assert json.loads(await tailrace("alias", "list", "--json")) == {"chat": "v2"}
    assert (await tailrace("status")).startswith("queue chat -> v2: 0 waiting")
    assert "chat -> v2" in await tailrace("top")

    assert await tailrace("alias", "remove", "chat") == "chat is no alias"
    assert "is not an alias" in await tailrace("alias", "remove", "chat")
    assert await tailrace("alias", "list") == "no aliases"
    assert json.loads(await tailrace("result", id, "--json"))["finished"]


async def test_going_back_to_a_queue_whose_workers_have_gone_warns(tailrace, redis):
    await redis.xgroup_create(CHAT.requests, "workers", mkstream=True)  # as they leave it
    await point_alias(redis, CHAT, "v2")
    assert "'chat' has no live worker" in await tailrace("alias", "remove", "chat")


async def test_the_shards_of_an_alias_are_its_queues(tailrace, redis):
    names = await tailrace("shards", "v2", "3")
    await point_alias(redis, CHAT, "v2")
    assert await tailrace("shards", "chat") == names
    assert "is an alias: name its queue, 'v2'" in await tailrace("shards", "chat", "2")
    assert not await redis.hexists(CHAT.route, "shards")


async def test_a_damaged_alias_hides_no_other_name(redis):
    await point_alias(redis, CHAT, "v2")
    await redis.hset(QueueKeys(queue="later").route, "alias", '{"v":2}')
    assert await logical_names(redis, CHAT.namespace) == ["chat", "later"]


@pytest.mark.parametrize(("targets", "round_trips"), [((), 1), (("v1", "v2", "v3"), 2)])
async def test_a_route_is_read_in_few_round_trips(targets, round_trips):
    with RedisServer() as server:
        async with aclosing(connect(server.url)) as redis:
            for target in targets:
                await point_alias(redis, CHAT, target)
            before = (await redis.info("stats"))["total_reads_processed"]
            assert len((await read_route(redis, CHAT)).queues) == 1 + len(targets)
            assert (await redis.info("stats"))["total_reads_processed"] - before - 1 == round_trips


async def test_an_alias_moves_with_its_weights_over_maxmemory():
    with RedisServer() as server:
        server.call("HSET", CHAT.weights, "ada", "2.0")
        server.call("CONFIG", "SET", "maxmemory", "1")
        async with aclosing(connect(server.url)) as redis:
            await point_alias(redis, CHAT, "v2")
            assert await redis.hgetall(QueueKeys(queue="v2").weights) == {b"ada": b"2.0"}
