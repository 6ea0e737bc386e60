"""LoRA: low-rank terms that are added to a model's products, each token taking those of its own adapter."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tailrace_kernels.staging import upload


class LoraGroup(NamedTuple):
    """One adapter, and the tokens of a step that use it.

    A product may stack several of a checkpoint's matrices, so it has several terms. Each row of `terms` is a
    start, a rank, a first column and a number of columns. At that start `values` has `[rank, inputs]`
    `down`, and then `[rank, columns]` `up`. The term is `x @ down.T @ up`, and with rank 0 there is none.
    """

    values: Tensor  # flat, of the activations' type and on their device
    terms: np.ndarray  # int64 [products, most terms, 4]
    tokens: np.ndarray  # int64; no token is in two groups


class LoraLimits(NamedTuple):
    """The shapes of a model's products, and the most that one step may bring."""

    inputs: tuple[int, ...]  # of each product
    columns: tuple[tuple[int, ...], ...]  # of each term of each product
    adapters: int
    rank: int
    tokens: int


class Lora(Protocol):
    def assign(self, groups: list[LoraGroup]) -> None:
        """Name the next step's adapters, at least one. The caller keeps their values alive for that step."""

    def add(self, out: Tensor, x: Tensor, product: int) -> None:
        """Add to contiguous `out` the terms of that product, whose input was `x`."""


class TorchLora(Lora):
    """It is not batch-invariant, and no graph can hold it."""

    def assign(self, groups: list[LoraGroup]) -> None:
        self._groups = [(group, upload(group.tokens, np.int64, group.values.device)) for group in groups]

    def add(self, out: Tensor, x: Tensor, product: int) -> None:
        for group, tokens in self._groups:
            for start, rank, first, columns in group.terms[product].tolist():
                if rank:
                    middle = start + rank * x.shape[1]
                    down = group.values[start:middle].view(rank, -1)
                    up = group.values[middle : middle + rank * columns].view(rank, -1)
                    out[tokens, first : first + columns] += x[tokens] @ down.T @ up


def tile_table(groups: list[LoraGroup], height: int) -> np.ndarray:
    """int64 `[tiles, 1 + height]`: a group's number, then some of its tokens, then -1."""
    tiles = []
    for number, group in enumerate(groups):
        tokens = np.append(group.tokens, np.full(-len(group.tokens) % height, -1)).reshape(-1, height)
        tiles.append(np.column_stack([np.full(len(tokens), number), tokens]))
    return np.concatenate(tiles).astype(np.int64)


def term_table(groups: list[LoraGroup]) -> np.ndarray:
    """int64 `[products, groups, most terms, 4]`, with each start made an address."""
    table = np.stack([group.terms for group in groups], axis=1)
    for number, group in enumerate(groups):
        table[:, number, :, 0] = group.values.data_ptr() + group.terms[..., 0] * group.values.itemsize
    return table
