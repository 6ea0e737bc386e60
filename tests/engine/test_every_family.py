"""Each feature of the engine keeps the bits of models with experts, recurrent layers or latent attention."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace.wire.errors import TailraceError
from tests.support.engines import Rig, Stream, ask, content, split
from tests.support.families import EACH_FAMILY, save_family
from tests.support.models import random_prompts

SHARED, *ENDS = (prompt.tolist() for prompt in random_prompts(70, 5, 30, 1, 11, 17))
LONG = {"max_tokens": 24, "ignore_eos": True, "logprobs": 0}
REQUESTS = [
    ask(SHARED + ENDS[0], **LONG),
    ask(SHARED + ENDS[1], **LONG, temperature=1.0, seed=1, n=3),
    ask(SHARED + ENDS[2], **LONG, allowed_token_ids=[7, 8]),  # It repeats itself, so drafts are accepted.
    ask(SHARED + ENDS[3], max_tokens=12, beam_width=3),
    ask(ENDS[4], **LONG, prompt_logprobs=1),
]


@pytest.fixture(scope="module", params=EACH_FAMILY)
def rig(request, tmp_path_factory):
    return Rig(str(save_family(tmp_path_factory.mktemp("family"), request.param)))


def new_core(rig, **options):
    return rig.core(**{"threads": 1, "max_seqs": 8, "kv_cache_tokens": 2048} | options)


@pytest.fixture(scope="module")
def alone(rig):
    """Each request by itself, in one chunk and with nothing cached."""
    core = new_core(rig, prefix_caching=False)
    return [content(rig.one(request, core)) for request in REQUESTS]


def together(rig, core):
    return list(map(content, rig.run(REQUESTS, core)))


def test_logprobs_agree_with_transformers(rig, alone):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    reference = AutoModelForCausalLM.from_pretrained(rig.checkpoint.folder, **options).requires_grad_(False)
    for request, (outputs, *_) in zip(REQUESTS[:2], alone, strict=False):
        for output in outputs:
            prompt, tokens = request.prompt_token_ids, torch.tensor(output.token_ids)
            logits = reference(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(dim=1)[range(len(tokens)), tokens]
            torch.testing.assert_close(torch.tensor(output.logprobs.logprobs), expected, atol=5e-4, rtol=0)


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
    assert all(result.usage.cached_tokens >= 64 for result in again[:4])


@pytest.mark.parametrize("padded", [False, True])
def test_drafts_change_no_bit(rig, alone, padded):
    options = {"run_ahead": padded, "cuda_graphs": padded, "max_step_tokens": 40, "max_seqs": 16}
    core = new_core(rig, ngram_speculation=True, speculation_backoff=False, **options)
    assert together(rig, core) == alone
    assert 0 < core.load().accepted_tokens < core.load().drafted_tokens


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preemption_changes_no_bit(rig, alone, preemption):
    core = new_core(rig, kv_cache_tokens=192, preemption=preemption, swap_tokens=8192)
    assert together(rig, core) == alone
    assert core.load().preemptions


def test_a_resume_changes_no_bit(rig, alone):
    streams = [Stream(request) for request in REQUESTS]
    rig.serve(streams, new_core(rig), steps=9)
    assert any(stream.progress and not stream.finished for stream in streams)
    rig.serve(streams, new_core(rig, max_step_tokens=50))
    assert [content(stream.merged()) for stream in streams] == alone


def test_later_questions_find_a_long_document_cached(rig):
    document, *questions = (prompt.tolist() for prompt in random_prompts(1000, 12, 15, 9, 14, seed=1))
    core = rig.core(threads=1, kv_cache_tokens=None)
    cached = [rig.one(ask(document + each, max_tokens=4), core).usage.cached_tokens for each in questions]
    first_hit = 1 if core.info.cache_shape.recurrent_group is None else 2
    assert cached[first_hit:] == [992] * (4 - first_hit)


@pytest.mark.slow
def test_pipeline_stages_change_no_bit_or_are_refused(rig, alone):
    options = {"pipeline_parallel": 2, "max_step_tokens": 40, "max_seqs": 8, "kv_cache_tokens": 256}
    options |= {"ngram_speculation": True, "speculation_backoff": False, "preemption": "swap"}
    settings = rig.checkpoint.read_json("config.json")
    if settings.get("num_kv_shared_layers") or settings.get("hidden_size_per_layer_input"):
        with pytest.raises(TailraceError, match="--pipeline-parallel"):
            rig.core(**options)
        return
    with split(rig, **options) as core:
        assert together(rig, core) == alone


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda folder: {"kv_host_bytes": 1 << 20}, "a KV store cannot hold .* recurrent layers"),
        (lambda folder: {"draft_model": folder}, "--draft-model .* has recurrent layers"),
        (lambda folder: {"max_seqs": 10**9}, "recurrent states of 1000000000 sequences need"),
    ],
)
def test_what_cannot_work_with_recurrent_layers_is_refused_by_name(tmp_path, options, message):
    folder = str(save_family(tmp_path, "qwen3_5_text"))
    with pytest.raises(TailraceError, match=message):
        Rig(folder).core(**options(folder))
