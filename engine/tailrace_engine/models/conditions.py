"""What shapes a forward pass besides its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tailrace_kernels.interface import RaggedBatch

Adapt = Callable[[Tensor, Tensor, object], None]
"""`(out, x, projection)` adds the adapters' terms to what one of a model's `projections` made of `x`."""


@dataclass(frozen=True, slots=True, eq=False)
class CrossAttention:
    """Where each sequence finds the keys and values of its encoder's `length` positions."""

    kv: Tensor
    block_table: Tensor
    rows: Tensor  # for each row of the decoder's block table, its row of this one
    length: int

    def batch_for(self, batch: RaggedBatch) -> RaggedBatch:
        return replace(
            batch,
            context_lengths=torch.full_like(batch.rows, self.length),
            rows=self.rows.index_select(0, batch.rows),
            block_table=self.block_table,
            max_context_length=self.length,
        )


@dataclass(slots=True)
class Conditions:
    """The runner's features fill it in for one step. Places count the step's tokens.

    A graph that was captured under equal conditions can replay the step, so a feature gives the same
    object in every step, and changes only the contents of its tensors.
    """

    embeddings: list[tuple[int, Tensor]] = field(default_factory=list)  # first place, `[tokens, hidden]`
    adapt: Adapt | None = None
    cross_attention: CrossAttention | None = None

    def with_embeddings(self, x: Tensor) -> Tensor:
        """Overwrite the token embeddings `x` where the step brings its own."""
        for place, rows in self.embeddings:
            x[place : place + len(rows)] = rows
        return x
