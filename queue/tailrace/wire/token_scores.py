"""A token classifier's result for each input, and the entities that its tokens form."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from string import punctuation
from typing import TYPE_CHECKING, Any, Literal, get_args

import msgspec

from tailrace.wire.messages import Result
from tailrace.wire.pydantic_support import ForPydantic

if TYPE_CHECKING:
    import numpy as np

Aggregation = Literal["simple", "first", "average", "max"]
DEFAULT_AGGREGATION: Aggregation = "first"

_OUTSIDE = "O"
# A label's prefix says whether it begins an entity or ends one, in the schemes BIO, BIOES and BILOU.
_LABEL = re.compile(r"(?:([BIESLU])-)?(.*)", re.DOTALL)
_BEGINS, _ENDS = ("B", "S", "U"), ("E", "L", "S", "U")
# Thai, Lao, Myanmar, Khmer, kana and Han are written with no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)


class Entity(msgspec.Struct, ForPydantic):
    """`text` is the input's characters from `start` up to `end`."""

    label: str
    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True, eq=False)
class TokenScores:
    """One input's tokens. An input of token ids has no `text` and no `offsets`."""

    labels: list[str]
    scores: "np.ndarray"  # float32 `[tokens, labels]`
    text: str | None
    offsets: "np.ndarray | None"  # int32 `[tokens, 2]`, with -1 for a token that is not from the text

    @classmethod
    def split(cls, result: Result, inputs: Sequence[Any]) -> list["TokenScores"]:
        """Divide the result of a `token_classify` request among the request's `inputs`."""
        if not (result.labels and result.token_counts):
            raise ValueError("the result is not that of a token_classify request")
        if len(inputs) != len(result.token_counts):
            raise ValueError(f"the result is for {len(result.token_counts)} inputs, not {len(inputs)}")
        return [
            cls(result.labels, result.pooled[rows], item, result.token_offsets[rows])
            if isinstance(item, str)
            else cls(result.labels, result.pooled[rows], None, None)
            for item, rows in zip(inputs, input_rows(result), strict=True)
        ]

    def entities(self, aggregation_strategy: Aggregation = DEFAULT_AGGREGATION) -> list[Entity]:
        """Join neighbours with one label into spans, and leave out those labelled `O`.

        With `simple`, each token has its own label. Otherwise each word has that of its `first` token, of its
        tokens' `average`, or of the token with the `max` score.
        """
        return list(filter(None, self.entity_steps(aggregation_strategy)))

    def entity_steps(self, strategy: Aggregation) -> Iterator[Entity | None]:
        """Takes a step for each word, so that a server can do other work in between."""
        if strategy not in (known := get_args(Aggregation)):
            raise ValueError(f"aggregation_strategy must be one of {known}, not {strategy!r}")
        if self.text is None or self.offsets is None:
            raise ValueError("token ids have no offsets, so they form no entities: send text")
        tags = [_LABEL.findall(label)[0] for label in self.labels]
        span: list[tuple[int, int, float]] = []
        span_label, has_ended = _OUTSIDE, True
        for start, end, tokens in _words(self.text, self.offsets, strategy != "simple"):
            row = self.scores[tokens[0]]
            if len(tokens) > 1 and strategy != "first":
                rows = self.scores[tokens]
                row = rows.mean(0) if strategy == "average" else rows[rows.max(1).argmax()]
            prefix, label = tags[best := row.argmax()]
            ended = None
            if has_ended or prefix in _BEGINS or label != span_label:
                ended, span, span_label = _entity(self.text, span_label, span), [], label
            if label != _OUTSIDE:
                span.append((start, end, float(row[best])))
            has_ended = prefix in _ENDS
            yield ended
        yield _entity(self.text, span_label, span)


def input_rows(result: Result) -> list[slice]:
    """Each input's rows of a result that has a row for every token."""
    return [slice(*bounds) for bounds in pairwise(accumulate(result.token_counts, initial=0))]


def _entity(text: str, label: str, words: list[tuple[int, int, float]]) -> Entity | None:
    """Some tokenizers count the space before a word as part of it, but an entity has none at its ends."""
    if not words:
        return None
    starts, ends, scores = zip(*words, strict=True)
    own = text[starts[0] : ends[-1]].lstrip()
    start, own = ends[-1] - len(own), own.rstrip()
    return Entity(label, own, start, start + len(own), sum(scores) / len(scores)) if own else None


def _words(text: str, offsets: "np.ndarray", joins: bool) -> Iterator[tuple[int, int, list[int]]]:
    """The start, end and tokens of each word. Unless it `joins` them, each token counts as a word."""
    starts, ends = offsets.T.tolist()
    word: list[int] = []
    for token, start in enumerate(starts):
        if start < 0:
            continue
        if word and not (joins and _continues_word(text, starts[word[-1]], ends[word[-1]], start)):
            yield starts[word[0]], ends[word[-1]], word
            word = []
        word.append(token)
    if word:
        yield starts[word[0]], ends[word[-1]], word


def _continues_word(text: str, previous_start: int, previous_end: int, start: int) -> bool:
    if start < previous_end:  # The two tokens are parts of one character.
        return True
    if text[previous_start:previous_end] in ("", " "):  # A rare word's leading space is a token by itself.
        return start == previous_end and not text[start : start + 1].isspace()
    return not any(map(_separates_words, text[previous_end - 1 : start + 1]))


@lru_cache(4096)
def _separates_words(character: str) -> bool:
    is_punctuation = character in punctuation or unicodedata.category(character).startswith("P")
    return is_punctuation or character.isspace() or _UNSPACED.match(character) is not None
