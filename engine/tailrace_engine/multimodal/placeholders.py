"""Puts embeddings that do not come from token IDs into each step, however the prompt is chunked."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import Placeholder
from tailrace_engine.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload


class Placeholders:
    """The runner's extension for one `kind` of placeholder.

    `rows_of` gives a placeholder's `[length, hidden]` embeddings on the device, and is called in each step
    that computes some of them.
    """

    def __init__(self, kind: str, rows_of: Callable[[Placeholder], Tensor]) -> None:
        self._kind, self._rows_of = kind, rows_of
        self._pending: dict[int, list[Placeholder]] = {}  # each row's placeholders that are not yet computed

    def set_row(self, new: NewRow, caches: Sequence[Tensor]) -> None:
        self._keep(new.row, [each for each in new.placeholders if each.kind == self._kind])

    def prepare(self, spans: list[Span], context: ForwardContext) -> None:
        if not self._pending:
            return
        offset = 0  # of the span's first token in the step
        for span in spans:
            placeholders, end = self._pending.get(span.row, []), span.start + span.count
            for each in placeholders:
                first, last = max(span.start, each.start), min(end, each.start + each.length)
                if first < last:
                    rows = self._rows_of(each)[first - each.start : last - each.start]
                    context.embeddings.append((index := offset + first - span.start, rows))
                    if each.bidirectional:
                        context.bidirectional.append(range(index, index + len(rows)))
            self._keep(span.row, [each for each in placeholders if each.start + each.length > end])
            offset += span.count

    def _keep(self, row: int, placeholders: list[Placeholder]) -> None:
        if placeholders:
            self._pending[row] = placeholders
        else:
            self._pending.pop(row, None)


def given_embeddings(kernels: Kernels) -> Placeholders:
    """The extension for `prompt_embeds`, whose placeholders hold their own embeddings."""
    return Placeholders("embeddings", lambda each: upload(each.content, np.float32, kernels.device))
