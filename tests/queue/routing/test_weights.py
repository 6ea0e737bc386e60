from tailrace.redis_io.keys import QueueKeys
from tailrace.routing.routes import read_layout
from tailrace.routing.weights import read_weights


async def weights_by_shard(redis, queue):
    return [
        await read_weights(redis, shard)
        for shard in (await read_layout(redis, QueueKeys(queue=queue))).shards
    ]


async def test_new_shards_get_the_queues_weights(tailrace, redis):
    await tailrace("weight", "acme", "3")
    await tailrace("shards", "chat", "3")
    assert await weights_by_shard(redis, "chat") == [{"acme": 3}] * 3


async def test_weights_follow_an_alias_unless_the_new_queue_has_its_own(tailrace, redis):
    await tailrace("shards", "chat-v2", "2")
    await tailrace("weight", "acme", "3")
    await tailrace("weight", "other", "2")
    await tailrace("weight", "other", "5", "--queue", "chat-v2")
    await tailrace("alias", "chat", "chat-v2")
    assert await weights_by_shard(redis, "chat-v2") == [{"acme": 3, "other": 5}] * 2
