"""Calls between a client and an inbox, with no worker behind it."""

import asyncio
import hashlib
import hmac
from contextlib import AsyncExitStack, aclosing
from unittest import mock

import msgspec
import numpy as np
import pytest

from tailrace import AsyncClient, RequestError, TailraceError
from tailrace.control.caller import Caller
from tailrace.control.inbox import Inbox, SeenCalls
from tailrace.control.methods import CallBody, ReplyBody, body_fields
from tailrace.control.status import WorkerInfo, now_ms
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.pickles import Pickled
from tailrace.wire.requests import WireLimits
from tailrace.wire.signing import read_key
from tests.support.raw_queue import KEYS
from tests.support.redis import SentinelSet, eventually
from tests.support.signing import KEY, SECRET, MakesFolder


@pytest.fixture
async def open_inbox(redis_url, redis_client):
    async with AsyncExitStack() as stack:

        async def opened(instance="i1", key=KEY, keys=KEYS):
            info = WorkerInfo(name=f"worker-{instance}", model="m", revision="r", instance=instance)
            await redis_client.hset(keys.workers, instance, b"%d %s" % (2**50, msgspec.json.encode(info)))
            inbox = Inbox(redis_url, keys, instance, key, WireLimits())
            stack.push_async_callback(inbox.close)
            return inbox

        yield opened


async def signed_call(redis, call_id="c1", milliseconds=60_000):
    fields = body_fields(CallBody("run", {"function": Pickled(b"f"), "tensor": np.arange(100)}))
    fields |= {b"id": call_id.encode(), b"deadline": b"%d" % (await now_ms(redis) + milliseconds)}
    return fields | {b"signature": KEY.sign(KEYS.calls("i1"), fields)}


async def deliver(redis, inbox, fields, stream=None):
    await redis.xadd(stream or KEYS.calls("i1"), fields)
    return await asyncio.wait_for(inbox.receive(), 30)


def test_a_signature_is_the_documented_hmac_and_a_key_shows_nothing(tmp_path):
    expected = hmac.new(SECRET.encode(), b"1:s4:body2:\x00\xff2:id1:7", hashlib.sha256).hexdigest().encode()
    (file := tmp_path / "key").write_text(SECRET + "\n")
    for key in (KEY, read_key(file)):
        assert key.sign("s", {b"id": b"7", b"signature": b"x", b"body": b"\x00\xff"}) == expected
        assert SECRET not in repr(key) + repr(vars(key))
    for source, problem in (("hunter2", "16 to 4096 bytes"), (tmp_path / "hunter2", "No such file")):
        with pytest.raises(TailraceError, match=problem) as raised:
            read_key(source)
        assert "hunter2" not in str(raised.value)


async def test_a_signed_call_runs_once_even_if_redis_is_emptied(open_inbox, redis_client):
    inbox, fields = await open_inbox(), await signed_call(redis_client)
    call = await deliver(redis_client, inbox, fields)
    assert call.verified
    assert call.body.arguments["function"].data == b"f"
    assert call.body.arguments["tensor"].tolist() == list(range(100))
    await redis_client.flushall()
    await redis_client.xadd(
        KEYS.calls("i1"), fields, id="1-1"
    )  # not the ID that the inbox is about to delete
    assert (await deliver(redis_client, inbox, await signed_call(redis_client, "c2"))).id == "c2"


def test_setting_the_clock_back_revives_no_forgotten_call():
    seen = SeenCalls()
    assert not seen.is_repeat("a", deadline=10, now=0)
    assert not seen.is_repeat("b", deadline=30, now=20)
    with pytest.raises(RequestError, match="deadline_exceeded"):
        seen.is_repeat("a", deadline=10, now=0)
    assert seen.is_repeat("b", deadline=30, now=0)


async def test_a_signed_call_is_refused_anywhere_else_or_with_any_change(open_inbox, redis_client):
    fields, other_queue = await signed_call(redis_client), QueueKeys(queue="other")
    inbox = await open_inbox()
    changes = {b"id": b"c9", b"deadline": b"%d" % (int(fields[b"deadline"]) + 1), b"v": b"1"}
    changes |= {
        b"aux1": bytes(800),
        b"aux2": b"",
        b"body": fields[b"body"] + b" ",
        b"signature": "é".encode(),
    }
    attempts = [(inbox, fields | {name: value}, None) for name, value in changes.items()] + [
        (await open_inbox("i2"), fields, KEYS.calls("i2")),  # another worker, or this one restarted
        (await open_inbox(keys=other_queue), fields, other_queue.calls("i1")),
    ]
    for attempt in attempts:
        call = await deliver(redis_client, *attempt)
        assert "does not verify" in call.body.message
        assert not call.verified
    assert (await deliver(redis_client, inbox, fields)).verified  # none of them used up its id


async def test_pickles_need_a_key_and_a_signature(open_inbox, redis_client):
    fields = await signed_call(redis_client)
    call = await deliver(redis_client, await open_inbox("i2", key=None), fields, KEYS.calls("i2"))
    assert str(call.body) == "unsupported: field `signature` needs a worker with a signing key"
    del fields[b"signature"]
    assert "is a pickle" in (await deliver(redis_client, await open_inbox(), fields)).body.message


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"json": '{"method":"stats"}', "deadline": 1}, "deadline_exceeded"),
        ({"json": '{"method":"stats"}', "deadline": 2**52}, "over 3600 s away"),
        ({"json": '{"method":"stats"}', "signature": "00"}, "needs the field `deadline`"),
        ({"json": '{"method":"stats"}', "priority": 1}, "`priority` is not one of a call"),
        ({"json": '{"method":"stats"}', "v": 2}, "only wire version 1"),
        ({"json": '{"method":7}'}, "$.method"),
        ({"json": "[" * 5000}, "too_large"),
        ({"body": b"\xc1"}, "not valid msgpack"),
        ({}, "exactly one of"),
    ],
)
async def test_a_malformed_call_is_refused(open_inbox, redis_client, fields, problem):
    inbox = await open_inbox()
    await redis_client.xadd(KEYS.calls("i1"), {"id": "no valid id"})
    assert problem in str((await deliver(redis_client, inbox, {"id": "c", **fields})).body)


async def test_a_client_loads_no_reply_that_was_not_signed_for_this_call(
    open_inbox, redis_url, redis_client, tmp_path
):
    inbox, folder = await open_inbox(), tmp_path / "loaded"
    fields = body_fields(ReplyBody(Pickled.of(MakesFolder(folder), ""))) | {b"instance": b"i1"}

    async def answered(method, sign):
        calling = asyncio.create_task(client.call(method, timeout=60))
        stream = KEYS.replies((await inbox.receive()).id)
        await redis_client.xadd(stream, fields | ({b"signature": sign(stream)} if sign else {}))
        return (await calling)[0]

    async with AsyncClient(redis_url, signing_key=SECRET) as client:
        for method, sign in (
            ("stats", None),
            (print, None),
            (print, lambda stream: read_key("another key, as long").sign(stream, fields)),
            (print, lambda stream: KEY.sign(KEYS.replies("earlier"), fields)),
        ):
            assert (await answered(method, sign)).error.code == "bad_reply"
        assert not folder.exists()
        assert (await answered(print, lambda stream: KEY.sign(stream, fields))).error is None
        assert folder.exists()


async def test_a_silent_worker_is_reported_and_every_key_expires(
    open_inbox, redis_url, redis_client, monkeypatch
):
    clock = mock.Mock(monotonic=mock.Mock(return_value=0))
    monkeypatch.setattr("tailrace.control.caller.time", clock)
    async with aclosing(AsyncClient(redis_url)) as client:
        with pytest.raises(TailraceError, match="has no live worker"):
            await client.call("stats")
        inbox, _ = await open_inbox(), await open_inbox("i2")
        with pytest.raises(TailraceError, match="has no live worker named 'nobody'"):
            await client.call("stats", worker="nobody")
        with pytest.raises(RequestError, match="needs a signing key"):
            await client.call(print)

        calling = asyncio.create_task(client.call("newer_method", timeout=120))
        call = await inbox.receive()
        await eventually(lambda: redis_client.exists(KEYS.calls("i2")))
        assert 0 < await redis_client.ttl(KEYS.calls("i2")) <= 120
        await inbox.reply(call, ReplyBody({"tensor": np.arange(100)}))
        assert 0 < await redis_client.ttl(KEYS.replies(call.id)) <= 60
        clock.monotonic.return_value = 120
        answer, silence = await calling
    assert answer.result["tensor"].tolist() == list(range(100))
    assert (silence.worker, silence.error.code) == ("worker-i2", "no_answer")


async def test_a_reply_that_came_while_the_caller_was_paused_counts(open_inbox, redis_url, monkeypatch):
    clock, inbox, post = mock.Mock(monotonic=mock.Mock(return_value=0)), await open_inbox(), Caller._post

    async def post_and_pause(*arguments):
        await post(*arguments)
        await inbox.reply(await inbox.receive(), ReplyBody(7))
        clock.monotonic.return_value = 120

    monkeypatch.setattr("tailrace.control.caller.time", clock)
    monkeypatch.setattr(Caller, "_post", post_and_pause)
    async with AsyncClient(redis_url) as client:
        assert [reply.result for reply in await client.call("newer_method", timeout=120)] == [7]


async def test_a_call_outlives_a_sentinel_failover():
    info = WorkerInfo(name="one", model="m", revision="r", instance="i1")
    with SentinelSet() as servers:
        async with AsyncClient(servers.url) as client, AsyncExitStack() as stack:
            inbox = Inbox(servers.url, KEYS, "i1", None, WireLimits())
            stack.push_async_callback(inbox.close)
            servers.master.call("HSET", KEYS.workers, "i1", b"%d %s" % (2**50, msgspec.json.encode(info)))
            calling = asyncio.create_task(client.call("newer_method", timeout=120))
            call = await inbox.receive()
            await asyncio.to_thread(servers.fail_over)
            await inbox.reply(call, ReplyBody(7))
            assert [reply.result for reply in await calling] == [7]
