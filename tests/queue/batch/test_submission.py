from contextlib import aclosing

from tailrace.batch.submission import BatchQueue, Status
from tailrace.redis_io.retry import Link
from tests.support.raw_queue import KEYS


async def test_a_request_that_is_queued_again_is_not_freed(redis_url, redis_client):
    """So it is after a failover has taken back the end that the batch has read."""
    ids = ["waiting", "running", "unindexed", "finished", "lost"]
    for id in ids:
        entry_id = await redis_client.xadd(KEYS.requests, {"id": id}) if id != "lost" else "1-1"
        await redis_client.hset(KEYS.batch("run"), id, entry_id)
        if id not in ("unindexed", "lost"):
            await redis_client.hset(KEYS.state(id), "status", id)
            await redis_client.xadd(KEYS.results(id), {"body": ""})

    async with aclosing(BatchQueue(Link(redis_url, KEYS, 60), "run", 60)) as queue:
        await queue.unfreed_ids()
        assert await queue.free(ids) == ids[:3]
        assert sorted(await queue.unfreed_ids()) == sorted(ids[:3])
        assert await queue.look_up(ids[:3]) == dict.fromkeys(ids[:3], Status.QUEUED)
    assert [await redis_client.exists(KEYS.state(id), KEYS.results(id)) for id in ids] == [2, 2, 0, 0, 0]
