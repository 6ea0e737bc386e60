"""Tokenizes and truncates a pooling request's inputs, with a bound on the work for each."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tailrace.wire.messages import Pooling, Request
from tailrace.wire.tensors import as_numpy
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.tokenizer import Tokenizer, check_token_ids, check_unicode
from tailrace_engine.messages import CoreInfo
from tailrace_engine.pooling.pooler_config import PoolerConfig

MAX_INPUTS = 16_384
MAX_TOKENS = 2**21
# A request past a limit is refused before more than this much of the rest is tokenized.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 128, 2**15
_CHARACTERS_PER_TOKEN = 6  # Prose has fewer, so the first prefix of a text is usually enough.
# Cutting a text changes the tokens of the word that is cut, so this many more than the limit are read.
_MARGIN_TOKENS = 256
# White space and unknown words may give no tokens or one, and tokenizing takes about 100 bytes a character.
_MAX_CHARACTERS = 2**21
_MAX_LABELLED_CHARACTERS = 2**20  # of a text that is labelled whole, in windows
_NO_OFFSET = -1
_OPENAI_VOCABULARY = 100_277  # The size of cl100k_base, the encoding of OpenAI's embedding models.

Item = TypeVar("Item")


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    offsets: np.ndarray | None = None  # `[tokens, 2]`, for a text whose tokens are classified


class _Encoded(NamedTuple):
    """`encoding` is of the text that the model reads, from character `start` on."""

    encoding: Any
    start: int


class SpecialTokenLayout:
    """Where the tokenizer puts its special tokens around one text or two, and which token types it gives.

    With this layout a query is tokenized only once, however many documents it is joined to.
    """

    def __init__(self, pretrained: Any, *, pair: bool, truncates_left: bool) -> None:
        sample = pretrained.backend_tokenizer.encode("a", "a" if pair else None)
        has_types = "token_type_ids" in pretrained.model_input_names
        self._truncates_left = truncates_left
        self._parts: list[tuple[int | None, Tokens]] = []  # a text's number, or None for special tokens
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

    def truncate(self, ids: list[Item], count: int | None) -> list[Item]:
        """Keep at most `count` tokens, from the side that truncation keeps."""
        if count is None:
            return ids
        return ids[max(0, len(ids) - count) :] if self._truncates_left else ids[:count]

    def fill(self, texts: list[list[int]], limit: int | None = None) -> Tokens:
        """With a `limit`, the longer of two texts is cut first, as transformers does."""
        if limit is not None:
            kept = _truncated_lengths([len(ids) for ids in texts], max(0, limit - self.special_count))
            texts = list(map(self.truncate, texts, kept))
        whole = Tokens([], [])
        for text, part in self._parts:
            whole.ids.extend(part.ids if text is None else texts[text])
            whole.types.extend(part.types if text is None else part.types[:1] * len(texts[text]))
        return whole


def _truncated_lengths(lengths: list[int], budget: int) -> list[int]:
    if sum(lengths) <= budget:
        return lengths
    if len(lengths) == 1:
        return [budget]
    shorter = min(*lengths, budget // 2)
    return [budget - shorter, shorter] if lengths[0] > lengths[1] else [shorter, budget - shorter]


class InputTokenizer:
    """Tokenizes the inputs of one request."""

    def __init__(
        self,
        request: Request,
        config: PoolerConfig,
        tokenizer: Tokenizer,
        info: CoreInfo,
        *,
        finds_offsets: bool,
    ) -> None:
        self._finds_offsets = finds_offsets
        self._request, self._pooler_config, self._tokenizer, self._info = request, config, tokenizer, info
        self._pooling = pooling = request.pooling or Pooling()
        for name in "truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc":
            if (count := getattr(pooling, name)) is not None and count < 1:
                raise invalid(f"pooling.{name} must be at least 1, not {count}")
        self.limit = min(
            filter(None, (info.context_limit, config.max_seq_length, pooling.truncate_prompt_tokens))
        )
        self._truncates = bool(pooling.truncate or pooling.truncate_prompt_tokens)
        self._keeps_long_texts = finds_offsets and not self._truncates
        self._truncates_left = (pooling.truncation_side or tokenizer.pretrained.truncation_side) == "left"

    def tokenize(self, *, joins_pairs: bool) -> list[Tokens]:
        """Unless it `joins_pairs`, a query is the first input and its documents follow."""
        inputs, total = [], 0
        for tokens in (
            self._single_inputs() if self._request.query is None else self._query_and_documents(joins_pairs)
        ):
            inputs.append(tokens)
            if (total := total + len(tokens.ids)) > MAX_TOKENS:
                raise too_large(f"the inputs have over {MAX_TOKENS} tokens: send fewer at once")
        return inputs

    def _single_inputs(self) -> Iterator[Tokens]:
        request = self._request
        field = next(f for f in ("inputs", "prompt", "prompt_token_ids") if getattr(request, f) is not None)
        items, types = getattr(request, field), request.token_type_ids
        if field != "inputs":
            items, types = [items], None if types is None else [types]
        _check_count(items, field)
        if self._pooling.max_tokens_per_query or self._pooling.max_tokens_per_doc:
            raise invalid("pooling.max_tokens_per_query and pooling.max_tokens_per_doc go with documents")
        if types is not None and len(types) != len(items):
            raise invalid(f"token_type_ids has {len(types)} lists, but inputs has {len(items)}")
        names = [f"inputs[{index}]" for index in range(len(items))] if field == "inputs" else [field]
        texts = {name: item for name, item in zip(names, items, strict=True) if isinstance(item, str)}
        encoded = self._encode(texts, prompt := self._prompt())
        layout = self._layout(pair=False)
        for name, item, own_types in zip(names, items, types or [None] * len(items), strict=True):
            if name not in texts:
                if self._pooling.verify_token_ids:
                    _verify_own_tokens(item, layout, name)
                yield self._given_tokens(item, own_types, name)
            elif own_types is not None:
                raise invalid(f"token_type_ids goes with token ids, but {name} is text")
            else:
                ids = (text := next(encoded)).encoding.ids
                tokens = self._fit(layout, [ids], name, may_be_long=self._keeps_long_texts)
                if self._finds_offsets:
                    tokens = tokens._replace(offsets=self._offsets(layout, tokens, text, prompt, item))
                yield tokens

    def _offsets(
        self, layout: SpecialTokenLayout, tokens: Tokens, encoded: _Encoded, prompt: str, text: str
    ) -> np.ndarray:
        """Each token's characters in the caller's `text`. Special tokens and the prompt's have none."""
        kept = layout.truncate(encoded.encoding.offsets, len(tokens.ids) - layout.special_count)
        own = np.array(kept, np.int32).reshape(-1, 2) + encoded.start
        if self._pooler_config.lower_case:
            own = _before_lowering(own, prompt + text)
        own -= len(prompt)
        is_prompt = (own[:, 0] < 0) & (own[:, 1] <= 0)
        own = np.where(is_prompt[:, None], _NO_OFFSET, own.clip(0))
        before, after = map(len, layout.markers)
        return np.pad(own, ((before, after), (0, 0)), constant_values=_NO_OFFSET)

    def _query_and_documents(self, joins: bool) -> Iterator[Tokens]:
        request, layout = self._request, self._layout(pair=joins)
        _check_count(request.documents, "documents")
        if request.token_type_ids is not None:
            raise invalid("token_type_ids goes with token ids, not with query")
        documents = {f"documents[{index}]": text for index, text in enumerate(request.documents or ())}
        encoded = next(self._encode({"query": request.query}, self._prompt(None if joins else "query")))
        query = layout.truncate(encoded.encoding.ids, self._pooling.max_tokens_per_query)
        if not joins:
            yield self._fit(layout, [query], "query")
        prompt = "" if joins else self._prompt("document", named=False)
        for name, whole in zip(documents, self._encode(documents, prompt), strict=True):
            ids = layout.truncate(whole.encoding.ids, self._pooling.max_tokens_per_doc)
            if joins:
                yield self._fit(layout, [query, ids], f"query with {name}")
            else:
                yield self._fit(layout, [ids], name)

    def _layout(self, *, pair: bool) -> SpecialTokenLayout:
        return SpecialTokenLayout(self._tokenizer.pretrained, pair=pair, truncates_left=self._truncates_left)

    def _prompt(self, role: str | None = None, *, named: bool = True) -> str:
        prompts, name = self._pooler_config.prompts, self._pooling.prompt_name if named else None
        if name is not None and name not in prompts:
            raise invalid(f"pooling.prompt_name is {name!r:.40}, but the model's prompts are {list(prompts)}")
        return prompts.get(name or role or "", self._pooler_config.default_prompt)

    def _encode(self, texts: dict[str, Any], prompt: str) -> Iterator[_Encoded]:
        """Only a prefix of a long text is tokenized. It is doubled until it has more tokens than fit."""
        if self._keeps_long_texts:
            yield from self._encode_whole(texts, prompt)
            return
        wanted = self.limit + _MARGIN_TOKENS
        start = wanted * _CHARACTERS_PER_TOKEN
        # A tokenizer that drops no characters finds `wanted` tokens within `wanted * longest_token` of them.
        most = max(_MAX_CHARACTERS, wanted * self._tokenizer.longest_token)
        for batch in self._batches(texts, prompt, start):
            encodings = self._encodings(list(batch.values()), start)
            for (name, text), encoding in zip(batch.items(), encodings, strict=True):
                characters = start
                while characters < len(text) and len(encoding) < wanted:
                    if characters >= most:
                        problem = (
                            f"{name} is too long: over {most} characters give only {len(encoding)} tokens"
                        )
                        raise too_large(f"{problem}. Remove its white space or binary data")
                    characters = min(2 * characters, most)
                    (encoding,) = self._encodings([text], characters)
                yield _Encoded(encoding, max(0, len(text) - characters) if self._truncates_left else 0)

    def _encode_whole(self, texts: dict[str, str], prompt: str) -> Iterator[_Encoded]:
        for name, text in texts.items():
            if len(text) > _MAX_LABELLED_CHARACTERS:
                problem = f"it has {len(text)} characters, and the limit is {_MAX_LABELLED_CHARACTERS}"
                raise too_large(f"{name} is too long: {problem}. Send it in parts")
        backend = self._tokenizer.pretrained.backend_tokenizer
        for batch in self._batches(texts, prompt, _MAX_LABELLED_CHARACTERS):
            for encoding in backend.encode_batch(list(batch.values()), add_special_tokens=False):
                yield _Encoded(encoding, 0)

    def _batches(self, texts: dict[str, Any], prompt: str, characters: int) -> Iterator[dict[str, str]]:
        """Group the texts to tokenize together, counting at most `characters` of each."""
        batch, size = {}, 0
        for name, text in texts.items():
            if not isinstance(text, str):
                raise invalid(f"{name} must be text, not {type(text).__name__}")
            check_unicode(text, name)
            batch[name] = (prompt + text).lower() if self._pooler_config.lower_case else prompt + text
            size += min(len(text), characters)
            if len(batch) == _TEXTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
                yield batch
                batch, size = {}, 0
        if batch:
            yield batch

    def _encodings(self, texts: list[str], characters: int) -> list[Any]:
        """Tokenize at most `characters` of each text, from the side that truncation keeps."""
        backend = self._tokenizer.pretrained.backend_tokenizer
        texts = [text[-characters:] if self._truncates_left else text[:characters] for text in texts]
        encode = backend.encode_batch if self._finds_offsets else backend.encode_batch_fast
        return list(encode(texts, add_special_tokens=False))

    def _fit(
        self, layout: SpecialTokenLayout, texts: list[list[int]], name: str, may_be_long: bool = False
    ) -> Tokens:
        if self._pooling.truncate_prompt_tokens and self.limit < layout.special_count + len(texts):
            raise invalid(
                f"pooling.truncate_prompt_tokens is {self.limit}, which leaves no room for {name} beside "
                f"the model's {layout.special_count} special tokens"
            )
        return self._checked(layout.fill(texts, self.limit if self._truncates else None), name, may_be_long)

    def _given_tokens(self, item: Any, given_types: Any, name: str) -> Tokens:
        ids = self._integers(item, name, "text, or a list or one-dimensional tensor of token ids")
        types = [0] * len(ids)
        if given_types is not None:
            types = self._integers(given_types, f"token_type_ids of {name}", "a list")
            if not (count := self._pooler_config.token_types):
                raise unsupported("token_type_ids was given, but this model has no token types")
            if len(given_types) != len(item):
                raise invalid(f"{name} has {len(item)} tokens, but its token_type_ids has {len(given_types)}")
            if not all(type(kind) is int and 0 <= kind < count for kind in types):
                raise invalid(f"token_type_ids of {name} must be integers from 0 to {count - 1}")
        kept = self._kept(self.limit if self._truncates else len(ids))
        return self._checked(Tokens(ids[kept], types[kept]), name)

    def _kept(self, count: int) -> slice:
        """Given token ids are truncated on the right, unless the request itself names the other side."""
        return slice(-count, None) if self._pooling.truncation_side == "left" else slice(count)

    def _checked(self, tokens: Tokens, name: str, may_be_long: bool = False) -> Tokens:
        if not tokens.ids:
            raise invalid(f"{name} is empty: give at least one token")
        if len(tokens.ids) > self.limit and not may_be_long:
            raise too_large(
                f"{name} is too long: it has at least {len(tokens.ids)} tokens, and the limit is "
                f"{self.limit}. Shorten it, or set pooling.truncate"
            )
        check_token_ids(tokens.ids, name, self._info)
        return tokens

    def _integers(self, value: Any, name: str, expected: str) -> list[int]:
        """Reads at most one item past the limit, however long the value is."""
        value = as_numpy(value)
        if isinstance(value, list):
            return value[self._kept(self.limit + 1)]
        found = type(value).__name__
        if isinstance(value, np.ndarray):
            if value.ndim == 1 and value.dtype.kind in "iu":
                return list(value[self._kept(self.limit + 1)].tolist())
            found = f"{value.dtype} of shape {list(value.shape)}"
        raise invalid(f"{name} must be {expected}, not {found}")


def join_offsets(inputs: list[Tokens]) -> np.ndarray | None:
    """int32 `[tokens, 2]` for all the inputs, or None if none of them has offsets."""
    if all(tokens.offsets is None for tokens in inputs):
        return None
    parts = [np.full((len(ids), 2), _NO_OFFSET) if own is None else own for ids, _, own in inputs]
    return np.concatenate(parts, dtype=np.int32)


def _before_lowering(offsets: np.ndarray, text: str) -> np.ndarray:
    """From offsets in `text.lower()` to those in `text`. Only İ changes length: it becomes i and a dot."""
    capitals = np.flatnonzero(np.frombuffer(text.encode("utf-32-le"), "<u4") == ord("İ"))
    dots = capitals + np.arange(1, len(capitals) + 1)
    return np.asarray(offsets - np.searchsorted(dots, offsets + np.array([1, 0])))


def _verify_own_tokens(item: Any, layout: SpecialTokenLayout, name: str) -> None:
    """Token ids are evidently the model's own if they have the special tokens that it puts around a text.

    One such token is no evidence if OpenAI's vocabulary has its id: there, 1 is a quotation mark.
    """
    before, after = layout.markers
    ids = as_numpy(item)
    is_telling = bool(before and after) or any(marker >= _OPENAI_VOCABULARY for marker in before + after)
    is_flat = isinstance(ids, list) or (isinstance(ids, np.ndarray) and ids.ndim == 1)
    if is_telling and is_flat and [*ids[: len(before)], *ids[len(ids) - len(after) :]] == before + after:
        return
    raise invalid(
        f"{name} is token ids, and nothing shows that they are from this model's tokenizer and not from "
        "OpenAI's. Send text: for LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
        "If they are this model's, set own_token_ids to true"
    )


def _check_count(items: Any, field: str) -> None:
    if not isinstance(items, list | tuple) or not items:
        raise invalid(f"{field} must be a list of at least one item")
    if len(items) > MAX_INPUTS:
        raise too_large(f"{field} has {len(items)} items, and the limit is {MAX_INPUTS}")
