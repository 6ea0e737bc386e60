"""Errors for a request whose own options leave no token to sample, which is the caller's mistake."""

import numpy as np

from tailrace.wire.errors import RequestError
from tailrace_engine.messages import SamplingParams


def _allowed_tokens(params: SamplingParams, output: list[int], grammar_mask: bytes | None) -> set[int] | None:
    """The tokens that may follow `output`. None means the whole vocabulary, less any banned tokens."""
    left = None if params.allowed_token_ids is None else set(params.allowed_token_ids)
    if grammar_mask is not None:
        bits = np.unpackbits(np.frombuffer(grammar_mask, np.uint8), bitorder="little")
        in_grammar = set(np.flatnonzero(bits).tolist())
        left = in_grammar if left is None else left & in_grammar
    if left is not None:
        for *before, last in params.bad_token_sequences or ():
            if not before or output[-len(before) :] == before:
                left.discard(last)
    return left


def check_first_token(params: SamplingParams) -> None:
    """Refuse `allowed_token_ids` that other options rule out from the first token."""
    left = _allowed_tokens(params, [], None)
    if not left:
        raise RequestError("invalid_request", "sampling.allowed_token_ids and bad_words rule out every token")
    if (
        params.min_tokens
        and left <= params.eos_token_ids | params.ignored_eos_token_ids | params.stop_token_ids
    ):
        raise RequestError(
            "invalid_request",
            f"sampling.min_tokens is {params.min_tokens}, but allowed_token_ids and bad_words leave only EOS "
            "and stop tokens: allow another token, or leave out min_tokens",
        )


def no_token_error(params: SamplingParams, output: list[int], grammar_mask: bytes | None) -> RequestError:
    """The error for a sequence for which the sampler found no token to follow `output`."""
    # A custom processor's result was checked to have a finite maximum, so a later mask must have emptied it.
    if params.logits_processors or _allowed_tokens(params, output, grammar_mask) == set():
        return RequestError(
            "invalid_request",
            "sampling.allowed_token_ids, bad_words, structured_outputs and logits_processors together rule "
            f"out every token after {len(output)} tokens of output",
        )
    if params.no_repeat_ngram_size and (grammar_mask is not None or params.allowed_token_ids is not None):
        return RequestError(
            "invalid_request",
            f"sampling.no_repeat_ngram_size rules out every allowed token after {len(output)} tokens",
        )
    return RequestError("failed", "no token can be sampled: the model's logits are not finite")
