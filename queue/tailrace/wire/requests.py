"""A request as a stream entry: the envelope's fields, the body, and blobs for tensors that do not fit."""

import asyncio
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from tailrace.safe_text import excerpt
from tailrace.wire.codec import AUX_FIELD, Buffer, Fields, aux_buffers, msgpack_fields
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import NAME_PATTERN, NAME_RULE, WIRE_VERSION, Request, Sampling
from tailrace.wire.nesting import MAX_DEPTH, MAX_VALUES, MAX_VALUES_PER_BYTE, check_json, check_msgpack
from tailrace.wire.pickles import Pickled
from tailrace.wire.request_body import read_request_body
from tailrace.wire.signing import SigningKey, check_signature

# A request, or its fields as a mapping.
RequestOrFields = Request | Mapping[str, Any]
# The value of each blob by its number, or None where its key is gone.
Blobs = Mapping[int, bytes | None]

MAX_TEXT_BYTES = 256
DIGEST_LENGTH = 32

_NAME_FIELDS = (b"id", b"notify")
_TEXT_FIELDS = (b"tenant", b"affinity", b"signature")
_INTEGER_FIELDS = {
    b"v": range(1, 2**31),
    b"priority": range(-(2**31), 2**31),
    b"deadline": range(2**53),
    b"result_ttl": range(1, 2**31),
}
_CHECKSUM = re.compile(rb"[0-9a-f]{64}")
_INTEGER = re.compile(rb"-?[0-9]{1,16}")
_HASH_IN_THREAD_BYTES = 256 * 1024

_MSGPACK_DECODER, _JSON_DECODER = msgspec.msgpack.Decoder(Request), msgspec.json.Decoder(Request)
# The fields whose types check nothing. `messages` is left out, because a chat of plain text needs no check.
_UNTYPED_FIELDS = {f.name for f in msgspec.structs.fields(Request) if "Any" in str(f.type)} - {"messages"}
_TYPED_DEPTH = 3  # the deepest that typed fields nest, as in `sampling.stop`
# msgspec reads JSON integers of any size, and the wire allows 64 bits.
_MAYBE_OVER_64_BITS = re.compile(rb"[0-9]{19}")


@dataclass(frozen=True, kw_only=True)
class WireLimits:
    """`max_entry_bytes` counts names and values. `max_blob_bytes` is for all of one request's blobs."""

    max_entry_bytes: int = 16 * 2**20
    max_fields: int = 64
    max_blob_bytes: int = 256 * 2**20
    max_depth: int = MAX_DEPTH
    max_values: int = MAX_VALUES

    def check_entry(self, fields: Mapping[bytes, Buffer]) -> None:
        _check_limit("the entry has", len(fields), "fields", self.max_fields)
        _check_limit("the entry has", entry_bytes(fields), "bytes", self.max_entry_bytes)

    def check_blobs(self, total_bytes: int) -> None:
        _check_limit("the blobs have", total_bytes, "bytes", self.max_blob_bytes)


DEFAULT_LIMITS = WireLimits()


def _check_limit(subject: str, amount: int, unit: str, limit: int) -> None:
    if amount > limit:
        raise RequestError("too_large", f"{subject} {amount} {unit}; the limit is {limit}")


def entry_bytes(fields: Mapping[bytes, Buffer]) -> int:
    return sum(len(name) + len(value) for name, value in fields.items())


def blob_numbers(names: Iterable[bytes]) -> list[int]:
    """The N of each field `auxN_ref`."""
    return [int(match[1]) for match in map(AUX_FIELD.fullmatch, names) if match and match[2]]


async def digest_of(fields: Mapping[bytes, Buffer]) -> str:
    """Tells a resent request from another one with the same id.

    The digest covers the body, its tensors or their checksums, and the tenant. A resend may change the rest.
    """

    def compute() -> str:
        digest = hashlib.sha256()
        for name, value in sorted(fields.items()):
            if name in (b"body", b"json") or name.startswith(b"aux") or (name == b"tenant" and value):
                digest.update(b"%d %d %s" % (len(name), len(value), name))
                digest.update(value)
        return digest.hexdigest()[:DIGEST_LENGTH]

    return compute() if entry_bytes(fields) < _HASH_IN_THREAD_BYTES else await asyncio.to_thread(compute)


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """An entry's fields around its body. `id` is None where the entry's stream ID stands for it."""

    id: str | None = None
    priority: int = 0
    tenant: str | None = None
    affinity: str | None = None
    deadline: int | None = None
    result_ttl: int | None = None
    notify: str | None = None
    wants_json: bool
    blob_numbers: tuple[int, ...]


def read_envelope(fields: Mapping[bytes, Buffer], limits: WireLimits = DEFAULT_LIMITS) -> Envelope:
    """Validate everything about an entry but its body, and raise `RequestError` for the first fault."""
    limits.check_entry(fields)
    # The version is checked first, as a later one may have fields that this one would call unknown.
    if b"v" in fields and (version := _integer(b"v", bytes(fields[b"v"]))) > WIRE_VERSION:
        problem = f"field `v` is {version}; only wire version {WIRE_VERSION} is served"
        raise RequestError("unsupported", problem)
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name in _INTEGER_FIELDS:
            values[name.decode()] = _integer(name, bytes(value))
        elif name in _NAME_FIELDS or name in _TEXT_FIELDS:
            values[name.decode()] = _text(name, bytes(value))
        elif aux := AUX_FIELD.fullmatch(name):
            if aux[2]:
                _check_blob_reference(name, bytes(value), fields)
        elif name not in (b"body", b"json"):
            raise _invalid(name, "is unknown")
    if (b"body" in fields) == (b"json" in fields):
        raise RequestError("invalid_request", "the entry needs exactly one of the fields `body` and `json`")
    values.pop("v", None)
    values.pop("signature", None)
    return Envelope(**values, wants_json=b"json" in fields, blob_numbers=tuple(blob_numbers(fields)))


def _integer(name: bytes, value: bytes) -> int:
    allowed = _INTEGER_FIELDS[name]
    if not _INTEGER.fullmatch(value) or int(value) not in allowed:
        raise _invalid(name, f"must be an integer from {allowed[0]} to {allowed[-1]}, not '{excerpt(value)}'")
    return int(value)


def _text(name: bytes, value: bytes) -> str:
    text = value[: MAX_TEXT_BYTES + 1].decode(errors="replace")
    if name in _NAME_FIELDS and not NAME_PATTERN.fullmatch(text):
        raise _invalid(name, f"must be {NAME_RULE}, not '{excerpt(value)}'")
    if not 0 < len(value) <= MAX_TEXT_BYTES or text.encode() != value:
        raise _invalid(name, f"must be 1 to {MAX_TEXT_BYTES} bytes of UTF-8 text")
    return text


def _check_blob_reference(name: bytes, value: bytes, fields: Mapping[bytes, Buffer]) -> None:
    if value and not _CHECKSUM.fullmatch(value):
        raise _invalid(name, f"must be empty or its blob's SHA-256 in lowercase hex, not '{excerpt(value)}'")
    if (inline := name.removesuffix(b"_ref")) in fields:
        raise _invalid(name, f"must stand in place of `{inline.decode()}`, not beside it")


def _invalid(name: bytes, problem: str) -> RequestError:
    return RequestError("invalid_request", f"field `{excerpt(name)}` {problem}")


@dataclass(frozen=True)
class EncodedRequest:
    id: str
    fields: Fields
    blobs: dict[int, bytes | memoryview]

    def signed(self, stream: str, key: SigningKey | None) -> "EncodedRequest":
        """The request as it is added to `stream`. Only a request with pickles needs a signature."""
        if b"signature" not in self.fields:
            return self
        if key is None:
            raise RequestError("unsupported", "sampling.logits_processors needs a client with a signing key")
        signature = key.sign(stream, _as_signed(self.fields, self.blobs))
        return EncodedRequest(self.id, self.fields | {b"signature": signature}, self.blobs)


def encode_request(
    request: RequestOrFields,
    request_id: str,
    options: Mapping[str, object],
    limits: WireLimits = DEFAULT_LIMITS,
) -> EncodedRequest:
    """`options` are envelope fields. The largest tensors move to blobs until the entry fits."""
    fields: Fields = {
        name.encode(): str(value).encode(errors="backslashreplace")
        for name, value in {"id": request_id, **options}.items()
        if value is not None
    }
    if isinstance(audio := field_of(request, "audio"), bytes | bytearray):
        import numpy as np

        request = _replaced(request, audio=np.frombuffer(bytes(audio), np.uint8))  # a tensor can be a blob
    sampling = field_of(request, "sampling")
    if processors := field_of(sampling, "logits_processors"):
        request = _replaced(request, sampling=_replaced(sampling, logits_processors=_pickled(processors)))
    try:
        fields[b"body"] = msgspec.msgpack.encode(request)
    except (TypeError, OverflowError, UnicodeError, RecursionError, msgspec.EncodeError):
        fields |= msgpack_fields(request)  # The slower encoder takes tensors, and explains other faults.
    if processors:
        fields[b"signature"] = b"0" * 64  # holds the signature's room, until `signed`
    blobs = _move_to_blobs(fields, limits) if entry_bytes(fields) > limits.max_entry_bytes else {}
    read_envelope(fields, limits)
    return EncodedRequest(request_id, fields, blobs)


def field_of(holder: object, name: str) -> Any:
    """A field of a struct, or of a mapping that stands for one. None if it is unset."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _replaced(holder: Any, **values: object) -> Any:
    return {**holder, **values} if isinstance(holder, Mapping) else replace(holder, **values)


def _pickled(processors: object) -> list[Pickled]:
    """Left to the encoder, a logits processor that is a dataclass would become a map."""
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise RequestError("invalid_request", "sampling.logits_processors must be a list of Python callables")
    return [Pickled.of(item, f"sampling.logits_processors[{n}]") for n, item in enumerate(processors)]


def _move_to_blobs(fields: Fields, limits: WireLimits) -> dict[int, bytes | memoryview]:
    """Each blob leaves its checksum in the entry, so that two entries differ if their blobs do."""
    aux = aux_buffers(fields)
    blobs = {}
    for number in sorted(aux, key=lambda number: -len(aux[number])):
        if entry_bytes(fields) <= limits.max_entry_bytes:
            break
        blobs[number] = fields.pop(b"aux%d" % number)
        limits.check_blobs(sum(map(len, blobs.values())))
        fields[b"aux%d_ref" % number] = _checksum(blobs[number])
    return blobs


def decode_request(
    fields: Mapping[bytes, Buffer], blobs: Blobs, limits: WireLimits = DEFAULT_LIMITS
) -> Request:
    """Check an entry's envelope, types and shapes. Ranges are the engine's to check.

    Tensors become read-only NumPy arrays, and pickles stay opaque.
    """
    read_envelope(fields, limits)
    return _decode_body(fields, blobs, limits)


def decode_claimed_request(
    fields: Mapping[bytes, bytes],
    blobs: Blobs,
    limits: WireLimits,
    *,
    request_id: str,
    queue_prefix: str,
    key: SigningKey | None,
) -> Request:
    """A worker's one call, once `read_envelope` has passed: decode the body and verify the signature.

    Pickles become loadable by the engine only here, after the signature has verified.
    """
    request = _decode_body(fields, blobs, limits)
    sampling = request.sampling or Sampling()
    if b"signature" in fields:
        # An entry with no `id` is named by its stream ID, under which it would run again at each resend.
        if fields.get(b"id") != request_id.encode():
            raise RequestError("invalid_request", "an entry with a `signature` needs one field `id`")
        check_signature(key, f"{queue_prefix}requests", _as_signed(fields, blobs))
    elif sampling.logits_processors:
        needs = "the field `signature`" if key else "a worker with a signing key"
        raise RequestError("unsupported", f"sampling.logits_processors holds pickles, which need {needs}")
    if sampling.logits_processors:
        sampling.logits_processors = [
            Pickled(bytes(item.data)) if isinstance(item, msgspec.msgpack.Ext) else item
            for item in sampling.logits_processors
        ]
    return request


def _decode_body(fields: Mapping[bytes, Buffer], blobs: Blobs, limits: WireLimits) -> Request:
    limits.check_blobs(sum(len(blob) for blob in blobs.values() if blob))
    checked_blobs = {n: _checked_blob(fields, n, blobs.get(n)) for n in blob_numbers(fields)}
    is_json = b"json" in fields
    body = bytes(fields[b"json" if is_json else b"body"])
    # A short body cannot hold too many values, and typed fields cannot nest too deep.
    is_short = len(body) * MAX_VALUES_PER_BYTE < limits.max_values and limits.max_depth >= _TYPED_DEPTH
    if is_short and (request := _decode_typed(body, is_json)):
        return request
    (check_json if is_json else check_msgpack)(body, limits.max_depth, limits.max_values)
    if not is_short and (request := _decode_typed(body, is_json)):
        return request
    return read_request_body(body, aux_buffers(fields) | checked_blobs, is_json=is_json)


def _decode_typed(body: bytes, is_json: bool) -> Request | None:
    """One pass in msgspec. None if the body is malformed, or has values that its types do not check."""
    if is_json and _MAYBE_OVER_64_BITS.search(body):
        return None
    try:
        request = _JSON_DECODER.decode(body) if is_json else _MSGPACK_DECODER.decode(body)
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError):
        return None
    sampling = request.sampling
    if (
        any(getattr(request, name) is not None for name in _UNTYPED_FIELDS)
        or any(type(value) is not str for message in request.messages or () for value in message.values())
        or (sampling and (sampling.logit_bias or sampling.structured_outputs or sampling.logits_processors))
    ):
        return None
    return request


def _checked_blob(fields: Mapping[bytes, Buffer], number: int, blob: bytes | None) -> bytes:
    name = f"the blob for `aux{number}_ref`"
    if blob is None:
        raise RequestError("invalid_request", f"{name} was never set or has expired")
    if (checksum := fields[b"aux%d_ref" % number]) and checksum != _checksum(blob):
        raise RequestError(
            "invalid_request",
            f"{name} does not verify against its SHA-256, as when an earlier request left it: use a new id",
        )
    return blob


def _checksum(blob: Buffer) -> bytes:
    return hashlib.sha256(blob).hexdigest().encode()


def _as_signed(fields: Mapping[bytes, Buffer], blobs: Mapping[int, Buffer | None]) -> dict[bytes, Buffer]:
    """A signature covers each blob as if it were the value of its `auxN_ref` field."""
    return {**fields, **{b"aux%d_ref" % number: blob or b"" for number, blob in blobs.items()}}
