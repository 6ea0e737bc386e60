from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tailrace.wire.errors import RequestError
from tests.support.engines import Stream, ask, content

PROMPT = list(range(40, 90))
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def table(tiny_model):
    return load_file(Path(tiny_model, "model.safetensors"))["model.embed_tokens.weight"]


def embedded(rows, **sampling):
    return replace(ask([], **sampling), prompt_token_ids=None, prompt_embeds=rows)


@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"max_step_tokens": 7, "run_ahead": True, "cuda_graphs": True},
        {"kv_cache_tokens": 128, "max_step_tokens": 24, "preemption": "recompute", "prefix_caching": False},
        {"kv_cache_tokens": 128, "max_step_tokens": 24, "preemption": "swap", "swap_tokens": 256},
    ],
    ids=str,
)
def test_a_prompts_own_embeddings_give_what_its_ids_give(rig, table, engine):
    options = [
        SAMPLED,
        SAMPLED | {"n": 2, "frequency_penalty": 1},
        {"beam_width": 2, "max_tokens": 4},
        SAMPLED,
    ]
    cases = list(zip([PROMPT, PROMPT[5:], PROMPT[:17], PROMPT[:1]], options, strict=True))
    expected = rig.run([ask(ids, **sampling) for ids, sampling in cases])
    requests = [embedded(table[ids], **sampling) for ids, sampling in cases]
    mixed = rig.run([ask(PROMPT, **SAMPLED), *requests], rig.core(**engine))
    assert list(map(content, mixed)) == list(map(content, [expected[0], *expected]))


def test_only_blocks_with_the_same_embeddings_are_shared(rig, table):
    core, rows = rig.core(), table[PROMPT].numpy()
    changed = rows.copy()
    changed[20, 3] += 0.5
    requests = [embedded(each, **SAMPLED) for each in (rows, rows, changed, rows + 1)] + [
        ask([0] * 50, **SAMPLED)
    ]
    results = [rig.one(request, core) for request in requests]
    assert [result.usage.cached_tokens for result in results] == [0, 48, 16, 0, 0]
    assert content(results[2]) == content(rig.one(requests[2], rig.core())) != content(results[0])


def test_a_crash_changes_nothing(rig, table):
    stream = Stream(embedded(table[PROMPT].bfloat16()[None], **SAMPLED))
    rig.serve([stream], rig.core(), steps=4)
    assert stream.progress
    rig.serve([stream], rig.core())
    assert content(stream.merged()) == content(rig.one(stream.request))


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty` with `inputs_embeds`")
def test_penalties_and_processors_see_only_the_output_as_in_transformers(rig, table, tiny_model):
    def insist_on_no_prompt(prompt, output, logits):
        assert prompt == []
        logits[0] += 30  # Token 0 is the dummy ID at each position of embeddings.
        return logits

    rows = table[PROMPT] * 1.5
    expected = AutoModelForCausalLM.from_pretrained(tiny_model).generate(
        inputs_embeds=rows[None], do_sample=False, repetition_penalty=50.0, max_new_tokens=12, pad_token_id=1
    )
    result = rig.one(embedded(rows, repetition_penalty=50, max_tokens=12))
    assert result.outputs[0].token_ids == expected[0].tolist()
    favoured = embedded(rows, repetition_penalty=50, max_tokens=1, logits_processors=[insist_on_no_prompt])
    assert rig.one(favoured).outputs[0].token_ids == [0]


@pytest.mark.parametrize(
    ("request_", "code", "cause"),
    [
        (
            embedded(np.zeros((3, 63), np.float32)),
            "invalid_request",
            r"\[tokens, 64\], not float32 .*\[3, 63\]",
        ),
        (embedded(np.zeros(64)), "invalid_request", r"shape \[64\]"),
        (embedded(np.zeros((2, 3, 64))), "invalid_request", r"shape \[2, 3, 64\]"),
        (embedded(torch.zeros(3, 64, dtype=torch.int32)), "invalid_request", "floats.*not int32"),
        (embedded([[0.0] * 64]), "invalid_request", "not a list"),
        (embedded(np.zeros((0, 64))), "invalid_request", "empty"),
        (embedded(np.zeros((1025, 64))), "too_large", "1025 tokens"),
        (embedded(np.array([[0] * 64, [np.nan] * 64])), "invalid_request", "NaN or infinity at position 1"),
        (embedded(np.full((1, 64), 1e300)), "invalid_request", "finite in float32"),
        (embedded(np.zeros((3, 64)), prompt_logprobs=0), "unsupported", "prompt_logprobs"),
        (replace(ask("a"), prompt_embeds=np.zeros((3, 64))), "invalid_request", "prompt and prompt_embeds"),
    ],
)
def test_a_refusal_says_what_was_expected(rig, request_, code, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        rig.one(request_)
    assert refusal.value.code == code
