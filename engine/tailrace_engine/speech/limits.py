"""What sound is accepted, as a file or as samples, and the errors for the rest."""

from tailrace.errors import RequestError

FILE_KINDS = "a WAV, FLAC, MP3, M4A, MP4, Ogg or WebM file"
RATES = range(4000, 192_001)
MAX_CHANNELS = 8
MAX_AMPLITUDE = 16  # filters and float files overshoot 1 a little; integers cast to float do by far
BLOCK_FRAMES = 1 << 16


def check_length(seconds: float, limit: int, qualifier: str = "", *, slack: float = 1e-6) -> None:
    if seconds > limit + slack:
        raise RequestError(
            "too_large",
            f"audio lasts {qualifier}{seconds:.1f} s, and the limit is {limit} s: send it in "
            "parts, or raise the worker's --max-audio-seconds",
        )


def invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", f"audio {problem}")
