"""The batch's main loop: keep a window of rows in the queue, and write each to disk before freeing it."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice

import msgspec

from tailrace.batch.image_fetches import ImageFetches
from tailrace.batch.jobs import Job, Translator
from tailrace.batch.ordering import Ordering, Placement
from tailrace.batch.output import Output, OutputRow, line_of
from tailrace.batch.plan import Plan
from tailrace.batch.progress import Progress
from tailrace.batch.revision import RevisionPin
from tailrace.batch.submission import GROUP_SIZE, BatchQueue, Status, in_groups
from tailrace.wire.errors import RedisFullError, RequestError
from tailrace.wire.messages import Failure, Result, Usage
from tailrace.wire.requests import EncodedRequest, entry_bytes

_GROUP_BYTES = 2**20  # of the requests that one script call submits
_WINDOW_BYTES = 64 * 2**20
_WAIT_MS, _FETCH_WAIT_MS = 500, 10
_ROWS_FETCHED_AT_ONCE = 16
# Planning takes a row with no limit to be this long.
_ASSUMED_MAX_TOKENS = 256
# The pause after reconciling with Redis is this many times as long as that took, within these bounds.
_PAUSE_FACTOR, _MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 20, 2.0, 30.0


@dataclass
class Runner:
    plan: Plan
    output: Output
    queue: BatchQueue
    translator: Translator
    progress: Progress
    max_in_flight: int
    waits_for_adapters: bool = False
    pin: RevisionPin = field(default_factory=RevisionPin)

    def __post_init__(self) -> None:
        # The window counts a row's requests until the row is written.
        self._window_requests = self._window_bytes = 0
        self._in_flight: dict[str, tuple[Job, EncodedRequest]] = {}
        # Of the ids in flight, these are the ones that Redis may lack, and the ones that may have a result.
        self._unsent: deque[str] = deque()
        self._maybe_finished: deque[str] = deque()
        # These ids wait for their images. The value is None until the fetch has begun.
        self._unfetched: dict[str, Future[None] | None] = {}
        self._fetches = ImageFetches(self.translator.media)
        self._reconcile_at = time.monotonic()
        self._knows_adapters = False
        self._num_workers = 0

    async def run(self) -> None:
        """May be cancelled at any point. Raises `ModelChangedError` rather than mix two revisions' rows."""
        await self._free_what_is_written()
        # An earlier run's rows go first, or each resume would leave another window of results in Redis.
        started = set(filter(self.plan.is_pending, map(line_of, await self.queue.unfreed_ids())))
        max_tokens = self.translator.options.max_tokens or _ASSUMED_MAX_TOKENS
        ordering = await self.plan.arrange(self.translator.run, started, max_tokens)
        await self._read_workers()
        while self.waits_for_adapters and not self._knows_adapters:
            await asyncio.sleep(_WAIT_MS / 1000)
            await self._read_workers()
        jobs = self._jobs(ordering, sorted(started))
        with closing(self._fetches):
            while not self.progress.is_complete:
                await self._step(jobs, ordering)
        while await self._free_what_is_written():
            if not await self.queue.has_worker():
                return  # The ledger stays for the next run, or expires.
            self.progress.note_once("earlier", "all rows are written; waiting for an earlier run's requests")
            await asyncio.sleep(_WAIT_MS / 1000)
        await self.queue.finish()

    async def _step(self, jobs: Iterator[Job | OutputRow], ordering: Ordering) -> None:
        self._fill_window(jobs)
        was_fetching = bool(self._unfetched)
        failed = await self._fetch_images() if was_fetching else []
        has_more_to_send = await self._send()
        if self._in_flight and not self._maybe_finished:
            wait_ms = 1 if has_more_to_send else _FETCH_WAIT_MS if was_fetching else _WAIT_MS
            self._maybe_finished += await self.queue.notified_ids(GROUP_SIZE, wait_ms)
        await self._collect(failed + await self._finished_jobs(), ordering)
        if time.monotonic() >= self._reconcile_at:
            await self._reconcile()
        self.progress.show()

    async def _free_what_is_written(self) -> bool:
        """Free what an earlier run left of written rows. True if some requests are still queued.

        That run may have been killed between writing rows and freeing them. Or it sent a row that this run
        has answered otherwise, because its adapter or image file has since appeared or gone.
        """
        ids = await self.queue.unfreed_ids()
        if not self.progress.is_complete:
            ids = [id for id in ids if self.plan.is_done(line_of(id))]
        return bool(await self.queue.free(ids))

    async def _read_workers(self) -> None:
        """Only a live worker lists the adapters of its own `--lora`."""
        workers = await self.queue.workers()
        self.translator.adapters.update(await self.queue.adapters(workers))
        self._knows_adapters, self._num_workers = bool(workers), len({worker.name for worker in workers})

    def _jobs(self, ordering: Ordering, started: list[int]) -> Iterator[Job | OutputRow]:
        """Every remaining row in its turn, but for those that an identical row's results will answer."""
        yield from map(self.translator.job, self.plan.remaining_invalid())
        planned = ordering.placements(self.max_in_flight, lambda: self._num_workers)
        for line, affinity in chain(map(Placement, started), planned):
            yield (job := self.translator.job(self.plan.row(line), affinity))
            if not (isinstance(job, Job) and job.is_deterministic):
                for repeat in ordering.repeats_of(line):
                    yield self.translator.job(self.plan.row(repeat), affinity)

    def _fill_window(self, jobs: Iterator[Job | OutputRow]) -> None:
        refused: list[OutputRow] = []
        while self._has_room and len(refused) < GROUP_SIZE and (job := next(jobs, None)):
            if isinstance(job, OutputRow):
                refused.append(job)
            else:
                self._add(job)
        self._write(refused)

    def _add(self, job: Job) -> None:
        self._window_requests += len(job.requests)
        self._window_bytes += job.num_bytes
        for request in job.requests:
            self._in_flight[request.id] = job, request
            self._enqueue(request.id)

    def _enqueue(self, id: str) -> None:
        if self._in_flight[id][0].unfetched:
            self._unfetched.setdefault(id, None)
        else:
            self._unsent.append(id)

    def _remove_from_window(self, job: Job) -> None:
        self._window_requests -= len(job.requests)
        self._window_bytes -= job.num_bytes

    @property
    def _has_room(self) -> bool:
        fits = self._window_requests < self.max_in_flight and self._window_bytes < _WINDOW_BYTES
        return fits and len(self._unfetched) < _ROWS_FETCHED_AT_ONCE

    async def _fetch_images(self) -> list[Job]:
        """Begin and end the fetches of rows. Returns the jobs that have ended because theirs failed."""
        first = dict(islice(self._unfetched.items(), _ROWS_FETCHED_AT_ONCE))
        for id, status in (await self.queue.look_up([id for id in first if first[id] is None])).items():
            if status is Status.MISSING and (unfetched := self._in_flight[id][0].unfetched):
                self._unfetched[id] = self._fetches.start(unfetched.places)
            else:  # An earlier run has sent it, with the images that it fetched.
                del self._unfetched[id]
                self._maybe_finished.append(id)
        failed = []
        for id, fetch in first.items():
            if fetch and fetch.done():
                del self._unfetched[id]
                self._remove_from_window(job := self._in_flight.pop(id)[0])
                try:
                    fetch.result()
                    self._add(self.translator.with_images(job))
                except RequestError as error:
                    job.results[id] = Result(error=Failure(error.code, error.message))
                    failed.append(job)
        return failed

    async def _send(self) -> bool:
        """Submit one group of requests. True if another can follow at once."""
        group: list[EncodedRequest] = []
        size = 0
        while self._unsent and len(group) < GROUP_SIZE and size < _GROUP_BYTES:
            if pending := self._in_flight.get(self._unsent.popleft()):
                group.append(pending[1])
                size += entry_bytes(pending[1].fields)
        if not group:
            return False
        try:
            found = await self.queue.submit(group)
        except RedisFullError:
            self._unsent.extendleft(request.id for request in reversed(group))
            self.progress.note_once("full", "Redis is over its maxmemory; waiting for room")
            return False
        self._maybe_finished += (id for id in found if found[id] is Status.FINISHED)
        return bool(self._unsent)

    async def _collect(self, jobs: list[Job], ordering: Ordering) -> None:
        """Write the rows that have ended, and only then free them."""
        if jobs and not self._knows_adapters:
            await self._read_workers()
        rows: list[OutputRow] = []
        for job in jobs:
            if isinstance(outcome := self.translator.complete(job), Job):
                self._add(outcome)
                continue
            if job.is_deterministic:
                await self._add_repeats(rows, job, outcome, ordering.repeats_of(job.line))
            rows.append(outcome)
        self._write(rows)
        await self.queue.free([id for job in jobs for id in job.results])

    async def _add_repeats(
        self, rows: list[OutputRow], job: Job, row: OutputRow, lines: Iterator[int]
    ) -> None:
        """Repeats come before the job's own row, so that a run that is killed among them keeps its result."""
        limit = 0
        for line in lines:
            limit = limit or min(GROUP_SIZE, _WINDOW_BYTES // len(msgspec.json.encode(row)) + 1)
            rows.append(self.translator.repeat(job, line, self.plan.custom_id(line)))
            if len(rows) >= limit:
                self._write(rows.copy())
                rows.clear()
                self.progress.show()
                await asyncio.sleep(0)

    async def _finished_jobs(self) -> list[Job]:
        count = min(len(self._maybe_finished), GROUP_SIZE)
        ids = [self._maybe_finished.popleft() for _ in range(count)]
        jobs = []
        for id, result in (await self.queue.results(filter(self._in_flight.get, ids))).items():
            if not await self.pin.accepts(id, result, self.queue):
                await self.queue.free([id])
                self._enqueue(id)
                continue
            job, _ = self._in_flight.pop(id)
            self._unfetched.pop(id, None)
            job.results[id] = result
            self.progress.tokens += _tokens_computed(result)
            if len(job.results) == len(job.requests):
                jobs.append(job)
                self._remove_from_window(job)
        return jobs

    def _write(self, rows: list[OutputRow]) -> None:
        if rows:
            self.output.append(rows)
            for row in rows:
                self.progress.count(row)

    async def _reconcile(self) -> None:
        """Find the requests whose notification was lost, and those that Redis has lost or let expire."""
        started = time.monotonic()
        unsent = set(self._unsent)
        for group in in_groups(list(self._in_flight)):
            for id, status in (await self.queue.look_up(group)).items():
                if status is Status.FINISHED:
                    self._maybe_finished.append(id)
                elif status is Status.MISSING and id not in unsent:
                    self._enqueue(id)
        await self._read_workers()
        self.progress.set_has_worker(await self.queue.has_worker())
        now = time.monotonic()
        pause = _PAUSE_FACTOR * (now - started)
        self._reconcile_at = now + min(max(pause, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)


def _tokens_computed(result: Result) -> int:
    usage = result.usage or Usage()
    return usage.completion_tokens if result.pooled is None else usage.prompt_tokens
