"""Runs the passes over a request's audio in turn, and joins their results into one transcript."""

import msgspec
from msgspec.structs import replace

from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Metrics, Output, Request, Result, Segment, Transcript, Usage
from tailrace.wire.results import Merger
from tailrace_engine.frontend.output_processor import Core, token_matrix
from tailrace_engine.frontend.pacing import CumulativePacer
from tailrace_engine.frontend.progress import PROGRESS_VERSION, decode_progress
from tailrace_engine.frontend.sampling_params import num_outputs, output_kind
from tailrace_engine.frontend.tokenizer import Detokenizer
from tailrace_engine.messages import CoreRequest, RequestUpdate, StepOutput
from tailrace_engine.multimodal.speech.audio import SAMPLE_RATE
from tailrace_engine.multimodal.speech.passes import Passes

_SECONDS_PER_TIMESTAMP = 0.02


class Attempt(msgspec.Struct, omit_defaults=True):
    """The fallback's state for the current window, as of the start of a pass."""

    retries: int = 0
    held: Result | None = None  # The decoded window, if the pass is its probe.


class SpeechProgress(msgspec.Struct, omit_defaults=True):
    """What the passes gave since the last delta was stored. It has the same version as `Progress`.

    Nothing of an attempt has been sent, so a reader that ignores attempts can start the window again.
    """

    v: int
    bounds: list[int] = []  # Stored at the start and after a split, since another host might cut elsewhere.
    results: list[Result] = []  # A finished result ends its pass.
    running: bytes | None = None  # progress of the pass that follows the last to end
    attempt: Attempt | None = None  # This follows `results`, and begins a pass that the fallback will check.
    attempt_running: bytes | None = None  # The progress of that pass.


class TranscriptionState:
    """The `RequestState` of a request with audio.

    Sent text is final, so a window that may be decoded again is held back until the fallback has checked it.
    Audio of several windows has only one output, so only that output's offsets are ever shifted.
    """

    def __init__(self, request: Request, passes: Passes, progress: list[bytes]) -> None:
        self.key, self.n = passes.base.key, num_outputs(passes.sampling)
        self._kind = output_kind(passes.sampling, request.output)
        self._returns_matrix = request.return_token_matrix
        self.core_request: CoreRequest | None = None
        self._passes = passes
        self._pass_results: list[Result] = []  # the whole result of each pass that has ended
        self._windows: list[Result] = []  # the pass results that are part of the transcript
        self._this_pass, self._whole, self._unsent = Merger(), Merger(), Merger()
        self._before = Output()  # Its offsets and cumulative logprob are totals over the ended windows.
        self._attempt: Attempt | None = None  # None unless the fallback will check the current pass.
        self._discarded_tokens = 0
        self._ran_out = self.finished = self._last_taken = self._has_new_decision = False
        self._pacer = CumulativePacer(passes.base.params, resumes=bool(progress))
        running = self._restore(progress)
        self._unsaved = SpeechProgress(PROGRESS_VERSION, bounds=[] if progress else passes.bounds.copy())
        self._begin_pass(running)

    @property
    def longest_sample_tokens(self) -> int:
        return self._before.offset + (self._generation.longest_sample_tokens if self._in_window else 0)

    @property
    def prompt_tokens(self) -> int:
        return len(self._passes.prompt.token_ids) * (len(self._windows) + self._in_window)

    @property
    def completion_tokens(self) -> int:
        """Unlike the result's usage, this measures work, so it counts the passes that were discarded."""
        ended = sum(map(_completion_tokens, self._windows)) + self._discarded_tokens
        if self._attempt and self._attempt.held:
            return ended + _completion_tokens(self._attempt.held)
        return ended + (self._generation.completion_tokens if self._in_window else 0)

    @property
    def _detecting(self) -> bool:
        return self._passes.prompt.language_position is not None

    @property
    def _in_window(self) -> bool:
        return not (self._detecting or self.finished)

    def process_output(self, update: RequestUpdate, step: StepOutput, core: Core) -> None:
        if self.finished:
            return
        self._generation.process_output(update, step, core)
        if self._generation.finished:
            self._end_pass()
            if not self.finished and self.core_request:
                core.add(self.core_request)

    def fail(self, code: str, message: str) -> None:
        if not self.finished:
            self._generation.fail(code, message)
            self._end_pass()

    def take_output(self, *, leaving: bool = False) -> tuple[Result | None, bytes | None]:
        if self._last_taken:
            return None, None
        if self.finished:
            self._last_taken = True
            return self._last_result(), None
        self._collect()
        unsaved = self._unsaved
        if not (unsaved.results or unsaved.running or unsaved.attempt_running or self._has_new_decision):
            return None, None
        self._unsaved, self._has_new_decision = SpeechProgress(PROGRESS_VERSION), False
        outputs = self._take_outputs()
        return Result(outputs=outputs) if outputs else None, msgspec.msgpack.encode(unsaved)

    def _restore(self, progress: list[bytes]) -> list[bytes]:
        """Returns the progress of the pass that was under way."""
        running: list[bytes] = []
        for data in progress:
            record = decode_progress(data, SpeechProgress)
            self._passes.bounds = record.bounds or self._passes.bounds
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
        passes, number = self._passes, len(self._windows)
        # A window that has progress but no attempt has been partly sent, so it goes on with no fallback.
        if passes.has_fallback and not (self._detecting or self._attempt or progress):
            self._attempt = self._unsaved.attempt = Attempt()
        if self._detecting:
            self._generation = passes.detect_language(progress)
        elif self._attempt and self._attempt.held:
            self._generation = passes.probe(number, progress)
        else:
            retries = self._attempt.retries if self._attempt else None
            self._generation = passes.decode(number, self._before.offset, progress, retries)
        self.core_request = self._generation.core_request
        if self._generation.finished:  # The stored progress fills this engine's lower context limit.
            self._end_pass()

    def _end_pass(self) -> None:
        self._collect()
        if not self.finished:
            self._begin_pass([])

    def _collect(self) -> None:
        result, running = self._generation.take_output()
        if self._attempt is None:
            self._unsaved.running = running
        else:
            self._unsaved.attempt_running = running
            result = result and self._end_attempt(self._attempt, result)
        if result is not None:
            self._unsaved.results.append(result)
            self._apply(result)

    def _end_attempt(self, attempt: Attempt, result: Result) -> Result | None:
        """Apply the fallback to a pass's whole `result`. Returns the window's result once it is final."""
        passes, number, window = self._passes, len(self._windows), attempt.held or result
        probe = result.outputs[0] if attempt.held else None
        action, cut, self._has_new_decision = "keep", 0, True
        if not result.error:
            action, cut = passes.decide(
                number, attempt.retries, self._before.offset, window.outputs[0], probe
            )
        if attempt.held:
            self._pass_results.append(result)
        if action in ("split", "retry", "drop"):
            self._discarded_tokens += _completion_tokens(window)
        if action in ("keep", "drop"):
            self._attempt = self._unsaved.attempt = None
            return self._as_asked(replace(window, error=result.error), is_silent=action == "drop")
        if action == "probe":
            self._attempt = self._unsaved.attempt = Attempt(attempt.retries, held=window)
            return None
        self._pass_results.append(window)
        self._attempt = self._unsaved.attempt = Attempt(attempt.retries + 1 if action == "retry" else 0)
        if action == "split":
            passes.bounds.insert(number + 1, cut)
            self._unsaved.bounds = passes.bounds.copy()
        return None

    def _as_asked(self, window: Result, *, is_silent: bool) -> Result:
        """Remove the logprob that only the fallback needed, and the words of a silent window."""
        params, output = self._passes.base.params, window.outputs[0]
        if is_silent:
            logprobs = None if self._passes.sampling.logprobs is None else Logprobs()
            output = Output(finish_reason="stop", cumulative_logprob=0.0, logprobs=logprobs)
        if params.logprobs is None and not params.beam_width:
            output = replace(output, cumulative_logprob=None)
        if window.error:
            output = replace(output, finish_reason="abort")
        return replace(window, outputs=[output], usage=None if is_silent else window.usage)

    def _apply(self, result: Result) -> None:
        """Take in the next result of the pass under way, live or from stored progress."""
        self._this_pass.add(result)
        if result.finished:
            self._pass_results.append(self._this_pass.snapshot())
            self._this_pass = Merger()
        if not self._detecting:
            outputs = [_shifted(output, self._before) for output in result.outputs]
            if result.finished:
                self._end_window(self._pass_results[-1], outputs[0])
            self._add_outputs(outputs)
        elif result.error:
            self._add_outputs([Output(index=index, finish_reason="abort") for index in range(self.n)])
            self.finished = True
        elif result.finished:
            self._passes.set_language(result.outputs[0].token_ids[0])

    def _end_window(self, window: Result, last: Output) -> None:
        """Gives `last`, the window's last output, the finish reason of the whole request."""
        self._windows.append(window)
        self._before = Output(
            offset=self._before.offset + max(len(output.token_ids) for output in window.outputs),
            text_offset=self._before.text_offset + len(window.outputs[0].text.encode()),
            cumulative_logprob=last.cumulative_logprob,
        )
        is_last_window = len(self._windows) == len(self._passes.bounds) - 1
        if is_last_window or window.error or last.stop_reason is not None:
            self.finished = True
            if self._ran_out and last.finish_reason == "stop":
                last.finish_reason = "length"
        elif self._before.offset == self._passes.max_tokens:
            self.finished, last.finish_reason = True, "length"
        else:
            self._ran_out |= last.finish_reason == "length"
            last.finish_reason = None

    def _add_outputs(self, outputs: list[Output]) -> None:
        for merger in self._whole, self._unsent:
            merger.add(Result(outputs=outputs))

    def _take_outputs(self) -> list[Output]:
        kind, unsent, self._unsent = self._kind, self._unsent, Merger()
        if kind == "delta":
            return unsent.snapshot().outputs
        is_due = self.finished or (kind == "cumulative" and self._pacer.is_due(self.completion_tokens))
        return self._whole.snapshot().outputs if is_due else []

    def _last_result(self) -> Result:
        passes = self._passes
        cached_tokens = sum(window.usage.cached_tokens for window in self._windows if window.usage)
        result = replace(
            self._pass_results[-1],
            outputs=self._take_outputs(),
            usage=Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=sum(map(_completion_tokens, self._windows)),
                cached_tokens=cached_tokens,
            ),
            metrics=self._metrics(),
            transcript=Transcript(
                language=passes.tokens.language_of(passes.prompt.token_ids),
                duration=len(passes.audio) / SAMPLE_RATE,
                segments=[
                    segment
                    for number, window in enumerate(self._windows)
                    for output in window.outputs
                    if output.finish_reason != "abort" and output.token_ids
                    for segment in _window_segments(passes, number, output)
                ],
            ),
        )
        if self._returns_matrix and result.error is None:
            result.token_matrix = token_matrix([o.token_ids for o in self._whole.snapshot().outputs])
        return result

    def _metrics(self) -> Metrics:
        passes = [result.metrics for result in self._pass_results if result.metrics]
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


def _window_segments(passes: Passes, number: int, output: Output) -> list[Segment]:
    """Split a window's output at any timestamps. The segments' texts add up to the output's."""
    rules = passes.tokens.rules(passes.prompt)
    window_start, window_end = (bound / SAMPLE_RATE for bound in passes.bounds[number : number + 2])
    detokenizer = Detokenizer(passes.tokenizer, [], passes.sampling.skip_special_tokens is not False)
    spans: list[tuple[float, float]] = []
    text_cuts, token_cuts = [0], [0]
    start, characters, has_words = window_start, 0, False
    for count, token_id in enumerate(output.token_ids, 1):
        characters += len(detokenizer.push(token_id))
        has_words = has_words or token_id < rules.end
        if token_id >= rules.first_timestamp:
            moment = window_start + (token_id - rules.first_timestamp) * _SECONDS_PER_TIMESTAMP
            moment = min(moment, window_end)
            if has_words:
                spans.append((start, moment))
                text_cuts.append(characters)
                token_cuts.append(count)
            start, has_words = moment, False
    ran_out = output.finish_reason == "length"
    if has_words or ran_out or not spans:
        spans.append((start, window_end))
    text_cuts[len(spans) :], token_cuts[len(spans) :] = [len(output.text)], [len(output.token_ids)]
    segments = [
        Segment(
            index=output.index,
            start=round(start, 3),
            end=round(end, 3),
            text=output.text[text_cuts[place] : text_cuts[place + 1]],
            token_count=token_cuts[place + 1] - token_cuts[place],
        )
        for place, (start, end) in enumerate(spans)
    ]
    segments[-1].truncated = ran_out
    return segments
