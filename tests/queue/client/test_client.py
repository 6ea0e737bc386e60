import asyncio
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import msgspec
import numpy as np
import pytest

from tailrace import (
    AsyncClient,
    AsyncStream,
    Client,
    Output,
    QueueFullError,
    Request,
    RequestError,
    RequestGoneError,
    Result,
    StreamMismatchError,
    TailraceError,
    WaitTimeoutError,
    WireLimits,
)
from tailrace.client.read import BUFFERED_ENTRIES
from tailrace.wire.messages import Failure
from tailrace.wire.requests import decode_request
from tailrace.wire.results import encode_result
from tests.support.consumers import Holder
from tests.support.redis import eventually
from tests.support.scripted_output import KEYS, entries_of, stretch, text_of, tokens_in, write

pytestmark = pytest.mark.usefixtures("patient_last_look")

TOKENS = [5, 6, 7, 8, 9]


@pytest.fixture
async def client(redis_url):
    async with AsyncClient(redis_url) as client:
        yield client


async def test_submit_writes_the_entry_of_the_protocol(client, redis_client):
    first = await client.submit("Hi", priority=-1, deadline=99, result_ttl=5, notify="batch")
    await client.submit_many([{"prompt": "Hi"}, Request(prompt="Hi")], ids=["b", "c"])
    entries = [fields for _, fields in await redis_client.xrange(KEYS.requests)]
    assert [msgspec.msgpack.decode(fields.pop(b"body")) for fields in entries] == [{"prompt": "Hi"}] * 3
    options = {b"priority": b"-1", b"deadline": b"99", b"result_ttl": b"5", b"notify": b"batch"}
    assert entries == [{b"id": first.encode(), **options}, {b"id": b"b"}, {b"id": b"c"}]


@pytest.mark.parametrize(
    "bad", [{"id": "a b"}, {"id": 7}, {"priority": "high"}, {"request": "\ud800"}, {"request": "x" * 2**24}]
)
async def test_a_request_that_cannot_be_sent_is_refused_at_once(client, redis_client, bad):
    with pytest.raises(RequestError):
        await client.submit(**{"request": "Hi"} | bad)
    assert not await redis_client.exists(KEYS.requests)


async def test_float_tensors_arrive_whole_and_large_ones_as_expiring_blobs(redis_url, redis_client):
    small, large = np.arange(100, dtype=np.float32), np.arange(9000, dtype=np.float32).reshape(90, 100)
    async with AsyncClient(redis_url, limits=WireLimits(max_entry_bytes=4096)) as client:
        await client.submit(Request(inputs=[small, large]), id="r")
        await client.submit(Request(inputs=[small, large + 1]), id="r")  # must not replace the blob
    _, fields = (await redis_client.xrange(KEYS.requests))[0]
    assert await redis_client.ttl(KEYS.blob("r", 2)) > 0
    received = decode_request(fields, {2: await redis_client.get(KEYS.blob("r", 2))}).inputs
    assert [array.tolist() for array in received] == [small.tolist(), large.tolist()]


async def test_a_large_tensor_is_not_copied_whole_to_be_sent(client, redis_client):
    tensor = np.arange(2**22 + 3, dtype=np.int32)
    await client.status()
    tracemalloc.start()
    try:
        await client.submit(Request(prompt_embeds=tensor), id="r")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < tensor.nbytes / 2
    assert np.array_equal(np.frombuffer(await redis_client.get(KEYS.blob("r", 1)), np.int32), tensor)


@pytest.mark.parametrize("max_queue_length", [None, 99])
@pytest.mark.parametrize("has_finished", [False, True])
async def test_an_id_that_is_reused_for_another_request_raises(
    redis_url, redis_client, has_finished, max_queue_length
):
    request = Request(prompt_token_ids=np.arange(99))
    async with (
        AsyncClient(redis_url, max_queue_length=max_queue_length) as client,
        Holder(redis_url) as worker,
    ):
        await client.submit(request, id="r")
        (claim,) = await worker.take()
        if has_finished:
            await worker.finish(claim)
        assert await client.submit(request, id="r", priority=3) == "r"
        with pytest.raises(RequestError, match="conflict: the id 'r' belongs to an earlier request"):
            await client.submit_many(["Hi", Request(prompt_token_ids=np.arange(1, 100))], ids=["new", "r"])
        with pytest.raises(RequestError, match="conflict"):
            await client.generate(request, id="r", tenant="another", timeout=0)
        assert [claim.id for claim in await worker.take()] == ["new"]
    assert await redis_client.xlen(KEYS.dead) == 2


@pytest.mark.parametrize("has_finished", [False, True])
async def test_an_id_that_is_reused_with_another_blob_is_a_conflict(redis_url, redis_client, has_finished):
    limits = WireLimits(max_entry_bytes=999)
    async with AsyncClient(redis_url, limits=limits) as client, Holder(redis_url) as worker:
        await client.submit(Request(prompt_embeds=np.zeros(999)), id="r")
        (claim,) = await worker.take()
        if has_finished:
            await worker.finish(claim)
        await client.submit(Request(prompt_embeds=np.zeros(999)), id="r")
        with pytest.raises(RequestError, match="conflict"):
            await client.submit(Request(prompt_embeds=np.ones(999)), id="r")
        assert await worker.take() == []
    assert await redis_client.xlen(KEYS.dead) == 1


async def test_a_request_never_runs_on_a_blob_left_under_its_id(redis_url, redis_client):
    await redis_client.set(KEYS.blob("r", 1), np.zeros(999).tobytes(), ex=600)
    limits = WireLimits(max_entry_bytes=999)
    async with AsyncClient(redis_url, limits=limits) as client, Holder(redis_url) as worker:
        await client.submit(Request(prompt_embeds=np.ones(999)), id="r")
        (claim,) = await worker.take()
        blobs = (await worker.load(claim)).blobs
    with pytest.raises(RequestError, match=r"invalid_request: .*`aux1_ref`.*use a new id"):
        decode_request(claim.fields, blobs)


@pytest.mark.parametrize("as_json", [False, True])
async def test_each_delta_arrives_as_it_is_written(client, redis_client, as_json):
    stream = await client.stream("Hi")
    for entry in entries_of(TOKENS, 1, 3):
        delta, _ = await asyncio.gather(anext(stream), write(redis_client, stream.id, entry, as_json=as_json))
        assert delta == entry
    assert await anext(stream, None) is None


async def test_interleaved_outputs_are_merged_in_index_order(client, redis_client):
    other = [1, 2]
    await write(
        redis_client,
        "r",
        Result(outputs=[stretch(other, 0, 1, index=1)]),
        Result(outputs=[stretch(TOKENS, 0, 2), stretch(other, 1, 2, index=1, finish="stop")]),
        Result(outputs=[stretch(TOKENS, 2, 5, finish="length")], finished=True, model="m"),
    )
    outputs = [stretch(TOKENS, 0, 5, finish="length"), stretch(other, 0, 2, index=1, finish="stop")]
    assert await client.result("r", timeout=0) == Result(outputs=outputs, finished=True, model="m")
    views = [view async for view in client.follow("r").cumulative()]
    assert [[output.token_ids for output in view.outputs] for view in views] == [
        [[1]],
        [[5, 6], [1, 2]],
        [TOKENS, [1, 2]],
    ]


async def test_cumulative_entries_are_read_as_deltas(client, redis_client):
    last = Result(outputs=[stretch(TOKENS, 0, 5, finish="stop")], finished=True)
    await write(redis_client, "r", Result(outputs=[stretch(TOKENS, 0, 2)]), last)
    assert [delta.outputs[0].token_ids async for delta in client.follow("r")] == [[5, 6], [7, 8, 9]]


async def test_a_failed_request_raises_with_its_partial_output(client, redis_client):
    last = Result(
        outputs=[Output(finish_reason="abort")], finished=True, error=Failure("cancelled", "stopped")
    )
    await write(redis_client, "r", entries_of(TOKENS, 2)[0], last)
    with pytest.raises(RequestError, match="cancelled: stopped") as caught:
        await client.generate("Hi", id="r")
    assert caught.value.result.outputs == [stretch(TOKENS, 0, 2, finish="abort")]
    with pytest.raises(RequestError) as caught:
        [view async for view in client.follow("r").cumulative()]
    assert (caught.value.request_id, caught.value.result.text) == ("r", text_of(TOKENS[:2]))


async def test_another_process_goes_on_from_a_saved_position(client, redis_client, redis_url):
    await write(redis_client, "r", *entries_of(TOKENS, 2, 3))
    stream = client.follow("r")
    await anext(stream)
    # It leaves its client open, which must neither hang nor warn at exit.
    program = (
        "import sys, tailrace; client = tailrace.Client(sys.argv[1]);"
        "print([d.outputs[0].token_ids for d in client.follow('r', position=sys.argv[2])])"
    )
    child = subprocess.run(
        [sys.executable, "-Werror", "-c", program, redis_url, stream.position], capture_output=True
    )
    assert (child.stdout, child.stderr) == (b"[[7], [8, 9]]\n", b"")


async def test_readers_of_one_request_each_get_all_of_it(client, redis_client):
    entries = entries_of(TOKENS, 1, 2)
    await write(redis_client, "r", *entries[:2])
    early = client.follow("r")
    head = [await anext(early), await anext(early)]
    late = asyncio.gather(client.result("r"), client.result("r"))
    await write(redis_client, "r", entries[2])
    assert tokens_in(head + [delta async for delta in early]) == TOKENS
    assert [tokens_in([result]) for result in await late] == [TOKENS, TOKENS]


async def test_a_slow_reader_leaves_its_backlog_in_redis_and_holds_up_nobody(client, redis_client):
    tokens = list(range(500))
    pipeline = redis_client.pipeline(transaction=False)
    for entry in entries_of(tokens, *range(1, 500)):
        pipeline.xadd(KEYS.results("slow"), encode_result(entry, as_json=False))
    await pipeline.execute()
    slow = client.follow("slow")
    first = await anext(slow)
    for number in range(10):
        await write(redis_client, f"fast{number}", *entries_of(TOKENS))
        assert tokens_in([await client.result(f"fast{number}")]) == TOKENS
    assert len(slow._subscription.entries) == BUFFERED_ENTRIES
    assert tokens_in([first] + [delta async for delta in slow]) == tokens
    assert tokens_in([await client.result("slow", timeout=0)]) == tokens


async def test_a_dropped_stream_is_no_longer_read(client, redis_client):
    await write(redis_client, "r", entries_of(TOKENS, 1)[0])
    await anext(client.follow("r"))
    assert await eventually(lambda: not client._readers[KEYS][0].subscriptions)


async def test_a_timeout_says_that_there_is_no_worker_and_the_stream_can_go_on(client, redis_client):
    stream = await client.stream("Hi", timeout=0.01)
    with pytest.raises(WaitTimeoutError, match="queue 'default' has no live worker") as caught:
        await anext(stream)
    assert caught.value.request_id == stream.id
    await write(redis_client, stream.id, *entries_of(TOKENS))
    assert tokens_in([delta async for delta in stream]) == TOKENS


async def test_a_timeout_holds_while_output_comes_faster_than_round_trips(client, redis_client, monkeypatch):
    entries, fetch = entries_of(TOKENS, 1, 2, 3, 4), AsyncStream._fetch

    async def fetch_after_another_entry(stream, timeout):
        await write(redis_client, "r", entries.pop(0))
        await fetch(stream, timeout)

    monkeypatch.setattr(AsyncStream, "_fetch", fetch_after_another_entry)
    with pytest.raises(WaitTimeoutError):
        await client.result("r", timeout=0)


async def test_the_timeout_of_generate_covers_the_wait_for_room(redis_url, monkeypatch):
    monkeypatch.setattr("tailrace.client.read.LAST_LOOK_SECONDS", 0.01)
    async with AsyncClient(redis_url, max_queue_length=1) as client:
        await client.submit("Hi")
        with pytest.raises(WaitTimeoutError, match="may not have been submitted"):
            await asyncio.wait_for(client.generate("Hi", timeout=0), 20)


async def test_a_broken_result_stream_fails_only_its_own_reader(client, redis_client):
    await redis_client.set(KEYS.results("string"), "x")
    await redis_client.xadd(KEYS.results("garbage"), {"body": b"\xc1"})
    await write(redis_client, "trimmed", *entries_of(TOKENS, 1)[1:])
    await write(redis_client, "good", *entries_of(TOKENS))
    string, garbage, trimmed, good = await asyncio.gather(
        *map(client.result, ["string", "garbage", "trimmed", "good"]), return_exceptions=True
    )
    assert "holds a string" in str(string)
    assert "cannot be read" in str(garbage)
    assert isinstance(trimmed, StreamMismatchError)
    assert tokens_in([good]) == TOKENS


async def test_unknown_and_deleted_requests_are_reported_and_a_missed_end_is_found(client, redis_client):
    await redis_client.hset(KEYS.state("deleted"), "status", "finished")
    first, last = entries_of(TOKENS, 2)
    await write(redis_client, "skewed", first, entry_id="9-0")
    skewed = client.follow("skewed")
    await anext(skewed)
    await redis_client.delete(KEYS.results("skewed"))
    await write(redis_client, "skewed", *entries_of(TOKENS, 2), entry_id="1-*")
    unknown, deleted, end = await asyncio.gather(
        client.result("unknown"), client.result("deleted"), anext(skewed), return_exceptions=True
    )
    assert isinstance(unknown, RequestGoneError)
    assert "result was deleted" in str(deleted)
    assert end == last


async def test_a_request_unseen_in_the_backlog_is_not_gone(client, redis_client, redis_url):
    await client.submit_many(["Hi"] * 3, ids=["ours", "theirs", "removed"])
    await redis_client.xdel(KEYS.requests, (await redis_client.xrange(KEYS.requests))[2][0])
    await redis_client.xgroup_create(KEYS.requests, "workers", "0")
    async with AsyncClient(redis_url) as other:
        waits = asyncio.gather(client.result("ours"), other.result("theirs"))
        for _ in range(2):  # By the second report, both clients have looked for theirs.
            with pytest.raises(RequestGoneError):
                await client.result("removed")
        for request_id in ("ours", "theirs"):
            await write(redis_client, request_id, *entries_of(TOKENS))
        assert [tokens_in([result]) for result in await waits] == [TOKENS, TOKENS]


async def test_cancel_sets_an_expiring_key_and_tells_the_workers_unless_it_has_finished(client, redis_client):
    await write(redis_client, "done", *entries_of(TOKENS))
    await client.cancel("done")
    await client.cancel("r")
    assert await redis_client.ttl(KEYS.cancel("r")) > 3600
    assert not await redis_client.exists(KEYS.cancel("done"))
    assert [fields for _, fields in await redis_client.xrange(KEYS.cancels)] == [{b"id": b"r"}]


async def test_a_full_queue_raises_and_takes_no_part_of_a_batch(redis_url, redis_client):
    async with AsyncClient(redis_url, max_queue_length=5, full_queue_seconds=0) as client:
        with pytest.raises(QueueFullError, match="limit of 5"):
            await client.submit_many(["Hi"] * 6)
        outcomes = await asyncio.gather(*(client.submit("Hi") for _ in range(20)), return_exceptions=True)
    assert sum(isinstance(outcome, QueueFullError) for outcome in outcomes) == 15
    assert await redis_client.xlen(KEYS.requests) == 5


@pytest.mark.parametrize("batch", [1, 3])
async def test_clients_that_race_for_the_same_room_do_not_pass_the_limit(redis_url, redis_client, batch):
    async with AsyncExitStack() as stack:
        clients = [AsyncClient(redis_url, max_queue_length=7, full_queue_seconds=0) for _ in range(12)]
        for client in clients:
            await (await stack.enter_async_context(client)).status()
        submitting = (client.submit_many(["Hi"] * batch) for client in clients)
        outcomes = await asyncio.gather(*submitting, return_exceptions=True)
    accepted = [name for names in outcomes if not isinstance(names, QueueFullError) for name in names]
    assert len(accepted) == 7 - 7 % batch
    stored = [fields[b"id"].decode() for _, fields in await redis_client.xrange(KEYS.requests)]
    assert sorted(stored) == sorted(accepted)


async def test_a_limited_client_sends_a_large_batch_whole_and_in_order(redis_url, redis_client):
    tensor = np.arange(2**20 + 1, dtype=np.float32)
    async with AsyncClient(redis_url, max_queue_length=2501, full_queue_seconds=0) as client:
        names = await client.submit_many([Request(prompt_embeds=tensor), *["Hi"] * 2500])
    entries = [fields for _, fields in await redis_client.xrange(KEYS.requests)]
    assert [fields[b"id"].decode() for fields in entries] == names
    assert entries[0][b"aux1"] == tensor.tobytes()


async def test_a_full_queue_makes_the_producer_wait(redis_url, redis_client):
    taken = []
    async with AsyncClient(redis_url, max_queue_length=2) as client:
        submitting = asyncio.create_task(client.submit_many(["Hi"] * 5))
        while len(taken) < 5:
            entries = await eventually(lambda: redis_client.xrange(KEYS.requests))
            assert len(entries) <= 2
            taken += [fields[b"id"].decode() for _, fields in entries]
            await redis_client.xdel(KEYS.requests, *(entry_id for entry_id, _ in entries))
        assert await submitting == taken


async def test_the_blocking_client_serves_many_threads(redis_url, redis_client):
    for number in range(8):
        await write(redis_client, f"r{number}", *entries_of([number] * 3, 1, 2))
    with Client(redis_url) as client, ThreadPoolExecutor(8) as pool:
        streamed = pool.map(lambda number: tokens_in(client.stream("Hi", id=f"r{number}")), range(8))
        assert list(streamed) == [[number] * 3 for number in range(8)]
        assert client.generate("Hi", id="r1").text == text_of([1, 1, 1])
        assert [view.text for view in client.follow("r2").cumulative()] == [
            text_of([2] * n) for n in (1, 2, 3)
        ]
        client.cancel(client.submit_many(prompt for prompt in ["Hi"])[0])
        assert client.status().waiting == 10
    assert await redis_client.xlen(KEYS.cancels) == 1


async def test_closing_ends_waits_and_the_clients_thread(redis_url):
    client = Client(redis_url)
    waiting = asyncio.create_task(asyncio.to_thread(client.generate, "Hi"))
    await eventually(lambda: client._client._readers)
    client.close()
    with pytest.raises(TailraceError, match="closed"):
        await waiting
    with pytest.raises(TailraceError, match="closed"):
        client.submit("Hi")
    assert "tailrace-client" not in [thread.name for thread in threading.enumerate()]
