"""Each running sequence's tokens and blocks, in a fixed row on the device, and the batches read from them."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.scheduling.block_pool import SPARE_BLOCK
from tailrace_engine.scheduling.step_plan import StepPlan
from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.staging import Values, upload

Column = npt.NDArray[np.int32]
"""One field of each of a step's spans."""


class BatchShape(NamedTuple):
    """All that a step's launches depend on. The lengths may be upper bounds."""

    tokens: int
    sequences: int
    max_query_length: int
    max_context_length: int

    @property
    def sizes(self) -> list[int]:
        """Of the parts of `describe`'s result."""
        return [self.tokens, self.tokens, self.sequences + 1, self.sequences, self.sequences]


def describe(rows: Column, starts: Column, counts: Column) -> Column:
    """`counts` tokens of each row from position `starts`, as one array, so that one copy takes it."""
    query_starts = np.concatenate([[0], counts.cumsum()])
    positions = np.arange(query_starts[-1]) + np.repeat(starts - query_starts[:-1], counts)
    context_lengths = starts + counts
    return np.concatenate(
        [rows.repeat(counts), positions, query_starts, context_lengths, rows], dtype=np.int32
    )


class RowTables:
    """A batch's tokens come from here, because the host may not have seen the newest yet."""

    def __init__(self, info: CoreInfo, device: torch.device) -> None:
        self.spare_row = info.max_seqs  # never given to a sequence, so it holds token 0 and the spare block
        self.tokens = torch.zeros(info.max_seqs + 1, info.context_limit, dtype=torch.int32, device=device)
        row_blocks = -(-info.context_limit // info.block_size)
        self._blocks = self.tokens.new_full((info.max_seqs + 1, row_blocks), SPARE_BLOCK)
        self._block_size, self._device = info.block_size, device

    def update(self, plan: StepPlan) -> None:
        for table, changes in (self._blocks, plan.new_blocks), (self.tokens, plan.new_tokens):
            if changes:
                self._write(table, list(zip(*changes, strict=True)))
        if plan.new_rows:
            self._write_rows(self.tokens, {new.row: new.token_ids for new in plan.new_rows})
            self._write_rows(self._blocks, {new.row: new.blocks for new in plan.new_rows})

    def batch(self, described: Tensor, shape: BatchShape) -> tuple[Tensor, RaggedBatch]:
        """The token IDs and the batch, from what `describe` gave, once that is on the device."""
        token_rows, positions, query_starts, context_lengths, rows = described.split_with_sizes(shape.sizes)
        blocks = self._blocks[token_rows, positions // self._block_size]
        return self.tokens[token_rows, positions], RaggedBatch(
            query_starts=query_starts,
            context_lengths=context_lengths,
            rows=rows,
            block_table=self._blocks,
            positions=positions,
            slots=blocks.long() * self._block_size + positions % self._block_size,
            max_query_length=shape.max_query_length,
            max_context_length=shape.max_context_length,
        )

    def _write_rows(self, table: Tensor, by_row: dict[int, list[int]]) -> None:
        lengths = np.array([len(values) for values in by_row.values()])
        places = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        values = np.fromiter(chain.from_iterable(by_row.values()), np.int32, len(places))
        self._write(table, [np.repeat(list(by_row), lengths), places, values])

    def _write(self, table: Tensor, columns: Values) -> None:
        rows, places, values = upload(columns, np.int32, self._device).unbind()
        table[rows, places] = values
