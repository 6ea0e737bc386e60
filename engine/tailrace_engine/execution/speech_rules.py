"""What Whisper may sample next. Like the other logit processors, it never makes the host wait."""

from math import inf

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tailrace_engine.core_messages import SpeechRules
from tailrace_kernels.staging import upload

_UNIT_WEIGHT = 2**40  # Weights are summed as integers, since a device's order of adding depends on the batch.


def allowed_tokens(rules: SpeechRules, vocabulary: int) -> npt.NDArray[np.bool_]:
    """`[2, vocabulary]`: what any later token of an output may be, and what its first may be."""
    allowed = np.ones((2, vocabulary), bool)
    first = allowed[1]
    allowed[:, rules.suppressed] = first[rules.suppressed_first] = False
    allowed[:, rules.end + 1 : rules.first_timestamp if rules.timestamps else None] = False
    if rules.timestamps:
        first[: rules.first_timestamp] = first[rules.first_timestamp + rules.latest_start + 1 :] = False
    return allowed


def keep_timestamps_in_order(
    logits: Tensor, options: npt.NDArray[np.void], token_ids: Tensor, rules: SpeechRules
) -> None:
    """Each segment is a timestamp, text, and a later timestamp. `options` name rows that have some output."""
    columns = [options[name] for name in ("place", "row", "output", "length")]
    places, rows, starts, lengths = upload(columns, np.int64, logits.device).unbind()
    positions = starts[:, None] + torch.arange(max(options["length"] - options["output"]), device=rows.device)
    output = token_ids[rows[:, None], positions.minimum(lengths[:, None] - 1)]  # padded with its last token
    last_is_time = output[:, -1:] >= rules.first_timestamp
    previous_is_time = token_ids[rows, starts.maximum(lengths - 2)][:, None] >= rules.first_timestamp
    opened, closed = last_is_time & previous_is_time, last_is_time & ~previous_is_time

    own = logits[places]
    others, times = own[:, : rules.first_timestamp], own[:, rules.first_timestamp :]
    earliest = output.amax(dim=1, keepdim=True) - rules.first_timestamp + ~closed
    times.masked_fill_(opened | (torch.arange(times.shape[1], device=times.device) < earliest), -inf)
    others[:, : rules.end].masked_fill_(closed, -inf)
    # To end after a later opening would leave its segment to a next window that starts at it, and none does.
    others[:, rules.end :].masked_fill_(opened & (lengths - starts > 1)[:, None], -inf)
    weights = (times - others.amax(dim=1, keepdim=True)).exp().nan_to_num(nan=0.0).clamp(max=2)
    others.masked_fill_((weights * _UNIT_WEIGHT).long().sum(dim=1, keepdim=True) > _UNIT_WEIGHT, -inf)
    logits[places] = own
