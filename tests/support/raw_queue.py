"""A producer and reader that uses plain Redis commands, as a program in another language would."""

import json

import msgspec
import pytest

from tailrace.redis_io.keys import QueueKeys
from tests.support.redis import eventually

KEYS = QueueKeys()


def token_request(prompt, max_tokens, **sampling):
    sampling = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0} | sampling
    return {"prompt_token_ids": prompt, "sampling": sampling}


def joined(entries, field, index=0):
    """One output's `token_ids` or `text` over all entries, after checking that none has a gap or a repeat."""
    token_ids, text = [], ""
    for entry in entries:
        for output in entry.get("outputs", []):
            if output.get("index", 0) == index:
                assert output.get("offset", 0) == len(token_ids)
                assert output.get("text_offset", 0) == len(text.encode())
                token_ids += output.get("token_ids", [])
                text += output.get("text", "")
    return {"token_ids": token_ids, "text": text}[field]


class RawQueue:
    def __init__(self, redis, keys=KEYS):
        self.redis = redis
        self.keys = keys

    async def add(self, request_id, body=None, **fields):
        """Returns the entry's stream ID. A `body` that is not bytes is sent as msgpack."""
        if body is not None:
            fields["body"] = body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
        if request_id is not None:
            fields["id"] = request_id
        return (await self.redis.xadd(self.keys.requests, fields)).decode()

    async def add_many(self, request_ids, body, **fields):
        async with self.redis.pipeline(transaction=False) as pipeline:
            for request_id in request_ids:
                pipeline.xadd(
                    self.keys.requests, {"id": request_id, "body": msgspec.msgpack.encode(body), **fields}
                )
            await pipeline.execute()

    async def cancel(self, request_id):
        await self.redis.set(self.keys.cancel(request_id), 1, ex=600)
        await self.redis.xadd(self.keys.cancels, {"id": request_id})

    async def lapse_all(self):
        """Expire every lease at once, so that a test need not wait."""
        for ticket in await self.redis.zrange(self.keys.leases, 0, -1):
            await self.redis.zadd(self.keys.leases, {ticket: 0}, xx=True)

    async def entries(self, request_id):
        return [
            json.loads(fields[b"json"]) if b"json" in fields else msgspec.msgpack.decode(fields[b"body"])
            for _, fields in await self.redis.xrange(self.keys.results(request_id))
        ]

    async def has_progress(self, request_id):
        return await self.redis.exists(self.keys.progress(request_id))

    async def started(self, request_id):
        await eventually(lambda: self.redis.exists(self.keys.results(request_id)))

    async def finished(self, request_id):
        """Wait for the request to end. Returns its entries, of which just the last says so."""

        async def has_ended():
            return await self.redis.hget(self.keys.state(request_id), "status") == b"finished"

        await eventually(has_ended, seconds=60)
        entries = await self.entries(request_id)
        assert [entry.get("finished", False) for entry in entries] == [False] * (len(entries) - 1) + [True]
        return entries

    async def emptied(self):
        async def is_empty():
            return await self.redis.xlen(self.keys.requests) == 0

        await eventually(is_empty, seconds=60)

    async def state(self, request_id):
        return _as_text(await self.redis.hgetall(self.keys.state(request_id)))

    async def keys_like(self, pattern):
        """Scan every node, because on a Cluster KEYS asks only one."""
        return {key async for key in self.redis.scan_iter(self.keys.prefix + pattern)}

    async def dead(self):
        return [_as_text(fields) for _, fields in await self.redis.xrange(self.keys.dead)]

    async def notices(self, name):
        entries = await self.redis.xrange(self.keys.done(name))
        return [(fields[b"id"].decode(), fields[b"status"].decode()) for _, fields in entries]

    async def keys_without_expiry(self):
        names = [name async for name in self.redis.scan_iter(count=1000)]
        return {
            name.decode().removeprefix(self.keys.prefix) for name in names if await self.redis.ttl(name) == -1
        }


def _as_text(fields):
    return {name.decode(): value.decode() for name, value in fields.items()}


@pytest.fixture
def queue(redis_client):
    return RawQueue(redis_client)
