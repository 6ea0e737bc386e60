"""Ends a batch: writes its output and error files, with every row of the input once and in order."""

import sqlite3
import time
from collections.abc import Iterator

import msgspec

from tailrace.batch.inputs.rows import Row
from tailrace.batch.output import OutputRow, line_of, row_id
from tailrace.gateway.batches.journal import FencedError, Journal
from tailrace.gateway.batches.records import Job
from tailrace.storage.files import Files, FileWriter
from tailrace.wire.messages import Failure

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE inputs (line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE);
CREATE TABLE results (line INTEGER UNIQUE, has_failed INTEGER, json BLOB);
"""
_NOT_RUN = {
    "expired": Failure("batch_expired", "the request was not run before the completion window ended"),
    "cancelled": Failure("batch_cancelled", "the request was not run, because the batch was cancelled"),
    "failed": Failure("batch_failed", "the request was not run, because the batch failed"),
}


class _RowStart(msgspec.Struct):
    id: str
    error: Failure | None


class Results:
    """The rows are sorted in a temporary file, which SQLite unlinks at once."""

    def __init__(self, files: Files, job: Job, journal: Journal) -> None:
        self._files, self._job, self._journal = files, job, journal
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def expect(self, row: Row) -> int:
        """Note a row of the input. Returns the first line that has its `custom_id`."""
        execute = self._database.execute
        if execute("INSERT OR IGNORE INTO inputs VALUES (?, ?)", (row.line, row.custom_id)).rowcount:
            return row.line
        return int(execute("SELECT line FROM inputs WHERE custom_id = ?", (row.custom_id,)).fetchone()[0])

    def publish(self) -> None:
        """Each attempt writes files of its own, so that a paused one cannot spoil those of the next."""
        journal, state = self._journal, self._journal.state
        self._delete(state.output_file_id, state.error_file_id)
        ids = self._files.new_id(), self._files.new_id()
        journal.record(output_file_id=ids[0], error_file_id=ids[1])
        try:
            self._gather()
            completed, failed = self._write(ids[0], has_failed=False), self._write(ids[1], has_failed=True)
            journal.record(
                completed=completed,
                failed=failed,
                output_file_id=ids[0] if completed else None,
                error_file_id=ids[1] if failed else None,
                ended_at=int(time.time()),
            )
        except FencedError:
            self._delete(*ids)
            raise
        if not journal.end():
            self._delete(*ids)

    def _gather(self) -> None:
        execute, decode = self._database.execute, msgspec.json.Decoder(_RowStart).decode
        for json in self._journal.lines():
            row = decode(json)
            execute("INSERT INTO results VALUES (?, ?, ?)", (line_of(row.id), bool(row.error), json))
        # What was answered is kept even if the input has been lost.
        execute("INSERT OR IGNORE INTO inputs SELECT line, NULL FROM results")

    def _lines(self, has_failed: bool) -> Iterator[bytes]:
        state = self._journal.state
        if not state.in_progress_at:  # The input failed validation.
            return
        query = """
            SELECT line, custom_id, json FROM inputs LEFT JOIN results USING (line)
            WHERE coalesce(has_failed, 1) = ? ORDER BY line
        """
        for line, custom_id, json in self._database.execute(query, (has_failed,)):
            if json is None:
                failure = _NOT_RUN[str(state.outcome)]
                json = msgspec.json.encode(OutputRow(row_id(self._job.run, line), custom_id, None, failure))
            yield json

    def _write(self, id: str, has_failed: bool) -> int:
        """Returns the number of rows. With none, there is no file."""
        job, count = self._job, 0
        writer = FileWriter(self._files, job.tenant, id)
        for line in self._lines(has_failed):
            writer.write(line + b"\n")
            count += 1
        if count:
            filename = f"{job.id}_{'error' if has_failed else 'output'}.jsonl"
            writer.commit(filename, "batch_output", job.output_seconds)
        return count

    def _delete(self, *ids: str | None) -> None:
        for id in filter(None, ids):
            self._files.delete(self._job.tenant, id)
