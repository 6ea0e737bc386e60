"""The masks, bans, biases and penalties that change rows of logits before sampling, for a whole batch."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor

ABSENT = -1
"""Marks a mask that a row does not have, and pads a short banned sequence at its start."""

ROW_OPTIONS = np.dtype(
    [
        ("logits_row", np.int32),
        ("row", np.int32),  # The sequence is `token_ids[row, prompt_start:length]`.
        ("prompt_start", np.int32),
        ("output_start", np.int32),
        ("length", np.int32),
        # The options follow in the order in which they apply. Every offset is into `lists`.
        ("mask", np.int32),  # the row of `masks` that a grammar gave
        ("allowed", np.int32),  # the offset of the mask of `allowed_token_ids`
        ("banned", np.int32),  # the offset of `[banned_length, banned_count]` tokens, a sequence a column
        ("banned_length", np.int32),  # A sequence's last token is banned if the output ends with the rest.
        ("banned_count", np.int32),
        ("stops", np.int32),  # the offset of distinct stop tokens, which are banned if any other is allowed
        ("stops_count", np.int32),
        ("biases", np.int32),  # the offset of distinct tokens, followed by a float32 to add to each
        ("biases_count", np.int32),
        ("repetition", np.float32),  # divides a seen token's logit if positive, and else multiplies it
        ("frequency", np.float32),  # is subtracted for each time that a token is in the output
        ("presence", np.float32),  # is subtracted once if a token is in the output
    ]
)
FIELDS = tuple(ROW_OPTIONS.names or ())


@dataclass(frozen=True, slots=True)
class LogitOptions:
    """A mask has `mask_words` words, and bit `t % 32` of word `t // 32` is set if it allows token `t`."""

    rows: npt.NDArray[np.void]  # `ROW_OPTIONS`, each with a different `logits_row`
    masks: npt.NDArray[np.int32]  # [masks, words]
    token_ids: Tensor  # int32 [rows, positions], on the device
    lists: Tensor  # int32, flat, on the device


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def field_indices(*names: str) -> list[int]:
    """Where the named fields are, for kernels that read a row of `ROW_OPTIONS` as 32-bit words."""
    return [FIELDS.index(name) for name in names]
