"""Whether a request's own options leave no token to choose, which is the caller's mistake."""

import numpy as np

from tailrace.errors import RequestError
from tailrace_engine.core_messages import SamplingParams


def tokens_left(params: SamplingParams, output: list[int], grammar_mask: bytes | None) -> set[int] | None:
    """The tokens that may follow `output`. None stands for the whole vocabulary, but for a few."""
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
    """Refuse the options that are known to conflict before any work is done."""
    left = tokens_left(params, [], None)
    if left is None:
        return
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
    """Why the sampler found nothing to follow `output`."""
    # What a logits processor returns is known to have a finite maximum, so only a later mask can leave none.
    if params.logits_processors or tokens_left(params, output, grammar_mask) == set():
        return RequestError(
            "invalid_request",
            "sampling.allowed_token_ids, bad_words, structured_outputs and logits_processors together rule "
            f"out every token after {len(output)} tokens of output",
        )
    return RequestError("failed", "no token can be drawn: the model's logits are not finite")
