import hashlib
import json
import math

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext

from tailrace import Logprob, Logprobs, Output, Request, RequestError, Result, Sampling, TailraceError
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.request_body import read_request_body
from tailrace.wire.requests import (
    WireLimits,
    decode_claimed_request,
    decode_request,
    encode_request,
    read_envelope,
)
from tailrace.wire.results import decode_result, encode_result
from tailrace.wire.signing import read_key

both_forms = pytest.mark.parametrize("form", ["body", "json"])


def entry(form, body, **others):
    encoded = msgspec.msgpack.encode(body) if form == "body" else msgspec.json.encode(body)
    return {form.encode(): encoded} | {name.encode(): value for name, value in others.items()}


def refusal(fields, blobs=None, **limits):
    with pytest.raises(RequestError) as caught:
        decode_request(fields, blobs or {}, WireLimits(**limits))
    assert len(caught.value.message) < 400
    assert caught.value.message.isprintable()
    return str(caught.value)


@both_forms
def test_whole_floats_nils_and_text_keys_are_read(form):
    sampling = {"max_tokens": 8.0, "top_p": 1, "stop": None, "stop_token_ids": [2.0], "logit_bias": {"7": -1}}
    request = decode_request(
        entry(form, {"prompt_token_ids": [1.0, 2], "tools": None, "sampling": sampling}), {}
    )
    expected = Sampling(max_tokens=8, top_p=1.0, stop_token_ids=[2], logit_bias={7: -1.0})
    assert repr(request) == repr(Request(prompt_token_ids=[1, 2], sampling=expected))


def test_bin_is_read_as_text():
    body = {b"messages": [{b"role": b"user", "content": "é".encode()}], "output": b"final"}
    expected = Request(messages=[{"role": "user", "content": "é"}], output="final")
    assert decode_request(entry("body", body), {}) == expected


@both_forms
def test_floats_in_a_schema_stay_floats(form):
    body = {"sampling": {"structured_outputs": {"json": {"const": 2.0}}}}
    assert repr(decode_request(entry(form, body), {}).sampling.structured_outputs.json) == "{'const': 2.0}"


@both_forms
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"sampling": {"max_tokens": 8.5}}, "$.sampling.max_tokens"),
        ({"sampling": {"max_tokens": "8"}}, "$.sampling.max_tokens"),
        ({"sampling": {"seed": 1e300}}, "$.sampling.seed"),
        ({"sampling": {"logit_bias": {"the": 1}}}, "$.sampling.logit_bias"),
        ({"prompt_token_ids": [1, True]}, "$.prompt_token_ids[1]"),
        ({"prompt": 5}, "$.prompt"),
        ({"promt": "x"}, "unknown field `promt`"),
        ({"sampling": {"\x1b[2J" * 9999: 1}}, "$.sampling"),
        ({"output": "x" * 9999}, "$.output"),
        (["prompt"], "must be a map"),
        ({"prompt_embeds": "text"}, "$.prompt_embeds"),
        ({"prompt_embeds": ["float32", [2**40, 4], b"1234"]}, "but has 4 - at `$.prompt_embeds`"),
        ({"prompt_embeds": ["float32", [-1], b"1234"]}, "shape"),
        ({"prompt_embeds": [">f4", [1], b"1234"]}, "little-endian"),
        ({"prompt_embeds": ["float32", [1], 3]}, "aux3"),
    ],
)
def test_a_wrong_body_is_refused_by_field(form, body, cause):
    message = refusal(entry(form, body))
    assert message.startswith("invalid_request")
    assert cause in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({b"body": b"hello"}, "not valid msgpack"),
        ({b"body": b""}, "not valid msgpack"),
        ({b"body": b"\xdd\xff\xff\xff\xff"}, "not valid msgpack"),
        ({b"json": b"{'prompt': 1}"}, "not valid JSON"),
        ({b"json": b'{"sampling": {"seed": %d}}' % 2**64}, "$.sampling.seed"),
        ({b"json": b'{"prompt_token_ids": [1, %d]}' % 2**64}, "$.prompt_token_ids[1]"),
        ({b"json": b'{"prompt": "\\ud800"}'}, "lone surrogate"),
        ({b"json": b'{"messages":[{"content":"\\uD83D"}]}'}, "lone surrogate"),
        ({b"json": b'{"prompt": "\\ud83d'}, "truncated"),
        ({b"json": b'{"prompt_embeds": ["uint8", [1], "*"]}'}, "base64"),
        ({b"body": b"\x81\xa6prompt\xa3\xed\xa0\x80"}, "not valid msgpack"),
        ({b"json": b"[" * 5000 + b"]" * 5000}, "too_large: the body's nesting"),
        ({b"body": b"\x91" * 5000 + b"\x90"}, "too_large: the body's nesting"),
        (entry("body", {"prompt": b"\xff"}), "$.prompt"),
        (entry("body", {"messages": [{1: 2}]}), "$.messages[0]"),
        (entry("body", {"prompt": Ext(1, b"x")}), "unsupported: msgpack ext type 1 is a pickle"),
        (entry("body", {"prompt_embeds": ["uint8", [1], Ext(2, b"x")]}), "pickle"),
        (entry("body", {"tools": [{"x": Ext(77, b"x")}]}), "ext type 77 is unknown - at `$.tools[0].x`"),
        (entry("body", {"inputs": [["uint8", [1], 1]] * 2}, aux1=b"x"), "another tensor"),
        ({b"id": b"r1"}, "exactly one of"),
        ({b"body": b"\x80", b"json": b"{}"}, "exactly one of"),
    ],
)
def test_a_malformed_entry_is_refused_with_its_cause(fields, cause):
    assert cause in refusal(fields)


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(st.sampled_from(["body", "json"]), st.integers(0, 200), st.binary(min_size=1, max_size=3))
def test_a_damaged_body_raises_nothing_but_request_errors(form, at, damage):
    body = {
        "prompt_embeds": ["<f4", [1], b"1234"],
        "sampling": {"logit_bias": {"1": 2.5}},
        "messages": [{"a": 1}],
    }
    data = entry(form, body)[form.encode()]
    at %= len(data)
    try:
        request = decode_request({form.encode(): data[:at] + damage + data[at + len(damage) :]}, {})
    except RequestError:
        return
    assert isinstance(request, Request)


@both_forms
@pytest.mark.parametrize("data", [np.float32([1, 2]).tobytes(), 1, 1.0, 2])
def test_a_tensor_is_read_inline_from_an_aux_field_or_from_a_blob(form, data):
    raw = np.float32([1, 2]).tobytes()
    fields = entry(form, {"prompt_embeds": ["float32", [1.0, 2], data]}, aux1=raw, aux2_ref=b"")
    embeds = decode_request(fields, {2: raw}).prompt_embeds
    assert embeds.tolist() == [[1, 2]]
    assert not embeds.flags.writeable


@both_forms
def test_limits_are_checked_before_the_body_is_read(form):
    unreadable = {form.encode(): b"\xc1" * 100}
    assert "104 bytes; the limit is 103" in refusal(unreadable, max_entry_bytes=103)
    assert "65 fields" in refusal(unreadable | {b"aux%d" % n: b"" for n in range(1, 65)})
    assert "blobs have 9 bytes" in refusal(unreadable | {b"aux1_ref": b""}, {1: b"x" * 9}, max_blob_bytes=8)
    assert "aux1_ref" in refusal(unreadable | {b"aux1_ref": b""}, {1: None})
    assert "limit of 50 values" in refusal(entry(form, {"prompt": [0] * 99}), max_values=50)
    assert "limit of 50 values" in refusal(entry(form, {"prompt": [[]] * 3}), max_values=50)


def test_the_envelope_is_read():
    fields = entry(
        "json", {}, id=b"a.b", priority=b"-3", deadline=b"17", result_ttl=b"5", notify=b"n", v=b"1"
    )
    envelope = read_envelope(fields | {b"aux4_ref": b""})
    assert (envelope.id, envelope.priority, envelope.deadline, envelope.result_ttl) == ("a.b", -3, 17, 5)
    assert (envelope.notify, envelope.wants_json, envelope.blob_numbers) == ("n", True, (4,))


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("id", b"a b", "invalid_request"),
        ("id", b"a\n", "invalid_request"),
        ("notify", b"x" * 9999, "invalid_request"),
        ("priority", b"1.5", "invalid_request"),
        ("deadline", b"9" * 9999, "invalid_request"),
        ("result_ttl", b"0", "invalid_request"),
        ("tenant", b"\xff", "invalid_request"),
        ("aux1_ref", b"some:key", "invalid_request"),
        ("priorty", b"1", "invalid_request"),
        ("tenant", b"a" * 257, "invalid_request"),
        ("affinity", b"", "invalid_request"),
        ("v", b"2", "unsupported"),
    ],
)
def test_a_wrong_or_unserved_envelope_field_is_named(name, value, code):
    assert refusal(entry("json", {}, **{name: value})).startswith(f"{code}: field `{name}`")


def test_only_the_largest_tensors_move_to_blobs():
    request = Request(inputs=[np.zeros(300, np.uint8), np.ones(900, np.uint8)])
    encoded = encode_request(request, "r", {}, WireLimits(max_entry_bytes=1000))
    assert set(encoded.fields) == {b"id", b"body", b"aux1", b"aux2_ref"}
    assert [array.sum() for array in decode_request(encoded.fields, encoded.blobs).inputs] == [0, 900]
    with pytest.raises(RequestError, match="too_large"):
        encode_request(request, "r", {}, WireLimits(max_entry_bytes=1000, max_blob_bytes=899))


def test_a_blob_is_checked_against_its_sha256_unless_its_field_is_empty():
    fields = entry("json", {"prompt_embeds": ["uint8", [3], 1]})
    checked = fields | {b"aux1_ref": hashlib.sha256(b"abc").hexdigest().encode()}
    assert decode_request(checked, {1: b"abc"}).prompt_embeds.tobytes() == b"abc"
    assert "does not verify" in refusal(checked, {1: b"abd"})
    assert decode_request(fields | {b"aux1_ref": b""}, {1: b"abd"}).prompt_embeds.tobytes() == b"abd"
    assert "in place of `aux1`" in refusal(checked | {b"aux1": b"abc"}, {1: b"abc"})


def test_a_signature_binds_a_blob_whatever_its_field_says():
    key, keys = read_key("a key of sixteen bytes"), QueueKeys()
    request = Request(prompt_embeds=np.zeros(999), sampling=Sampling(logits_processors=[print]))
    encoded = encode_request(request, "r", {}, WireLimits(max_entry_bytes=999)).signed(keys.requests, key)

    def trust(fields, blobs):
        decode_claimed_request(fields, blobs, WireLimits(), request_id="r", queue_prefix=keys.prefix, key=key)

    trust(encoded.fields, encoded.blobs)
    other = np.ones(999).tobytes()
    for reference in (b"", hashlib.sha256(other).hexdigest().encode()):
        with pytest.raises(RequestError, match="`signature` does not verify"):
            trust(encoded.fields | {b"aux1_ref": reference}, {1: other})


@pytest.mark.parametrize(("as_json", "lowest"), [(True, -9999), (False, -math.inf)])
def test_results_round_trip_and_json_has_no_infinity(as_json, lowest):
    def result(logprob, pooled=None):
        logprobs = Logprobs()
        logprobs.append({5: Logprob(logprob, 2, "a"), 6: Logprob(-0.5, 1)})
        output = Output(text="a", token_ids=[5], logprobs=logprobs, cumulative_logprob=logprob)
        return Result(outputs=[output], prompt_logprobs=logprobs, pooled=pooled, finished=True)

    sent = result(-math.inf, np.eye(9, dtype=np.float32))
    decoded = decode_result(encode_result(sent, as_json=as_json))
    assert np.array_equal(decoded.pooled, np.eye(9))
    assert msgspec.structs.replace(decoded, pooled=None) == result(lowest)
    assert sent.prompt_logprobs.logprobs[0] == -math.inf


@both_forms
def test_a_result_may_have_nils_and_unknown_fields(form):
    body = {
        "outputs": [{"text": "a", "token_ids": None, "offset": 2.0, "new": 1}],
        "model": None,
        "newer": {},
    }
    assert decode_result(entry(form, body, newest=b"")) == Result(outputs=[Output(text="a", offset=2)])


def test_a_json_result_is_plain_json_and_a_broken_one_is_reported():
    fields = encode_result(Result(outputs=[Output(text="é")]), as_json=True)
    assert json.loads(fields[b"json"]) == {"outputs": [{"text": "é"}]}
    with pytest.raises(TailraceError, match="result entry cannot be read"):
        decode_result({b"body": b"\xc1"})


@both_forms
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "Hi", "sampling": {"temperature": 1, "stop": ["a"], "seed": 7}},
        {"prompt_token_ids": [1, 2], "pooling": {"normalize": True}, "trace_headers": {"a": "b"}},
        {"messages": [{"role": "user", "content": "Hi"}], "output": None},
    ],
)
def test_the_typed_pass_reads_a_plain_request_as_the_lenient_one_does(form, body, monkeypatch):
    fields = entry(form, body)
    lenient = read_request_body(*fields.values(), {}, is_json=b"json" in fields)
    monkeypatch.delattr("tailrace.wire.requests.read_request_body")
    assert repr(decode_request(fields, {})) == repr(lenient)
