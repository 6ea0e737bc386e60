"""A matcher that leaves a model's reasoning free, ends it at a budget, and then applies the grammar.

Its state is a function of the output's tokens, so a resumed request gets the same masks.
"""

import enum
from copy import copy
from functools import lru_cache

import numpy as np

from tailrace_engine.messages import Thinking
from tailrace_engine.sampling.grammar_matcher import Matcher, Vocabulary


class _Phase(enum.Enum):
    START = enum.auto()  # The output so far may be the start of the opening mark, or of the answer.
    REASONING = enum.auto()
    LEAD = enum.auto()
    ANSWER = enum.auto()


class ThinkingMatcher:
    """It has the methods of `Matcher`. `fresh` is at the start of an answer, and is never changed."""

    def __init__(self, fresh: Matcher, thinking: Thinking) -> None:
        self._fresh, self._answer, self._thinking = fresh, fresh.deep_copy(), thinking
        self._vocabulary = fresh.vocabulary
        self._phase = _Phase.START if thinking.opening else _Phase.REASONING
        self._count = 0  # the tokens of this phase
        self._partial = b""  # the end of the output, where that is the start of the awaited mark
        self._may_skip = not thinking.is_required  # The output so far can start the answer.

    def deep_copy(self) -> "ThinkingMatcher":
        twin = copy(self)
        twin._answer = self._answer.deep_copy()
        return twin

    def drop_caches(self) -> None:
        self._answer.drop_caches()

    def is_error(self) -> bool:
        return self._answer.is_error()

    def get_error(self) -> str:
        return self._answer.get_error()

    def consume_tokens(self, token_ids: list[int]) -> None:
        for place, token_id in enumerate(token_ids):
            if self._phase is _Phase.ANSWER:
                if self._thinking.holds_answer:
                    self._answer.consume_tokens(token_ids[place:])
                return
            self._count += 1
            if self._phase is _Phase.START:
                self._consume_at_start(token_id)
            elif self._phase is _Phase.REASONING:
                text = self._vocabulary.tokenizer.decode_bytes([token_id])
                if not self._thinking.closes_with_token or (token_id,) == self._thinking.closing_token_ids:
                    self._consume_reasoning(text)
            elif self._count == len(self._thinking.lead_token_ids):
                self._enter(_Phase.ANSWER)

    def try_consume_tokens(self, token_ids: list[int]) -> int:
        for count, token_id in enumerate(token_ids):
            if not self.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
                return count
            self.consume_tokens([token_id])
        return len(token_ids)

    def compute_bitmask(self) -> bytes:
        thinking, size = self._thinking, self._vocabulary.tokenizer.vocab_size
        if self._phase is _Phase.START:
            allowed = 1 << self._next_token_of(thinking.opening, thinking.opening_token_ids)
            allowed |= self._answer_tokens() if self._may_skip else 0
        elif self._phase is _Phase.LEAD:
            allowed = 1 << thinking.lead_token_ids[self._count]
        elif self._phase is _Phase.ANSWER:
            allowed = self._answer_tokens()
        elif thinking.budget is not None and self._count >= thinking.budget:
            allowed = 1 << self._next_token_of(thinking.closing, thinking.closing_token_ids)
        elif thinking.holds_answer:
            allowed = _reasoning_tokens(self._vocabulary, thinking.closing, self._partial)
        else:
            allowed = (1 << size) - 1
        return allowed.to_bytes((size + 31) // 32 * 4, "little")

    def _answer_tokens(self) -> int:
        if self._thinking.holds_answer:
            return int.from_bytes(self._answer.compute_bitmask(), "little")
        return (1 << self._vocabulary.tokenizer.vocab_size) - 1

    def _next_token_of(self, mark: bytes, token_ids: tuple[int, ...]) -> int:
        """The token that goes on with a mark, as the tokenizer spells it if the output has kept to that."""
        tokenizer = self._vocabulary.tokenizer
        for count, token_id in enumerate(token_ids):
            if tokenizer.decode_bytes(list(token_ids[:count])) == self._partial:
                return token_id
        if len(token_ids) == 1 and self._phase is _Phase.REASONING:
            return token_ids[0]
        return self._vocabulary.single_bytes[mark[len(self._partial) :][:1]]

    def _consume_at_start(self, token_id: int) -> None:
        opening = self._thinking.opening
        text = (self._partial + self._vocabulary.tokenizer.decode_bytes([token_id])).lstrip()
        needs_token = self._thinking.opens_with_token and not self._partial
        is_spelled = bool(text and needs_token and (token_id,) != self._thinking.opening_token_ids[:1])
        if text.startswith(opening) and not is_spelled:
            self._answer = self._fresh.deep_copy()
            self._enter(_Phase.REASONING)
            self._consume_reasoning(text.removeprefix(opening))
        elif opening.startswith(text) and not is_spelled:
            self._partial = text
            if self._may_skip and self._thinking.holds_answer:
                self._may_skip = self._answer.try_consume_tokens([token_id]) == 1
        else:
            self._enter(_Phase.ANSWER)
            self.consume_tokens([token_id])

    def _consume_reasoning(self, text: bytes) -> None:
        closing, text = self._thinking.closing, self._partial + text
        if closing in text:
            self._enter(_Phase.LEAD if self._thinking.lead_token_ids else _Phase.ANSWER)
        else:
            starts = (closing[:cut] for cut in reversed(range(len(closing))))
            self._partial = next(filter(text.endswith, starts))

    def _enter(self, phase: _Phase) -> None:
        self._phase, self._count, self._partial = phase, 0, b""


@lru_cache(64)
def _reasoning_tokens(vocabulary: Vocabulary, closing: bytes, partial: bytes) -> int:
    """All tokens but those that would evade the grammar: EOS, and any that runs on past the closing mark.

    The text leaves out special tokens, so one inside the mark would end the reasoning there but not here.
    """
    tokenizer = vocabulary.tokenizer
    allowed = np.ones(len(vocabulary.texts), bool)
    for token_id, text in enumerate(vocabulary.texts):
        if partial and not text:
            allowed[token_id] = tokenizer.decode_bytes([token_id]) == closing
        elif closing[-1] in text and (partial + text).partition(closing)[2]:
            allowed[token_id] = False
    allowed[tokenizer.eos_tokens] = False
    return int.from_bytes(np.packbits(allowed, bitorder="little").tobytes(), "little")


AnyMatcher = Matcher | ThinkingMatcher
