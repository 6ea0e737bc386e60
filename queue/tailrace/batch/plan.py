"""The rows of a batch, which of them are done, and the order in which the rest run.

They are kept in a scratch database, so that memory stays flat and the input may change while the batch runs.
"""

import asyncio
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from operator import length_hint
from typing import Any

import msgspec

from tailrace.batch.inputs.rows import Row, invalid
from tailrace.batch.ordering import Ordering
from tailrace.batch.output import Output
from tailrace.batch.profile import profile_of
from tailrace.batch.progress import Progress
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -1024;
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, digest BLOB, key BLOB, prompt_tokens INTEGER, max_tokens INTEGER,
    custom_id TEXT UNIQUE, url TEXT, code TEXT, message TEXT, body BLOB
);
CREATE TABLE done (line INTEGER PRIMARY KEY);
"""
_SELECT_ROWS = "SELECT line, custom_id, url, body, code, message FROM rows"
_INSERT = "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_CHUNK_ROWS, _CHUNK_BYTES = 256, 2**20
_INSTRUCTIONS_BETWEEN_CHECKS = 100_000


class Plan:
    """Any thread may use a plan, but only one at a time."""

    def __init__(self) -> None:
        self.num_rows = self.num_invalid = 0
        self.unit = "line"
        # With no name, SQLite uses a temporary file that it unlinks at once, so a kill leaves nothing.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add_rows(self, rows: Iterable[Row]) -> None:
        """Rows are taken in chunks, since one step over many rows is faster than all steps for each."""
        chunk: list[tuple[Row, bytes]] = []
        size = 0
        for row in rows:
            chunk.append((row, body := msgspec.json.encode(row.body)))
            size += len(body) + len(row.custom_id or "")
            if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
                self._add(chunk)
                chunk, size = [], 0
        self._add(chunk)

    def first_errors(self, count: int) -> list[str]:
        """The messages of the first rows that cannot be read."""
        query = "SELECT line, message FROM rows WHERE code IS NOT NULL ORDER BY line LIMIT ?"
        return [f"{self.unit} {line}: {message}" for line, message in self._database.execute(query, (count,))]

    def resume(self, output: Output) -> Progress:
        """Mark the rows that earlier runs wrote as done, and return their count."""
        progress, execute = Progress(self.num_rows), self._database.execute
        for output_line, line, row in output.written_rows():
            ids = execute("SELECT custom_id FROM rows WHERE line = ?", (line,)).fetchone()
            # An error row is matched by its line alone if either it or the input's row has no id.
            if not ids or not (row.custom_id in ids or (row.error and None in (row.custom_id, *ids))):
                raise output.bad_line(output_line, "matches no row of the input")
            if not execute("INSERT OR IGNORE INTO done VALUES (?)", (line,)).rowcount:
                raise output.bad_line(output_line, "repeats an earlier one")
            progress.count(row)
        return progress

    def is_done(self, line: int) -> bool:
        """Whether an earlier run wrote this row."""
        return self._database.execute("SELECT 1 FROM done WHERE line = ?", (line,)).fetchone() is not None

    def remaining_invalid(self) -> Iterator[Row]:
        query = f"{_SELECT_ROWS} WHERE code IS NOT NULL AND line NOT IN done ORDER BY line"
        return map(_as_row, self._database.execute(query) if self.num_invalid else ())

    def is_pending(self, line: int) -> bool:
        """Whether this is a valid row that no earlier run wrote."""
        query = "SELECT 1 FROM rows WHERE line = ? AND code IS NULL AND line NOT IN done"
        return self._database.execute(query, (line,)).fetchone() is not None

    def row(self, line: int) -> Row:
        return _as_row(self._database.execute(f"{_SELECT_ROWS} WHERE line = ?", (line,)).fetchone())

    def custom_id(self, line: int) -> str | None:
        query = "SELECT custom_id FROM rows WHERE line = ?"
        custom_id: str | None = self._database.execute(query, (line,)).fetchone()[0]
        return custom_id

    async def arrange(self, run: str, started: Collection[int], default_max_tokens: int) -> Ordering:
        """Order the pending rows, in a thread. Cancelling waits for that thread to stop."""
        ordering, stop = Ordering(self._database, run), threading.Event()
        self._database.set_progress_handler(stop.is_set, _INSTRUCTIONS_BETWEEN_CHECKS)
        work = asyncio.get_running_loop().run_in_executor(None, ordering.arrange, started, default_max_tokens)
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            stop.set()
            while not work.done():
                with suppress(asyncio.CancelledError, sqlite3.Error):
                    await asyncio.shield(work)
            raise
        finally:
            self._database.set_progress_handler(None, 0)
        return ordering

    def _add(self, chunk: list[tuple[Row, bytes]]) -> None:
        values = iter([_as_values(row, body) for row, body in chunk])
        while True:
            try:
                self._database.executemany(_INSERT, values)
                break
            except sqlite3.IntegrityError:  # SQLite has inserted every row before the last that it took.
                self._add_with_taken_id(*chunk[-length_hint(values) - 1])
        self.num_rows += len(chunk)
        self.num_invalid += sum(row.error is not None for row, _ in chunk)
        self.unit = chunk[-1][0].unit if chunk else self.unit

    def _add_with_taken_id(self, row: Row, body: bytes) -> None:
        """A `custom_id` belongs to the first valid row that has it. A later row becomes an error."""
        query = "SELECT line, code FROM rows WHERE custom_id = ?"
        first, first_error = self._database.execute(query, (row.custom_id,)).fetchone()
        if first_error and not row.error:  # The first may have been cut short, and then written again.
            self._database.execute("UPDATE rows SET custom_id = NULL WHERE line = ?", (first,))
        else:
            problem = f"the custom_id '{excerpt(row.custom_id or '')}' is already on {row.unit} {first}"
            self.num_invalid += row.error is None
            row, body = Row(row.line, error=invalid(problem)), b"null"
        self._database.execute(_INSERT, _as_values(row, body))


def _as_values(row: Row, body: bytes) -> tuple[Any, ...]:
    error = (row.error.code, row.error.message) if row.error else (None, None)
    digest = blake2b(f"{row.url} ".encode(errors="replace") + body, digest_size=16).digest()
    return row.line, digest, *profile_of(row, len(body)), row.custom_id, row.url, *error, body


def _as_row(values: tuple[Any, ...]) -> Row:
    line, custom_id, url, body, code, message = values
    return Row(line, custom_id, url, msgspec.json.decode(body), code and RequestError(code, message))
