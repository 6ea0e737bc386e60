"""Each of Qwen's vision models agrees with transformers, and keeps its bits under each feature."""

import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tailrace import AsyncClient, Request, Sampling
from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.kv_transfer.messages import TransferCounts
from tests.support.engines import Rig, Stream, ask, content, split
from tests.support.heads import add_mtp, save_tiny_eagle3
from tests.support.images import noise
from tests.support.qwen_vl import (
    CONFIGS,
    IMAGE_ID,
    VIDEO_ID,
    clip,
    reference_inputs,
    reference_logprobs,
    reference_model,
    watch,
)
from tests.support.raw_queue import RawQueue, joined
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

QUICK = "qwen2_5_vl", "qwen3_vl"


def sampling(max_tokens=16, **options):
    """transformers would take a placeholder's token in an output for an image."""
    usual = {
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "logit_bias": {IMAGE_ID: -100, VIDEO_ID: -100},
    }
    return Sampling(max_tokens=max_tokens, **usual | options)


QUESTION = "Which of these is the quick brown fox, and which is the lazy dog in the forest?"
PROMPTS = [
    ["Look:", noise(1, 70, 50), "and", noise(2, 17, 90), noise(3, 8, 8), QUESTION],
    [clip(4, frames=5, columns=4, rows=2, fps=0.7), "Then", noise(5, 40, 24), QUESTION],
    [
        "A",
        clip(6, frames=4, columns=1, rows=2, fps=0.012),
        QUESTION,
    ],  # Qwen2.5-VL's positions pass its table.
    [noise(7, 200, 150), QUESTION],  # It is scaled down.
]
REQUESTS = [
    watch(*PROMPTS[0], sampling=sampling()),
    watch(*PROMPTS[1], sampling=sampling(temperature=1.0, seed=1, n=3)),
    watch(
        *PROMPTS[2], sampling=sampling(allowed_token_ids=[7, 8])
    ),  # It repeats itself, so drafts are accepted.
    watch(*PROMPTS[3], sampling=Sampling(max_tokens=8, temperature=0, beam_width=3)),
    ask("Paris is", max_tokens=40, ignore_eos=True, logprobs=0),
    Request(
        prompt_embeds=np.random.default_rng(0).normal(size=(9, 64)).astype(np.float32), sampling=sampling()
    ),
]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CONFIGS],
)
def rig(request, qwen_vl):
    return Rig(str(qwen_vl(request.param)))


def new_core(rig, **options):
    return rig.core(
        **{"threads": 1, "max_seqs": 12, "kv_cache_tokens": 2048, "ngram_speculation": False} | options
    )


def each_alone(rig):
    """Each request by itself, in one chunk and with nothing cached."""
    core = new_core(rig, prefix_caching=False, image_cache_bytes=1)
    return [content(rig.one(request, core)) for request in REQUESTS]


@pytest.fixture(scope="module")
def alone(rig):
    return each_alone(rig)


def together(rig, core):
    return list(map(content, rig.run(REQUESTS, core)))


def assert_agrees(outputs, model, inputs):
    for output in outputs:
        expected = reference_logprobs(model, inputs, output.token_ids)
        torch.testing.assert_close(torch.tensor(output.logprobs.logprobs), expected, atol=5e-4, rtol=0)


def test_images_of_several_shapes_and_videos_agree_with_transformers(rig, alone):
    model = reference_model(folder := rig.checkpoint.folder)
    for parts, (outputs, _, _, prompt_tokens, _) in zip(PROMPTS[:3], alone, strict=False):
        inputs = reference_inputs(folder, parts)
        assert prompt_tokens == inputs["input_ids"].shape[1]
        assert_agrees(outputs, model, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2},
        {"max_step_tokens": 13},
        {"max_step_tokens": 40, "run_ahead": True, "cuda_graphs": True},
    ],
    ids=["crowd", "chunked", "padded and ahead"],
)
def test_a_crowd_and_the_prefix_cache_change_no_bit(rig, alone, options):
    core = new_core(rig, **options)
    assert together(rig, core) == alone
    again = rig.run(REQUESTS, core)
    assert list(map(content, again)) == alone
    assert all(result.usage.prompt_tokens - result.usage.cached_tokens <= 16 for result in again[:4])


def test_an_image_one_token_at_a_time_changes_no_bit(rig, alone):
    assert content(rig.one(REQUESTS[0], new_core(rig, max_step_tokens=1, max_seqs=1))) == alone[0]


@pytest.mark.parametrize("padded", [False, True])
def test_drafts_change_no_bit(rig, alone, padded):
    options = {"run_ahead": padded, "cuda_graphs": padded, "max_step_tokens": 40}
    core = new_core(rig, ngram_speculation=True, speculation_backoff=False, **options)
    assert together(rig, core) == alone
    assert 0 < core.load().accepted_tokens < core.load().drafted_tokens


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preemption_changes_no_bit(rig, alone, preemption):
    core = new_core(rig, kv_cache_tokens=208, preemption=preemption, swap_tokens=8192)
    assert together(rig, core) == alone
    assert core.load().preemptions


def test_a_resume_changes_no_bit(rig, alone):
    streams = [Stream(request) for request in REQUESTS]
    rig.serve(streams, new_core(rig), steps=7)
    assert any(stream.progress and not stream.finished for stream in streams)
    rig.serve(streams, new_core(rig, max_step_tokens=50))
    assert [content(stream.merged()) for stream in streams] == alone


@pytest.mark.slow
async def test_a_killed_workers_requests_go_on_with_the_same_bits(rig, redis_client, redis_url):
    queue, folder = RawQueue(redis_client), rig.checkpoint.folder
    requests = {str(n): watch(*parts, sampling=sampling(100)) for n, parts in enumerate(PROMPTS[:2])}
    with StepGate() as gate, WorkerProcess(redis_url, folder, lease_seconds=600, gate=gate) as killed:
        await killed.ready()
        async with AsyncClient(redis_url) as client:
            await client.submit_many(list(requests.values()), ids=list(requests))
        for name in requests:
            await gate.allow_until(partial(queue.has_progress, name))
        killed.send_signal(signal.SIGKILL)
        await killed.exited()
    await queue.lapse_all()
    with WorkerProcess(redis_url, folder, name="survivor", max_step_tokens=50) as survivor:
        await survivor.ready()
        for name, expected in zip(requests, rig.run(requests.values(), new_core(rig)), strict=True):
            entries = await queue.finished(name)
            assert joined(entries, "token_ids") == expected.outputs[0].token_ids
            assert entries[-1]["outputs"][0]["cumulative_logprob"] == expected.outputs[0].cumulative_logprob
            assert (entries[-1]["metrics"]["worker"], entries[-1]["metrics"]["attempts"]) == ("survivor", 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl"], ids=["MTP", "EAGLE-3 beside DeepStack"])
def test_a_draft_head_changes_no_bit(qwen_vl, tmp_path, name):
    folder = shutil.copytree(qwen_vl(name), tmp_path / "model")
    if name == "qwen3_5":
        rig, head = Rig(str(add_mtp(folder))), {"mtp_speculation": True}
    else:
        rig, head = Rig(str(folder)), {"draft_model": save_tiny_eagle3(folder, tmp_path / "head")}
    core = new_core(rig, **head, speculation_backoff=False, max_step_tokens=40, cuda_graphs=True)
    assert together(rig, core) == each_alone(rig)
    assert core.load().drafted_tokens


def test_kv_from_a_store_changes_no_bit(qwen_vl):
    rig = Rig(str(qwen_vl("qwen3_vl")))
    core = new_core(rig, kv_host_bytes=2**24, kv_load="always")
    computed = together(rig, core)
    core.scheduler.kv.reset_prefix_cache()
    assert together(rig, core) == computed
    assert core.load().attached(TransferCounts).loaded


@pytest.mark.parametrize("name", QUICK)
def test_an_adapter_agrees_with_peft(qwen_vl, tmp_path, name):
    torch.manual_seed(0)
    targets = r".*language_model.*\.(q|k|down)_proj"
    model = get_peft_model(
        reference_model(qwen_vl(name)), LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    model.requires_grad_(False).save_pretrained(str(tmp_path))
    engine = Engine(EngineConfig(model=str(qwen_vl(name)), kv_cache_tokens=512, lora=(f"tuned={tmp_path}",)))
    tuned, plain = engine.generate(
        [watch(*PROMPTS[1], sampling=sampling(), lora=lora) for lora in ("tuned", None)]
    )
    assert tuned.outputs != plain.outputs
    assert_agrees(tuned.outputs, model.get_base_model(), reference_inputs(qwen_vl(name), PROMPTS[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [("qwen3_5", {"pipeline_parallel": 2}), ("qwen3_vl_moe", {"pipeline_parallel": 2, "tensor_parallel": 2})],
    ids=["stages", "stages and shards"],
)
def test_a_split_model_gives_the_same_output(qwen_vl, name, ranks):
    rig = Rig(str(qwen_vl(name)))
    options = {"max_step_tokens": 40, "max_seqs": 12, "kv_cache_tokens": 1024, "cuda_graphs": True}
    with split(rig, **ranks, **options, speculation_backoff=False) as core:
        found, expected = together(rig, core), each_alone(rig)
    if "tensor_parallel" not in ranks:
        assert found == expected
    for (outputs, *_), (wanted, *_) in zip(found, expected, strict=True):
        for ours, theirs in zip(outputs, wanted, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)


def test_stages_that_would_part_deepstacks_layers_are_refused(qwen_vl):
    with pytest.raises(
        TailraceError, match=r"--pipeline-parallel is 3, but can be at most 2: .* the 2 layers"
    ):
        Rig(str(qwen_vl("qwen3_vl"))).core(pipeline_parallel=3)
