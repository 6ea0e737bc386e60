"""What every layer is built with: the checkpoint, the back end, and this rank's shard of the model."""

import ctypes
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard, single_runs
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.kv_cache import KVLayout
from tailrace_kernels.interface import Kernels

_IMBALANCE = 1.07  # how much more than an even share a rank may hold, for the sake of larger groups


class ModelShard(NamedTuple):
    """One rank's part of a model. The first stage also has the embeddings, the final norm and the LM head."""

    stage: int = 0
    stages: int = 1
    tp_rank: int = 0  # within the stage's tensor-parallel group
    tp_size: int = 1
    layers: range | None = None  # None for all

    def own(self, count: int) -> range:
        """This rank's range of `count` heads, rows or columns. If there are too few, ranks repeat one."""
        start = self.tp_rank * count // self.tp_size
        return range(start, max(start + 1, (self.tp_rank + 1) * count // self.tp_size))


class Collectives(Protocol):
    """The operations of a tensor-parallel group. On a GPU, none makes the host wait."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which may be overwritten."""

    def all_gather(self, x: Tensor) -> list[Tensor]: ...

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's `x`."""


class LinearShape(NamedTuple):
    inputs: int
    outputs: dict[str, int]  # by the name of each module that is stacked in the layer


@dataclass(frozen=True)
class Loader:
    """Reads tensors by their names under `prefix`, and collects what the layers declare.

    A `dry` loader reads nothing. Layers of other pipeline stages are built with one and thrown away, so that
    every rank finds the same KV groups and gives each linear layer the same number.
    """

    files: WeightFiles
    kernels: Kernels
    shard: ModelShard = field(default_factory=ModelShard)
    tp_group: Collectives | None = None
    prefix: str = ""
    dry: bool = False
    transposed: bool = False  # Linear weights are `[inputs, outputs]`, as transformers' `Conv1D` stores them.
    sensitive: bool = False  # Matrices are packed by `Kernels.pack_sensitive`.
    # A loader shares these with all that are derived from it.
    kv_layout: KVLayout = field(default_factory=KVLayout)
    linears: list[LinearShape] = field(default_factory=list)
    pending: deque[Callable[[], None]] = field(default_factory=deque)

    def at(self, module: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def take(self, name: str, *shape: int, shard: Shard | None = None) -> Tensor:
        """A tensor on the host, in its stored type."""
        return torch.empty(0) if self.dry else self.files.take(self.prefix + name, *shape, shard=shard)

    def parameter(self, name: str, *shape: int, shard: Shard | None = None) -> Tensor:
        """A tensor on the device, in the type of the activations."""
        return self.take(name, *shape, shard=shard).to(self.kernels.device, self.kernels.dtype)

    def floats(self, name: str, *shape: int, shard: Shard | None = None) -> Tensor:
        """A tensor on the device, in float32."""
        return self.take(name, *shape, shard=shard).to(self.kernels.device, torch.float32)

    def own_inner(self, down: str, inner: int) -> list[range]:
        """This rank's share of an MLP's `inner` values, which are the inputs of the module `down`.

        Any share gives the same sum, so it is chosen to keep the groups that share a scale whole.
        """
        ranks = self.shard.tp_size
        if ranks == 1 or self.dry:
            return [self.shard.own(inner)]
        units = [unit for unit in self.files.shard_units if unit * ranks <= inner] or [1]
        even = (unit for unit in units if -(-inner // (unit * ranks)) * unit * ranks <= inner * _IMBALANCE)
        unit = next(even, units[-1])
        own = self.shard.own(-(-inner // unit))
        run = range(own.start * unit, min(own.stop * unit, inner))
        order = self.files.input_order(f"{self.prefix}{down}.weight", inner)
        return [run] if order is None else single_runs(order[run.start : run.stop])

    def finish(self) -> None:
        """Pack the matrices whose reading has started, each while the later ones are still being read.

        A model calls this after each of its layers, so that at most one layer waits unpacked in memory.
        """
        while self.pending:
            self.pending.popleft()()


def return_freed_memory() -> None:
    """glibc would keep the holes that packing leaves in its heap, which can be as large as the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
