"""The options that change a row of logits before sampling, kept in the form that the kernels take.

The kernels read each sequence's tokens on the device, so no option makes the host wait for the step before.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor

from tailrace_engine.core_messages import SamplingParams, SpeechRules
from tailrace_engine.execution import speech_rules
from tailrace_engine.execution.row_tables import Column
from tailrace_engine.scheduling.step_plan import NewRow
from tailrace_kernels.interface import Kernels
from tailrace_kernels.logit_options import ABSENT, ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.staging import stage

_OFFSETS = "allowed", "banned", "endings", "biases"


@dataclass(slots=True, eq=False)
class _Prepared:
    """One request's options. Its samples share them."""

    params: SamplingParams
    options: npt.NDArray[np.void]  # one of `ROW_OPTIONS`, whose offsets count from the start of `lists`
    lists: Column
    start: int | None = None  # of `lists` on the device, once they are there


class LogitProcessors:
    """A step takes the same few device operations, whatever its number of rows and their options."""

    def __init__(self, kernels: Kernels, tokens: Tensor, vocabulary: int) -> None:
        self._kernels, self._tokens, self._vocabulary = kernels, tokens, vocabulary
        self._words = mask_words(vocabulary)
        self.is_active = np.zeros(len(tokens), bool)  # by row, as are the next five
        self._options = np.zeros(len(tokens), ROW_OPTIONS)
        self._starts, self._min_tokens = np.zeros((2, len(tokens)), np.int32)
        self._is_speech, self._has_timestamps = np.zeros((2, len(tokens)), bool)
        self._speech: SpeechRules | None = None  # A model's rules are the same but for `timestamps`.
        self._prepared: dict[int, _Prepared] = {}
        self._latest = _prepare(SamplingParams(max_tokens=0), vocabulary)
        self._lists, self._used = tokens.new_zeros(1), 0
        self._has_new_lists = False

    def set_row(self, new: NewRow) -> None:
        row, params = new.row, new.params
        if params is not self._latest.params:
            self._latest = _prepare(params, self._vocabulary)
        self._prepared[row], self._options[row] = self._latest, self._latest.options
        self._options["first"][row], self._options["output"][row] = params.blank_tokens, new.prompt_length
        self._min_tokens[row], self._is_speech[row] = params.min_tokens, params.speech is not None
        self._has_timestamps[row] = params.speech is not None and params.speech.timestamps
        self._speech = params.speech or self._speech
        penalties = params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty
        self.is_active[row] = len(self._latest.lists) > 0 or any(penalties)
        self._has_new_lists |= len(self._latest.lists) > 0

    def apply(self, logits: Tensor, rows: Column, lengths: Column, masks: dict[int, bytes]) -> None:
        """Each row of `logits` follows `lengths` tokens of its row. `masks` are by place in `logits`."""
        changes = self.is_active[rows]
        changes[list(masks)] = True
        if not changes.any():
            return
        if self._has_new_lists:
            self._send_lists()
        options = self._options[rows]
        options["place"], options["row"], options["length"] = np.arange(len(rows)), rows, lengths
        options["mask"][list(masks)] = np.arange(len(masks))
        for name in _OFFSETS:
            options[name] += np.where(options[name] == ABSENT, 0, self._starts[rows])
        written = lengths - options["output"]
        options["endings_count"] *= written < self._min_tokens[rows]
        options["allowed"] += self._words * (self._is_speech[rows] & (written == 0))

        size = 4 * self._words
        packed = b"".join([mask[:size].ljust(size, b"\0") for mask in masks.values()])
        words = np.frombuffer(packed, np.int32).reshape(-1, self._words)
        self._kernels.process_logits(logits, LogitOptions(options[changes], words, self._tokens, self._lists))
        if self._speech and (timed := self._has_timestamps[rows] & (written > 0)).any():
            speech_rules.keep_timestamps_in_order(logits, options[timed], self._tokens, self._speech)

    def _send_lists(self) -> None:
        """Append the new lists in one copy. If they do not fit, start again with those that are in use."""
        in_use = dict.fromkeys(self._prepared.values())
        new = [each for each in in_use if each.start is None]
        if self._used + sum(len(each.lists) for each in new) > len(self._lists):
            new, self._used = list(in_use), 0
            self._lists = self._tokens.new_empty(2 * sum(len(each.lists) for each in new))
        start = self._used
        for each in new:
            each.start, self._used = self._used, self._used + len(each.lists)
        if self._used > start:
            values = stage(np.concatenate([each.lists for each in new]), np.int32, self._lists.device)
            self._lists[start : self._used].copy_(values, non_blocking=True)
        self._starts[list(self._prepared)] = [each.start or 0 for each in self._prepared.values()]
        self._has_new_lists = False


def _prepare(params: SamplingParams, vocabulary: int) -> _Prepared:
    options, lists = np.zeros((), ROW_OPTIONS), [np.zeros(0, np.int32)]
    options["mask"] = options["allowed"] = ABSENT
    options["repetition"] = params.repetition_penalty
    options["frequency"], options["presence"] = params.frequency_penalty, params.presence_penalty

    def add(name: str, values: npt.ArrayLike) -> None:
        options[name] = sum(map(len, lists))
        lists.append(np.ravel(np.asarray(values, np.int32)))

    if params.allowed_token_ids is not None or params.speech:
        add("allowed", _allowed_masks(params, vocabulary))
    if sequences := params.bad_token_sequences:
        options["banned_count"] = len(sequences)
        options["banned_length"] = longest = max(map(len, sequences))
        add("banned", np.transpose([[ABSENT] * (longest - len(tokens)) + tokens for tokens in sequences]))
    if params.min_tokens:
        endings = params.eos_token_ids | params.ignored_eos_token_ids | params.stop_token_ids
        options["endings_count"] = len(inside := [token for token in endings if 0 <= token < vocabulary])
        add("endings", inside)
    if biases := params.logit_bias:
        options["biases_count"] = len(biases)
        add("biases", np.append(list(biases), np.array(list(biases.values()), np.float32).view(np.int32)))
    return _Prepared(params, options, np.concatenate(lists))


def _allowed_masks(params: SamplingParams, vocabulary: int) -> Column:
    """One mask. For speech, the mask of the output's first token follows it."""
    allowed = np.full((1, 32 * mask_words(vocabulary)), params.allowed_token_ids is None)
    allowed[0, params.allowed_token_ids or []] = True
    if params.speech:
        allowed = allowed & speech_rules.allowed_tokens(params.speech, allowed.shape[1])
    return np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
