"""Steps padded to a few fixed numbers of tokens, which read fixed buffers, so that a GPU can replay them."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.execution.row_tables import BatchShape, Column, RowTables, describe
from tailrace_engine.models import Model
from tailrace_engine.models.conditions import Conditions
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import stage

Step = Callable[[], Tensor]

MOST_DECODE_ROWS = 512
MOST_TOKENS = 2048
_LEAST_SEQUENCES = 64  # Each draft token is a sequence, so a step may have more of them than rows.


def decode_sizes(most_rows: int) -> list[int]:
    """For steps in which each sequence has one token, and none has an adapter."""
    return _up_to([1, 2, 4, *range(8, 128, 8), *range(128, MOST_DECODE_ROWS + 1, 16)], most_rows)


def mixed_sizes(most_tokens: int, hidden_size: int) -> list[int]:
    """For any other step, up to the size at which the arithmetic hides the time to launch it.

    A token's arithmetic grows with the square of the hidden size, so 512 tokens are enough from 4,096 on.
    Padding adds at most an eighth, except to small steps, whose time is that of reading the weights.
    """
    sizes = [2, 8, 16, *range(32, 512, 32), *range(512, 1024, 64), *range(1024, MOST_TOKENS + 1, 128)]
    return _up_to(sizes, min(most_tokens, max(512, 2**33 // hidden_size**2)))


def _up_to(sizes: list[int], limit: int) -> list[int]:
    largest = min(limit, sizes[-1])
    return [size for size in sizes if size < largest] + [largest]


def can_capture(kernels: Kernels) -> bool:
    return kernels.device.type == "cuda" and kernels.name == "triton"


def recorder(kernels: Kernels) -> Callable[[Step], Step]:
    """What makes a step's replay. Where none can be captured, the step runs again."""
    return CudaRecorder() if can_capture(kernels) else lambda step: step


class CudaRecorder:
    """Its graphs share one pool of memory, so an output is good only until any of them is replayed."""

    def __init__(self) -> None:
        gc.collect()  # an old graph that was freed during a capture would ruin it
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, step: Step) -> Step:
        # A first run compiles kernels and gives cuBLAS its workspace for this stream, outside the capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class StepGraphs:
    """A step is padded with sequences of one token, and then with empty ones, all in the spare row.

    The spare row's first token lies in the spare block, so padding writes nothing that a request reads.
    `variants` are the conditions that steps may have, and the first is the usual one.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        kv: Tensor,
        tables: RowTables,
        info: CoreInfo,
        variants: Sequence[Conditions],
    ) -> None:
        self._spare_row, self._variants = tables.spare_row, variants
        most_rows, limit = min(info.max_seqs, info.max_step_tokens), info.context_limit
        self._decode = [BatchShape(size, size, 1, limit) for size in decode_sizes(most_rows)]
        sizes = mixed_sizes(min(info.max_step_tokens, most_rows * model.context_limit), model.hidden_size)
        self._mixed = [  # with room for every row, and for the most padding that a step can need
            BatchShape(size, min(size, max(most_rows, _LEAST_SEQUENCES) + size - smaller), size, limit)
            for smaller, size in zip([0, *sizes], sizes, strict=False)
        ]
        wanted = [(shape, 0) for shape in self._decode]
        wanted += [(shape, variant) for shape in self._mixed for variant in range(len(variants))]

        # A graph keeps only addresses, so the tensors that it reads must live here.
        self._inputs = tables.tokens.new_zeros(max(sum(shape.sizes) for shape, _ in wanted))
        self._places = torch.arange(max(shape.tokens for shape, _ in wanted), device=kernels.device)
        record = recorder(kernels)
        self._replays: dict[tuple[BatchShape, int], Step] = {}
        for shape, variant in sorted(wanted, reverse=True):  # so that the others fit in the largest's memory
            # Recording runs the step. Its tokens are spread so thinly that each sequence fits one block.
            counts = np.bincount(np.arange(shape.tokens) % shape.sequences).astype(np.int32)
            inputs = self._fill(shape, np.full_like(counts, self._spare_row), np.zeros_like(counts), counts)
            step = partial(_forward, model, kv, tables, shape, variants[variant], inputs, self._places)
            self._replays[shape, variant] = record(step)

    def run(self, rows: Column, starts: Column, counts: Column, conditions: Conditions) -> Tensor | None:
        """Each token's final state, good until the next run. None if no graph holds such a step."""
        if conditions not in self._variants:
            return None
        tokens, variant = int(counts.sum()), self._variants.index(conditions)
        only_decodes = not variant and len(rows) == tokens <= self._decode[-1].tokens
        shapes = self._decode if only_decodes else self._mixed
        if tokens > shapes[-1].tokens:
            return None
        shape = shapes[bisect_left(shapes, (tokens,))]
        if len(rows) + shape.tokens - tokens > shape.sequences:
            return None
        self._fill(shape, rows, starts, counts)
        return self._replays[shape, variant]()[:tokens]

    def _fill(self, shape: BatchShape, rows: Column, starts: Column, counts: Column) -> Tensor:
        padded = np.zeros((3, shape.sequences), np.int32)
        padded[0], padded[2, len(rows) :][: shape.tokens - counts.sum()] = self._spare_row, 1
        padded[:, : len(rows)] = rows, starts, counts
        inputs = stage(describe(*padded), np.int32, self._inputs.device)
        return self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)


def _forward(
    model: Model,
    kv: Tensor,
    tables: RowTables,
    shape: BatchShape,
    conditions: Conditions,
    inputs: Tensor,
    places: Tensor,
) -> Tensor:
    return model.forward(*tables.batch(inputs, shape), kv, places[: shape.tokens], conditions)
