"""The rights that docs/security.md lists are enough, and a worker needs each of its own."""

import asyncio
import re
from contextlib import aclosing

import pytest

from tailrace import AsyncClient, RequestFailedError
from tailrace.cli.top import top
from tailrace.consumer import Consumer, QueuePolicy
from tailrace.consumer.dead_letters import retry_dead
from tailrace.consumer.inspection import locate, read_dead
from tailrace.redis_io.connection import connect
from tailrace.routing.routes import read_route
from tailrace.wire.errors import RedisAccessError, RequestError
from tailrace.wire.requests import WireLimits
from tests.support.consumers import Holder
from tests.support.gateway import GatewayProcess
from tests.support.raw_queue import KEYS, RawQueue, token_request
from tests.support.redis import Cluster, RedisServer, eventually
from tests.support.scraping import scrape
from tests.support.stand_in import expected_tokens
from tests.support.workers import ENDLESS, REPOSITORY


def documented_rules(user):
    manual = (REPOSITORY / "docs/security.md").read_text()
    return re.search(rf"ACL SETUSER {user} ([^`]*)", manual)[1].split()


def documented_additions(purpose):
    manual = (REPOSITORY / "docs/security.md").read_text()
    return re.search(rf"^\| {purpose}.* \| `(\+.*)` \|$", manual, re.MULTILINE)[1].replace("\\", "").split()


def url_for(server, user, rules):
    server.call("ACL", "SETUSER", user, "reset", *rules)
    return f"redis://{user}:PASSWORD@127.0.0.1:{server.port}"


async def test_the_documented_rights_are_enough(start_worker):
    with RedisServer() as server:
        producer_url, worker_url = (
            url_for(server, user, documented_rules(user)) for user in ("producer", "worker")
        )
        worker = await start_worker(url=worker_url).ready()
        async with AsyncClient(producer_url) as client, aclosing(connect(server.url)) as redis:
            queue = RawQueue(redis)
            await redis.set(KEYS.blob("blob", 1), b"bytes", ex=60)
            await queue.add("blob", token_request([5], 2), aux1_ref="")
            await queue.add("no id", {})
            for _ in range(2):
                result = await client.generate(token_request([5], 9), id="twice", notify="batch", timeout=60)
                assert result.outputs[0].token_ids == expected_tokens([5], 9)

            await client.submit(token_request([6] * 20_000, ENDLESS), id="resumed")
            await queue.started("resumed")
            await redis.hset(KEYS.state("resumed"), "commit", -1)  # as if a failover had lost commits
            await eventually(lambda: worker.logged("resuming"))
            await client.cancel("resumed")
            with pytest.raises(RequestFailedError, match="cancelled"):
                await client.result("resumed", timeout=60)
            await queue.emptied()
            assert (await client.status()).dead == 1
            assert scrape(worker.url)["queue_dead_entries 0"] == 1
            assert (await client.call("pause", timeout=60))[0].result.paused

        refused = {entry[entry.index(b"object") + 1] for entry in server.call("ACL", "LOG", 100)}
        assert refused <= {b"client|setinfo"}


async def test_a_producer_can_be_kept_from_calling_workers(start_worker):
    manual = (REPOSITORY / "docs/security.md").read_text()
    patterns = re.search(r"keep a producer from calling[^`]*`([^`]*)`", manual)[1].split()
    with RedisServer() as server:
        url = url_for(server, "producer", [*documented_rules("producer"), "resetkeys", *patterns])
        await start_worker(url=server.url).ready()
        async with AsyncClient(url) as client:
            await client.generate(token_request([5], 2), id="r", timeout=60)
            await client.cancel("r")
            with pytest.raises(RedisAccessError, match="refused access"):
                await client.call("drain")


async def test_a_worker_that_lacks_any_one_right_says_so_and_does_not_start():
    rules = documented_rules("worker")
    with RedisServer() as server:
        for lacking in (rule for rule in rules if rule.startswith("+")):
            server.call("SCRIPT", "FLUSH")
            url = url_for(server, "worker", [rule for rule in rules if rule != lacking])
            consumer = Consumer(url, KEYS, QueuePolicy(), WireLimits())
            with pytest.raises(RedisAccessError, match="(?i)" + lacking[1:].partition("|")[0]):
                await consumer.check()
            await consumer.close()


async def test_the_documented_additions_are_enough_to_inspect_and_retry_on_a_cluster():
    rules = {
        "worker": documented_rules("worker"),
        "operator": documented_rules("producer") + documented_additions("`tailrace inspect`"),
    }
    with Cluster() as cluster:
        for node in cluster.nodes:
            for user in rules:
                node.call("ACL", "SETUSER", user, *rules[user], *documented_additions("A Cluster"))
        worker_url, operator_url = (cluster.url.replace("//", f"//{user}:PASSWORD@") for user in rules)
        worker = Holder(worker_url)
        async with aclosing(connect(operator_url)) as redis:
            await redis.set(KEYS.blob("r", 1), b"bytes", ex=60)
            await RawQueue(redis).add("r", {"prompt": "x"}, aux1_ref="")
            assert (await locate(redis, KEYS, "r")).status == "waiting"
            await worker.take(slots=0)
            assert (await locate(redis, KEYS, "r")).status == "waiting"
            [claim] = await worker.take()
            assert (await locate(redis, KEYS, "r")).status == "running"
            claim.terminal_error = RequestError("failed", "a reason")
            await worker.finish(claim)
            [letter] = [letter for letter in await read_dead(redis, KEYS) if letter.id == "r"]
            await retry_dead(redis, KEYS, letter, "again", await read_route(redis, KEYS))
            assert [claim.id for claim in await worker.take()] == ["again"]
        await worker.close()


async def test_the_documented_rights_are_enough_for_the_oldest_wait_and_for_top(capsys):
    with RedisServer() as server:
        worker = Holder(url_for(server, "worker", documented_rules("worker")))
        url = url_for(server, "top", documented_rules("producer") + documented_additions("`tailrace top`"))
        server.call("XADD", KEYS.requests, "1-0", "json", "{}")
        for _ in ("before it is indexed", "and after"):
            assert (await worker.depths())[0].oldest_wait_seconds > 10**9
            await asyncio.to_thread(top, redis=url)
            assert re.search(r"^default +1 +\d+\.\dh ", capsys.readouterr().out, re.MULTILINE)
            await worker.take(slots=0)
        await worker.close()


async def test_workers_and_gateways_refuse_a_managed_redis_that_evicts(start_worker):
    advice = "has maxmemory-policy volatile-lru, so it would evict requests"
    with RedisServer("maxmemory 1gb", "maxmemory-policy volatile-lru", 'rename-command CONFIG ""') as server:
        worker = start_worker(url=url_for(server, "worker", documented_rules("worker")))
        url = url_for(server, "gateway", documented_rules("producer") + documented_additions("A gateway"))
        with GatewayProcess(url) as gateway:
            await eventually(lambda: gateway.process.poll() is not None or gateway.logged("ready"), 60)
            assert (gateway.process.poll(), advice in gateway.log_text) == (1, True)
        assert (await worker.exited(), advice in worker.log_text) == (1, True)
