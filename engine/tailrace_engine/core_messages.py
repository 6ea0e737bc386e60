"""What passes between the text layer and the core, which may be in different processes."""

from typing import Any

import msgspec

from tailrace.messages import Failure, FinishReason
from tailrace_engine.kv_sharing.messages import SharingCounts


class AdapterTarget(msgspec.Struct, frozen=True, array_like=True):
    """A checkpoint's linear module, and its place among the model's stacked products."""

    module: str
    inputs: int
    outputs: int
    product: int
    term: int
    first_column: int


class CoreInfo(msgspec.Struct, frozen=True):
    """The sizes that the core settled on at start."""

    device: str
    kernels: str
    vocabulary_size: int
    context_limit: int
    max_seqs: int
    max_step_tokens: int
    block_size: int
    kv_blocks: int
    swap_blocks: int
    hidden_size: int = 0
    generates: bool = True
    takes_embeddings: bool = True
    adapter_targets: tuple[AdapterTarget, ...] = ()
    stages: int = 1  # of a pipeline, which needs as many steps in flight
    transfer_blocks: int = 0  # how many may be on their way to a KV store; 0 if there is none

    @property
    def kv_cache_tokens(self) -> int:
        return self.kv_blocks * self.block_size


class Grammar(msgspec.Struct, frozen=True, array_like=True):
    text: str
    is_source: bool  # in Lark or GBNF syntax, which may be slow to convert; otherwise in llguidance's form


class SpeechRules(msgspec.Struct, frozen=True, kw_only=True):
    """What Whisper may draw. Its tokens are text, then `end`, other special ones, and timestamps."""

    suppressed: list[int]
    suppressed_first: list[int]
    end: int
    first_timestamp: int
    latest_start: int  # of the first segment, counted in timestamps
    timestamps: bool = False


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's options once they are checked, given their defaults, and put in terms of tokens."""

    max_tokens: int
    min_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    ignored_eos_token_ids: frozenset[int] = frozenset()  # they end nothing, but `min_tokens` masks them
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
    logits_processors: list[bytes] | None = None  # pickles that may be loaded
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    beam_width: int = 0
    length_penalty: float = 1.0
    speech: SpeechRules | None = None
    blank_tokens: int = 0  # so many at the start only hold places, and no logit processor sees them

    def finish_reason(self, token_id: int, length: int) -> FinishReason | None:
        """Why an output of `length` tokens, whose last is `token_id`, ends there."""
        if token_id in self.eos_token_ids or token_id in self.stop_token_ids:
            return "stop"
        return "length" if length >= self.max_tokens else None


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """A chosen token, then the likeliest ones in order. The chosen one may be among them again."""

    token_ids: list[int]
    logprobs: list[float]
    rank: int


class BeamMove(msgspec.Struct, array_like=True, gc=False):
    """One token after beam number `parent` of the round before."""

    parent: int
    token: TokenLogprobs


class Insert(msgspec.Struct, frozen=True):
    """`length` prompt positions from `start`, whose embeddings come from `content` and not from token IDs."""

    start: int
    length: int
    digest: bytes  # of all that decides those embeddings
    content: Any
    kind: str = "embeddings"  # names the feature that turns `content` into embeddings


class Adapter(msgspec.Struct, eq=False, weakref=True):
    """A LoRA adapter's weights, as the arrays of a `LoraGroup`."""

    digest: str
    values: Any
    terms: Any


class States(msgspec.Struct, array_like=True, gc=False):
    """The final hidden states of consecutive positions."""

    start: int
    rows: Any  # float32 `[positions, hidden]`


class PoolingParams(msgspec.Struct, frozen=True):
    """From an input's states to its result, in the order of the fields."""

    type: str
    head: str  # the model's layers to apply: `none`, `dense` or `labels`
    dimensions: int
    activation: str = "identity"
    normalize: bool = False


class PoolingWork(msgspec.Struct, frozen=True):
    """The request's prompt holds its inputs end to end."""

    params: PoolingParams
    inputs: list[tuple[int, int, int]]  # the index, start and end of each that is still to be computed
    token_type_ids: list[int] | None = None


class AudioWindow(msgspec.Struct, frozen=True):
    digest: bytes
    samples: Any  # float32, mono, at the model's rate


class Extras(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a request brings besides tokens. The scheduler passes it on to the runner's features."""

    audio: AudioWindow | None = None
    inserts: tuple[Insert, ...] = ()  # in order of position
    states: tuple[int, int] | None = None  # the start and end of the positions whose states the host wants
    token_type_ids: list[int] | None = None
    adapter: Adapter | None = None

    @property
    def adapter_digest(self) -> str:
        return self.adapter.digest if self.adapter else ""


class SideWork(msgspec.Struct, frozen=True, array_like=True):
    """What a step must do, besides its tokens, if it computes any position from `start` up to `end`."""

    start: int
    end: int
    cost: int  # in tokens


class CoreRequest(msgspec.Struct, kw_only=True, omit_defaults=True):
    key: int
    prompt_token_ids: list[int]
    params: SamplingParams
    outputs: dict[int, list[int]]  # each open sample's index, and the tokens that it already has
    beam_rounds: list[list[BeamMove]] = []  # a beam search's progress, in place of `outputs`
    seed: int = 0
    priority: int = 0
    arrival_ms: int = 0
    cache_salt: str = ""  # names all that shapes the KV of every position, besides tokens and inserts
    extras: Extras = Extras()
    side_work: tuple[SideWork, ...] = ()  # in order of position
    states_from: dict[int, int] = {}  # by open sample, the first position whose state the host lacks
    pooling: PoolingWork | None = None  # in place of `outputs`

    def block_salts(self, block_size: int) -> dict[int, bytes]:
        """By block number, what must be hashed with its tokens. The chain carries it to later blocks."""
        salts: dict[int, bytes] = {}
        for insert in self.extras.inserts:
            block = insert.start // block_size
            salts[block] = salts.get(block, b"") + b"%d:%d:%s" % (insert.start, insert.length, insert.digest)
        return salts


class RequestUpdate(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step did for one sequence. A prefill chunk gives no token. Each token has its own."""

    key: int
    index: int
    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] | None = None  # the next positions, from the prompt's second
    beam_round: list[BeamMove] | None = None
    failure: Failure | None = None  # the core has dropped the whole request
    states: States | None = None  # those that follow the last ones sent
    pooled: Any = None  # the result of input `index`, float32 `[rows, dimensions]`


class Load(msgspec.Struct):
    """How full the core is, counting the first `added` requests that it was given."""

    added: int
    running: int
    waiting: int
    free_blocks: int
    room_sequences: int  # how many more could start soon
    room_tokens: int  # and how many prompt tokens they could bring
    computed_tokens: int  # since the start, as are the rest
    preemptions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    sharing: SharingCounts | None = None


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
