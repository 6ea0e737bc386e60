"""Whisper's rules for what may be sampled next: suppressed tokens, and timestamps in order."""

from functools import lru_cache
from math import inf

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace_engine.step_plan import NewRow
from tailrace_kernels.staging import Int32s, upload

_UNIT_WEIGHT = 2**40  # Weights are summed as integers, since a device's order of adding depends on the batch.


class SpeechRules(msgspec.Struct, frozen=True, kw_only=True):
    """A request's attachment. The vocabulary is text tokens, `end`, other special tokens, then timestamps."""

    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    end: int
    first_timestamp: int
    latest_start: int  # how many timestamps into the window the first segment may start
    timestamps: bool = False


class SpeechLogitsHook:
    """The sampler's `LogitsHook`. All of a model's requests have the same rules, apart from `timestamps`."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._rows: dict[int, tuple[SpeechRules, int]] = {}  # with the prompt's length

    def set_row(self, new: NewRow) -> None:
        self._rows.pop(new.row, None)
        if rules := new.attached(SpeechRules):
            self._rows[new.row] = rules, new.prompt_length

    def masks(self, rows: Int32s, lengths: Int32s) -> dict[int, bytes]:
        masks = {}
        for sample, row in enumerate(rows.tolist()):
            if row in self._rows:
                rules, prompt_length = self._rows[row]
                masks[sample] = _mask(rules, self._vocabulary, int(lengths[sample]) == prompt_length)
        return masks

    def process(self, logits: Tensor, rows: Int32s, lengths: Int32s, token_ids: Tensor) -> None:
        timed = []
        for sample, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
            if row in self._rows:
                rules, prompt_length = self._rows[row]
                if rules.timestamps and length > prompt_length:
                    timed.append((sample, row, prompt_length, length))
        if timed:
            _keep_timestamps_in_order(logits, timed, token_ids, rules)


@lru_cache(maxsize=8)
def _mask(rules: SpeechRules, vocabulary: int, is_first_token: bool) -> bytes:
    allowed = np.ones(vocabulary, bool)
    allowed[list(rules.suppressed + rules.suppressed_first * is_first_token)] = False
    allowed[rules.end + 1 : rules.first_timestamp if rules.timestamps else None] = False
    if rules.timestamps and is_first_token:
        allowed[: rules.first_timestamp] = allowed[rules.first_timestamp + rules.latest_start + 1 :] = False
    return np.packbits(allowed, bitorder="little").tobytes()


def _keep_timestamps_in_order(
    logits: Tensor, timed: list[tuple[int, int, int, int]], token_ids: Tensor, rules: SpeechRules
) -> None:
    """Make each segment a timestamp, text, and a later timestamp.

    `timed` has the sample number, row, prompt length and length of each sample that follows some output.
    """
    samples, rows, starts, lengths = upload(np.transpose(timed), np.int64, logits.device).unbind()
    longest = max(length - start for _, _, start, length in timed)
    positions = starts[:, None] + torch.arange(longest, device=rows.device)
    output = token_ids[rows[:, None], positions.minimum(lengths[:, None] - 1)]  # padded with its last token
    last_is_time = output[:, -1:] >= rules.first_timestamp
    previous_is_time = token_ids[rows, starts.maximum(lengths - 2)][:, None] >= rules.first_timestamp
    opened, closed = last_is_time & previous_is_time, last_is_time & ~previous_is_time

    selected = logits[samples]
    others, times = selected[:, : rules.first_timestamp], selected[:, rules.first_timestamp :]
    earliest = output.amax(dim=1, keepdim=True) - rules.first_timestamp + ~closed
    times.masked_fill_(opened | (torch.arange(times.shape[1], device=times.device) < earliest), -inf)
    others[:, : rules.end].masked_fill_(closed, -inf)
    # Windows have fixed bounds, so a segment that a later timestamp has opened must get its text in this one.
    others[:, rules.end :].masked_fill_(opened & (lengths - starts > 1)[:, None], -inf)
    # If all timestamps together are likelier than the best other token, a timestamp must come next.
    weights = (times - others.amax(dim=1, keepdim=True)).exp().nan_to_num(nan=0.0).clamp(max=2)
    others.masked_fill_((weights * _UNIT_WEIGHT).long().sum(dim=1, keepdim=True) > _UNIT_WEIGHT, -inf)
    logits[samples] = selected
