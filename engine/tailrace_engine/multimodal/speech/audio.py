"""Loads a request's `audio` as mono samples at the model's rate, and finds where to cut it into windows."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import soxr

from tailrace.wire.errors import RequestError
from tailrace.wire.tensors import as_numpy
from tailrace_engine.multimodal.data_url import decode_data_url
from tailrace_engine.multimodal.speech.audio_limits import (
    BLOCK_FRAMES,
    FILE_KINDS,
    MAX_AMPLITUDE,
    MAX_CHANNELS,
    RATES,
    bad_audio,
    check_length,
)

Samples = npt.NDArray[np.float32]

_FORMS = (
    f'the bytes of {FILE_KINDS} (base64 in JSON), a tensor of samples, or {{"samples": tensor, '
    '"sample_rate": rate}'
)
SAMPLE_RATE, WINDOW_SECONDS = 16_000, 30
_SEARCH_SECONDS, _PAUSE_SECONDS, _SHORTEST_TAIL_SECONDS = 8, 0.3, 2


def load_audio(audio: Any, max_seconds: int) -> Samples:
    if isinstance(audio, dict):
        if audio.keys() != {"samples", "sample_rate"}:
            raise bad_audio("is a map, so it must have exactly the keys samples and sample_rate")
        audio = audio["samples"], audio["sample_rate"]
    if isinstance(audio, list | tuple) and len(audio) == 2:
        return _from_tensor(_as_array(audio[0]), audio[1], max_seconds)
    if isinstance(audio, str):
        audio = decode_data_url(audio, f"audio is text, so it must be {FILE_KINDS} in base64")
    if isinstance(audio, bytes | bytearray | memoryview):
        return _from_file(bytes(audio), max_seconds)
    array = _as_array(audio)
    if array.dtype == np.uint8 and array.ndim == 1:
        return _from_file(array.tobytes(), max_seconds)
    return _from_tensor(array, SAMPLE_RATE, max_seconds)


def window_bounds(samples: Samples) -> list[int]:
    """The bounds run from 0 to the length. Each cut is at the quietest moment of a window's last seconds."""
    bounds, window = [0], WINDOW_SECONDS * SAMPLE_RATE
    while len(samples) - bounds[-1] > window:
        # The model invents words for a last window that holds next to nothing.
        latest = min(bounds[-1] + window, len(samples) - _SHORTEST_TAIL_SECONDS * SAMPLE_RATE)
        bounds.append(quietest_moment(samples, latest - _SEARCH_SECONDS * SAMPLE_RATE, latest))
    return [*bounds, len(samples)]


def quietest_moment(samples: Samples, earliest: int, latest: int) -> int:
    pause = int(_PAUSE_SECONDS * SAMPLE_RATE)
    energy = np.square(samples[earliest:latest], dtype=np.float64).cumsum()
    loudness = energy[pause:] - energy[:-pause]
    return latest - pause // 2 - int(loudness[::-1].argmin())


def _as_array(value: Any) -> np.ndarray:
    value = as_numpy(value)
    if not isinstance(value, np.ndarray):
        raise bad_audio(f"must be {_FORMS}, but has a value of type {type(value).__name__}")
    return value


def _from_tensor(array: np.ndarray, rate: Any, max_seconds: int) -> Samples:
    is_pcm = array.dtype in (np.int16, np.int32)
    if not is_pcm and array.dtype.kind != "f":
        raise bad_audio(f"has samples of dtype {array.dtype}; expected floats from -1 to 1, int16 or int32")
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > MAX_CHANNELS):
        raise bad_audio(
            f"has shape {list(array.shape)}; expected [samples], [samples, channels] or [channels, samples], "
            f"with at most {MAX_CHANNELS} channels"
        )
    if not array.size:
        raise _empty()
    frames = array[:, None] if array.ndim == 1 else array.T if array.shape[0] < array.shape[1] else array
    rate = _checked_rate(rate)
    check_length(len(frames) / rate, max_seconds)
    blocks = (frames[start : start + BLOCK_FRAMES] for start in range(0, len(frames), BLOCK_FRAMES))
    if is_pcm:
        blocks = (block / (np.iinfo(array.dtype).max + 1) for block in blocks)
    return _resampled(((rate, block) for block in blocks), max_seconds)


def _from_file(data: bytes, max_seconds: int) -> Samples:
    # FFmpeg is large, and a tensor of samples does not need it.
    from tailrace_engine.multimodal.speech.audio_file import decode_file

    if not data:
        raise _empty()
    return _resampled(decode_file(data, max_seconds), max_seconds)


def _resampled(blocks: Iterable[tuple[int, np.ndarray]], max_seconds: int) -> Samples:
    """Works block by block, so that memory is bounded however many samples a small file unpacks to."""
    nothing = np.zeros(0, np.float32)
    parts, seconds = [nothing], 0.0
    for rate, run in groupby(blocks, itemgetter(0)):
        resampler = None if _checked_rate(rate) == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        for _, block in run:
            seconds += len(block) / rate
            check_length(seconds, max_seconds, "at least ")
            mono = _mono(block)
            parts.append(resampler.resample_chunk(mono) if resampler else mono)
        if resampler:
            parts.append(resampler.resample_chunk(nothing, last=True))
    if not any(map(len, parts)):
        raise _empty()
    return np.concatenate(parts)


def _mono(block: np.ndarray) -> Samples:
    peak = float(np.abs(block).max())
    if not np.isfinite(peak):
        raise bad_audio("has a sample that is NaN or infinite; expected finite values from -1 to 1")
    if peak > MAX_AMPLITUDE:
        raise bad_audio(f"has a sample of size {peak:g}; expected floats from -1 to 1, int16 or int32")
    return np.asarray(block.mean(axis=1, dtype=np.float32))


def _checked_rate(rate: Any) -> int:
    is_number = isinstance(rate, int | float | np.integer)
    if not (is_number and RATES[0] <= rate <= RATES[-1] and rate == int(rate)):
        found = rate if is_number else f"type {type(rate).__name__}"
        raise bad_audio(f"has a sample rate of {found}; expected whole hertz from {RATES[0]} to {RATES[-1]}")
    return int(rate)


def _empty() -> RequestError:
    return bad_audio("is empty; expected at least one sample")
