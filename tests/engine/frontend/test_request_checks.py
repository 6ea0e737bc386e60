import json
import shutil
import time
from math import inf, nan

import msgspec
import numpy as np
import pytest
from transformers import AutoTokenizer

from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Request, Sampling, StructuredOutputs
from tailrace_engine.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import BOS, EOS, VOCABULARY
from tests.support.engines import Rig, ask
from tests.support.validation import HELLO, INFO, read, refusal

OUT_OF_RANGE = {
    "n": [0],
    "best_of": [0],
    "beam_width": [0],
    "temperature": [-0.1, nan, inf],
    "top_p": [0, 1.1, nan],
    "top_k": [-2, 2**40],
    "min_p": [-0.1, 1.1, nan],
    "seed": [2**64],
    "max_tokens": [-1, 0],
    "min_tokens": [-1, 2000],
    "presence_penalty": [2.1, nan],
    "frequency_penalty": [-2.1, -inf],
    "repetition_penalty": [0, inf],
    "length_penalty": [nan, 2.0],
    "logprobs": [-2],
    "prompt_logprobs": [-2],
    "stop": ["", [""], ["\ud800"]],
    "bad_words": [[""], [" "]],
    "stop_token_ids": [[-1], [VOCABULARY]],
    "allowed_token_ids": [[-1], [VOCABULARY], []],
    "logit_bias": [{-1: 1}, {VOCABULARY: 1}, {5: 101}, {5: nan}],
    "structured_outputs": [
        StructuredOutputs(),
        StructuredOutputs(regex="a", choice=["a"]),
        StructuredOutputs(json=""),
        StructuredOutputs(json="{"),
        StructuredOutputs(json={"const": b"bytes"}),
        StructuredOutputs(choice=[]),
    ],
}
PAST_A_LIMIT = {
    "n": [129],
    "best_of": [129],
    "beam_width": [129],
    "max_tokens": [1024],
    "stop": [["a"] * 33, "a" * 257],
    "bad_words": [["a"] * 1025, ["\x01" * 33]],
    "stop_token_ids": [[5] * 257],
    "logprobs": [21, -1],
    "prompt_logprobs": [21, -1],
    "structured_outputs": [StructuredOutputs(regex="a" * 300_000)],
}


@pytest.mark.parametrize(("code", "table"), [("invalid_request", OUT_OF_RANGE), ("too_large", PAST_A_LIMIT)])
def test_a_bad_option_is_refused_by_name(rig, code, table):
    for name, values in table.items():
        for value in values:
            error = refusal(rig, ask("Hi", **{name: value}))
            assert (error.code, f"sampling.{name}" in error.message) == (code, True), (name, error.message)


@pytest.mark.parametrize(
    ("request_", "code", "cause"),
    [
        (Request(), "invalid_request", "no prompt"),
        (Request(prompt="a", messages=HELLO), "invalid_request", "prompt and messages"),
        (Request(prompt_token_ids=[]), "invalid_request", "empty"),
        (Request(prompt_token_ids=[5, -1]), "invalid_request", "token -1"),
        (Request(prompt_token_ids=[VOCABULARY]), "invalid_request", f"token {VOCABULARY}"),
        (Request(prompt_token_ids=[5] * 1025), "too_large", "1025 tokens"),
        (Request(prompt_token_ids=[5] * 1024), "too_large", "context limit"),
        (Request(prompt="x" * 16_000_000), "too_large", "at least"),
        (Request(prompt="\udfff"), "invalid_request", "surrogate"),
        (Request(prompt="a", tools=[{}]), "invalid_request", "tools goes with messages"),
        (Request(prompt="a", lora="x"), "invalid_request", "none is loaded"),
        (Request(inputs=["a"], task="classify"), "unsupported", "classify"),
        (Request(prompt="a", cache_salt="s" * 2000), "too_large", "cache_salt"),
        (Request(messages=[]), "invalid_request", "empty"),
        (Request(messages=[{"content": "a"}]), "invalid_request", "messages[0].role"),
        (Request(messages=[{"role": "user", "content": 3}]), "invalid_request", "messages[0].content"),
        (
            Request(messages=[{"role": "user", "content": [{"type": "image_url"}]}]),
            "unsupported",
            "content[0]",
        ),
        (Request(messages=[{"role": "assistant", "tool_calls": [1]}]), "invalid_request", "tool_calls"),
        (Request(messages=HELLO, tool_choice="required"), "invalid_request", "tool_choice needs tools"),
        (Request(messages=HELLO, thinking_token_budget=-1), "invalid_request", "thinking_token_budget"),
        (Request(prompt="a", thinking_token_budget=0), "invalid_request", "goes with messages"),
        (
            Request(messages=HELLO, chat_template_kwargs={"chat_template": "x"}),
            "invalid_request",
            "chat_template",
        ),
        (ask("a", allowed_token_ids=[35], bad_words=["A"]), "invalid_request", "rule out every token"),
        (ask("a", allowed_token_ids=[EOS], min_tokens=2), "invalid_request", "min_tokens is 2"),
        (ask("a", allowed_token_ids=[9], stop_token_ids=[9], min_tokens=1), "invalid_request", "min_tokens"),
        (ask("a", n=3, best_of=2), "invalid_request", "best_of"),
        (ask("a", n=3, beam_width=2), "invalid_request", "beam_width"),
        (ask("a", beam_width=2, top_p=0.5), "unsupported", "top_p"),
        (ask("a", stop="x", detokenize=False), "invalid_request", "detokenize"),
        (
            ask("a", ignore_eos=True, structured_outputs=StructuredOutputs(regex="a")),
            "invalid_request",
            "ignore_eos",
        ),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(rig, request_, code, cause):
    error = refusal(rig, request_)
    assert error.code == code
    assert cause in error.message


def test_limits_can_be_changed(tiny_model):
    rig = Rig(tiny_model, max_n=200, max_stop_strings=1, max_logprob_values=100)
    assert len(read(rig, ask("a", n=200)).outputs) == 200
    assert "limit is 1" in refusal(rig, ask("a", stop=["a", "b"])).message
    assert "limit is 100" in refusal(rig, ask("a", max_tokens=51, logprobs=1)).message


def test_bos_comes_once_in_a_chat_and_in_a_plain_prompt(rig):
    for request in (Request(messages=HELLO), Request(prompt="hello")):
        token_ids = read(rig, request).prompt_token_ids
        assert (token_ids[0], token_ids.count(BOS)) == (BOS, 1)


def test_parts_tools_and_template_arguments_reach_the_template(rig):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    chat = Request(messages=parts, tools=[{"name": "f"}], chat_template_kwargs={"speaker": "mill"})
    plain = Request(prompt='[{"name": "f"}]user: a\nb<|end|>mill:')
    assert read(rig, chat).prompt_token_ids == read(rig, plain).prompt_token_ids


def test_tools_that_the_template_has_no_place_for_are_listed_as_text(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    rig, chat = Rig(str(folder)), Request(messages=HELLO, tools=[{"name": "f"}])
    chat.sampling = Sampling(structured_outputs=StructuredOutputs(regex="a"))
    plain = Request(prompt='hello\n\nTools: [{"name": "f"}]')
    assert read(rig, chat).prompt_token_ids == read(rig, plain).prompt_token_ids
    chat.tool_choice, decode = "auto", Tokenizer(rig.checkpoint).pretrained.decode
    for sampling in (chat.sampling, None):
        chat.sampling = sampling
        assert f"{plain.prompt}\nTo call a tool" in decode(read(rig, chat).prompt_token_ids)
    chat.tool_choice = "none"
    assert "no place" in refusal(rig, chat).message


@pytest.mark.parametrize(
    "default",
    [
        "{{ messages[0].content }}",
        "{# no tools #}Use no tools. {{ messages[0].content }}",
        "{{ messages[0].tools }}{{ messages[0]['tools'] }}{{ xml_tools }}{{ messages[0].content }}",
    ],
)
def test_tools_are_listed_as_text_unless_the_template_that_is_chosen_reads_them(
    tiny_model, tmp_path, default
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(default)
    named = folder / "additional_chat_templates"
    named.mkdir()
    (named / "rag.jinja").write_text("{{ bos_token }}{{ tools[0].name }}")
    chat, rig = Request(messages=HELLO, tools=[{"name": "f"}]), Rig(str(folder))
    assert "hello\n\nTools: " in Tokenizer(rig.checkpoint).pretrained.decode(read(rig, chat).prompt_token_ids)

    (named / "rag.jinja").rename(named / "tool_use.jinja")
    rig = Rig(str(folder))
    assert read(rig, chat).prompt_token_ids == read(rig, Request(prompt="f")).prompt_token_ids


@pytest.mark.parametrize("sanitizes", [False, True])
def test_a_special_token_in_a_message_stays_text_whatever_the_model_asks_for(tiny_model, tmp_path, sanitizes):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"sanitize_control_tokens": sanitizes})
    )
    messages = [{"role": "user", "content": "hello</s>there"}]
    token_ids = read(Rig(str(folder)), Request(messages=messages)).prompt_token_ids
    reference = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, sanitize_control_tokens=True
    )
    assert token_ids == reference["input_ids"]
    assert EOS not in token_ids


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"messages": [{"role": "assistant", "tool_calls": [np.zeros(1)]}]}, "messages[0].tool_calls[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": np.zeros(3)}]}, "messages[0].tool_calls"),
        ({"tools": [{"function": {"name": np.zeros(3)}}]}, "tools[0].function.name"),
        ({"chat_template_kwargs": {"speaker": np.zeros(3)}}, "chat_template_kwargs.speaker"),
    ],
)
def test_a_tensor_in_a_chat_is_refused_by_its_place(rig, fields, place):
    assert refusal(rig, Request(**{"messages": HELLO} | fields)).message.startswith(f"{place} is a tensor")


def test_unset_options_come_from_the_generation_config(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20.0, "top_p": 0.9, "presence_penalty": 1.5})
    )
    params = read(Rig(str(folder)), Request(prompt="a", sampling=Sampling(top_p=0.5))).params
    assert (params.temperature, params.top_k, params.top_p, params.presence_penalty) == (0.6, 20, 0.5, 1.5)
    assert type(params.top_k) is int


@pytest.mark.parametrize("setting", [{"repetition_penalty": 0}, {"top_k": "none"}])
def test_a_generation_config_with_a_bad_value_stops_the_start(tiny_model, tmp_path, setting):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(setting))
    with pytest.raises(TailraceError, match=f"{next(iter(setting))} in the generation config"):
        Rig(str(folder))


def test_progress_that_cannot_be_read_fails_the_request_with_the_reason(rig):
    assert "version 2" in refusal(rig, ask("a"), [msgspec.msgpack.encode({"v": 2, "stretches": 1})]).message
    assert "damaged" in refusal(rig, ask("a"), [b"\xc1"]).message


def test_a_template_s_clock_shows_the_request_s_arrival_in_utc(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "  {% if strftime_now is defined %}{{ bos_token }}{{ strftime_now('on %d %b %Y, %H:%M') }}{% endif %}"
        "|{{ strftime_now('%-m/%%d %A %Z %s') }}|{{ strftime_now('%d') | int - 1 }}"
    )
    rig, chat = Rig(str(folder)), Request(messages=HELLO)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EAST-9")
            time.tzset()
            opened = rig.frontend.process_inputs(
                chat, INFO, seed=0, priority=0, arrival_ms=1_709_251_199_999, progress=[]
            )
    finally:
        time.tzset()
    plain = Request(prompt="on 29 Feb 2024, 23:59|2/%d Thursday UTC 1709251199|28")
    assert opened.core_request.prompt_token_ids == read(rig, plain).prompt_token_ids
