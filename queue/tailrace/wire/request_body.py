"""The lenient reading of a request body: it restores tensors, and forgives other languages' encoders."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.safe_text import excerpt
from tailrace.wire.codec import (
    PICKLE_EXT_TYPES,
    AuxBuffers,
    Buffer,
    decoding_errors,
    looks_like_tensor,
    read_ext,
)
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request
from tailrace.wire.nesting import MAX_VALUES

if TYPE_CHECKING:
    import numpy as np

# Under these fields 8.0 means 8. Elsewhere, as in a schema or a tool call, a float stays a float.
_NUMERIC_FIELDS = (
    "sampling",
    "pooling",
    "prompt_token_ids",
    "inputs",
    "token_type_ids",
    "mm_processor_kwargs",
    "thinking_token_budget",
)
_FIELDS_WITH_TENSORS = ("prompt_embeds", "audio", "messages", "inputs", "token_type_ids", "mm_inputs")
_WIRE_INTEGERS = range(-(2**63), 2**64)
_TOKEN_ID_TEXT = re.compile(r"-?[0-9]{1,18}")
# msgspec calls a body truncated if it ends within six bytes of half a surrogate pair.
_ENDS_IN_HALF_A_PAIR = re.compile(rb'\\ud[89ab][0-9a-f]{2}[^\\"]*"[]}\s]*}\s*\Z', re.IGNORECASE)

Path = tuple[str | int, ...]


def read_request_body(body: bytes, aux: Mapping[int, Buffer], *, is_json: bool) -> Request:
    """The caller has checked the body's nesting."""
    with decoding_errors("JSON" if is_json else "msgpack"):
        plain = _from_json(body) if is_json else msgspec.msgpack.decode(body)
        if not isinstance(plain, dict):
            raise RequestError("invalid_request", f"the body must be a map, not {type(plain).__name__}")
        return msgspec.convert(_normalized(plain, (), AuxBuffers(aux, base64_text=is_json)), Request)


def _from_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError as error:
        if "truncated" in str(error) and _ENDS_IN_HALF_A_PAIR.search(body[-11:]):
            raise ValueError("its last string has a lone surrogate, which is half of a character") from None
        raise


def _normalized(value: Any, path: Path, aux: AuxBuffers) -> Any:
    if value is None:
        return None
    field = path[0] if path else ""
    if field == "prompt_embeds" or (field in _FIELDS_WITH_TENSORS and looks_like_tensor(value)):
        return _tensor(value, path, aux)
    if path == ("prompt_token_ids",) and _has_tensor_form(value):
        return _token_ids(_tensor(value, path, aux), path)
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        if value not in _WIRE_INTEGERS:
            raise _invalid(path, "the integer does not fit in 64 bits")
        return value
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) <= 2**53
        return int(value) if is_whole and field in _NUMERIC_FIELDS and len(path) <= 3 else value
    if isinstance(value, bytes):
        return value if _holds_a_file(path) else _text(value, path)
    if isinstance(value, list):
        if {*map(type, value)} == {int} and min(value) in _WIRE_INTEGERS and max(value) in _WIRE_INTEGERS:
            return value
        return [_normalized(item, (*path, index), aux) for index, item in enumerate(value)]
    if isinstance(value, dict):
        keys = [_map_key(key, path) for key in value]
        return {
            key: _normalized(item, (*path, key), aux) for key, item in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, msgspec.msgpack.Ext):
        if value.code in PICKLE_EXT_TYPES and path[:-1] == ("sampling", "logits_processors"):
            return value  # A pickle stays opaque until the entry's signature has verified.
        _ext_data(value, path)
    raise _invalid(path, "a msgpack ext value is allowed only as a tensor's data")


def _holds_a_file(path: Path) -> bool:
    if path[::2] == ("messages", "content", "video"):  # A video is a list of files.
        return True
    return path == ("audio",) or (len(path) == 5 and path[::2] == ("messages", "content", "image"))


def _map_key(key: object, path: Path) -> str | int:
    if isinstance(key, bytes):
        key = _text(key, path)
    if path != ("sampling", "logit_bias"):
        if not isinstance(key, str):
            raise _invalid(path, f"a map key must be text, not {type(key).__name__}")
        return key
    if isinstance(key, str) and _TOKEN_ID_TEXT.fullmatch(key):
        return int(key)
    if isinstance(key, int | float) and not isinstance(key, bool) and abs(key) < 2**63 and key == int(key):
        return int(key)
    raise _invalid(path, f"the key '{excerpt(str(key))}' is not a token id")


def _text(data: bytes, path: Path) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise _invalid(path, "the bytes are not UTF-8 text") from None


def _ext_data(value: msgspec.msgpack.Ext, path: Path) -> memoryview:
    try:
        return read_ext(value.code, memoryview(value.data))
    except RequestError as error:
        raise _invalid(path, error.message, error.code) from None


def _tensor(value: Any, path: Path, aux: AuxBuffers) -> "np.ndarray":
    if isinstance(value, msgspec.msgpack.Ext):
        _ext_data(value, path)
    if isinstance(value, list) and len(value) == 3:
        dtype, shape, data = value
        dtype = _text(dtype, path) if isinstance(dtype, bytes) else dtype
        value = [dtype, shape, _ext_data(data, path) if isinstance(data, msgspec.msgpack.Ext) else data]
    try:
        return aux.tensor(value).to_numpy(copy=False)
    except RequestError as error:
        raise _invalid(path, error.message) from None


def _has_tensor_form(value: Any) -> bool:
    """Unlike `looks_like_tensor`, this takes any dtype, so that a wrong dtype is reported as such."""
    return isinstance(value, list) and len(value) == 3 and isinstance(value[1], list)


def _token_ids(tensor: "np.ndarray", path: Path) -> list[int]:
    if tensor.ndim != 1 or tensor.dtype.kind not in "iu":
        found = f"{tensor.dtype} of shape {list(tensor.shape)}"
        raise _invalid(path, f"a tensor of token ids must hold integers in one dimension, not {found}")
    if tensor.size > MAX_VALUES:
        raise _invalid(
            path, f"the tensor has {tensor.size} token ids; the limit is {MAX_VALUES}", "too_large"
        )
    token_ids: list[int] = tensor.tolist()
    return token_ids


def _invalid(path: Path, problem: str, code: str = "invalid_request") -> RequestError:
    """The error names its path as msgspec's own errors do."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{excerpt(step)}" for step in path)
    return RequestError(code, f"{problem} - at `${excerpt(''.join(steps), 120)}`")
