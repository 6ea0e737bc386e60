"""What happens to the requests that this worker holds, from their claim to their last commit."""

import asyncio
from collections.abc import Callable
from functools import cache, partial

from msgspec.structs import replace

from tailrace.consumer import Action, Claim, Commit, Room
from tailrace.errors import RequestError
from tailrace.messages import Metrics, Result, Usage
from tailrace.presence import WorkerInfo
from tailrace_engine.core_messages import CoreRequest, RequestUpdate, StepOutput
from tailrace_engine.open_request import OpenRequest
from tailrace_worker.core_process import CoreProcess
from tailrace_worker.job import Job
from tailrace_worker.journal import Journal
from tailrace_worker.monitoring.recorder import Recorder
from tailrace_worker.opener import Opener
from tailrace_worker.roster import Roster

# A request that draws this many tokens alone is not what killed its earlier workers.
STEPS_TO_ACQUIT = 32
# For this long, room is kept for a request in preparation, so that one worker does not take a whole burst.
SLOW_PREPARATION_SECONDS = 0.2


class Jobs:
    def __init__(
        self,
        core: CoreProcess,
        opener: Opener,
        worker: WorkerInfo,
        recorder: Recorder,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when there may be something to commit, or more room."""
        self._core = core
        self._opener = opener
        self._worker = worker
        self._on_change = on_change
        self._roster = Roster(core)
        self._journal = Journal(worker.name, recorder)

    def __len__(self) -> int:
        return len(self._roster)

    def room(self) -> Room:
        return self._roster.room(paused=self._worker.paused)

    def admit(self, claim: Claim) -> None:
        if earlier := self._roster.find(claim):  # its lease lapsed, and this worker claimed it again
            self._lose(earlier)
        self._journal.claimed(claim)
        job = Job(claim, interruption=claim.verdict)
        if claim.isolated and not claim.verdict:
            self._isolate(job)
        self._roster.add(job, asyncio.create_task(self._open_or_abandon(job)))

    def absorb(self, step: StepOutput) -> None:
        self._journal.stepped(step)
        roster = self._roster
        on_clock = cache(partial(_on_redis_clock, step))  # The shards' nodes each have a clock.
        for update in step.updates:
            job = roster.in_core.get(update.key)
            if job is None or (request := job.request) is None:
                continue  # it was aborted while this step ran
            if roster.unstarted:
                roster.unstarted.discard(job)
            try:
                request.absorb(update, on_clock(job.claim.clock.ahead_ms), self._core)
            except Exception as error:
                self._interrupt(job, self._own_failure(job, error))
            if request.finished:
                roster.halt(job)
        for key in step.displaced:
            self._displace(key)
        if roster.isolated:
            self._count_step_alone(roster.isolated, step)
        self._on_change()

    def take_commits(self) -> list[Commit]:
        """All that is new since the last call, with one commit for every job."""
        return [self._take_commit(job) for job in self._roster.jobs()]

    def stop(self, claim: Claim, error: RequestError | None) -> None:
        """End a request with `error`. Without one, forget it: another worker may own it now."""
        job = self._roster.find(claim)
        if job is None or job.claim is not claim:
            return
        if error is None:
            self._lose(job)
        else:
            self._interrupt(job, error)

    def release_all(self, *, engine_failed: bool) -> None:
        """A failure of the engine counts against the requests that were in it."""
        for job in self._roster.jobs():
            self._release(job, "abandon" if engine_failed and self._roster.is_in_core(job) else "hand_back")

    async def _open_or_abandon(self, job: Job) -> None:
        """Otherwise a request that cannot even be ended would be held, and renewed, for ever."""
        try:
            await self._open(job)
        except Exception as error:
            self._journal.faulted(job.claim, error)
            self._release(job, "abandon")
        self._roster.opened(job)
        # For a running job a commit would be in flight, with nothing in it, just as the first token arrives.
        if not self._roster.is_in_core(job):
            self._on_change()

    async def _open(self, job: Job) -> None:
        try:
            request = job.request = await self._prepare(job)
        except Exception as error:
            refusal = error if isinstance(error, RequestError) else self._own_failure(job, error)
            job.last_entry = await self._opener.refuse(job.claim, job.claim.verdict or refusal)
            return
        self._journal.started(job.claim, request)
        if job.interruption:
            request.fail(job.interruption.code, job.interruption.message)
        elif (work := request.core_request) and await self._get_adapter(job, work):
            self._roster.run(job, work)

    async def _prepare(self, job: Job) -> OpenRequest:
        timer = asyncio.get_running_loop().call_later(SLOW_PREPARATION_SECONDS, self._set_aside, job)
        try:
            async with asyncio.timeout(None) as job.preparation:
                return await self._opener.open(job.claim)
        except TimeoutError as error:
            raise job.interruption or error from None
        finally:
            job.preparation = None
            timer.cancel()
            self._roster.slow.discard(job)

    def _set_aside(self, job: Job) -> None:
        if not job.claim.verdict:
            self._roster.slow.add(job)
            self._on_change()

    async def _get_adapter(self, job: Job, work: CoreRequest) -> bool:
        """Wait for a seat and the weights, if it names an adapter. False if the job is not to run here."""
        if work.extras.adapter is None:
            return True
        seated = self._opener.adapters.ask_for_seat(work)
        if not seated.is_set():
            self._roster.unseated.append(job)
            self._on_change()
            try:
                await seated.wait()
            finally:
                self._roster.unseated.remove(job)
        try:
            if await self._opener.adapters.add_weights(work, job.claim.adapter):
                return True
            self._release(job, "hand_back")  # to be opened again, with whatever the name now stands for
        except RequestError as error:
            self._interrupt(job, error)
        return False

    def _isolate(self, suspect: Job) -> None:
        for job in self._roster.jobs():
            if not job.interruption:
                self._release(job, "hand_back")
        self._roster.isolated = suspect

    def _count_step_alone(self, job: Job, step: StepOutput) -> None:
        key = job.request.key if job.request else None
        job.steps_alone += any(update.key == key and _has_output(update) for update in step.updates)
        if job.steps_alone >= STEPS_TO_ACQUIT:
            self._release(job, "acquit")

    def _displace(self, key: int) -> None:
        if (job := self._roster.in_core.get(key)) and job.request:
            self._roster.note_displaced(job.request.prompt_tokens + job.request.longest_sample_tokens)
            self._release(job, "hand_back")

    def _interrupt(self, job: Job, error: RequestError) -> None:
        if job.interruption:
            return
        job.interruption = error
        if job.request and not job.request.finished:
            job.request.fail(error.code, error.message)
            self._roster.halt(job)
        # A request with progress was prepared once before, and only its replay gives its usage in full.
        if job.preparation and not job.claim.progress_length:
            job.preparation.reschedule(0)
        self._on_change()

    def _release(self, job: Job, action: Action) -> None:
        job.release = job.release or action
        self._roster.halt(job)
        self._on_change()

    def _lose(self, job: Job) -> None:
        self._journal.lost(job.claim)
        self._forget(job)
        self._on_change()

    def _take_commit(self, job: Job) -> Commit:
        try:
            commit = job.take_commit()
        except Exception as error:
            self._journal.faulted(job.claim, error)
            job.release, commit = "abandon", Commit(job.claim, "abandon")
        if commit.action == "finish" and commit.result is not None:
            self._forget(job)
            self._sign(commit.result, job.claim)
            self._journal.ended(job.claim, commit.result)
        elif job.release:
            self._forget(job)
            self._journal.released(job.claim, job.release)
        return commit

    def _sign(self, last: Result, claim: Claim) -> None:
        """Add what every last entry has, even if its request was never opened."""
        last.model, last.revision = self._worker.model, self._worker.revision
        last.usage = last.usage or Usage()
        metrics = last.metrics = last.metrics or Metrics()
        metrics.worker, metrics.attempts = self._worker.name, claim.attempts
        metrics.finish_ms = max(claim.clock.now_ms(), metrics.last_token_ms)

    def _forget(self, job: Job) -> None:
        was_isolated = self._roster.isolated is job
        self._roster.remove(job)
        if job.request:
            self._opener.adapters.leave_seat(job.request.key)
        if was_isolated:
            self._on_change()

    def _own_failure(self, job: Job, error: Exception) -> RequestError:
        self._journal.faulted(job.claim, error)
        return RequestError("failed", f"the worker failed on this request with {type(error).__name__}")


def _on_redis_clock(step: StepOutput, ahead_ms: int) -> StepOutput:
    return replace(step, started_ms=step.started_ms + ahead_ms, finished_ms=step.finished_ms + ahead_ms)


def _has_output(update: RequestUpdate) -> bool:
    return update.token_id is not None or bool(update.beam_round) or update.pooled is not None
