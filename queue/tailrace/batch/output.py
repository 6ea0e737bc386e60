"""A batch's rows in JSON Lines, which are the record of what is done, and the manifest beside them.

Both are stored formats with the manifest's one version: every later release must resume them.
"""

import fcntl
import os
import re
import secrets
import shutil
import sqlite3
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from tailrace.batch.revision import Revision
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Failure

_VERSION = 1
_BOM = b"\xef\xbb\xbf"
START_OVER = "to start over, delete the output or name another"
# A resumed batch may add these options, like any `--header-line`, since they confirm how it was read.
_CONFIRMATIONS = [("quoting", "csv"), ("encoding", "utf-16-le"), ("encoding", "utf-16-be")]


class _Versioned(msgspec.Struct):
    v: int


class _Manifest(_Versioned, omit_defaults=True):
    """`run` is random, and part of every request's id. `options` has only those that were set.

    `is_exported` says that a table or another output was written from the rows, and none has changed since.
    """

    run: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
    input_sha256: str
    options: dict[str, Any]
    revision: Revision | None = None
    is_exported: bool = False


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


class _Written(NamedTuple):
    """`number` is the row's line in the output and `line` in the input. Its `data` begins at byte `start`."""

    number: int
    line: int
    row: OutputRow
    start: int
    data: bytes


class Output(Protocol):
    """Where a batch keeps its finished rows, which are also the record of what is done."""

    def written_rows(self) -> Iterator[tuple[int, int, OutputRow]]:
        """Each row after its lines in the output and in the input."""

    def bad_line(self, number: int, problem: str) -> TailraceError: ...

    def append(self, rows: Sequence[OutputRow]) -> None:
        """Returns once the rows would survive a power cut."""


def row_id(run: str, line: int) -> str:
    """The `id` of an output row. Its requests' ids add `.lora` for an adapter, and then `.1`, `.2`, ..."""
    return f"batch_req_{run}_{line}"


def line_of(request_id: str) -> int:
    return int(request_id.rpartition("_")[2].partition(".")[0])


class OutputFile:
    """Holds the file's lock until it is closed or the process dies.

    Rows after the input's line `last_line` stay in the file, but are neither read nor dropped.
    """

    def __init__(self, path: Path, start_over: str = START_OVER) -> None:
        self.path, self._start_over = path, start_over
        self.run = ""
        self.last_line: int | None = None
        self._has_answers = self._has_later_rows = False
        self._is_new = not path.exists()
        if not self._is_new and not stat.S_ISREG(path.stat().st_mode):
            raise TailraceError(f"{path} is not a plain file, which a batch needs in order to resume")
        self._file: BinaryIO = path.open("a+b")
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(self._file.fileno()).st_nlink:  # Otherwise its last holder has just replaced it.
                return
        self._file.close()
        raise TailraceError(f"another batch is writing {path}: let it end, or name another output")

    def close(self) -> None:
        self._file.close()

    def begin(
        self,
        input_sha256: str,
        options: dict[str, Any],
        output_was_deleted: bool = False,
        may_change: Collection[str] = (),
    ) -> None:
        """Resume the run that the manifest names, or start one. Raises if the rows are another batch's.

        Another batch's rows are given up if they were all exported, and that output has been deleted.
        The options named in `may_change` replace those that the run has had.
        """
        if not self._is_new:
            try:
                earlier = _read_manifest(self.path, self._start_over)
                kept = {name: value for name, value in earlier.options.items() if name not in may_change}
                kept |= {name: options[name] for name in may_change if name in options}
                self._manifest, self.run = replace(earlier, options=kept), earlier.run
                _check_same_batch(self.path, self._manifest, input_sha256, options, self._start_over)
                if self._manifest != earlier:
                    self._save(self._manifest)
                return
            except TailraceError:
                if os.fstat(self._file.fileno()).st_size:
                    if not (output_was_deleted and _read_manifest(self.path, self._start_over).is_exported):
                        raise
                    self._file.truncate(0)
                    self._sync()
        # The output is empty, so a manifest that a crash left damaged can be replaced.
        self.run = secrets.token_hex(12)
        self._save(_Manifest(_VERSION, self.run, input_sha256, options))

    @property
    def revision(self) -> Revision | None:
        """That of the answers, once `written_rows` has been read. With none, any model may go on."""
        return self._manifest.revision if self._has_answers else None

    def save_revision(self, revision: Revision) -> None:
        self._save(replace(self._manifest, revision=revision))

    def mark_exported(self) -> None:
        """Rows that a limit left out of the export must not be given up with it."""
        self._save(replace(self._manifest, is_exported=not self._has_later_rows))

    def written_rows(self) -> Iterator[tuple[int, int, OutputRow]]:
        """Each row after its lines in the output and in the input. A half-written last row is cut off."""
        return ((row.number, row.line, row.row) for row in self._scan() if self._is_within(row.line))

    def in_input_order(self) -> Iterator[OutputRow]:
        """SQLite sorts the rows' places on disk, so memory does not grow with their number."""
        decoder = msgspec.json.Decoder(OutputRow)
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE places (line INTEGER, start INTEGER, length INTEGER)")
            places = (
                (row.line, row.start, len(row.data)) for row in self._scan() if self._is_within(row.line)
            )
            database.executemany("INSERT INTO places VALUES (?, ?, ?)", places)
            for start, length in database.execute("SELECT start, length FROM places ORDER BY line"):
                yield decoder.decode(os.pread(self._file.fileno(), length, start).removeprefix(_BOM))

    def has_reasoning(self) -> bool:
        """Whether some response has that field. Inside a string, its quotes would be escaped."""
        self._file.seek(0)
        return any(map(re.compile(rb'"(reasoning|thinking)": ?"|"reasoning_text"').search, self._file))

    def drop_failed(self) -> int:
        """Returns how many rows were dropped. A crash leaves either all of them or none."""
        if not (count := sum(row.error is not None for _, _, row in self.written_rows())):
            return 0
        self._mark_changed()
        with ExitStack() as stack:
            with replacing(self.path) as file:
                # The new file is locked before it has the name, so no other batch can come in between.
                kept = stack.enter_context(open(file.name, "a+b"))
                fcntl.flock(kept, fcntl.LOCK_EX)
                file.writelines(
                    row.data for row in self._scan() if not (row.row.error and self._is_within(row.line))
                )
            stack.pop_all()
        self._file.close()
        self._file = kept
        return count

    def _is_within(self, line: int) -> bool:
        return self.last_line is None or line <= self.last_line

    def _scan(self) -> Iterator[_Written]:
        own_id = re.compile(rf"batch_req_{self.run}_([0-9]{{1,15}})")
        decoder = msgspec.json.Decoder(OutputRow)
        self._file.seek(0)
        start, data = 0, b"\n"
        for number, data in enumerate(self._file, 1):
            if text := data.removeprefix(_BOM).strip():
                try:
                    row = decoder.decode(text)
                except (ValueError, RecursionError, msgspec.DecodeError):
                    if data.endswith(b"\n") or not self._begins_a_row(text):
                        raise self.bad_line(number, "is damaged") from None
                    self._file.truncate(start)
                    data = b"\n"
                    break
                if not (match := own_id.fullmatch(row.id)):
                    raise self.bad_line(number, "is from another batch")
                self._has_answers |= row.error is None
                self._has_later_rows |= not self._is_within(line := int(match[1]))
                yield _Written(number, line, row, start, data)
            start += len(data)
        if not data.endswith(b"\n"):
            self._file.write(b"\n")
        # A killed run's last rows may not be on disk yet, and their results are about to be freed.
        self._sync()

    def bad_line(self, number: int, problem: str) -> TailraceError:
        return TailraceError(f"line {number} of {self.path} {problem}: delete that line, and run this again")

    def append(self, rows: Sequence[OutputRow]) -> None:
        """Returns once the rows are on disk."""
        if not os.fstat(self._file.fileno()).st_nlink:
            raise TailraceError(f"{self.path} was deleted or replaced while the batch was writing it")
        self._mark_changed()
        self._file.write(msgspec.json.Encoder().encode_lines(rows))
        self._sync()

    def _begins_a_row(self, text: bytes) -> bool:
        """After a power cut, the part that never reached the disk may read as zeros."""
        head = b'{"id":"batch_req_%s_' % self.run.encode()
        return head.startswith(text.partition(b"\0")[0][: len(head)])

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def _mark_changed(self) -> None:
        if self._manifest.is_exported:
            self._save(replace(self._manifest, is_exported=False))

    def _save(self, manifest: _Manifest) -> None:
        with replacing(manifest_path(self.path)) as file:
            file.write(msgspec.json.encode(manifest) + b"\n")
        self._manifest = manifest


def manifest_path(output: Path) -> Path:
    return Path(f"{output}.resume")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, whole and durably, if the block ends without an error.

    Its name is fixed, so the next run reuses what a kill leaves. Call this only with the output's lock.
    """
    path = path.resolve()
    new = path.with_name(f".{path.name}.new")
    new.unlink(missing_ok=True)
    try:
        with new.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, new)
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _check_same_batch(
    output: Path, manifest: _Manifest, input_sha256: str, options: dict[str, Any], start_over: str
) -> None:
    """Raises unless `output` was begun with this input and these options."""
    if manifest.input_sha256 != input_sha256:
        raise TailraceError(f"the input has changed since {output} was begun: {start_over}")
    for name in sorted(manifest.options.keys() | options.keys()):
        earlier, given = manifest.options.get(name), options.get(name)
        confirms = earlier is None and (name == "header_line" or (name, given) in _CONFIRMATIONS)
        if earlier != given and not confirms:
            flag = "--" + excerpt(name).replace("_", "-")
            value = "" if earlier is True else f" {excerpt(repr(earlier), 200)}"
            began = f"without {flag}" if earlier is None else f"with {flag}{value}"
            raise TailraceError(f"{output} was begun {began}: do the same, or {start_over}")


def _read_manifest(output: Path, start_over: str) -> _Manifest:
    path = manifest_path(output)
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).v) > _VERSION:
            raise TailraceError(f"{path} has version {version}: resume it with a newer Tailrace")
        return msgspec.json.decode(data, type=_Manifest)
    except FileNotFoundError:
        raise TailraceError(f"{output} exists, but without {path.name}: {start_over}") from None
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise TailraceError(f"{path} is damaged: {start_over}") from None
