"""The forward context: all that a model's layers need in one step besides their input."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.interface.recurrent import StateBatch
from tailrace_kernels.lora import Lora


@dataclass(slots=True)
class ForwardContext:
    """`caches` and `batches` have an entry for each of the model's `kv_groups`.

    The batches differ only in their block tables and slots. A cross-attention group's batch has the
    encoder's length as each context length, and its slots mean nothing. Recurrent layers read `states`,
    and their group has another group's batch.
    """

    caches: Sequence[Tensor]  # each `[layers, blocks, ...]`
    batches: Sequence[RaggedBatch] = ()
    states: StateBatch | None = None
    token_inputs: Sequence[Tensor] = ()  # each `[tokens, ...]`, left by a family's `embed` for its layers
    embeddings: list[tuple[int, Tensor]] = field(default_factory=list)  # first token, `[tokens, hidden]`
    bidirectional: list[range] = field(default_factory=list)  # runs of those tokens that see each other
    # M-RoPE sets these two. Each token's position plus its int32 delta is its row of the rotary table,
    # which is the model's own unless the step brings one.
    position_deltas: Tensor | None = None
    cos_sin: Tensor | None = None
    lora: Lora | None = None  # set if any token of the step has an adapter
    stores_only: bool = False  # No output is wanted, so attention layers stop once they have stored their KV.

    def with_embeddings(self, x: Tensor) -> Tensor:
        """Overwrite the token embeddings `x` where the step brings its own."""
        for first, rows in self.embeddings:
            x[first : first + len(rows)] = rows
        return x
