"""Picks the final hidden states that some rows want besides their samples, and brings them to the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_engine.messages import States
from tailrace_engine.step_plan import Span
from tailrace_kernels.staging import download


class Selection(NamedTuple):
    rows: list[tuple[int, range]]  # each row's wanted positions in this step
    indices: list[int]  # of all those positions among the step's tokens


def select(wanted: dict[int, range], spans: list[Span]) -> Selection:
    """`wanted` has the positions that each row wants over its whole life."""
    selection, first = Selection([], []), 0
    for span in spans:
        if positions := wanted.get(span.row):
            start, stop = max(span.start, positions.start), min(span.start + span.count, positions.stop)
            if start < stop:
                selection.rows.append((span.row, range(start, stop)))
                selection.indices.extend(range(first + start - span.start, first + stop - span.start))
        first += span.count
    return selection


def fetch(selection: Selection, hidden: Tensor) -> Callable[[], dict[int, States]]:
    """`hidden` has the selected states. The result reads them by row, once the device has run the step."""
    host = download(hidden.to(torch.float32, copy=True))  # A copy, since a replayed step reuses its output.

    def read() -> dict[int, States]:
        parts = host.split_with_sizes([len(positions) for _, positions in selection.rows])
        rows = zip(selection.rows, parts, strict=True)
        return {row: States(positions.start, part.numpy()) for (row, positions), part in rows}

    return read
