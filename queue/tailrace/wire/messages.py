"""The request and result bodies of wire version 1. `docs/bodies.md` describes each field."""

import re
from typing import Any, Literal

import msgspec

from tailrace.wire.errors import RequestError
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.pydantic_support import ForPydantic

WIRE_VERSION = 1
# Request ids, notify names, queues and namespaces all become parts of Redis keys.
NAME_PATTERN = re.compile(r"[A-Za-z0-9._:-]{1,128}")
NAME_RULE = "1 to 128 characters of A-Z a-z 0-9 . _ : -"

OutputKind = Literal["delta", "cumulative", "final"]
PoolingTask = Literal["embed", "classify", "score", "token_classify"]
FinishReason = Literal["stop", "length", "abort"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StructuredOutputs(
    msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Exactly one constraint. In Python, `json` may also be a msgspec struct or a pydantic model class."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.json, type):
            from_pydantic = getattr(self.json, "model_json_schema", None)
            self.json = from_pydantic() if from_pydantic else msgspec.json.schema(self.json)


class Sampling(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """vLLM's names and meanings. What is unset comes from the model's `generation_config.json`."""

    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    max_logprob_values: int | None = None
    skip_special_tokens: bool | None = None
    detokenize: bool | None = None
    beam_width: int | None = None
    length_penalty: float | None = None
    structured_outputs: StructuredOutputs | None = None
    logits_processors: list[Any] | None = None
    early_stopping: bool | Literal["never"] | None = None
    no_repeat_ngram_size: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_tokens_is_default: bool | None = None  # An API chose it, so an encoder-decoder's own length wins.


class Pooling(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is unset comes from the model's sentence-transformers config."""

    type: str | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    truncate: bool | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    verify_token_ids: bool | None = None


class Transcription(
    msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """How to treat `audio`. An unset language is detected, and `translate` gives English."""

    language: str | None = None
    translate: bool | None = None
    timestamps: bool | None = None


class Request(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One input and how to treat it."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_embeds: Any = None
    inputs: list[Any] | None = None
    query: str | None = None
    documents: list[str] | None = None
    audio: Any = None

    task: Literal["generate", PoolingTask] | None = None
    sampling: Sampling | None = None
    pooling: Pooling | None = None
    transcription: Transcription | None = None
    output: OutputKind | None = None
    continuous_usage: bool | None = None
    return_token_matrix: bool | None = None
    return_hidden_states: bool | None = None
    return_prompt_token_ids: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    mm_inputs: dict[str, Any] | None = None
    token_type_ids: list[Any] | None = None
    lora: str | None = None
    cache_salt: str | None = None
    trace_headers: dict[str, str] | None = None


class ToolCall(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True):
    """Part of an output's call number `index`. Only its first part has the name.

    The parts' `arguments` join up to JSON, and `offset` counts the UTF-8 bytes of the earlier ones.
    """

    index: int = 0
    name: str = ""
    offset: int = 0
    arguments: str = ""


class Output(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True):
    """Part of one sample's output. The offsets count the tokens and UTF-8 bytes that came before it."""

    index: int = 0
    offset: int = 0
    text_offset: int = 0
    text: str = ""
    token_ids: list[int] = []
    logprobs: Logprobs | None = None
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    # A chat's `text` is parsed into these. `content` and its offset are None where they equal the text's.
    reasoning: str = ""
    reasoning_offset: int = 0
    content: str | None = None
    content_offset: int | None = None
    tool_calls: list[ToolCall] = []

    @property
    def answer(self) -> str:
        """The content, which is the text without any reasoning or tool calls."""
        return self.text if self.content is None else self.content


class Usage(msgspec.Struct, ForPydantic, kw_only=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # These are among the completion tokens.


class Metrics(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True):
    """Moments are Unix milliseconds. The step times cover every step that the request was part of."""

    arrival_ms: int = 0
    first_scheduled_ms: int = 0
    first_token_ms: int = 0
    last_token_ms: int = 0
    finish_ms: int = 0
    queue_seconds: float = 0.0
    scheduler_seconds: float = 0.0
    forward_seconds: float = 0.0
    execute_seconds: float = 0.0
    worker: str = ""
    attempts: int = 0


class Failure(msgspec.Struct, ForPydantic):
    """`code` is a plain string so that a reader accepts codes added later."""

    code: str
    message: str


class Segment(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True):
    """The part of output `index` that was said between two times, in seconds."""

    index: int = 0
    start: float = 0.0
    end: float = 0.0
    text: str = ""
    token_count: int = 0
    truncated: bool = False  # its window ran out of tokens, so words may be missing


class Transcript(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True):
    language: str = ""
    duration: float = 0.0
    segments: list[Segment] = []


class Result(msgspec.Struct, ForPydantic, kw_only=True, omit_defaults=True):
    """One entry of a result stream. Exactly one, the last, is `finished`."""

    outputs: list[Output] = []
    prompt_logprobs: Logprobs | None = None
    pooled: Any = None
    finished: bool = False
    model: str = ""
    revision: str = ""
    usage: Usage | None = None
    metrics: Metrics | None = None
    error: Failure | None = None
    token_matrix: Any = None
    transcript: Transcript | None = None
    hidden_states: Any = None
    token_counts: list[int] = []
    labels: list[str] = []
    token_offsets: Any = None
    prompt_token_ids: list[int] | None = None
    lora: str = ""
    lora_digest: str = ""
    parallel_tool_calls: bool | None = None  # the request's own, on each entry with output

    @property
    def text(self) -> str:
        """The text of this result's first output."""
        return self.outputs[0].text if self.outputs else ""

    @property
    def answer(self) -> str:
        """The content of this result's first output."""
        return self.outputs[0].answer if self.outputs else ""


class RequestFailedError(RequestError):
    """A request ended with an error entry. `result` has the output up to then."""

    request_id: str
    result: Result
