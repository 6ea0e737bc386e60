"""A request that generates tokens, on the text side: core updates go in, results and progress come out."""

import numpy as np
from msgspec.structs import replace

from tailrace.messages import Failure, FinishReason, Result, Usage
from tailrace_engine.beam_search import BeamSearch
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.core_messages import BeamMove, CoreRequest, RequestUpdate, StepOutput
from tailrace_engine.cumulative import CumulativePace
from tailrace_engine.open_request import Core
from tailrace_engine.progress import INPUT_RULES, PROGRESS_VERSION, Progress, decode_progress, encode_progress
from tailrace_engine.text.hidden_states import HiddenStates
from tailrace_engine.text.options import Options
from tailrace_engine.text.prompt_logprobs import PromptLogprobs
from tailrace_engine.text.sample import Sample
from tailrace_engine.text.tokenizer import Tokenizer
from tailrace_engine.timing import Timing


class Generation:
    def __init__(
        self,
        request: CoreRequest,
        options: Options,
        tokenizer: Tokenizer,
        checkpoint: Checkpoint,
        progress: list[bytes],
        states: HiddenStates | None = None,
    ) -> None:
        self.key = request.key
        self._options, self._checkpoint = options, checkpoint
        self._prompt, self._states = request.prompt_token_ids, states
        self._adapter = request.extras.adapter_digest
        self._samples = [Sample(index, options, tokenizer, self._prompt) for index in range(options.samples)]
        self._search = BeamSearch(options.params) if options.params.beam_width else None
        self._open = len(self._samples)  # how many have not ended
        self._failure: Failure | None = None
        # The prompt's logprobs, if they are wanted, are first being scored and then scored.
        self._scoring: PromptLogprobs | None = None
        self._scored: PromptLogprobs | None = None
        if options.params.prompt_logprobs is not None:
            self._scoring = PromptLogprobs(options, tokenizer, len(self._prompt))
        self._cached_tokens: int | None = None
        self._timing = Timing(request.arrival_ms)
        # What `take` has yet to hand out.
        self._unsaved = Progress(PROGRESS_VERSION)
        self._changed: dict[int, Sample] = {}
        self._start_saved = self._ended = False
        self._cumulative = CumulativePace(resumes=bool(progress))

        beam_rounds = []
        for saved in map(decode_progress, progress):
            self._restore(saved)
            beam_rounds += saved.beam_rounds
        self.core_request = None if self.finished else self._remainder(request, beam_rounds)

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def n(self) -> int:
        return self._options.n

    @property
    def longest_sample_tokens(self) -> int:
        return max((len(sample.token_ids) for sample in self._samples), default=0)

    @property
    def prompt_tokens(self) -> int:
        return len(self._prompt)

    @property
    def completion_tokens(self) -> int:
        return self._search.token_count if self._search else sum([len(s.token_ids) for s in self._samples])

    def absorb(self, update: RequestUpdate, step: StepOutput, core: Core) -> None:
        if not self._open:
            return
        if update.failure is not None:
            self.fail(update.failure.code, update.failure.message)
            return
        self._timing.count(step)
        if self._cached_tokens is None:
            self._cached_tokens = update.cached_tokens
        if update.states is not None and self._states:
            self._unsaved.rows.append((update.index, update.states.rows.tobytes()))
            self._states.add(*self._unsaved.rows[-1])
        if self._scoring:
            self._score_prompt(self._scoring, update)
        if update.beam_round is not None:
            self._unsaved.beam_rounds.append(update.beam_round)
            self._apply_beam_round(update.beam_round)
        elif update.token_id is None:
            return
        elif (sample := self._samples[update.index]).finish_reason is None:
            # The core runs on until it hears of a stop string.
            if sample.push(update.token_id, update.logprobs):
                core.abort(self.key, update.index)
            self._changed[update.index] = sample
            self._open -= sample.finish_reason is not None
        metrics = self._timing.metrics
        metrics.first_token_ms = metrics.first_token_ms or step.finished_ms
        metrics.last_token_ms = step.finished_ms

    def fail(self, code: str, message: str) -> None:
        if self._open:
            self._failure = Failure(code, message)
            self._end_samples("abort")

    def take(self, *, leaving: bool = False) -> tuple[Result | None, bytes | None]:
        if self._ended:
            return None, None
        if self.finished:
            self._ended = True
            return self._last_result(), None
        if not (self._changed or self._unsaved.beam_rounds or self._unsaved.prompt_logprobs is not None):
            return None, None
        kind = self._options.kind
        is_due = kind == "delta" or (kind == "cumulative" and self._cumulative.is_due(self._size()))
        return self._result() if is_due else None, self._save()

    def _size(self) -> int:
        """About how many tokens and logprobs an entry with all of the output holds."""
        of_prompt = len(self._scored.logprobs.token_ids) if self._scored else 0
        return of_prompt + self._options.values_per_token * self.completion_tokens + len(self._samples)

    def _result(self) -> Result:
        if self._options.kind == "delta":
            result = Result(outputs=[sample.delta() for sample in self._changed.values()])
            with_prompt = self._unsaved.prompt_logprobs is not None
        else:
            result = Result(outputs=[s.whole(index) for index, s in enumerate(self._returned_samples())])
            with_prompt = True
        if self._scored and with_prompt:
            result.prompt_logprobs = self._scored.logprobs
        if self.finished or self._options.continuous_usage:
            result.usage = Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=self.completion_tokens,
                cached_tokens=self._cached_tokens or 0,
            )
        return result

    def _last_result(self) -> Result:
        result = self._result()
        result.finished, result.error = True, self._failure
        result.model, result.revision = self._checkpoint.name, self._checkpoint.revision
        result.metrics = self._timing.final()
        if self._options.returns_token_matrix and self._failure is None:
            result.token_matrix = token_matrix([sample.token_ids for sample in self._returned_samples()])
        if self._states and self._failure is None:
            counts = {sample.index: len(sample.token_ids) for sample in self._returned_samples()}
            result.hidden_states = self._states.joined(counts)
        return result

    def _returned_samples(self) -> list[Sample]:
        samples = self._samples
        if self._search is None and len(samples) > self._options.n:
            samples = sorted(samples, key=lambda sample: -(sample.cumulative_logprob or 0.0))
        return samples[: self._options.n]

    def _score_prompt(self, scoring: PromptLogprobs, update: RequestUpdate) -> None:
        scoring.add(update.prompt_logprobs or [])
        if scoring.is_whole:
            self._scoring, self._scored = None, scoring
            self._unsaved.prompt_logprobs = scoring.save()
            if self._options.params.max_tokens == 0:
                self._end_samples("length")

    def _end_samples(self, reason: FinishReason) -> None:
        for sample in self._samples:
            if sample.finish_reason is None:
                sample.end(reason)
                self._changed[sample.index] = sample
        self._open = 0

    def _apply_beam_round(self, moves: list[BeamMove]) -> None:
        assert self._search is not None
        self._search.apply(moves)
        if self._search.done:
            # A grammar may allow fewer outputs than there are beams.
            del self._samples[len(self._search.ended) :]
            for sample, beam in zip(self._samples, self._search.ended, strict=True):
                for token in beam.tokens():
                    sample.push(token.token_ids[0], token)
            self._open = 0

    def _save(self) -> bytes:
        unsaved, metrics = self._unsaved, self._timing.metrics
        unsaved.stretches = [sample.save() for sample in self._changed.values()]
        if not self._start_saved:
            unsaved.cached_tokens, unsaved.first_metrics = self._cached_tokens, metrics
            unsaved.adapter, unsaved.input_rules = self._adapter, INPUT_RULES
            self._start_saved = metrics.first_token_ms > 0
        unsaved.seconds = metrics.scheduler_seconds, metrics.forward_seconds, metrics.execute_seconds
        unsaved.last_token_ms = metrics.last_token_ms
        self._unsaved, self._changed = Progress(PROGRESS_VERSION), {}
        return encode_progress(unsaved)

    def _restore(self, progress: Progress) -> None:
        for stretch in progress.stretches:
            sample = self._samples[stretch.sample]
            was_open = sample.finish_reason is None
            sample.restore(stretch)
            if sample.finish_reason != stretch.finish_reason:  # this engine's context limit is lower
                self._changed[sample.index] = sample
            self._open -= was_open and sample.finish_reason is not None
        if self._states:
            for index, rows in progress.rows:
                self._states.add(index, rows)
        for moves in progress.beam_rounds:
            if self._open:
                self._apply_beam_round(moves)
        if progress.prompt_logprobs is not None and self._scoring:
            self._scoring.restore(progress.prompt_logprobs)
            self._scoring, self._scored = None, self._scoring
        if progress.first_metrics is not None:
            self._cached_tokens, self._timing.metrics = progress.cached_tokens, progress.first_metrics
        metrics = self._timing.metrics
        metrics.scheduler_seconds, metrics.forward_seconds, metrics.execute_seconds = progress.seconds
        metrics.last_token_ms = progress.last_token_ms

    def _remainder(self, request: CoreRequest, beam_rounds: list[list[BeamMove]]) -> CoreRequest:
        """The request as far as it is still to be computed."""
        params = request.params if self._scoring else replace(request.params, prompt_logprobs=None)
        if self._search is not None:
            return replace(request, params=params, beam_rounds=beam_rounds)
        samples = self._samples[:1] if params.max_tokens == 0 else self._samples
        outputs = {
            sample.index: sample.token_ids.copy() for sample in samples if sample.finish_reason is None
        }
        request = replace(request, params=params, outputs=outputs)
        return self._states.asked_of(request) if self._states else request


def token_matrix(rows: list[list[int]]) -> np.ndarray:
    matrix = np.full((len(rows), max(map(len, rows), default=0)), -1, np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix
