"""Windows, options, preemption and resuming, on a small random checkpoint with a context of 40 tokens."""

import msgspec
import numpy as np
import pytest

from tailrace import Request, RequestError, Sampling, Transcription
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.models.whisper import WhisperEncoder
from tailrace_engine.multimodal.speech import passes
from tests.support.audio import END, RATE, noise
from tests.support.engines import Rig, Stream, content

SHORT, LONG = noise(3), noise(65, seed=1)
FRENCH = Transcription(language="fr")
OUTPUT_LIMIT = 36  # tokens of context for each window's output


def hear(audio, output=None, transcription=None, **sampling):
    return Request(audio=audio, output=output, transcription=transcription, sampling=Sampling(**sampling))


def said(result):
    return content(result), result.transcript


@pytest.fixture(scope="module", autouse=True)
def windows_are_kept():
    """This model never ends a window, so each would be split and decoded again as often as is allowed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "SHORTEST_SPLIT_SECONDS", 30)
        patch.setattr(passes, "SHORTEST_LOOP_SPLIT_SECONDS", 30)
        patch.setattr(passes, "FALLBACK_TEMPERATURES", ())
        yield


@pytest.fixture(scope="module")
def rig(random_whisper):
    return Rig(random_whisper)


@pytest.fixture
def encoded(monkeypatch):
    """The length of each window that is encoded, in any core that the test makes."""
    lengths, encode = [], WhisperEncoder.encode

    def counting(model, samples, *where):
        lengths.append(len(samples))
        encode(model, samples, *where)

    monkeypatch.setattr(WhisperEncoder, "encode", counting)
    return lengths


def test_windows_are_joined_and_those_that_run_out_of_tokens_say_so(rig):
    result = rig.one(hear(LONG, transcription=FRENCH, logprobs=0))
    output, segments = result.outputs[0], result.transcript.segments
    assert output.finish_reason == "length"
    assert [segment.truncated for segment in segments] == [True] * 3
    assert [s.start for s in segments] + [65] == [0] + [s.end for s in segments]
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (3 * 4, 3 * OUTPUT_LIMIT)
    assert output.cumulative_logprob == pytest.approx(sum(output.logprobs.logprobs))
    assert "".join(segment.text for segment in segments) == output.text
    assert len({segment.text for segment in segments}) == 3


def test_a_window_that_ran_out_marks_the_output_though_later_ones_end_well(rig):
    first_token = rig.one(hear(LONG, max_tokens=1)).outputs[0].token_ids[0]

    def end_later_windows(output, logits):
        if output and output[0] != first_token:
            logits[END] = 1000
        return logits

    result = rig.one(hear(LONG, logits_processors=[end_later_windows]))
    assert [segment.truncated for segment in result.transcript.segments] == [True, False, False]
    assert result.outputs[0].token_ids[-1] == END
    assert result.outputs[0].finish_reason == "length"


def test_max_tokens_counts_all_windows(rig):
    whole, part = rig.run([hear(LONG), hear(LONG, max_tokens=OUTPUT_LIMIT + 9)])
    assert part.outputs[0].token_ids == whole.outputs[0].token_ids[: OUTPUT_LIMIT + 9]
    assert part.outputs[0].finish_reason == "length"
    assert part.transcript.segments[-1].end < 65


def test_detection_and_all_samples_share_one_encoding(rig, encoded):
    requests = [hear(noise(1, 2), n=4, temperature=1), hear(noise(2, 3), beam_width=3)]
    samples, beams = rig.run(requests, rig.core())
    assert sorted(encoded) == [RATE, 2 * RATE]
    assert len({output.text for output in samples.outputs}) == 4
    assert len(beams.outputs) == 1
    assert [segment.index for segment in samples.transcript.segments] == [0, 1, 2, 3]


def test_a_step_encodes_only_what_its_budget_allows(random_whisper, encoded):
    engine = Engine(EngineConfig(model=random_whisper, device="cpu", max_step_tokens=3000))
    for seed in range(5):
        engine.add(str(seed), hear(noise(1, seed), transcription=FRENCH))
    for count in 2, 4, 5:
        engine.step()
        assert len(encoded) == count


def test_other_audio_gets_no_cache_hit(rig):
    prompt = list(range(1000, 1016))
    first, other, again = (
        rig.one(Request(audio=audio, prompt_token_ids=prompt, transcription=FRENCH))
        for audio in (SHORT, noise(3, 9), SHORT)
    )
    assert [result.usage.cached_tokens for result in (first, other, again)] == [0, 0, 16]
    assert first.text == again.text != other.text


def test_a_long_prompt_keeps_its_last_tokens(rig):
    ending = "water mill " * 9 + "river"  # The 19 tokens that fit.
    long, fitting, shorter = rig.run(
        Request(audio=SHORT, prompt=prompt, transcription=FRENCH, sampling=Sampling(max_tokens=8))
        for prompt in ("word " * 100_000 + ending, ending, ending.removeprefix("water"))
    )
    assert said(long) == said(fitting) != said(shorter)


MIXED = [
    hear(LONG, temperature=1, logprobs=1),
    hear(LONG, "cumulative", Transcription(timestamps=True), max_tokens=50, logprobs=0),
    hear(noise(31, 4), beam_width=2, max_tokens=40),
    hear(noise(31, 5), "final", best_of=2, temperature=1),
    hear(SHORT, n=3, temperature=1, stop="e "),
]


@pytest.fixture(scope="module")
def expected(rig):
    return [said(result) for result in rig.run(MIXED)]


@pytest.mark.parametrize(("preemption", "run_ahead"), [("swap", False), ("recompute", True)])
def test_preemption_and_a_small_cross_cache_change_nothing(rig, expected, preemption, run_ahead):
    core = rig.core(
        max_seqs=3, kv_cache_tokens=96, swap_tokens=96, preemption=preemption, run_ahead=run_ahead
    )
    assert [said(result) for result in rig.run(MIXED, core)] == expected
    assert core.scheduler.preemptions > 0


def test_a_sequence_whose_window_was_dropped_while_it_waited_has_it_encoded_again(random_whisper, encoded):
    engine = Engine(EngineConfig(model=random_whisper, device="cpu", max_seqs=1, preemption="swap"))
    request = hear(SHORT, "final", FRENCH)
    (alone,) = engine.generate([request])
    engine.add("slow", request, priority=1)
    for _ in range(20):
        engine.step()
    engine.add("urgent", hear(noise(1), "final", FRENCH))
    results = {}
    while engine.has_work:
        results.update(engine.step())
    assert said(results["slow"]) == said(alone)
    assert encoded == [3 * RATE, RATE, 3 * RATE]


@pytest.mark.parametrize("steps", [6, 37])
def test_resuming_again_and_again_gives_each_token_once(rig, expected, steps):
    streams = [Stream(request) for request in MIXED]
    while not all(stream.finished for stream in streams):
        rig.serve(streams, rig.default_core, steps)
    assert [said(stream.merged()) for stream in streams] == expected


@pytest.mark.parametrize(
    ("steps", "tokens", "segments"),
    [(0, 0, 0), (1 + OUTPUT_LIMIT, OUTPUT_LIMIT, 0), (2 + OUTPUT_LIMIT + 5, OUTPUT_LIMIT + 5, 1)],
)
def test_a_cancel_keeps_what_was_transcribed(random_whisper, steps, tokens, segments):
    engine = Engine(EngineConfig(model=random_whisper, device="cpu"))
    engine.add("r", hear(LONG, "final"))
    for _ in range(steps):
        engine.step()
    engine.abort("r")
    ((_, result),) = engine.step()
    assert result.error.code == "cancelled"
    assert result.outputs[0].finish_reason == "abort"
    assert (len(result.outputs[0].token_ids), len(result.transcript.segments)) == (tokens, segments)
    assert not engine.has_work


def test_the_token_matrix_holds_all_windows(rig):
    result = rig.one(msgspec.structs.replace(hear(LONG, max_tokens=40), return_token_matrix=True))
    assert np.array_equal(result.token_matrix, [result.outputs[0].token_ids])


REFUSED = {
    "has no audio": Request(prompt="hello"),
    "task embed": Request(audio=SHORT, task="embed"),
    "messages cannot": Request(audio=SHORT, messages=[]),
    "sampling.prompt_logprobs cannot": hear(SHORT, prompt_logprobs=0),
    "sampling.stop cannot be used with audio over 30 s": hear(LONG, stop="."),
    "sampling.n above 1 cannot": hear(LONG, n=2),
    "pass the context limit": hear(SHORT, max_tokens=100),
    "language is 'klingon'; expected": hear(SHORT, transcription=Transcription(language="klingon")),
    "the limit with audio is 21": Request(audio=SHORT, prompt="word " * 21 + "<|startoftranscript|>"),
    "give one at most with audio": Request(audio=SHORT, prompt="a", prompt_token_ids=[1]),
    "outside the vocabulary": Request(audio=SHORT, prompt_token_ids=[-1]),
    "whole decoder prompt": Request(audio=SHORT, prompt="<|en|>"),
    "its own task tokens": Request(audio=SHORT, prompt="<|startoftranscript|><|en|>", transcription=FRENCH),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_by_name(rig, message):
    with pytest.raises(RequestError, match=message):
        rig.one(REFUSED[message])
