"""From logits to tokens, logprobs and beam candidates, without waiting for the device."""

from collections.abc import Callable
from math import inf

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.core_messages import SamplingParams
from tailrace_engine.execution.custom_processors import CustomProcessors
from tailrace_engine.execution.device import download
from tailrace_engine.execution.logit_processors import LogitProcessors
from tailrace_engine.execution.pending_draws import LikeliestCandidates, MaskedCandidates, PendingDraws
from tailrace_engine.execution.row_tables import Column
from tailrace_engine.scheduling.step_plan import NewRow, StepResult
from tailrace_kernels.interface import Kernels, SamplingBatch, TopLogprobs
from tailrace_kernels.staging import upload

LOGIT_ROWS_AT_ONCE = 64
"""Bounds the memory that prompt logprobs and beam candidates take."""


class Sampler:
    """Holds each row's options. A step calls `score_prompt` and `draw` as needed, then `take`."""

    def __init__(self, kernels: Kernels, tokens: Tensor, vocabulary: int) -> None:
        self._kernels, self._device = kernels, kernels.device
        self._tokens = tokens  # the runner's [rows, positions] table
        self._params: dict[int, SamplingParams] = {}
        self._processors = LogitProcessors(kernels, tokens, vocabulary)
        self._custom: dict[int, CustomProcessors] = {}
        self._filters = np.zeros((3, len(tokens)), np.float32)  # temperature, min-p, top-p
        self._top_k = np.zeros(len(tokens), np.int32)
        self._seeds = np.zeros(len(tokens), np.uint64)
        self._wants_logprobs = np.zeros(len(tokens), bool)
        self._pending = PendingDraws()

    def set_row(self, new: NewRow) -> None:
        params = self._params[new.row] = new.params
        self._processors.set_row(new)
        self._custom.pop(new.row, None)
        if params.logits_processors:
            prompt_length = new.prompt_length - params.blank_tokens
            self._custom[new.row] = CustomProcessors(params.logits_processors, prompt_length)
        self._filters[:, new.row] = params.temperature, params.min_p, params.top_p
        self._top_k[new.row], self._seeds[new.row] = params.top_k, new.seed % 2**64
        self._wants_logprobs[new.row] = params.logprobs is not None or params.beam_width > 0

    def take(self) -> Callable[[], StepResult]:
        """What reads this step's results, once the device has run it."""
        pending, self._pending = self._pending, PendingDraws()
        return pending.read

    def score_prompt(self, row: int, start: int, logits: Tensor) -> None:
        """`logits` are those of the row's positions from `start`, so they rate the tokens one further on."""
        following = self._tokens[row, start + 1 : start + 1 + len(logits)]
        top = self._top_logprobs(logits, following, self._params[row].prompt_logprobs or 0)
        self._pending.prompt_logprobs.append((row, top))

    def draw(
        self, row_column: Column, lengths: Column, logits: Tensor, masks: dict[int, bytes], lookahead: int = 0
    ) -> None:
        """Draw one token for each row and write it after the row's `lengths` tokens, on the device."""
        rows: list[int] = row_column.tolist()
        keys = [*rows[:-lookahead], *range(-lookahead, 0)] if lookahead else rows  # see `StepPlan.lookahead`
        masks = {place: masks[key] for place, key in enumerate(keys) if key in masks} if masks else {}
        with_logprobs = np.flatnonzero(self._wants_logprobs[row_column]).tolist()
        raw = logits  # logprobs come from the model's own distribution
        if with_logprobs and (masks or self._custom or self._processors.is_active[row_column].any()):
            logits = raw.clone()
        if self._custom:  # These go first, so that they cannot undo a grammar or a ban.
            self._apply_custom(rows, lengths, logits)
        self._processors.apply(logits, row_column, lengths, masks)

        device_rows, batch = self._sampling_batch(row_column, lengths)
        drawn = self._kernels.sample(logits, batch)
        chosen = drawn.clamp(min=0)  # a row that failed may be computed once more before the host knows
        self._tokens[device_rows, batch.positions] = chosen
        self._pending.rows, self._pending.token_ids = keys, download(drawn)

        places_by_k: dict[int, list[int]] = {}
        for place in with_logprobs:
            row = rows[place]
            params = self._params[row]
            if params.beam_width:
                self._offer_candidates(row, raw[place : place + 1], logits[place : place + 1])
            elif params.logprobs is not None:
                places_by_k.setdefault(params.logprobs, []).append(place)
        for k, places in places_by_k.items():
            picked = slice(None) if len(places) == len(rows) else upload(places, np.int64, self._device)
            top = self._top_logprobs(raw[picked], chosen[picked], k)
            self._pending.logprobs.append(([keys[place] for place in places], top))

    def _apply_custom(self, rows: list[int], lengths: Column, logits: Tensor) -> None:
        for place, row in enumerate(rows):
            if row in self._custom:
                token_ids = self._tokens[row, self._params[row].blank_tokens : lengths[place]]
                if failure := self._custom[row].apply(logits[place], token_ids):
                    self._pending.failures[row] = failure

    def _offer_candidates(self, row: int, raw: Tensor, masked: Tensor) -> None:
        """A beam's likeliest allowed tokens: enough to fill every beam even if each ending is among them."""
        params = self._params[row]
        count = min(raw.shape[1], params.beam_width + len(params.eos_token_ids | params.stop_token_ids))
        any_token = torch.zeros(1, dtype=torch.int32, device=self._device)
        if not self._processors.is_active[row] and params.grammar is None:  # one pass rates them all
            k = params.logprobs or 0
            top = self._top_logprobs(raw, any_token, max(count, k))
            self._pending.candidates.append((row, LikeliestCandidates(top, count, k)))
            return
        best = self._kernels.top_logprobs(masked, any_token, count)
        for start in range(1, 1 + count, LOGIT_ROWS_AT_ONCE):
            part = slice(start, start + LOGIT_ROWS_AT_ONCE)
            token_ids, allowed = best.token_ids[0, part].clamp(min=0), best.logprobs[0, part] > -inf
            top = self._top_logprobs(raw.repeat(len(token_ids), 1), token_ids, params.logprobs or 0)
            self._pending.candidates.append((row, MaskedCandidates(top, download(allowed))))

    def _top_logprobs(self, logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
        return TopLogprobs(*map(download, self._kernels.top_logprobs(logits, chosen, k)))

    def _sampling_batch(self, rows: Column, positions: Column) -> tuple[Tensor, SamplingBatch]:
        """The rows on the device, and how to draw for them."""
        filters = self._filters[:, rows]
        temperatures, min_p, top_p = upload(filters, np.float32, self._device).unbind()
        integers = [rows, self._top_k[rows], positions]
        device_rows, top_k, device_positions = upload(integers, np.int32, self._device).unbind()
        return device_rows, SamplingBatch(
            temperatures=temperatures,
            min_p=min_p,
            top_k=top_k,
            top_p=top_p,
            seeds=upload(self._seeds[rows].view(np.int64), np.int64, self._device),
            positions=device_positions,
            all_greedy=not filters[0].any(),
        )
