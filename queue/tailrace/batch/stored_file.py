"""A user's own input or output at a URL. obstore takes credentials and endpoints from the environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from tailrace.storage.urls import BUCKET_SCHEMES, cause_of, without_secrets
from tailrace.wire.errors import TailraceError, require_tables_extra

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+]+)://(?P<bucket>[^/]*)/?(?P<key>.*)", re.DOTALL)
_PART_BYTES = 2**23


def is_url(location: str) -> bool:
    return _URL.fullmatch(location) is not None


class StoredFile:
    """One object, or the prefix or pattern of several. Over HTTP, the whole URL names one object."""

    def __init__(self, url: str, store: Any = None) -> None:
        require_tables_extra("obstore", "a storage URL")
        from obstore.store import HTTPStore, from_url

        match = _URL.fullmatch(url)
        assert match
        scheme = match["scheme"].lower()
        self.is_http = scheme in ("http", "https")
        self.key = "" if self.is_http else match["key"]
        self.name = unquote(urlsplit(url).path) if self.is_http else self.key
        self._root, self._shown = f"{scheme}://{match['bucket']}/", without_secrets(url)
        if not self.is_http and scheme not in (*BUCKET_SCHEMES, "file"):
            raise TailraceError(f"cannot use {self}: a URL begins with s3://, gs://, az:// or https://")
        if not self.is_http and ":" in match["bucket"]:
            raise TailraceError(f"cannot use {self}: give credentials and endpoints in the environment")
        self._store: Any
        with self._errors():
            if self.is_http:
                self._store = HTTPStore.from_url(url, client_options={"allow_http": True, "timeout": "1d"})
            else:
                self._store = store or from_url(self._root)

    def __str__(self) -> str:
        return self._shown

    def at(self, key: str) -> "StoredFile":
        return StoredFile(self._root + key, self._store)

    def keys_below(self, prefix: str) -> list[str]:
        with self._errors():
            return [item["path"] for page in self._store.list(prefix or None) for item in page]

    def exists(self) -> bool:
        with self._errors():
            try:
                self._store.head(self.key)
            except FileNotFoundError:
                return False
        return True

    def download(self, file: BinaryIO) -> None:
        """A bucket's request may take 30 s in all, so an object is read in parts, all of one version."""
        with self._errors():
            if self.is_http:
                file.writelines(self._store.get(self.key).stream(min_chunk_size=2**20))
                return
            found = self._store.head(self.key)
            for start in range(0, found["size"], _PART_BYTES):
                part = start, min(start + _PART_BYTES, found["size"])
                file.write(
                    self._store.get(self.key, options={"range": part, "if_match": found["e_tag"]}).bytes()
                )

    def upload(self, file: BinaryIO) -> None:
        """The object appears whole or not at all. S3 takes at most 10,000 parts."""
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        with self._errors():
            self._store.put(self.key, file, chunk_size=max(_PART_BYTES, size // 9000), max_concurrency=4)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise TailraceError(f"cannot use {self}: {cause_of(error)}") from None
