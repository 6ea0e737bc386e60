"""One request with audio on the text side. It runs a `Generation` for each pass and joins their results."""

import msgspec
from msgspec.structs import replace

from tailrace.logprobs import Logprobs
from tailrace.messages import Metrics, Output, Result, Transcript, Usage
from tailrace.producer.merging import Merger
from tailrace_engine.core_messages import CoreRequest, RequestUpdate, StepOutput
from tailrace_engine.cumulative import CumulativePace
from tailrace_engine.generation import token_matrix
from tailrace_engine.open_request import Core
from tailrace_engine.progress import PROGRESS_VERSION, decode_progress_as
from tailrace_engine.speech.fallback import judge
from tailrace_engine.speech.plan import RATE, Plan
from tailrace_engine.speech.segments import window_segments


class Attempt(msgspec.Struct, omit_defaults=True):
    """Where the fallback stands with the window under way, as of the start of a pass."""

    retries: int = 0
    held: Result | None = None  # The decoded window, if the pass is its probe.


class SpeechProgress(msgspec.Struct, omit_defaults=True):
    """What the passes gave since the last record. It is versioned as `Progress` is.

    Nothing of an attempt has been sent, so a reader that ignores attempts can start the window again.
    """

    v: int
    bounds: list[int] = []  # At the start and after a split, because another host might cut elsewhere.
    results: list[Result] = []  # a finished one ends its pass
    running: bytes | None = None  # progress of the pass that follows the last to end
    attempt: Attempt | None = None  # It comes after `results`, and begins a pass that will be judged.
    attempt_running: bytes | None = None  # The progress of that pass.


class Transcriber:
    """A window that may be decoded again is held back until it has been judged, since sent text is final.

    Audio of several windows has one output, so offsets are only ever shifted for that one.
    """

    def __init__(self, plan: Plan, progress: list[bytes]) -> None:
        self.key = plan.base.key
        self.core_request: CoreRequest | None = None
        self._plan = plan
        self._passes: list[Result] = []  # whole, of those that have ended
        self._windows: list[Result] = []  # those of them that are part of the transcript
        self._this_pass, self._whole, self._unsent = Merger(), Merger(), Merger()
        self._before = Output()  # its offsets and cumulative logprob total the windows that have ended
        self._attempt: Attempt | None = None  # None unless the pass under way will be judged.
        self._discarded_tokens = 0
        self._ran_out = self._finished = self._ended = self._has_new_verdict = False
        self._cumulative = CumulativePace(resumes=bool(progress))
        running = self._restore(progress)
        self._unsaved = SpeechProgress(PROGRESS_VERSION, bounds=[] if progress else plan.bounds.copy())
        self._begin_pass(running)

    @property
    def finished(self) -> bool:
        return self._finished

    @property
    def n(self) -> int:
        return self._plan.options.n

    @property
    def longest_sample_tokens(self) -> int:
        return self._before.offset + (self._generation.longest_sample_tokens if self._in_window else 0)

    @property
    def prompt_tokens(self) -> int:
        return len(self._plan.prompt.token_ids) * (len(self._windows) + self._in_window)

    @property
    def completion_tokens(self) -> int:
        """Unlike the result's usage, this measures work, so it counts the passes that were discarded."""
        ended = sum(map(_completion_tokens, self._windows)) + self._discarded_tokens
        if self._attempt and self._attempt.held:
            return ended + _completion_tokens(self._attempt.held)
        return ended + (self._generation.completion_tokens if self._in_window else 0)

    @property
    def _detecting(self) -> bool:
        return self._plan.prompt.language_place is not None

    @property
    def _in_window(self) -> bool:
        return not (self._detecting or self._finished)

    def absorb(self, update: RequestUpdate, step: StepOutput, core: Core) -> None:
        if self._finished:
            return
        self._generation.absorb(update, step, core)
        if self._generation.finished:
            self._end_pass()
            if not self._finished and self.core_request:
                core.add(self.core_request)

    def fail(self, code: str, message: str) -> None:
        if not self._finished:
            self._generation.fail(code, message)
            self._end_pass()

    def take(self, *, leaving: bool = False) -> tuple[Result | None, bytes | None]:
        if self._ended:
            return None, None
        if self._finished:
            self._ended = True
            return self._last_result(), None
        self._collect()
        unsaved = self._unsaved
        if not (unsaved.results or unsaved.running or unsaved.attempt_running or self._has_new_verdict):
            return None, None
        self._unsaved, self._has_new_verdict = SpeechProgress(PROGRESS_VERSION), False
        outputs = self._take_outputs()
        return Result(outputs=outputs) if outputs else None, msgspec.msgpack.encode(unsaved)

    def _restore(self, progress: list[bytes]) -> list[bytes]:
        """Returns the progress of the pass that was under way."""
        running: list[bytes] = []
        for data in progress:
            record = decode_progress_as(data, SpeechProgress)
            self._plan.bounds = record.bounds or self._plan.bounds
            if self._attempt and (record.results or record.running):
                self._attempt, running = None, []
            for result in record.results:
                self._apply(result)
                if result.finished:
                    running = []
            if record.attempt:
                self._attempt, running = record.attempt, []
            if latest := record.running or record.attempt_running:
                running.append(latest)
        self._unsent = Merger()
        return running

    def _begin_pass(self, progress: list[bytes]) -> None:
        plan, number = self._plan, len(self._windows)
        # A window that has progress but no attempt has been partly sent, so it goes on unjudged.
        if plan.has_fallback and not (self._detecting or self._attempt or progress):
            self._attempt = self._unsaved.attempt = Attempt()
        if self._detecting:
            self._generation = plan.detection(progress)
        elif self._attempt is None:
            self._generation = plan.window(number, self._before.offset, progress)
        elif self._attempt.held:
            self._generation = plan.probe(number, progress)
        else:
            self._generation = plan.attempt(number, self._before.offset, self._attempt.retries, progress)
        self.core_request = self._generation.core_request
        if self._generation.finished:  # its progress fills this engine's lower context limit
            self._end_pass()

    def _end_pass(self) -> None:
        self._collect()
        if not self._finished:
            self._begin_pass([])

    def _collect(self) -> None:
        result, running = self._generation.take()
        if self._attempt is None:
            self._unsaved.running = running
        else:
            self._unsaved.attempt_running = running
            result = result and self._end_attempt(self._attempt, result)
        if result is not None:
            self._unsaved.results.append(result)
            self._apply(result)

    def _end_attempt(self, attempt: Attempt, result: Result) -> Result | None:
        """Judge a pass by its whole `result`. Returns the window if it is settled."""
        plan, number, window = self._plan, len(self._windows), attempt.held or result
        probe = result.outputs[0] if attempt.held else None
        action, cut, self._has_new_verdict = "keep", 0, True
        if not result.error:
            action, cut = judge(plan, number, attempt.retries, self._before.offset, window.outputs[0], probe)
        if attempt.held:
            self._passes.append(result)
        if action in ("split", "retry", "drop"):
            self._discarded_tokens += _completion_tokens(window)
        if action in ("keep", "drop"):
            self._attempt = self._unsaved.attempt = None
            return self._as_asked(replace(window, error=result.error), is_silent=action == "drop")
        if action == "probe":
            self._attempt = self._unsaved.attempt = Attempt(attempt.retries, held=window)
            return None
        self._passes.append(window)
        self._attempt = self._unsaved.attempt = Attempt(attempt.retries + 1 if action == "retry" else 0)
        if action == "split":
            plan.bounds.insert(number + 1, cut)
            self._unsaved.bounds = plan.bounds.copy()
        return None

    def _as_asked(self, window: Result, *, is_silent: bool) -> Result:
        """A judged window without the logprob that only judging needed, and without words if it is silent."""
        options, output = self._plan.options, window.outputs[0]
        if is_silent:
            logprobs = Logprobs() if options.reports_logprobs else None
            output = Output(finish_reason="stop", cumulative_logprob=0.0, logprobs=logprobs)
        if options.params.logprobs is None and not options.params.beam_width:
            output = replace(output, cumulative_logprob=None)
        if window.error:
            output = replace(output, finish_reason="abort")
        return replace(window, outputs=[output], usage=None if is_silent else window.usage)

    def _apply(self, result: Result) -> None:
        """Take in the next result of the pass under way, live or from stored progress."""
        self._this_pass.add(result)
        if result.finished:
            self._passes.append(self._this_pass.snapshot())
            self._this_pass = Merger()
        if not self._detecting:
            self._apply_to_window(result)
        elif result.error:
            self._add_outputs([Output(index=index, finish_reason="abort") for index in range(self.n)])
            self._finished = True
        elif result.finished:
            self._plan.set_language(result.outputs[0].token_ids[0])

    def _apply_to_window(self, result: Result) -> None:
        outputs = [_shifted(output, self._before) for output in result.outputs]
        if result.finished:
            self._end_window(self._passes[-1], outputs[0])
        self._add_outputs(outputs)

    def _end_window(self, window: Result, last: Output) -> None:
        """Gives `last`, the window's last output, the finish reason of the whole request."""
        self._windows.append(window)
        self._before = Output(
            offset=self._before.offset + max(len(output.token_ids) for output in window.outputs),
            text_offset=self._before.text_offset + len(window.outputs[0].text.encode()),
            cumulative_logprob=last.cumulative_logprob,
        )
        is_last_window = len(self._windows) == len(self._plan.bounds) - 1
        if is_last_window or window.error or last.stop_reason is not None:
            self._finished = True
            if self._ran_out and last.finish_reason == "stop":
                last.finish_reason = "length"
        elif self._before.offset == self._plan.max_tokens:
            self._finished, last.finish_reason = True, "length"
        else:
            self._ran_out |= last.finish_reason == "length"
            last.finish_reason = None

    def _add_outputs(self, outputs: list[Output]) -> None:
        for merger in self._whole, self._unsent:
            merger.add(Result(outputs=outputs))

    def _take_outputs(self) -> list[Output]:
        kind, unsent, self._unsent = self._plan.options.kind, self._unsent, Merger()
        if kind == "delta":
            return unsent.snapshot().outputs
        size = self._plan.options.values_per_token * self.completion_tokens
        is_due = self._finished or (kind == "cumulative" and self._cumulative.is_due(size))
        return self._whole.snapshot().outputs if is_due else []

    def _last_result(self) -> Result:
        plan = self._plan
        cached_tokens = sum(window.usage.cached_tokens for window in self._windows if window.usage)
        result = replace(
            self._passes[-1],
            outputs=self._take_outputs(),
            usage=Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=sum(map(_completion_tokens, self._windows)),
                cached_tokens=cached_tokens,
            ),
            metrics=self._metrics(),
            transcript=Transcript(
                language=plan.tokens.language_of(plan.prompt.token_ids),
                duration=len(plan.samples) / RATE,
                segments=[
                    segment
                    for number, window in enumerate(self._windows)
                    for output in window.outputs
                    if output.finish_reason != "abort" and output.token_ids
                    for segment in window_segments(plan, number, output)
                ],
            ),
        )
        if plan.options.returns_token_matrix and result.error is None:
            result.token_matrix = token_matrix([o.token_ids for o in self._whole.snapshot().outputs])
        return result

    def _metrics(self) -> Metrics:
        passes = [result.metrics for result in self._passes if result.metrics]
        windows = [result.metrics for result in self._windows if result.metrics]
        return replace(
            min(passes, key=lambda metrics: metrics.finish_ms),
            first_token_ms=windows[0].first_token_ms if windows else 0,
            last_token_ms=max((metrics.last_token_ms for metrics in windows), default=0),
            finish_ms=max(metrics.finish_ms for metrics in passes),
            scheduler_seconds=sum(metrics.scheduler_seconds for metrics in passes),
            forward_seconds=sum(metrics.forward_seconds for metrics in passes),
            execute_seconds=sum(metrics.execute_seconds for metrics in passes),
        )


def _completion_tokens(window: Result) -> int:
    return window.usage.completion_tokens if window.usage else 0


def _shifted(output: Output, before: Output) -> Output:
    logprob = before.cumulative_logprob
    if output.cumulative_logprob is not None:
        logprob = (logprob or 0.0) + output.cumulative_logprob
    return replace(
        output,
        offset=before.offset + output.offset,
        text_offset=before.text_offset + output.text_offset,
        cumulative_logprob=logprob,
    )
