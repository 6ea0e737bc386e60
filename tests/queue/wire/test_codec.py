import subprocess
import sys
import tracemalloc
from typing import Any

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext

from tailrace.wire.codec import Decoder, Encoder
from tailrace.wire.errors import RequestError
from tailrace.wire.nesting import check_json, check_msgpack


class Message(msgspec.Struct):
    tensor: torch.Tensor
    array: np.ndarray
    span: slice
    nested: dict[str, list[torch.Tensor]]
    anything: Any


def received(buffers):
    return [bytes(buffer) for buffer in buffers]


def bits(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        bytes(tensor.clone(memory_format=torch.contiguous_format).untyped_storage()),
    )


def base(dtype=torch.float32):
    return (torch.randn(12, 16, generator=torch.Generator().manual_seed(0)) * 50).to(dtype)


TENSORS = {
    "strided": base()[::2, 1::3],
    "transposed": base().T,
    "expanded": base()[:1].expand(7, 16),
    "offset": base()[5:],
    "one strided element": base()[:1, 3],
    "0-d": base()[2, 3],
    "empty": base()[:0],
    "nan and infinity": torch.tensor([float("nan"), float("-inf"), -0.0]),
    "needs grad": base().requires_grad_(),
    **{str(dtype): base(dtype).T for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.bool)},
    "float8": base(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("threshold", [0, 256, 2**20])
@pytest.mark.parametrize("name", TENSORS)
def test_torch_tensors_round_trip_bit_for_bit(name, threshold):
    buffers = received(Encoder(threshold).encode(TENSORS[name]))
    assert bits(Decoder(torch.Tensor).decode(buffers)) == bits(TENSORS[name])


@pytest.mark.parametrize(
    "array",
    [base().numpy().T, base().numpy()[::2, ::5], np.array(2.5), np.zeros((0, 3)), np.arange(99, dtype=">i4")],
)
def test_arrays_round_trip(array):
    decoded = Decoder(np.ndarray).decode(received(Encoder().encode(array)))
    assert (decoded.shape, decoded.dtype) == (array.shape, array.dtype.newbyteorder("<"))
    assert np.array_equal(decoded, array)


def test_a_struct_carries_tensors_arrays_slices_and_nests_of_them():
    nested = {"a": [base(), base()[0]], "b": []}
    message = Message(base(), np.arange(3), slice(1, None, 2), nested, [1, {"x": [base(), np.ones(2)]}])
    decoded = Decoder(Message, use_torch=True).decode(received(Encoder().encode(message)))
    assert decoded.span == slice(1, None, 2)
    assert decoded.array.tolist() == [0, 1, 2]
    assert [bits(tensor) for tensor in decoded.nested["a"]] == [bits(tensor) for tensor in nested["a"]]
    tensor, array = decoded.anything[1]["x"]
    assert bits(tensor) == bits(decoded.tensor) == bits(base())
    assert isinstance(array, np.ndarray)


def test_a_tensor_leaves_the_body_at_256_bytes():
    (body,) = Encoder().encode(torch.ones(255, dtype=torch.uint8))
    assert msgspec.msgpack.decode(body) == ["uint8", [255], Ext(3, b"\1" * 255)]
    body, aux = Encoder().encode(np.ones((8, 8), np.float32))
    assert msgspec.msgpack.decode(body) == ["<f4", [8, 8], 1]
    assert len(aux) == 256


def test_bfloat16_is_widened_exactly_for_numpy():
    tensor = base(torch.bfloat16)
    assert np.array_equal(Decoder().decode(Encoder().encode(tensor)), tensor.float().numpy())


@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray])
def test_a_large_tensor_is_neither_copied_to_encode_nor_to_decode(kind):
    tensor = torch.empty(64, 2**20)
    value = tensor if kind is torch.Tensor else tensor.numpy()
    Decoder(kind).decode(Encoder().encode(value[:1, :99]))
    tracemalloc.start()
    try:
        body, aux = Encoder().encode(value)
        decoded = Decoder(kind).decode([body, aux.toreadonly()])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20
    # tracemalloc cannot see torch's allocator, but a copy would have another address.
    assert (decoded.data_ptr() if kind is torch.Tensor else decoded.ctypes.data) == tensor.data_ptr()


def test_a_shared_array_cannot_be_written_to():
    buffers = [bytearray(buffer) for buffer in Encoder().encode(np.ones(99))]
    with pytest.raises(ValueError, match="read-only"):
        Decoder(np.ndarray).decode(buffers)[0] = 2


@pytest.mark.parametrize(
    "decoder",
    [Decoder(np.ndarray, copy=True), Decoder(torch.Tensor, copy=True), Decoder(torch.Tensor, pin=True)],
)
def test_a_copy_can_be_written_to_and_leaves_the_received_bytes_alone(decoder):
    buffers = received(Encoder().encode(torch.ones(99)))
    decoder.decode(buffers)[:] = 0
    assert buffers[1] == np.ones(99, np.float32).tobytes()


def test_the_next_message_does_not_reuse_the_buffers_of_one_being_sent():
    encoder = Encoder()
    first = encoder.encode([base().T, "first"])
    before = received(first)
    encoder.encode([base().T + 1, "other"])
    assert received(first) == before


def test_encode_into_fills_the_given_body_and_what_was_decoded_from_it_survives_its_reuse():
    body = bytearray(b"stale" * 99)
    buffers = Encoder().encode_into([np.arange(4), base()], body)
    assert buffers[0] is body
    assert received(buffers) == received(Encoder().encode([np.arange(4), base()]))
    small, _ = Decoder().decode(buffers)
    Encoder().encode_into([np.zeros(4, int), base()], body)
    assert small.tolist() == [0, 1, 2, 3]


def test_misaligned_data_is_copied():
    body, aux = Encoder().encode(base(torch.float64))
    decoded = Decoder(torch.Tensor).decode([body, memoryview(b"x" + bytes(aux))[1:]])
    assert decoded.data_ptr() % 8 == 0
    assert bits(decoded) == bits(base(torch.float64))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (["float32", [2**40], Ext(3, b"1234")], "needs 4398046511104 bytes"),
        (["float32", [0, 2**52, 2**52], b""], "too many elements"),
        (["float32", [1], 1], "aux1"),
        (["|O", [1], b"12345678"], "dtype"),
        (["float32", [1], Ext(1, b"1234")], "pickle"),
        (Ext(2, b"1234"), "pickle"),
        (["float32", [1], Ext(9, b"1234")], "ext type 9"),
    ],
)
def test_a_false_tensor_is_refused(value, cause):
    with pytest.raises(RequestError, match=cause):
        Decoder(torch.Tensor).decode([msgspec.msgpack.encode(value)])


@pytest.mark.parametrize("value", [2**64, "\ud800", object(), np.array([object()]), base().to_sparse()])
def test_what_cannot_be_encoded_is_a_request_error(value):
    with pytest.raises(RequestError, match="cannot be encoded"):
        Encoder().encode({"value": value})


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(value, dict | list) else 0


TEXT = st.text('[]{}"\\,:é', max_size=40)
LEAVES = st.none() | st.integers(-(2**63), 2**63) | st.floats() | TEXT | st.binary(max_size=300)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=20) | st.dictionaries(TEXT, inner)))
def test_nesting_is_measured_exactly_without_decoding(value):
    value = [value, [[]]]
    for check, form in ((check_msgpack, msgspec.msgpack), (check_json, msgspec.json)):
        check(form.encode(value), depth_of(value), 10**6)
        with pytest.raises(RequestError, match="nesting"):
            check(form.encode(value), depth_of(value) - 1, 10**6)


def test_messages_import_lightly_and_the_client_and_codec_work_without_torch():
    program = """
import sys
sys.modules["torch"] = None
import tailrace, tailrace.wire.messages
assert not {"redis", "asyncio", "numpy"} & set(sys.modules)
assert all(getattr(tailrace, name) for name in tailrace.__all__)
import msgspec
from tailrace.wire.codec import Decoder
from tailrace.wire.codec import Encoder
array = Decoder().decode([msgspec.msgpack.encode(["bfloat16", [1], b"\\xc0\\x3f"])])
print(Decoder().decode(Encoder().encode({"x": array})))
"""
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert output == "{'x': array([1.5], dtype=float32)}\n"
