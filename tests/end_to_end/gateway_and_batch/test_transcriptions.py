"""Audio through OpenAI's client and a real worker, whose small random model never stops by itself."""

import numpy as np
import pytest
from openai.types.audio import TranscriptionSegment

from tailrace.api.transcriptions import subtitles
from tailrace.wire.messages import Segment
from tests.support.audio import RATE, as_file, noise
from tests.support.gateway import MAX_UPLOAD_BYTES, GatewayProcess, checked, error_of

PATH = "/v1/audio/transcriptions"
SOUND = as_file(noise(3))
CALL = {"model": "speech", "file": SOUND}


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # how the client marks translations
def test_the_plain_formats_have_the_queues_text(client, direct):
    asked = {"language": "de", "prompt": "Hallo", "temperature": 0.7}
    sampling = {"temperature": 0.7, "seed": 3}
    expected = direct(
        "speech", audio=SOUND, prompt="Hallo", transcription={"language": "de"}, sampling=sampling
    )
    call, text = CALL | asked | {"extra_body": {"seed": 3}}, expected.text.strip()
    whole = checked(client.audio.transcriptions.create(**call))
    assert (whole.text, whole.usage.seconds, whole.truncated) == (text, 3, True)
    raw = client.audio.transcriptions.with_raw_response.create(**call, response_format="text")
    assert (raw.parse(), raw.headers["x-transcript-truncated"]) == (f"{text}\n", "true")
    assert raw.headers["content-type"] == "text/plain; charset=utf-8"
    *deltas, done = map(checked, client.audio.transcriptions.create(**call, stream=True))
    assert "".join(event.delta for event in deltas) == done.text == expected.text.lstrip()
    assert done.usage.output_tokens == expected.usage.completion_tokens
    translated = direct("speech", audio=SOUND, transcription={"translate": True}).text.strip()
    assert checked(client.audio.translations.create(**CALL)).text == translated


@pytest.mark.slow
def test_the_timed_formats_have_the_queues_segments_over_several_windows(client, direct):
    sound = as_file(np.concatenate([noise(1), np.zeros(38 * RATE), noise(1)]), format="FLAC")
    sampling = {"logprobs": 0, "temperature": 1, "seed": 3}  # At this temperature no window is retried.
    expected = direct("speech", audio=sound, transcription={"timestamps": True}, sampling=sampling)
    segments, call = (
        expected.transcript.segments,
        CALL | {"file": sound, "temperature": 1, "extra_body": {"seed": 3}},
    )
    verbose = client.audio.transcriptions.create(
        **call, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert (verbose.language, verbose.duration) == (expected.transcript.language, 40)
    assert [(s.start, s.end, s.text) for s in verbose.segments] == [
        (s.start, s.end, s.text) for s in segments
    ]
    assert len(segments) > 1
    assert [token for s in verbose.segments for token in s.tokens] == expected.outputs[0].token_ids
    total = sum(s.avg_logprob * len(s.tokens) for s in verbose.segments)
    assert total == pytest.approx(expected.outputs[0].cumulative_logprob, rel=1e-3)
    TranscriptionSegment.model_validate(verbose.segments[0].to_dict() | {"no_speech_prob": 0.0}, strict=True)
    for kind in "srt", "vtt":
        found = client.audio.transcriptions.create(**call, response_format=kind)
        assert found == subtitles(segments, is_vtt=kind == "vtt")


def test_what_is_said_cannot_break_a_subtitle_file():
    segments = [
        Segment(end=1.5, text=" a\n\nb --> <i> &"),
        Segment(start=1.5, end=2, text=" "),
        Segment(start=59.9996, end=3661.02, text=" c."),
    ]
    assert subtitles(segments, is_vtt=False) == (
        "1\n00:00:00,000 --> 00:00:01,500\na b → <i> &\n\n2\n00:01:00,000 --> 01:01:01,020\nc.\n\n"
    )
    assert subtitles(segments, is_vtt=True) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na b --&gt; &lt;i&gt; &amp;\n\n"
        "00:01:00.000 --> 01:01:01.020\nc.\n\n"
    )


@pytest.mark.parametrize(
    ("fields", "file", "words"),
    [
        ({}, b"", "file is empty"),
        ({}, b"not a sound", "is not a WAV, FLAC, MP3"),
        ({"stream": "true"}, SOUND[:5000], "cut short"),
        ({"language": "Elvish"}, SOUND, "language is 'Elvish'"),
        ({"temperature": "nan"}, SOUND, "temperature"),
        ({"temperature": ["0", "1"]}, SOUND, "temperature"),
        ({"response_format": "diarized_json"}, SOUND, "response_format"),
        ({"response_format": "srt", "stream": "true"}, SOUND, "stream"),
        ({"response_format": "verbose_json", "timestamp_granularities[]": "word"}, SOUND, "only be segment"),
        ({"include[]": "logprobs"}, SOUND, "include is not supported"),
        ({"model": "text"}, SOUND, "does not transcribe"),
        ({"model": "bert"}, SOUND, "does not generate text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_a_400_that_says_why(http, fields, file, words):
    response = http.post(PATH, data={"model": "speech"} | fields, files={"file": file})
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_the_body_must_be_a_form_with_a_file(http):
    assert error_of(http.post(PATH, json={"model": "speech"})) == (415, "unsupported_media_type")
    as_text = http.post(PATH, files={"model": (None, "speech"), "file": (None, "talk.wav")})
    assert "must be an uploaded file" in as_text.json()["error"]["message"]
    for media_type in "multipart/form-data", "multipart/form-data; boundary=b":
        broken = http.post(PATH, content=b"no parts", headers={"content-type": media_type})
        assert error_of(broken) == (400, "invalid_request")


def test_an_upload_may_pass_the_size_of_an_entry_but_not_the_limit(http, client):
    large = as_file(np.zeros(25 * 192_000), rate=192_000, subtype="FLOAT")
    assert 16 * 2**20 < len(large) < MAX_UPLOAD_BYTES
    assert client.audio.transcriptions.create(model="speech", file=large).usage.seconds == 25
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    headers = {"content-type": "multipart/form-data; boundary=b"}
    of_unstated_length = iter([head, bytes(MAX_UPLOAD_BYTES)])
    assert error_of(http.post(PATH, content=of_unstated_length, headers=headers)) == (413, "body_too_large")


def test_without_keys_a_foreign_web_page_cannot_post_a_form(site, workers):
    with GatewayProcess(site.url) as gateway, gateway.http(None) as http:
        for origin, status in ("https://other.example", 403), ("null", 403), ("http://localhost:3000", 200):
            form = {"data": {"model": "speech", "language": ""}, "files": {"file": SOUND}}
            assert http.post(PATH, **form, headers={"origin": origin}).status_code == status
