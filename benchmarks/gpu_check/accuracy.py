"""The engine's results against transformers.

In 16 bits the two soon pick different tokens, and both are right. So transformers in float32 rates the
engine's tokens, and the engine may stray from it only a few times as far as transformers does in 16 bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Figures
from tailrace import Output, Request, Result

_TIMES_AS_FAR = 3
_FLOAT32_NOISE = 1e-4

Logits = Callable[[Request, list[int]], Tensor]
"""The `[tokens, vocabulary]` logits from which the reference would choose each token of an output."""

Process = Callable[[Request, list[int], Tensor], Tensor]
"""Applies a request's penalties and masks to those logits."""


def assert_near(model: Any, found: Tensor, compute: Callable[[], Tensor], median: bool = False) -> Figures:
    """`compute` runs `model` in its own type and then in float32, in which the model is left."""
    rounded = compute().float().cpu()
    model.float()
    exact = compute().cpu()
    assert found.shape == exact.shape, f"the result has shape {found.shape}, not {exact.shape}"
    assert not found.isnan().any(), "the result has NaN"
    error, yardstick = (_summarize((values - exact).abs(), median) for values in (found, rounded))
    kind = "median" if median else "largest"
    figures = {f"{kind}_error": error, "that_of_transformers": yardstick, "spread": float(exact.std())}
    assert error <= _allowed(figures), f"the engine is too far from transformers in float32: {figures}"
    return figures


def against_transformers(
    model: Any,
    requests: list[Request],
    results: list[Result],
    logits: Logits | None = None,
    process: Process | None = None,
    median: bool = False,
) -> Figures:
    """Every logprob that came back must be near the reference's, and every greedy token near its best.

    With `median`, that is asked of most of them.
    """
    logits = logits or (lambda request, tokens: decoder_logits(model, request, tokens))
    samples = [
        (request, o) for request, result in zip(requests, results, strict=True) for o in result.outputs
    ]
    listed = [_listed(output) for _, output in samples]

    def compute() -> Tensor:
        rated = (logits(request, output.token_ids).float().log_softmax(dim=1) for request, output in samples)
        return torch.cat([rows[places, ids] for rows, (places, ids, _) in zip(rated, listed, strict=True)])

    found = torch.tensor([value for *_, values in listed for value in values])
    figures, shortfalls = assert_near(model, found, compute, median), []
    for request, output in samples:
        assert request.sampling is not None
        if request.sampling.temperature == 0 and not request.sampling.beam_width:
            rows = logits(request, output.token_ids)
            rows = process(request, output.token_ids, rows) if process else rows
            shortfall = rows.amax(dim=1) - rows[list(range(len(rows))), output.token_ids]
            shortfalls += (shortfall / (request.sampling.repetition_penalty or 1)).tolist()
    worst = _summarize(torch.tensor(shortfalls or [0.0]), median)
    assert worst <= 2 * _allowed(figures), f"a greedy token is {worst} short of the best: {figures}"
    return figures | {
        "tokens": sum(len(output.token_ids) for _, output in samples),
        "greedy_tokens": len(shortfalls),
        "greedy_tokens_as_in_float32": shortfalls.count(0),
    }


def decoder_logits(model: Any, request: Request, tokens: list[int], **options: Any) -> Tensor:
    token_ids = torch.tensor([[*(request.prompt_token_ids or []), *tokens[:-1]]], device=model.device)
    logits: Tensor = model(input_ids=token_ids, logits_to_keep=len(tokens), **options).logits
    return logits[0]


def assert_same(actual: list[Result], expected: list[Result], what: str) -> None:
    """Tokens, text and logprobs, bit for bit."""
    for number, (result, wanted) in enumerate(zip(actual, expected, strict=True)):
        for ours, theirs in zip(result.outputs, wanted.outputs, strict=True):
            pairs = zip(ours.logprobs or (), theirs.logprobs or (), strict=False)
            for position, (found, other) in enumerate(pairs):
                assert found == other, f"{what}: request {number} has {found} at {position}, not {other}"
            assert ours == theirs, f"{what}: request {number} gave {ours.text!r}, not {theirs.text!r}"
        assert result.prompt_logprobs == wanted.prompt_logprobs, f"{what}: prompt {number} has other logprobs"


def _summarize(errors: Tensor, median: bool) -> float:
    return float(errors.median() if median else errors.max())


def _allowed(figures: Figures) -> float:
    return float(_TIMES_AS_FAR * figures["that_of_transformers"] + _FLOAT32_NOISE)


def _listed(output: Output) -> tuple[list[int], list[int], list[float]]:
    """The position, token and value of each of the output's logprobs."""
    logprobs = output.logprobs
    assert logprobs, "an output has no logprobs"
    chosen = [logprobs.token_ids[start] for start in logprobs.start_indices]
    assert chosen == output.token_ids, f"the logprobs are of {chosen}, not of {output.token_ids}"
    spans = enumerate(zip(logprobs.start_indices, logprobs.end_indices, strict=True))
    places = [place for place, (start, end) in spans for _ in range(start, end)]
    return places, logprobs.token_ids, logprobs.logprobs
