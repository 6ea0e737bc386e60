"""Join a request's deltas into one result."""

from copy import copy

from msgspec.structs import astuple, replace

from tailrace.logprobs import Logprobs
from tailrace.messages import Output, Result


class Merger:
    def __init__(self) -> None:
        self._last = Result()
        self._outputs: dict[int, Output] = {}
        self._texts: dict[int, list[str]] = {}
        self._prompt_logprobs: Logprobs | None = None

    def add(self, delta: Result) -> None:
        self._last = delta
        if delta.prompt_logprobs is not None:
            self._prompt_logprobs = delta.prompt_logprobs
        for part in delta.outputs:
            if part.index not in self._outputs:
                self._outputs[part.index] = Output(
                    index=part.index, offset=part.offset, text_offset=part.text_offset
                )
                self._texts[part.index] = []
            whole = self._outputs[part.index]
            self._texts[part.index].append(part.text)
            whole.token_ids += part.token_ids
            if part.logprobs is not None:
                whole.logprobs = whole.logprobs or Logprobs()
                whole.logprobs.extend(part.logprobs)
            if part.cumulative_logprob is not None:
                whole.cumulative_logprob = part.cumulative_logprob
            whole.finish_reason, whole.stop_reason = part.finish_reason, part.stop_reason

    def snapshot(self) -> Result:
        """All so far, in index order. Later deltas do not change it."""
        outputs = []
        for index, whole in sorted(self._outputs.items()):
            text = "".join(self._texts[index])
            self._texts[index] = [text]
            logprobs = None if whole.logprobs is None else Logprobs(*map(copy, astuple(whole.logprobs)))
            outputs.append(replace(whole, text=text, token_ids=list(whole.token_ids), logprobs=logprobs))
        return replace(self._last, outputs=outputs, prompt_logprobs=self._prompt_logprobs)
