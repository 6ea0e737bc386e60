"""What passes between the frontend and the core, which may be in different processes."""

from typing import Any, Literal, TypeVar

import msgspec

from tailrace.wire.messages import Failure, FinishReason
from tailrace_engine.kv_cache.specs import CacheShape, FullAttentionSpec, KVSpec

_Attachment = TypeVar("_Attachment", bound=msgspec.Struct)


class Attachments(msgspec.Struct, kw_only=True):
    """A message on which optional features send their own structs, which the core passes on unread."""

    attachments: dict[str, Any] = {}  # by the name of the struct's class

    def attach(self, value: msgspec.Struct) -> None:
        # Copies of a message share the dict, so it is replaced and not changed.
        self.attachments = self.attachments | {type(value).__name__: value}

    def attached(self, kind: type[_Attachment]) -> _Attachment | None:
        value = self.attachments.get(kind.__name__)
        if value is None or isinstance(value, kind):
            return value
        # A struct from another process arrives as plain values, since only its feature knows its type.
        typed = self.attachments[kind.__name__] = msgspec.convert(value, kind)
        return typed


class CoreInfo(Attachments):
    """The model's sizes, and the limits that the core chose at start."""

    device: str
    kernels: str
    vocabulary_size: int
    context_limit: int
    max_seqs: int
    max_step_tokens: int
    block_size: int
    kv_blocks: int
    swap_blocks: int
    kv_specs: tuple[KVSpec, ...] = (FullAttentionSpec(0, 0, 0),)  # The default is for a runner with no cache.
    blocks_per_state: int = 1
    hidden_size: int = 0
    generates: bool = True
    takes_embeddings: bool = True
    overrun_tokens: int = 0  # This part of `max_step_tokens` only completes a bidirectional placeholder.
    stages: int = 1  # A pipeline needs as many steps in flight as it has stages.
    transfer_blocks: int = 0  # This many may be on their way to a KV store. It is 0 without a store.
    implementation: str = "tailrace"  # whose layers run the model: "tailrace" or "transformers"
    batch_invariant: bool = False  # A request that moves to a worker like this one keeps the same bytes.

    @property
    def kv_cache_tokens(self) -> int:
        return self.kv_blocks * self.block_size

    @property
    def cache_shape(self) -> CacheShape:
        sizes = self.block_size, self.kv_blocks, self.max_seqs, self.max_step_tokens, self.blocks_per_state
        return CacheShape(self.kv_specs, *sizes)


class Thinking(msgspec.Struct, frozen=True, kw_only=True):
    """The reasoning that may come before an answer, which the answer's grammar does not hold."""

    opening: bytes  # empty if the prompt ends inside the reasoning
    closing: bytes
    opening_token_ids: tuple[int, ...]
    closing_token_ids: tuple[int, ...]
    # A mark that starts with a token of its own is not read where other tokens spell it.
    opens_with_token: bool
    closes_with_token: bool
    is_required: bool  # The output must begin with the opening.
    lead_token_ids: tuple[int, ...]  # These are forced between the closing and the answer.
    budget: int | None  # The closing is forced after this many tokens of reasoning.
    holds_answer: bool  # False if there is only a budget, and the answer is free


class Grammar(msgspec.Struct, frozen=True, array_like=True):
    text: str
    is_source: bool  # in Lark or GBNF syntax, which may be slow to convert; otherwise in llguidance's form
    thinking: Thinking | None = None


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's options once they are checked, given their defaults, and put in terms of tokens."""

    max_tokens: int
    min_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    ignored_eos_token_ids: frozenset[int] = frozenset()  # These end nothing, but `min_tokens` masks them.
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_token_sequences: list[list[int]] | None = None
    grammar: Grammar | None = None
    logits_processors: list[bytes] | None = None  # pickles whose signature has been checked
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    beam_width: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = 0
    forced_bos_token_id: int | None = None  # the output's first token
    forced_eos_token_id: int | None = None  # the last token of an output that reaches `max_tokens`
    blank_tokens: int = 0  # This many leading tokens stand for embeddings, and no logits processor sees them.

    def finish_reason(self, token_id: int, length: int) -> FinishReason | None:
        """Why an output of `length` tokens, whose last is `token_id`, ends there."""
        if token_id in self.eos_token_ids or token_id in self.stop_token_ids:
            is_forced = length == self.max_tokens and token_id == self.forced_eos_token_id
            return "length" if is_forced else "stop"
        return "length" if length >= self.max_tokens else None

    def forced_token(self, length: int) -> int | None:
        """The token that must follow an output of `length` tokens, if one must."""
        if length == self.max_tokens - 1 and self.forced_eos_token_id is not None:
            return self.forced_eos_token_id
        return None if length else self.forced_bos_token_id


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """A chosen token, then the likeliest ones in order. The chosen one may be among them again."""

    token_ids: list[int]
    logprobs: list[float]
    rank: int


class BeamMove(msgspec.Struct, array_like=True, gc=False):
    """One token after beam number `parent` of the round before."""

    parent: int
    token: TokenLogprobs


class Placeholder(msgspec.Struct, frozen=True):
    """`length` prompt positions from `start`, whose embeddings come from `content` and not from token IDs."""

    start: int
    length: int
    digest: bytes  # of all that decides those embeddings and their positions
    content: Any
    kind: str = "embeddings"  # names the runner extension that turns `content` into embeddings
    encoder_tokens: int = 0  # what doing so takes from a step's encoder budget
    bidirectional: bool = False  # Its tokens attend to each other, and so must be computed in one step.
    # The rest is for M-RoPE. A video has a placeholder for each group of frames that the tower reads as one.
    grid: tuple[int, int] = (0, 0)  # the rows and columns of its tokens
    frame_time: int | None = None  # If set, it shares the origin of the one before, and is so far past it.


class EncoderInput(msgspec.Struct, frozen=True):
    """What an encoder-decoder model encodes, and its decoder then attends to."""

    digest: bytes
    content: Any
    length: int = 0  # of a text, in tokens. Sound has none, as it is padded to the encoder's positions.


class States(msgspec.Struct, array_like=True, gc=False):
    """The final hidden states of consecutive positions."""

    start: int
    rows: Any  # float32 `[positions, hidden]`


class CoreRequest(Attachments, kw_only=True, omit_defaults=True):
    key: int
    prompt_token_ids: list[int]
    params: SamplingParams
    outputs: dict[int, list[int]]  # each unfinished sample's index, and the tokens that it already has
    beam_rounds: list[list[BeamMove]] = []  # a beam search's progress, in place of `outputs`
    seed: int = 0
    priority: int = 0
    arrival_ms: int = 0
    cache_salt: str = ""  # names all that shapes the KV of every position, besides tokens and placeholders
    lora_digest: str = ""
    placeholders: tuple[Placeholder, ...] = ()  # in order of position
    encoder_input: EncoderInput | None = None
    state_range: tuple[int, int] | None = None  # the positions whose final hidden states are wanted
    states_from: dict[int, int] = {}  # for each sample, the first position whose state the frontend lacks

    @property
    def source_length(self) -> int:
        """The tokens of a prompt that goes to an encoder. `prompt_token_ids` then only start the decoder."""
        return self.encoder_input.length if self.encoder_input else 0


class RequestUpdate(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step did for one sequence. Each token has an update, and so has a prefill chunk."""

    key: int
    index: int
    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] | None = None  # of the next positions, from the prompt's second
    beam_round: list[BeamMove] | None = None
    failure: Failure | None = None  # The core has dropped the whole request.
    states: States | None = None  # These follow the last states that were sent.
    pooled: Any = None  # the result of input `index`, float32 `[rows, dimensions]`


class Load(Attachments):
    """How full the core is, counting the first `added` requests that it was given."""

    added: int
    running: int
    waiting: int
    free_blocks: int
    sequence_capacity: int  # how many more sequences could start soon
    token_capacity: int  # how many prompt tokens those sequences could bring
    # The remaining fields are totals since the start.
    computed_tokens: int
    preemptions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class StepOutput(msgspec.Struct):
    updates: list[RequestUpdate]
    load: Load
    number: int = 0
    started_ms: int = 0
    finished_ms: int = 0
    scheduler_seconds: float = 0.0
    forward_seconds: float = 0.0
    execute_seconds: float = 0.0
    displaced: list[int] = []  # keys of the requests that were preempted for a more urgent priority
