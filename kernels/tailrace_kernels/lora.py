"""The LoRA interface: each token's own adapter adds low-rank terms to the outputs of linear layers."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor


class LoraGroup(NamedTuple):
    """One adapter, and the tokens of a step that use it.

    A product is one linear layer. It may stack several of a checkpoint's matrices, and each has a term.
    A row of `terms` is (start, rank, first column, columns). From that start, `values` holds the matrix
    `down` `[rank, inputs]` and then `up` `[rank, columns]`. The term is `x @ down.T @ up`; rank 0 means none.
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
        """Set the next step's adapters, at least one. The caller keeps their values alive for that step."""

    def add(self, out: Tensor, x: Tensor, product: int) -> None:
        """Add the terms of linear layer number `product`, whose input was `x`, to contiguous `out`."""


def tile_table(groups: list[LoraGroup], height: int) -> np.ndarray:
    """int64 `[tiles, 1 + height]`. A tile is a group's index and some of its tokens, padded with -1."""
    tiles = []
    for number, group in enumerate(groups):
        tokens = np.append(group.tokens, np.full(-len(group.tokens) % height, -1)).reshape(-1, height)
        tiles.append(np.column_stack([np.full(len(tokens), number), tokens]))
    return np.concatenate(tiles).astype(np.int64)


def term_table(groups: list[LoraGroup]) -> np.ndarray:
    """int64 `[products, groups, most terms, 4]`, with each start turned into a memory address."""
    table = np.stack([group.terms for group in groups], axis=1)
    for number, group in enumerate(groups):
        table[:, number, :, 0] = group.values.data_ptr() + group.terms[..., 0] * group.values.itemsize
    return table
