"""The life of a request on this worker, from its claim to its last commit.

    PREPARING -> SUBMITTED -> RUNNING -> ENDING
       ^  |
       |  v
    PREPARING_SLOWLY, or WAITING_FOR_LORA

A request goes straight to ENDING from any state if it is refused, interrupted or released. An *interrupted*
request ends with an error, such as `cancelled`. A *released* one goes back to the queue with its progress.
"""

import asyncio
import math
import time
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache, partial

import structlog
from msgspec.structs import replace

from tailrace.consumer import Action, Capacity, Claim, Commit
from tailrace.control.status import WorkerInfo
from tailrace.safe_text import before_quotations, where_raised
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Metrics, Result, Usage
from tailrace_engine.frontend.output_processor import RequestState
from tailrace_engine.messages import CoreRequest, RequestUpdate, StepOutput
from tailrace_worker.core.client import CoreClient
from tailrace_worker.monitoring.metrics import Attempt, WorkerMetrics
from tailrace_worker.options import WorkerOptions
from tailrace_worker.preprocess import Preprocessor

# A request in preparation reserves capacity for this long, so that one worker does not take a whole burst.
SLOW_PREPARATION_SECONDS = 0.2
# A quarantined request that has output in this many steps is not what killed its earlier workers.
QUARANTINE_STEPS = 32
MAX_TERMINAL = 256  # requests that are claimed only to be ended with their terminal error
MAX_PREEMPTING = 8  # urgent requests that a full worker claims before the first of them has started
MIN_SLOW_LIMIT = 16  # slow preparations that use no capacity, if --max-seqs is smaller
BYTES_PER_TOKEN = 3  # an estimate for a request that is not tokenized yet

# A reader may add `PAUSE_SECONDS` of client/read.py to this, which makes a tenth of a second.
LONGEST_HOLD_SECONDS = 0.09
CHECKPOINT_SECONDS = 3.0
LIGHT_LOAD_REQUESTS = 32


class State(IntEnum):
    PREPARING = auto()  # A task is loading, decoding and tokenizing the request.
    PREPARING_SLOWLY = auto()  # That has taken so long that the request reserves no capacity.
    WAITING_FOR_LORA = auto()  # Other adapters fill every LoRA slot.
    SUBMITTED = auto()  # The core has the request, and no step has run it yet.
    RUNNING = auto()
    ENDING = auto()  # Only the last commit remains.


_IN_CORE = (State.SUBMITTED, State.RUNNING)


@dataclass(slots=True, eq=False)
class HeldRequest(Attempt):
    """A request whose lease this worker holds. Preparation sets either `request` or `refusal`."""

    state: State = State.PREPARING
    refusal: Result | None = None
    interruption: RequestError | None = None
    release: Action | None = None
    preparation: asyncio.Task[None] | None = None
    cutoff: asyncio.Timeout | None = None  # Expiring this stops the preprocessing with `interruption`.
    steps_alone: int = 0
    is_overbooked: bool = False  # It was claimed beside a request that proved wider than its estimate.
    has_output: bool = False
    committed_at: float = 0.0  # Both moments are by `time.monotonic`.
    checkpoint_at: float = 0.0


class DeliveryBudget:
    """Decides when running requests' output is committed. Redis pays for each delivery, whatever its size.

    Streams are delivered together, in rounds that are spaced to stay within the budget. Output that nobody
    streams is saved at checkpoints, since it only spares the next worker some work.
    """

    def __init__(self, deliveries_per_second: float) -> None:
        self._deliveries_per_second = deliveries_per_second
        self._at_once: dict[HeldRequest, None] = {}
        self._next_round: dict[HeldRequest, None] = {}
        self._round_at = 0.0

    def note_output(self, held: HeldRequest, is_first: bool, num_requests: int) -> None:
        # A request that has lost a worker is saved like a stream. If it is poison, it then resumes just
        # short of the crash, and cannot earn an acquittal with tokens that it had made before.
        is_eager = held.claim.is_streamed or held.claim.attempts > 1
        if is_first and (is_eager or num_requests <= LIGHT_LOAD_REQUESTS):
            self._at_once[held] = None
        elif is_eager:
            if not self._next_round:
                self._round_at = min(self._round_at, time.monotonic() + LONGEST_HOLD_SECONDS)
            self._next_round[held] = None

    def forget(self, held: HeldRequest) -> None:
        self._at_once.pop(held, None)
        self._next_round.pop(held, None)

    def seconds_until_round(self, now: float) -> float:
        return self._round_at - now if self._next_round else math.inf

    def take_due(self, now: float) -> dict[HeldRequest, None]:
        due, self._at_once = self._at_once, {}
        if self._next_round and now >= self._round_at:
            self._round_at = now + len(self._next_round) / self._deliveries_per_second
            due, self._next_round = due | self._next_round, {}
        return due


class RequestLifecycle:
    """Every request that this worker holds. `on_change` is told of output to commit, or of more capacity."""

    def __init__(
        self,
        core: CoreClient,
        preprocessor: Preprocessor,
        worker: WorkerInfo,
        metrics: WorkerMetrics,
        on_change: Callable[[], None],
        deliveries_per_second: float = WorkerOptions.delivery_budget,
    ) -> None:
        self._core, self._preprocessor, self._adapters = core, preprocessor, preprocessor.adapters
        self._worker, self._metrics, self._on_change = worker, metrics, on_change
        self._log = structlog.get_logger().bind(worker=worker.name)
        self._held: dict[str, HeldRequest] = {}  # by `_full_id`
        self._by_state: dict[State, dict[HeldRequest, None]] = {state: {} for state in State}  # oldest first
        self._in_core: dict[int, HeldRequest] = {}  # by the core's key
        self._priorities: list[int] = []  # of `_in_core`, sorted
        self._quarantined: HeldRequest | None = None
        self._deliveries = DeliveryBudget(deliveries_per_second)
        self._superseded: list[Commit] = []  # These tell Redis that this worker outlived a lease.
        self._num_terminal = 0
        self._preempted_tokens = 0  # of the largest request that was preempted since a request last ended

    def __len__(self) -> int:
        return len(self._held)

    # 1. Claim

    def capacity(self) -> Capacity:
        """How much the next claim may take. This runs after every step, so it visits no running request."""
        terminal, info, by_state = MAX_TERMINAL - self._num_terminal, self._core.info, self._by_state
        if self._worker.paused or self._quarantined:
            return Capacity(terminal=terminal)
        # A batch's worth of stalled requests is not counted, so that those behind them are still claimed.
        incoming = [held for held in by_state[State.PREPARING] if not held.claim.terminal_error]
        incoming += list(by_state[State.WAITING_FOR_LORA])[info.max_seqs :]
        excess_slow = max(0, len(by_state[State.PREPARING_SLOWLY]) - max(info.max_seqs, MIN_SLOW_LIMIT))
        slots, tokens = self._core.capacity()
        if self._core.load.free_blocks * info.block_size < self._preempted_tokens:
            tokens = 0  # Otherwise this worker would claim the preempted request, and keep it from others.
        # Ending requests are bounded too, in case claims succeed while commits do not.
        max_claims = info.max_seqs + MAX_TERMINAL - len(by_state[State.ENDING])
        return Capacity(
            slots=min(slots - sum(held.claim.width for held in incoming) - excess_slow, max_claims),
            tokens=tokens - sum(held.claim.size for held in incoming) // BYTES_PER_TOKEN,
            terminal=terminal,
            takes_quarantined=True,
            running=len(self._in_core) + len(incoming),
            has_unstarted=bool(incoming or by_state[State.SUBMITTED]),
            preemptible=self._preemptible(incoming) if max_claims > 0 else (),
        )

    def _preemptible(self, incoming: list[HeldRequest]) -> tuple[int, ...]:
        """The priorities that a new claim could preempt, least urgent first.

        One is left out for each more urgent request that has not started yet, since that will preempt it.
        """
        priorities = self._priorities[-MAX_PREEMPTING:] + [held.claim.priority for held in incoming]
        least_urgent = sorted(priorities, reverse=True)[:MAX_PREEMPTING]
        unstarted = (*self._by_state[State.SUBMITTED], *incoming)
        return tuple(least_urgent[sum(held.claim.priority < least_urgent[0] for held in unstarted) :])

    def add(self, claim: Claim) -> None:
        if earlier := self._held.get(_full_id(claim)):  # The lease lapsed, and this worker claimed it again.
            self._lose(earlier)
            self._superseded.append(Commit(earlier.claim, "keep"))
        held = HeldRequest(claim, interruption=claim.terminal_error)
        self._metrics.record_claim(held)
        if claim.quarantined and not claim.terminal_error:
            self._log.warning("running a request alone", request=claim.id, attempts=claim.attempts)
            for other in self._held.values():
                if not other.interruption:
                    self._release(other, "hand_back")
            self._quarantined = held
        elif claim.progress_length and not claim.terminal_error:
            self._log.info("resuming", request=claim.id, attempts=claim.attempts)
        else:
            self._log.debug("claimed", request=claim.id, attempts=claim.attempts)
        self._held[_full_id(claim)], self._by_state[held.state][held] = held, None
        self._num_terminal += claim.terminal_error is not None
        held.preparation = asyncio.create_task(self._prepare(held))

    # 2. Prepare, and submit to the core

    async def _prepare(self, held: HeldRequest) -> None:
        try:
            estimated_width = held.claim.width
            work = await self._preprocess(held)
            if work and self._is_excess(held, estimated_width):
                self._release(held, "hand_back")
            elif work and await self._load_adapter(held, work):
                self._move(held, State.SUBMITTED)
                self._core.add(work)
        except Exception as error:  # A request that cannot even be refused must not be renewed for ever.
            self._log_fault(held, error)
            self._release(held, "abandon")
        held.preparation = None
        # A submitted request wakes nobody, or an empty commit would be in flight as its first token arrives.
        if held.state not in _IN_CORE:
            self._stop(held)
            self._on_change()

    def _is_excess(self, held: HeldRequest, estimated_width: int) -> bool:
        """Whether only a wrong estimate made room for the request. Its next claim knows its real width."""
        if held.claim.width > estimated_width:
            for other in (*self._by_state[State.PREPARING], *self._by_state[State.PREPARING_SLOWLY]):
                other.is_overbooked = True
        return held.is_overbooked and bool(self._in_core) and held.claim.width > self._core.capacity()[0]

    async def _preprocess(self, held: HeldRequest) -> CoreRequest | None:
        """None if the request needs no step: it is refused, interrupted, or complete in its progress."""
        try:
            request = await self._open(held)
        except Exception as error:
            cause = error if isinstance(error, RequestError) else self._internal_error(held, error)
            held.refusal = await self._preprocessor.refuse(held.claim, held.claim.terminal_error or cause)
            return None
        if held.state is State.ENDING:  # Python 3.11 can lose a cancellation that meets a write to Redis.
            return None
        held.request = request
        if held.interruption:
            request.fail(held.interruption.code, held.interruption.message)
            return None
        return request.core_request

    async def _open(self, held: HeldRequest) -> RequestState:
        timer = asyncio.get_running_loop().call_later(SLOW_PREPARATION_SECONDS, self._mark_slow, held)
        try:
            async with asyncio.timeout(None) as held.cutoff:
                return await self._preprocessor.open(held.claim)
        except TimeoutError as error:
            raise held.interruption or error from None
        finally:
            held.cutoff = None
            timer.cancel()
            if held.state is State.PREPARING_SLOWLY:
                self._move(held, State.PREPARING)

    def _mark_slow(self, held: HeldRequest) -> None:
        if held.state is State.PREPARING and not held.claim.terminal_error:
            self._move(held, State.PREPARING_SLOWLY)
            self._on_change()

    async def _load_adapter(self, held: HeldRequest, work: CoreRequest) -> bool:
        """Wait for a LoRA slot and the weights, if there is an adapter. False if the request cannot run."""
        if not work.lora_digest:
            return True
        has_slot = asyncio.Event()
        self._adapters.slots.acquire(work, has_slot.set)
        if not has_slot.is_set():
            self._move(held, State.WAITING_FOR_LORA)
            self._on_change()
            await has_slot.wait()
            self._move(held, State.PREPARING)
        try:
            if await self._adapters.add_weights(work, held.claim.adapter):
                return True
            self._release(held, "hand_back")  # The next claim looks up what the name stands for by then.
        except RequestError as error:
            self._interrupt(held, error)
        return False

    # 3. Run

    def process_step(self, step: StepOutput) -> None:
        """Turn the tokens of a step into output, which waits in each request for its commit."""
        in_core, submitted = self._in_core, self._by_state[State.SUBMITTED]
        self._metrics.record_step(step, in_core)
        on_redis_clock = cache(partial(_shifted, step))  # Each shard's node has a clock of its own.
        for update in step.updates:
            held = in_core.get(update.key)
            if held is None or (request := held.request) is None:
                continue  # The request was aborted while this step ran.
            if submitted and held in submitted:
                self._move(held, State.RUNNING)
            try:
                request.process_output(update, on_redis_clock(held.claim.clock.ahead_ms), self._core)
            except Exception as error:
                self._interrupt(held, self._internal_error(held, error))
            is_first = not held.has_output and _has_output(update)
            held.has_output |= is_first
            self._deliveries.note_output(held, is_first, len(in_core))
            if request.finished:
                self._stop(held)
        for key in step.displaced:
            if (held := in_core.get(key)) and held.request:
                tokens = held.request.prompt_tokens + held.request.longest_sample_tokens
                self._preempted_tokens = max(self._preempted_tokens, tokens)
                self._release(held, "hand_back")
        if (held := self._quarantined) and held.request:
            key = held.request.key
            held.steps_alone += any(update.key == key and _has_output(update) for update in step.updates)
            if held.steps_alone >= QUARANTINE_STEPS:
                self._release(held, "acquit")
        self._on_change()

    # 4. Commit

    def take_commits(self, *, for_all: bool = False) -> list[Commit]:
        """The commits that are due. With `for_all`, there is one for every request, if only a `keep`.

        Any commit renews the request's lease, and learns of its cancel or its deadline.
        """
        now = time.monotonic()
        commits, self._superseded = self._superseded, []
        due = self._deliveries.take_due(now) | self._by_state[State.ENDING]
        for held in self._held.values() if for_all else ():
            if held.has_output and now >= held.checkpoint_at:
                due[held] = None
            elif held not in due:
                commits.append(Commit(held.claim, "keep"))
        return commits + [self._take_commit(held, now) for held in due]

    def silent_claims(self, seconds: float) -> list[Claim]:
        """The claims that have had no output committed for this long."""
        since = time.monotonic() - seconds
        return [held.claim for held in self._held.values() if held.committed_at <= since]

    def seconds_until_commit(self) -> float:
        """Until output that is held back is due. `on_change` is not told of that."""
        return self._deliveries.seconds_until_round(time.monotonic())

    def _take_commit(self, held: HeldRequest, now: float) -> Commit:
        held.committed_at = now
        if held.has_output:
            held.checkpoint_at = now + CHECKPOINT_SECONDS
        result, progress, tokens = held.refusal, None, 0
        if request := held.request:
            try:
                tokens = request.prompt_tokens + request.completion_tokens
                result, progress = request.take_output(leaving=held.release is not None)
            except Exception as error:
                self._log_fault(held, error)
                held.release, tokens = "abandon", 0
        if result is not None and result.finished:
            self._finish(held, result)
            return Commit(held.claim, "finish", result, tokens=tokens)
        if held.release:
            self._remove(held)
            self._log.info("released", request=held.claim.id, action=held.release)
            self._metrics.record_release(held, held.release)
        action: Action = "append" if result is not None or progress else "keep"
        return Commit(held.claim, held.release or action, result, progress, tokens)

    def _finish(self, held: HeldRequest, last: Result) -> None:
        """Fill in what every last result has, even that of a refused request."""
        self._remove(held)
        last.model, last.revision = self._worker.model, self._worker.revision
        usage = last.usage = last.usage or Usage()
        metrics = last.metrics = last.metrics or Metrics()
        metrics.worker, metrics.attempts = self._worker.name, held.claim.attempts
        metrics.finish_ms = max(held.claim.clock.now_ms(), metrics.last_token_ms)
        self._log.info(
            "finished",
            request=held.claim.id,
            outcome=last.error.code if last.error else "finished",
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            attempts=held.claim.attempts,
            **({"cause": before_quotations(last.error.message)} if last.error else {}),
        )
        self._metrics.record_finish(held, last)

    # 5. End early

    def stop(self, claim: Claim, error: RequestError | None) -> None:
        """Act on a commit's reply, which is the error that ends a request, or None if its lease is lost."""
        held = self._held.get(_full_id(claim))
        if held is None or held.claim is not claim:
            return
        if error is None:
            self._lose(held)
        else:
            self._interrupt(held, error)

    def suspect_all(self) -> None:
        """Work for some request has blocked this process, so a lease that has lapsed counts like a crash."""
        for held in self._held.values():
            held.claim.is_suspect = True

    def release_all(self, *, engine_failed: bool) -> None:
        """A failure of the engine counts as an attempt for the requests that were in the core."""
        for held in self._held.values():
            self._release(held, "abandon" if engine_failed and held.state in _IN_CORE else "hand_back")

    def _interrupt(self, held: HeldRequest, error: RequestError) -> None:
        if held.interruption:
            return
        held.interruption = error
        if held.request and not held.request.finished:
            held.request.fail(error.code, error.message)
            self._stop(held)
        # A resumed request finishes its preprocessing, because only that replay gives its usage in full.
        if held.cutoff and not held.claim.progress_length:
            held.cutoff.reschedule(0)
        self._on_change()

    def _release(self, held: HeldRequest, action: Action) -> None:
        held.release = held.release or action
        self._stop(held)
        self._on_change()

    def _lose(self, held: HeldRequest) -> None:
        self._log.warning("lease lost", request=held.claim.id)
        self._metrics.record_release(held, "lease_lost")
        self._remove(held)
        self._on_change()

    def _internal_error(self, held: HeldRequest, error: Exception) -> RequestError:
        self._log_fault(held, error)
        return RequestError("failed", f"the worker failed on this request with {type(error).__name__}")

    def _log_fault(self, held: HeldRequest, error: Exception) -> None:
        self._log.error("fault in the worker", request=held.claim.id, error=where_raised(error))

    # Changes of state

    def _move(self, held: HeldRequest, state: State) -> None:
        del self._by_state[held.state][held]
        self._by_state[state][held] = None
        if held.request and state is State.SUBMITTED:
            self._in_core[held.request.key] = held
            insort(self._priorities, held.claim.priority)
        elif held.request and state is State.ENDING and self._in_core.pop(held.request.key, None):
            self._priorities.remove(held.claim.priority)
            self._core.abort(held.request.key)
        held.state = state

    def _stop(self, held: HeldRequest) -> None:
        """Do no more work for the request, in its task or in the core."""
        if held.state is not State.ENDING:
            if held.preparation:
                held.preparation.cancel()
                held.preparation = None
            self._move(held, State.ENDING)

    def _remove(self, held: HeldRequest) -> None:
        self._stop(held)
        del self._held[_full_id(held.claim)], self._by_state[State.ENDING][held]
        self._deliveries.forget(held)
        self._num_terminal -= held.claim.terminal_error is not None
        if not held.release or not self._held:
            self._preempted_tokens = 0
        if held.request and held.claim.adapter:
            self._adapters.slots.release(held.request.key)
        if self._quarantined is held:
            self._quarantined = None
            self._on_change()


def _full_id(claim: Claim) -> str:
    """An id is unique only within its shard."""
    return claim.prefix + claim.id


def _shifted(step: StepOutput, by_ms: int) -> StepOutput:
    return replace(step, started_ms=step.started_ms + by_ms, finished_ms=step.finished_ms + by_ms)


def _has_output(update: RequestUpdate) -> bool:
    return update.token_id is not None or bool(update.beam_round) or update.pooled is not None
