"""Turns the core's logprobs into those of a result."""

from tailrace.wire.logprobs import Logprobs
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import TokenLogprobs


def append_logprobs(logprobs: Logprobs, token: TokenLogprobs, tokenizer: Tokenizer | None) -> None:
    """Add a position, listing the chosen token once. Without a tokenizer, tokens get no text."""
    token_ids, values, ranks = token.token_ids, token.logprobs, [token.rank, *range(1, len(token.token_ids))]
    if token.rank < len(token_ids):
        again = token.rank
        token_ids, values = token_ids[:again] + token_ids[again + 1 :], values[:again] + values[again + 1 :]
        del ranks[again]
    if tokenizer is None:
        logprobs.append_flat(token_ids, values, ranks, [None] * len(token_ids))
        return
    texts = list(map(tokenizer.token_text, token_ids))
    logprobs.append_flat(token_ids, values, ranks, texts)
    for token_id, text in zip(token_ids, texts, strict=True):
        if "\ufffd" in text:
            logprobs.token_bytes[str(token_id)] = list(tokenizer.token_bytes(token_id))


class PromptLogprobs:
    """Gathers the logprobs of a prompt's tokens as its chunks are computed."""

    def __init__(self, tokenizer: Tokenizer | None, prompt_length: int, *, is_sent_later: bool) -> None:
        self.logprobs = Logprobs()
        self.logprobs.append(None)  # The first token has no logprob.
        self.is_complete = False
        self._tokenizer, self._prompt_length = tokenizer, prompt_length
        self.to_store: list[TokenLogprobs] = []  # Progress needs them only if a later result includes them.
        self._is_sent_later = is_sent_later

    def add(self, tokens: list[TokenLogprobs]) -> None:
        for token in tokens:
            append_logprobs(self.logprobs, token, self._tokenizer)
        if self._is_sent_later:
            self.to_store += tokens
        self.is_complete = len(self.logprobs) == self._prompt_length
