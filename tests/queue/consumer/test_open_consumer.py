import pytest

from tailrace.consumer import Consumer, QueuePolicy, open_consumer
from tailrace.consumer.shards import ShardedConsumer
from tailrace.control.status import live_workers
from tailrace.wire.requests import WireLimits
from tests.support.consumers import BODY, ids
from tests.support.raw_queue import KEYS


@pytest.mark.parametrize(("shards", "kind"), [(None, Consumer), (1, Consumer), (2, ShardedConsumer)])
async def test_only_a_sharded_queue_gets_the_sharded_consumer(redis_url, redis_client, shards, kind):
    consumer = await open_consumer(redis_url, KEYS, QueuePolicy(), WireLimits(), shards)
    await consumer.close()
    assert type(consumer) is kind


async def test_a_route_key_of_the_wrong_type_does_not_stop_the_heartbeat(queue, one):
    await queue.redis.set(KEYS.route, "not a hash")
    await one.announce(one.info)
    assert [worker.name for worker in await live_workers(queue.redis, KEYS)] == ["one"]


async def test_a_limit_beyond_64_bits_reaches_the_scripts(queue, make_holder):
    one = make_holder(limits=WireLimits(max_entry_bytes=10**30))
    await queue.add("r", BODY)
    assert ids(await one.take()) == ["r"]
