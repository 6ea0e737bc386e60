"""The bare engine beside transformers, on whisper-tiny and on a small random checkpoint."""

import warnings

import numpy as np
import pytest
import soxr
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTokenizer

from tailrace import Request, RequestError, Sampling, Transcription
from tailrace_engine import Engine, EngineConfig
from tests.support.audio import END, ENGLISH, FIRST_TIMESTAMP, RATE, SPANISH, as_file, encoded
from tests.support.checkpoints import WHISPER, reference_cache


class Reference:
    def __init__(self, model):
        self.model = WhisperForConditionalGeneration.from_pretrained(model, cache_dir=reference_cache())
        self.tokenizer = WhisperTokenizer.from_pretrained(model, cache_dir=reference_cache())
        self._extract = WhisperFeatureExtractor(feature_size=self.model.config.num_mel_bins)
        self._encoded = {}

    def _encode(self, samples):
        key = samples.tobytes()
        if key not in self._encoded:
            features = self._extract(samples, sampling_rate=RATE, return_tensors="pt").input_features
            self._encoded[key] = self.model.get_encoder()(features)
        return self._encoded[key]

    @torch.no_grad()
    def generate(self, samples, **options):
        """The decoder prompt, the tokens after it, and their positions' logprobs."""
        with warnings.catch_warnings(action="ignore"):
            made = self.model.generate(
                encoder_outputs=self._encode(samples),
                return_dict_in_generate=True,
                force_unique_generate_call=True,
                output_logits=True,
                **options,
            )
        tokens, count = made["sequences"][0].tolist(), len(made["logits"])
        return tokens[:-count], tokens[-count:], torch.cat(made["logits"]).log_softmax(1)


@pytest.fixture(scope="module")
def reference():
    return Reference(WHISPER)


@pytest.fixture(scope="module")
def engine(real_whisper):
    return Engine(EngineConfig(model=real_whisper, device="cpu", max_seqs=8))


def agrees(result, prompt, tokens, logprobs):
    output = result.outputs[0]
    assert output.token_ids == tokens
    assert result.usage.prompt_tokens == len(prompt)
    chosen = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
    np.testing.assert_allclose(chosen, logprobs[range(len(tokens)), tokens], atol=2e-3)


def test_one_batch_of_tasks_gives_the_tokens_and_logprobs_of_transformers(engine, reference):
    hint = "Tailrace, a mill by the river."
    cases = [
        ({"audio": ENGLISH}, {}),
        ({"audio": SPANISH}, {}),
        ({"audio": SPANISH, "transcription": Transcription(translate=True)}, {"task": "translate"}),
        ({"audio": SPANISH, "transcription": Transcription(language="Italian")}, {"language": "it"}),
        ({"audio": ENGLISH, "transcription": Transcription(timestamps=True)}, {"return_timestamps": True}),
        ({"audio": ENGLISH, "prompt": hint}, {"prompt_ids": reference.tokenizer.get_prompt_ids(hint, "pt")}),
        ({"audio": ENGLISH, "prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"}, {}),
    ]
    results = engine.generate(
        Request(**ask, sampling=Sampling(logprobs=0, max_tokens=40)) for ask, _ in cases
    )
    for result, (ask, options) in zip(results, cases, strict=True):
        prompt, tokens, logprobs = reference.generate(ask["audio"], max_new_tokens=40, **options)
        agrees(result, prompt, tokens, logprobs)
        assert result.text == reference.tokenizer.decode([token for token in tokens if token < END])
        assert f"<|{result.transcript.language}|>" in reference.tokenizer.convert_ids_to_tokens(prompt)
        assert result.transcript.duration == len(ask["audio"]) / RATE
        assert "".join(segment.text for segment in result.transcript.segments) == result.text
    assert [result.transcript.language for result in results[:2]] == ["en", "es"]
    assert "station in the morning" in results[0].text

    timed = results[4]
    times = [(token - FIRST_TIMESTAMP) / 50 for token in timed.outputs[0].token_ids if token > END]
    assert [time for part in timed.transcript.segments for time in (part.start, part.end)] == times


def test_a_stereo_file_at_another_rate_gives_the_same_words(engine):
    wide = soxr.resample(ENGLISH, RATE, 44_100)
    flac = as_file(np.stack([wide, wide], axis=1), 44_100, "FLAC")
    plain, other = engine.generate([Request(audio=ENGLISH), Request(audio=flac)])
    assert other.text == plain.text


def test_compressed_files_give_the_words_of_the_plain_one(engine):
    formats = ("mp3", "libmp3lame"), ("ipod", "aac"), ("webm", "libopus")
    for result in engine.generate([Request(audio=encoded(ENGLISH, *each)) for each in formats]):
        assert result.text.endswith("under the old bridge. We will meet at the station in the morning.")


@pytest.mark.slow
def test_long_speech_loses_no_word_and_each_window_agrees(engine, reference):
    speech = np.tile(np.concatenate([ENGLISH, np.zeros(7 * RATE + 1234, np.float32)]), 3)  # 30 s is mid-word
    (result,) = engine.generate([Request(audio=speech)])
    segments = result.transcript.segments
    assert [0] + [s.end for s in segments] == [s.start for s in segments] + [round(len(speech) / RATE, 3)]
    assert result.text.count("station in the morning") == 3
    assert result.outputs[0].finish_reason == "stop"
    windows = np.split(speech, [round(segment.start * RATE) for segment in segments[1:]])
    assert result.outputs[0].token_ids == [
        t for w in windows for t in reference.generate(w, language="en")[1]
    ]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_an_english_only_checkpoint_agrees_and_refuses_other_tasks(english_only_whisper, kernels):
    engine = Engine(EngineConfig(model=english_only_whisper, device="cpu", kernels=kernels, max_seqs=2))
    request = Request(audio=ENGLISH, sampling=Sampling(logprobs=0, max_tokens=12))
    (result,) = engine.generate([request])
    reference = Reference(english_only_whisper)
    suppressed = [*reference.model.generation_config.suppress_tokens, *range(END + 1, 51865)]
    agrees(result, *reference.generate(ENGLISH, max_new_tokens=12, suppress_tokens=suppressed))
    assert result.transcript.language == "en"
    assert result.usage.prompt_tokens == 2
    for wanted in Transcription(language="de"), Transcription(translate=True):
        with pytest.raises(RequestError, match="knows only English"):
            engine.add("other", Request(audio=ENGLISH, transcription=wanted))
    with pytest.raises(RequestError, match=r"Expected `str.*transcription\.language"):
        engine.add("other", Request(audio=ENGLISH, transcription=Transcription(language=7)))
