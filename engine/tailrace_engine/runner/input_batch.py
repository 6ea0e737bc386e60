"""Each running sequence's tokens and block tables, in a fixed row on the device."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import NULL_BLOCK, CrossAttentionSpec, RecurrentSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import CoreInfo
from tailrace_engine.step_plan import Span, StepPlan
from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.interface.recurrent import NO_STATE, StateBatch
from tailrace_kernels.staging import Int32s, Values, upload


class Queries(NamedTuple):
    """A step as the kernels see it: `counts` tokens of each of `rows`, from the positions `starts`."""

    rows: Int32s
    starts: Int32s
    counts: Int32s
    spans: Sequence[Span] = ()  # Recurrent layers take these whole. Any tokens after theirs are padding.


def queries_of(spans: list[Span]) -> tuple[Queries, npt.NDArray[np.intp]]:
    """The queries of a step's spans, and the indices of those whose last token is sampled from.

    Each token of a span with drafts is a query of its own, so that a step which verifies drafts is still a
    decode step, and can be replayed. Each sees the ones before it, since a layer stores before it attends.
    """
    split = spans
    if any(span.num_drafts for span in spans):
        split = list(chain.from_iterable(map(_single_tokens, spans)))
    rows = np.array([span.row for span in split], np.int32)
    starts = np.array([span.start for span in split], np.int32)
    counts = np.array([span.count for span in split], np.int32)
    return Queries(rows, starts, counts, spans), np.array([each.samples for each in split], bool).nonzero()[0]


def _single_tokens(span: Span) -> list[Span]:
    if not span.num_drafts:
        return [span]
    return [Span(span.row, span.start + offset, 1, span.samples) for offset in range(span.count)]


def _state_batch(spans: Sequence[Span], query_starts: Int32s) -> list[Int32s]:
    """The fields of a `StateBatch`. It has as many sequences as there are queries, so some may be empty."""
    starts = np.full_like(query_starts, query_starts[-1])
    sources, targets = np.full(len(starts) - 1, NO_STATE), np.full(starts[-1], NO_STATE)
    first = num_queries = 0
    for index, span in enumerate(spans):
        starts[index] = first
        if span.state:
            sources[index] = span.state.source
            for position, slot in span.state.targets.items():
                targets[first + position - 1 - span.start] = slot
        first, num_queries = first + span.count, num_queries + (span.count if span.num_drafts else 1)
    padding = query_starts[num_queries:]
    starts[len(spans) :][: len(padding)] = padding
    return [starts, sources, targets]


class BatchShape(NamedTuple):
    """All that a step's kernel launches depend on. The lengths may be upper bounds."""

    tokens: int
    sequences: int
    max_query_length: int
    max_context_length: int


class InputBatch:
    """A step's tokens are read from here, because the host may not have seen the newest ones yet."""

    def __init__(self, info: CoreInfo, device: torch.device) -> None:
        self.padding_row = info.max_seqs  # No sequence gets this row, so it holds token 0 and the null block.
        self.tokens = torch.zeros(info.max_seqs + 1, info.context_limit, dtype=torch.int32, device=device)
        # For each KV group, its encoder's most positions if it is cross-attention, or else 0.
        self._cross_lengths = [s.positions if isinstance(s, CrossAttentionSpec) else 0 for s in info.kv_specs]
        self._block_tables = {
            group: self.tokens.new_full(
                (info.max_seqs + 1, -(-(cross or info.context_limit) // info.block_size)), NULL_BLOCK
            )
            for group, cross in enumerate(self._cross_lengths)
            if not isinstance(info.kv_specs[group], RecurrentSpec)
        }
        # Each row's own number of them. The padding row reads one position of the null block.
        self._encoder_lengths = self.tokens.new_ones(info.max_seqs + 1, 1)
        self._main_group = info.cache_shape.main_group
        self._has_states = len(self._block_tables) < len(info.kv_specs)
        self._block_size, self._device = info.block_size, device

    def update(self, plan: StepPlan) -> None:
        """A freed block stays in the device's table, since attention never reads outside its window."""
        for group, table in self._block_tables.items():
            if appended := [change[1:] for change in plan.blocks.appended if change[0] == group]:
                self._write(table, list(zip(*appended, strict=True)))
            if new_tables := {new.row: new.blocks[group] for new in plan.new_rows if group in new.blocks}:
                self._write_rows(table, new_tables)
        if plan.new_tokens:
            self._write(self.tokens, list(zip(*plan.new_tokens, strict=True)))
        if plan.new_rows:
            self._write_rows(self.tokens, {new.row: new.token_ids for new in plan.new_rows})
            if most := max(self._cross_lengths):
                lengths = {new.row: [new.encoder_length or most] for new in plan.new_rows}
                self._write_rows(self._encoder_lengths, lengths)

    def sizes(self, shape: BatchShape) -> list[int]:
        """Of the tokens' rows and positions, the query starts, context lengths, rows, and any states."""
        tokens, sequences = shape.tokens, shape.sequences
        states = [sequences + 1, sequences, tokens] if self._has_states else []
        return [tokens, tokens, sequences + 1, sequences, sequences, *states]

    def pack(self, queries: Queries) -> Int32s:
        """The parts that `sizes` lists, in one array, for one copy to the device."""
        rows, starts, counts, spans = queries
        query_starts = np.concatenate([[0], counts.cumsum()])
        positions = np.arange(query_starts[-1]) + np.repeat(starts - query_starts[:-1], counts)
        parts = [rows.repeat(counts), positions, query_starts, starts + counts, rows]
        return np.concatenate(
            parts + _state_batch(spans, query_starts) if self._has_states else parts, dtype=np.int32
        )

    def gather(self, packed: Tensor, shape: BatchShape, context: ForwardContext) -> Tensor:
        """Give `context` its batches, from `pack`'s array on the device, and return the token IDs."""
        token_rows, positions, query_starts, context_lengths, rows, *states = packed.split_with_sizes(
            self.sizes(shape)
        )
        size, batches = self._block_size, {}
        rotary = positions if context.position_deltas is None else positions + context.position_deltas
        for group, table in self._block_tables.items():
            if cross := self._cross_lengths[group]:
                lengths, slots = self._encoder_lengths[rows, 0], positions.long()
            else:
                lengths = context_lengths
                slots = table[token_rows, positions // size].long() * size + positions % size
            longest = shape.max_query_length, cross or shape.max_context_length
            batches[group] = RaggedBatch(query_starts, lengths, rows, table, rotary, slots, *longest)
        main = batches[self._main_group]
        context.batches = [batches.get(group, main) for group in range(len(self._cross_lengths))]
        context.states = StateBatch(*states) if states else None
        return self.tokens[token_rows, positions]

    def _write_rows(self, table: Tensor, by_row: dict[int, list[int]]) -> None:
        lengths = np.array([len(values) for values in by_row.values()])
        columns = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        values = np.fromiter(chain.from_iterable(by_row.values()), np.int32, len(columns))
        self._write(table, [np.repeat(list(by_row), lengths), columns, values])

    def _write(self, table: Tensor, changes: Values) -> None:
        rows, columns, values = upload(changes, np.int32, self._device).unbind()
        table[rows, columns] = values
