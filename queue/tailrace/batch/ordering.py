"""The order in which a batch's rows run, worked out in the plan's database.

1. Sorting by `Profile.key` makes neighbours of rows that begin alike, and of identical rows.
2. That list is cut into *groups*. A group's rows are sent together and with one affinity, so that one worker
   computes their common prefix once.
3. A group has the *length class* of its longest row. The classes are mixed, and the longer end sooner.
"""

import heapq
import sqlite3
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from tailrace.batch.profile import BLOCK_TOKENS, ENTRY_BYTES, common_tokens
from tailrace.client.affinity import PREFIX_TOKENS, affinity_of

# A group may end once its work is this many times the prefix that the next group will compute again.
_WORK_PER_PREFIX = 32
# A group with more than this share of the batch's work is spread over the workers.
_MAX_SHARE = 0.25
# In the time of one decode step, a worker prefills about this many tokens.
_PROMPT_TOKENS_PER_STEP = 64
# A worker looks for its own requests among the first 32 for each worker, which then hold two turns of each.
_ROWS_PER_TURN = 16
_INSERTED_AT_ONCE = 4096

# These tables have a file of their own, so that an interrupted write cannot damage the rows.
_SCHEMA = """
PRAGMA temp.journal_mode = OFF;
CREATE TEMP TABLE groups (length_class INT, first INT, size INT, prefix_tokens INT, work INT);
CREATE TEMP TABLE members (first INT, line INT, steps INT);
CREATE TEMP TABLE repeats (original INT, line INT);
"""
_INDEXES = """
CREATE INDEX groups_in_order ON groups (length_class, first, size, prefix_tokens, work);
CREATE INDEX members_by_group ON members (first, line, steps);
CREATE INDEX repeats_by_original ON repeats (original, line);
"""
_SORTED = """
SELECT line, key, digest, prompt_tokens, coalesce(max_tokens, ?) FROM rows
WHERE code IS NULL AND line NOT IN done ORDER BY key, digest, line
"""
# A branch is the rows of a group that go on alike past its common prefix. It starts as its longest row asks.
_MEMBERS = """
SELECT line, branch, count(*) OVER same > 1 AND length(branch) = :width
FROM (SELECT line, key, steps, substr(key, 1, :width) AS branch FROM members JOIN rows USING (line)
      WHERE first = :first)
WINDOW same AS (PARTITION BY branch) ORDER BY max(steps) OVER same DESC, key, steps DESC, line
"""


class Placement(NamedTuple):
    line: int
    affinity: str | None = None


@dataclass(slots=True)
class _Group:
    first: int  # The line of its first row in the sorted list names the group.
    prefix_tokens: int
    size: int = 0
    work: int = 0  # the tokens to compute, with each prefix counted once
    steps: int = 0  # of its longest row


class Ordering:
    """`arrange` comes first. The rows that repeat another are left out of the order."""

    def __init__(self, database: sqlite3.Connection, run: str) -> None:
        self._database, self._run = database, run
        self._rows_by_class: Counter[int] = Counter()
        self._work = self._steps = 0
        self._has_repeats = False

    def arrange(self, started: Collection[int], default_max_tokens: int) -> None:
        """The lines in `started` are in Redis already. They get no place, and repeat no other row."""
        self._database.executescript(_SCHEMA)
        inserts: dict[str, list[tuple[int, ...]]] = {"groups": [], "members": [], "repeats": []}
        with closing(self._database.execute(_SORTED, (default_max_tokens,))) as rows:
            for table, values in self._cut(rows, started):
                inserts[table].append(values)
                if len(inserts[table]) == _INSERTED_AT_ONCE:
                    self._insert(table, inserts[table])
        for table, waiting in inserts.items():
            self._insert(table, waiting)
        self._database.executescript(_INDEXES)

    def placements(self, concurrency: int, num_workers: Callable[[], int]) -> Iterator[Placement]:
        """Large groups take turns, one for each worker, so that every worker finds its own near the front."""
        groups = heapq.merge(*(self._class_in_order(c, concurrency) for c in self._rows_by_class))
        turns: deque[Iterator[Placement]] = deque()
        for _, group in groups:
            if group.size == 1:
                yield Placement(group.first)
                continue
            turns.appendleft(self._members(group))
            while len(turns) >= max(1, num_workers()):
                yield from _take_turn(turns)
        while turns:
            yield from _take_turn(turns)

    def repeats_of(self, line: int) -> Iterator[int]:
        """The lines of the later rows that are identical to this one."""
        if self._has_repeats:
            query = "SELECT line FROM repeats WHERE original = ? ORDER BY line"
            for (repeat,) in self._database.execute(query, (line,)):
                yield repeat

    def _cut(self, rows: sqlite3.Cursor, started: Collection[int]) -> Iterator[tuple[str, tuple[int, ...]]]:
        """What to insert into which table. Only a group of several rows lists its members."""
        group, original, last_digest, last_key = None, 0, None, b""
        for line, key, digest, prompt_tokens, max_tokens in rows:
            if is_repeat := digest == last_digest and line not in started:
                self._has_repeats = True
                yield "repeats", (original, line)
            else:
                original, last_digest = line, digest
            if original in started:
                continue
            shared, last_key = prompt_tokens if is_repeat else common_tokens(key, last_key), key
            if group and (is_repeat or group.work <= _WORK_PER_PREFIX * shared):
                if group.size == 1:
                    yield "members", (group.first, group.first, group.steps)
                group.prefix_tokens = min(group.prefix_tokens, shared)
            else:
                if group:
                    yield self._ended(group)
                group, shared = _Group(line, prompt_tokens), 0
            steps = 1 + max_tokens + prompt_tokens // _PROMPT_TOKENS_PER_STEP
            if group.size and not is_repeat:
                yield "members", (group.first, line, steps)
            group.size += 1  # A repeat counts too, since it runs if it samples.
            group.work += 1 + prompt_tokens - shared + max_tokens
            group.steps = max(group.steps, steps)
            self._steps += steps
        if group:
            yield self._ended(group)

    def _ended(self, group: _Group) -> tuple[str, tuple[int, ...]]:
        length_class = group.steps.bit_length()
        self._rows_by_class[length_class] += group.size
        self._work += group.work
        return "groups", (length_class, group.first, group.size, group.prefix_tokens, group.work)

    def _insert(self, table: str, rows: list[tuple[int, ...]]) -> None:
        if rows:
            self._database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)
            rows.clear()

    def _class_in_order(
        self, length_class: int, concurrency: int
    ) -> Iterator[tuple[tuple[float, int], _Group]]:
        """Each group after the share of the batch at which it starts. Within a class, the file's order holds.

        A class is spread evenly over the batch, but for a last part that is as long as one of its rows takes.
        """
        end = self._steps / (self._steps + 2**length_class * concurrency)
        query = "SELECT first, prefix_tokens, size, work FROM groups WHERE length_class = ? ORDER BY first"
        placed = 0
        for values in self._database.execute(query, (length_class,)):
            group = _Group(*values)
            yield (end * placed / self._rows_by_class[length_class], -length_class), group
            placed += group.size

    def _members(self, group: _Group) -> Iterator[Placement]:
        """Of a group that is spread, as under a common system prompt, only each branch stays together."""
        is_spread = group.work > _MAX_SHARE * self._work or group.prefix_tokens < PREFIX_TOKENS
        own = None if is_spread else self._affinity(group.first)
        width = (group.prefix_tokens + PREFIX_TOKENS) // BLOCK_TOKENS * ENTRY_BYTES
        for line, branch, is_shared in self._database.execute(
            _MEMBERS, {"first": group.first, "width": width}
        ):
            yield Placement(line, own or (self._affinity(branch) if is_shared else None))

    def _affinity(self, name: object) -> str:
        """With this prefix, busy workers leave a request to its home however long it has waited."""
        return f"group:{affinity_of(self._run, name)}"


def _take_turn(turns: deque[Iterator[Placement]]) -> list[Placement]:
    members = turns.popleft()
    taken = list(islice(members, _ROWS_PER_TURN))
    if len(taken) == _ROWS_PER_TURN:
        turns.append(members)
    return taken
