"""Embedding tables and the LM head. Under tensor parallelism, each rank holds a range of the vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.loader import Loader
from tailrace_kernels.interface import PackedWeight
from tailrace_kernels.quantization import stack_widened


class Embedding:
    """A table that every rank holds whole, such as that of learned positions."""

    def __init__(self, loader: Loader, name: str, rows: int, size: int) -> None:
        self._kernels = loader.kernels
        self._table = (
            None if loader.dry else loader.kernels.pack_table(loader.take(f"{name}.weight", rows, size))
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self._kernels.embed(ids, self._table)


def embedding_scale(loader: Loader, size: int) -> float:
    """The square root of `size`, rounded to the activations' type as it was in training."""
    return float(torch.tensor(size**0.5, dtype=loader.kernels.dtype))


class VocabParallelEmbedding:
    def __init__(self, loader: Loader, table: PackedWeight, vocab_size: int) -> None:
        self._kernels, self._tp_group, self._table = loader.kernels, loader.tp_group, table
        self._own = loader.shard.own(vocab_size)

    def forward(self, token_ids: Tensor, context: ForwardContext, scale: float = 1.0) -> Tensor:
        """The tokens' embeddings times `scale`, or the step's own, as they are, where it brings any."""
        if self._tp_group is None:
            x = self._scaled_rows(token_ids, scale)
            return context.with_embeddings(x) if context.embeddings else x
        # Only the first rank knows the sampled tokens. The other ranks get zeros as the step's embeddings.
        rows = self._tp_group.broadcast(token_ids) - self._own.start
        nearest = rows.clamp(0, len(self._own) - 1)
        x = self._scaled_rows(nearest, scale).masked_fill_((rows != nearest)[:, None], 0)
        return self._tp_group.all_reduce(context.with_embeddings(x))

    def _scaled_rows(self, ids: Tensor, scale: float) -> Tensor:
        if scale == 1:
            return self._rows(ids)
        return self._kernels.scale(self._rows(ids), scale)

    def _rows(self, ids: Tensor) -> Tensor:
        return self._kernels.embed(ids, self._table)


class UnpackedEmbedding(VocabParallelEmbedding):
    """A table that no product reads. It stays as it was read, because packing would hold it twice."""

    def __init__(self, loader: Loader, name: str, vocab_size: int, size: int) -> None:
        stored = StoredMatrix(
            loader.prefix + name, vocab_size, size, Shard(0, [loader.shard.own(vocab_size)])
        )
        (table,) = loader.files.start_reading([stored], loader.kernels.device)()
        table = table if isinstance(table, Tensor) else table.widened()
        super().__init__(loader, table.to(loader.kernels.device), vocab_size)

    def _rows(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._table).to(self._kernels.dtype)


class ParallelLMHead:
    def __init__(self, loader: Loader, weight: PackedWeight, vocab_size: int) -> None:
        self._kernels, self._tp_group, self._weight = loader.kernels, loader.tp_group, weight
        shards = [loader.shard._replace(tp_rank=rank) for rank in range(loader.shard.tp_size)]
        self._widths = [len(shard.own(vocab_size)) for shard in shards]

    def forward(self, hidden: Tensor) -> Tensor:
        """Float32 logits over the whole vocabulary."""
        own = self._kernels.logits(hidden, self._weight)
        if self._tp_group is None:
            return own
        padded = self._tp_group.all_gather(functional.pad(own, (0, max(self._widths) - own.shape[1])))
        return torch.cat([each[:, :width] for each, width in zip(padded, self._widths, strict=True)], 1)


def load_vocabulary(
    loader: Loader, embedding_name: str, head_name: str | None, vocab_size: int, hidden: int, *, tied: bool
) -> tuple[VocabParallelEmbedding, ParallelLMHead]:
    """Both layers, which share one packed matrix if they are `tied` or there is no `head_name`.

    `head_name` is a full name. Tied weights may be stored under either name, or under both, and may differ.
    """
    files, rows = loader.files, Shard(0, [loader.shard.own(vocab_size)])
    pack = loader.kernels.pack_sensitive if loader.sensitive else loader.kernels.pack_head
    names = [f"{loader.prefix}{embedding_name}.weight"]
    if tied and head_name:
        names = [name for name in (*names, f"{head_name}.weight") if name in files.unread] or names
    stored = [files.take_matrix(name, (vocab_size, hidden), rows) for name in names]
    stored[0] = stack_widened(stored[:1])  # Only a plain table can be looked up.
    if len(stored) == 2 and all(map(torch.is_tensor, stored)) and torch.equal(*map(torch.as_tensor, stored)):
        stored.pop()
    table = head = pack(stored.pop(0))
    if stored:
        head = pack(stored.pop())
    elif head_name and not tied:
        head = pack(
            *files.start_reading([StoredMatrix(head_name, vocab_size, hidden, rows)], loader.kernels.device)()
        )
    return VocabParallelEmbedding(loader, table, vocab_size), ParallelLMHead(loader, head, vocab_size)
