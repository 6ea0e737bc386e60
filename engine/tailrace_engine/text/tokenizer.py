"""A model's tokenizer: text to token IDs, and each ID back to the bytes that it stands for."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from tailrace.errors import RequestError, TailraceError
from tailrace_engine.checkpoint import Checkpoint

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.trusted
            )
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers raises many kinds, by what is wrong with the files
            reason = " ".join(str(error).split())[:200]
            raise TailraceError(f"cannot load the tokenizer of {checkpoint.name!r}: {reason}") from error
        self._backend.no_padding()
        self._backend.no_truncation()
        added = self._backend.get_added_tokens_decoder()
        _check_vocabulary(checkpoint, self.pretrained, self._backend.get_vocab_size() - len(added))
        self.special_token_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.longest_token = max(map(len, self._backend.get_vocab()), default=1)  # in characters
        decoder = str(self._backend.decoder)
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in decoder else None
        self._byte_fallback = "ByteFallback" in decoder
        self._lead_in = self.encode("a", "text", add_special_tokens=False)
        self.token_bytes = cache(self._token_bytes)
        self.token_text = cache(lambda token_id: self.token_bytes(token_id).decode(errors="replace"))

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        check_unicode(text, field)
        # The batch call lets go of the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:  # a model's vocabulary may be padded past its tokenizer's
            return b""
        if self._alphabet is not None:
            in_alphabet = all(character in self._alphabet for character in token)
            return bytes(self._alphabet[character] for character in token) if in_alphabet else token.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders drop the space that starts a text, so the token is decoded after another.
        lead_in: str = self._backend.decode(self._lead_in, skip_special_tokens=False)
        text: str = self._backend.decode([*self._lead_in, token_id], skip_special_tokens=False)
        return text.removeprefix(lead_in).encode()


def _check_vocabulary(checkpoint: Checkpoint, pretrained: Any, ordinary_tokens: int) -> None:
    """When a tokenizer's files are missing, transformers makes one up from the special tokens."""
    names = [name for key, name in pretrained.vocab_files_names.items() if key != "tokenizer_file"]
    missing = [name for name in names if not Path(checkpoint.folder, name).exists()]
    lacks_merges = "merges.txt" in missing and not Path(checkpoint.folder, "tokenizer.json").exists()
    if ordinary_tokens <= 1 or lacks_merges:  # Some classes put in a token for the space.
        others = f", or else {' and '.join(names)}" if names else ""
        raise TailraceError(
            f"the tokenizer of {checkpoint.name!r} has no vocabulary: it needs a tokenizer.json{others}"
        )


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("invalid_request", f"{field} has a lone surrogate at {error.start}") from None
