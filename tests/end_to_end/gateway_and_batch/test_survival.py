"""Embeddings and transcriptions survive the same queue events as completions do."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tailrace.redis_io.keys import QueueKeys
from tests.support.audio import as_file, noise
from tests.support.gateway import KEY_FLAGS, KEYS, GatewayProcess
from tests.support.redis import eventually, wait_until
from tests.support.step_gate import StepGate
from tests.support.workers import TAILRACE, WorkerProcess

SOUND = as_file(noise(2))
CALLS = {
    "bert": lambda client, model: client.embeddings.create(model=model, input=["a fox", "water"]),
    "speech": lambda client, model: client.audio.transcriptions.create(model=model, file=SOUND),
}


@pytest.mark.parametrize("kind", CALLS)
async def test_a_waiting_call_takes_room_and_is_cancelled_when_its_client_leaves(site, kind):
    queue = f"unserved-{kind}"
    with GatewayProcess(site.url, *KEY_FLAGS, f"--queue={queue}", "--max-queue-length=1") as gateway:
        async with openai.AsyncOpenAI(
            base_url=f"{gateway.url}/v1", api_key=KEYS["bob"], max_retries=0
        ) as client:
            waiting = asyncio.create_task(CALLS[kind](client, queue))
            await eventually(lambda: site.length(queue) == 1)
            with pytest.raises(openai.RateLimitError):
                await CALLS[kind](client, queue)
            waiting.cancel()
            keys = QueueKeys(queue=queue)
            await eventually(lambda: site.call("XLEN", keys.cancels) == 1)
    assert "b'bob'" in repr(site.call("XRANGE", keys.requests, "-", "+"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", CALLS)
def test_a_call_by_an_alias_of_a_sharded_queue_outlives_its_worker(
    site, client, ranker, random_whisper, kind
):
    """The first worker takes the call and never steps."""
    model, queue = ranker[0] if kind == "bert" else random_whisper, f"doomed-{kind}"
    options = {"queue": queue, "device": "cpu"}
    subprocess.run([TAILRACE, "shards", queue, "3", "--redis", site.url], check=True)
    with StepGate() as gate, ThreadPoolExecutor(1) as pool:
        with WorkerProcess(site.url, model, gate=gate, lease_seconds=4, **options) as doomed:
            doomed.wait_until_ready()
            subprocess.run([TAILRACE, "alias", f"live-{kind}", queue, "--redis", site.url], check=True)
            wait_until(lambda: f"live-{kind}" in [listed.id for listed in client.models.list()])
            answer = pool.submit(CALLS[kind], client.with_options(timeout=180), f"live-{kind}")
            asyncio.run(gate.blocks_in_use())
        with WorkerProcess(site.url, model, **options):
            found, expected = answer.result(), CALLS[kind](client, kind)
    if kind == "speech":
        assert found.text == expected.text
    else:
        np.testing.assert_allclose(
            *([item.embedding for item in r.data] for r in (found, expected)), atol=1e-5
        )
