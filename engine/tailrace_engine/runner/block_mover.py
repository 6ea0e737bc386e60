"""Copies KV blocks within the cache, and swaps them to host memory and back."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from tailrace_engine.kv_cache.manager import BlockChanges
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import download, upload

PIECE_BYTES = 32 << 20
"""Blocks move in pieces of at most this size, or singly, so a long sequence needs no more device memory."""


class BlockMover:
    """The host never reads or writes a swapped piece, so nothing here waits for a copy."""

    def __init__(self, kernels: Kernels, caches: Sequence[Tensor]) -> None:
        self._kernels = kernels
        self._caches = {group: cache for group, cache in enumerate(caches) if len(cache)}  # those with layers
        self._swapped: dict[int, dict[int, list[Tensor]]] = {}  # pieces on the host, by sequence ID and group

    def move(self, changes: BlockChanges) -> None:
        for sequence_id, blocks in changes.swap_out.items():
            self._swapped[sequence_id] = {
                group: [download(piece) for piece in self._gather(cache, blocks.get(group, []))]
                for group, cache in self._caches.items()
            }
        for swap in changes.swap_in:
            for group, pieces in self._swapped.pop(swap.sequence_id).items():
                self._restore(self._caches[group], pieces, swap.blocks.get(group, []))
        for group, cache in self._caches.items():  # No block is both a source and a target.
            sources, targets = ([copy[i] for copy in changes.copies if copy[0] == group] for i in (1, 2))
            for piece, part in zip(self._gather(cache, sources), _split(cache, targets), strict=True):
                self._kernels.scatter_blocks(cache, part, piece)

    def _restore(self, cache: Tensor, pieces: list[Tensor], blocks: list[int]) -> None:
        """`blocks` take the last blocks of the pieces."""
        while blocks:
            saved = pieces.pop()
            count = min(len(blocks), saved.shape[1])
            # A slice of the host's tensor would be copied on the host, perhaps before the device fills it.
            piece = saved.to(cache.device, non_blocking=True)[:, -count:]
            self._kernels.scatter_blocks(cache, upload(blocks[-count:], np.int64, cache.device), piece)
            blocks = blocks[:-count]

    def _gather(self, cache: Tensor, blocks: list[int]) -> Iterator[Tensor]:
        return (self._kernels.gather_blocks(cache, part) for part in _split(cache, blocks))


def _split(cache: Tensor, blocks: list[int]) -> Iterator[Tensor]:
    size = max(1, PIECE_BYTES // cache[:, 0].nbytes)
    for start in range(0, len(blocks), size):
        yield upload(blocks[start : start + size], np.int64, cache.device)
