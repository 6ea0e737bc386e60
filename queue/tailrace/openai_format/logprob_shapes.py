"""Logprobs in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from codecs import utf_8_decode
from collections.abc import Iterator
from typing import Any

from tailrace.logprobs import Logprob, Logprobs
from tailrace.pydantic_support import JSON_LOWEST_LOGPROB

_BROKEN_CHARACTER = "\ufffd"
_CONTINUATION_BYTES = range(0x80, 0xC0)


def chat_logprobs(logprobs: Logprobs, top: int) -> dict[str, Any]:
    content = [
        _chat_token(chosen) | {"top_logprobs": [_chat_token(token) for token in by_rank[:top]]}
        for chosen, by_rank in _positions(logprobs)
    ]
    return {"content": content, "refusal": None}


class TextOffsets:
    """Where each token begins in a text. One that begins inside a character has that character's offset."""

    def __init__(self, text: str = "", start: int = 0, partial: bytes = b"") -> None:
        """`partial` is the start of a character that the first tokens may complete."""
        self.text, self._next, self._partial = text, start, partial
        self._is_exact = True

    def of(self, token: Logprob) -> int:
        text = token.decoded_token or ""
        if token.token_bytes is not None:
            if self._partial and token.token_bytes[0] not in _CONTINUATION_BYTES:
                self._next, self._partial = self._next + 1, b""
            text, self._partial = whole_characters(self._partial + token.token_bytes)
        elif _BROKEN_CHARACTER in text:  # A result may lack the bytes, so the next whole token is looked for.
            text, self._is_exact = text.partition(_BROKEN_CHARACTER)[0], False
        elif text:
            self._next, self._partial = self._next + bool(self._partial), b""
            if not self._is_exact and (found := self.text.find(text, self._next)) >= 0:
                self._next, self._is_exact = found, True
        offset, self._next = self._next, self._next + len(text)
        return offset


def whole_characters(data: bytes) -> tuple[str, bytes]:
    """The text, and the start of a character that is cut off at its end."""
    text, used = utf_8_decode(data, "replace", False)
    return text, data[used:]


def completion_logprobs(
    logprobs: Logprobs, offsets: TextOffsets, first_token: bytes | None
) -> dict[str, Any]:
    """`first_token` starts an echoed prompt. Nothing predicts it, so it has no logprob."""
    positions = list(_positions(logprobs))
    lead = []
    if first_token is not None:
        text = first_token.decode(errors="replace")
        lead = [Logprob(0.0, 0, text, first_token if _BROKEN_CHARACTER in text else None)]
    tokens = lead + [chosen for chosen, _ in positions]
    return {
        "tokens": list(map(_completion_token, tokens)),
        "token_logprobs": [None for _ in lead] + [_finite(chosen) for chosen, _ in positions],
        "top_logprobs": [None for _ in lead] + [_by_text(by_rank) for _, by_rank in positions],
        "text_offset": [offsets.of(token) for token in tokens],
    }


def prompt_logprobs_by_id(logprobs: Logprobs) -> list[dict[str, Any] | None]:
    return [
        {
            str(token_id): {"logprob": _finite(one), "rank": one.rank, "decoded_token": one.decoded_token}
            for token_id, one in position.items()
        }
        or None
        for position in logprobs
    ]


def chosen_bytes(logprobs: Logprobs) -> bytes:
    chosen = (token for token, _ in _positions(logprobs))
    return b"".join(token.token_bytes or (token.decoded_token or "").encode() for token in chosen)


def first_token_of(prompt: str, prompt_logprobs: Logprobs) -> bytes:
    """What comes before the prompt's other tokens. It is empty for a BOS that the tokenizer added."""
    whole, rest = prompt.encode(), chosen_bytes(prompt_logprobs)
    if whole.endswith(rest):
        return whole[: len(whole) - len(rest)]
    return whole[: max(0, whole.find(rest.partition(_BROKEN_CHARACTER.encode())[0]))]


def _positions(logprobs: Logprobs) -> Iterator[tuple[Logprob, list[Logprob]]]:
    for position in logprobs:
        if tokens := list(position.values()):
            yield tokens[0], sorted(tokens, key=lambda token: token.rank)


def _chat_token(token: Logprob) -> dict[str, Any]:
    text = token.decoded_token or ""
    known = token.token_bytes if _BROKEN_CHARACTER in text else text.encode()
    return {"token": text, "logprob": _finite(token), "bytes": None if known is None else list(known)}


def _completion_token(token: Logprob) -> str:
    """This route has no field for bytes, so part of a character is spelled out, as OpenAI spells it."""
    text = token.decoded_token or ""
    if token.token_bytes in (None, text.encode()):
        return text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes or b"")


def _by_text(by_rank: list[Logprob]) -> dict[str, float]:
    """Of tokens that read the same, the likeliest stands."""
    top: dict[str, float] = {}
    for token in by_rank:
        top.setdefault(_completion_token(token), _finite(token))
    return top


def _finite(token: Logprob) -> float:
    return max(token.logprob, JSON_LOWEST_LOGPROB)
