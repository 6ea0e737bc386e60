"""A batch's journal: its finished rows and its state, in entries that only one process at a time can add.

An entry is created under the next number, which fails if that number is taken. A process that takes a batch
over adds an entry before it reads the rows. The one that it replaces then fails at its next write, however
long it was paused and whatever Redis remembers, so no row is written twice.
"""

import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from msgspec.structs import replace

from tailrace.batch.output import OutputRow, line_of
from tailrace.gateway.batches.records import Batches, End, Job, State
from tailrace.storage.objects import StorageError, decode_record
from tailrace.wire.errors import TailraceError

_READ_AT_ONCE = 8


class FencedError(TailraceError):
    """Another process has taken the batch over, or has ended it."""


class _TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    thinking_tokens: int | None = None


class _Usage(msgspec.Struct):
    """The endpoints have several names for each count. Anthropic's `input_tokens` leaves out cached ones."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    completion_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None


class _Body(msgspec.Struct):
    usage: _Usage | None = None


class Journal:
    """An entry is a line with the `State` after it, and then a line for each of its rows."""

    def __init__(self, batches: Batches, job: Job) -> None:
        """Takes the batch over."""
        self._storage, self._job, self._folder = batches.storage, job, batches.folder(job.tenant, job.id)
        self._length = sum(1 for _ in self._storage.objects(f"{self._folder}/journal"))
        writer = secrets.token_hex(8)
        while True:
            self.state = State()
            if self._length:
                path, header = self._path(self._length - 1), self._read(self._length - 1).partition(b"\n")[0]
                self.state = decode_record(header, State, path)
            if self._try_to_add(replace(self.state, writer=writer)):
                break
            self._length += 1
        self.check_not_ended()

    def check_not_ended(self) -> None:
        """The journal of an ended batch is deleted, which frees its numbers, so they fence nobody."""
        if self._storage.get(f"{self._folder}/end"):
            raise FencedError("the batch has ended")

    def record(self, **changes: Any) -> None:
        self._add(replace(self.state, **changes))

    def end(self) -> bool:
        """Publish the last state. False if another process has published a different one."""
        state = replace(self.state, writer="")
        return self._storage.create(f"{self._folder}/end", End(job=self._job, state=state))

    def append(self, rows: Sequence[OutputRow]) -> None:
        state = replace(self.state)
        for row in rows:
            _count(state, row)
        self._add(state, msgspec.json.Encoder().encode_lines(rows))

    def lines(self) -> Iterator[bytes]:
        """The rows as JSON, in the order in which they were written."""
        with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
            for start in range(0, self._length, _READ_AT_ONCE):
                for entry in threads.map(self._read, range(start, min(start + _READ_AT_ONCE, self._length))):
                    yield from entry.split(b"\n")[1:-1]

    def written_rows(self) -> Iterator[tuple[int, int, OutputRow]]:
        for number, row in enumerate(map(msgspec.json.Decoder(OutputRow).decode, self.lines()), 1):
            yield number, line_of(row.id), row

    def bad_line(self, number: int, problem: str) -> TailraceError:
        return TailraceError(f"row {number} of the journal of {self._job.id} {problem}")

    def __len__(self) -> int:
        return self._length

    def _add(self, state: State, rows: bytes = b"") -> None:
        if not self._try_to_add(state, rows):
            raise FencedError("another process has taken the batch over")
        self._storage.put(f"{self._folder}/progress", replace(state, ended_at=None))

    def _try_to_add(self, state: State, rows: bytes = b"") -> bool:
        if was_added := self._storage.create(
            self._path(self._length), msgspec.json.encode(state) + b"\n" + rows
        ):
            self.state, self._length = state, self._length + 1
        return was_added

    def _read(self, number: int) -> bytes:
        if (entry := self._storage.get(self._path(number))) is None:
            self.check_not_ended()
            raise StorageError(f"{self._path(number)} is missing")
        return entry

    def _path(self, number: int) -> str:
        return f"{self._folder}/journal/{number}"


def _count(state: State, row: OutputRow) -> None:
    if row.error or not row.response:
        state.failed += 1
        return
    state.completed += 1
    usage = msgspec.json.decode(msgspec.json.encode(row.response.body), type=_Body).usage or _Usage()
    state.input_tokens += usage.prompt_tokens or usage.input_tokens + usage.cache_read_input_tokens
    state.cached_tokens += usage.cache_read_input_tokens
    state.output_tokens += usage.completion_tokens or usage.output_tokens
    if details := usage.prompt_tokens_details or usage.input_tokens_details:
        state.cached_tokens += details.cached_tokens or 0
    if details := usage.completion_tokens_details or usage.output_tokens_details:
        state.reasoning_tokens += details.reasoning_tokens or details.thinking_tokens or 0
