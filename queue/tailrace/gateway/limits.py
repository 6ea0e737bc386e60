"""Limits on a call as a whole. A worker sees one prompt at a time, so its own limits count only that."""

from tailrace.messages import Request, Sampling
from tailrace.openai_format import Call
from tailrace.openai_format.failures import FieldError

MAX_SEQUENCES = 8192
# A result entry is decoded in one call that holds the GIL, and a prompt's logprobs are written all at once.
MAX_LOGPROB_VALUES_IN_ONE_ENTRY = 300_000


def limit_call(call: Call, max_logprob_values: int) -> None:
    """Raises `RequestError`, or gives the requests a limit that only a worker can check."""
    sampling = call.prompts[0].sampling or Sampling()  # All of the prompts share this one.
    per_prompt = sampling.beam_width or sampling.best_of or sampling.n or 1
    if (prompts := len(call.prompts)) > 1:
        if prompts * per_prompt > MAX_SEQUENCES:
            problem = f"is too high: {prompts} prompts of {per_prompt} sequences each pass {MAX_SEQUENCES}"
            raise FieldError("n", f"{problem} in one call", "too_large")
        prompt_tokens = sum(map(_most_tokens, call.prompts))
        values = _values(sampling.logprobs, prompts * per_prompt * (sampling.max_tokens or 0))
        if (values := values + _values(sampling.prompt_logprobs, prompt_tokens)) > max_logprob_values:
            problem = f"may come to {values} values for these {prompts} prompts, and the limit for a call is"
            raise FieldError("logprobs", f"{problem} {max_logprob_values}: send fewer at once", "too_large")
    comes_at_the_end = bool(sampling.beam_width) or per_prompt > call.choices_per_prompt
    if sampling.prompt_logprobs is not None or (comes_at_the_end and sampling.logprobs is not None):
        sampling.max_logprob_values = MAX_LOGPROB_VALUES_IN_ONE_ENTRY


def _most_tokens(request: Request) -> int:
    """The gateway has no tokenizer, but no token is shorter than a byte."""
    return len(request.prompt_token_ids or (request.prompt or "").encode())


def _values(top_logprobs: int | None, positions: int) -> int:
    return 0 if top_logprobs is None else (max(top_logprobs, 0) + 1) * positions
