"""Objects in a folder or a bucket. A write is atomic, and is durable once it returns."""

import asyncio
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError
from obstore.store import LocalStore, from_url

from tailrace.safe_text import excerpt
from tailrace.storage.urls import BUCKET_SCHEMES, cause_of, without_secrets
from tailrace.wire.errors import TailraceError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_VERSION = 1
_MISSING = (FileNotFoundError, NotFoundError)
_SCRATCH = "scratch"
_SCRATCH_SECONDS = 3600
_THREADS = ThreadPoolExecutor(16, "tailrace-storage")


class StorageError(TailraceError):
    """The storage failed. The message is for the operator, since it may name the place."""


class Versioned(msgspec.Struct, kw_only=True):
    """The base of every stored record."""

    v: int = _VERSION


P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=Versioned)


class Listed(NamedTuple):
    """`name` is the path below the folder that was listed, and `modified` is in Unix seconds."""

    name: str
    modified: float


async def off_loop(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Every method of `Storage` blocks, so an event loop that serves others calls them through this."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, partial(work, *args, **kwargs))


def storage_at(location: str, namespace: str) -> "Storage":
    """`location` is a folder or a URL. Nothing is opened yet."""
    if "://" not in location:
        return _Folder(Path(os.path.expanduser(location)).absolute(), namespace)
    try:
        url = urlsplit(location)
    except ValueError:
        raise TailraceError("--storage is not a valid URL") from None
    if url.password or url.query or without_secrets(location) != location:
        raise TailraceError("--storage may hold no password or options: give them in the environment")
    if url.scheme == "file" and url.netloc in ("", "localhost"):
        return _Folder(Path(unquote(url.path)), namespace)
    if url.scheme not in BUCKET_SCHEMES or not url.netloc:
        advice = "a folder, s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH"
        raise TailraceError(f"--storage must be {advice}, not '{excerpt(location)}'")
    return Storage(location, namespace)


def decode_record(data: bytes, kind: type[R], path: str) -> R:
    try:
        if (version := msgspec.json.decode(data, type=Versioned).v) > _VERSION:
            raise StorageError(f"{path} has version {version}: it needs a newer Tailrace")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError):
        raise StorageError(f"{path} is damaged") from None


class Storage:
    """A bucket. Every method raises only `StorageError`."""

    def __init__(self, location: str, namespace: str) -> None:
        self.location, self.namespace = location, namespace

    @cached_property
    def _store(self) -> "ObjectStore":
        url = f"{self.location.rstrip('/')}/{self.namespace}"
        return from_url(url, retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=20)})

    def get(self, path: str) -> bytes | None:
        with self._errors(), suppress(*_MISSING):
            return bytes(obstore.get(self._store, path).bytes())
        return None

    def load(self, path: str, kind: type[R]) -> R | None:
        return None if (data := self.get(path)) is None else decode_record(data, kind, path)

    def put(self, path: str, value: bytes | Versioned) -> None:
        with self._errors():
            self._write(path, _as_bytes(value), overwrite=True)

    def create(self, path: str, value: bytes | Versioned) -> bool:
        """Write unless the object exists. Of several writers with different values, exactly one gets True."""
        data = _as_bytes(value)
        with self._errors(), suppress(AlreadyExistsError):
            self._write(path, data, overwrite=False)
            return True
        if (stored := self.get(path)) is None:
            raise StorageError(f"{path} is being written or deleted by another process")
        return stored == data  # A write whose reply was lost is retried, and then meets itself.

    def delete(self, *paths: str) -> None:
        for path in paths:
            with self._errors(), suppress(*_MISSING):
                obstore.delete(self._store, path)

    def objects(self, folder: str) -> Iterator[Listed]:
        """Everything below `folder`, in any order."""
        with self._errors():
            # Each thread that lists keeps the memory of one chunk, so chunks are small.
            for chunk in obstore.list(self._store, folder, chunk_size=100):
                for found in chunk:
                    yield Listed(found["path"][len(folder) + 1 :], found["last_modified"].timestamp())

    def delete_folder(self, folder: str) -> None:
        paths = [f"{folder}/{found.name}" for found in self.objects(folder)]
        with self._errors(), suppress(*_MISSING):
            obstore.delete(self._store, paths)
            return
        self.delete(*paths)  # Another process is deleting them too, and may not finish.

    def check_writable(self) -> None:
        """Some servers ignore the condition that `create` depends on."""
        path = f"{_SCRATCH}/{secrets.token_hex(16)}"
        is_exclusive = self.create(path, b"first") and not self.create(path, b"second")
        self.delete(path)
        if not is_exclusive:
            raise StorageError(f"{self.location} overwrites in spite of If-None-Match: use a newer server")

    def sweep_scratch(self, now: float) -> None:
        """Delete what killed writers left."""
        for found in self.objects(_SCRATCH):
            if found.modified < now - _SCRATCH_SECONDS:
                self.delete(f"{_SCRATCH}/{found.name}")

    def _write(self, path: str, data: bytes, overwrite: bool) -> None:
        # obstore cannot list the multipart uploads that a killed writer leaves, so none is ever begun.
        mode = "overwrite" if overwrite else "create"
        obstore.put(self._store, path, data, mode=mode, use_multipart=False)  # type: ignore[arg-type]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise StorageError(f"cannot use the storage {self.location}: {cause_of(error)}") from None


class _Folder(Storage):
    """obstore syncs nothing, so an object is written to a scratch name, synced, and only then renamed."""

    def __init__(self, folder: Path, namespace: str) -> None:
        super().__init__(str(folder), namespace)
        self._root = folder / namespace

    @cached_property
    def _store(self) -> "ObjectStore":
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        # Another process may have made any of these folders, and died before it synced them.
        for folder in self._root.parents:
            if os.access(folder, os.R_OK | os.W_OK):
                _sync(folder)
        return LocalStore(self._root)

    def delete(self, *paths: str) -> None:
        super().delete(*paths)
        with self._errors():
            for folder in {(self._root / path).parent for path in paths}:
                _sync(folder)

    def delete_folder(self, folder: str) -> None:
        with self._errors():
            while (self._root / folder).exists():
                with suppress(FileNotFoundError):  # Another process is deleting it too.
                    shutil.rmtree(self._root / folder)
            _sync((self._root / folder).parent)

    def sweep_scratch(self, now: float) -> None:
        """obstore does not list its own half-written files."""
        with self._errors():
            for path in (self._root / _SCRATCH).glob("*"):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < now - _SCRATCH_SECONDS:
                        path.unlink()

    def _write(self, path: str, data: bytes, overwrite: bool) -> None:
        scratch = f"{_SCRATCH}/{secrets.token_hex(16)}"
        try:
            super()._write(scratch, data, overwrite=True)
            _sync(self._root / scratch)
            obstore.rename(self._store, scratch, path, overwrite=overwrite)
        except AlreadyExistsError:  # The caller will rely on an object whose writer may have died too early.
            self._sync_folders_of(path)
            raise
        finally:
            (self._root / scratch).unlink(missing_ok=True)
        self._sync_folders_of(path)

    def _sync_folders_of(self, path: str) -> None:
        for folder in Path(path).parents:  # Any of them may be new.
            _sync(self._root / folder)


def _as_bytes(value: bytes | Versioned) -> bytes:
    return value if isinstance(value, bytes) else msgspec.json.encode(value)


def _sync(path: Path) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
