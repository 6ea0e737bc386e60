"""Tenants' files, and the quota that they count toward. A file is a record and numbered parts of one size."""

import io
import random
import time
from collections import Counter
from typing import Any

from tailrace.storage.collection import OWNER, Collection, Hold
from tailrace.storage.objects import Storage, StorageError, Versioned
from tailrace.wire.errors import RequestError

PART_BYTES = 4 * 2**20
# A writer renews its hold, so a killed one keeps its part of the quota for no longer than this.
WRITER_SECONDS = 900
_WRITER = "writer"
# A file of unknown size reserves this much more than it needs, to save a listing for every part.
_RESERVE_AHEAD_BYTES = 64 * 2**20
_RESERVE_ATTEMPTS = 8


class FileRecord(Versioned):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str


class MissingContentError(StorageError):
    """A part of a file is not there, as when the file was deleted while it was being read."""


class Files(Collection):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage, "files", "file-")

    def find(self, tenant: str | None, id: str) -> FileRecord | None:
        record = (
            self.storage.load(f"{self.folder(tenant, id)}/record", FileRecord) if self.is_id(id) else None
        )
        return record if record and record.expires_at > time.time() else None

    def part(self, tenant: str | None, id: str, number: int) -> bytes:
        if not (data := self.storage.get(f"{self.folder(tenant, id)}/{number}")):
            raise MissingContentError(f"part {number} of {id} is missing from {self.storage.location}")
        return data

    def open(self, tenant: str | None, id: str, num_bytes: int) -> io.BufferedReader:
        return io.BufferedReader(_PartReader(self, tenant, id, num_bytes), 2**16)

    def delete(self, tenant: str | None, id: str) -> None:
        """The file is gone for its tenant at once. Its content stays while a batch holds it."""
        self.storage.delete(f"{self.folder(tenant, id)}/record")
        self.release(tenant, id, OWNER, _WRITER)

    def used_bytes(self, tenant: str | None, without_id: str = "") -> int:
        holds, now = list(self.holds(tenant)), time.time()
        whole = {hold.id for hold in holds if hold.holder == OWNER}
        sizes: Counter[str] = Counter()
        for hold in holds:
            if (
                hold.until > now
                and hold.id != without_id
                and not (hold.holder == _WRITER and hold.id in whole)
            ):
                sizes[hold.id] = max(sizes[hold.id], hold.num_bytes)
        return sizes.total()


class FileWriter:
    """Give it the content with `write`, and then call `commit`, or `Files.delete` to give up."""

    def __init__(self, files: Files, tenant: str | None, id: str, quota_bytes: int | None = None) -> None:
        self.id, self.num_bytes = id, 0
        self._files, self._tenant, self._quota_bytes = files, tenant, quota_bytes
        self._folder = files.folder(tenant, id)
        self._buffer = bytearray()
        self._hold: Hold | None = None

    def reserve(self, num_bytes: int, ahead_bytes: int = 0) -> None:
        """Raises `RequestError` if the quota has no room for a file of this size.

        A writer adds its hold before it sums the others', so of two that race, at least one sees the other.
        """
        files, tenant, quota = self._files, self._tenant, self._quota_bytes
        for attempt in range(_RESERVE_ATTEMPTS):
            wanted = num_bytes + ahead_bytes
            if quota is not None:
                wanted = min(wanted, quota - files.used_bytes(tenant, self.id))
            if wanted < num_bytes:
                break
            hold = Hold(self.id, _WRITER, int(time.time()) + WRITER_SECONDS, wanted)
            files.add_hold(tenant, hold)
            if quota is None or files.used_bytes(tenant, self.id) + wanted <= quota:
                self._hold = hold
                return
            files.remove_hold(tenant, hold)
            time.sleep(random.uniform(0, 0.05 * (attempt + 1)))
        problem = f"the file does not fit in your storage quota of {quota} bytes: delete some files"
        raise RequestError("storage_quota_exceeded", problem)

    def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= PART_BYTES:
            self._write_part()

    def commit(self, filename: str, purpose: str, seconds: int) -> FileRecord:
        if self._buffer:
            self._write_part()
        self._keep_hold()
        now = int(time.time())
        record = FileRecord(
            id=self.id,
            bytes=self.num_bytes,
            created_at=now,
            expires_at=now + seconds,
            filename=filename,
            purpose=purpose,
        )
        self._files.storage.put(f"{self._folder}/record", record)
        self._files.add_hold(self._tenant, Hold(self.id, OWNER, record.expires_at, record.bytes))
        return record

    def _write_part(self) -> None:
        part, number = bytes(memoryview(self._buffer)[:PART_BYTES]), self.num_bytes // PART_BYTES
        del self._buffer[:PART_BYTES]
        self.num_bytes += len(part)
        self._keep_hold()
        self._files.storage.put(f"{self._folder}/{number}", part)

    def _keep_hold(self) -> None:
        now = time.time()
        if self._hold and self._hold.until <= now:  # The sweep may have taken the earlier parts.
            raise RequestError("body_timeout", f"{PART_BYTES} bytes took too long to arrive")
        if not self._hold or self.num_bytes > self._hold.num_bytes:
            self.reserve(self.num_bytes, _RESERVE_AHEAD_BYTES)
        elif self._hold.until - now < WRITER_SECONDS * 2 / 3:
            self._hold = self._hold._replace(until=int(now) + WRITER_SECONDS)
            self._files.add_hold(self._tenant, self._hold)


class _PartReader(io.RawIOBase):
    def __init__(self, files: Files, tenant: str | None, id: str, num_bytes: int) -> None:
        self._files, self._tenant, self._id, self._num_bytes = files, tenant, id, num_bytes
        self._position, self._number, self._part = 0, -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._num_bytes)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._num_bytes:
            return 0
        number, start = divmod(self._position, PART_BYTES)
        if number != self._number:
            self._number, self._part = number, self._files.part(self._tenant, self._id, number)
        if not (data := self._part[start : start + len(buffer)]):
            raise MissingContentError(f"part {number} of {self._id} is cut short")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
