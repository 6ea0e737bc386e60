"""What each option of a request means for a model whose prompt goes to an encoder."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tailrace import Request, Sampling, StructuredOutputs
from tailrace.wire.errors import RequestError, TailraceError
from tests.support.checkpoints import BOS, EOS
from tests.support.engines import Rig, Stream
from tests.support.seq2seq import generated, request_for, sources

[SOURCE] = sources(30)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def bart(served):
    return served("bart")[0]


def work_for(rig, request):
    info = rig.default_core.info
    return rig.frontend.process_inputs(
        request, info, seed=0, priority=0, arrival_ms=1, progress=[]
    ).core_request


def changed(rig, folder, file, **settings):
    path = Path(shutil.copytree(rig.checkpoint.folder, folder / "model"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(path.parent)


@pytest.mark.parametrize(
    ("options", "beams", "temperature"),
    [
        ({}, 4, 0),
        ({"temperature": 0, "top_p": 1, "presence_penalty": 0, "seed": 1, "stop": "a", "best_of": 1}, 4, 0),
        ({"n": 6, "temperature": 0}, 6, 0),
        ({"beam_width": 1}, 0, 0),
        ({"frequency_penalty": 0.5}, 0, 0),
        ({"temperature": 0.7}, 0, 0.7),
        ({"top_p": 0.9}, 0, 1),
        ({"n": 5}, 0, 1),
        ({"best_of": 2}, 0, 1),
    ],
    ids=str,
)
def test_a_request_keeps_the_models_beams_unless_it_asks_for_something_else(
    bart, options, beams, temperature
):
    params = work_for(bart, request_for(SOURCE, **options)).params
    assert (params.beam_width, params.temperature) == (beams, temperature)


@pytest.mark.parametrize("do_sample", [False, True])
def test_the_models_temperature_counts_only_with_do_sample(served, tmp_path, do_sample):
    rig = Rig(
        changed(served("t5")[0], tmp_path, "generation_config.json", do_sample=do_sample, temperature=0.5)
    )
    params = work_for(rig, request_for(SOURCE)).params
    assert (params.temperature, params.top_k) == ((0.5, 50) if do_sample else (0, 0))


def test_a_setting_that_is_not_applied_refuses_the_requests_that_it_would_change(bart, tmp_path):
    settings = {"num_beam_groups": 2, "typical_p": 0.9, "encoder_repetition_penalty": 1.0}
    rig = Rig(changed(bart, tmp_path, "generation_config.json", **settings))
    for options, named in ({}, "num_beam_groups"), ({"temperature": 1}, "typical_p"):
        with pytest.raises(RequestError, match=named):
            work_for(rig, request_for(SOURCE, **options))
    assert work_for(rig, request_for(SOURCE, beam_width=1)).params.temperature == 0


@pytest.mark.parametrize("size", [1, 2])
def test_the_model_may_ban_the_prompts_ngrams(served, tmp_path, size):
    bart, reference = served("bart")
    rig = Rig(changed(bart, tmp_path, "generation_config.json", encoder_no_repeat_ngram_size=size))
    source = SOURCE + generated(reference, SOURCE)[0]
    expected = generated(reference, source, encoder_no_repeat_ngram_size=size)
    assert [rig.one(request_for(source)).outputs[0].token_ids] == expected != generated(reference, source)


def test_default_lengths(served, bart):
    t5, _ = served("t5")
    assert [work_for(t5, request_for([5] * n)).params.max_tokens for n in (9, 400, 8192)] == [512, 800, 8191]
    for options, lengths in [
        ({}, (7, 23)),
        ({"max_tokens": 16, "max_tokens_is_default": True}, (7, 23)),
        ({"max_tokens": 4}, (4, 4)),
        ({"min_tokens": 50}, (50, 50)),
    ]:
        params = work_for(bart, request_for(SOURCE, **options)).params
        assert (params.min_tokens, params.max_tokens) == lengths


def test_the_models_beams_come_as_one_whole_output_and_one_beam_streams(bart):
    searched, streamed = streams = [
        Stream(request_for(SOURCE, beam_width=w, max_tokens=6)) for w in (None, 1)
    ]
    bart.serve(streams, bart.default_core)
    assert (len(searched.entries), len(streamed.entries)) == (1, 6)
    for result in searched.merged(), streamed.merged():
        [output] = result.outputs
        assert (output.token_ids[0], output.token_ids[-1], output.finish_reason) == (BOS, EOS, "length")
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (30, 6)


@pytest.mark.parametrize("width", [None, 1])
def test_a_stop_string_cuts_the_output_even_before_the_models_least_length(bart, width):
    [whole] = bart.one(request_for(SOURCE, beam_width=width)).outputs
    stop = re.search("[a-z]", bart.frontend.prompts.tokenizer.decode(whole.token_ids[1:6]))[0]
    [cut] = bart.one(request_for(SOURCE, beam_width=width, stop=stop)).outputs
    assert (cut.text, cut.stop_reason) == (whole.text.partition(stop)[0], stop)


@pytest.mark.parametrize("width", [None, 1])
def test_a_constraint_wins_over_the_models_rules(bart, width):
    for pattern in "(yes|no)", "(ab ){9}":  # The first is under min_length, and the second repeats itself.
        constraint = StructuredOutputs(regex=pattern)
        result = bart.one(request_for(SOURCE, beam_width=width, structured_outputs=constraint, max_tokens=40))
        assert re.fullmatch(pattern, result.text)


def test_a_chat_is_its_texts_and_they_stay_text(bart):
    parts = [{"type": "text", "text": "The fox"}, {"type": "text", "text": "runs."}]
    chat = Request(messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}])
    assert (
        work_for(bart, chat).encoder_input
        == work_for(bart, Request(prompt="Be brief.\n\nThe fox\nruns.")).encoder_input
    )
    tokens = work_for(bart, Request(messages=[{"role": "user", "content": "a</s>b"}])).encoder_input.content
    assert EOS not in tokens
    assert bart.frontend.prompts.tokenizer.decode(tokens) == "<s>a</s>b"


def test_truncation_keeps_the_special_tokens(bart):
    text = "The quick brown fox. " * 50_000
    whole = bart.frontend.prompts.tokenizer.encode(text[:2100], "prompt", add_special_tokens=True)
    for prompt in text, whole:
        assert (
            work_for(bart, request_for(prompt, truncate_prompt_tokens=-1)).encoder_input.content
            == whole[:200]
        )
        request = request_for(prompt, truncate_prompt_tokens=9, truncation_side="left")
        assert work_for(bart, request).encoder_input.content == [BOS, *whole[-8:]]


def test_the_prompt_and_the_output_may_each_fill_the_positions(bart):
    result = bart.one(request_for([5] * 200, beam_width=1, max_tokens=199, ignore_eos=True))
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (200, 199)


@pytest.mark.parametrize(
    ("request_", "code", "message"),
    [
        (request_for([5] * 201), "too_large", "201 tokens.*200.*truncate_prompt_tokens"),
        (request_for("fox " * 10**6), "too_large", "truncate_prompt_tokens"),
        (request_for(SOURCE, max_tokens=200), "too_large", "max_tokens is 200.*199"),
        (request_for(SOURCE, truncate_prompt_tokens=1), "invalid_request", "no room"),
        (request_for([]), "invalid_request", "empty"),
        (request_for([999]), "invalid_request", "outside the vocabulary"),
        (request_for(SOURCE, max_tokens=0), "invalid_request", "max_tokens is 0"),
        (request_for(SOURCE, no_repeat_ngram_size=65), "invalid_request", "no_repeat_ngram_size"),
        (request_for(SOURCE, prompt_logprobs=0), "unsupported", "prompt_logprobs"),
        (request_for(SOURCE, beam_width=2, top_p=0.5), "unsupported", "top_p"),
        (Request(prompt="a", return_hidden_states=True), "unsupported", "return_hidden_states"),
        (Request(prompt_embeds=np.zeros((2, 64), np.float32)), "unsupported", "prompt_embeds"),
        (Request(task="embed", inputs=["a"]), "unsupported", "task embed"),
        (Request(messages=HELLO, tools=[{"type": "function"}]), "unsupported", "tools"),
        (Request(messages=HELLO, chat_template_kwargs={"a": 1}), "unsupported", "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(bart, request_, code, message):
    with pytest.raises(RequestError, match=message) as caught:
        work_for(bart, request_)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("file", "settings", "options", "message"),
    [
        ("config.json", {}, {"dtype": "float16", "kernels": "reference"}, "overflow float16"),
        ("config.json", {}, {"tensor_parallel": 2}, "T5"),
        ("config.json", {"architectures": ["T5EncoderModel"]}, {}, "T5EncoderModel"),
        ("config.json", {"dense_act_fn": "mish"}, {}, "mish"),
        ("config.json", {"num_decoder_layers": 1}, {}, "does not use"),
        ("generation_config.json", {"forced_bos_token_id": 384}, {}, "outside the vocabulary"),
        ("generation_config.json", {"num_beams": 0}, {}, "num_beams"),
        ("generation_config.json", {"encoder_repetition_penalty": 1.2}, {}, "encoder_repetition_penalty"),
    ],
    ids=str,
)
def test_models_and_options_that_are_refused_at_the_start(served, tmp_path, file, settings, options, message):
    with pytest.raises(TailraceError, match=message):
        Rig(changed(served("t5")[0], tmp_path, file, **settings)).core(**options)


def test_a_draft_model_is_refused_on_either_side(bart, rig):
    for target, draft in (bart, rig), (rig, bart):
        with pytest.raises(TailraceError, match="encoder-decoder"):
            target.core(draft_model=draft.checkpoint.folder)


def test_a_decoder_takes_the_new_options_of_a_search_and_keeps_its_defaults(rig, reference):
    import torch

    prompt = [5, 6, 7, 5, 6]
    for options, beams in ({"temperature": 0}, 1), ({"beam_width": 3, "n": 1, "early_stopping": True}, 3):
        requests = [request_for(prompt, max_tokens=30, no_repeat_ngram_size=n, **options) for n in (1, 2, 3)]
        for size, result in enumerate(rig.run(requests), 1):
            theirs = {"num_beams": beams, "early_stopping": beams > 1, "no_repeat_ngram_size": size}
            expected = reference.generate(torch.tensor([prompt]), max_new_tokens=30, **theirs)
            assert prompt + result.outputs[0].token_ids == expected[0].tolist()
    params = work_for(
        rig, Request(prompt="a", sampling=Sampling(max_tokens=16, max_tokens_is_default=True))
    ).params
    assert (params.max_tokens, params.temperature) == (16, 1)
    with pytest.raises(RequestError, match="truncate_prompt_tokens"):
        work_for(rig, request_for("a", truncate_prompt_tokens=5))
    assert work_for(rig, request_for(prompt, truncate_prompt_tokens=-1)).prompt_token_ids == prompt
    with pytest.raises(RequestError, match="too long"):
        work_for(rig, request_for([5] * 2000, truncate_prompt_tokens=-1))
