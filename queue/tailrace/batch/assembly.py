"""Joins a batch's parts, for `tailrace batch` and for `run_batch`."""

import asyncio
import dataclasses
import hashlib
import json
import os
import sqlite3
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from tailrace.batch.destination import Destination
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.rows import InputOptions
from tailrace.batch.inputs.sources import common_folder, find_sources
from tailrace.batch.jobs import Translator
from tailrace.batch.load import Loaded, load_sources
from tailrace.batch.output import OutputFile, line_of
from tailrace.batch.plan import Plan
from tailrace.batch.private_queue import remove_redis_data, run_worker, start_redis
from tailrace.batch.progress import Progress, note
from tailrace.batch.revision import RevisionPin
from tailrace.batch.runner import Runner
from tailrace.batch.submission import BatchQueue
from tailrace.media.fetcher import MediaFetcher
from tailrace.media.options import MediaOptions
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, end_tasks
from tailrace.wire.errors import RedisAccessError, TailraceError, require_tables_extra

_RECONNECT_SECONDS = 60.0
_DISCARD_SECONDS = 2.0
# The errors of rows that were cut off or too long advise these options, so a retry may change them.
_REMEDIES = ("max_tokens", "truncate")

# A watcher runs beside the batch, and raises in order to stop it.
Watcher = Callable[[], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """With `model`, a private Redis and worker take the place of `redis`."""

    reading: InputOptions
    schema: dict[str, Any] | None
    redis: str
    keys: QueueKeys
    model: str | None
    limit: int | None
    retry_failed: bool
    max_in_flight: int
    priority: int
    result_ttl: int
    media: MediaOptions

    def __post_init__(self) -> None:
        if self.model is not None and find_spec("torch") is None:
            raise ModuleNotFoundError("a model needs Tailrace's worker extra", name="torch")
        if self.media.allowed_media_domains:
            require_tables_extra("httpx2", "--allowed-media-domains")
            MediaFetcher(self.media)  # A mistake in the list stops the batch before it has begun.

    def run_files(self, inputs: Sequence[str], output: str) -> Progress:
        with storage_errors(output), ExitStack() as stack:
            destination = Destination(output)
            sources = find_sources(inputs, self.reading.format, destination.owns, note)
            output_exists = destination.prepare()
            table = None
            if destination.is_table:
                from tailrace.batch.tables.output_table import OutputTable

                table = stack.enter_context(closing(OutputTable(destination.format)))
            reader = TableReader(self.reading, note, table.keep if table else None, uses_ids=table is None)
            plan = stack.enter_context(closing(Plan()))
            loaded = load_sources(plan, sources, reader, self.limit)
            journal = stack.enter_context(closing(OutputFile(destination.journal, destination.start_over)))
            self.begin(journal, loaded, output_was_deleted=not output_exists)
            progress = self.run(plan, journal, common_folder(sources))
            if not destination.is_journal:
                with destination.writing() as file:
                    if table:
                        table.write(file, journal, plan.num_rows, reader, self.schema)
                    else:
                        file.writelines(msgspec.json.encode(row) + b"\n" for row in journal.in_input_order())
                journal.mark_exported()
                note(f"wrote {destination.place}; its journal is {destination.journal}")
        if progress.failed:
            note("to run the failed rows again, add --retry-failed")
        return progress

    def begin(self, journal: OutputFile, loaded: Loaded, *, output_was_deleted: bool = False) -> None:
        """Unset options are left out, so that one added later does not stop an earlier batch resuming."""
        options = dataclasses.asdict(self.reading) | {"model": self.model}
        if self.schema is not None:  # The file may move, but what it says may not change.
            options["json_schema"] = "sha256:" + hashlib.sha256(json.dumps(self.schema).encode()).hexdigest()
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        journal.begin(loaded.sha256, given, output_was_deleted, _REMEDIES if self.retry_failed else ())
        journal.last_line = loaded.last_line

    def run(
        self,
        plan: Plan,
        journal: OutputFile,
        image_folder: Path,
        watchers: Sequence[Watcher] = (),
        can_resume: bool = True,
    ) -> Progress:
        """Returns once the journal has every row. If it cannot be resumed, an interrupt cancels the rest."""
        with ExitStack() as stack:
            url, is_private = self.redis, self.model is not None
            progress = None if self.retry_failed else plan.resume(journal)
            stack.callback(
                lambda: remove_redis_data(journal.path) if progress and progress.is_complete else None
            )
            if is_private and not (progress and progress.is_complete):
                url = stack.push(start_redis(journal.path, journal.run)).url
            if progress is None:
                asyncio.run(self._forget_failures(url, journal))
                progress = plan.resume(journal)
            if self.model is not None and not progress.is_complete:
                watchers = [*watchers, stack.enter_context(run_worker(url, self.keys, self.model))]
                note(f"starting a worker with {self.model}")

            stack.callback(progress.stop, can_resume)
            progress.start(expects_worker=is_private)
            # A shared Redis may hold what a killed run did not free, even when every row is written.
            if not (is_private and progress.is_complete):
                runner = self._runner(url, plan, journal, progress, image_folder)
                asyncio.run(_run(runner, watchers, discards=not (can_resume or is_private)))
        return progress

    def _queue(self, url: str, run: str) -> BatchQueue:
        return BatchQueue(Link(url, self.keys, _RECONNECT_SECONDS), run, self.result_ttl)

    def _runner(self, url: str, plan: Plan, journal: OutputFile, progress: Progress, folder: Path) -> Runner:
        queue = self._queue(url, journal.run)
        translator = Translator(
            run=journal.run,
            options=self.reading,
            schema=self.schema,
            image_folder=folder,
            media=MediaFetcher(self.media),
            priority=self.priority,
            unit=plan.unit,
            entry_fields=queue.entry_fields,
            note_once=progress.note_once,
        )
        # A shared queue's first worker may be started only for a backlog, so is never waited for.
        waits = self.model is not None and bool(os.environ.get("TAILRACE_LORA"))
        pin = RevisionPin(
            journal.revision,
            journal.save_revision,
            lambda revision: note(f"the alias has moved: later rows are answered by {revision}"),
        )
        return Runner(plan, journal, queue, translator, progress, self.max_in_flight, waits, pin)

    async def _forget_failures(self, url: str, journal: OutputFile) -> None:
        """A killed run may have left a failure in Redis too. That goes first, or it would come back."""
        async with aclosing(self._queue(url, journal.run)) as queue:
            ids = await queue.unfreed_ids()
            unfreed = set(map(line_of, ids))
            failed = {line for _, line, row in journal.written_rows() if row.error and line in unfreed}
            await queue.free([id for id in ids if line_of(id) in failed])
        if count := journal.drop_failed():
            note(f"running {count:,} failed rows again")


@contextmanager
def storage_errors(output: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TailraceError(f"cannot use {error.filename or output}: {error.strerror or error}") from None
    except sqlite3.Error as error:
        raise TailraceError(f"cannot copy the input to the temporary folder (TMPDIR): {error}") from None


async def _run(runner: Runner, watchers: Sequence[Watcher], discards: bool) -> None:
    tasks = [asyncio.ensure_future(work()) for work in (runner.run, *watchers)]
    async with aclosing(runner.queue):
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            await end_tasks(*tasks)
            if discards and not runner.progress.is_complete:
                with suppress(RedisAccessError, TimeoutError):
                    await asyncio.wait_for(runner.queue.discard(_DISCARD_SECONDS), 5 * _DISCARD_SECONDS)
