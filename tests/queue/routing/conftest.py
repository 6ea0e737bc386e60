import asyncio
from contextlib import AsyncExitStack, aclosing
from functools import partial

import pytest

from tailrace import AsyncClient
from tailrace.cli import main
from tailrace.consumer import QueuePolicy, open_consumer
from tailrace.control.status import WorkerInfo
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.requests import WireLimits
from tests.support.consumers import Holder
from tests.support.redis import Cluster


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def redis_url(cluster):
    """These tests run on a Cluster, which refuses any command that spans two shards."""
    cluster.empty()
    return cluster.url


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def redis(redis_url):
    async with aclosing(connect(redis_url)) as redis:
        yield redis


@pytest.fixture
def make_client(redis_url, stack):
    return lambda **options: stack.push_async_exit(AsyncClient(redis_url, **{"queue": "chat"} | options))


@pytest.fixture
def make_holder(redis_url, stack, monkeypatch):
    async def make(queue="chat", shards=None, chosen=(), url=redis_url, patience=60, **policy):
        """By default no pause of the test's process makes a shard late, or a lease lapse."""
        policy = QueuePolicy(**{"lease_seconds": 600} | policy)
        monkeypatch.setattr("tailrace.consumer.shards.PATIENCE_IN_LEASES", patience / policy.lease_seconds)
        holder = await open_consumer(url, QueueKeys(queue=queue), policy, WireLimits(), shards, chosen)
        stack.push_async_callback(holder.close)
        holder.info = WorkerInfo(name="one", model="model", revision="1")
        for method in (Holder.take, Holder.finish, Holder.append):
            setattr(holder, method.__name__, partial(method, holder))
        return holder

    return make


@pytest.fixture
def tailrace(redis_url, capsys, monkeypatch):
    """What a command prints, after its exit status if that is not 0."""
    monkeypatch.setenv("TAILRACE_REDIS", redis_url)
    monkeypatch.setenv("TAILRACE_QUEUE", "chat")

    def call(arguments):
        with pytest.raises(SystemExit) as exit:
            main(arguments)
        return exit.value.code

    async def run(*arguments):
        status = await asyncio.to_thread(call, arguments)
        return ((f"{status} " if status else "") + "".join(capsys.readouterr())).strip()

    return run
