"""The stored record of what a request has generated, from which any engine with the same model goes on.

A request's progress is a list of these deltas. Fields may be added, with defaults, and at the end of an
array-like struct. Any other change needs a new version, and a reader for the old one.
"""

from typing import TypeVar

import msgspec

from tailrace.errors import RequestError
from tailrace.messages import FinishReason, Metrics
from tailrace_engine.core_messages import BeamMove, TokenLogprobs

PROGRESS_VERSION = 1
# How a chat becomes tokens and a schema becomes a grammar. A request keeps the rules that it began under.
# Under rules 0, both were passed on verbatim. A worker leaves a request with newer rules to a newer worker.
# PROGRESS_VERSION does not rise with this, because the workers that know only rules 0 dead-letter any
# progress of a newer version.
INPUT_RULES = 1

T = TypeVar("T")


class Stretch(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A sample's new tokens, with its totals after them."""

    sample: int
    token_ids: list[int]
    text_bytes: int
    finish_reason: FinishReason | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] = []  # only if a later result will repeat them


class Progress(msgspec.Struct, omit_defaults=True, gc=False):
    v: int
    stretches: list[Stretch] = []
    beam_rounds: list[list[BeamMove]] = []
    prompt_logprobs: list[TokenLogprobs] | None = None  # whole, and once; empty if they need no repeating
    cached_tokens: int | None = None  # once
    first_metrics: Metrics | None = None  # once, for the moments that do not change
    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)  # scheduler, forward and execute, so far
    last_token_ms: int = 0
    rows: list[tuple[int, bytes]] = []  # float32: a sample's next hidden states, or an input's pooled result
    adapter: str = ""  # at the start, the digest of the adapter that it runs with
    input_rules: int = 0  # at the start; it stays the last field, where the claim script reads it


class _Versioned(msgspec.Struct):
    v: int


def encode_progress(progress: Progress) -> bytes:
    return msgspec.msgpack.encode(progress)


def decode_progress(data: bytes) -> Progress:
    return decode_progress_as(data, Progress)


def decode_progress_as(data: bytes, kind: type[T]) -> T:
    try:
        version = msgspec.msgpack.decode(data, type=_Versioned).v
        if version != PROGRESS_VERSION:
            raise RequestError("failed", f"its progress has version {version}, from a newer worker than this")
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise RequestError("failed", f"its stored progress is damaged: {error}") from None
