"""Turns the core's updates into results, and into the progress from which a request can resume."""

import time
from collections.abc import Callable
from typing import Protocol

import msgspec
import numpy as np
from msgspec.structs import replace

from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Failure, FinishReason, Metrics, Output, Request, Result, Sampling, Usage
from tailrace.wire.parsed import ParsedLengths
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.frontend.hidden_states import HiddenStates
from tailrace_engine.frontend.logprobs import PromptLogprobs, append_logprobs
from tailrace_engine.frontend.pacing import CumulativePacer
from tailrace_engine.frontend.parsing.parsed_output import ParsedOutput
from tailrace_engine.frontend.progress import (
    INPUT_RULES,
    PROGRESS_VERSION,
    Progress,
    SampleProgress,
    decode_progress,
)
from tailrace_engine.frontend.sampling_params import num_outputs, num_samples, output_kind, stop_strings
from tailrace_engine.frontend.stop_strings import StopStrings
from tailrace_engine.frontend.tokenizer import Detokenizer, Tokenizer
from tailrace_engine.messages import BeamMove, CoreRequest, RequestUpdate, StepOutput, TokenLogprobs
from tailrace_engine.sampling.beam_search import BeamSearch

_NOTHING_PARSED = ParsedLengths()


class Core(Protocol):
    """An `EngineCore`, or a worker's client of one."""

    def add(self, request: CoreRequest) -> None: ...

    def abort(self, key: int, index: int | None = None) -> None: ...


class RequestState(Protocol):
    """What a worker or an `Engine` holds for each request, whatever its task."""

    key: int
    n: int
    core_request: CoreRequest | None  # The holder adds this to the core. None if the progress was complete.

    @property
    def finished(self) -> bool:
        """True once the core has nothing more to do, so that `take_output` gives the last result."""

    @property
    def longest_sample_tokens(self) -> int: ...

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def completion_tokens(self) -> int: ...

    def process_output(self, update: RequestUpdate, step: StepOutput, core: Core) -> None:
        """Apply an update. This may abort a sample in `core` at a stop string, or give `core` more work."""

    def fail(self, code: str, message: str) -> None: ...

    def take_output(self, *, leaving: bool = False) -> tuple[Result | None, bytes | None]:
        """What is new since the last call: a result to send, and the progress to store in the same write.

        If the request is `leaving` this engine, no progress is held back for later.
        """


class RequestTimer:
    """Adds up the times of the steps that a request was in."""

    def __init__(self, arrival_ms: int) -> None:
        self.metrics = Metrics(arrival_ms=arrival_ms)
        self._last_step = -1

    def count(self, step: StepOutput) -> None:
        if step.number == self._last_step:  # Several of a request's sequences may share a step.
            return
        self._last_step, metrics = step.number, self.metrics
        if not metrics.first_scheduled_ms:
            metrics.first_scheduled_ms = step.started_ms
            metrics.queue_seconds = max(0, step.started_ms - metrics.arrival_ms) / 1000
        metrics.scheduler_seconds += step.scheduler_seconds
        metrics.forward_seconds += step.forward_seconds
        metrics.execute_seconds += step.execute_seconds

    def final(self) -> Metrics:
        return replace(self.metrics, finish_ms=time.time_ns() // 1_000_000)


class GenerationState:
    """The `RequestState` of a request that generates tokens."""

    def __init__(
        self,
        request: Request,
        core_request: CoreRequest,
        tokenizer: Tokenizer,
        checkpoint: Checkpoint,
        progress: list[bytes],
        states: HiddenStates | None = None,
        new_parser: Callable[[], ParsedOutput] | None = None,
        *,
        asked_for_beams: bool = True,
    ) -> None:
        """Usage counts every beam's tokens, unless the beams are the model's choice and not the caller's."""
        sampling, params = request.sampling or Sampling(), core_request.params
        self.key, self.n = core_request.key, num_outputs(sampling)
        prompt = _source_tokens(core_request) or core_request.prompt_token_ids
        self.prompt_tokens = len(prompt)
        self._params, self._lora_digest, self._checkpoint = params, core_request.lora_digest, checkpoint
        self._kind = kind = output_kind(sampling, request.output)
        self._returns_matrix, self._continuous_usage = request.return_token_matrix, request.continuous_usage
        self._lora, self._parallel_tool_calls = request.lora or "", request.parallel_tool_calls
        # The first delta has the prompt's IDs, and it was stored together with the first progress.
        returns_prompt = request.return_prompt_token_ids and not (progress and kind == "delta")
        self._unsent_prompt = prompt if returns_prompt else None
        self._samples = [
            SampleState(
                index,
                sampling,
                core_request,
                tokenizer,
                kind != "delta",
                new_parser() if new_parser else None,
            )
            for index in range(num_samples(sampling))
        ]
        self._num_unfinished = len(self._samples)
        self._beams = BeamSearch(params, core_request.prompt_token_ids) if params.beam_width else None
        self._pacer = CumulativePacer(params, resumes=bool(progress)) if kind == "cumulative" else None
        self._states, self._asked_for_beams = states, asked_for_beams
        self._prompt_logprobs = None
        if params.prompt_logprobs is not None:
            self._prompt_logprobs = PromptLogprobs(
                None if sampling.detokenize is False else tokenizer,
                self.prompt_tokens,
                is_sent_later=kind != "delta" and params.max_tokens > 0,
            )
        self._failure: Failure | None = None
        self._cached_tokens: int | None = None
        self._timer = RequestTimer(core_request.arrival_ms)
        self._unsaved = Progress(PROGRESS_VERSION)
        self._changed: dict[int, SampleState] = {}  # the samples with output that has not been taken
        self._start_saved = self._last_taken = False

        beam_rounds = []
        for data in progress:
            self._restore(saved := decode_progress(data, Progress))
            beam_rounds += saved.beam_rounds
        self.core_request = None if self.finished else self._remaining_work(core_request, beam_rounds)

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    @property
    def longest_sample_tokens(self) -> int:
        return max((len(sample.token_ids) for sample in self._samples), default=0)

    @property
    def completion_tokens(self) -> int:
        return self._beams.token_count if self._beams else sum([len(s.token_ids) for s in self._samples])

    def process_output(self, update: RequestUpdate, step: StepOutput, core: Core) -> None:
        if not self._num_unfinished:
            return
        if update.failure is not None:
            self.fail(update.failure.code, update.failure.message)
            return
        self._timer.count(step)
        if self._cached_tokens is None:
            self._cached_tokens = update.cached_tokens
        if update.states is not None and self._states:
            self._unsaved.rows.append((update.index, update.states.rows.tobytes()))
            self._states.add(*self._unsaved.rows[-1])
        if self._prompt_logprobs and not self._prompt_logprobs.is_complete:
            self._add_prompt_logprobs(self._prompt_logprobs, update)
        if update.beam_round is not None:
            self._unsaved.beam_rounds.append(update.beam_round)
            self._apply_beam_round(update.beam_round)
        elif update.token_id is None:
            return
        elif (sample := self._samples[update.index]).finish_reason is None:
            # The core sees no text, so it goes on sampling after a stop string until the abort arrives.
            if sample.push(update.token_id, update.logprobs):
                core.abort(self.key, update.index)
            self._changed[update.index] = sample
            self._num_unfinished -= sample.finish_reason is not None
        metrics = self._timer.metrics
        metrics.first_token_ms = metrics.first_token_ms or step.finished_ms
        metrics.last_token_ms = step.finished_ms

    def fail(self, code: str, message: str) -> None:
        if not self.finished:
            self._failure = Failure(code, message)
            self._finish_samples("abort")

    def take_output(self, *, leaving: bool = False) -> tuple[Result | None, bytes | None]:
        if self._last_taken:
            return None, None
        if self.finished:
            self._last_taken = True
            return self._last_result(), None
        if not (self._changed or self._unsaved.beam_rounds or self._unsaved.prompt_logprobs is not None):
            return None, None
        is_due = self._kind == "delta" or self._is_cumulative_due()
        return self._result() if is_due else None, self._save()

    def _is_cumulative_due(self) -> bool:
        prompt = self._prompt_logprobs
        others = len(self._samples) + (len(prompt.logprobs.token_ids) if prompt and prompt.is_complete else 0)
        return self._pacer is not None and self._pacer.is_due(self.completion_tokens, others)

    def _result(self) -> Result:
        is_delta, prompt = self._kind == "delta", self._prompt_logprobs
        if is_delta:
            result = Result(outputs=[sample.delta() for sample in self._changed.values()])
        else:
            result = Result(outputs=[s.whole(index) for index, s in enumerate(self._returned_samples())])
        result.parallel_tool_calls = self._parallel_tool_calls
        if prompt and prompt.is_complete and (not is_delta or self._unsaved.prompt_logprobs is not None):
            result.prompt_logprobs = prompt.logprobs
        if self._unsent_prompt and (is_delta or self.finished):
            result.prompt_token_ids, self._unsent_prompt = self._unsent_prompt, None
        if self.finished or self._continuous_usage:
            generated = self.completion_tokens
            if self._beams and not self._asked_for_beams and self._failure is None:
                generated = sum(len(sample.token_ids) for sample in self._returned_samples())
            result.usage = Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=generated,
                cached_tokens=self._cached_tokens or 0,
                reasoning_tokens=self._reasoning_tokens(),
            )
        return result

    def _reasoning_tokens(self) -> int:
        counts = [sample.parsed.reasoning_tokens for sample in self._samples if sample.parsed]
        return min(sum(counts), self.completion_tokens)  # Beams share tokens, which are counted once.

    def _last_result(self) -> Result:
        result = self._result()
        result.finished, result.error = True, self._failure
        result.model, result.revision = self._checkpoint.name, self._checkpoint.revision
        result.lora, result.lora_digest = self._lora, self._lora_digest
        result.metrics = self._timer.final()
        if self._returns_matrix and self._failure is None:
            result.token_matrix = token_matrix([sample.token_ids for sample in self._returned_samples()])
        if self._states and self._failure is None:
            counts = {sample.index: len(sample.token_ids) for sample in self._returned_samples()}
            result.hidden_states = self._states.joined(counts)
        return result

    def _returned_samples(self) -> list["SampleState"]:
        samples = self._samples
        if self._beams is None and len(samples) > self.n:
            samples = sorted(samples, key=lambda sample: -(sample.cumulative_logprob or 0.0))
        return samples[: self.n]

    def _add_prompt_logprobs(self, prompt: PromptLogprobs, update: RequestUpdate) -> None:
        prompt.add(update.prompt_logprobs or [])
        if prompt.is_complete:
            self._unsaved.prompt_logprobs, prompt.to_store = prompt.to_store, []
            if self._params.max_tokens == 0:
                self._finish_samples("length")

    def _finish_samples(self, reason: FinishReason) -> None:
        """End every sample with no further token. Text that was held back stays unsent."""
        for sample in self._samples:
            if sample.finish_reason is None:
                sample.finish_reason = reason
                self._changed[sample.index] = sample
        self._num_unfinished = 0

    def _apply_beam_round(self, moves: list[BeamMove]) -> None:
        assert self._beams is not None
        self._beams.apply(moves)
        if self._beams.done:
            # A grammar may allow fewer outputs than there are beams.
            del self._samples[len(self._beams.ended) :]
            for sample, beam in zip(self._samples, self._beams.ended, strict=True):
                for token in beam.tokens():
                    if sample.push(token.token_ids[0], token):
                        break
            self._num_unfinished = 0

    def _save(self) -> bytes:
        unsaved, metrics = self._unsaved, self._timer.metrics
        unsaved.stretches = [sample.save() for sample in self._changed.values()]
        if not self._start_saved:
            unsaved.cached_tokens, unsaved.first_metrics = self._cached_tokens, metrics
            unsaved.adapter, unsaved.input_rules = self._lora_digest, INPUT_RULES
            self._start_saved = metrics.first_token_ms > 0
        unsaved.seconds = metrics.scheduler_seconds, metrics.forward_seconds, metrics.execute_seconds
        unsaved.last_token_ms = metrics.last_token_ms
        self._unsaved, self._changed = Progress(PROGRESS_VERSION), {}
        return msgspec.msgpack.encode(unsaved)

    def _restore(self, progress: Progress) -> None:
        for saved in progress.stretches:
            sample = self._samples[saved.sample]
            was_unfinished = sample.finish_reason is None
            sample.restore(saved)
            if sample.finish_reason != saved.finish_reason:  # This engine's lower context limit has ended it.
                self._changed[sample.index] = sample
            self._num_unfinished -= was_unfinished and sample.finish_reason is not None
        if self._states:
            for index, rows in progress.rows:
                self._states.add(index, rows)
        for moves in progress.beam_rounds:
            if not self.finished:
                self._apply_beam_round(moves)
        prompt = self._prompt_logprobs
        if progress.prompt_logprobs is not None and prompt and not prompt.is_complete:
            prompt.add(progress.prompt_logprobs)
            prompt.is_complete, prompt.to_store = True, []
        if progress.first_metrics is not None:
            self._cached_tokens, self._timer.metrics = progress.cached_tokens, progress.first_metrics
        metrics = self._timer.metrics
        metrics.scheduler_seconds, metrics.forward_seconds, metrics.execute_seconds = progress.seconds
        metrics.last_token_ms = progress.last_token_ms

    def _remaining_work(self, request: CoreRequest, beam_rounds: list[list[BeamMove]]) -> CoreRequest:
        params = request.params
        if self._prompt_logprobs and self._prompt_logprobs.is_complete:
            params = replace(params, prompt_logprobs=None)
        if self._beams is not None:
            return replace(request, params=params, beam_rounds=beam_rounds)
        samples = self._samples[:1] if params.max_tokens == 0 else self._samples
        outputs = {s.index: s.token_ids.copy() for s in samples if s.finish_reason is None}
        request = replace(request, params=params, outputs=outputs)
        return self._states.request_missing(request) if self._states else request


class SampleState:
    """One sample's tokens, text and logprobs, and how much of them has been saved.

    The text is a function of the tokens, so pushing saved tokens again rebuilds any text that was held back.
    """

    def __init__(
        self,
        index: int,
        sampling: Sampling,
        request: CoreRequest,
        tokenizer: Tokenizer,
        saves_logprobs: bool,
        parsed: ParsedOutput | None,
    ) -> None:
        self.index, self.parsed = index, parsed
        self._saved_parsed: ParsedLengths | None = None
        self.token_ids: list[int] = []
        self.cumulative_logprob: float | None = None
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._params, self._saves_logprobs = request.params, saves_logprobs
        self._tokenizer = None if sampling.detokenize is False else tokenizer
        skips_special = sampling.skip_special_tokens is not False
        continued = None if _source_tokens(request) else request.prompt_token_ids
        self._detokenizer = Detokenizer(tokenizer, continued, skips_special)
        self._min_tokens = sampling.min_tokens or 0  # A model's own least length holds back no stop string.
        self._includes_stop = bool(sampling.include_stop_str_in_output)
        self._stops = StopStrings(stop_strings(sampling), self._includes_stop) if sampling.stop else None
        self._text = bytearray()  # UTF-8
        self._logprobs = None if sampling.logprobs is None else Logprobs()  # Each delta empties these.
        self._unsaved_logprobs: list[TokenLogprobs] = []
        self._saved_tokens = self._saved_bytes = 0

    def push(self, token_id: int, logprobs: TokenLogprobs | None) -> bool:
        """Add a token. Returns true if it completes a stop string."""
        self.token_ids.append(token_id)
        if logprobs is not None:
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + logprobs.logprobs[0]
            if self._logprobs is not None:
                append_logprobs(self._logprobs, logprobs, self._tokenizer)
                if self._saves_logprobs:
                    self._unsaved_logprobs.append(logprobs)
        reason = self._params.finish_reason(token_id, len(self.token_ids))
        if reason == "stop" and token_id not in self._params.eos_token_ids:
            self._stop_reason = token_id
        shown = self._tokenizer is not None and (reason != "stop" or self._includes_stop)
        text, self.finish_reason = self._detokenizer.push(token_id) if shown else "", reason
        if reason is not None and self._tokenizer is not None:
            text += self._detokenizer.flush()
        num_decoded = len(text)
        if self._stops is not None:
            text = self._stops.push(text, may_stop=len(self.token_ids) > self._min_tokens)
            if self._stops.matched is not None:
                self.finish_reason, self._stop_reason = "stop", self._stops.matched
            elif reason is not None:
                text += self._stops.flush()
        self._text += text.encode()
        if self.parsed:
            self.parsed.push(token_id if shown else None, num_decoded, text)
        return reason is None and self.finish_reason is not None

    def whole(self, index: int) -> Output:
        logprobs = None if self._logprobs is None else self._logprobs[:]
        return self._output(index, 0, 0, logprobs, None)

    def delta(self) -> Output:
        """What is new since the last `save`."""
        logprobs = self._logprobs
        if logprobs is not None:
            self._logprobs = Logprobs()
        return self._output(self.index, self._saved_tokens, self._saved_bytes, logprobs, self._saved_parsed)

    def _output(
        self, index: int, offset: int, text_offset: int, logprobs: Logprobs | None, sent: ParsedLengths | None
    ) -> Output:
        output = Output(
            index=index,
            offset=offset,
            text_offset=text_offset,
            text=self._text[text_offset:].decode(),
            token_ids=self.token_ids[offset:],
            logprobs=logprobs,
            cumulative_logprob=self.cumulative_logprob,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        if self.parsed:
            if self.finish_reason == "length":
                self.parsed.finish(cut_by="")
            elif self.finish_reason == "stop":
                self.parsed.finish(self._stops.matched if self._stops else None)
            self.parsed.add_to(output, sent or _NOTHING_PARSED)
        return output

    def save(self) -> SampleProgress:
        new_tokens, self._saved_tokens = self.token_ids[self._saved_tokens :], len(self.token_ids)
        self._saved_bytes = max(self._saved_bytes, len(self._text))
        self._saved_parsed = self.parsed.lengths if self.parsed else None
        logprobs, self._unsaved_logprobs = self._unsaved_logprobs, []
        return SampleProgress(
            self.index,
            new_tokens,
            self._saved_bytes,
            self.finish_reason,
            self.cumulative_logprob,
            logprobs,
            self._saved_parsed,
        )

    def restore(self, saved: SampleProgress) -> None:
        for place, token_id in enumerate(saved.token_ids):
            self.push(token_id, saved.logprobs[place] if saved.logprobs else None)
        self._saved_tokens, self._saved_bytes = len(self.token_ids), saved.text_bytes
        self._saved_parsed = saved.parsed
        self.finish_reason = saved.finish_reason or self.finish_reason
        self.cumulative_logprob, self._unsaved_logprobs = saved.cumulative_logprob, []


def _source_tokens(request: CoreRequest) -> list[int] | None:
    """The caller's prompt, if that went to an encoder."""
    source = request.encoder_input
    return source.content if source and source.length else None


def token_matrix(rows: list[list[int]]) -> np.ndarray:
    matrix = np.full((len(rows), max(map(len, rows), default=0)), -1, np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix
