"""HMAC signatures on stream entries. A pickle is loaded only from an entry whose signature verifies."""

import hashlib
import hmac
import os
from collections.abc import Mapping
from pathlib import Path

from tailrace.wire.errors import RequestError, TailraceError

SHORTEST_KEY_BYTES, LONGEST_KEY_BYTES = 16, 4096

KeySource = str | bytes | Path | None
SignedFields = Mapping[bytes, bytes | bytearray | memoryview]


class SigningKey:
    """Holds a hash's state and not the secret, so no `repr` or traceback can show it."""

    def __init__(self, secret: bytes) -> None:
        if not SHORTEST_KEY_BYTES <= len(secret) <= LONGEST_KEY_BYTES:
            raise TailraceError(
                f"a signing key must have {SHORTEST_KEY_BYTES} to {LONGEST_KEY_BYTES} bytes: "
                "make one with `openssl rand -hex 32`"
            )
        self._keyed = hmac.new(secret, digestmod=hashlib.sha256)

    def sign(self, stream: str, fields: SignedFields) -> bytes:
        """Covers the name of the stream that the entry is for, and every field but `signature`."""
        digest = self._keyed.copy()
        names = sorted(fields.keys() - {b"signature"})
        for part in (stream.encode(), *(part for name in names for part in (name, fields[name]))):
            digest.update(b"%d:" % memoryview(part).nbytes)
            digest.update(part)
        return digest.hexdigest().encode()

    def verifies(self, stream: str, fields: SignedFields) -> bool:
        return hmac.compare_digest(self.sign(stream, fields), fields.get(b"signature", b""))


def read_key(source: KeySource) -> SigningKey | None:
    """A `Path` names a file that holds the key. White space around a key is no part of it."""
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                source = file.read(2 * LONGEST_KEY_BYTES)
        except OSError as error:  # the path is left out, in case the key itself was given in its place
            raise TailraceError(f"cannot read the signing key's file: {error.strerror}") from None
    return None if source is None else SigningKey(os.fsencode(source).strip())


def check_signature(key: SigningKey | None, stream: str, fields: SignedFields) -> None:
    """A worker's check of an entry that has a `signature`."""
    if key is None:
        raise RequestError("unsupported", "field `signature` needs a worker with a signing key")
    if not key.verifies(stream, fields):
        raise RequestError(
            "invalid_request",
            "field `signature` does not verify: it was made with another key, or for another entry or stream",
        )


def key_source(text: str | None, file: Path | None) -> KeySource:
    """The key from a command's two options. Empty text is unset, as a template may leave it blank."""
    if text and file:
        raise TailraceError("give --signing-key or --signing-key-file, not both")
    return text or file
