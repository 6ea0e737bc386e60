"""Sampling options that change which token is best, against the same rules written in plain torch."""

import json
import re
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.gpu_check.accuracy import against_transformers
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.subjects import Subject, generate, request
from tailrace import Request, StructuredOutputs

_FEW_TOKENS = list(range(40, 52))  # with so few to choose from, tokens repeat and penalties decide
_PENALTIES: list[dict[str, Any]] = [
    {},
    {"repetition_penalty": 1.8},
    {"presence_penalty": 1.5, "allowed_token_ids": _FEW_TOKENS},
    {"frequency_penalty": 0.7, "allowed_token_ids": _FEW_TOKENS},
    {"repetition_penalty": 3.0, "frequency_penalty": -0.2, "allowed_token_ids": _FEW_TOKENS},
    {"logit_bias": dict.fromkeys(_FEW_TOKENS, 9.0) | {40: -5.0}, "frequency_penalty": 2.0},
    {"logit_bias": {41: 50.0}, "stop_token_ids": [41], "min_tokens": 5},
]
_PATTERNS = ["[a-m]+", "[0-9]+", "[n-z ]+"]
_SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["mill", "weir"]}, "open": {"type": "boolean"}},
    "required": ["kind", "open"],
    "additionalProperties": False,
}


def penalties(bench: Bench) -> Figures:
    """Rows with different penalties, biases and bans share each step."""
    subject = Subject(bench, "qwen3")
    prompts = subject.prompts([1 + bench.size(37, tiny=2) * number for number in range(2 * len(_PENALTIES))])
    requests = [
        request(prompt + _FEW_TOKENS[:4], max_tokens=bench.size(40, tiny=10), logprobs=1, **options)
        for prompt, options in zip(prompts, 2 * _PENALTIES, strict=True)
    ]
    results = generate(subject.engine(), requests)
    return against_transformers(subject.reference(), requests, results, process=_penalized)


def _penalized(request: Request, tokens: list[int], logits: Tensor) -> Tensor:
    options, rows = request.sampling, logits.cpu().clone()
    assert options is not None
    for position, row in enumerate(rows):
        if options.allowed_token_ids:
            _keep_only(row, options.allowed_token_ids)
        if position < (options.min_tokens or 0):
            row[options.stop_token_ids] = -inf
        for token, bias in (options.logit_bias or {}).items():
            row[token] += bias
        seen, penalty = (
            list({*(request.prompt_token_ids or []), *tokens[:position]}),
            options.repetition_penalty,
        )
        if penalty:
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        for token in set(tokens[:position]):
            count = tokens[:position].count(token)
            row[token] -= (options.presence_penalty or 0) + count * (options.frequency_penalty or 0)
    return rows


def _keep_only(row: Tensor, tokens: list[int]) -> None:
    kept = row[tokens]
    row.fill_(-inf)
    row[tokens] = kept


def grammars(bench: Bench) -> Figures:
    """Each pattern's mask is found again with Python's `re`, and a row with no grammar runs beside them."""
    subject = Subject(bench, "qwen3")
    [prompt], new_tokens = subject.prompts([9]), bench.size(30, tiny=6)
    constraints = [None, *(StructuredOutputs(regex=pattern) for pattern in _PATTERNS)]
    requests = [
        request(prompt, max_tokens=new_tokens, logprobs=1, structured_outputs=constraint, ignore_eos=False)
        for constraint in constraints
    ]
    tokenizer = AutoTokenizer.from_pretrained(subject.folder)
    texts = {token: word.replace("Ġ", " ") for word, token in tokenizer.get_vocab().items()}
    # A random model would fill its JSON with line breaks, tabs and spaces.
    blanks = {token: -100.0 for token, text in texts.items() if not text.strip(" Ċĉč")}
    schema = StructuredOutputs(json=_SCHEMA)
    as_json = request(prompt, max_tokens=100, structured_outputs=schema, logit_bias=blanks, ignore_eos=False)
    *results, described = generate(subject.engine(), [*requests, as_json])
    expected = [{"kind": kind, "open": state} for kind in ("mill", "weir") for state in (False, True)]
    assert json.loads(described.text) in expected, f"{described.text!r} does not follow the schema"

    def masked(request: Request, tokens: list[int], logits: Tensor) -> Tensor:
        rows, constraint = logits.cpu().clone(), request.sampling and request.sampling.structured_outputs
        if constraint and constraint.regex:
            pattern = re.compile(constraint.regex)
            allowed = [token for token, text in texts.items() if pattern.fullmatch(text)]
            for position, row in enumerate(rows):
                _keep_only(row, [*allowed, subject.end] if position else allowed)
        return rows

    return against_transformers(subject.reference(), requests, results, process=masked)


def beams(bench: Bench) -> Figures:
    """Beam search in float32, since in 16 bits a near tie would send the two searches different ways."""
    subject, width, new_tokens = Subject(bench, "llama"), 4, bench.size(24, tiny=5)
    prompts = subject.prompts(bench.size([3, 16, 200], tiny=[14]))
    requests = [
        request(prompt, max_tokens=new_tokens, beam_width=width, ignore_eos=False) for prompt in prompts
    ]
    results, model = generate(subject.engine(dtype="float32"), requests), subject.reference("float32")
    for prompt, result in zip(prompts, results, strict=True):
        token_ids = torch.tensor([prompt], device=model.device)
        searched = model.generate(
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            do_sample=False,
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=new_tokens,
            pad_token_id=subject.end,
        )[:, len(prompt) :].tolist()
        found = [
            (output.token_ids + [subject.end] * new_tokens)[: len(searched[0])] for output in result.outputs
        ]
        assert sorted(found) == sorted(searched), f"the beams are {found}, not {searched}"
    return {"beams": width * len(prompts)}
