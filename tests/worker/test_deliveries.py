"""When output is committed. The clock is the test's own, except where a real worker runs."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from tailrace import AsyncClient
from tailrace.consumer import Claim
from tailrace.control.status import now_ms
from tailrace.redis_io.retry import end_tasks
from tailrace.wire.messages import Result
from tailrace_engine.messages import CoreRequest, RequestUpdate, SamplingParams, StepOutput
from tailrace_worker import lifecycle
from tests.support.raw_queue import KEYS, token_request
from tests.support.step_gate import StepGate
from tests.support.workers import ENDLESS, assert_cut_short

STEP = 0.025


class Request:
    """Its progress is the moments at which its unsaved tokens were made."""

    prompt_tokens = completion_tokens = 1

    def __init__(self, key, clock):
        self.key, self.finished, self.unsaved, self._clock = key, False, [], clock
        params = SamplingParams(max_tokens=1)
        self.core_request = CoreRequest(key=key, prompt_token_ids=[1], params=params, outputs={})

    def process_output(self, *_):
        self.unsaved.append(self._clock.now)

    def take_output(self, *, leaving):
        unsaved, self.unsaved = self.unsaved, []
        return Result(finished=True) if self.finished else None, unsaved


class Batch:
    def __init__(self, monkeypatch):
        self.now, self.requests = 1000.0, {}
        self.waits = []  # for each commit with tokens, how long each of them waited
        monkeypatch.setattr(lifecycle, "time", SimpleNamespace(monotonic=lambda: self.now))
        core, preprocessor = Mock(), Mock(open=self._open)
        self.held = lifecycle.RequestLifecycle(core, preprocessor, Mock(), Mock(), Mock())

    async def _open(self, claim):
        return self.requests[int(claim.id)]

    async def add(self, count, attempts=1, **options):
        for key in range(len(self.requests), len(self.requests) + count):
            self.requests[key] = Request(key, self)
            names = {"id": str(key), "entry_id": "1-0", "ticket": "", "token": "", "fields": {}}
            facts = {"wants_json": False, "quarantined": False, "progress_length": 0, "terminal_error": None}
            self.held.add(Claim(size=1, attempts=attempts, **names, **facts, **options))
        await asyncio.sleep(0)

    def step(self, *, for_all=False):
        """Returns the commits that are due as the step ends. Later ones are made when they fall due."""
        self.held.process_step(StepOutput([RequestUpdate(key, 0, token_id=5) for key in self.requests], None))
        commits, next_step_at = self._commit(for_all), self.now + STEP
        if (seconds := self.held.seconds_until_commit()) < STEP:
            self.now += seconds + 1e-9
            self._commit(False)
        self.now = next_step_at
        return commits

    def _commit(self, for_all):
        commits = self.held.take_commits(for_all=for_all)
        self.waits += [[self.now - made for made in commit.progress] for commit in commits if commit.progress]
        return commits


@pytest.fixture
def batch(monkeypatch):
    return Batch(monkeypatch)


async def test_a_lightly_loaded_worker_delivers_each_token_at_once(batch):
    await batch.add(16)
    for _ in range(40):
        batch.step()
    assert batch.waits == [[0]] * 16 * 40


@pytest.mark.parametrize(("streams", "most_a_second"), [(64, 1000), (128, 1280), (1024, 10_240)])
async def test_a_busy_worker_keeps_to_its_budget_but_holds_no_token_for_long(batch, streams, most_a_second):
    await batch.add(streams)
    for _ in range(400):
        batch.step()
    assert len(batch.waits) <= most_a_second * 10 + 2 * streams
    assert max(map(max, batch.waits)) <= 0.09 + 1e-6
    assert all(len(request.unsaved) <= 4 for request in batch.requests.values())


async def test_a_first_token_and_a_last_one_do_not_wait_for_the_others(batch):
    await batch.add(500)
    batch.step()
    batch.step()
    await batch.add(1)
    batch.requests[7].finished = True
    assert {(commit.claim.id, commit.action) for commit in batch.step()} == {
        ("500", "append"),
        ("7", "finish"),
    }


async def test_unstreamed_output_is_saved_every_few_seconds_unless_it_has_lost_a_worker(batch):
    await batch.add(100, is_streamed=False)
    for step in range(400):
        commits = batch.step(for_all=step % 40 == 39)
        assert len(commits) == (100 if step % 40 == 39 else 0)
    assert 300 <= len(batch.waits) <= 400
    await batch.add(1, attempts=2, is_streamed=False)
    assert [commit.claim.id for _ in range(3) for commit in batch.step()] == ["100"] * 3


async def test_an_unstreamed_request_is_cancelled_and_times_out_between_its_checkpoints(queue, start_worker):
    """With these settings, nothing but the cancel or the deadline itself can cause a commit."""
    with StepGate() as gate:
        start_worker(gate=gate, lease_seconds=6000, before_serving=put_off_checkpoints)
        request = token_request([5], ENDLESS) | {"output": "final"}
        await queue.add("cancelled", request)
        await gate.allow_until(lambda: queue.has_progress("cancelled"))
        await gate.allow(50)
        await queue.add("overdue", request, deadline=await now_ms(queue.redis) + 1000)
        await assert_cut_short(queue, "overdue", [5], "deadline_exceeded")
        assert await queue.redis.llen(KEYS.progress("cancelled")) == 1
        await queue.redis.set(KEYS.cancel("cancelled"), 1, ex=60)
        assert len(await assert_cut_short(queue, "cancelled", [5], "cancelled")) >= 50


def put_off_checkpoints():
    from tailrace_worker import worker

    lifecycle.CHECKPOINT_SECONDS = worker.CHECKPOINT_SECONDS = 6000


async def test_generate_streams_only_if_someone_could_follow_or_it_has_logprobs(queue, redis_url):
    async with AsyncClient(redis_url) as client:
        for request, request_id in [
            ("text", None),
            (token_request([5], 9), None),
            (token_request([5], 9), "known"),
            (token_request([5], 9, logprobs=0), None),
            (token_request([5], 9) | {"output": "cumulative"}, None),
        ]:
            length = await queue.redis.xlen(KEYS.requests)
            generating = asyncio.create_task(client.generate(request, id=request_id))
            while await queue.redis.xlen(KEYS.requests) == length:
                assert not generating.done()
            await end_tasks(generating)
    bodies = [
        msgspec.msgpack.decode(fields[b"body"]) for _, fields in await queue.redis.xrange(KEYS.requests)
    ]
    assert [body.get("output") for body in bodies] == ["final", "final", None, None, "cumulative"]
