"""Targets that read stream entries. `make` gives an input, and `feed` accepts it or raises."""

from contextlib import suppress

import msgspec
import numpy as np

from tailrace.wire.codec import Decoder, Encoder
from tailrace.wire.errors import RequestError
from tailrace.wire.requests import DEFAULT_LIMITS, decode_claimed_request, read_envelope
from tailrace.wire.results import decode_result, encode_result
from tests.fuzz import samples
from tests.fuzz.mutations import (
    LARGE_BODIES,
    NUMBERS,
    TEXTS,
    as_json,
    as_msgpack,
    large_body,
    spoil,
    spoil_bytes,
)

AUX = bytes(256)
ENVELOPE = {
    b"id": b"a",
    b"v": b"1",
    b"priority": b"-5",
    b"deadline": b"99",
    b"result_ttl": b"60",
    b"notify": b"n",
    b"tenant": b"t",
    b"affinity": b"f",
    b"aux1": AUX,
}
_OTHER_NAMES = [b"aux1_ref", b"aux2_ref", b"aux0", b"aux9999999999", b"signature", b"json", b"", b"\xff"]


def entry(generator, bodies, envelope):
    """The fields of an entry with its body spoiled as a value or as bytes, or with its envelope spoiled."""
    name, encode = generator.choice([(b"body", as_msgpack), (b"json", as_json)])
    chance = generator.random()
    if chance < 0.75:
        return {name: encode(spoil(generator, bodies))} | envelope
    fields = {name: encode(generator.choice(bodies))} | envelope
    if chance < 0.92:
        return fields | {name: spoil_bytes(generator, fields[name])}
    value = str(generator.choice(NUMBERS + TEXTS)).encode(errors="surrogatepass")
    return {generator.choice([*envelope, *_OTHER_NAMES]): value} | {
        name: old for name, old in fields.items() if generator.random() < 0.7
    }


def large_entry(number):
    body = large_body(number)
    return {b"json" if body.startswith(b"{") else b"body": body}


def checked_request(fields):
    """As a worker reads it, with no signing key and with one blob."""
    read_envelope(fields)
    return decode_claimed_request(
        fields, {1: AUX}, DEFAULT_LIMITS, request_id="a", queue_prefix="prefix:", key=None
    )


class Typed(msgspec.Struct):
    array: np.ndarray
    span: slice
    rest: list[np.ndarray] = []


class Codec:
    def __init__(self, folder):
        typed = {"array": samples.tensor([2, 3]), "span": [1, None, 2], "rest": [["uint8", [256], 1]]}
        self._bodies = [typed, typed, [typed, 1.5, "a"], *samples.RESULTS]

    def make(self, generator, number):
        return entry(generator, self._bodies, {b"aux1": AUX})

    def feed(self, fields):
        parts = fields.get(b"json", fields.get(b"body", b"")), {1: fields.get(b"aux1", b"")}
        with suppress(RequestError):
            Decoder(Typed).decode_parts(*parts, is_json=b"json" in fields)
        value = Decoder(copy=True).decode_parts(*parts, is_json=b"json" in fields)
        buffers = list(map(bytes, Encoder().encode(value)))
        assert list(map(bytes, Encoder().encode(Decoder().decode(buffers)))) == buffers


class Results:
    def __init__(self, folder):
        pass

    def make(self, generator, number):
        return entry(generator, samples.RESULTS, {b"aux1": AUX})

    def feed(self, fields):
        encode_result(decode_result(fields), as_json=b"json" in fields)


class Entries:
    def __init__(self, folder):
        pass

    def make(self, generator, number):
        if number < len(LARGE_BODIES):
            return large_entry(number)
        return entry(generator, samples.TEXT_REQUESTS + samples.SPEECH_REQUESTS, ENVELOPE)

    def feed(self, fields):
        checked_request(fields)
