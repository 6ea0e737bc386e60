import base64
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import torch

from tailrace import RequestError
from tailrace_engine.multimodal.speech.audio import load_audio, window_bounds
from tests.support.audio import RATE, as_file, encoded, noise


def tone(rate, hertz=440, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)


def piped(file):
    """An encoder leaves a file like this when it cannot seek back to write the length."""
    if file.startswith(b"fLaC"):
        return file[:21] + bytes([file[21] & 0xF0]) + bytes(20) + file[42:]
    return file[:4] + b"\xff" * 4 + file[8:40] + b"\xff" * 4 + file[44:]


TONE = tone(RATE)
WAV, FLAC = as_file(TONE), as_file(TONE, format="FLAC")
UNEVEN = np.stack([1.5 * TONE, 0.5 * TONE])
SAME_SOUND = {
    "float64": TONE,
    "int16": (TONE * 2**15).astype(np.int16),
    "int32": (TONE * 2**31).astype(np.int32),
    "bfloat16": torch.tensor(TONE).bfloat16(),
    "channels first": UNEVEN,
    "channels last": UNEVEN.T,
    "pair": (tone(8000), 8000),
    "map": {"samples": tone(48_000) + tone(48_000, 12_000) / 2, "sample_rate": 48_000.0},  # must not alias
    "wav": WAV,
    "8 bits": as_file(TONE, subtype="PCM_U8"),
    "24 bits": as_file(tone(44_100), 44_100, "WAVEX", subtype="PCM_24"),
    "float stereo": as_file(UNEVEN.T, subtype="FLOAT"),
    "big-endian": as_file(TONE, endian="BIG"),
    "rf64": as_file(TONE, format="RF64"),
    "flac": FLAC,
    "piped wav": piped(WAV),
    "wav that states size 0": WAV[:4] + struct.pack("<I", 36) + WAV[8:40] + bytes(4) + WAV[44:],
    "wav with a Latin-1 title": WAV[:36] + b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0" + WAV[36:],
    "8 channels": as_file(np.tile(UNEVEN, (4, 1)).T, format="FLAC"),
    "float64 wav": as_file(TONE, subtype="DOUBLE"),
    "aiff": as_file(TONE, format="AIFF"),
    "piped flac": piped(FLAC),
    "tagged flac": b"ID3\4\0\0" + struct.pack(">I", 20) + bytes(20) + FLAC,
    "file as a tensor": np.frombuffer(FLAC, np.uint8),
    "base64 in lines": base64.encodebytes(WAV).decode(),
    "URL-safe base64, unpadded": base64.urlsafe_b64encode(WAV + b"\0").decode().rstrip("="),
    "data URL in capitals": "DATA:audio/wav;BASE64," + base64.b64encode(WAV).decode(),
    "data URL": "data:audio/wav;base64," + base64.b64encode(WAV).decode(),
}
BAD_SOUND = {
    "no bytes": (b"", "is empty"),
    "no samples": (np.zeros(0, np.float32), "is empty"),
    "header alone": (as_file(np.zeros(0)), "is empty"),
    "mp3": (b"ID3\4\0\0\0\0\0\0\xff\xfb\x90", "is corrupt, or is not a WAV, FLAC, MP3"),
    "ogg": (b"OggS" + bytes(99), "is corrupt"),
    "9 channels": (as_file(np.zeros((99, 9))), "has 9 channels"),
    "file at 1 kHz": (as_file(TONE[:999], 1000), "sample rate of 1000"),
    "codec": (encoded(TONE, "matroska", "wavpack"), "codec that is not supported"),
    "broken header": (WAV[:20], "is corrupt"),
    "half a wav": (WAV[: len(WAV) // 2], "cut short"),
    "half a flac": (FLAC[: len(FLAC) // 2], "corrupt|cut short"),
    "damaged flac": (FLAC[:2000] + bytes(50) + FLAC[2050:], "corrupt|cut short"),
    "path": ("speech.wav", "never opened"),
    "path that is base64": ("/data/speech", "never opened"),
    "data URL without base64": ("data:audio/wav,RIFF", "in base64"),
    "nan": (np.append(TONE, np.nan), "NaN or infinite"),
    "infinity in a file": (as_file(np.append(TONE, np.inf), subtype="FLOAT"), "NaN or infinite"),
    "unscaled": (TONE * 32768, "from -1 to 1"),
    "int64": (np.zeros(99, np.int64), "dtype int64"),
    "spectrogram": (np.zeros((80, 3000)), r"shape \[80, 3000\]; expected"),
    "three dimensions": (np.zeros((1, 1, 99)), "shape"),
    "list": ([0.1, 0.2, 0.3], "type list"),
    "no rate": ({"samples": TONE}, "samples and sample_rate"),
    "rate in kHz": ((TONE, 44.1), "sample rate of 44.1"),
    "rate as text": ((TONE, "16000"), "sample rate of type str"),
}


@pytest.mark.parametrize("form", SAME_SOUND)
def test_each_form_gives_the_same_mono_samples(form):
    samples = load_audio(SAME_SOUND[form], 1)
    assert samples.dtype == np.float32
    assert samples.shape == (RATE,)
    np.testing.assert_allclose(samples[200:-200], TONE[200:-200], atol=0.01)


MP3 = encoded(TONE, "mp3", "libmp3lame")
LOSSY = {
    "mp3": MP3,
    "mp3 with junk at its end": MP3 + b"APETAGEX" + bytes(range(200)),
    "mp3 of two rates": MP3 + encoded(tone(44_100)[:4410], "mp3", "libmp3lame", 44_100),
    "m4a": encoded(tone(44_100), "ipod", "aac", 44_100),
    "fragmented mp4": encoded(tone(48_000), "mp4", "aac", 48_000, movflags="frag_keyframe+empty_moov"),
    "aac": encoded(tone(48_000), "adts", "aac", 48_000),
    "webm with no length": encoded(TONE, "webm", "libopus", live="1"),
    "opus": encoded(TONE, "ogg", "libopus"),
    "vorbis": as_file(TONE, format="OGG"),
    "mpeg": encoded(TONE, "mpeg", "mp2"),
    "mu-law": as_file(tone(8000), 8000, subtype="ULAW"),
    "adpcm": as_file(TONE, subtype="IMA_ADPCM"),
    "gsm": as_file(tone(8000), 8000, subtype="GSM610"),
}


@pytest.mark.parametrize("form", LOSSY)
def test_a_compressed_file_gives_the_tone_at_its_pitch_and_loudness(form):
    samples = load_audio(LOSSY[form], 2)
    assert RATE <= len(samples) < 1.3 * RATE
    amplitudes = np.abs(np.fft.rfft(samples[4000:12_000])) / 4000  # In steps of 2 Hz.
    assert (amplitudes.argmax(), amplitudes.max()) == (220, pytest.approx(0.5, abs=0.05))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile tone.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\ntone.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_file_that_names_another_is_refused(tmp_path, monkeypatch, playlist):
    (tmp_path / "tone.wav").write_bytes(WAV)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="is not a WAV"):
        load_audio(playlist.encode(), 10)


def test_samples_at_any_rate_are_read_without_pyav():
    program = (
        "import sys, numpy; sys.modules['av'] = None; from tailrace_engine.multimodal.speech import audio; "
    )
    program += "assert len(audio.load_audio((numpy.zeros(8000), 8000), 1)) == 16_000"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("fault", BAD_SOUND)
def test_bad_audio_is_refused_with_the_cause(fault):
    audio, message = BAD_SOUND[fault]
    with pytest.raises(RequestError, match=message) as refusal:
        load_audio(audio, 10)
    assert refusal.value.code == "invalid_request"


def test_the_length_is_limited_before_decoding(monkeypatch):
    monkeypatch.setattr(av, "AudioResampler", None)
    flac = as_file(noise(9), format="FLAC")
    for audio, found in (
        (flac[:200], "9.0"),
        (np.full(9 * RATE, np.nan), "9.0"),
        (piped(flac), "at least 4.1"),
        (encoded(noise(9), "webm", "libopus", live="1"), "at least 4.0"),
        (encoded(noise(9), "mp3", "libmp3lame", write_xing="0"), "at least 4.0"),
    ):
        with pytest.raises(RequestError, match=f"lasts {found} s, and the limit is 3 s") as refusal:
            load_audio(audio, 3)
        assert refusal.value.code == "too_large"


@pytest.mark.parametrize("length", [1, 30 * RATE, 30 * RATE + 1, 61 * RATE, 200 * RATE])
def test_windows_cover_every_sample_and_are_cut_in_pauses(length):
    samples = np.where(np.arange(length) % (5 * RATE) < 4.5 * RATE, 0.3, 0.001).astype(np.float32)
    bounds = window_bounds(samples)
    sizes = np.diff(bounds)
    assert (bounds[0], bounds[-1]) == (0, length)
    assert sizes.max() <= 30 * RATE
    assert len(sizes) == 1 if length <= 30 * RATE else sizes.min() >= 2 * RATE
    assert all(samples[cut - 2000 : cut + 2000].max() < 0.01 for cut in bounds[1:-1])
