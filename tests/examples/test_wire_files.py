import json
import subprocess

import pytest

from examples.wire import generate
from tailrace import RequestError
from tailrace.wire.codec import encode_json
from tailrace.wire.requests import decode_request
from tailrace.wire.results import decode_result
from tests.examples.schemas import NODE, WIRE, validator

VECTORS = json.loads((WIRE / "vectors.json").read_text())["vectors"]
# For each vector: its JSON form written as msgpack, and its msgpack form read and written as JSON.
CONVERT_IN_NODE = """
import { readFileSync } from "node:fs";
import { decodeEntry, encodeEntry, Tensor } from "./tailrace.js";
const map = (object, f) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, f(v)]));
const toTensor = (v) => (v[0] === "<i4" ? new Tensor(v[0], v[1], Buffer.from(v[2], "base64")) : v);
const toJson = (v) => (v instanceof Tensor ? [v.dtype, v.shape, v.bytes.toString("base64")] : v);
console.log(JSON.stringify(JSON.parse(readFileSync(0)).map((vector) => ({
  ...vector,
  msgpack: map(encodeEntry(map(JSON.parse(vector.json), toTensor)), (bytes) => bytes.toString("hex")),
  json: JSON.stringify(map(decodeEntry(map(vector.msgpack, (hex) => Buffer.from(hex, "hex"))), toJson)),
}))));
"""


def test_the_published_files_are_current():
    published = {path.name: path.read_text() for path in WIRE.glob("*.json")}
    assert published == generate.files(), "run `python examples/wire/generate.py`"


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_both_forms_of_a_vector_read_alike_and_fit_the_schema(vector):
    decode = decode_result if vector["kind"] == "result" else lambda fields: decode_request(fields, {})
    from_msgpack = decode({name.encode(): bytes.fromhex(data) for name, data in vector["msgpack"].items()})
    assert encode_json(from_msgpack) == encode_json(decode({b"json": vector["json"].encode()}))
    validator(vector["kind"]).validate(json.loads(vector["json"]))


def test_another_msgpack_library_gives_the_same_bytes():
    command = ["node", "--input-type=module", "--eval", CONVERT_IN_NODE]
    converted = subprocess.check_output(command, input=json.dumps(VECTORS).encode(), cwd=NODE, timeout=100)
    assert json.loads(converted) == VECTORS


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": 5},
        {"prompt": "a", "colour": 1},
        {"prompt": "a", "sampling": {"max_tokens": "8"}},
        {"prompt": "a", "output": "all"},
        {"prompt_token_ids": ["int32", [1]]},
        {"prompt_token_ids": ["int32", [-1], ""]},
    ],
)
def test_the_schema_refuses_what_a_worker_refuses(body):
    assert not validator("request").is_valid(body)
    with pytest.raises(RequestError):
        decode_request({b"json": json.dumps(body).encode()}, {})


@pytest.mark.parametrize(
    "tensor", [["float32", [1], "AAAAAA=="], ["int32", [1, 1], "AAAAAA=="], ["int32", [2], "AAAAAA=="]]
)
def test_a_tensor_that_is_no_row_of_token_ids_is_refused_by_name(tensor):
    with pytest.raises(RequestError, match="prompt_token_ids"):
        decode_request({b"json": json.dumps({"prompt_token_ids": tensor}).encode()}, {})


def test_the_lock_file_names_no_registry():
    packages = json.loads((NODE / "package-lock.json").read_text())["packages"]
    assert [name for name, package in packages.items() if "resolved" in package] == []
