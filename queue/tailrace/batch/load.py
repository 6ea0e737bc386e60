"""Read a batch's input into its plan."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedReader
from itertools import islice
from typing import BinaryIO, NamedTuple, cast

from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.files import file_rows, with_ids
from tailrace.batch.inputs.rows import Row
from tailrace.batch.inputs.sources import Source
from tailrace.batch.plan import Plan
from tailrace.batch.progress import note
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError

_ERRORS_SHOWN = 5


class Loaded(NamedTuple):
    """`sha256` is of the whole input. `last_line` is set if a limit may have left later rows out."""

    sha256: str
    last_line: int | None


def load_sources(plan: Plan, sources: Sequence[Source], reader: TableReader, limit: int | None) -> Loaded:
    """The digest is of the files' bytes, since a later release might read their rows differently."""
    digests: list[str] = []

    def add_digest(source: Source, file: BinaryIO) -> None:
        digest = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
        if partitions := source.partitions:
            digest = _sha256(digest + json.dumps(partitions))
        digests.append(digest)

    def rows() -> Iterator[Row]:
        position = 0
        for source in sources:
            with source.open() as file:
                add_digest(source, file)
                try:
                    for row in file_rows(file, source.name, reader, source.partitions):
                        position += 1
                        yield row if len(sources) == 1 else _renumbered(row, position, source)
                except TailraceError as error:
                    raise TailraceError(f"{source.place}: {error}") from None

    name = str(sources[0].place) if len(sources) == 1 else "the input"
    last_line = load_rows(plan, rows(), name, reader, limit)
    for source in sources[len(digests) :]:
        with source.open() as file:
            add_digest(source, file)
    return Loaded(digests[0] if len(digests) == 1 else _sha256(" ".join(digests)), last_line)


def load_rows(
    plan: Plan, rows: Iterable[Row], name: str, reader: TableReader, limit: int | None
) -> int | None:
    """Returns the line of the last row, if `limit` stopped the reading there."""
    last_line = None

    def limited() -> Iterator[Row]:
        nonlocal last_line
        for position, row in enumerate(islice(rows, limit), 1):
            last_line = row.line if position == limit else None
            yield row

    plan.add_rows(with_ids(rows if limit is None else limited()))
    errors = plan.first_errors(_ERRORS_SHOWN)
    if plan.num_invalid == plan.num_rows:
        raise TailraceError("; ".join([f"{name} has no requests", *errors[:1]]))
    if reader.template and (fields := reader.template.unseen_fields):
        problem = f"--template names the field '{excerpt(fields[0])}', which no row"
        if last_line is None:
            raise TailraceError(f"{problem} of {name} has")
        note(f"{problem} so far has")
    for message in errors:
        note(f"{name}, {message}")
    if plan.num_invalid > len(errors):
        note(f"{plan.num_invalid - len(errors):,} more rows cannot be read; each gets an error row")
    return last_line


def _renumbered(row: Row, position: int, source: Source) -> Row:
    """The rows of several files are numbered throughout, so an error also says where its row is."""
    place = row.error and f"{source.place}, {row.unit} {row.line}"
    error = row.error and RequestError(row.error.code, f"{place}: {row.error.message}")
    return Row(position, row.custom_id, row.url, row.body, error, "row")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
