"""The worker's loops: claim what fits, commit what the engine makes of it, and leave with nothing held."""

import asyncio
import time
from contextlib import suppress

import structlog

from tailrace.consumer import Backlog, Consumer, RejectedEntry
from tailrace.control.inbox import Inbox
from tailrace.control.status import WorkerInfo
from tailrace.wire.errors import TailraceError
from tailrace_worker.control.handlers import Handlers
from tailrace_worker.control.service import ControlService
from tailrace_worker.core.client import CoreClient
from tailrace_worker.lifecycle import CHECKPOINT_SECONDS, RequestLifecycle
from tailrace_worker.monitoring.metrics import WorkerMetrics
from tailrace_worker.options import WorkerOptions
from tailrace_worker.preprocess import Preprocessor

# No event tells of a deadline, or of a lease that another worker took, so the worker looks this often.
MAX_IDLE_SECONDS = 0.25
# Without this pause, every new request would cost Redis one empty claim from each full worker.
FULL_BACKOFF_SECONDS = 0.05
# A busy worker spaces out the claims that are likely to bring little; see `_space_out_claims`.
SPACING_SECONDS_PER_REQUEST, LONGEST_SPACING_SECONDS = 0.0008, 0.1
NEARLY_FULL_SHARE = 1 / 16
TIMER_SECONDS = 0.001  # The event loop's timers are no finer than this.
DRAIN_POLL_SECONDS = 0.005
LAST_COMMIT_SECONDS = 5.0
WITHDRAW_SECONDS = 1.0


class Worker:
    def __init__(
        self,
        consumer: Consumer,
        inbox: Inbox,
        core: CoreClient,
        preprocessor: Preprocessor,
        metrics: WorkerMetrics,
        info: WorkerInfo,
        options: WorkerOptions,
    ) -> None:
        self._consumer, self._inbox, self._core = consumer, inbox, core
        self._metrics, self._info, self._options = metrics, info, options
        self._log = structlog.get_logger().bind(worker=info.name)
        self._requests = RequestLifecycle(
            core, preprocessor, info, metrics, self._wake_loops, options.delivery_budget
        )
        self._control = ControlService(inbox, Handlers(self, core, preprocessor))
        self._tick_seconds = min(MAX_IDLE_SECONDS, options.lease_seconds / 5)
        self._backlog, self._has_event = Backlog(), False
        self._should_claim, self._should_commit = asyncio.Event(), asyncio.Event()
        self._should_listen, self._draining = asyncio.Event(), asyncio.Event()
        self._has_changed = asyncio.Event()
        self._is_committing = self._grace_is_over = self._engine_failed = self._should_commit_all = False
        self._fault: str | None = None
        self._cpu_seconds = 0.0  # of this process, when its event loop was last seen to turn

    async def run(self) -> None:
        """Serve until `drain` is called. Raises `TailraceError` if the worker had to stop."""
        if await self._join():
            await self._serve()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._consumer.withdraw(self._info), WITHDRAW_SECONDS)
        if self._fault:
            raise TailraceError(self._fault)
        self._log.info("stopped")

    async def _serve(self) -> None:
        """Each loop is a task of its own, so that a wait for Redis in one holds up no other."""
        await self._core.attach(on_step=self._requests.process_step, on_fault=self._fail_engine)
        self._metrics.start()
        self._cpu_seconds = time.process_time()
        self._log.info("ready", queue=self._consumer.keys.queue, device=self._info.device)
        async with asyncio.TaskGroup() as group:
            claiming = group.create_task(self._claim_loop())
            others = self._commit_loop, self._listen_loop, self._heartbeat_loop, self._control_loop
            watches = self._watch_core, self._watch_event_loop, self._watch_silent_requests
            loops = [claiming, *(group.create_task(loop()) for loop in (*others, *watches))]
            loops.append(group.create_task(self._consumer.watch_workers()))
            await _until_set_or_done(self._draining, *loops)
            if not self._draining.is_set():  # A task group overlooks a task that was cancelled.
                self._fail("one of the worker's loops has ended")
            await self._finish_within_grace(claiming)
            self._core.detach()
            await self._hand_back_the_rest(claiming)
            for loop in loops:
                loop.cancel()

    async def _claim_loop(self) -> None:
        await self._consumer.wait_until_watched()
        while not self._draining.is_set():
            self._should_claim.clear()
            had_event, self._has_event, claimed_at = self._has_event, False, time.monotonic()
            claimed = await self._consumer.claim(self._info, self._requests.capacity())
            self._check_for_blocking()
            for claim in claimed.claims:
                self._requests.add(claim)
            self._backlog = claimed.backlog
            for entry in claimed.rejected:
                await self._drop_rejected(entry)
            if not claimed.more and not self._can_take_backlog():
                await asyncio.sleep(0)  # The new requests leave for the core first.
                self._should_listen.set()
                due_in = claimed.seconds_until_due + TIMER_SECONDS
                await _wait(self._should_claim, min(due_in, MAX_IDLE_SECONDS))
                await self._space_out_claims(claimed_at, was_outrun=had_event and not claimed.claims)

    async def _space_out_claims(self, claimed_at: float, *, was_outrun: bool) -> None:
        """Each claim costs Redis about as much as the rest of a request. An idle worker never waits here.

        A nearly full worker lets a few slots come free. One that others have beaten to a request leaves the
        next few to them, or else every arrival would cost a claim from the whole fleet.
        """
        while not self._draining.is_set():
            spacing = min(len(self._requests) * SPACING_SECONDS_PER_REQUEST, LONGEST_SPACING_SECONDS)
            if (seconds := claimed_at + spacing - time.monotonic()) < TIMER_SECONDS:
                return
            if not was_outrun and self._requests.capacity().slots >= len(self._requests) * NEARLY_FULL_SHARE:
                return
            await _wait(self._has_changed, seconds)

    async def _commit_loop(self) -> None:
        """One commit is in flight at a time. Output that comes meanwhile coalesces in each request."""
        while True:
            due_in = min(self._requests.seconds_until_commit(), self._tick_seconds)
            await _wait(self._should_commit, max(due_in, TIMER_SECONDS))
            self._check_for_blocking()
            for_all, self._should_commit_all = self._should_commit_all, False
            if commits := self._requests.take_commits(for_all=for_all):
                self._is_committing = True
                for claim, error in await self._consumer.commit(commits):
                    self._requests.stop(claim, error)
                self._is_committing = False
                self._has_changed.set()
                if self._can_take_backlog():
                    self._should_claim.set()

    async def _listen_loop(self) -> None:
        """Wait in Redis for a request or a cancel. Each wait follows a claim, and starts at its cursor."""
        while True:
            await _wait(self._should_listen, MAX_IDLE_SECONDS)
            if self._backlog and not self._can_take_backlog():
                await asyncio.sleep(FULL_BACKOFF_SECONDS)
            if await self._consumer.wait_for_event():
                self._commit_all()  # A commit's reply tells if the cancel is for a held request.
            self._has_event = True
            self._should_listen.clear()
            self._should_claim.set()

    async def _heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._options.lease_seconds / 3))
            self._metrics.record_heartbeat(self._info, self._core.info, self._core.load)
            try:
                await self._consumer.announce(self.describe())
            except TailraceError as error:  # Another model's workers joined while this one was cut off.
                self._fail(str(error))
                return

    async def _control_loop(self) -> None:
        try:
            while True:
                self._control.start(await self._inbox.receive())
        finally:  # An idle worker stops as soon as a call drains it, and still owes that call's reply.
            await self._control.finish()

    async def _watch_core(self) -> None:
        await self._core.wait_until_hung(self._options.step_timeout, self._tick_seconds)
        self._fail_engine(f"a step took longer than --step-timeout ({self._options.step_timeout:g} s)")

    async def _watch_silent_requests(self) -> None:
        """A request without deliveries needs a commit to renew its lease, or to learn that it must stop."""
        renew_at = 0.0
        while True:
            await asyncio.sleep(self._tick_seconds)
            if not (claims := self._requests.silent_claims(self._tick_seconds / 2)):
                continue
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + min(CHECKPOINT_SECONDS, self._options.lease_seconds / 6)
                self._commit_all()
            elif any(claim.is_overdue for claim in claims) or await self._consumer.any_cancelled(claims):
                self._commit_all()

    def _commit_all(self) -> None:
        self._should_commit_all = True
        self._should_commit.set()

    async def _watch_event_loop(self) -> None:
        while True:
            await asyncio.sleep(self._tick_seconds)
            self._check_for_blocking()

    def _check_for_blocking(self) -> None:
        """A stopped process uses no CPU time, unlike one whose event loop a request's work holds up."""
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        if self._cpu_seconds - before > self._options.lease_seconds / 2:
            self._requests.suspect_all()

    def _wake_loops(self) -> None:
        self._has_changed.set()
        self._should_commit.set()
        if self._can_take_backlog():
            self._should_claim.set()

    def _can_take_backlog(self) -> bool:
        return bool(self._backlog) and self._backlog.has_work_for(self._requests.capacity())

    async def _drop_rejected(self, entry: RejectedEntry) -> None:
        if reason := await self._consumer.drop_rejected(entry):
            self._log.warning("sent to the dead stream", request=entry.id or entry.entry_id, reason=reason)
        else:
            self._log.debug("dropped a duplicate", request=entry.id)

    # Joining, pausing and leaving

    async def _join(self) -> bool:
        """False if `drain` comes first, as it may if Redis went away while the model loaded."""
        joining = asyncio.create_task(self._consumer.announce(self._info))
        try:
            await _until_set_or_done(self._draining, joining)
        finally:
            joining.cancel()
            await asyncio.wait([joining])
        if joining.cancelled():
            return False
        joining.result()
        return True

    def describe(self) -> WorkerInfo:
        self._info.running = len(self._requests)
        return self._info

    async def set_paused(self, paused: bool) -> None:
        """A paused worker goes on with what it holds, and claims nothing that needs the model."""
        self._info.paused = paused
        self._should_claim.set()
        await self._consumer.announce(self.describe())

    def drain(self) -> None:
        """Stop claiming, and go on for the grace period. A second call hands everything back at once."""
        if self._draining.is_set():
            self._grace_is_over = True
        else:
            self._log.info("draining", requests=len(self._requests), seconds=self._options.drain_seconds)
        self._stop_claiming()

    def _fail_engine(self, reason: str) -> None:
        self._engine_failed = True
        self._fail(reason)

    def _fail(self, reason: str) -> None:
        if not self._fault:
            self._fault = reason
            self._log.error("giving up all work", reason=reason)
        self._grace_is_over = True
        self._stop_claiming()

    def _stop_claiming(self) -> None:
        self._info.draining = True
        self._draining.set()
        self._should_claim.set()

    async def _finish_within_grace(self, claiming: asyncio.Task[None]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._options.drain_seconds):
                while self._may_hold_work(claiming) and not self._grace_is_over:
                    await asyncio.sleep(DRAIN_POLL_SECONDS)

    async def _hand_back_the_rest(self, claiming: asyncio.Task[None]) -> None:
        try:
            async with asyncio.timeout(min(LAST_COMMIT_SECONDS, self._options.lease_seconds)):
                while self._may_hold_work(claiming):
                    self._requests.release_all(engine_failed=self._engine_failed)
                    await asyncio.sleep(DRAIN_POLL_SECONDS)
        except TimeoutError:
            self._log.warning("redis did not answer; any requests still held resume when their leases lapse")

    def _may_hold_work(self, claiming: asyncio.Task[None]) -> bool:
        """A claim that is still in flight may bring more requests."""
        return len(self._requests) > 0 or self._is_committing or not claiming.done()


async def _wait(event: asyncio.Event, at_most_seconds: float) -> None:
    """Wait until the event is set or the time is up, and clear the event."""
    timer = asyncio.get_running_loop().call_later(at_most_seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()


async def _until_set_or_done(event: asyncio.Event, *tasks: asyncio.Task[None]) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([waiting, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
