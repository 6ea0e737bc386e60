"""The stored record of a request's output, from which any engine with the same model resumes it.

A request's progress is a list of deltas in msgpack. Fields may be added, with defaults, and at the end of an
array-like struct. Any other change needs a new version, and a reader for the old one.
"""

from typing import TypeVar

import msgspec

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import FinishReason, Metrics
from tailrace.wire.parsed import ParsedLengths
from tailrace_engine.messages import BeamMove, TokenLogprobs

PROGRESS_VERSION = 1
# The input rules say how a chat becomes tokens and a schema becomes a grammar. Rules 0 pass both on verbatim,
# and parse no reply.
# A request keeps the rules that it began under, and a worker leaves one with newer rules to a newer worker.
# PROGRESS_VERSION does not rise with this, because the workers that know only rules 0 dead-letter any
# progress of a newer version.
INPUT_RULES = 1

T = TypeVar("T")


class SampleProgress(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A sample's new tokens, with its totals after them."""

    sample: int
    token_ids: list[int]
    text_bytes: int
    finish_reason: FinishReason | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] = []  # stored only if a later result includes them
    parsed: ParsedLengths | None = None


class Progress(msgspec.Struct, omit_defaults=True, gc=False):
    v: int
    stretches: list[SampleProgress] = []  # what each sample has gained since the previous delta
    beam_rounds: list[list[BeamMove]] = []
    prompt_logprobs: list[TokenLogprobs] | None = None  # stored once; empty if no later result has them
    cached_tokens: int | None = None  # stored until the first token
    first_metrics: Metrics | None = None  # stored until the first token, after which its times are fixed
    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)  # scheduler, forward and execute, so far
    last_token_ms: int = 0
    rows: list[tuple[int, bytes]] = []  # float32: a sample's next hidden states, or an input's pooled result
    adapter: str = ""  # the LoRA adapter's digest, read from the first delta
    input_rules: int = 0  # The claim script reads this from the end of the first delta, so it stays last.


class _Versioned(msgspec.Struct):
    v: int


def decode_progress(data: bytes, kind: type[T]) -> T:
    try:
        version = msgspec.msgpack.decode(data, type=_Versioned).v
        if version != PROGRESS_VERSION:
            raise RequestError("failed", f"its progress has version {version}, from a newer worker than this")
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise RequestError("failed", f"its stored progress is damaged: {error}") from None
