"""M-RoPE's positions. An image spans only as many as its longest axis, so later text has a position delta."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.rotary import MRope
from tailrace_engine.messages import Placeholder
from tailrace_engine.step_plan import NewRow, Span
from tailrace_kernels.staging import upload


class SequencePositions(NamedTuple):
    """They follow from a request's placeholders alone, so no way of caching or resuming can change them."""

    leading: npt.NDArray[np.int64]  # `[tokens, 3]`, up to the end of the last image
    delta: int  # what every later token adds to its index

    @classmethod
    def of(cls, placeholders: Sequence[Placeholder]) -> Self:
        pieces = [np.empty((0, 3), np.int64)]
        end = origin = unused = 0  # `unused` is the first position past those of the tokens before `end`.
        for each in filter(_has_grid, placeholders):
            pieces.append(_text(unused, unused + each.start - end))
            if each.frame_time is None:
                origin = unused + each.start - end
            frame = origin + np.indices((1, *each.grid)).reshape(3, -1).T
            frame[:, 0] += each.frame_time or 0
            pieces.append(frame)
            end, unused = each.start + each.length, max(unused, int(frame.max()) + 1)
        return cls(np.concatenate(pieces), unused - end)

    def between(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        later = _text(max(start, len(self.leading)) + self.delta, stop + self.delta)
        return np.concatenate([self.leading[start:stop], later])


def _has_grid(placeholder: Placeholder) -> bool:
    return all(placeholder.grid)


def _text(start: int, stop: int) -> npt.NDArray[np.int64]:
    return np.arange(start, stop)[:, None].repeat(3, axis=1)


_PLAIN = SequencePositions.of(())


class MRopePositions:
    """The runner's extension for a model with M-RoPE, whose own rotary table has `table_length` rows."""

    def __init__(self, mrope: MRope, table_length: int, device: torch.device) -> None:
        self._mrope, self._table_length, self._device = mrope, table_length, device
        self._rows: dict[int, SequencePositions] = {}  # only those with an image

    def set_row(self, new: NewRow, caches: Sequence[Tensor]) -> None:
        self._rows.pop(new.row, None)
        if any(map(_has_grid, new.placeholders)):
            self._rows[new.row] = SequencePositions.of(new.placeholders)

    def prepare(self, spans: list[Span], context: ForwardContext) -> None:
        """A step of text after images needs only deltas, and so it can be replayed."""
        if not any(span.row in self._rows for span in spans):
            return
        parts = [(self._rows.get(span.row, _PLAIN), span.start, span.start + span.count) for span in spans]
        # A slow video spans more positions than it has tokens, which can take later text past the table.
        if all(
            len(own.leading) <= start and stop + own.delta <= self._table_length for own, start, stop in parts
        ):
            deltas = [own.delta for own, _, _ in parts]
        else:
            positions = np.concatenate([own.between(start, stop) for own, start, stop in parts])
            table = self._mrope.cos_sin(torch.from_numpy(positions))
            context.cos_sin = upload(table.numpy(), np.float32, self._device)
            # The table has a row for each of the step's tokens, in order.
            ends = itertools.accumulate(span.count for span in spans)
            deltas = [end - stop for end, (_, _, stop) in zip(ends, parts, strict=True)]
        by_token = np.repeat(deltas, [span.count for span in spans])
        context.position_deltas = upload(by_token, np.int32, self._device)
