"""The output file, which is also the record of what is done. Every later release must resume it."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tailrace.batch.manifest import earlier_run, has_manifest, new_run
from tailrace.errors import TailraceError
from tailrace.messages import Failure

_OTHER_FORMATS = re.compile(
    r"\.(json|[ct]sv|tab|parquet|pq|arrow|feather|ipc|avro|orc|xls[xmb]?|ods|xml|html?|ya?ml|toml|md|pdf|docx?"
    r"|np[yz]|pt|pth|safetensors|pkl|pickle|h5|hdf5|msgpack|db|duckdb|sqlite3?|sql"
    r"|gz|bz2|xz|zstd?|lz4|br|zip|7z|tar|tgz)",
    re.IGNORECASE,
)


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Any


class OutputRow(msgspec.Struct):
    """OpenAI's batch output. `error` is set exactly when the row failed."""

    id: str
    custom_id: str | None
    response: Response | None
    error: Failure | None


def check_output_name(path: Path) -> None:
    """An output that has been begun is resumed under whatever name it has."""
    if _OTHER_FORMATS.fullmatch(path.suffix) and not (path.exists() and has_manifest(path)):
        name = path.with_name(path.stem.removesuffix(".jsonl") + ".jsonl")
        raise TailraceError(
            f"{path} is named as {path.suffix}, but a batch writes JSON Lines: name it {name}"
        )


def row_id(run: str, line: int) -> str:
    """The `id` of an output row. Its requests add `.lora` for an adapter, and after the first `.1`, `.2`."""
    return f"batch_req_{run}_{line}"


def line_of(request_id: str) -> int:
    return int(request_id.rpartition("_")[2].partition(".")[0])


class OutputFile:
    """Holds the file's lock until it is closed or the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = ""
        self._is_new = not path.exists()
        if not self._is_new and not stat.S_ISREG(path.stat().st_mode):
            raise TailraceError(f"{path} is not a plain file, which a batch needs in order to resume")
        self._file: BinaryIO = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise TailraceError(
                f"another batch is writing {path}: let it end, or name another output"
            ) from None

    def close(self) -> None:
        self._file.close()

    def begin(self, input_sha256: str, options: dict[str, Any]) -> None:
        """Take up the run that the manifest names, or start one. Raises if the rows are of another batch."""
        if not self._is_new:
            try:
                self.run = earlier_run(self.path, input_sha256, options)
                return
            except TailraceError:
                if os.fstat(self._file.fileno()).st_size:
                    raise
        self.run = new_run(self.path, input_sha256, options)

    def written_rows(self) -> Iterator[tuple[int, int, OutputRow]]:
        """Each row's line here, its line in the input, and the row. A half-written last one is cut off."""
        own_id = re.compile(rf"batch_req_{self.run}_([0-9]{{1,15}})")
        decoder = msgspec.json.Decoder(OutputRow)
        self._file.seek(0)
        start, data = 0, b"\n"
        for number, data in enumerate(self._file, 1):
            if text := data.removeprefix(b"\xef\xbb\xbf").strip():
                try:
                    row = decoder.decode(text)
                except (ValueError, RecursionError, msgspec.DecodeError):
                    if data.endswith(b"\n") or not self._begins_a_row(text):
                        raise self.foreign_row(number, "is damaged") from None
                    self._file.truncate(start)
                    data = b"\n"
                    break
                if not (match := own_id.fullmatch(row.id)):
                    raise self.foreign_row(number, "is from another batch")
                yield number, int(match[1]), row
            start += len(data)
        if not data.endswith(b"\n"):
            self._file.write(b"\n")
        # A killed run may have written rows that are not yet on disk, and they are about to be freed.
        self._sync()

    def foreign_row(self, number: int, problem: str) -> TailraceError:
        return TailraceError(f"line {number} of {self.path} {problem}: delete that line, and run this again")

    def append(self, rows: Sequence[OutputRow]) -> None:
        """Returns once the rows are on disk."""
        if not os.fstat(self._file.fileno()).st_nlink:
            raise TailraceError(f"{self.path} was deleted or replaced while the batch was writing it")
        self._file.write(msgspec.json.Encoder().encode_lines(rows))
        self._sync()

    def _begins_a_row(self, text: bytes) -> bool:
        """After a power cut, the part that never reached the disk may read as zeros."""
        head = b'{"id":"batch_req_%s_' % self.run.encode()
        return head.startswith(text.partition(b"\0")[0][: len(head)])

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
