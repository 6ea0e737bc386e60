"""Labels a text that is longer than the model's limit in windows that overlap."""

import numpy as np

from tailrace_engine.frontend.errors import too_large
from tailrace_engine.pooling.tokenization import Tokens

_OVERLAP_DIVISOR = 4


def split_into_windows(
    inputs: list[Tokens], limit: int, *, is_causal: bool
) -> tuple[list[Tokens], np.ndarray | None]:
    """The inputs to compute, and which of all their rows are those of `inputs`. None stands for every row."""
    if all(len(tokens.ids) <= limit for tokens in inputs):
        return inputs, None
    windows, kept_rows, total = [], [], 0
    for ids, types, offsets in inputs:
        if len(ids) <= limit:
            windows.append(Tokens(ids, types))
            kept_rows.append(np.arange(total, total := total + len(ids)))
            continue
        # Every window has the special tokens and the prompt, which are those with no place in the text.
        assert offsets is not None
        is_own = offsets[:, 0] >= 0
        head, tail = int(is_own.argmax()), int(is_own[::-1].argmax())
        size, end = limit - head - tail, len(ids) - tail
        if 2 * size < limit:
            problem = f"the prompt and special tokens take {head + tail} of the model's {limit} tokens"
            raise too_large(f"a text is too long for windows, as {problem}: shorten it")
        overlap = size // _OVERLAP_DIVISOR
        # An overlap's tokens are taken where they have the most context, and a decoder's is all before them.
        skipped = overlap if is_causal else overlap // 2
        for start in range(head, end - overlap, size - overlap):
            stop = min(start + size, end)
            own_ids, own_types = (each[:head] + each[start:stop] + each[end:] for each in (ids, types))
            windows.append(Tokens(own_ids, own_types))
            length = len(own_ids)
            first = 0 if start == head else head + skipped
            last = length if stop == end else head + size - overlap + skipped
            kept_rows.append(np.arange(total + first, total + last))
            total += length
    return windows, np.concatenate(kept_rows)
