"""The limits and errors that audio files and tensors of samples share."""

from tailrace.wire.errors import RequestError
from tailrace_engine.frontend.errors import invalid, too_large

FILE_KINDS = "a WAV, FLAC, MP3, M4A, MP4, Ogg or WebM file"
RATES = range(4000, 192_001)
MAX_CHANNELS = 8
MAX_AMPLITUDE = 16  # Filters overshoot 1 a little, but integers that were cast to float do so by far.
BLOCK_FRAMES = 1 << 16


def check_length(seconds: float, limit: int, qualifier: str = "", *, slack: float = 1e-6) -> None:
    if seconds > limit + slack:
        raise too_large(
            f"audio lasts {qualifier}{seconds:.1f} s, and the limit is {limit} s: send it in "
            "parts, or raise the worker's --max-audio-seconds"
        )


def bad_audio(problem: str) -> RequestError:
    return invalid(f"audio {problem}")
