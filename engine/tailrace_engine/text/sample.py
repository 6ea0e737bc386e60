"""One sample's output: its tokens, text and logprobs, and how much of them has been sent."""

from tailrace.logprobs import Logprobs
from tailrace.messages import FinishReason, Output
from tailrace_engine.core_messages import TokenLogprobs
from tailrace_engine.progress import Stretch
from tailrace_engine.text.detokenizer import Detokenizer
from tailrace_engine.text.options import Options
from tailrace_engine.text.stop_strings import StopStrings
from tailrace_engine.text.tokenizer import Tokenizer


def append_logprobs(logprobs: Logprobs, token: TokenLogprobs, tokenizer: Tokenizer | None) -> None:
    """Add a position in the wire's form, where the chosen token is listed once."""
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


class Sample:
    """Its text is a function of its tokens, so pushing the same tokens again rebuilds what was held back."""

    def __init__(
        self, index: int, options: Options, tokenizer: Tokenizer, prompt_token_ids: list[int]
    ) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.cumulative_logprob: float | None = None
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._options, self._params = options, options.params
        self._tokenizer = tokenizer if options.detokenize else None
        self._detokenizer = Detokenizer(tokenizer, prompt_token_ids, options.skip_special_tokens)
        self._stops = StopStrings(options.stops, options.include_stop) if options.stops else None
        self._text = bytearray()  # UTF-8
        self._logprobs = Logprobs() if options.reports_logprobs else None  # for deltas, only those not sent
        self._unsaved_logprobs: list[TokenLogprobs] = []
        self._saved_tokens = 0
        self._saved_bytes = 0

    def push(self, token_id: int, logprobs: TokenLogprobs | None) -> bool:
        """Add a token. True if it completes a stop string, which the core cannot see."""
        self.token_ids.append(token_id)
        if logprobs is not None:
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + logprobs.logprobs[0]
            if self._logprobs is not None:
                append_logprobs(self._logprobs, logprobs, self._tokenizer)
                if self._options.kind != "delta":
                    self._unsaved_logprobs.append(logprobs)
        reason = self._params.finish_reason(token_id, len(self.token_ids))
        if reason == "stop" and token_id not in self._params.eos_token_ids:
            self._stop_reason = token_id
        shown = self._tokenizer is not None and (reason != "stop" or self._options.include_stop)
        self._add_text(self._detokenizer.push(token_id) if shown else "", reason)
        return reason is None and self.finish_reason is not None

    def end(self, reason: FinishReason) -> None:
        """End with no further token. Text that was held back stays unsent."""
        self.finish_reason = self.finish_reason or reason

    def _add_text(self, text: str, reason: FinishReason | None) -> None:
        if reason is not None and self._tokenizer is not None:
            text += self._detokenizer.flush()
        if self._stops is not None:
            text = self._stops.push(text, may_stop=len(self.token_ids) > self._params.min_tokens)
            if self._stops.matched is not None:
                reason, self._stop_reason = "stop", self._stops.matched
            elif reason is not None:
                text += self._stops.flush()
        self._text += text.encode()
        self.finish_reason = reason

    def whole(self, index: int) -> Output:
        logprobs = None if self._logprobs is None else self._logprobs[:]
        return self._output(index, 0, 0, logprobs)

    def delta(self) -> Output:
        """What is new since the last `save`."""
        logprobs = self._logprobs
        if logprobs is not None:
            self._logprobs = Logprobs()
        return self._output(self.index, self._saved_tokens, self._saved_bytes, logprobs)

    def _output(self, index: int, offset: int, text_offset: int, logprobs: Logprobs | None) -> Output:
        return Output(
            index=index,
            offset=offset,
            text_offset=text_offset,
            text=self._text[text_offset:].decode(),
            token_ids=self.token_ids[offset:],
            logprobs=logprobs,
            cumulative_logprob=self.cumulative_logprob,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def save(self) -> Stretch:
        new_tokens, self._saved_tokens = self.token_ids[self._saved_tokens :], len(self.token_ids)
        self._saved_bytes = max(self._saved_bytes, len(self._text))
        logprobs, self._unsaved_logprobs = self._unsaved_logprobs, []
        return Stretch(
            self.index, new_tokens, self._saved_bytes, self.finish_reason, self.cumulative_logprob, logprobs
        )

    def restore(self, stretch: Stretch) -> None:
        for place, token_id in enumerate(stretch.token_ids):
            self.push(token_id, stretch.logprobs[place] if stretch.logprobs else None)
        self._saved_tokens, self._saved_bytes = len(self.token_ids), stretch.text_bytes
        self.finish_reason = stretch.finish_reason or self.finish_reason
        self.cumulative_logprob, self._unsaved_logprobs = stretch.cumulative_logprob, []
