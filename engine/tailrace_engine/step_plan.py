"""What the scheduler asks of the model runner for one step, and what comes back."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from tailrace_engine.kv_cache.manager import BlockChanges, BlocksByGroup, StateSlots
from tailrace_engine.messages import (
    Attachments,
    CoreInfo,
    EncoderInput,
    Placeholder,
    SamplingParams,
    States,
    TokenLogprobs,
)


class NewRow(Attachments):
    """A sequence moves into a row of the runner's input batch. It brings its request's attachments."""

    row: int
    token_ids: list[int]
    blocks: BlocksByGroup
    prompt_length: int
    params: SamplingParams
    seed: int = 0
    prompt_logprobs_from: int | None = None
    state_range: tuple[int, int] | None = None
    placeholders: tuple[Placeholder, ...] = ()
    encoder_input: EncoderInput | None = None  # It is set only if the cross-attention blocks are unwritten.
    encoder_length: int = 0  # `EncoderInput.length`, whether they are written or not


class Span(msgspec.Struct, array_like=True, gc=False):
    """Compute `count` of a row's tokens from position `start`. The last `num_drafts` are draft tokens.

    A span that `samples` gives the token after its last real token, and one after each draft token.
    """

    row: int
    start: int
    count: int
    samples: bool
    num_drafts: int = 0
    state: StateSlots | None = None  # Without this, recurrent layers start from zeros and keep nothing.


class StepPlan(Attachments, msgspec.Struct):
    """A step's samples are numbered from 0, in the order of its spans."""

    spans: list[Span] = []
    new_rows: list[NewRow] = []
    new_tokens: list[tuple[int, int, int]] = []  # row, position, and a token that the host supplies
    blocks: BlockChanges = msgspec.field(default_factory=BlockChanges)
    token_masks: dict[int, bytes] = {}  # by sample number, one bit for each token that is allowed


class StepResult(Attachments, msgspec.Struct):
    # These four are indexed by sample number.
    token_ids: list[int] = []  # A token is negative if none could be sampled.
    failures: dict[int, str] = {}  # why the request must end, and its token not be used
    logprobs: dict[int, TokenLogprobs] = {}
    beam_candidates: dict[int, list[TokenLogprobs]] = {}
    # These two are indexed by row.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    states: dict[int, States] = {}

    forward_seconds: float = 0.0
    execute_seconds: float = 0.0


class Runner(Protocol):
    info: CoreInfo

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Start a step, after those launched before it. Calling the result waits for the step."""
