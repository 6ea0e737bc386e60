"""From logits to tokens, logprobs and beam candidates, without waiting for the device."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from tailrace_engine.core_messages import SamplingParams
from tailrace_engine.execution.beam_candidates import BeamCandidates
from tailrace_engine.execution.custom_processors import CustomProcessors
from tailrace_engine.execution.device import download
from tailrace_engine.execution.logit_processors import LogitProcessors
from tailrace_engine.execution.pending_draws import PendingDraws
from tailrace_engine.execution.row_tables import Column
from tailrace_engine.scheduling.step_plan import NewRow, StepResult
from tailrace_kernels.interface import Kernels, SamplingBatch, TopLogprobs
from tailrace_kernels.staging import upload

LOGIT_ROWS_AT_ONCE = 64
"""Bounds the memory that prompt logprobs take."""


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
        beams: dict[int, list[int]] = {}  # the places of each request's, by the identity of its options
        for place in with_logprobs:
            params = self._params[rows[place]]
            if params.beam_width:
                beams.setdefault(id(params), []).append(place)
            elif params.logprobs is not None:
                places_by_k.setdefault(params.logprobs, []).append(place)

        def pick(places: list[int]) -> slice | Tensor:
            return slice(None) if len(places) == len(rows) else upload(places, np.int64, self._device)

        for k, places in places_by_k.items():
            picked = pick(places)
            top = self._top_logprobs(raw[picked], chosen[picked], k)
            self._pending.logprobs.append(([keys[place] for place in places], top))
        for places in beams.values():
            picked, params = pick(places), self._params[row := rows[places[0]]]
            masked = logits[picked] if self._processors.is_active[row] or params.grammar else None
            candidates = BeamCandidates(self._kernels, params, raw[picked], masked, chosen[picked])
            self._pending.candidates.append(([rows[place] for place in places], candidates))

    def _apply_custom(self, rows: list[int], lengths: Column, logits: Tensor) -> None:
        for place, row in enumerate(rows):
            if row in self._custom:
                token_ids = self._tokens[row, self._params[row].blank_tokens : lengths[place]]
                if failure := self._custom[row].apply(logits[place], token_ids):
                    self._pending.failures[row] = failure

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
