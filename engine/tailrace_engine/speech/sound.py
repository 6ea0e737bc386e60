"""A request's `audio` as mono samples at the model's rate, and where to cut them into windows."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import soxr

from tailrace.errors import RequestError
from tailrace_engine.media import as_numpy, file_from_text
from tailrace_engine.speech.limits import (
    BLOCK_FRAMES,
    FILE_KINDS,
    MAX_AMPLITUDE,
    MAX_CHANNELS,
    RATES,
    check_length,
    invalid,
)

Samples = npt.NDArray[np.float32]

_FORMS = (
    f'the bytes of {FILE_KINDS} (base64 in JSON), a tensor of samples, or {{"samples": tensor, '
    '"sample_rate": rate}'
)
_SEARCH_SECONDS, _PAUSE_SECONDS, _SHORTEST_TAIL_SECONDS = 8, 0.3, 2


def read_sound(audio: Any, rate: int, max_seconds: int) -> Samples:
    if isinstance(audio, dict):
        if audio.keys() != {"samples", "sample_rate"}:
            raise invalid("is a map, so it must have exactly the keys samples and sample_rate")
        audio = audio["samples"], audio["sample_rate"]
    if isinstance(audio, list | tuple) and len(audio) == 2:
        return _from_tensor(_as_array(audio[0]), audio[1], rate, max_seconds)
    if isinstance(audio, str):
        audio = file_from_text(audio, f"audio is text, so it must be {FILE_KINDS} in base64")
    if isinstance(audio, bytes | bytearray | memoryview):
        return _from_file(bytes(audio), rate, max_seconds)
    array = _as_array(audio)
    if array.dtype == np.uint8 and array.ndim == 1:
        return _from_file(array.tobytes(), rate, max_seconds)
    return _from_tensor(array, rate, rate, max_seconds)


def window_bounds(samples: Samples, rate: int, window: int) -> list[int]:
    """From 0 to the length. Each cut is in the quietest moment of a window's last seconds."""
    bounds = [0]
    while len(samples) - bounds[-1] > window:
        # The model invents words for a last window that holds next to nothing.
        latest = min(bounds[-1] + window, len(samples) - _SHORTEST_TAIL_SECONDS * rate)
        bounds.append(quietest_moment(samples, rate, latest - _SEARCH_SECONDS * rate, latest))
    return [*bounds, len(samples)]


def quietest_moment(samples: Samples, rate: int, earliest: int, latest: int) -> int:
    pause = int(_PAUSE_SECONDS * rate)
    energy = np.square(samples[earliest:latest], dtype=np.float64).cumsum()
    loudness = energy[pause:] - energy[:-pause]
    return latest - pause // 2 - int(loudness[::-1].argmin())


def _as_array(value: Any) -> np.ndarray:
    value = as_numpy(value)
    if not isinstance(value, np.ndarray):
        raise invalid(f"must be {_FORMS}, but has a value of type {type(value).__name__}")
    return value


def _from_tensor(array: np.ndarray, given_rate: Any, rate: int, max_seconds: int) -> Samples:
    is_pcm = array.dtype in (np.int16, np.int32)
    if not is_pcm and array.dtype.kind != "f":
        raise invalid(f"has samples of dtype {array.dtype}; expected floats from -1 to 1, int16 or int32")
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > MAX_CHANNELS):
        raise invalid(
            f"has shape {list(array.shape)}; expected [samples], [samples, channels] or [channels, samples], "
            f"with at most {MAX_CHANNELS} channels"
        )
    if not array.size:
        raise _empty()
    frames = array[:, None] if array.ndim == 1 else array.T if array.shape[0] < array.shape[1] else array
    given_rate = _checked_rate(given_rate)
    check_length(len(frames) / given_rate, max_seconds)
    blocks = (frames[start : start + BLOCK_FRAMES] for start in range(0, len(frames), BLOCK_FRAMES))
    if is_pcm:
        blocks = (block / (np.iinfo(array.dtype).max + 1) for block in blocks)
    return _mono_at_rate(((given_rate, block) for block in blocks), rate, max_seconds)


def _from_file(data: bytes, rate: int, max_seconds: int) -> Samples:
    from tailrace_engine.speech.audio_file import decode_file  # FFmpeg is large, and samples do not need it.

    if not data:
        raise _empty()
    return _mono_at_rate(decode_file(data, max_seconds), rate, max_seconds)


def _mono_at_rate(blocks: Iterable[tuple[int, np.ndarray]], rate: int, max_seconds: int) -> Samples:
    """Block by block, so that memory goes by the result, however many samples a small file unpacks to."""
    nothing = np.zeros(0, np.float32)
    parts, seconds = [nothing], 0.0
    for given_rate, run in groupby(blocks, itemgetter(0)):
        resampler = None if _checked_rate(given_rate) == rate else soxr.ResampleStream(given_rate, rate, 1)
        for _, block in run:
            seconds += len(block) / given_rate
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
        raise invalid("has a sample that is NaN or infinite; expected finite values from -1 to 1")
    if peak > MAX_AMPLITUDE:
        raise invalid(f"has a sample of size {peak:g}; expected floats from -1 to 1, int16 or int32")
    mono: Samples = block.mean(axis=1, dtype=np.float32)
    return mono


def _checked_rate(rate: Any) -> int:
    is_number = isinstance(rate, int | float | np.integer)
    if not (is_number and RATES[0] <= rate <= RATES[-1] and rate == int(rate)):
        found = rate if is_number else f"type {type(rate).__name__}"
        raise invalid(f"has a sample rate of {found}; expected whole hertz from {RATES[0]} to {RATES[-1]}")
    return int(rate)


def _empty() -> RequestError:
    return invalid("is empty; expected at least one sample")
