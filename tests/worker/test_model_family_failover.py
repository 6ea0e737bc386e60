"""Other families than Llama through the queue, with a worker killed half way."""

import signal
from functools import partial

import msgspec
import pytest

from tailrace.control.status import live_workers
from tests.support.checkpoints import save_random_decoder
from tests.support.engines import Rig, ask
from tests.support.families import FAMILIES, save_family
from tests.support.fp8_checkpoints import save_fp8
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

SAMPLING = {"temperature": 1.0, "seed": 5, "ignore_eos": True, "max_tokens": 80, "logprobs": 0}
PROMPTS = {"long": list(range(3, 60)), "short": [9, 8, 7]}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("family", "fp8"), [("mistral", False), ("mistral", True), ("gemma2", False)])
async def test_after_a_kill_another_worker_goes_on_past_the_window(queue, redis_url, tmp_path, family, fp8):
    model = str(save_random_decoder(tmp_path / "model", family, sliding_window=21, head_dim=16))
    if fp8:
        save_fp8(model, tmp_path / "fp8", "dynamic")
        model = str(tmp_path / "fp8")
    stated = ("transformers", False) if family == "gemma2" else ("tailrace", True)
    for expected, entries in await killed_half_way(queue, redis_url, model, stated):
        assert joined(entries, "token_ids") == expected.token_ids


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("family", list(reversed(FAMILIES)))
async def test_after_a_kill_every_family_goes_on_with_the_same_bits(queue, redis_url, tmp_path, family):
    for expected, entries in await killed_half_way(queue, redis_url, str(save_family(tmp_path, family))):
        assert joined(entries, "token_ids") == expected.token_ids
        assert entries[-1]["outputs"][0]["cumulative_logprob"] == expected.cumulative_logprob


async def killed_half_way(queue, redis_url, model, stated=("tailrace", True)):
    """Each prompt's undisturbed output, and its result entries after a SIGKILL."""
    with (
        StepGate() as gate,
        WorkerProcess(redis_url, model, lease_seconds=600, gate=gate) as killed,
        WorkerProcess(redis_url, model, name="survivor", max_step_tokens=32) as survivor,
    ):
        undisturbed = Rig(model).run([ask(prompt, **SAMPLING) for prompt in PROMPTS.values()])
        await killed.ready()
        await survivor.ready()
        [loaded] = survivor.logged("loaded")
        assert (loaded["implementation"], loaded["same_bytes"]) == stated
        assert {(w.implementation, w.same_bytes) for w in await live_workers(queue.redis, KEYS)} == {stated}
        survivor.send_signal(signal.SIGSTOP)
        for name, prompt in PROMPTS.items():
            body = msgspec.msgpack.encode(token_request(prompt, **SAMPLING))
            await queue.redis.xadd(KEYS.requests, {"id": name, "body": body})
            await gate.allow_until(partial(queue.has_progress, name))
        await gate.allow(5)
        killed.kill()
        await queue.lapse_all()
        survivor.send_signal(signal.SIGCONT)
        results = [await queue.finished(name) for name in PROMPTS]
    for entries in results:
        assert (entries[-1]["metrics"]["worker"], entries[-1]["metrics"]["attempts"]) == ("survivor", 2)
    return zip((result.outputs[0] for result in undisturbed), results, strict=True)
