"""Worker, gateway and batch processes on a Cluster. The model is the stand-in, unless a test says."""

import asyncio
import json
import signal
from itertools import count
from zlib import crc32

import httpx2
import pytest

from tailrace.redis_io.keys import QueueKeys
from tailrace.routing.routes import read_layout
from tailrace.routing.shards import ensure_shards
from tests.support.batch_files import prompt_of, read_output, request_line, tokens_of
from tests.support.gateway import COMPLETIONS, GatewayProcess
from tests.support.raw_queue import RawQueue, joined, token_request
from tests.support.redis import eventually
from tests.support.shards import CHAT, ids_on
from tests.support.stand_in import expected_tokens
from tests.support.workers import ENDLESS, TAILRACE


async def test_shards_lie_on_different_nodes_and_outlive_a_worker(cluster, start_worker, make_client, redis):
    whole = start_worker("whole", queue="chat", shards=3, lease_seconds=5)
    last = start_worker("last", queue="chat", shards=3, shard=(2,))
    await asyncio.gather(whole.ready(), last.ready())
    client = make_client()
    ids = await client.submit_many(token_request(prompt_of(number), 150) for number in range(90))
    for shard in range(3):
        await anext(client.follow(next(id for id in ids if crc32(id.encode()) % 3 == shard), timeout=60))
    whole.kill()
    start_worker("heir", queue="chat")
    for number, id in enumerate(ids):
        result = await client.result(id, timeout=120)
        assert result.outputs[0].token_ids == expected_tokens(prompt_of(number), 150)
        assert result.metrics.worker != "last" or crc32(id.encode()) % 3 == 2
    held = [len(node.call("KEYS", "*:results:*")) for node in cluster.nodes]
    assert sum(held) == 90
    assert min(held) > 0

    # A plain XADD, by the documented rule, and by a producer that knows of no shards.
    names = json.loads(await redis.hget("tailrace:{chat}:route", "shards"))["names"]
    careful, unaware = ids_on(1, 3, 2)
    for id, name in ((careful, names[crc32(careful.encode()) % len(names)]), (unaware, "chat")):
        queue = RawQueue(redis, QueueKeys(queue=name))
        await queue.add(id, token_request([5], 3))
        assert joined(await queue.finished(id), "token_ids") == expected_tokens([5], 3)
    assert (await client.result(careful, timeout=60)).finished


async def test_a_full_worker_preempts_for_an_urgent_request_on_another_shard(start_worker, make_client):
    await start_worker(queue="chat", shards=3, max_seqs=2).ready()
    client = make_client()
    for id in await client.submit_many([token_request([5], ENDLESS)] * 2, ids=ids_on(0, 3, 2), priority=5):
        await anext(client.follow(id, timeout=60))
    await client.submit_many([token_request([5], ENDLESS)] * 9, priority=5)
    result = await client.generate(token_request([6], 3), id=ids_on(2, 3, 1)[0], timeout=60)
    assert result.outputs[0].token_ids == expected_tokens([6], 3)


async def test_one_id_on_two_shards_of_a_worker_is_two_requests(start_worker, redis):
    queues = [RawQueue(redis, shard) for shard in (await ensure_shards(redis, CHAT, 2)).shards]
    for number, queue in enumerate(queues):
        await queue.add("twin", token_request([5 + number], 200))
    worker = start_worker(queue="chat")
    for number, queue in enumerate(queues):
        assert joined(await queue.finished("twin"), "token_ids") == expected_tokens([5 + number], 200)
    assert not worker.logged("lease lost")


async def test_entries_with_one_stream_id_draw_apart(start_worker, redis):
    """With a small random model."""
    shards = (await ensure_shards(redis, CHAT, 2)).shards
    for number, shard in enumerate(shards):
        body = json.dumps(token_request([5], 24, temperature=1))
        await redis.xadd(shard.requests, {"id": f"r{number}", "json": body}, id="1-0")
    start_worker(
        queue="chat", stand_in_step_seconds=None, max_model_len=64, kv_cache_tokens=256, device="cpu"
    )
    first, second = [await RawQueue(redis, shard).finished(f"r{n}") for n, shard in enumerate(shards)]
    assert joined(first, "token_ids") != joined(second, "token_ids")


@pytest.mark.slow
async def test_rollout_and_rollback_under_load_fail_no_request(
    start_worker, make_client, tailrace, redis_url, stack, monkeypatch
):
    old, new = start_worker("old", queue="v1"), start_worker("new", queue="v2", shards=3)
    await tailrace("alias", "chat", "v1")
    monkeypatch.delenv("TAILRACE_QUEUE")  # so that the gateway has to find the alias
    gateway = stack.enter_context(GatewayProcess(redis_url))
    await asyncio.gather(old.ready(), new.ready())
    http = await stack.enter_async_context(
        httpx2.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False)
    )
    client, other, numbers, served, answered = make_client(), make_client(), count(), {}, []
    is_over = False

    async def through_client():
        while not is_over:
            prompt = prompt_of(number := next(numbers))
            await client.submit(token_request(prompt, 40), id=f"r{number}")
            result = await other.generate(token_request(prompt, 40), id=f"r{number}", timeout=60)
            assert result.outputs[0].token_ids == expected_tokens(prompt, 40)
            served[f"r{number}"] = result.metrics.worker

    async def through_gateway():
        while not is_over:
            response = await http.post(COMPLETIONS, json={"model": "chat", "prompt": [5], "max_tokens": 40})
            assert response.json()["usage"]["completion_tokens"] == 40
            answered.append(response.headers["x-request-id"])

    async def switch(queue, worker):
        assert await tailrace("alias", "chat", queue, "--drain") == f"chat -> {queue}"
        switched_at, answered_before = next(numbers), len(answered)

        def served_since():
            return [name for id, name in served.items() if int(id[1:]) > switched_at]

        await eventually(lambda: len(served_since()) > 16 and len(answered) > answered_before + 4, seconds=60)
        assert set(served_since()) == {worker}

    async with asyncio.TaskGroup() as group:
        for load in [through_client] * 8 + [through_gateway] * 4:
            group.create_task(load())
        for step in (("v1", "old"), ("v2", "new"), ("v1", "old"), ("v2", "new")):
            await switch(*step)
        old.send_signal(signal.SIGTERM)
        assert await old.exited() == 0
        await switch("v2", "new")
        is_over = True

    ran = [line["request"] for worker in (old, new) for line in worker.logged("finished")]
    assert sorted(ran) == sorted([*served, *answered])
    assert (await client.status()).dead == 0
    assert [model["id"] for model in (await http.get("/v1/models")).json()["data"]][:3] == [
        "chat",
        "v1",
        "v2",
    ]
    by_model = await http.post(COMPLETIONS, json={"model": old.logged("loaded")[0]["model"], "prompt": [5]})
    assert by_model.status_code == 200


async def test_a_killed_batch_goes_on_after_the_alias_has_moved(
    start_worker, tailrace, redis, cluster, tmp_path
):
    old, new = QueueKeys(queue="v1"), QueueKeys(queue="v2")
    for keys in (old, new):
        await ensure_shards(redis, keys, 3)
    await tailrace("alias", "chat", "v1")
    (tmp_path / "in.jsonl").write_text("".join(map(request_line, range(60))))
    command = "batch", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl"), "--max-in-flight=20"

    async def in_old_queue():
        return (
            sum([await redis.xlen(shard.requests) for shard in (await read_layout(redis, old)).shards]) == 20
        )

    process = await asyncio.create_subprocess_exec(TAILRACE, *command)
    try:
        await eventually(in_old_queue, seconds=60)
    finally:
        process.kill()
        await process.wait()
    workers = start_worker("old", queue="v1"), start_worker("new", queue="v2")
    await tailrace("alias", "chat", "v2")
    process = await asyncio.create_subprocess_exec(TAILRACE, *command)
    assert await process.wait() == 0
    rows = {row["custom_id"]: tokens_of(row) for row in read_output(tmp_path / "out.jsonl")}
    assert rows == {f"r{number}": expected_tokens(prompt_of(number), 3) for number in range(60)}
    assert [len(worker.logged("finished")) for worker in workers] == [20, 40]
    assert not [key for node in cluster.nodes for key in node.call("KEYS", "*batch*")]


async def test_a_call_through_an_alias_reaches_an_earlier_queue_only_by_name(
    start_worker, make_client, tailrace
):
    old, new = start_worker("old", queue="chat"), start_worker("new", queue="v2", shards=2, shard=(1,))
    await asyncio.gather(old.ready(), new.ready())
    await tailrace("alias", "chat", "v2")
    replies = await make_client().call("stats", timeout=60)
    assert [(reply.worker, reply.error) for reply in replies] == [("new", None)]
    assert "draining: True" in await tailrace("call", "drain", "--worker", "old", "--timeout", "60")
