"""`run_batch`: a pandas, Polars or Arrow table in, and the same table with the answers out."""

import asyncio
import contextvars
import hashlib
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tailrace.batch.assembly import Batch, storage_errors
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.rows import InputOptions, Row
from tailrace.batch.load import Loaded, load_rows
from tailrace.batch.output import OutputFile
from tailrace.batch.plan import Plan
from tailrace.batch.progress import note
from tailrace.batch.structured_outputs import as_schema, read_schema
from tailrace.media.options import DEFAULT_MEDIA_OPTIONS, MediaOptions
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, DEFAULT_QUEUE, QueueKeys
from tailrace.redis_io.url import DEFAULT_URL
from tailrace.wire.errors import TailraceError, check_option, require_tables_extra
from tailrace.wire.messages import StructuredOutputs
from tailrace.wire.token_scores import Aggregation

Table = TypeVar("Table")

_POLL_SECONDS = 0.1
_RESULT_TTL = 7 * 24 * 3600
_START_OVER = "to start over, delete it or name another journal"
_FLAG = re.compile(
    r"(?<!\S)--(column|template|image-column|system|raw|embed|dimensions|truncate|max-tokens|temperature|seed"
    r"|entities|aggregation-strategy|json-schema|model|limit|max-in-flight|priority"
    r"|allowed-media-domains|max-media-bytes|media-fetch-seconds)(?![\w-])"
)


def run_batch(
    table: Table,
    url: str | None = None,
    *,
    column: str | None = None,
    template: str | None = None,
    image_column: str | None = None,
    system: str | None = None,
    raw: bool = False,
    embed: bool = False,
    entities: bool = False,
    aggregation_strategy: Aggregation | None = None,
    dimensions: int | None = None,
    truncate: bool = False,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    json_schema: dict[str, Any] | type | str | os.PathLike[str] | None = None,
    model: str | None = None,
    queue: str = DEFAULT_QUEUE,
    namespace: str = DEFAULT_NAMESPACE,
    limit: int | None = None,
    journal: str | os.PathLike[str] | None = None,
    retry_failed: bool = False,
    max_in_flight: int = 1024,
    priority: int = 100,
    allowed_media_domains: str | Sequence[str] = (),
    max_media_bytes: int = DEFAULT_MEDIA_OPTIONS.max_media_bytes,
    media_fetch_seconds: float = DEFAULT_MEDIA_OPTIONS.media_fetch_seconds,
) -> Table:
    """Run each row of a pandas, Polars or Arrow table, and return a table of the same kind with the answers.

    The workers are those of the Redis at `url`, or a private one with `model`. The options are those of
    `tailrace batch`, and `json_schema` may also be a dict, a pydantic model or a msgspec struct. A row that
    fails has its cause in the column `error`. With `journal`, the path of a file, a call that was interrupted
    goes on when it is repeated.
    """
    require_tables_extra("pyarrow", "run_batch")
    if url is not None and model is not None:
        raise TailraceError("`model` starts a Redis of its own: give either it or `url`")
    if retry_failed and journal is None:
        raise TailraceError("`retry_failed` needs the `journal` of the earlier call")
    if (embed or entities) and json_schema is not None:
        raise TailraceError(
            f"`{'embed' if embed else 'entities'}` generates nothing: leave out `json_schema`"
        )
    try:
        check_option("limit", 1 if limit is None else limit, 1)
        check_option("max_in_flight", max_in_flight, 1)
        check_option("priority", priority, -(2**31), 2**31 - 1)
        reading = InputOptions(
            column=column,
            template=template,
            image_column=image_column,
            system=system,
            raw=raw,
            embed=embed,
            entities=entities,
            aggregation_strategy=aggregation_strategy,
            dimensions=dimensions,
            truncate=truncate,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
        )
        hosts = [allowed_media_domains] if isinstance(allowed_media_domains, str) else allowed_media_domains
        media = MediaOptions(
            allowed_media_domains=tuple(hosts),
            max_media_bytes=max_media_bytes,
            media_fetch_seconds=media_fetch_seconds,
        )
        with storage_errors(journal or "the temporary folder (TMPDIR)"):
            batch = Batch(
                reading=reading,
                schema=None if json_schema is None else _schema_of(json_schema),
                redis=url or DEFAULT_URL,
                keys=QueueKeys(namespace, queue),
                model=model,
                limit=limit,
                retry_failed=retry_failed,
                max_in_flight=max_in_flight,
                priority=priority,
                result_ttl=_RESULT_TTL,
                media=media,
            )
            answered: Table = _in_a_thread(lambda interrupted: _run(batch, table, journal, interrupted))
            return answered
    except TailraceError as error:
        if type(error) is TailraceError:  # Its message names the command's options, which are keywords here.
            error.args = (_FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", str(error)),)
        raise


def _schema_of(given: Any) -> dict[str, Any]:
    if isinstance(given, str | os.PathLike):
        return read_schema(Path(given))
    return as_schema(StructuredOutputs(json=given).json, "`json_schema`")


def _in_a_thread(work: Callable[[threading.Event], Any]) -> Any:
    """A notebook's thread already runs an event loop. An interrupt sets the event, and waits for `work`."""
    interrupted = threading.Event()
    with ThreadPoolExecutor(1, "tailrace-batch") as pool:
        try:
            # A notebook finds the cell that output belongs to in the context.
            return pool.submit(contextvars.copy_context().run, work, interrupted).result()
        finally:
            interrupted.set()


def _run(batch: Batch, table: Any, path: str | os.PathLike[str] | None, interrupted: threading.Event) -> Any:
    from tailrace.batch.tables.answers import AnswerColumns
    from tailrace.batch.tables.in_memory import frame_of

    frame, digest = frame_of(table), hashlib.sha256()
    reader = TableReader(batch.reading, note, uses_ids=False)
    try:
        reader.check(frame.names)
    except TailraceError as error:
        raise TailraceError(f"the table: {error}") from None
    if not len(table):
        return frame.with_columns(AnswerColumns(frame.names, reader, batch.schema, False).schema, [])

    def check_interrupt() -> None:
        if interrupted.is_set():
            raise TailraceError("the batch was interrupted")

    async def watch() -> None:
        while True:
            check_interrupt()
            await asyncio.sleep(_POLL_SECONDS)

    def digested(rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            check_interrupt()
            digest.update(msgspec.json.encode(row.body))
            yield row

    with ExitStack() as stack:
        plan = stack.enter_context(closing(Plan()))
        rows = digested(frame.rows(reader))
        last_line = load_rows(plan, rows, "the table", reader, batch.limit)
        if can_resume := path is not None:
            deque(rows, maxlen=0)  # The digest covers the rows after a limit too.
        path = path or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-")), "journal")
        journal = stack.enter_context(closing(OutputFile(Path(path), _START_OVER)))
        batch.begin(journal, Loaded(digest.hexdigest(), last_line))
        batch.run(plan, journal, Path.cwd().resolve(), [watch], can_resume)
        answers = AnswerColumns(frame.names, reader, batch.schema, journal.has_reasoning())
        return frame.with_columns(answers.schema, answers.batches(journal.in_input_order(), plan.num_rows))
