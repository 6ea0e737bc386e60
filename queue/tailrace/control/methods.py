"""Each control method's arguments and result, and the stream entries that carry calls and replies."""

from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from tailrace.redis_io.scripts import Script
from tailrace.wire.codec import Decoder, Fields, aux_buffers, encode_json, msgpack_fields
from tailrace.wire.messages import Failure, Request
from tailrace.wire.pickles import Pickled
from tailrace.wire.requests import WireLimits

T = TypeVar("T")

DEFAULT_TIMEOUT_SECONDS = 10.0
LONGEST_TIMEOUT_SECONDS = 3600
_POST = Script("control/post.lua")


class Arguments(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class DrainArguments(Arguments):
    now: bool = False


class ProfileArguments(Arguments):
    seconds: Annotated[float, Meta(gt=0, le=60)] = 1.0
    trace: bool = False


class RunArguments(Arguments):
    function: Pickled
    keywords: Pickled


class UnloadArguments(Arguments):
    name: str


class LoadArguments(Arguments):
    name: str
    source: Annotated[str, Meta(min_length=1, max_length=4096)]


class TokenizeArguments(Arguments):
    request: Request
    add_special_tokens: bool = True  # This is for a `prompt`. A chat's template writes its own.
    return_token_strs: bool = False
    count_only: bool = False
    tenant: str | None = None  # Tenants take turns at the worker's threads.


class DetokenizeArguments(Arguments):
    tokens: list[int]
    tenant: str | None = None


class Tokens(msgspec.Struct, kw_only=True):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None = None


class Text(msgspec.Struct):
    prompt: str


class WorkerState(msgspec.Struct, kw_only=True):
    paused: bool
    draining: bool
    requests: int


class Stats(WorkerState, kw_only=True):
    model: str
    revision: str
    device: str
    kernels: str
    uptime_seconds: float
    running_sequences: int
    waiting_sequences: int
    max_seqs: int
    kv_blocks: int
    free_kv_blocks: int
    block_size: int
    computed_tokens: int
    tokens_per_second: float
    preemptions: int


class CacheReset(msgspec.Struct, kw_only=True):
    blocks: int


class ListedAdapter(msgspec.Struct):
    name: str
    source: str
    digest: str
    from_start: bool
    in_memory: bool


class AdapterList(msgspec.Struct, kw_only=True):
    adapters: list[ListedAdapter]


class FunctionTime(msgspec.Struct, kw_only=True):
    name: str
    calls: int
    own_seconds: float
    total_seconds: float


class Profile(msgspec.Struct, kw_only=True):
    step_seconds: Any  # a NumPy array of float32 [steps, 3]: scheduler, forward, execute
    functions: list[FunctionTime]
    trace: bytes | None = None


class Method(NamedTuple):
    arguments: type[Arguments]
    result: Any


METHODS = {
    "stats": Method(Arguments, Stats),
    "pause": Method(Arguments, WorkerState),
    "resume": Method(Arguments, WorkerState),
    "drain": Method(DrainArguments, WorkerState),
    "reset_prefix_cache": Method(Arguments, CacheReset),
    "load_adapter": Method(LoadArguments, AdapterList),
    "unload_adapter": Method(UnloadArguments, AdapterList),
    "list_adapters": Method(Arguments, AdapterList),
    "profile": Method(ProfileArguments, Profile),
    "run": Method(RunArguments, Pickled),
    "tokenize": Method(TokenizeArguments, Tokens),
    "detokenize": Method(DetokenizeArguments, Text),
    "tokenizer_info": Method(Arguments, dict[str, Any]),
}
# A gateway calls these for its tenants.
TOKENIZER_METHODS = "tokenize", "detokenize", "tokenizer_info"


class CallBody(msgspec.Struct, forbid_unknown_fields=True):
    method: str
    arguments: dict[str, Any] | None = None


class ReplyBody(msgspec.Struct, omit_defaults=True):
    result: Any = None
    error: Failure | None = None


def body_fields(body: CallBody | ReplyBody, *, as_json: bool = False) -> Fields:
    return {b"json": encode_json(body)} if as_json else msgpack_fields(body)


def read_body(fields: Mapping[bytes, bytes], kind: type[T], limits: WireLimits, *, verified: bool) -> T:
    """Pickles are refused unless the entry's signature was `verified`, and even then are not loaded."""
    decoder: Decoder[T] = Decoder(
        kind, max_depth=limits.max_depth, max_values=limits.max_values, keep_pickles=verified
    )
    is_json = b"json" in fields
    body = fields.get(b"json" if is_json else b"body", b"")
    return decoder.decode_parts(body, aux_buffers(fields), is_json=is_json)


def post_command(stream: str, fields: Fields, lifetime_seconds: int) -> tuple[Any, ...]:
    return _POST.command(KEYS=[stream], ARGV=[lifetime_seconds, *chain.from_iterable(fields.items())])
