"""Decode a body, and take typed fields out of it, so that whatever is left over can be refused by name."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from tailrace.api.errors import FieldError
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.nesting import MAX_DEPTH, MAX_VALUES, check_json

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Metadata = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=64)], Annotated[str, msgspec.Meta(max_length=512)]],
    msgspec.Meta(max_length=16),
]

# These fields concern billing, storage, tracing or speed, and never change the output.
IGNORED = {
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "stream_continuous_usage_stats",
    "stream_include_usage",
    "stream_interval",
    "user",
}
# These fields are not supported, but clients send them with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "chat_template_kwargs": {},
    "echo": False,
    "embed_dtype": "float32",
    "endianness": "native",
    "function_call": "none",
    "functions": [],
    "media_io_kwargs": {},
    "modalities": ["text"],
    "padding": "do_not_pad",
    "reasoning_effort": "none",
    "return_prompt_text": False,
    "return_token_ids": False,
    "return_token_offsets": False,
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
    "stream": False,
    "suffix": "",
    "verbosity": "medium",
    "vllm_xargs": {},
    "watermarking": False,
}
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# The first group takes everything up to the next surrogate that is not half of a pair.
_UP_TO_LONE_SURROGATE = re.compile(
    rb"((?:[^\\]++|\\[^u]|\\u(?![dD][89a-fA-F])|\\u[dD][89abAB]..\\u[dD][c-fC-F])*+)(\\u[0-9a-fA-F]{4})?"
)


def decode_json(data: bytes) -> Any:
    """Half of a surrogate pair, which JavaScript leaves when it cuts a string, reads as U+FFFD.

    Raises `RequestError` past the limits of depth and size, and msgspec's errors for what is not JSON.
    """
    check_json(data, MAX_DEPTH, MAX_VALUES)
    if _SURROGATE.search(data):
        data = _UP_TO_LONE_SURROGATE.sub(lambda match: match[1] + (rb"\ufffd" if match[2] else b""), data)
    return msgspec.json.decode(data)


class Fields:
    """Null means unset. A form has only text, so its numbers and booleans are read from that."""

    def __init__(self, body: object, defaults: Mapping[str, Any], *, from_form: bool) -> None:
        if not isinstance(body, Mapping):
            problem = f"the body must be a JSON object, not {type(body).__name__}"
            raise RequestError("invalid_request", problem)
        self._defaults, self._from_form = defaults, from_form
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if (value := self._left.pop(name, self._defaults.get(name))) is None:
            return default
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            value = int(value)
        return convert(name, value, kind, strict=not self._from_form)

    def require(self, name: str, kind: Any) -> Any:
        if (value := self.take(name, kind)) is None:
            raise FieldError(name, "is required")
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name not in IGNORED and value != NEUTRAL.get(name):
                raise FieldError(excerpt(name), "is not supported: leave it out", "unsupported")


def convert(name: str, value: Any, kind: Any, *, strict: bool = True) -> Any:
    try:
        return msgspec.convert(value, kind, strict=strict, str_keys=True)
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        problem = excerpt(str(error), 200).replace("`$", f"`{name}")
        raise FieldError(name, f"is not valid: {problem}") from None
