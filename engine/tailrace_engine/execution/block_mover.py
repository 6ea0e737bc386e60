"""Copies KV blocks within the cache, and swaps them to host memory and back."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from tailrace_engine.execution.device import download
from tailrace_engine.scheduling.step_plan import StepPlan, SwapIn
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload

PIECE_BYTES = 32 << 20
"""Blocks move in pieces of at most this size, or singly, so a long sequence needs no more device memory."""


class BlockMover:
    """The host never reads or writes a swapped piece, so nothing here waits for a copy."""

    def __init__(self, kernels: Kernels, kv: Tensor) -> None:
        self._kernels, self._kv = kernels, kv
        self._piece_blocks = max(1, PIECE_BYTES // kv[:, 0].nbytes)
        self._swapped: dict[int, list[Tensor]] = {}  # sequence number: pieces on the host

    def move(self, plan: StepPlan) -> None:
        for number, blocks in plan.swap_out.items():
            self._swapped[number] = [download(piece) for piece in self._gather(blocks)]
        for swap in plan.swap_in:
            self._swap_in(swap)
        if plan.copies:  # no block is both a source and a target
            sources, targets = map(list, zip(*plan.copies, strict=True))
            for piece, part in zip(self._gather(sources), self._split(targets), strict=True):
                self._kernels.scatter_blocks(self._kv, part, piece)

    def _swap_in(self, swap: SwapIn) -> None:
        skipped, blocks = swap.skipped, swap.blocks
        for saved in self._swapped.pop(swap.sequence_number):
            count = saved.shape[1] - skipped
            if blocks and count > 0:
                # Cut on the device: a cut on the host would be copied there, perhaps before it is filled.
                piece = saved.to(self._kv.device, non_blocking=True)[:, skipped:]
                targets = upload(blocks[:count], np.int64, self._kv.device)
                self._kernels.scatter_blocks(self._kv, targets, piece)
                blocks = blocks[count:]
            skipped = max(0, -count)

    def _gather(self, blocks: list[int]) -> Iterator[Tensor]:
        return (self._kernels.gather_blocks(self._kv, part) for part in self._split(blocks))

    def _split(self, blocks: list[int]) -> Iterator[Tensor]:
        for start in range(0, len(blocks), self._piece_blocks):
            yield upload(blocks[start : start + self._piece_blocks], np.int64, self._kv.device)
