"""Puts embeddings that do not come from token IDs into each step, however the prompt is chunked."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from tailrace_engine.core_messages import Insert
from tailrace_engine.models.conditions import Conditions
from tailrace_engine.scheduling.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload


class Inserts:
    """The feature for one `kind` of insert.

    `rows_of` gives an insert's `[length, hidden]` embeddings on the device, and is called in each step that
    computes some of them.
    """

    def __init__(self, kind: str, rows_of: Callable[[Insert], Tensor]) -> None:
        self._kind, self._rows_of = kind, rows_of
        self._ahead: dict[int, list[Insert]] = {}  # by row, those that are not wholly computed

    def set_row(self, new: NewRow) -> None:
        self._keep(new.row, [insert for insert in new.extras.inserts if insert.kind == self._kind])

    def prepare(self, spans: list[Span], conditions: Conditions) -> None:
        if not self._ahead:
            return
        place = 0
        for span in spans:
            inserts, end = self._ahead.get(span.row, []), span.start + span.count
            for insert in inserts:
                first, last = max(span.start, insert.start), min(end, insert.start + insert.length)
                if first < last:
                    rows = self._rows_of(insert)[first - insert.start : last - insert.start]
                    conditions.embeddings.append((place + first - span.start, rows))
            self._keep(span.row, [insert for insert in inserts if insert.start + insert.length > end])
            place += span.count

    def _keep(self, row: int, inserts: list[Insert]) -> None:
        if inserts:
            self._ahead[row] = inserts
        else:
            self._ahead.pop(row, None)


def given_embeddings(kernels: Kernels) -> Inserts:
    """For inserts whose content is their embeddings."""
    return Inserts("embeddings", lambda insert: upload(insert.content, np.float32, kernels.device))
