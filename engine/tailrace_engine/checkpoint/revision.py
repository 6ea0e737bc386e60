"""The revision of a checkpoint in a local folder, which is the same for its copies on any host."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from tailrace.wire.errors import TailraceError

_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 4096
_SMALLEST_CACHED_BYTES = 2**20  # A smaller file is read about as quickly as its cached digest.
_CACHE_VERSION = 1


class _CachedDigest(msgspec.Struct):
    v: int
    identity: list[int]
    sha256: str


def folder_revision(folder: Path, sampled: list[Path], files: list[Path]) -> str:
    """`local-SAMPLE+DIGEST`, where the digest covers every byte of `files`.

    The part before the plus sign is made from the `sampled` files. It must not change, because stored
    progress and workers' records may hold that part alone.
    """
    try:
        with ThreadPoolExecutor() as threads:
            digests = list(threads.map(_file_digest, files))
        names = [path.relative_to(folder).as_posix() for path in files]
        whole = hashlib.sha256(msgspec.json.encode([names, digests]))
        return f"local-{_sample_digest(sampled)[:16]}+{whole.hexdigest()[:32]}"
    except OSError as error:
        raise TailraceError(f"cannot read {error.filename or folder}: {error.strerror}") from error


def _sample_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(f"{path.name}:{size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _file_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < _SMALLEST_CACHED_BYTES:
        return _read_digest(path)
    identity, cache_file = _identity(status), _cache_file(path)
    with suppress(OSError, msgspec.DecodeError):  # A missing or damaged entry is computed again.
        cached = msgspec.json.decode(cache_file.read_bytes(), type=_CachedDigest)
        if (cached.v, cached.identity) == (_CACHE_VERSION, identity):
            return cached.sha256
    # Two writes within one tick of the file system's clock leave the same times, so the tick must pass first.
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    time.sleep(min(tick, max(0, status.st_ctime + tick - time.time())))
    digest = _read_digest(path)
    if _identity(path.stat()) != identity:
        raise TailraceError(f"{path} changed while it was being read; start again when it has been written")
    with suppress(OSError):  # A read-only cache only makes the next start slower.
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_bytes(msgspec.json.encode(_CachedDigest(_CACHE_VERSION, identity, digest)))
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(status: os.stat_result) -> list[int]:
    """`cp -p` and `rsync` put the modification time back, but no program can set the change time."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _cache_file(path: Path) -> Path:
    from huggingface_hub import constants

    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "tailrace", "digests", name)
