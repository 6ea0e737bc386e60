"""Msgpack for structs, tensors, arrays and slices, with large tensors kept out of the body.

A message is a list of buffers: the body, then buffer N for each tensor whose `data` is the integer N.
Encoders and decoders keep no state between calls, so threads may share them.
"""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from msgspec.msgpack import Ext

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.nesting import MAX_DEPTH, MAX_VALUES, check_json, check_msgpack
from tailrace.wire.pickles import Pickled
from tailrace.wire.tensors import RawTensor, is_dtype, is_torch_tensor

if TYPE_CHECKING:
    import numpy as np

AUX_THRESHOLD_BYTES = 256
CLOUDPICKLE_EXT_TYPE = 2
PICKLE_EXT_TYPES = (1, CLOUDPICKLE_EXT_TYPE)
RAW_BYTES_EXT_TYPE = 3
_TENSOR_EXT_TYPE = 4  # only between trusted processes, and never in Redis
SCALAR_TYPES = frozenset({int, float, str, bool, type(None)})

AUX_FIELD = re.compile(rb"aux([1-9][0-9]{0,8})(_ref)?")

Buffer = bytes | bytearray | memoryview
Fields = dict[bytes, bytes | memoryview]  # of a stream entry
T = TypeVar("T")


class Encoder:
    """A tensor of `aux_threshold` bytes or more becomes a buffer of its own.

    Such a buffer is a view of a contiguous tensor, so leave the tensor unchanged until it has been sent.
    """

    def __init__(self, aux_threshold: int = AUX_THRESHOLD_BYTES) -> None:
        self._aux_threshold = aux_threshold

    def encode(self, value: object) -> list[Buffer]:
        aux: list[Buffer] = []
        with _encoding_errors():
            return [msgspec.msgpack.encode(value, enc_hook=lambda item: self._plain(item, aux)), *aux]

    def encode_into(self, value: object, body: bytearray) -> list[Buffer]:
        """As `encode`, but the body overwrites `body`, which is the first buffer returned."""
        aux: list[Buffer] = []
        with _encoding_errors():
            msgspec.msgpack.Encoder(enc_hook=lambda item: self._plain(item, aux)).encode_into(value, body)
        return [body, *aux]

    def _plain(self, value: object, aux: list[Buffer]) -> object:
        if isinstance(value, Pickled):
            return Ext(CLOUDPICKLE_EXT_TYPE, value.data)
        tensor = _lowered(value)
        if not isinstance(tensor, RawTensor):
            return tensor
        if tensor.data.nbytes < self._aux_threshold:
            return tensor.dtype, tensor.shape, Ext(RAW_BYTES_EXT_TYPE, tensor.data)
        aux.append(tensor.data)
        return tensor.dtype, tensor.shape, len(aux)


def encode_json(value: object) -> bytes:
    """JSON with every tensor inline, as base64."""

    def plain(item: object) -> object:
        tensor = _lowered(item)
        return (tensor.dtype, tensor.shape, tensor.data) if isinstance(tensor, RawTensor) else tensor

    with _encoding_errors():
        return msgspec.json.encode(value, enc_hook=plain)


def _lowered(value: Any) -> object:
    import numpy as np

    if isinstance(value, np.ndarray):
        return RawTensor.from_numpy(value)
    if is_torch_tensor(value):
        return RawTensor.from_torch(value)
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    raise TypeError(f"it holds a {type(value).__name__}")


@contextmanager
def _encoding_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, OverflowError, UnicodeError, RecursionError, msgspec.EncodeError) as error:
        problem = excerpt(str(error), 200)
        raise RequestError("invalid_request", f"the message cannot be encoded: {problem}") from None


@contextmanager
def decoding_errors(form: str) -> Iterator[None]:
    """Turn whatever msgspec raises for bad data into a `RequestError` of bounded length."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise RequestError("invalid_request", excerpt(str(error), 200)) from None
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        problem = excerpt(str(error), 200)
        raise RequestError("invalid_request", f"the body is not valid {form}: {problem}") from None


def read_ext(code: int, data: memoryview) -> memoryview:
    if code == RAW_BYTES_EXT_TYPE:
        # A copy, because a view would change when the caller reuses the body's buffer.
        return memoryview(bytes(data))
    if code in PICKLE_EXT_TYPES:
        raise RequestError("unsupported", f"msgpack ext type {code} is a pickle, which is refused here")
    raise RequestError("invalid_request", f"msgpack ext type {code} is unknown")


def _read_ext_or_pickle(code: int, data: memoryview) -> memoryview | Pickled:
    return Pickled(bytes(data)) if code in PICKLE_EXT_TYPES else read_ext(code, data)


def looks_like_tensor(value: object) -> bool:
    """Recognizes `[dtype, shape, data]` where no annotation says that a value is a tensor."""
    return (
        isinstance(value, list)
        and len(value) == 3
        and is_dtype(value[0])
        and (value[1] is None or isinstance(value[1], list))
    )


class AuxBuffers:
    """The numbered buffers of one message. Each serves one tensor, which bounds what decoding may copy."""

    def __init__(self, buffers: Mapping[int, Buffer], *, base64_text: bool = False) -> None:
        self._unused = dict(buffers)
        self._base64_text = base64_text

    def tensor(self, value: object) -> RawTensor:
        if not isinstance(value, list) or len(value) != 3:
            raise RequestError("invalid_request", "a tensor must be [dtype, shape, data]")
        return RawTensor.checked(value[0], value[1], self._data(value[2]))

    def _data(self, data: object) -> memoryview:
        if isinstance(data, int | float) and not isinstance(data, bool):
            if data not in self._unused:
                problem = f"needs aux{excerpt(str(data))}, which is missing or belongs to another tensor"
                raise RequestError("invalid_request", f"a tensor {problem}")
            view = memoryview(self._unused.pop(int(data)))
            return view.cast("B") if view.nbytes else memoryview(b"")
        if isinstance(data, bytes | memoryview | None):
            return memoryview(data or b"")
        if isinstance(data, str) and self._base64_text:
            try:
                return memoryview(base64.b64decode(data, validate=True))
            except ValueError:
                raise RequestError("invalid_request", "a tensor's data is not valid base64") from None
        raise RequestError("invalid_request", "a tensor's data must be an aux number or the bytes themselves")


class Decoder(Generic[T]):
    """Decodes messages of one type, whose annotations may hold `torch.Tensor`, `np.ndarray` and `slice`.

    A tensor under `Any` becomes a NumPy array, or with `use_torch` a torch tensor if it was sent as one.
    Tensors share the received buffers unless `copy` is set. A shared array is read-only; torch cannot
    enforce that, so set `copy` if you will write. `pin` copies torch tensors, to pinned memory under CUDA.
    `keep_pickles` is for a message whose signature has verified: a pickle then becomes a `Pickled`.
    """

    def __init__(
        self,
        message_type: type[T] | Any = Any,
        *,
        copy: bool = False,
        pin: bool = False,
        use_torch: bool = False,
        keep_pickles: bool = False,
        max_depth: int = MAX_DEPTH,
        max_values: int = MAX_VALUES,
    ) -> None:
        self._message_type = message_type
        self._copy = copy
        self._pin = pin
        self._use_torch = use_torch
        self._read_ext = _read_ext_or_pickle if keep_pickles else read_ext
        self._max_depth = max_depth
        self._max_values = max_values

    def decode(self, buffers: Sequence[Buffer]) -> T:
        return self.decode_parts(buffers[0], dict(enumerate(buffers[1:], 1)))

    def decode_parts(self, body: Buffer, buffers: Mapping[int, Buffer], *, is_json: bool = False) -> T:
        aux = AuxBuffers(buffers, base64_text=is_json)
        options: dict[str, Any] = {"type": self._message_type, "dec_hook": partial(self._typed, aux=aux)}
        if is_json:
            check_json(bytes(body), self._max_depth, self._max_values)
            with decoding_errors("JSON"):
                message = msgspec.json.decode(body, **options)
        else:
            check_msgpack(body, self._max_depth, self._max_values)
            with decoding_errors("msgpack"):
                message = msgspec.msgpack.decode(body, ext_hook=self._read_ext, **options)
        restored: T = self._untyped(message, aux)
        return restored

    def _typed(self, wanted: Any, value: Any, aux: AuxBuffers) -> object:
        wanted = getattr(wanted, "__origin__", wanted)
        if wanted is slice:
            if not isinstance(value, list) or len(value) != 3 or {*map(type, value)} - {int, type(None)}:
                raise TypeError("a slice must be [start, stop, step]")
            return slice(*value)
        if (wanted.__module__, wanted.__name__) == ("numpy", "ndarray"):
            return aux.tensor(value).to_numpy(copy=self._copy)
        if (wanted.__module__, wanted.__name__) == ("torch", "Tensor"):
            return self._to_torch(aux.tensor(value))
        raise TypeError(f"{wanted.__name__} cannot be decoded")

    def _untyped(self, value: Any, aux: AuxBuffers) -> Any:
        """Restore the tensors that no annotation announced."""
        if looks_like_tensor(value):
            tensor = aux.tensor(value)
            if self._use_torch and tensor.has_torch_dtype:
                return self._to_torch(tensor)
            return tensor.to_numpy(copy=self._copy)
        if type(value) in (list, tuple) and not SCALAR_TYPES.issuperset(map(type, value)):
            return type(value)(self._untyped(item, aux) for item in value)
        if isinstance(value, dict):
            return {key: self._untyped(item, aux) for key, item in value.items()}
        if isinstance(value, msgspec.Struct):
            for name in value.__struct_fields__:
                msgspec.structs.force_setattr(value, name, self._untyped(getattr(value, name), aux))
        return value

    def _to_torch(self, tensor: RawTensor) -> object:
        return tensor.to_torch(copy=self._copy or self._pin, pin=self._pin)


class TrustedCodec(Generic[T]):
    """One end of a channel between Tailrace's own processes, which carries a message in every step.

    `Decoder` walks a body in Python, to bound it and to find the tensors that no annotation announces. That
    is too slow for a step, so here nothing is checked, and an ext type marks each tensor. Every tensor has an
    aux buffer, and arrives as a read-only NumPy array. Only one thread at a time may decode.
    """

    def __init__(self, incoming_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(incoming_type, ext_hook=self._read_tensor)
        self._buffers: Sequence[Buffer] = ()

    @staticmethod
    def encode(message: object) -> list[Buffer]:
        aux: list[Buffer] = []

        def set_aside(value: object) -> object:
            tensor = _lowered(value)
            if not isinstance(tensor, RawTensor):
                return tensor
            aux.append(tensor.data)
            return Ext(_TENSOR_EXT_TYPE, msgspec.msgpack.encode((tensor.dtype, tensor.shape, len(aux))))

        return [msgspec.msgpack.encode(message, enc_hook=set_aside), *aux]

    def decode(self, buffers: Sequence[Buffer]) -> T:
        self._buffers = buffers
        message: T = self._decoder.decode(buffers[0])
        self._buffers = ()
        return message

    def _read_tensor(self, code: int, data: memoryview) -> "np.ndarray":
        dtype, shape, number = msgspec.msgpack.decode(data)
        return RawTensor(dtype, tuple(shape), memoryview(self._buffers[number])).to_numpy(copy=False)


def msgpack_fields(message: object) -> Fields:
    """A message's buffers as the fields `body`, `aux1`, `aux2` and so on."""
    body, *aux = Encoder().encode(message)
    return {b"body": bytes(body), **{b"aux%d" % n: memoryview(buffer) for n, buffer in enumerate(aux, 1)}}


def aux_buffers(fields: Mapping[bytes, Buffer]) -> dict[int, Buffer]:
    matches = ((AUX_FIELD.fullmatch(name), value) for name, value in fields.items())
    return {int(match[1]): value for match, value in matches if match and not match[2]}
