"""A model's tokenizer: text to token IDs, and IDs back to text as they are generated."""

import re
from codecs import utf_8_decode
from collections.abc import Collection
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.frontend.errors import invalid
from tailrace_engine.messages import CoreInfo

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_PARTIAL_CHARACTER = 3
_NAMES_A_FILE = re.compile("file|path|_dir|local|^vocab$|^merges$")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.trusted
            )
            if not hasattr(self.pretrained, "backend_tokenizer"):
                raise ValueError(
                    f"{type(self.pretrained).__name__} is not built on the tokenizers library, and so gives "
                    "no character offsets: save the model with a fast tokenizer"
                )
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # The type that transformers raises depends on which file is bad.
            reason = " ".join(str(error).split())[:200]
            raise TailraceError(f"cannot load the tokenizer of {checkpoint.name!r}: {reason}") from error
        self._backend.no_padding()
        self._backend.no_truncation()
        added = self._backend.get_added_tokens_decoder()
        _check_vocabulary(checkpoint, self.pretrained, self._backend.get_vocab_size() - len(added))
        self.special_token_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.longest_token = max(map(len, self._backend.get_vocab()), default=1)  # in characters
        decoder = str(self._backend.decoder)
        alphabet = {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
        self._alphabet = alphabet if "ByteLevel" in decoder else None
        self._byte_fallback = "ByteFallback" in decoder
        self._lead_in = self.encode("a", "text", add_special_tokens=False)
        self.token_bytes = cache(self._token_bytes)
        self.token_text = cache(lambda token_id: self.token_bytes(token_id).decode(errors="replace"))

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, which decoding then removes."""
        spaced = b"".join(map(self.token_bytes, self._lead_in)).startswith(b" ")
        return spaced and not self.decode(self._lead_in).startswith(" ")

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        check_unicode(text, field)
        # Unlike `encode`, the batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def token_names(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def describe(self) -> dict[str, Any]:
        """The settings of `tokenizer_config.json`, without any that name a file on this host."""
        pretrained = self.pretrained
        settings = {
            name: value
            for name, value in pretrained.init_kwargs.items()
            if isinstance(value, str | bool | None) and not _NAMES_A_FILE.search(name)
        }
        own = {"tokenizer_class": type(pretrained).__name__, "chat_template": pretrained.chat_template}
        return {**settings, **pretrained.special_tokens_map, **own}

    def _token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text, which may be only part of a character."""
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:  # A model's vocabulary may be padded past its tokenizer's.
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


class Detokenizer:
    """Holds back the start of a UTF-8 character until it is whole, even if it began in the prompt.

    `prompt_token_ids` is None if the output continues no prompt, and is a text of its own.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: list[int] | None, skip_special_tokens: bool
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._partial = b""
        self._drops_space = prompt_token_ids is None and tokenizer.drops_first_space
        for token_id in (prompt_token_ids or [])[-_LONGEST_PARTIAL_CHARACTER:]:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._partial + self._token_bytes(token_id)
        if self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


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


def check_token_ids(token_ids: Collection[int], field: str, info: CoreInfo) -> None:
    for token_id in token_ids:
        if type(token_id) is not int or not 0 <= token_id < info.vocabulary_size:
            raise invalid(
                f"{field} has token {token_id!r:.40}, outside the vocabulary of 0 to "
                f"{info.vocabulary_size - 1}"
            )


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise invalid(f"{field} has a lone surrogate at {error.start}") from None
