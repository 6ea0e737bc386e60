import asyncio
import json

import msgspec
import pytest

from tailrace.cli import main
from tailrace.consumer import Capacity, Commit, Consumer, QueuePolicy
from tailrace.control.status import WorkerInfo
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.errors import RequestError
from tailrace.wire.requests import WireLimits
from tests.support.consumers import BODY, fail
from tests.support.raw_queue import KEYS, RawQueue


@pytest.fixture
def tailrace(redis_url, capsys):
    async def run(*arguments):
        """What the command prints, after its exit status if that is not 0."""

        def call():
            try:
                main([*arguments, "--redis", redis_url])
            except SystemExit as exit:
                return exit.code

        capsys.readouterr()
        status = await asyncio.to_thread(call)
        printed = capsys.readouterr()
        return f"{status} {printed.err}" if status else printed.out.strip()

    return run


async def test_inspect_follows_a_request_through_its_life(queue, one, tailrace):
    assert (await tailrace("inspect", "r")).startswith("r: unknown")
    await queue.add_many([f"before{n}" for n in range(40)], BODY, priority=1)
    await queue.add("urgent", BODY, priority=-1)
    await queue.add("r", BODY)
    assert await tailrace("inspect", "r") == "r: waiting behind 41, 0 attempts"
    await one.take(slots=0)
    assert await tailrace("inspect", "r") == "r: waiting behind 1, 0 attempts"
    urgent, claim = await one.take(slots=2)
    assert await tailrace("inspect", "r") == "r: running on one, 1 attempt"
    await one.lapse(claim)
    assert "lapsed" in await tailrace("inspect", "r")
    await one.finish(*await one.take(slots=1))
    expected = {"id": "r", "status": "finished", "attempts": 2, "worker": "one", "outcome": "finished"}
    assert json.loads(await tailrace("inspect", "r", "--json")) == expected
    await fail(one, urgent)
    assert await tailrace("inspect", "urgent") == "urgent: dead, 1 attempt: why"


async def test_inspect_finds_a_request_of_another_queue_and_says_why_it_was_refused(
    queue, redis_url, tailrace
):
    other, call = QueueKeys(queue="other"), "0123456789abcdef" * 2
    await queue.redis.hset(QueueKeys(queue="damaged").route, "alias", "?")
    await queue.redis.xadd(QueueKeys(queue="damaged").requests, {"json": "{}"})
    await RawQueue(queue.redis, other).add_many(["r", f"{call}-0", f"{call}-1"], BODY)
    assert await tailrace("inspect", "r") == "r@other: waiting behind 0, 0 attempts"
    consumer = Consumer(redis_url, other, QueuePolicy(), WireLimits())
    info = WorkerInfo(name="one", model="model", revision="1")
    [claim] = (await consumer.claim(info, Capacity(slots=1, tokens=99))).claims
    last = await consumer.error_result(claim, RequestError("too_large", "the prompt is too long"))
    await consumer.commit([Commit(claim, "finish", last)])
    await consumer.close()
    expected = "r@other: finished with too_large on one, 1 attempt: the prompt is too long"
    assert await tailrace("inspect", "r") == expected
    parts = [f"{call}-{number}@other: waiting behind {number}, 0 attempts" for number in range(2)]
    for reply_id in (call, f"cmpl-{call}"):
        assert (await tailrace("inspect", reply_id)).splitlines() == parts
    assert (await tailrace("inspect", "absent")).startswith("absent: unknown")


async def test_a_dead_request_is_listed_shown_and_retried_with_its_blobs(queue, one, tailrace):
    assert await tailrace("dead") == "no dead entries"
    await queue.redis.set(KEYS.blob("r", 1), b"tensor", ex=60)
    await queue.add("r", BODY, aux1_ref="", deadline=2**52, priority=2)
    await fail(one, *await one.take())
    assert (await tailrace("dead", "list")).endswith("  r  why")
    assert "{'prompt': 'hello'}" in await tailrace("dead", "show", "r")
    assert "in use" in await tailrace("dead", "retry", "r", "--new-id", "r")

    new_id = await tailrace("dead", "retry", "r")
    [claim] = await one.take()
    body = msgspec.msgpack.encode(BODY)
    assert claim.fields == {b"id": new_id.encode(), b"body": body, b"aux1_ref": b"", b"priority": b"2"}
    assert (await one.load(claim)).blobs == {1: b"tensor"}
    assert (await tailrace("dead", "retry", "r")).startswith("1 tailrace: 'r' is not in the dead stream")


async def test_retrying_all_goes_on_past_an_entry_that_cannot_be_retried(queue, one, tailrace):
    await queue.redis.set(KEYS.blob("a", 1), b"tensor", ex=60)
    await queue.add("a", BODY, aux1_ref="")
    await queue.add("signed", BODY, signature="0" * 64)
    await queue.add("b", {"prompt": "b"})
    for claim in await one.take():
        await fail(one, claim)
    assert (await tailrace("dead", "retry", "--all")).startswith("1 tailrace: 1 of 3 entries stay dead")
    assert [entry["id"] for entry in await queue.dead()] == ["signed"]
    [blob] = await queue.keys_like("blob:*")
    assert await queue.redis.ttl(blob) > 10**8
    a, b = await one.take()
    assert (await one.load(a)).blobs == {1: b"tensor"}
    assert b.fields[b"body"] == msgspec.msgpack.encode({"prompt": "b"})


async def test_purging_frees_payloads_and_blobs_but_no_blob_of_a_live_request(queue, one, tailrace):
    for name in ("a", "b", "live"):
        await queue.redis.set(KEYS.blob(name, 1), b"tensor", ex=60)
        await queue.add(name, BODY, aux1_ref="")
    await queue.add("live", {"prompt": "a conflict"}, aux1_ref="")
    for claim in await one.take(slots=2):
        await fail(one, claim)
    for arguments in ((), ("a", "--all")):
        assert "either an ID or --all" in await tailrace("dead", "purge", *arguments)
    assert await tailrace("dead", "purge", "a") == "purged 1 dead entry"
    assert [entry["id"] for entry in await queue.dead()] == ["live", "b"]
    assert await tailrace("dead", "purge", "--all") == "purged 2 dead entries"
    assert await tailrace("dead") == "no dead entries"
    assert await queue.keys_like("dead:*") | await queue.keys_like("blob:*") == {
        KEYS.blob("live", 1).encode()
    }


async def test_a_signed_dead_request_is_kept_and_not_retried(queue, one, tailrace):
    await queue.add("r", BODY, signature="0" * 64)
    await fail(one, *await one.take())
    assert "is signed" in await tailrace("dead", "retry", "r")
    assert (await tailrace("dead", "list")).endswith("  r  why")


async def test_a_dead_entry_cannot_drive_the_terminal_and_its_payload_may_be_gone(queue, one, tailrace):
    await queue.add("\x1b[2J", json='{"prompt":"\x1b]0;title\x07\x9b"}')
    await one.take()
    dead_id = json.loads(await tailrace("dead", "list", "--json"))["dead_id"]
    assert (await tailrace("dead", "show", dead_id)).replace("\n", "").isprintable()
    await queue.redis.delete(KEYS.dead_payload(dead_id))
    assert "title" in await tailrace("dead", "show", dead_id)
    assert "has expired" in await tailrace("dead", "retry", dead_id)


async def test_weight_sets_lists_and_resets_and_keeps_a_name_as_text(queue, tailrace):
    assert await tailrace("weight") == "every tenant has weight 1"
    assert await tailrace("weight", "a\x1b[2J", "2.5") == r"a\x1b[2J  2.5"
    assert await tailrace("weight", "", "3") == "(no tenant)  3"
    assert json.loads(await tailrace("weight", "--json")) == {"": 3, "a\x1b[2J": 2.5}
    for weight in ("0", "nan", "inf", "1001"):
        assert "must be from 0.001 to 1000" in await tailrace("weight", "a", weight)
    for tenant in ("x" * 257, "\udcff"):
        assert "at most 256 bytes of UTF-8" in await tailrace("weight", tenant, "2")
    assert await tailrace("weight", "a") == "a  1"
    await tailrace("weight", "", "1")
    assert await queue.redis.hlen(KEYS.weights) == 1


@pytest.mark.parametrize(
    ("fields", "remark"),
    [
        ({}, ""),  # as an earlier release wrote it
        ({"implementation": "tailrace", "same_bytes": True}, "on Tailrace's layers, promises"),
        ({"implementation": "transformers", "same_bytes": False}, "on transformers, does not promise"),
    ],
)
async def test_status_says_whose_layers_a_worker_runs_and_what_it_promises(queue, tailrace, fields, remark):
    record = {"v": 1, "name": "w", "model": "m", "revision": "r", "device": "cpu"} | fields
    await queue.redis.hset(KEYS.workers, "w", f"{2**50} {json.dumps(record)}")
    line = "worker w: m on cpu, 0 running" + (remark and f" (runs {remark} the same bytes)")
    assert (await tailrace("status")).splitlines()[1] == line
    [worker] = json.loads(await tailrace("status", "--json"))["workers"]
    assert worker.items() >= ({"implementation": "", "same_bytes": None} | fields).items()
