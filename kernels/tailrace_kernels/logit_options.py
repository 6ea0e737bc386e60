"""The masks, bans, biases and penalties that change rows of logits before sampling, for a whole batch."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

ABSENT = -1
"""In place of a mask's number or offset, and as padding before a banned sequence's tokens."""

ROW_OPTIONS = np.dtype(
    [
        ("place", np.int32),  # among the rows of logits
        ("row", np.int32),  # of `token_ids`
        ("first", np.int32),  # The sequence is `token_ids[row, first:length]`,
        ("output", np.int32),  # and its output is `token_ids[row, output:length]`.
        ("length", np.int32),
        # The options follow in the order that they apply. An offset is into `lists`.
        ("mask", np.int32),  # a row of `masks`
        ("allowed", np.int32),  # the offset of another mask
        ("banned", np.int32),  # the offset of `[banned_length, banned_count]` tokens, a sequence a column
        ("banned_length", np.int32),  # A sequence's last token is banned if the output ends with the rest.
        ("banned_count", np.int32),
        ("endings", np.int32),  # the offset of distinct tokens that are banned, unless no other is allowed
        ("endings_count", np.int32),
        ("biases", np.int32),  # the offset of distinct tokens, and then as many float32 to add
        ("biases_count", np.int32),
        ("repetition", np.float32),  # divides the positive logits of the sequence's tokens, scales the others
        ("frequency", np.float32),  # is subtracted for each time that a token is in the output
        ("presence", np.float32),  # is subtracted once
    ]
)
FIELDS = tuple(ROW_OPTIONS.names or ())


@dataclass(frozen=True, slots=True)
class LogitOptions:
    """A mask has `mask_words` words, and bit `t % 32` of word `t // 32` is set if it allows token `t`."""

    rows: npt.NDArray[np.void]  # `ROW_OPTIONS`, with distinct places
    masks: npt.NDArray[np.int32]  # [masks, words]
    token_ids: Tensor  # int32 [rows, positions], on the device
    lists: Tensor  # int32, flat, on the device


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def process_in_torch(logits: Tensor, options: LogitOptions) -> None:
    """`Kernels.process_logits`, one row after another."""
    for own in options.rows:
        row, lists = logits[own["place"]], options.lists
        sequence = options.token_ids[own["row"], own["first"] : own["length"]].long()
        output = sequence[own["output"] - own["first"] :]
        if own["mask"] != ABSENT:
            _apply_mask(row, torch.tensor(options.masks[own["mask"]], device=row.device))
        if own["allowed"] != ABSENT:
            _apply_mask(row, lists[own["allowed"] :][: mask_words(len(row))])
        if count := own["banned_count"]:
            _ban_sequences(
                row, lists[own["banned"] :][: own["banned_length"] * count].view(-1, count), output
            )
        if count := own["endings_count"]:
            others = row.index_fill(0, lists[own["endings"] :][:count].long(), -torch.inf)
            row.copy_(torch.where(others.max() > -torch.inf, others, row))
        if count := own["biases_count"]:
            biased, amounts = lists[own["biases"] :][: 2 * count].chunk(2)
            row.index_add_(0, biased, amounts.view(torch.float32))

        seen, repetition = row[sequence], float(own["repetition"])
        row[sequence] = torch.where(seen > 0, seen / torch.full_like(seen, repetition), seen * repetition)
        counts = torch.zeros_like(row).index_add_(0, output, torch.ones_like(output, dtype=row.dtype))
        row[output] = row[output] - counts[output] * float(own["frequency"]) - float(own["presence"])


def _apply_mask(row: Tensor, words: Tensor) -> None:
    tokens = torch.arange(len(row), device=row.device)
    row.masked_fill_((words[tokens // 32] >> tokens % 32) & 1 == 0, -torch.inf)


def _ban_sequences(row: Tensor, sequences: Tensor, output: Tensor) -> None:
    starts, last_tokens = sequences[:-1], sequences[-1]
    tail = torch.nn.functional.pad(output, (len(starts), 0), value=ABSENT)[len(output) :, None]
    matches = ((starts == tail) | (starts == ABSENT)).all(dim=0)
    row.masked_fill_(torch.zeros_like(row).index_add_(0, last_tokens, matches.to(row.dtype)) > 0, -torch.inf)
