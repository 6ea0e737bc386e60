"""T5 and BART give transformers' logprobs, and the outputs of its `generate`."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tailrace import Request, StructuredOutputs
from tests.support.checkpoints import EOS, reference_cache
from tests.support.engines import Rig
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.seq2seq import (
    FLAN,
    KINDS,
    generated,
    load_reference,
    reference_logprobs,
    request_for,
    save_seq2seq,
    sources,
)

SOURCES = sources(1, 16, 37, 150)  # T5's buckets here end at a distance of 20.
ARTICLE = (
    "The town council voted on Tuesday to restore the old water mill on the river, which has stood empty "
    "since a flood broke its wheel in 1987. The work will cost about two million pounds and take three "
    "years. Engineers plan to rebuild the wheel in oak, clear the silt from the tailrace, and fit a small "
    "turbine that could power forty homes. Some residents objected that the money would be better spent on "
    "the school, whose roof leaks every winter. The mayor, Ann Weaver, said that most of the cost would be "
    "met by a national heritage grant, which cannot be used for anything else. The mill will open to "
    "visitors at weekends, and a local baker has already asked to buy its flour."
)


def assert_logprobs_agree(reference, source, output, tolerance=2e-4):
    expected = reference_logprobs(reference, source, output.token_ids)
    for position, listed in enumerate(output.logprobs):
        assert output.token_ids[position] in listed
        values = [each.logprob for each in listed.values()]
        np.testing.assert_allclose(values, expected[position, list(listed)], atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_of_long_samples(served, kind):
    rig, reference = served(kind)
    options = {"temperature": 1.5, "seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 3, "n": 2}
    results = rig.run([request_for(source, **options) for source in SOURCES])
    for source, result in zip(SOURCES, results, strict=True):
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(source), 80)
        for output in result.outputs:
            assert_logprobs_agree(reference, source, output)


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_with_only_a_length_gets_what_generate_gives(served, kind):
    rig, reference = served(kind)
    results = rig.run([request_for(source, max_tokens=12) for source in SOURCES])
    for source, result in zip(SOURCES, results, strict=True):
        assert [o.token_ids for o in result.outputs] == generated(reference, source, max_new_tokens=12)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bart", {}),
        ("bart", {"repetition_penalty": 2.5, "n": 3, "early_stopping": False, "no_repeat_ngram_size": 0}),
        ("flan", {"beam_width": 3, "n": 3, "max_tokens": 20, "early_stopping": "never"}),
        ("bart", {"beam_width": 1}),
        ("bart", {"beam_width": 1, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1, "min_tokens": 0}),
        ("bart", {"beam_width": 2, "n": 2, "length_penalty": 0.5, "min_tokens": 0, "max_tokens": 40}),
        ("bart", {"n": 4, "min_tokens": 0, "max_tokens": 40}),
        ("bart", {"n": 4, "min_tokens": 0, "max_tokens": 40, "early_stopping": False}),
        ("bart", {"n": 4, "min_tokens": 0, "max_tokens": 40, "early_stopping": "never"}),
        ("flan", {"beam_width": 4, "n": 2, "max_tokens": 20, "repetition_penalty": 0.7}),
        ("t5", {"beam_width": 3, "n": 3, "max_tokens": 16, "no_repeat_ngram_size": 2}),
    ],
    ids=str,
)
def test_a_request_overrides_the_generation_config(served, kind, options):
    rig, reference = served(kind)
    names = {"beam_width": "num_beams", "n": "num_return_sequences"}
    names |= {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
    theirs = {names.get(name, name): value for name, value in options.items()}
    results = rig.run([request_for(source, **options, logprobs=1) for source in SOURCES])
    for source, result in zip(SOURCES, results, strict=True):
        assert [output.token_ids for output in result.outputs] == generated(reference, source, **theirs)
        assert_logprobs_agree(reference, source, result.outputs[0])


@pytest.mark.slow
@quiet_interpreter
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_on_triton(tmp_path, kind):
    layers = {"t5": ("num_layers", "num_decoder_layers"), "bart": ("encoder_layers", "decoder_layers")}[kind]
    folder, inputs = save_seq2seq(tmp_path, kind, **dict.fromkeys(layers, 1)), sources(25, 3)
    rig, options = Rig(folder), {"max_seqs": 2, "max_step_tokens": 32, "max_model_len": 64, "run_ahead": True}
    core = rig.core(device=DEVICE.type, kernels="triton", dtype="float32", preemption="recompute", **options)
    results = rig.run([request_for(each, max_tokens=3, ignore_eos=True, logprobs=2) for each in inputs], core)
    for source, result in zip(inputs, results, strict=True):
        assert_logprobs_agree(load_reference(folder), source, result.outputs[0], 2e-3)


def test_a_checkpoint_in_the_first_published_form(tmp_path):
    """bart-base and bart-large have no head and no prefix, and keep generation settings in config.json."""
    folder = Path(save_seq2seq(tmp_path, "bart"))
    weights = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("model."): each for name, each in weights.items() if "logits" not in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    reference, [source] = load_reference(folder), sources(30)
    settings = {"num_beams": 3, "max_length": 10, "bad_words_ids": [[EOS], [7, 8]], "min_length": 10}
    settings["suppress_tokens"] = generated(reference, source, max_new_tokens=1)[0]
    config = json.loads((folder / "config.json").read_text()) | settings | {"architectures": ["BartModel"]}
    (folder / "config.json").write_text(json.dumps(config | {"forced_eos_token_id": EOS}))
    (folder / "generation_config.json").unlink()
    [output] = Rig(str(folder)).one(Request(prompt_token_ids=source)).outputs
    assert [output.token_ids] == generated(reference, source, **settings, forced_eos_token_id=EOS)


@pytest.mark.slow
def test_flan_t5_small(flan):
    reference = load_reference(FLAN, cache_dir=reference_cache())
    tokenizer = AutoTokenizer.from_pretrained(FLAN, cache_dir=reference_cache())
    prompts = ["Translate to German: The house is wonderful.", f"Summarize: {ARTICLE}"]
    for options, theirs in ({}, {}), ({"beam_width": 3, "n": 1}, {"num_beams": 3}):
        results = flan.run([request_for(prompt, logprobs=2, **options) for prompt in prompts])
        for prompt, result in zip(prompts, results, strict=True):
            source, [output] = tokenizer.encode(prompt), result.outputs
            [expected] = generated(reference, source, max_new_tokens=100, **theirs)
            assert (output.token_ids, output.finish_reason) == (expected, "stop")
            assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
            assert_logprobs_agree(reference, source, output, 1e-3)
    assert result.usage.prompt_tokens == len(source) > reference.config.relative_attention_max_distance


@pytest.mark.slow
def test_a_constraint_lets_t5_begin_with_a_whole_word(flan):
    question = "Is this review positive or negative? Review: I loved every minute of it."
    constraints = [
        StructuredOutputs(choice=["negative", "positive"]),
        StructuredOutputs(regex="[a-z]+"),
        StructuredOutputs(grammar='start: "negative" | "positive"'),
        StructuredOutputs(grammar='root ::= "negative" | "positive"'),
    ]
    free, *held = flan.run([request_for(question, structured_outputs=each) for each in [None, *constraints]])
    assert free.text == "positive"
    assert [result.outputs for result in held] == [free.outputs] * len(held)
    braces = flan.one(request_for(question, structured_outputs=StructuredOutputs(json={"type": "object"})))
    assert "vocabulary has no token" in braces.error.message


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_what_t5s_tokenizer_keeps(flan, side):
    tokenizer = AutoTokenizer.from_pretrained(FLAN, cache_dir=reference_cache(), truncation_side=side)
    request = request_for(ARTICLE * 20, max_tokens=1, truncate_prompt_tokens=30, truncation_side=side)
    request.return_prompt_token_ids, request.output = True, "final"
    assert flan.one(request).prompt_token_ids == tokenizer.encode(
        request.prompt, truncation=True, max_length=30
    )
