"""Each kind of state that a resume rebuilds, with the real engine on a small random checkpoint."""

import signal
from functools import partial

import msgspec
import pytest

from tailrace.wire.messages import StructuredOutputs
from tests.support.engines import Rig, Stream, ask, content
from tests.support.raw_queue import KEYS, token_request
from tests.support.step_gate import StepGate
from tests.support.stream_checker import assemble
from tests.support.workers import WorkerProcess

SAMPLED = {"temperature": 1.0, "ignore_eos": True, "max_tokens": 12, "logprobs": 2}


@pytest.fixture(scope="module")
def rig(tiny_model):
    return Rig(tiny_model)


def crash_after_every_commit(rig, request):
    """Returns the result, and what readers had been sent at each crash: its tokens and its text."""
    stream, sent = Stream(request), []
    while not stream.finished:
        commits = len(stream.progress)
        for steps in range(1, 5):  # Resumed beams are prefilled in more than one step.
            if len(stream.progress) == commits:
                rig.serve([stream], rig.default_core, steps=steps)
        assert stream.finished or len(stream.progress) > commits
        outputs = [output for entry in stream.entries for output in entry.outputs]
        sent.append(([t for o in outputs for t in o.token_ids], "".join(o.text for o in outputs)))
    assert len(sent) > 2
    assert content(stream.merged()) == content(rig.one(request))
    return stream.merged(), sent[:-1]


@pytest.mark.parametrize(
    "options",
    [
        {"output": "delta", "prompt_logprobs": 1},
        {"output": "cumulative"},
        {"output": "final"},
        {"n": 3},
        {"n": 2, "best_of": 3},
        {"beam_width": 3, "n": 2, "temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": 1.0},
        {"ignore_eos": False, "structured_outputs": StructuredOutputs(regex="[a-f]{5}-[0-9]{5}")},
    ],
    ids=lambda options: "-".join(map(str, options)),
)
def test_a_crash_after_every_commit_changes_nothing(rig, options):
    crash_after_every_commit(rig, ask("Paris is", **SAMPLED | options))


def spelling(text, **options):
    """A request whose output can only be `text`."""
    return ask("Paris is", structured_outputs=StructuredOutputs(choice=[text]), **options)


def test_half_a_character_is_held_back_across_a_crash(rig):
    result, sent = crash_after_every_commit(rig, spelling("xΩ𝄞y"))
    assert result.text == "xΩ𝄞y"
    assert [text for _, text in sent].count("xΩ") == 4  # The clef is four tokens of a byte each.


@pytest.mark.parametrize(("whole", "expected"), [("1QZXJ2", "1"), ("1QZX2", "1QZX2")])
def test_the_start_of_a_stop_string_is_held_back_across_a_crash(rig, whole, expected):
    result, sent = crash_after_every_commit(rig, spelling(whole, stop=["QZXJ"]))
    assert result.text == expected
    assert [text for _, text in sent[:4]] == ["1"] * 4


async def test_after_a_kill_another_worker_gives_the_same_bytes_even_with_no_seed(
    queue, redis_topology, redis_url, tiny_model
):
    sampled = token_request([9] * 20, **SAMPLED | {"max_tokens": 200})
    grammar = {"ignore_eos": False, "structured_outputs": {"regex": "[a-zé日]{300}"}}
    samplings = {
        "grammar": grammar,
        "unseeded": {},
        "unseeded-too": {},
        "samples": {"n": 2, "seed": 3, "frequency_penalty": 0.2, "prompt_logprobs": 1},
        "beams": {"beam_width": 3, "temperature": 0},
    }

    async def submit(number, name):
        """An unset seed comes from the stream ID, so both runs use the same ones."""
        body = msgspec.msgpack.encode(sampled | {"sampling": sampled["sampling"] | samplings[name]})
        await queue.redis.xadd(KEYS.requests, {"id": name, "body": body}, id=f"1-{number}")

    async def answers():
        return {name: assemble(await queue.finished(name), "delta") for name in samplings}

    with (
        StepGate() as gate,
        WorkerProcess(redis_url, tiny_model, lease_seconds=600, gate=gate) as killed,
        WorkerProcess(redis_url, tiny_model, name="survivor") as survivor,
    ):
        await killed.ready()
        await survivor.ready()
        survivor.send_signal(signal.SIGSTOP)
        for number, name in enumerate(samplings):
            await submit(number, name)
            await gate.allow_until(partial(queue.has_progress, name))
        await gate.allow(5)
        killed.kill()
        await queue.lapse_all()
        survivor.send_signal(signal.SIGCONT)
        resumed = await answers()
        for name in samplings:
            metrics = (await queue.finished(name))[-1]["metrics"]
            assert (metrics["worker"], metrics["attempts"]) == ("survivor", 2)

        redis_topology.empty()
        for number, name in enumerate(samplings):
            await submit(number, name)
        assert await answers() == resumed
    assert resumed["unseeded"] != resumed["unseeded-too"]
