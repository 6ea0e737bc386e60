"""Logprobs in the shapes of chat and completions, and of vLLM's `prompt_logprobs`."""

from codecs import utf_8_decode
from collections.abc import Iterator
from typing import Any

from tailrace.wire.logprobs import Logprob, Logprobs
from tailrace.wire.pydantic_support import JSON_LOWEST_LOGPROB

_REPLACEMENT = "\ufffd"
_CONTINUATION_BYTES = range(0x80, 0xC0)


def chat_logprobs(logprobs: Logprobs, top: int) -> dict[str, Any]:
    content = [
        _chat_token(chosen) | {"top_logprobs": [_chat_token(token) for token in by_rank[:top]]}
        for chosen, by_rank in _positions(logprobs)
    ]
    return {"content": content, "refusal": None}


class TextOffsets:
    """Where each token begins in a text. A token that begins inside a character gets its offset."""

    def __init__(self, text: str = "", start: int = 0, incomplete: bytes = b"") -> None:
        """`incomplete` is the start of a character that the first tokens may complete."""
        self.text, self._next, self._incomplete = text, start, incomplete
        self._is_exact = True

    def of(self, token: Logprob) -> int:
        text = token.decoded_token or ""
        if token.token_bytes is not None:
            if self._incomplete and token.token_bytes[0] not in _CONTINUATION_BYTES:
                self._next, self._incomplete = self._next + 1, b""
            text, self._incomplete = decode_utf8_prefix(self._incomplete + token.token_bytes)
        elif _REPLACEMENT in text:  # Without the bytes, the next whole token must be searched for.
            text, self._is_exact = text.partition(_REPLACEMENT)[0], False
        elif text:
            self._next, self._incomplete = self._next + bool(self._incomplete), b""
            if not self._is_exact and (found := self.text.find(text, self._next)) >= 0:
                self._next, self._is_exact = found, True
        offset, self._next = self._next, self._next + len(text)
        return offset


def decode_utf8_prefix(data: bytes) -> tuple[str, bytes]:
    """The text, and the bytes of a last character that is cut off."""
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
        lead = [Logprob(0.0, 0, text, first_token if _REPLACEMENT in text else None)]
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


def _positions(logprobs: Logprobs) -> Iterator[tuple[Logprob, list[Logprob]]]:
    """The chosen token at each position, and all of that position's tokens by rank."""
    for position in logprobs:
        if tokens := list(position.values()):
            yield tokens[0], sorted(tokens, key=lambda token: token.rank)


def _chat_token(token: Logprob) -> dict[str, Any]:
    text = token.decoded_token or ""
    known = token.token_bytes if _REPLACEMENT in text else text.encode()
    return {"token": text, "logprob": _finite(token), "bytes": None if known is None else list(known)}


def _completion_token(token: Logprob) -> str:
    """Completions have no field for bytes, so part of a character is spelled out, as OpenAI spells it."""
    text = token.decoded_token or ""
    if token.token_bytes in (None, text.encode()):
        return text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes or b"")


def _by_text(by_rank: list[Logprob]) -> dict[str, float]:
    """Where several tokens have the same text, the likeliest one is kept."""
    top: dict[str, float] = {}
    for token in by_rank:
        top.setdefault(_completion_token(token), _finite(token))
    return top


def _finite(token: Logprob) -> float:
    return max(token.logprob, JSON_LOWEST_LOGPROB)
