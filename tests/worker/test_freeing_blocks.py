"""A request that must stop gives up its KV blocks. The model is the stand-in, behind a step gate."""

import signal

import pytest

from tailrace.control.status import now_ms
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.redis import eventually
from tests.support.step_gate import StepGate
from tests.support.workers import ENDLESS, assert_cut_short

PROMPT, BLOCKS = [5] * 40, 3


@pytest.fixture
def gate():
    with StepGate() as gate:
        yield gate


async def hold_in_the_fourth_step(queue, gate, request_id):
    await queue.add(request_id, token_request(PROMPT, ENDLESS))
    await gate.allow(3)
    assert await gate.blocks_in_use() == BLOCKS

    async def has_three_tokens():
        return len(joined(await queue.entries(request_id), "token_ids")) == 3

    await eventually(has_three_tokens)


async def test_a_cancel_or_deadline_frees_the_blocks_before_the_next_step(queue, start_worker, gate):
    start_worker(gate=gate)

    async def set_the_key_alone(name):
        await queue.redis.set(KEYS.cancel(name), 1, ex=60)

    async def pass_the_deadline(name):  # Moving the deadline spares a wait.
        await queue.redis.hset(KEYS.state(name), "deadline", await now_ms(queue.redis))

    for name, interrupt, code in [
        ("announced", queue.cancel, "cancelled"),
        ("silent", set_the_key_alone, "cancelled"),
        ("overdue", pass_the_deadline, "deadline_exceeded"),
    ]:
        await hold_in_the_fourth_step(queue, gate, name)
        await interrupt(name)
        assert len(await assert_cut_short(queue, name, PROMPT, code)) == 3
        await gate.allow()
        assert await gate.blocks_in_use() == 0
        await gate.allow()


async def workers_record(queue, name):
    return [record for record in await queue.redis.hvals(KEYS.workers) if name.encode() in record]


async def test_a_fenced_worker_drops_its_output_and_frees_the_blocks(queue, start_worker, gate):
    fenced = start_worker("fenced", gate=gate, lease_seconds=600, max_seqs=1)
    await hold_in_the_fourth_step(queue, gate, "r")
    fenced.send_signal(signal.SIGSTOP)
    await gate.allow(2)  # The fenced core samples tokens that its successor will sample too.
    await gate.blocks_in_use()

    async def has_moved():
        return (await queue.state("r"))["worker"] == "successor"

    await queue.lapse_all()
    start_worker("successor")
    await eventually(has_moved)
    await queue.cancel("r")
    await assert_cut_short(queue, "r", PROMPT, "cancelled")
    entries = await queue.entries("r")

    fenced.send_signal(signal.SIGCONT)
    await eventually(lambda: fenced.logged("lease lost"))
    record = await workers_record(queue, "fenced")

    async def has_run_since():
        return await workers_record(queue, "fenced") != record

    await eventually(has_run_since)  # A later heartbeat shows that the abort has left for the core.
    await gate.allow()
    assert await gate.blocks_in_use() == 0
    assert await queue.entries("r") == entries
