"""Writes the JSON Schemas and test vectors beside it, from the message structs and the encoder."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tailrace import Logprobs, Output, Request, Result, Sampling
from tailrace.wire.codec import encode_json
from tailrace.wire.messages import WIRE_VERSION, Failure, Metrics, Usage
from tailrace.wire.requests import encode_request
from tailrace.wire.results import encode_result

TENSOR = {
    "title": "Tensor",
    "description": "[dtype, shape, data] in C order, little-endian. data is base64, or N for field auxN.",
    "type": "array",
    "prefixItems": [
        {"type": "string"},
        {"type": ["array", "null"], "items": {"type": "integer", "minimum": 0}},
        {"type": ["string", "integer"], "contentEncoding": "base64"},
    ],
    "items": False,
    "minItems": 3,
}
# The structs' annotations do not say that these may hold a tensor.
TENSOR_FIELDS = {
    Request: ["prompt_token_ids", "prompt_embeds"],
    Result: ["pooled", "token_matrix", "hidden_states", "token_offsets"],
}


def int32(values: Any) -> Any:
    return np.array(values, np.int32)


VECTORS: dict[str, Request | Result] = {
    "text prompt": Request(prompt="Paris is", sampling=Sampling(max_tokens=8)),
    "chat with text beyond ASCII, a float and a negative integer": Request(
        messages=[{"role": "user", "content": "Où est 東京? 🙂"}],
        sampling=Sampling(temperature=0.7, top_k=-1, seed=2**32 - 1, stop=["\n\n"]),
        output="final",
    ),
    "token ids as a list": Request(prompt_token_ids=[1, 260, 70000]),
    "tensor of 252 bytes, inline": Request(prompt_token_ids=int32(range(63)), return_token_matrix=True),
    "tensor of 256 bytes, in aux1": Request(prompt_token_ids=int32(range(64))),
    "first delta": Result(outputs=[Output(text=" the", token_ids=[260])]),
    "delta with logprobs": Result(
        outputs=[
            Output(
                index=1,
                offset=1,
                text_offset=4,
                text=" é",
                token_ids=[3575],
                logprobs=Logprobs([0], [2], [3575, 253], [-1.5, -0.25], [2, 1], [" é", " a"]),
                cumulative_logprob=-math.pi,
            )
        ]
    ),
    "last entry with a padded token matrix": Result(
        outputs=[
            Output(offset=2, text_offset=9, finish_reason="length"),
            Output(index=1, offset=1, text_offset=4, finish_reason="stop", stop_reason="."),
        ],
        finished=True,
        model="example/model",
        revision="main",
        usage=Usage(prompt_tokens=3, completion_tokens=3),
        metrics=Metrics(arrival_ms=1_700_000_000_000, queue_seconds=0.125, worker="one", attempts=1),
        token_matrix=int32([[260, 3575], [253, -1]]),
    ),
    "token matrix in aux1": Result(finished=True, token_matrix=int32(np.arange(80).reshape(2, 40))),
    "failure": Result(
        outputs=[Output(finish_reason="abort")], finished=True, error=Failure("cancelled", "it was cancelled")
    ),
}


def schema(struct: type[Request] | type[Result]) -> dict[str, Any]:
    document = msgspec.json.schema(struct)
    document["$defs"]["Tensor"] = TENSOR
    for name in TENSOR_FIELDS[struct]:
        field = document["$defs"][struct.__name__]["properties"][name]
        field.setdefault("anyOf", [{"type": "null"}]).append({"$ref": "#/$defs/Tensor"})
    title = f"Tailrace {struct.__name__.lower()} body, wire version {WIRE_VERSION}"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, **document}


def vector(name: str, message: Request | Result) -> dict[str, Any]:
    if isinstance(message, Request):
        kind, text, fields = "request", encode_json(message), encode_request(message, "r1", {}).fields
        del fields[b"id"]
    else:
        kind, text = "result", bytes(encode_result(message, as_json=True)[b"json"])
        fields = encode_result(message, as_json=False)
    # A struct of many fields gets a long map header, where most encoders write the shortest.
    fields[b"body"] = msgspec.msgpack.encode(msgspec.msgpack.decode(fields[b"body"]))
    in_hex = {field.decode(): value.hex() for field, value in fields.items()}
    return {"name": name, "kind": kind, "json": text.decode(), "msgpack": in_hex}


def files() -> dict[str, str]:
    documents = {
        "request.schema.json": schema(Request),
        "result.schema.json": schema(Result),
        "vectors.json": {"v": WIRE_VERSION, "vectors": [vector(*pair) for pair in VECTORS.items()]},
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for name, text in files().items():
        Path(__file__).with_name(name).write_text(text)
