"""The runner as a library, as the gateway uses it."""

import asyncio
import hashlib
import json
import re
from contextlib import AsyncExitStack, closing

import pytest

from tailrace import AsyncClient
from tailrace.batch.inputs.rows import InputOptions, Row
from tailrace.batch.jobs import Translator
from tailrace.batch.output import line_of
from tailrace.batch.plan import Plan
from tailrace.batch.progress import Progress
from tailrace.batch.revision import ModelChangedError, Revision, RevisionPin
from tailrace.batch.runner import Runner
from tailrace.batch.submission import BatchQueue
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, end_tasks
from tailrace.routing.aliases import point_alias
from tailrace.wire.requests import decode_request
from tests.support.batch_files import QUEUE
from tests.support.redis import eventually
from tests.support.stand_in import expected_tokens
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

pytestmark = pytest.mark.usefixtures("worker")

RUN = "0123456789abcdef01234567"
KEYS = QueueKeys(queue=QUEUE)


class ListOutput(list):
    def append(self, rows):
        self.extend(rows)

    def written_rows(self):
        return ((number, line_of(row.id), row) for number, row in enumerate(self))


def tokens_in(row):
    return json.loads(bytes(row.response.body))["outputs"][0]["token_ids"]


def token_rows(count, max_tokens=3):
    return [{"prompt_token_ids": [3 + n, 4], "sampling": {"max_tokens": max_tokens}} for n in range(count)]


@pytest.fixture
async def make_runner(redis_url, tmp_path):
    async with AsyncExitStack() as stack:

        def make(bodies, queue=QUEUE, tenant=None, **options):
            plan = stack.enter_context(closing(Plan()))
            plan.add_rows(Row(line, f"r{line}", body=body) for line, body in enumerate(bodies, 1))
            batch_queue = BatchQueue(Link(redis_url, QueueKeys(queue=queue), 60), RUN, 3600)
            stack.push_async_callback(batch_queue.aclose)
            progress = Progress(plan.num_rows)
            translator = Translator(
                run=RUN,
                options=InputOptions(),
                schema=None,
                image_folder=tmp_path,
                priority=100,
                tenant=tenant,
                entry_fields=batch_queue.entry_fields,
                note_once=progress.note_once,
            )
            return Runner(plan, ListOutput(), batch_queue, translator, progress, 1024, **options)

        yield make


async def run_until(runner, condition):
    task = asyncio.create_task(runner.run())
    try:
        return await eventually(condition)
    finally:
        await end_tasks(task)


async def batch_keys(client):
    return [key async for key in client.scan_iter() if re.search(rb"batch[-_:]", key)]


async def test_a_tenants_rows_carry_its_name_and_a_cache_salt_of_its_own(make_runner, redis_client):
    salts = []
    for tenant in "ab":
        stream = QueueKeys(queue=tenant).requests
        runner = make_runner(token_rows(1), queue=tenant, tenant=tenant)
        [(_, fields)] = await run_until(runner, lambda stream=stream: redis_client.xrange(stream))
        assert fields[b"tenant"] == tenant.encode()
        salts.append(decode_request(fields, {}).cache_salt)
    assert len({None, *salts}) == 3


@pytest.mark.parametrize("queue", [QUEUE, "unserved"])
async def test_discarding_leaves_nothing_of_running_waiting_or_unindexed_rows(
    make_runner, redis_client, queue
):
    keys = QueueKeys(queue=queue)

    async def all_are_sent():
        is_running = queue != QUEUE or await redis_client.zcard(keys.leases)
        return is_running and await redis_client.xlen(keys.requests) == 300

    await run_until(make_runner(token_rows(300, max_tokens=10**5), queue), all_are_sent)
    assert await make_runner([], queue).queue.discard(wait_seconds=120)
    assert await redis_client.xlen(keys.requests) == 0
    assert await batch_keys(redis_client) == []


async def test_the_revision_is_saved_before_the_first_row_is_written(make_runner, redis_url):
    saved = []
    pin = RevisionPin(save=lambda revision: saved.append((revision, len(runner.output))))
    runner = make_runner(token_rows(5), pin=pin)
    await runner.run()
    async with AsyncClient(redis_url, queue=QUEUE) as client:
        result = await client.generate(token_rows(1)[0])
    assert saved == [(Revision(result.model, result.revision, QUEUE), 0)]


@pytest.mark.parametrize("follows_alias", [False, True])
async def test_another_revision_on_the_same_queue_stops_the_batch(make_runner, follows_alias):
    pin = RevisionPin(Revision("older", "abc", QUEUE), on_alias_moved=print if follows_alias else None)
    runner = make_runner(token_rows(5), pin=pin)
    with pytest.raises(ModelChangedError, match="begun by older at revision abc, but queue 'batches' now"):
        await runner.run()
    assert runner.output == []


async def test_a_moved_alias_stops_only_a_batch_that_does_not_follow_it(make_runner, redis_client):
    began, moves = Revision("older", "abc", "rolled"), []
    await point_alias(redis_client, QueueKeys(queue="rolled"), QUEUE)
    with pytest.raises(ModelChangedError):
        await make_runner(token_rows(5), "rolled", pin=RevisionPin(began)).run()
    runner = make_runner(token_rows(5), "rolled", pin=RevisionPin(began, on_alias_moved=moves.append))
    await runner.run()
    assert (len(runner.output), [moved.queue for moved in moves]) == (5, [QUEUE])


async def test_a_result_that_another_revision_left_is_computed_again(make_runner, redis_client):
    first = make_runner(token_rows(1))
    await first.run()
    id = first.output[0].id
    await redis_client.hset(KEYS.batch(RUN), id, "1-1")
    await redis_client.hset(KEYS.state(id), "status", "finished")
    await redis_client.xadd(KEYS.results(id), {"json": '{"finished": true, "revision": "abc"}'})
    second = make_runner(token_rows(1), pin=RevisionPin(first.pin.pinned))
    await second.run()
    assert first.pin.pinned.revision.encode() in bytes(second.output[0].response.body)


@pytest.mark.parametrize("is_pinned", [False, True])
async def test_a_folders_revision_without_its_digest_is_the_same_model(make_runner, redis_client, is_pinned):
    """Release 0.1.0 has left the first row's result, and a worker of today answers the second."""
    first = make_runner(token_rows(1))
    await first.run()
    whole, id = first.pin.pinned, first.output[0].id
    sampled = Revision(whole.model, whole.revision.partition("+")[0], QUEUE)
    left = {"finished": True, "revision": sampled.revision, "outputs": [{"token_ids": [9]}]}
    await redis_client.hset(KEYS.batch(RUN), id, "1-1")
    await redis_client.hset(KEYS.state(id), "status", "finished")
    await redis_client.xadd(KEYS.results(id), {"json": json.dumps(left)})
    second = make_runner(token_rows(2), pin=RevisionPin(whole if is_pinned else sampled))
    await second.run()
    assert sorted(map(tokens_in, second.output), key=len) == [[9], expected_tokens([4, 4], 3)]
    assert second.pin.pinned == whole != sampled
    assert not whole.matches(f"{sampled.revision}+{'0' * 32}")


async def num_requests_added(client):
    return (await client.xinfo_stream(KEYS.requests))["entries-added"]


@pytest.mark.parametrize(
    ("sampling", "num_requests"),
    [({"temperature": 0}, 2), ({"seed": 0}, 2), ({"seed": -1}, 600), ({"temperature": 0.5}, 600), ({}, 600)],
)
async def test_identical_rows_run_once_only_if_their_answer_is_fixed(
    make_runner, redis_client, sampling, num_requests
):
    prompts = [[5, 6], [7, 8]] * 300
    runner = make_runner([{"prompt_token_ids": p, "sampling": sampling | {"max_tokens": 2}} for p in prompts])
    await runner.run()
    written = [(row.id, row.custom_id, tokens_in(row)) for row in runner.output]
    assert sorted(written) == sorted(
        (f"batch_req_{RUN}_{line}", f"r{line}", expected_tokens(prompt, 2))
        for line, prompt in enumerate(prompts, 1)
    )
    assert await num_requests_added(redis_client) == num_requests
    assert await batch_keys(redis_client) == []


async def test_a_run_that_ends_among_the_repeats_computes_nothing_again(make_runner, redis_client):
    class FailingOutput(ListOutput):
        def append(self, rows):
            if self:
                raise OSError("the disk is full")
            self.extend(rows)

    bodies = [{"prompt_token_ids": [5, 6], "sampling": {"temperature": 0, "max_tokens": 2}}] * 600
    first, second = make_runner(bodies), make_runner(bodies)
    first.output = FailingOutput()
    with pytest.raises(OSError, match="is full"):
        await first.run()
    second.output += first.output
    second.progress = second.plan.resume(second.output)
    await second.run()
    assert len({row.id for row in second.output}) == len(second.output) == 600
    assert await num_requests_added(redis_client) == 1


async def test_an_unseeded_row_that_redis_loses_midway_is_one_whole_sample(
    make_runner, redis_url, redis_client, tiny_model
):
    keys, id = QueueKeys(queue="sampled"), f"batch_req_{RUN}_1"
    sampling = {"max_tokens": 40, "temperature": 2.0, "ignore_eos": True}
    runner = make_runner([{"prompt": "Paris is", "sampling": sampling}], "sampled")
    with StepGate() as gate, WorkerProcess(redis_url, tiny_model, queue="sampled", gate=gate) as worker:
        await worker.ready()
        running = asyncio.create_task(runner.run())
        await gate.allow_until(lambda: redis_client.exists(keys.progress(id)))
        await redis_client.flushall()
        [(entry_id, _)] = await eventually(lambda: redis_client.xrange(keys.requests))
        gate.open()
        await running
        seed = int.from_bytes(hashlib.sha256(keys.prefix.encode() + entry_id).digest()[:7])
        async with AsyncClient(redis_url, queue="sampled") as client:
            whole = await client.generate({"prompt": "Paris is", "sampling": sampling | {"seed": seed}})
    assert [tokens_in(row) for row in runner.output] == [whole.outputs[0].token_ids]
