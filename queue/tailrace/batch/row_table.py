"""The input's rows and which of them are done, in a scratch database, so that memory stays flat.

Being a copy, it is also safe from changes to the input while the batch runs.
"""

import sqlite3
from collections.abc import Iterable, Iterator

import msgspec

from tailrace.batch.rows import Row, invalid
from tailrace.errors import RequestError
from tailrace.safe_text import excerpt

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -1024;
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, url TEXT, body BLOB, code TEXT, fault TEXT
);
CREATE TABLE done (line INTEGER PRIMARY KEY);
"""


class RowTable:
    def __init__(self) -> None:
        self.total = 0
        self.faulty = 0
        self.unit = "line"
        # With no name, SQLite uses a temporary file that it unlinks at once, so a kill leaves nothing.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def load(self, rows: Iterable[Row]) -> None:
        """An id belongs to the first sound row that has it. A later one becomes a fault with no id."""
        for row in rows:
            self.unit = row.unit
            try:
                self._insert(row)
            except sqlite3.IntegrityError:
                self._insert_repeat(row)

    def has(self, line: int, custom_id: str | None, *, failed: bool) -> bool:
        """An error row is matched by its line alone if either it or the input's row has no id."""
        found = self._database.execute("SELECT custom_id FROM rows WHERE line = ?", (line,)).fetchone()
        return found is not None and (found[0] == custom_id or (failed and None in (found[0], custom_id)))

    def mark_done(self, line: int) -> bool:
        """False if it was marked before."""
        return self._database.execute("INSERT OR IGNORE INTO done VALUES (?)", (line,)).rowcount == 1

    def is_done(self, line: int) -> bool:
        return self._database.execute("SELECT 1 FROM done WHERE line = ?", (line,)).fetchone() is not None

    def faults(self, limit: int) -> list[Row]:
        return list(self._select(f"fault IS NOT NULL ORDER BY line LIMIT {limit:d}"))

    def remaining(self) -> Iterator[Row]:
        return self._select("NOT EXISTS (SELECT 1 FROM done WHERE done.line = rows.line) ORDER BY line")

    def _insert_repeat(self, row: Row) -> None:
        query = "SELECT line, fault FROM rows WHERE custom_id = ?"
        first, fault = self._database.execute(query, (row.custom_id,)).fetchone()
        if fault and not row.fault:  # Such as a row that was cut short, and then written again.
            self._database.execute("UPDATE rows SET custom_id = NULL WHERE line = ?", (first,))
            self._insert(row)
        else:
            problem = f"the custom_id '{excerpt(row.custom_id or '')}' is already on {row.unit} {first}"
            self._insert(Row(row.line, fault=invalid(problem)))

    def _insert(self, row: Row) -> None:
        fault = (row.fault.code, row.fault.message) if row.fault else (None, None)
        values = row.line, row.custom_id, row.url, msgspec.json.encode(row.body), *fault
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        self.total += 1
        self.faulty += row.fault is not None

    def _select(self, condition: str) -> Iterator[Row]:
        cursor = self._database.execute(f"SELECT * FROM rows WHERE {condition}")
        for line, custom_id, url, body, code, fault in cursor:
            yield Row(line, custom_id, url, msgspec.json.decode(body), code and RequestError(code, fault))
