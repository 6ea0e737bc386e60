"""whisper-tiny behind real Redis and worker processes."""

import base64
import json
import signal

import numpy as np
import pytest
import soxr

from tailrace import AsyncClient, Request, RequestFailedError, Sampling, WireLimits
from tests.support.audio import END, ENGLISH, RATE, SPANISH, as_file
from tests.support.raw_queue import KEYS, RawQueue, joined
from tests.support.redis import eventually
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

LONG = np.concatenate([ENGLISH, np.zeros(22 * RATE, np.float32), ENGLISH])


@pytest.mark.slow
async def test_a_batch_of_good_and_bad_audio_with_a_kill_in_the_second_window(
    redis_url, redis_client, real_whisper
):
    queue = RawQueue(redis_client)
    long = Request(audio=as_file(LONG), sampling=Sampling(temperature=0.4, seed=5, logprobs=1))
    bad = {
        "is corrupt": as_file(ENGLISH)[:30],
        "is empty": b"",
        "NaN or infinite": np.full(RATE, np.nan, np.float32),
        r"shape \[2, 3, 4\]": np.zeros((2, 3, 4), np.float32),
        "the limit is 40 s": as_file(np.zeros(41 * RATE), format="FLAC"),
    }

    async def tokens_sent():
        return joined(await queue.entries("long"), "token_ids")

    async def has_grown():
        return await redis_client.llen(KEYS.progress("long")) > records

    options = {"max_seqs": 12, "max_audio_seconds": 40, "kv_cache_tokens": 2048}
    with (
        StepGate() as gate,
        StepGate() as survivors_gate,
        WorkerProcess(redis_url, real_whisper, lease_seconds=600, gate=gate, **options) as killed,
        WorkerProcess(redis_url, real_whisper, name="survivor", gate=survivors_gate, **options) as survivor,
    ):
        await killed.ready()
        await survivor.ready()
        survivor.send_signal(signal.SIGSTOP)
        # With so low a limit, files and tensors travel as blobs.
        async with AsyncClient(redis_url, limits=WireLimits(max_entry_bytes=100_000)) as client:
            await client.submit(long, id="long")
            records = later_steps = 0
            while later_steps < 4:
                await gate.allow()
                await eventually(has_grown, seconds=120)
                records += 1
                later_steps += END in await tokens_sent()
            killed.kill()
            assert (await tokens_sent()).count(END) == 1
            await queue.lapse_all()

            await client.submit(long, id="undisturbed")
            await client.submit({"audio": (soxr.resample(SPANISH, RATE, 22_050), 22_050)}, id="tensor")
            body = {"audio": base64.b64encode(as_file(ENGLISH, format="FLAC")).decode()}
            await redis_client.xadd(KEYS.requests, {"id": "json", "json": json.dumps(body)})
            bad_ids = await client.submit_many([Request(audio=audio) for audio in bad.values()])
            survivor.send_signal(signal.SIGCONT)
            for request_id in bad_ids:  # These fail with no step, and meanwhile the others join one batch.
                await queue.finished(request_id)
            await survivors_gate.blocks_in_use()
            survivors_gate.open()

            resumed, undisturbed, spanish, english = [
                await client.result(name, timeout=200) for name in ("long", "undisturbed", "tensor", "json")
            ]
            for request_id, message in zip(bad_ids, bad, strict=True):
                with pytest.raises(RequestFailedError, match=message):
                    await client.result(request_id, timeout=200)

    assert (resumed.metrics.worker, resumed.metrics.attempts) == ("survivor", 2)
    assert (resumed.outputs, resumed.transcript) == (undisturbed.outputs, undisturbed.transcript)
    assert await tokens_sent() == resumed.outputs[0].token_ids  # No token was sent twice.
    assert ["morning" in segment.text for segment in resumed.transcript.segments] == [True, True]
    assert english.metrics.first_scheduled_ms < undisturbed.metrics.last_token_ms
    assert (spanish.transcript.language, english.transcript.language) == ("es", "en")
    assert "station in the morning" in english.text
