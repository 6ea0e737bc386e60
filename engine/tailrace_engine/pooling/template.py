"""Where a tokenizer puts its special tokens around one text or two, and which token types it gives."""

from itertools import groupby
from typing import Any, NamedTuple


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class Template:
    """Read from a sample, so that a query is tokenized once however many documents it is joined to."""

    def __init__(self, pretrained: Any, *, pair: bool, cuts_left: bool) -> None:
        sample = pretrained.backend_tokenizer.encode("a", "a" if pair else None)
        has_types = "token_type_ids" in pretrained.model_input_names
        self._cuts_left = cuts_left
        self._parts: list[tuple[int | None, Tokens]] = []  # which text it is, or else the special tokens
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        for text, run in groupby(tokens, lambda token: token[0]):
            _, ids, types = zip(*run, strict=True)
            self._parts.append((text, Tokens(list(ids), list(types) if has_types else [0] * len(ids))))
        self.special_count = sum(len(part.ids) for text, part in self._parts if text is None)

    @property
    def markers(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and those after it."""
        (first, before), (last, after) = self._parts[0], self._parts[-1]
        return before.ids if first is None else [], after.ids if last is None else []

    def cut(self, ids: list[int], count: int | None) -> list[int]:
        """At most `count` of them, from the side that truncation keeps."""
        if count is None:
            return ids
        return ids[max(0, len(ids) - count) :] if self._cuts_left else ids[:count]

    def fill(self, texts: list[list[int]], limit: int | None = None) -> Tokens:
        """With a `limit`, the longer of two texts is cut first, as transformers does."""
        if limit is not None:
            kept = _shares([len(ids) for ids in texts], max(0, limit - self.special_count))
            texts = list(map(self.cut, texts, kept))
        whole = Tokens([], [])
        for text, part in self._parts:
            whole.ids.extend(part.ids if text is None else texts[text])
            whole.types.extend(part.types if text is None else part.types[:1] * len(texts[text]))
        return whole


def _shares(lengths: list[int], room: int) -> list[int]:
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
