"""A gateway serves a queue from its first call, also one that appeared after the last scan of Redis."""

from contextlib import aclosing

import pytest

from tailrace import AsyncClient, RequestError
from tailrace.gateway import queues as queues_module
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.queues import Queues
from tailrace.redis_io.keys import QueueKeys
from tailrace.routing.aliases import point_alias
from tailrace.routing.shards import ensure_shards
from tests.support.redis import FaultyProxy, RedisServer


@pytest.fixture
async def queues(redis_url, monkeypatch):
    """A gateway's queues, in an endless pause after a scan that found none."""
    monkeypatch.setattr(queues_module, "_PAUSE_AFTER_SCAN", float("inf"))
    async with aclosing(Queues(GatewayOptions(redis=redis_url))) as queues:
        assert await queues.model_names() == []
        yield queues


async def use(redis_url, queue):
    async with AsyncClient(redis_url, queue=queue) as client:
        await client.submit("a")


async def test_a_new_queue_or_alias_is_found_by_its_name(queues, redis_url):
    await use(redis_url, "new")
    await queues.link.call(point_alias, QueueKeys(queue="latest"), "new")
    for name in ("new", "latest"):
        assert (await queues.for_model(name)).keys.queue == name


async def test_the_default_queue_is_listed_without_being_named(queues, redis_url):
    await use(redis_url, "default")
    assert await queues.model_names() == ["default"]


async def test_a_later_shard_and_an_unknown_name_are_no_models(queues, redis_url):
    layout = await queues.link.call(ensure_shards, QueueKeys(queue="wide"), 2)
    await queues.link.execute("XADD", layout.shards[1].requests, "*", "a", "b")
    for name in (layout.shards[1].queue, "typo", "org/no {such} model"):
        with pytest.raises(RequestError, match="does not exist"):
            await queues.for_model(name)
    assert queues.known() == []
    assert (await queues.for_model("wide")).keys.queue == "wide"


async def test_a_queues_first_call_outlasts_a_cut_connection():
    with RedisServer() as server:
        async with (
            FaultyProxy(server) as proxy,
            aclosing(Queues(GatewayOptions(redis=proxy.url, queue=("default",)))) as queues,
        ):
            await queues.model_names()
            proxy.drop_reply_to(b"tailrace:{default}")
            await (await queues.for_model("default")).client.submit("a")
            assert proxy.replies_dropped == 1
            assert await queues.link.execute("XLEN", QueueKeys().requests) == 1
