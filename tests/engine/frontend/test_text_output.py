"""Detokenizing and stop strings, fed tokens directly."""

import gc
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.frontend import pacing
from tailrace_engine.frontend.stop_strings import StopStrings
from tailrace_engine.frontend.tokenizer import Detokenizer, Tokenizer
from tailrace_engine.messages import CoreInfo, RequestUpdate, StepOutput, TokenLogprobs
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import Stream, ask

INFO = CoreInfo("cpu", "none", VOCABULARY, 1024, 1, 1, 16, 64, 0)
STEP = StepOutput([], None)
CORE = SimpleNamespace(abort=lambda key, index: None)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def resume(rig, stream):
    return rig.frontend.process_inputs(
        stream.request, INFO, seed=0, priority=0, arrival_ms=0, progress=stream.progress
    )


def feed(rig, request, token_ids, take_after=(), resume_after=()):
    stream = Stream(request)
    generation = resume(rig, stream)
    for count, token_id in enumerate(token_ids, 1):
        generation.process_output(RequestUpdate(generation.key, 0, token_id), STEP, CORE)
        if generation.finished or count in take_after or count in resume_after:
            result, progress = generation.take_output()
            stream.entries += [result] if result else []
            stream.progress += [progress] if progress else []
        if generation.finished:
            break
        if count in resume_after:
            generation = resume(rig, stream)
    return stream


def cut_at_stop(text, stops, include):
    for end in range(len(text) + 1):
        for stop in stops:
            if text[:end].endswith(stop):
                return text[: end if include else end - len(stop)], stop
    return text, None


@settings(max_examples=400, deadline=None, derandomize=True)
@given(data=st.data(), include=st.booleans(), skip_special=st.booleans())
def test_deltas_join_to_the_final_text_which_is_the_decoding_cut_at_the_stop(
    rig, tokenizer, data, include, skip_special
):
    pieces = st.one_of(
        st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=3),
        st.text("ab é日本🙂ж", min_size=1).map(lambda text: tokenizer.encode(text, add_special_tokens=False)),
    )
    token_ids = [token for piece in data.draw(st.lists(pieces, min_size=1, max_size=8)) for token in piece]
    decoded = tokenizer.decode(token_ids, skip_special_tokens=skip_special)
    parts = st.builds(
        lambda at, size: decoded[at : at + size], st.integers(0, len(decoded)), st.integers(1, 6)
    )
    near_misses = parts.map(lambda part: part + "b")
    stops = [stop for stop in data.draw(st.lists(parts | near_misses, max_size=3)) if stop]
    moments = st.sets(st.integers(1, len(token_ids)))
    options = {
        "max_tokens": len(token_ids),
        "ignore_eos": True,
        "stop": stops,
        "include_stop_str_in_output": include,
        "skip_special_tokens": skip_special,
    }

    deltas = feed(rig, ask("A", **options), token_ids, data.draw(moments), data.draw(moments)).merged()
    final = feed(rig, ask("A", "final", **options), token_ids, data.draw(moments), data.draw(moments))
    assert len(final.entries) == 1
    assert deltas.outputs == final.entries[0].outputs
    assert (deltas.text, deltas.outputs[0].stop_reason) == cut_at_stop(decoded, stops, include)


def test_no_part_of_a_stop_string_is_shown_early():
    stops = StopStrings(["DEFGHIJ"], include_match=False)
    assert [stops.push(piece, may_stop=True) for piece in ("DEF", "G", "HI", "J")] == [""] * 4
    assert stops.matched == "DEFGHIJ"


def test_only_what_could_start_a_stop_string_is_held():
    stops = StopStrings(["DEFGHIJ"], include_match=False)
    assert [stops.push(piece, may_stop=True) for piece in ("abcDE", "Fx", "D")] == ["abc", "DEFx", ""]


def test_a_character_split_between_prompt_and_output_comes_out_whole(rig, tokenizer):
    first, *rest = tokenizer.encode("€", add_special_tokens=False)
    stream = feed(rig, ask([35, first], max_tokens=2), rest, resume_after={1})
    assert [entry.text for entry in stream.entries] == ["", "€"]


def test_cumulative_entries_start_at_zero_and_come_once_a_second(rig, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: next(clock) / 8))
    stream = feed(rig, ask("A", "cumulative", max_tokens=20), [35] * 20, take_after=range(20))
    assert [entry.text for entry in stream.entries] == ["A" * count for count in (1, 9, 17, 20)]
    assert {entry.outputs[0].offset for entry in stream.entries} == {0}


@pytest.mark.parametrize("resume_after", [None, 100])
def test_cumulative_entries_together_hold_a_few_copies_of_the_output(rig, monkeypatch, resume_after):
    clock = iter(range(10**6))  # A second passes with each token.
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    resumes = set(range(100, 1000, resume_after)) if resume_after else set()
    request = ask("A", "cumulative", max_tokens=1000)
    stream = feed(rig, request, [35] * 1000, take_after=range(1000), resume_after=resumes)
    lengths = [len(entry.text) for entry in stream.entries]
    assert (lengths[:50], lengths[-1]) == (list(range(1, 51)), 1000)
    assert sum(lengths) < 21_000


@pytest.mark.parametrize("kind", ["delta", "final"])
def test_a_running_request_holds_its_logprobs_in_a_few_tracked_objects(rig, kind):
    def rated(count):
        return [TokenLogprobs([35, 36], [-2.0, -1.0], 2) for _ in range(count)]

    generation = resume(rig, Stream(ask([35] * 500, kind, max_tokens=501, logprobs=1, prompt_logprobs=1)))
    generation.process_output(RequestUpdate(generation.key, 0, prompt_logprobs=rated(499)), STEP, CORE)
    for token in rated(500):
        generation.process_output(RequestUpdate(generation.key, 0, 35, token), STEP, CORE)
    generation.take_output()
    assert (
        sum(
            type(item) is list and len(item) == 2 and item[0] is token.logprobs[0]
            for item in gc.get_objects()
        )
        < 10
    )


def test_sentencepiece_spaces_and_byte_tokens(tmp_path):
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    ours = Tokenizer(Checkpoint("pieces", "", str(tmp_path)))
    prompt, *output = ours.encode("a b  ab\n日本 a", "text", add_special_tokens=False)
    detokenizer = Detokenizer(ours, [prompt], skip_special_tokens=True)
    assert "".join(map(detokenizer.push, [*output, 9999])) == " b  ab\n日本 a"
