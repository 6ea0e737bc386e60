"""Runs a small decode step as one native call.

Streaming the weights pushes the interpreter out of the caches, so a few Python calls for each layer would
otherwise cost a third as much as the weights do.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tailrace_kernels.cpu.launcher import Launcher, Recording
from tailrace_kernels.cpu.vectors import LANES
from tailrace_kernels.interface import LayerStack, RaggedBatch

# Past these numbers of tokens the arithmetic hides Python, and recordings would only take memory.
MAX_TOKENS, MAX_NARROW_TOKENS = 32, 64
NARROW_HIDDEN_SIZE = 1024
COPIED_FIELDS = ("query_starts", "context_lengths", "rows", "positions", "slots")


class _Replay(NamedTuple):
    signature: list[Any]  # what must be unchanged for the launches to be right
    launches: bytes
    inputs: list[Tensor]
    output: Tensor
    memory: Recording

    def results(self, residual: Tensor) -> Tensor:
        residual.copy_(self.inputs[1])
        return self.output.clone()


class ReplayedStack:
    """Keeps one recording for each number of tokens."""

    def __init__(self, stack: LayerStack, launcher: Launcher) -> None:
        self._stack, self._launcher = stack, launcher
        self._replays: dict[int, _Replay] = {}

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        batches: Sequence[RaggedBatch],
        caches: Sequence[Tensor],
        extras: Sequence[Tensor],
    ) -> Tensor:
        tokens = x.shape[0]
        if not 0 < tokens <= (MAX_NARROW_TOKENS if x.shape[-1] <= NARROW_HIDDEN_SIZE else MAX_TOKENS):
            return self._stack(x, residual, batches, caches, extras)
        inputs = [
            x,
            residual,
            *(getattr(batch, name) for batch in batches for name in COPIED_FIELDS),
            *extras,
        ]
        signature: list[Any] = [(tensor.shape, tensor.dtype) for tensor in inputs]
        in_place = [*caches, *(batch.block_table for batch in batches)]
        signature += [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in in_place]
        with self._launcher.lock:
            replay = self._replays.get(tokens)
            if replay is None or replay.signature != signature:
                replay = self._replays[tokens] = self._record(signature, inputs, batches, caches)
                return replay.results(residual)
            for recorded, given in zip(replay.inputs, inputs, strict=True):
                recorded.copy_(given)
            if self._launcher.replay(replay.launches):
                return replay.results(residual)
        return self._stack(x, residual, batches, caches, extras)  # raises what the kernel refused

    def _record(
        self,
        signature: list[Any],
        inputs: list[Tensor],
        batches: Sequence[RaggedBatch],
        caches: Sequence[Tensor],
    ) -> _Replay:
        x, residual, *fields = inputs = [tensor.contiguous().clone() for tensor in inputs]
        copies: Any = iter(fields)
        batches = [
            dataclasses.replace(
                batch,
                max_context_length=batch.block_table.shape[1] * LANES,
                **{name: next(copies) for name in COPIED_FIELDS},
            )
            for batch in batches
        ]
        with self._launcher.record() as recording:
            output = self._stack(x, residual, batches, caches, list(copies))
        return _Replay(signature, b"".join(recording.launches), inputs, output, recording)
