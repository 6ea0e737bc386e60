"""Windows that loop, run out of tokens or hold no speech."""

import base64
import json
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest

from tailrace import Request, Result, Sampling, Transcription
from tailrace_engine.multimodal.speech import passes
from tests.support.audio import END, ENGLISH, RATE, SPANISH, noise
from tests.support.engines import Rig, Stream, content

AS_ENGLISH = Transcription(language="en")
BOTH = np.concatenate([ENGLISH, SPANISH])  # Taken for English, its second half makes greedy decoding loop.
WORD = 1281


@pytest.fixture(scope="module")
def rig(real_whisper):
    return Rig(real_whisper)


@pytest.fixture(scope="module")
def small_rig(random_whisper):
    return Rig(random_whisper)


def hear(audio, transcription=AS_ENGLISH, prompt=None, **sampling):
    return Request(audio=audio, transcription=transcription, prompt=prompt, sampling=Sampling(**sampling))


def whole_and_resumed(rig, request, steps):
    """Also checks that being handed over every few `steps` changes nothing."""
    whole, stream = rig.one(request), Stream(request)
    while not stream.finished:
        rig.serve([stream], rig.default_core, steps)
    assert (content(stream.merged()), stream.merged().transcript) == (content(whole), whole.transcript)
    return whole


def assert_is_complete(result):
    assert result.outputs[0].finish_reason == "stop"
    assert not any(segment.truncated for segment in result.transcript.segments)
    assert "".join(segment.text for segment in result.transcript.segments) == result.text


def test_a_window_that_loops_is_decoded_again(rig):
    result = rig.one(hear(BOTH))
    assert_is_complete(result)
    assert "station in the morning" in result.text
    assert "casa grande" in result.text.lower()
    assert max(Counter(result.text.split()).values()) <= 4
    assert result.outputs[0].cumulative_logprob is None
    assert result.usage.completion_tokens == len(result.outputs[0].token_ids)


def test_speech_that_does_repeat_itself_keeps_every_repeat(rig):
    result = rig.one(hear(np.tile(ENGLISH, 4)))
    assert_is_complete(result)
    assert result.text.count("station in the morning") == 4


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("timestamps", [False, True])
def test_a_window_that_runs_out_of_tokens_loses_no_word_and_resumes_exactly(rig, timestamps):
    """The context has room for the sentences once, and the window holds them twice."""
    short = Rig(rig.checkpoint.folder)
    short._default_core = rig.core(max_model_len=34, max_seqs=1)
    request = hear(np.tile(ENGLISH, 2), Transcription(language="en", timestamps=timestamps))
    result = whole_and_resumed(short, request, steps=17)
    assert_is_complete(result)
    assert result.text.count("station in the morning") == 2
    times = [time for segment in result.transcript.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert times[-1] > 10


def loop_unless_hot(output, logits):
    """At a low temperature the likeliest token repeats. Any other token ends the output."""
    if output and output[-1] != WORD:
        logits[END] = 1000
    else:
        logits[:] = 0
        logits[WORD] = 4.5
    return logits


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}, {"temperature": 0.1, "best_of": 2}])
def test_a_short_loop_is_decoded_again_at_a_higher_temperature_and_resumes_exactly(small_rig, options):
    request = hear(noise(3), logits_processors=[loop_unless_hot], **options)
    result = whole_and_resumed(small_rig, request, steps=1 if not options else 11)
    assert_is_complete(result)
    assert len(result.outputs[0].token_ids) < 9


def test_beams_that_loop_give_way_to_sampling(small_rig, monkeypatch):
    monkeypatch.setattr(passes, "COMPRESSION_RATIO_THRESHOLD", 0)
    result = whole_and_resumed(small_rig, hear(noise(3), beam_width=2), steps=50)
    assert len(set(result.outputs[0].token_ids)) > 30  # The last attempt, at temperature 1, is kept.
    assert [segment.truncated for segment in result.transcript.segments] == [True]


def test_silence_and_noise_get_no_words_but_quiet_speech_does(rig):
    hiss = np.random.default_rng(0).normal(0, 0.002, 5 * RATE)
    *silent, quiet = rig.run([hear(np.zeros(RATE), logprobs=0), hear(hiss), hear(ENGLISH * 0.003)])
    for result in silent:
        assert_is_complete(result)
        assert (result.text, result.outputs[0].token_ids, result.transcript.segments) == ("", [], [])
    assert "station in the morning" in quiet.text


def test_a_window_that_release_0_1_0_had_partly_sent_goes_on_as_it_began(rig):
    stored = json.loads(Path(__file__).with_name("progress-0.1.0.json").read_text())
    stream = Stream(hear(BOTH, max_tokens=100))
    stream.progress = [base64.b64decode(record) for record in stored["progress"]]
    stream.entries = msgspec.convert(stored["entries"], list[Result])
    while not stream.finished:
        rig.serve([stream], rig.default_core, steps=50)
    assert stream.merged().outputs[0].token_ids == stored["all_token_ids"]
