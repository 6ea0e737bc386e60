"""From logits to tokens, logprobs and beam candidates, without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from tailrace_engine.messages import SamplingParams, TokenLogprobs
from tailrace_engine.sampling.beam_candidates import BeamCandidates
from tailrace_engine.sampling.logits_processors import BuiltinProcessors, CustomProcessors
from tailrace_engine.sampling.sequence_rules import SequenceRules
from tailrace_engine.step_plan import NewRow, StepResult
from tailrace_kernels.interface import Kernels, SamplingBatch, TopLogprobs
from tailrace_kernels.staging import Int32s, download, upload

LOGIT_ROWS_AT_ONCE = 64
"""A prompt is scored this many positions at a time, which bounds the memory that its logits take."""


class LogitsHook(Protocol):
    """A model's own rules for what may be sampled. The arguments are those of `Sampler.sample`.

    No method may wait for the device.
    """

    def set_row(self, new: NewRow) -> None: ...

    def masks(self, rows: Int32s, lengths: Int32s) -> dict[int, bytes]:
        """A token mask for each sample that the rules apply to. Such a sample must have no grammar."""

    def process(self, logits: Tensor, rows: Int32s, lengths: Int32s, token_ids: Tensor) -> None:
        """Change those samples' logits in place, after all masks, biases and penalties have been applied."""


@dataclass(slots=True)
class _StepOutput:
    """One step's results, in host tensors that the device fills as the step runs."""

    token_ids: Tensor | None = None
    failures: dict[int, str] = field(default_factory=dict)
    logprobs: list[tuple[list[int], TopLogprobs]] = field(default_factory=list)  # with the sample numbers
    beam_candidates: list[tuple[list[int], BeamCandidates]] = field(default_factory=list)
    prompt_logprobs: list[tuple[int, TopLogprobs]] = field(default_factory=list)  # with the row

    def read(self) -> StepResult:
        result = StepResult(failures=self.failures)
        if self.token_ids is not None:
            result.token_ids = self.token_ids.tolist()
        for samples, top in self.logprobs:
            result.logprobs.update(zip(samples, _by_token(top), strict=True))
        for samples, candidates in self.beam_candidates:
            result.beam_candidates.update(zip(samples, candidates.read(), strict=True))
        for row, top in self.prompt_logprobs:
            result.prompt_logprobs.setdefault(row, []).extend(_by_token(top))
        return result


class Sampler:
    """Holds each batch row's options. A step calls `score_prompt` and `sample`, then `take`."""

    def __init__(
        self, kernels: Kernels, token_ids: Tensor, vocabulary: int, hook: LogitsHook | None = None
    ) -> None:
        """`token_ids` is the input batch's `[rows, positions]` table, on the device."""
        self._kernels, self._device, self._token_ids, self._hook = kernels, kernels.device, token_ids, hook
        self._params: dict[int, SamplingParams] = {}
        self._builtin = BuiltinProcessors(kernels, token_ids, vocabulary)
        self._custom: dict[int, CustomProcessors] = {}
        self._rules = SequenceRules(token_ids)
        self._filters = np.zeros((3, len(token_ids)), np.float32)  # temperature, min-p, top-p
        self._top_k = np.zeros(len(token_ids), np.int32)
        self._seeds = np.zeros(len(token_ids), np.uint64)
        self._uses_builtin, self._has_rules, self._wants_logprobs = np.zeros((3, len(token_ids)), bool)
        self._output = _StepOutput()

    def set_row(self, new: NewRow) -> None:
        row, params = new.row, new.params
        self._params[row] = params
        self._filters[:, row] = params.temperature, params.min_p, params.top_p
        self._top_k[row], self._seeds[row] = params.top_k, new.seed % 2**64
        self._wants_logprobs[row] = params.logprobs is not None or params.beam_width > 0
        if self._uses_builtin[row]:
            self._builtin.clear_row(row)
        self._uses_builtin[row] = _uses_builtin_processors(params)
        if self._uses_builtin[row]:
            self._builtin.set_row(new)
        self._rules.rows.pop(row, None)
        self._has_rules[row] = _has_sequence_rules(params)
        if self._has_rules[row]:
            self._rules.rows[row] = params, new.prompt_length
        self._custom.pop(row, None)
        if params.logits_processors:
            prompt_length = new.prompt_length - params.blank_tokens
            self._custom[row] = CustomProcessors(params.logits_processors, prompt_length)
        if self._hook:
            self._hook.set_row(new)

    def score_prompt(self, row: int, start: int, logits: Tensor) -> None:
        """`logits` are those of a row's positions from `start`, so each scores the prompt's next token."""
        following = self._token_ids[row, start + 1 : start + 1 + len(logits)]
        top = self._top_logprobs(logits, following, self._params[row].prompt_logprobs or 0)
        self._output.prompt_logprobs.append((row, top))

    def sample(self, rows: Int32s, lengths: Int32s, logits: Tensor, masks: dict[int, bytes]) -> None:
        """Sample number `i` comes from `logits[i]`, and is stored at `token_ids[rows[i], lengths[i]]`.

        `masks` are indexed by sample number. With draft tokens, several samples have the same row.
        """
        if self._hook:
            masks = masks | self._hook.masks(rows, lengths)
        is_processed = self._uses_builtin[rows]
        is_processed[list(masks)] = True
        has_rules = self._has_rules[rows]
        is_changed = is_processed | has_rules
        with_logprobs = np.flatnonzero(self._wants_logprobs[rows]).tolist()
        raw = logits  # Logprobs are those of the model's own distribution.
        if with_logprobs and (self._custom or is_changed.any()):
            logits = raw.clone()
            self._normalize_penalized_beams(logits, rows, with_logprobs)
        if self._custom:  # A request's own processors go first, so that they cannot undo a grammar or a ban.
            self._apply_custom(logits, rows, lengths)
        if is_processed.any():
            self._builtin.apply(logits, rows, lengths, masks, is_processed)
        if self._rules.rows and has_rules.any():
            self._rules.apply(logits, rows, lengths)
        if self._hook:
            self._hook.process(logits, rows, lengths, self._token_ids)

        device_rows, batch = self._sampling_batch(rows, lengths)
        sampled = self._kernels.sample(logits, batch)
        chosen = sampled.clamp(min=0)  # A row that has no token may run one more step before the host knows.
        self._token_ids[device_rows, batch.positions] = chosen
        self._output.token_ids = download(sampled)

        for params, samples in self._group_for_logprobs(rows, with_logprobs):
            index = slice(None) if len(samples) == len(rows) else upload(samples, np.int64, self._device)
            if params.beam_width:
                masked = logits[index] if is_changed[samples[0]] else None
                candidates = BeamCandidates(self._kernels, params, raw[index], masked, chosen[index])
                self._output.beam_candidates.append((samples, candidates))
            else:
                top = self._top_logprobs(raw[index], chosen[index], params.logprobs or 0)
                self._output.logprobs.append((samples, top))

    def take(self) -> Callable[[], StepResult]:
        """End the step. The function that is returned reads its results, once the device has run it."""
        output, self._output = self._output, _StepOutput()
        return output.read

    def _apply_custom(self, logits: Tensor, rows: Int32s, lengths: Int32s) -> None:
        for sample, row in enumerate(rows.tolist()):
            if row in self._custom:
                token_ids = self._token_ids[row, self._params[row].blank_tokens : lengths[sample]]
                if failure := self._custom[row].apply(logits[sample], token_ids):
                    self._output.failures[sample] = failure

    def _normalize_penalized_beams(self, logits: Tensor, rows: Int32s, samples: list[int]) -> None:
        """As in transformers, a beam's repetition penalty applies to logprobs and not to logits."""
        options = ((sample, self._params[rows[sample]]) for sample in samples)
        if penalized := [
            sample for sample, each in options if each.beam_width and each.repetition_penalty != 1
        ]:
            index = upload(penalized, np.int64, self._device)
            own = logits.index_select(0, index)
            first = self._kernels.top_logprobs(own, self._token_ids.new_zeros(len(own)), 0).logprobs
            logits.index_copy_(0, index, own + (first - own[:, :1]))

    def _sampling_batch(self, rows: Int32s, positions: Int32s) -> tuple[Tensor, SamplingBatch]:
        """`rows` on the device, and their sampling options."""
        filters = self._filters[:, rows]
        temperatures, min_p, top_p = upload(filters, np.float32, self._device).unbind()
        integers = [rows, self._top_k[rows], positions]
        device_rows, top_k, device_positions = upload(integers, np.int32, self._device).unbind()
        seeds = upload(self._seeds[rows].view(np.int64), np.int64, self._device)
        all_greedy = not filters[0].any()
        return device_rows, SamplingBatch(
            temperatures, min_p, top_k, top_p, seeds, device_positions, all_greedy
        )

    def _group_for_logprobs(self, rows: Int32s, samples: list[int]) -> list[tuple[SamplingParams, list[int]]]:
        """One kernel call serves all the beams of a request, or all samples that want as many logprobs."""
        groups: dict[object, tuple[SamplingParams, list[int]]] = {}
        for sample, row in zip(samples, rows[samples].tolist(), strict=True):
            params = self._params[row]
            key = ("beams", id(params)) if params.beam_width else params.logprobs
            groups.setdefault(key, (params, []))[1].append(sample)
        return list(groups.values())

    def _top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        return TopLogprobs(*map(download, self._kernels.top_logprobs(logits, chosen, k)))


def _uses_builtin_processors(params: SamplingParams) -> bool:
    has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    has_list = params.allowed_token_ids is not None or params.bad_token_sequences or params.logit_bias
    return bool(has_penalty or has_list or params.min_tokens)


def _has_sequence_rules(params: SamplingParams) -> bool:
    forces = params.forced_bos_token_id is not None or params.forced_eos_token_id is not None
    return forces or params.no_repeat_ngram_size > 0


def _by_token(top: TopLogprobs) -> list[TokenLogprobs]:
    return list(map(TokenLogprobs, top.token_ids.tolist(), top.logprobs.tolist(), top.ranks.tolist()))
