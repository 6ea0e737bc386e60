"""Finds the batches that no gateway is running, and runs each in a child process under a lease.

The lease only keeps gateways from doing the same work. The journal is what keeps a row from being written
twice, so a lease may be lost, forgotten by Redis, or for a moment held by two.
"""

import asyncio
import secrets
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import structlog

from tailrace.gateway.batches.fairness import FairShare, lane_of
from tailrace.gateway.batches.messages import Allowance, Assignment
from tailrace.gateway.batches.records import CANCEL_SUFFIX, UNFINISHED, Batch, Batches, Job
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.shared_storage import SharedStorage
from tailrace.gateway.webhooks import Webhooks
from tailrace.processes import ChildProcess
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, end_tasks
from tailrace.redis_io.scripts import Script
from tailrace.routing.routes import read_route
from tailrace.storage.objects import StorageError, off_loop
from tailrace.wire.errors import RequestError, TailraceError

log = structlog.get_logger()

_CHECK_ACCESS = Script("gateway/batches/check_access.lua")
_CHILD = "tailrace.gateway.batches.process"
_EXIT_POLL_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 300
_MIN_IN_FLIGHT = 16
# A lane's batches start in order, so only this many of its oldest can be running.
_LOOKED_AT_PER_LANE = 256


@dataclass
class _Turn:
    """`is_ending` marks a batch that has only to write its files, which one more process may do."""

    job: Job
    is_ending: bool
    allowance: Allowance
    task: asyncio.Task[None] | None = None


class Scheduler:
    def __init__(
        self, options: GatewayOptions, link: Link, shared: SharedStorage, batches: Batches, webhooks: Webhooks
    ) -> None:
        self._options, self._link, self._shared = options, link, shared
        self._batches, self._webhooks = batches, webhooks
        self._holder, self._share, self._wake = secrets.token_hex(16), FairShare(), asyncio.Event()
        self._jobs: dict[str, Job | None] = {}  # by their names in the storage; None if it cannot be read
        self._turns: dict[str, _Turn] = {}
        # For a batch whose last turn failed: the pause that it was given, and when that ends.
        self._backoffs: dict[str, tuple[float, float]] = {}
        self._waited: set[str] = set()

    def wake(self) -> None:
        self._wake.set()

    async def check_access(self, queue: str) -> None:
        if refused := await self._link.execute(*_CHECK_ACCESS.command(self._keys(queue))):
            problem = f"this gateway's Redis user may not run batches: give it {b' '.join(refused).decode()}"
            raise RequestError("batches_not_allowed", problem)

    async def keep_scheduling(self) -> None:
        if self._options.max_running_batches:
            await self._shared.keep_polling(self._schedule, "batches_not_scheduled", self._wake)

    async def aclose(self) -> None:
        """Ends the turns and their leases, so that other gateways can go on at once."""
        turns = list(self._turns.values())
        await end_tasks(*(turn.task for turn in turns))
        with suppress(TailraceError, TimeoutError):
            async with asyncio.timeout(1):
                for turn in turns:
                    await self._hold(turn.job, 0)

    async def _schedule(self) -> None:
        jobs, ending = await off_loop(self._list_jobs)
        replies = await self._link.pipeline(("EXISTS", self._lease_key(job)) for job in jobs)
        leases = dict(zip((job.id for job in jobs), replies, strict=True))
        running = [job for job in jobs if leases[job.id] == 1 or job.id in self._turns]
        waiting = [job for job in jobs if leases[job.id] == 0 and self._may_start(job)]
        self._share.observe(running)
        self._backoffs = {id: backoff for id, backoff in self._backoffs.items() if id in leases}
        for is_ending, room in (True, 1), (False, self._options.max_running_batches):
            candidates = [job for job in waiting if job.id in ending or not is_ending]
            while candidates and sum(turn.is_ending == is_ending for turn in self._turns.values()) < room:
                job = min(candidates, key=self._share.rank)
                candidates.remove(job)
                waiting.remove(job)
                await self._start(job, is_ending, running)
        # A batch that has only just begun to wait may yet be started by a gateway with room.
        passed_over = [job for job in waiting if job.id in self._waited and job.id not in ending]
        self._waited = {job.id for job in waiting}
        turns = list(self._turns.values())
        displaced = self._share.to_displace(passed_over, [turn.job for turn in turns if not turn.is_ending])
        for turn in turns:
            with suppress(TailraceError):  # The turn meets the same error, and reports it.
                max_in_flight = await self._max_in_flight(turn.job.queue, running)
                turn.allowance = Allowance(max_in_flight, should_yield=turn.job is displaced)

    async def _start(self, job: Job, is_ending: bool, running: list[Job]) -> None:
        """Adds the batch to `running` if this gateway or another has begun it."""
        try:
            await self.check_access(job.queue)
            allowance = Allowance(await self._max_in_flight(job.queue, [*running, job]))
            if await self._hold(job, self._options.batch_lease_seconds):
                turn = self._turns[job.id] = _Turn(job, is_ending, allowance)
                turn.task = asyncio.create_task(self._take_turn(turn))
        except TailraceError as error:
            self._back_off(job, error)
        else:
            self._share.add(job)
            running.append(job)

    def _back_off(self, job: Job, error: Exception) -> None:
        pause = min(2 * self._backoffs.get(job.id, (0.5, 0))[0], _MAX_BACKOFF_SECONDS)
        self._backoffs[job.id] = pause, time.monotonic() + pause
        log.warning("batch_turn_failed", id=job.id, cause=str(error), retry_seconds=pause)

    def _list_jobs(self) -> tuple[list[Job], set[str]]:
        """The batches that this gateway could run, oldest first, and the ids of those that must end."""
        storage, served = self._batches.storage, self._options.queue
        names = {found.name for found in storage.objects(UNFINISHED)}
        cancelled = {name.removesuffix(CANCEL_SUFFIX) for name in names if name.endswith(CANCEL_SUFFIX)}
        for name in cancelled - names:  # The batch ended just as it was cancelled.
            if storage.get(f"{UNFINISHED}/{name}") is None:
                storage.delete(f"{UNFINISHED}/{name}{CANCEL_SUFFIX}")
        names = {name for name in names if self._batches.is_id(name.rpartition("/")[2])}
        self._jobs = {name: self._jobs.get(name) or self._read_job(name) for name in sorted(names)}
        jobs, ending, lengths, now = [], set(), Counter[object](), time.time()
        for name, job in self._jobs.items():
            if job and (not served or job.queue in served):
                lengths[lane_of(job)] += 1
                if job.problem or name in cancelled or job.expires_at <= now:
                    ending.add(job.id)
                if job.id in ending or lengths[lane_of(job)] <= _LOOKED_AT_PER_LANE:
                    jobs.append(job)
        return jobs, ending

    def _read_job(self, name: str) -> Job | None:
        try:
            return self._batches.storage.load(f"{UNFINISHED}/{name}", Job)
        except StorageError as error:  # One that is damaged, or is a newer release's, must not stop the rest.
            if name not in self._jobs:
                log.warning("batch_unreadable", cause=str(error))
            return None

    def _may_start(self, job: Job) -> bool:
        return job.id not in self._turns and time.monotonic() >= self._backoffs.get(job.id, (0, 0))[1]

    async def _max_in_flight(self, queue: str, running: list[Job]) -> int:
        """Batches share a quarter of the queue's limit, so that they never get a call refused.

        Those that wait for a turn have left rows there too, so all slow down once the queue is half full.
        """
        route, limit = await self._link.call(read_route, self._keys(queue)), self._options.max_queue_length
        lengths = await self._link.execute_all(("XLEN", shard.requests) for shard in route.shards)
        share = max(1, limit * len(lengths) // 4 // max(1, sum(job.queue == queue for job in running)))
        return share if 2 * max(lengths) < limit else min(share, _MIN_IN_FLIGHT)

    async def _take_turn(self, turn: _Turn) -> None:
        job, started = turn.job, time.monotonic()
        try:
            if not await off_loop(self._batches.ended, job.tenant, job.id):
                await self._run_child(turn)
            if batch := await off_loop(self._batches.ended, job.tenant, job.id):
                await self._announce(batch)
                await off_loop(self._batches.clear_up, job)
        except (TailraceError, OSError) as error:
            if time.monotonic() - started > _MAX_BACKOFF_SECONDS:
                self._backoffs.pop(job.id, None)
            self._back_off(job, error)
        with suppress(TailraceError):
            await self._hold(job, 0)
        del self._turns[job.id]
        self.wake()

    async def _announce(self, batch: Batch) -> None:
        """A batch that has been cleared up was announced by another gateway."""
        job, status = batch.job, batch.status
        if await off_loop(self._batches.storage.get, self._batches.job_path(job.tenant, job.id)):
            await self._webhooks.enqueue(job.tenant, f"batch.{status}", job.id, batch.state.ended_at or 0)
            counts = batch.as_json()["request_counts"]
            log.info("batch_ended", id=job.id, tenant=job.tenant, status=status, **counts)

    async def _run_child(self, turn: _Turn) -> None:
        job, options = turn.job, self._options
        assignment = Assignment(
            redis=options.redis,
            namespace=options.namespace,
            storage=self._batches.storage.location,
            job_path=self._batches.job_path(job.tenant, job.id),
            storage_quota_bytes=options.storage_quota_bytes,
            max_logprob_values=options.max_logprob_values,
            media=options.media,
            min_turn_seconds=2 * options.batch_lease_seconds,
            log_level=options.log_level,
        )
        child = ChildProcess.module(_CHILD, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        log.info("batch_turn", id=job.id, tenant=job.tenant, queue=job.queue, pid=child.pid)
        renewing, told = asyncio.create_task(self._renew(job)), None
        try:
            _tell(child, assignment)
            while child.poll() is None:
                if renewing.done():
                    log.info("batch_lease_lost", id=job.id)
                    return
                if turn.allowance != told:
                    _tell(child, told := turn.allowance)
                await asyncio.sleep(_EXIT_POLL_SECONDS)
            if child.returncode:
                raise TailraceError(f"its process {child.describe_exit()}")
        finally:
            with child:
                child.stop()
            await end_tasks(renewing)

    async def _renew(self, job: Job) -> None:
        """Returns when another gateway has the lease."""
        while True:
            await asyncio.sleep(self._options.poll_seconds)
            with suppress(TailraceError):  # While Redis is away, no other gateway can take the lease either.
                if not await self._hold(job, self._options.batch_lease_seconds):
                    return

    async def _hold(self, job: Job, seconds: float) -> bool:
        return await self._shared.hold_lease(self._lease_key(job), self._holder, seconds) == self._holder

    def _lease_key(self, job: Job) -> str:
        return self._keys(job.queue).batch_lease(job.id)

    def _keys(self, queue: str) -> QueueKeys:
        return QueueKeys(self._options.namespace, queue)


def _tell(child: ChildProcess, message: Any) -> None:
    assert child.stdin
    with suppress(BrokenPipeError):
        child.stdin.write(msgspec.json.encode(message) + b"\n")
