import asyncio
import signal
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np

from tailrace import AsyncClient
from tailrace.wire.codec import encode_json
from tailrace.wire.messages import Request
from tailrace.wire.requests import WireLimits, encode_request
from tailrace_worker.preprocess import INLINE_BYTES, MEDIA_THREADS, Preprocessor
from tests.support.engines import ask
from tests.support.images import data_url, file_of, greedy, look, noise, processed, url_part
from tests.support.raw_queue import RawQueue, joined
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess


async def test_each_form_is_served_beside_text_and_bad_images_and_survives_a_kill(
    rig, processor, redis_client, redis_url, tiny_vision_model
):
    queue, long = RawQueue(redis_client), {"sampling": greedy(300)}
    inputs = processed(processor, [noise(5), "Why?"])
    in_msgpack = {
        "bytes": look(noise(1), "and", noise(2), **long),
        "url": look(url_part(data_url(noise(3))), **long),
        "pixels": look(np.asarray(noise(4, 400, 300)), **long),
        "processed": Request(
            prompt_token_ids=inputs["input_ids"][0].tolist(),
            mm_inputs={"pixel_values": inputs["pixel_values"]},
            **long,
        ),
        "text": ask("Paris is", max_tokens=300, ignore_eos=True, logprobs=0),
    }
    in_json = {f"{name}-json": request for name, request in in_msgpack.items()}
    good = in_msgpack | in_json
    bad = {
        "whole image file": look(file_of(noise(1), "JPEG")[:-600]),
        "never opened": look(url_part("https://example.invalid/cat.png")),
        "finite": look(np.full((8, 8, 3), np.inf)),
    }
    with (
        StepGate() as gate,
        WorkerProcess(redis_url, tiny_vision_model, lease_seconds=600, gate=gate) as killed,
        WorkerProcess(redis_url, tiny_vision_model, name="survivor", max_step_tokens=50) as survivor,
    ):
        await killed.ready()
        await survivor.ready()
        survivor.send_signal(signal.SIGSTOP)
        async with AsyncClient(redis_url) as client:
            for name, request in in_msgpack.items():
                await client.submit(request, id=name)
            refusals = {expected: await client.submit(request) for expected, request in bad.items()}
        for name, request in in_json.items():
            await queue.add(name, json=encode_json(request))
        for name in good:
            await gate.allow_until(partial(queue.has_progress, name))
        killed.kill()
        await queue.lapse_all()
        survivor.send_signal(signal.SIGCONT)

        for name, alone in zip(good, rig.run(good.values()), strict=True):
            entries = await queue.finished(name)
            assert joined(entries, "token_ids") == alone.outputs[0].token_ids
            assert entries[-1]["outputs"][0]["cumulative_logprob"] == alone.outputs[0].cumulative_logprob
            assert (entries[-1]["metrics"]["worker"], entries[-1]["metrics"]["attempts"]) == ("survivor", 2)
        for expected, name in refusals.items():
            error = (await queue.finished(name))[-1]["error"]
            assert error["code"] == "invalid_request"
            assert expected in error["message"]


def preprocessor_that_calls(open):
    async def load(claim):
        return SimpleNamespace(blobs={}, progress=[], envelope=SimpleNamespace(priority=0))

    def process_inputs(request, *_, **__):
        return SimpleNamespace(core_request=None, opened=open(request))

    consumer = SimpleNamespace(load=load, limits=WireLimits())
    frontend = SimpleNamespace(process_inputs=process_inputs)
    return Preprocessor(consumer, frontend, None, None, None, 600)


def claim_of(request):
    fields = encode_request(request, "id", {}).fields
    size = len(fields[b"body"])
    return SimpleNamespace(
        id="id", fields=fields, size=size, prefix="", entry_id="1-0", arrival_ms=0, tenant=""
    )


async def test_even_a_tiny_image_is_processed_off_the_event_loop():
    preprocessor = preprocessor_that_calls(lambda _: threading.current_thread())
    text, image = claim_of(Request(prompt="Hello")), claim_of(look(noise(1, 2, 2)))
    assert image.size < INLINE_BYTES
    assert (await preprocessor.open(text)).opened is threading.current_thread()
    assert (await preprocessor.open(image)).opened is not threading.current_thread()


async def test_a_burst_of_images_and_audio_is_processed_two_at_a_time_and_holds_up_no_text():
    begun, may_end = [], threading.Event()

    def open(request):
        if request.prompt is None:
            assert threading.current_thread() is not threading.main_thread()
            begun.append(request)
            may_end.wait()

    preprocessor = preprocessor_that_calls(open)
    media = look(noise(1, 2, 2)), Request(audio=b"RIFF"), Request(prompt_token_ids=[3], mm_inputs={})
    burst = asyncio.gather(*(preprocessor.open(claim_of(request)) for request in media * 20))
    try:
        async with asyncio.timeout(20):
            while len(begun) < MEDIA_THREADS:
                await asyncio.sleep(0.01)
            await preprocessor.open(claim_of(Request(prompt="a" * 2 * INLINE_BYTES)))
        assert len(begun) == MEDIA_THREADS
    finally:
        may_end.set()
        await burst
