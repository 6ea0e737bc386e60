"""The process that runs one batch for a gateway, with the runner of `tailrace batch`.

The runner and the journal block and compute, which the gateway's event loop must not. This process may be
killed at any moment. It exits with 0 if the batch has ended, been taken over, or given up its turn.
"""

import asyncio
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import structlog

from tailrace.api.call import Call, Json
from tailrace.batch.inputs.rows import InputOptions
from tailrace.batch.jobs import Translator
from tailrace.batch.output import OutputRow
from tailrace.batch.plan import Plan
from tailrace.batch.progress import Progress
from tailrace.batch.revision import ModelChangedError, RevisionPin
from tailrace.batch.runner import Runner
from tailrace.batch.submission import GROUP_SIZE, BatchQueue
from tailrace.gateway.batches.journal import FencedError, Journal
from tailrace.gateway.batches.messages import Allowance, Assignment
from tailrace.gateway.batches.records import BatchError, Batches, Job, Outcome
from tailrace.gateway.batches.results import Results
from tailrace.gateway.batches.validation import valid_rows
from tailrace.gateway.limits import limit_call
from tailrace.logs import configure_logs
from tailrace.media.fetcher import MediaFetcher
from tailrace.processes import die_with_parent
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, end_tasks
from tailrace.safe_text import where_raised
from tailrace.storage.files import Files, MissingContentError
from tailrace.storage.objects import StorageError, storage_at
from tailrace.wire.errors import RedisAccessError, TailraceError

log = structlog.get_logger()

_PRIORITY = 100
_RECONNECT_SECONDS = 60.0
_WATCH_SECONDS = 1.0
_DISCARD_SECONDS = 3.0
_MAX_PAUSE_SECONDS = 5.0
# A turn lasts at least this many times as long as it took to read the input and the journal.
_TURN_FACTOR = 10
# These say nothing about the batch, so a later turn may get past them.
_PASSING_ERRORS = (StorageError, RedisAccessError, OSError, MemoryError, sqlite3.OperationalError)


@dataclass(kw_only=True)
class _LimitedTranslator(Translator):
    """A row comes from a stranger, so it has the limits of a call to the gateway."""

    max_logprob_values: int

    def _parse_call(self, url: str, body: Json) -> Call:
        call = super()._parse_call(url, body)
        limit_call(call, self.max_logprob_values)
        return call


class _SilentProgress(Progress):
    """Standard error is the gateway's log, and the journal has the counts that callers see."""

    def show(self) -> None:
        pass

    def note_once(self, subject: str, message: str) -> None:
        pass


class _PacedJournal(Journal):
    """Each entry is an object to pay for and to read again, so a long batch lets slow rows gather."""

    max_in_flight = GROUP_SIZE
    _pause = 0.0

    def append(self, rows: Sequence[OutputRow]) -> None:
        super().append(rows)
        is_few = len(rows) < min(GROUP_SIZE / 2, self.max_in_flight / 8)
        self._pause = min(2 * self._pause + 0.01, len(self) / 100, _MAX_PAUSE_SECONDS) if is_few else 0.0
        time.sleep(self._pause)


class _Turn:
    def __init__(self, assignment: Assignment, allowance: Allowance, batches: Batches, job: Job) -> None:
        self.allowance = allowance
        self._assignment, self._batches, self._job = assignment, batches, job
        self._started = time.monotonic()
        self._files, self._journal, self._plan = Files(batches.storage), _PacedJournal(batches, job), Plan()
        self._results = Results(self._files, job, self._journal)

    async def take(self) -> None:
        job, journal = self._job, self._journal
        if journal.state.ended_at:
            journal.end()
            return
        errors = self._validate()
        link = Link(
            self._assignment.redis, QueueKeys(self._assignment.namespace, job.queue), _RECONNECT_SECONDS
        )
        # A result waits in Redis while its batch waits for a turn.
        async with aclosing(BatchQueue(link, job.run, job.expires_at - job.created_at + 3600)) as queue:
            if errors and not journal.state.outcome:
                self._stop("failed", errors)
            if not journal.state.outcome:
                if not journal.state.in_progress_at:
                    journal.record(total=self._plan.num_rows, in_progress_at=int(time.time()))
                await self._run_or_fail(queue)
            if journal.state.outcome:
                if journal.state.in_progress_at:
                    await queue.discard(_DISCARD_SECONDS)
                self._results.publish()

    def _validate(self) -> list[BatchError]:
        job, quota, errors = self._job, self._assignment.storage_quota_bytes, list[BatchError]()
        try:
            with self._files.open(job.tenant, job.input_file_id, job.input_bytes) as file:
                self._plan.add_rows(valid_rows(file, job, errors, self._results.expect))
        except MissingContentError:
            return [
                BatchError("file_not_found", "the input file is no longer in the storage", "input_file_id")
            ]
        if (
            not errors
            and not self._journal.state.in_progress_at
            and self._files.used_bytes(job.tenant) > quota
        ):
            problem = f"your files are over the storage quota of {quota} bytes: delete some, and try again"
            errors.append(BatchError("storage_quota_exceeded", problem))
        return errors

    async def _run_or_fail(self, queue: BatchQueue) -> None:
        try:
            if outcome := self._reason_to_stop() or await self._run(queue):
                self._stop(outcome)
        except ModelChangedError as error:
            problem = f"the batch was begun by {error.began}, but its queue now serves {error.found}"
            self._stop("failed", [BatchError("model_changed", f"{problem}: run the error file's rows again")])
        except FencedError:
            if self._batches.ended(self._job.tenant, self._job.id):  # No other process will free these rows.
                await queue.discard(_DISCARD_SECONDS)
            raise
        except _PASSING_ERRORS:
            raise
        except Exception as error:
            log.error("internal_error", id=self._job.id, cause=_describe(error))
            self._stop(
                "failed", [BatchError("server_error", "the batch failed for a reason inside the server")]
            )

    async def _run(self, queue: BatchQueue) -> Outcome | None:
        """None if the turn is over before the batch is."""
        runner = self._runner(queue)
        now = time.monotonic()
        turn_ends = now + max(self._assignment.min_turn_seconds, _TURN_FACTOR * (now - self._started))
        running = asyncio.create_task(runner.run())
        try:
            while not (await asyncio.wait([running], timeout=_WATCH_SECONDS))[0]:
                runner.max_in_flight = self._journal.max_in_flight = self.allowance.max_in_flight
                if outcome := self._reason_to_stop():
                    return outcome
                if self.allowance.should_yield and time.monotonic() >= turn_ends:
                    return None
            running.result()
            return self._reason_to_stop()
        finally:
            await end_tasks(running)

    def _runner(self, queue: BatchQueue) -> Runner:
        job, journal = self._job, self._journal
        self._plan.resume(journal)
        progress = _SilentProgress(self._plan.num_rows - journal.state.completed - journal.state.failed)
        translator = _LimitedTranslator(
            run=job.run,
            options=InputOptions(),
            schema=None,
            image_folder=Path(os.devnull),
            media=MediaFetcher(self._assignment.media),
            priority=_PRIORITY,
            tenant=job.tenant,
            entry_fields=queue.entry_fields,
            note_once=progress.note_once,
            adapters=set(job.adapters),
            max_logprob_values=self._assignment.max_logprob_values,
        )
        pin = RevisionPin(journal.state.revision, lambda revision: journal.record(revision=revision))
        journal.max_in_flight = self.allowance.max_in_flight
        return Runner(self._plan, journal, queue, translator, progress, journal.max_in_flight, pin=pin)

    def _reason_to_stop(self) -> Outcome | None:
        job, state = self._job, self._journal.state
        self._journal.check_not_ended()
        if self._batches.cancelled_at(job.tenant, job.id):
            return "cancelled"
        if state.completed + state.failed == state.total:
            return "completed"
        return "expired" if time.time() >= job.expires_at else None

    def _stop(self, outcome: Outcome, errors: Sequence[BatchError] = ()) -> None:
        job, has_begun = self._job, self._journal.state.in_progress_at
        self._journal.record(
            outcome=outcome,
            errors=list(errors),
            cancelling_at=self._batches.cancelled_at(job.tenant, job.id),
            finalizing_at=int(time.time()) if has_begun and outcome != "cancelled" else None,
        )


def _describe(error: Exception) -> str:
    """The message of an unexpected error may quote a prompt."""
    return str(error) if isinstance(error, (TailraceError, *_PASSING_ERRORS)) else where_raised(error)


def _follow_allowances(turn: _Turn) -> None:
    for line in sys.stdin.buffer:
        turn.allowance = msgspec.json.decode(line, type=Allowance)
    os._exit(1)  # The gateway has died.


def main() -> int:
    die_with_parent(int(sys.argv[1]))
    first, second = sys.stdin.buffer.readline(), sys.stdin.buffer.readline()
    if not second:
        return 1
    assignment = msgspec.json.decode(first, type=Assignment)
    configure_logs(assignment.log_level)
    batches = Batches(storage_at(assignment.storage, assignment.namespace))
    id = Path(assignment.job_path).name
    try:
        if job := batches.storage.load(assignment.job_path, Job):
            turn = _Turn(assignment, msgspec.json.decode(second, type=Allowance), batches, job)
            threading.Thread(target=_follow_allowances, args=[turn], daemon=True).start()
            asyncio.new_event_loop().run_until_complete(turn.take())
    except FencedError as error:
        log.info("batch_fenced", id=id, cause=str(error))
    except Exception as error:
        log.warning("batch_interrupted", id=id, cause=_describe(error))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # Nothing is left to save, and a thread may be waiting for input or planning.
