import asyncio
import base64
import json
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from tailrace import AsyncClient, Client, Pooling, Request, RequestFailedError
from tailrace.cli.terminal import Echo
from tailrace.consumer.claims import Claim
from tailrace_engine.pooling import output_processor
from tailrace_engine.pooling.messages import PoolingWork
from tailrace_worker.lifecycle import RequestLifecycle
from tests.support.engines import Stream, ask
from tests.support.pooling import TEXTS, pool, random_inputs
from tests.support.raw_queue import KEYS, RawQueue
from tests.support.redis import eventually
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("fixture", ["bert", "llama"])
async def test_another_worker_finishes_what_a_killed_one_began(request, redis_url, redis_client, fixture):
    rig, queue = request.getfixturevalue(fixture)[0], RawQueue(redis_client)
    requests = [Request(inputs=random_inputs(800, 100), pooling=Pooling(type="mean"))]
    if fixture == "llama":
        requests.insert(
            0, replace(ask("The fox", max_tokens=100, ignore_eos=True), return_hidden_states=True)
        )
    model = rig.checkpoint.folder

    with StepGate() as gate, WorkerProcess(redis_url, model, name="one", gate=gate) as first:
        async with AsyncClient(redis_url) as client:
            ids = await client.submit_many(requests)
            await first.ready()
            await eventually(lambda: redis_client.hget(KEYS.state(ids[-1]), "worker"))
            small = await client.submit({"inputs": ["It is not held up by the large one."]})
            awaited = [*map(KEYS.progress, ids), KEYS.results(small)]

            async def all_exist():
                return await redis_client.exists(*awaited) == len(awaited)

            await gate.allow_until(all_exist)
            first.kill()
            await queue.lapse_all()
            with WorkerProcess(redis_url, model, name="two") as second:
                await second.ready()
                results = [await client.result(request_id, timeout=60) for request_id in ids]
                assert len(second.logged("resuming")) == len(ids)
                await _check_other_ways_to_ask(rig, client, queue, redis_url)

    for result, expected in zip(results, rig.run(requests), strict=True):
        assert (result.metrics.worker, result.metrics.attempts) == ("two", 2)
        tensor = "hidden_states" if expected.pooled is None else "pooled"
        assert np.array_equal(getattr(result, tensor), getattr(expected, tensor))
        assert getattr(result, tensor).shape[1] == 64


async def _check_other_ways_to_ask(rig, client, queue, url):
    vectors, scores = pool(rig, inputs=TEXTS).pooled, pool(rig, query="fox", documents=TEXTS).pooled[:, 0]
    good, bad = await asyncio.gather(client.embed(TEXTS), client.embed([[5], [999]]), return_exceptions=True)
    assert np.array_equal(good, vectors)
    assert isinstance(bad, RequestFailedError)
    assert "inputs[1] has token 999" in bad.message

    def blocking():
        with Client(url) as other:
            return other.embed(TEXTS[0]), other.score("fox", iter(TEXTS))

    for found, expected in zip(await asyncio.to_thread(blocking), (vectors[0], scores), strict=True):
        assert np.array_equal(found, expected)

    await queue.add("json", json=json.dumps({"inputs": [TEXTS[0], [5.0, 6]]}))
    (entry,) = await queue.finished("json")
    dtype, shape, data = entry["pooled"]
    assert np.array_equal(np.frombuffer(base64.b64decode(data), dtype).reshape(shape)[0], vectors[0])


def test_the_command_line_prints_a_line_of_json_for_each_row(bert, capsys):
    result = pool(bert[0], inputs=TEXTS)
    with Echo() as terminal:
        terminal.add(result)
    assert np.array_equal(list(map(json.loads, capsys.readouterr().out.splitlines())), result.pooled)


async def test_a_hand_back_keeps_every_finished_input(bert, monkeypatch):
    monkeypatch.setattr(output_processor, "SAVE_INTERVAL_SECONDS", 3600)
    rig, request = bert[0], Request(inputs=random_inputs(200, 100))
    core, opened = rig.core(max_step_tokens=256), asyncio.Event()

    async def open_claim(claim):
        return rig.frontend.process_inputs(
            request, core.info, seed=0, priority=0, arrival_ms=1, progress=stream.progress
        )

    stream = Stream(request)
    handle = SimpleNamespace(add=lambda added: (core.add(added), opened.set()), abort=core.abort)
    preprocessor = SimpleNamespace(open=open_claim, adapters=Mock())
    held = RequestLifecycle(handle, preprocessor, Mock(), Mock(), lambda: None)
    lease = {"id": "r", "entry_id": "1-0", "ticket": "t", "token": "1", "attempts": 1, "progress_length": 0}
    held.add(Claim(**lease, size=1, wants_json=False, quarantined=False, terminal_error=None, fields={}))
    await asyncio.wait_for(opened.wait(), 60)
    steps = [core.step() for _ in range(3)]
    for step in steps:
        held.process_step(step)
    assert [commit.action for commit in held.take_commits()] == ["keep"]
    held.release_all(engine_failed=False)
    [commit] = held.take_commits()
    assert (commit.action, commit.progress is not None) == ("hand_back", True)

    stream.progress.append(commit.progress)
    finished = sum(update.pooled is not None for step in steps for update in step.updates)
    assert 0 < finished == 200 - len((await open_claim(None)).core_request.attached(PoolingWork).inputs)
    rig.serve([stream], core)
    assert np.array_equal(stream.merged().pooled, rig.one(request).pooled)
