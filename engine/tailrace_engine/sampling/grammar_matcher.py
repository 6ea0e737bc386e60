"""Follows an output through a grammar, at a bounded cost for each token, whatever the grammar.

Where a grammar leaves no choice of text, only the tokenizer's own tokens for that text are allowed, since
models write badly after other tokenizations. llguidance can force tokens too, but it reads all the forced
text ahead, which for `a{1000000000}` never ends. So its forcing is off, and `Matcher` reads a little ahead.
"""

from copy import copy

import numpy as np
from llguidance import LLMatcher, LLTokenizer

_LOOKAHEAD_BYTES = 64


class Vocabulary:
    """A tokenizer, with a mask of the tokens that start with each byte."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self.texts = [
            b"" if tokenizer.is_special_token(token_id) else tokenizer.decode_bytes([token_id])
            for token_id in range(tokenizer.vocab_size)
        ]
        for token_id in tokenizer.eos_tokens:
            self.texts[token_id] = b""
        self._lengths = np.array([len(text) for text in self.texts])
        first_bytes = np.array([text[0] if text else -1 for text in self.texts])
        self.single_bytes = {text: token_id for token_id, text in enumerate(self.texts) if len(text) == 1}
        self._starting_with = {
            text: int.from_bytes(np.packbits(first_bytes == text[0], bitorder="little").tobytes(), "little")
            for text in self.single_bytes
        }

    def longest_allowed(self, mask: bytes) -> int:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(self.texts), bitorder="little")
        return int(self._lengths[bits.view(bool)].max())

    def forced_byte(self, mask: bytes) -> int | None:
        """If every allowed token starts with the same byte, the token of that byte alone."""
        allowed = int.from_bytes(mask, "little")
        first = self.texts[allowed.bit_length() - 1][:1]
        if first in self.single_bytes and allowed & self._starting_with[first] == allowed:
            return self.single_bytes[first]
        return None


class Matcher:
    """llguidance's matcher with bounded token forcing. Its methods have llguidance's names."""

    def __init__(self, compiled: LLMatcher, vocabulary: Vocabulary) -> None:
        """`compiled` is at the start of an output, and is never changed."""
        self._compiled, self._vocabulary = compiled, vocabulary
        self._inner = compiled.deep_copy()
        self._token_ids: list[int] = []
        self._forced = b""  # The text that is known to come next.
        self._choice_follows = False

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def deep_copy(self) -> "Matcher":
        twin = copy(self)
        twin._inner, twin._token_ids = self._inner.deep_copy(), self._token_ids.copy()
        return twin

    def drop_caches(self) -> None:
        """llguidance keeps every lexer state that a mask has visited, so replay the output afresh."""
        self._inner = self._compiled.deep_copy()
        self._inner.consume_tokens(self._token_ids)

    def consume_tokens(self, token_ids: list[int]) -> None:
        self._inner.consume_tokens(token_ids)
        self._record(token_ids)

    def try_consume_tokens(self, token_ids: list[int]) -> int:
        count = self._inner.try_consume_tokens(token_ids)
        self._record(token_ids[:count])
        return count

    def is_error(self) -> bool:
        return self._inner.is_error()

    def get_error(self) -> str:
        return self._inner.get_error()

    def compute_bitmask(self) -> bytes:
        mask = self._inner.compute_bitmask()
        if not (self._forced and self._choice_follows):
            self._look_ahead(mask)
        if not (forced := self._forced) or self.is_error():
            return mask
        tokenizer, texts = self._vocabulary.tokenizer, self._vocabulary.texts
        recent = [token_id for token_id in self._token_ids[-1:] if texts[token_id]]
        token_ids, _ = tokenizer.tokenize_partial(forced, recent)
        # `tokenize_partial` holds back text that a longer token starts with, even if the mask allows none.
        if not token_ids and self._vocabulary.longest_allowed(mask) <= len(forced):
            token_ids = tokenizer.tokenize_bytes(b"".join(texts[each] for each in recent) + forced)
            goes_on = token_ids[: len(recent)] == recent
            token_ids = token_ids[len(recent) :] if goes_on else tokenizer.tokenize_bytes(forced)
        if not token_ids or not mask[token_ids[0] // 8] >> token_ids[0] % 8 & 1:
            return mask
        return (1 << token_ids[0]).to_bytes(len(mask), "little")

    def _look_ahead(self, mask: bytes) -> None:
        """Lengthen the forced text, until a choice comes or it is long enough."""
        vocabulary = self._vocabulary
        if not self._forced and vocabulary.forced_byte(mask) is None:
            return
        scout = self._inner.deep_copy()
        if self._forced:
            scout.consume_tokens([vocabulary.single_bytes[bytes([byte])] for byte in self._forced])
            mask = scout.compute_bitmask()
        while (token_id := vocabulary.forced_byte(mask)) is not None and len(self._forced) < _LOOKAHEAD_BYTES:
            scout.consume_token(token_id)
            self._forced, mask = self._forced + vocabulary.texts[token_id], scout.compute_bitmask()
        self._choice_follows = token_id is None

    def _record(self, token_ids: list[int]) -> None:
        self._token_ids += token_ids
        self._forced = self._forced[sum(len(self._vocabulary.texts[each]) for each in token_ids) :]
