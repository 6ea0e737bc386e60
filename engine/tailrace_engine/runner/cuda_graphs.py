"""Steps padded to a few fixed numbers of tokens, which read fixed buffers, so that a GPU can replay them."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import CoreInfo
from tailrace_engine.models.model import Model
from tailrace_engine.runner.input_batch import BatchShape, InputBatch, Queries
from tailrace_kernels.interface import Kernels
from tailrace_kernels.lora import Lora
from tailrace_kernels.staging import stage

Step = Callable[[], Tensor]

MOST_DECODE_ROWS = 512
MOST_TOKENS = 2048
_LEAST_SEQUENCES = 64  # Each draft token is a query of its own, so a step may have more of them than rows.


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
    """A step is padded with queries of one token, and then with empty ones, all in the padding row.

    That row's first token lies in the null block, so padding writes nothing that a request reads. `variants`
    are the values of `ForwardContext.lora` that steps may have, of which the first is None.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        caches: Sequence[Tensor],
        batch: InputBatch,
        info: CoreInfo,
        variants: Sequence[Lora | None],
    ) -> None:
        self._batch, self._padding_row, self._variants = batch, batch.padding_row, variants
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
        self._inputs = batch.tokens.new_zeros(max(sum(batch.sizes(shape)) for shape, _ in wanted))
        self._indices = torch.arange(max(shape.tokens for shape, _ in wanted), device=kernels.device)
        self._deltas = torch.zeros_like(self._indices, dtype=torch.int32) if model.mrope else None
        record = recorder(kernels)
        self._replays: dict[tuple[BatchShape, int], Step] = {}
        for shape, variant in sorted(wanted, reverse=True):  # The rest then fit in the largest one's memory.
            # Recording runs the step. Its tokens are spread so thinly that each sequence fits one block.
            counts = np.bincount(np.arange(shape.tokens) % shape.sequences).astype(np.int32)
            queries = Queries(np.full_like(counts, self._padding_row), np.zeros_like(counts), counts)
            inputs, context = self._fill(shape, queries), ForwardContext(caches, lora=variants[variant])
            if self._deltas is not None:
                context.position_deltas = self._deltas[: shape.tokens]
            step = partial(_forward, model, batch, shape, context, inputs, self._indices)
            self._replays[shape, variant] = record(step)

    def run(self, queries: Queries, context: ForwardContext) -> Tensor | None:
        """Each token's final state, good until the next run. None if no graph holds such a step."""
        if context.embeddings or context.cos_sin is not None:
            return None
        rows, tokens, variant = queries.rows, int(queries.counts.sum()), self._variants.index(context.lora)
        only_decodes = not variant and len(rows) == tokens <= self._decode[-1].tokens
        shapes = self._decode if only_decodes else self._mixed
        if tokens > shapes[-1].tokens:
            return None
        shape = shapes[bisect_left(shapes, (tokens,))]
        if len(rows) + shape.tokens - tokens > shape.sequences:
            return None
        self._fill(shape, queries)
        if self._deltas is not None:
            self._deltas.zero_()
            if context.position_deltas is not None:
                self._deltas[:tokens] = context.position_deltas
        return self._replays[shape, variant]()[:tokens]

    def _fill(self, shape: BatchShape, queries: Queries) -> Tensor:
        rows, starts, counts, spans = queries
        padded = np.zeros((3, shape.sequences), np.int32)
        padded[0], padded[2, len(rows) :][: shape.tokens - counts.sum()] = self._padding_row, 1
        padded[:, : len(rows)] = rows, starts, counts
        inputs = stage(
            self._batch.pack(Queries(padded[0], padded[1], padded[2], spans)), np.int32, self._inputs.device
        )
        return self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)


def _forward(
    model: Model,
    batch: InputBatch,
    shape: BatchShape,
    context: ForwardContext,
    packed: Tensor,
    indices: Tensor,
) -> Tensor:
    context = replace(context)
    return model.forward(batch.gather(packed, shape, context), context, indices[: shape.tokens])
