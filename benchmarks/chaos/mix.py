"""A seeded mix of requests for the small random checkpoint, covering all the state that a resume rebuilds."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec

from tests.support.batch_api import jsonl
from tests.support.gateway import CHAT

WORDS = ["The", "quick", "fox", "Paris", "is", "water", "mill", "naïve", "café", "日本語", "🙂", "the", "dog"]
ORDINARY_TOKENS = range(3, 380)
# These are short enough for a random model to sample, and long enough that a prefix is often held back.
STOP_STRINGS = ["e t", "th", "\ufffd\ufffd\ufffd\ufffd", "o\ufffd", "\ufffd the", " fox ", "a\ufffd\ufffd"]
CONSTRAINTS = [
    {"regex": "([a-zé日]{3,8} ){6,12}[0-9]{4}"},
    {"choice": ["naïve café " * 6, "日本語 🙂 " * 5, "Water flows through the mill. " * 4]},
    {"grammar": 'start: pair pair pair+\npair: "(" /[a-z]{2,6}/ pair? ")"'},
    {
        "json": {
            "type": "object",
            "properties": {"name": {"type": "string", "maxLength": 30}, "items": {"type": "array"}},
            "required": ["name", "items"],
            "additionalProperties": False,
        }
    },
]


@dataclass(frozen=True)
class Submission:
    id: str
    entry_id: str
    body: dict[str, Any]
    as_json: bool = False
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def payload(self) -> dict[str, bytes]:
        if self.as_json:
            return {"json": json.dumps(self.body).encode()}
        return {"body": msgspec.msgpack.encode(self.body)}

    @property
    def output_kind(self) -> str:
        sampling = self.body["sampling"]
        is_ranked = "beam_width" in sampling or sampling.get("best_of", 0) > sampling.get("n", 1)
        return "final" if is_ranked else str(self.body.get("output", "delta"))


def mixed_requests(seed: int, max_tokens: int = 160) -> Iterator[Submission]:
    rng, label_rng = random.Random(seed), random.Random(f"labels {seed}")
    for number in count(1):
        yield Submission(f"r{number}", "*", _body(rng, max_tokens), rng.random() < 0.3, _labels(label_rng))


def chat_body(rng: random.Random, max_tokens: int) -> dict[str, Any]:
    """Over HTTP a request's stream ID is not the caller's to choose, so every body has a seed."""
    body = {"model": "default", "messages": [{"role": "user", "content": _text(rng)}]}
    return body | _some_of(
        rng,
        (1.0, {"max_tokens": rng.randint(max_tokens // 3, max_tokens), "seed": rng.getrandbits(48)}),
        (0.3, {"temperature": 0}),
        (0.3, {"logprobs": True, "top_logprobs": rng.randint(0, 2)}),
        (0.2, {"stop": rng.sample(STOP_STRINGS, 2)}),
        (0.2, {"presence_penalty": 0.6}),
    )


def stream_body(rng: random.Random, max_tokens: int) -> dict[str, Any]:
    return chat_body(rng, max_tokens) | {"stream": True, "stream_options": {"include_usage": True}}


def response_body(rng: random.Random, max_tokens: int) -> dict[str, Any]:
    return {"model": "default", "input": _text(rng)} | _some_of(
        rng,
        (1.0, {"max_output_tokens": rng.randint(max(16, max_tokens // 3), max_tokens)}),
        (1.0, {"extra_body": {"seed": rng.getrandbits(48)}}),
        (0.3, {"top_logprobs": 1, "include": ["message.output_text.logprobs"]}),
    )


def batch_file(rng: random.Random, rows: int, max_tokens: int) -> bytes:
    """One row in twenty is not valid."""
    bodies = (chat_body(rng, max_tokens) | ({"top_p": 7} if n % 20 == 7 else {}) for n in range(rows))
    return bytes(jsonl(bodies, CHAT))


def _labels(rng: random.Random) -> dict[str, Any]:
    return _some_of(
        rng,
        (0.7, {"tenant": rng.choice(["acme", "café", "a b"])}),
        (0.4, {"priority": rng.choice([-2, -1, 1, 5])}),
        (0.6, {"affinity": rng.randrange(8)}),
    )


def _body(rng: random.Random, max_tokens: int) -> dict[str, Any]:
    sampling: dict[str, Any] = {"max_tokens": rng.randint(24, max_tokens)}
    body = _prompt(rng) | {"sampling": sampling}
    if rng.random() < 0.4:
        sampling["logprobs"] = rng.randint(0, 3)
    if rng.random() < 0.15:
        sampling["prompt_logprobs"] = rng.randint(0, 2)
    if rng.random() < 0.15:
        sampling["structured_outputs"] = rng.choice(CONSTRAINTS)
    else:
        sampling |= _endings(rng)

    shape = rng.random()
    if shape < 0.1:
        sampling.pop("stop", None)
        sampling |= {"beam_width": rng.randint(2, 3), "max_tokens": rng.randint(24, min(64, max_tokens))}
        return body
    sampling |= _draws(rng)
    if shape < 0.2:
        sampling |= {"n": rng.randint(1, 2), "best_of": 3, "temperature": 1.0}
        return body
    if shape < 0.4:
        sampling |= {"n": rng.randint(2, 3), "temperature": 0.9}
    return body | {"output": rng.choice(["delta", "delta", "delta", "cumulative", "final"])}


def _text(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 24)))


def _prompt(rng: random.Random) -> dict[str, Any]:
    text = _text(rng)
    forms: list[dict[str, Any]] = [
        {"prompt": text},
        {"messages": [{"role": "user", "content": text}]},
        {"prompt_token_ids": rng.choices(ORDINARY_TOKENS, k=rng.randint(1, 48))},
    ]
    return rng.choice(forms)


def _endings(rng: random.Random) -> dict[str, Any]:
    stops = {"stop": rng.sample(STOP_STRINGS, 2), "include_stop_str_in_output": rng.random() < 0.5}
    return _some_of(
        rng,
        (0.6, {"ignore_eos": True}),
        (0.3, stops),
        (0.2, {"min_tokens": rng.randint(1, 24)}),
        (0.1, {"stop_token_ids": rng.sample(ORDINARY_TOKENS, 2)}),
        (0.1, {"bad_words": ["the", "fox dog"]}),
        (0.1, {"skip_special_tokens": False}),
    )


def _draws(rng: random.Random) -> dict[str, Any]:
    return _some_of(
        rng,
        (1.0, {"temperature": rng.choice([0, 0.7, 1.0, 1.3])}),
        (0.5, {"seed": rng.getrandbits(48)}),
        (0.3, rng.choice([{"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.02}])),
        (0.2, {"presence_penalty": 0.6, "frequency_penalty": 0.3}),
        (0.2, {"repetition_penalty": 1.3}),
        (0.1, {"logit_bias": {rng.choice(ORDINARY_TOKENS): 3.0}}),
    )


def _some_of(rng: random.Random, *options: tuple[float, Any]) -> dict[str, Any]:
    return {
        name: value for share, fields in options if rng.random() < share for name, value in fields.items()
    }
