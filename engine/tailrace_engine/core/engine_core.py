"""The part of the engine that knows only tokens: schedule a step, run it, and report what it gave."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Failure
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.core.grammars import Grammars
from tailrace_engine.core.scheduler import Scheduler
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.core.sequence_group import BeamGroup, SequenceGroup
from tailrace_engine.messages import CoreRequest, Load, RequestUpdate, StepOutput
from tailrace_engine.step_plan import Runner, StepPlan, StepResult


class Plugin:
    """How an optional feature, such as speculation or KV transfer, takes part in every step.

    Each method does nothing unless it is overridden. `sequences` has the sequence of each span.
    """

    @property
    def has_work(self) -> bool:
        """Whether the plugin needs steps even when no sequence does."""
        return False

    def before_schedule(self) -> None:
        pass

    def after_schedule(self, plan: StepPlan) -> None:
        """A plan with no spans and no swaps is run only if a plugin attaches something to it."""

    def after_step(self, plan: StepPlan, sequences: list[Sequence], result: StepResult) -> None:
        """The sequences have received the step's tokens."""

    def report(self, load: Load) -> None:
        """Attach the plugin's own counts."""

    def reset(self, epoch: str) -> None:
        """The prefix cache is about to be emptied, and no earlier KV may be reused."""


class _Step(NamedTuple):
    plan: StepPlan
    sequences: list[Sequence]  # one for each span
    started_ms: int
    scheduler_seconds: float
    wait: Callable[[], StepResult]


class EngineCore:
    """`tailrace_engine.startup` makes one, and fills in `plugins` and `group_types` from the options."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, runner: Runner) -> None:
        self.runner, self.info = runner, runner.info
        self.scheduler = Scheduler(self.info, config.prefix_caching, config.speculative_tokens)
        self.grammars = Grammars(checkpoint.folder, self.info.vocabulary_size)
        self.plugins: list[Plugin] = []
        # A request with an attachment of one of these names gets that feature's own kind of group.
        self.group_types: dict[str, Callable[[CoreRequest], SequenceGroup]] = {}
        self._groups: dict[int, SequenceGroup] = {}  # by the request's key
        self._in_flight: deque[_Step] = deque()
        run_ahead = self.info.device != "cpu" if config.run_ahead is None else config.run_ahead
        self._max_in_flight = max(self.info.stages, 2 if run_ahead else 1)
        self._is_idle = True  # The last call of `step` had nothing to launch or to read.
        self._has_seen_grammar = False
        self._num_added = self._num_steps = 0

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._in_flight) or any(p.has_work for p in self.plugins)

    def add(self, request: CoreRequest) -> None:
        """The frontend has checked the request, so it fits the context and the KV cache."""
        group = self._groups[request.key] = self._new_group(request)
        if self.info.stages > 1:  # A pipeline's stages learn each sampled token from the host.
            for sequence in group.sequences.values():
                sequence.lockstep = True
        self._has_seen_grammar |= request.params.grammar is not None
        self._num_added += 1
        self._is_idle = False

    def abort(self, key: int, index: int | None = None) -> None:
        """Free a request's blocks, or one sample's. A request that has ended already is ignored."""
        if group := self._groups.get(key):
            group.finish(index)
            if not group.sequences:
                del self._groups[key]

    def step(self) -> StepOutput:
        """Launch a step, and read the oldest one in flight. They are the same, unless steps run ahead."""
        updates = self._poll_grammars()
        launched = self._can_schedule() and self._schedule_and_launch()
        self._is_idle = not self._in_flight
        if self._is_idle or (launched and len(self._in_flight) < self._max_in_flight):
            return StepOutput(updates, self.load(), displaced=self.scheduler.take_displaced())
        step = self._in_flight.popleft()
        result = step.wait()
        self._update_sequences(step, result, updates)
        self._num_steps += 1
        return StepOutput(
            updates,
            self.load(),
            number=self._num_steps,
            started_ms=step.started_ms,
            finished_ms=_now_ms(),
            scheduler_seconds=step.scheduler_seconds,
            forward_seconds=result.forward_seconds,
            execute_seconds=result.execute_seconds,
            displaced=self.scheduler.take_displaced(),
        )

    def load(self) -> Load:
        scheduler = self.scheduler
        sequence_capacity, token_capacity = scheduler.capacity()
        load = Load(
            added=self._num_added,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            free_blocks=scheduler.kv.num_free_blocks,
            sequence_capacity=sequence_capacity,
            token_capacity=token_capacity,
            computed_tokens=scheduler.computed_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
        )
        for plugin in self.plugins:
            plugin.report(load)
        return load

    def reset_prefix_cache(self, epoch: str | None = None) -> int:
        """No later request reuses KV from before now, and running ones go on. Returns the blocks dropped.

        Engines that are given the same new `epoch` go on sharing KV with each other.
        """
        for plugin in self.plugins:
            plugin.reset(epoch or secrets.token_hex(16))
        for group in self._groups.values():
            group.resalt(secrets.token_hex(16))
        return self.scheduler.kv.reset_prefix_cache()

    def _new_group(self, request: CoreRequest) -> SequenceGroup:
        for name in request.attachments.keys() & self.group_types.keys():
            return self.group_types[name](request)
        if request.params.beam_width:
            return BeamGroup(request, self.scheduler, self.grammars)
        return SequenceGroup(request, request.outputs, self.scheduler, self.grammars)

    def _poll_grammars(self) -> list[RequestUpdate]:
        """Let the sequences whose masks are ready run again. Returns the failures of other grammars."""
        if not self._has_seen_grammar:
            return []
        return [self._fail(sequence, error) for sequence, error in self.grammars.resume_ready(self._is_idle)]

    def _can_schedule(self) -> bool:
        """Positions after drafts are unknown until they are verified. Only a pipeline plans around them."""
        if not self._in_flight or self.info.stages > 1:
            return True
        return not any(span.num_drafts for span in self._in_flight[0].plan.spans)

    def _schedule_and_launch(self) -> bool:
        """False if there is nothing to run."""
        started_ms, started = _now_ms(), time.perf_counter()
        for plugin in self.plugins:
            plugin.before_schedule()
        plan, sequences = self.scheduler.schedule()
        sample = 0
        for span, sequence in zip(plan.spans, sequences, strict=True):
            if span.samples:
                if sequence.lockstep:
                    self._groups[sequence.request.key].add_host_inputs(sequence, span, sample, plan)
                sample += 1 + span.num_drafts
        for plugin in self.plugins:
            plugin.after_schedule(plan)
        if not (plan.spans or plan.blocks.swap_out or plan.blocks.swap_in or plan.attachments):
            return False
        seconds = time.perf_counter() - started
        self._in_flight.append(_Step(plan, sequences, started_ms, seconds, self.runner.launch(plan)))
        return True

    def _update_sequences(self, step: _Step, result: StepResult, updates: list[RequestUpdate]) -> None:
        sample = 0
        for span, sequence in zip(step.plan.spans, step.sequences, strict=True):
            sequence.steps_in_flight -= 1
            sequence.num_unread_tokens -= span.samples
            if not sequence.finished:
                group = self._groups[sequence.request.key]
                try:
                    group.update(sequence, span, sample, result, updates)
                except RequestError as error:
                    updates.append(self._fail(sequence, error))
                if not group.sequences:
                    self._groups.pop(sequence.request.key, None)
            if span.samples:
                sample += 1 + span.num_drafts
        for plugin in self.plugins:
            plugin.after_step(step.plan, step.sequences, result)

    def _fail(self, sequence: Sequence, error: RequestError) -> RequestUpdate:
        self.abort(sequence.request.key)
        return RequestUpdate(sequence.request.key, sequence.index, failure=Failure(error.code, error.message))


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
