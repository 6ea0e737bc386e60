"""Real workers parse a forced reply in each format, also when it moves to another worker part-way."""

from functools import partial

import pytest
from msgspec.structs import replace

from tailrace import AsyncClient
from tests.support.reply_formats import CALLS, FAMILIES, TOOLS, fields_of, save_speaker, wanting, with_family
from tests.support.signing import SECRET
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

MOVES = 8


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return save_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", FAMILIES)
async def test_a_reply_has_the_same_fields_wherever_its_worker_dies(
    queue, redis_url, speaker, tmp_path, name
):
    family, model = FAMILIES[name], tmp_path / "model"
    tokenizer = with_family(speaker, model, family.template)
    thought = "A call would help here, so I shall make two."
    script = tokenizer.encode(family.thinking % thought + family.calls(CALLS), add_special_tokens=False)
    request = wanting(script, tools=TOOLS, tool_choice="auto")
    (key := tmp_path / "key").write_text(SECRET)
    worker = partial(WorkerProcess, redis_url, str(model), signing_key_file=key, lease_seconds=600)

    async with AsyncClient(redis_url, signing_key=SECRET) as client:
        # The requests start at different steps, so each is at another token when the worker dies.
        with StepGate() as gate, worker(name="first", gate=gate) as first:
            await first.ready()
            for number in range(MOVES):
                await client.submit(request, id=str(number))
                await gate.allow_until(partial(queue.has_progress, str(number)))
                if number < MOVES - 1:
                    await gate.allow(len(script) // (MOVES + 3) - 3)
        await queue.lapse_all()
        with worker(name="later") as later:
            await later.ready()
            whole = await client.generate(replace(request, output="final"), timeout=60)
            moved = [await client.result(str(number), timeout=60) for number in range(MOVES)]

    assert fields_of(whole.outputs[0]) == (thought, "", CALLS)
    assert moved[-1].metrics.attempts == 2
    for result in moved:
        assert result.outputs == whole.outputs
        assert result.usage.reasoning_tokens == whole.usage.reasoning_tokens > 0
