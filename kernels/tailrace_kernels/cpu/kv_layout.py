"""How a block of the KV cache is laid out, and the functions that write and transpose it.

A block holds, for each KV head, keys `[head_size, 16]` and then values `[value_size / 16, 16, 16]`. Both
sizes are padded with zeros to a multiple of 16, so a block is a run of squares of 16 by 16 elements.

An element is a float32 or a float16. Only functions that are compiled for one `itemsize` touch elements, and
kernels call those by address, so a processor that cannot convert float16 never meets such an instruction.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.pointers import INT32, INT64, Floats, intrinsic
from tailrace_kernels.cpu.tiles import SQUARE, transpose_square
from tailrace_kernels.cpu.vectors import (
    FLOAT,
    LANES,
    VECTOR,
    broadcast,
    load_some,
    load_vector,
    store,
    store_vector,
)
from tailrace_kernels.cpu.weights import map_huge_pages, round_up

ELEMENTS = {4: FLOAT, 2: ir.HalfType()}  # by itemsize
LARGEST_FLOAT16 = 65504.0


def cached_size(*sizes: int) -> int:
    """The elements that the parts of one token take for one KV head, each padded to whole vectors."""
    return sum(round_up(size, LANES) for size in sizes)


def allocate(layers: int, blocks: int, kv_heads: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    shape = torch.Size((layers, blocks, kv_heads, size, LANES))
    return map_huge_pages(dtype.itemsize * shape.numel()).view(dtype).view(shape)


def square_floats(dtype: torch.dtype) -> int:
    """The length of a square in units of four bytes, in which kernels address a cache of any type."""
    return SQUARE * dtype.itemsize // 4


def element_at(builder: Any, pointer: Any, index: Any, itemsize: int) -> Any:
    return builder.gep(builder.bitcast(pointer, ELEMENTS[itemsize].as_pointer()), [index])


def load_elements(builder: Any, pointer: Any, itemsize: int) -> Any:
    """Sixteen elements, as float32."""
    elements = load_vector(builder, pointer, ELEMENTS[itemsize], LANES)
    return elements if itemsize == 4 else builder.fpext(elements, VECTOR.llvm)


def _narrow(builder: Any, vector: Any, itemsize: int) -> Any:
    """Round to the cache's type. A number beyond float16's range saturates, and NaN stays NaN."""
    if itemsize == 4:
        return vector
    for beyond, limit in (">", LARGEST_FLOAT16), ("<", -LARGEST_FLOAT16):
        limits = broadcast(builder, FLOAT(limit))
        vector = builder.select(builder.fcmp_ordered(beyond, vector, limits), limits, vector)
    return builder.fptrunc(vector, ir.VectorType(ELEMENTS[itemsize], LANES))


@intrinsic(prefer_literal=True)
def _load_row(typing_context: Any, squares: Any, first: Any, itemsize: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = itemsize.literal_value
        return load_elements(builder, element_at(builder, values[0], values[1], size), size)

    return VECTOR(squares, types.int64, itemsize), emit


@intrinsic(prefer_literal=True)
def _store_row(typing_context: Any, squares: Any, first: Any, vector: Any, itemsize: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        size = itemsize.literal_value
        target = element_at(builder, values[0], values[1], size)
        store_vector(builder, target, _narrow(builder, values[2], size))

    return types.void(squares, types.int64, vector, itemsize), emit


@intrinsic(prefer_literal=True)
def _store_column(typing_context: Any, squares: Any, first: Any, vector: Any, itemsize: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        size = itemsize.literal_value
        elements = _narrow(builder, values[2], size)
        for lane in range(LANES):
            target = element_at(builder, values[0], builder.add(values[1], INT64(lane * LANES)), size)
            builder.store(builder.extract_element(elements, INT32(lane)), target)

    return types.void(squares, types.int64, vector, itemsize), emit


def head_writer(itemsize: int) -> Callable[..., int]:
    """Write one token's key and value at `place` in one head's squares. `value_size` may be 0."""

    def write_head(
        key: Floats, size: int, value: Floats, value_size: int, squares: Floats, place: int
    ) -> int:
        for at in range(0, size, LANES):
            _store_column(squares, at * LANES + place, load_some(key + at, size - at, 0.0), itemsize)
        padded = (size + LANES - 1) // LANES * LANES
        for at in range(0, value_size, LANES):
            row = load_some(value + at, value_size - at, 0.0)
            _store_row(squares, (padded + at + place) * LANES, row, itemsize)
        return 0

    return write_head


def widen_halves(halves: Floats, count: int, out: Floats) -> int:
    """Copy `count` squares of float16 as float32."""
    for at in range(0, count * SQUARE, LANES):
        store(out + at, _load_row(halves, at, 2))
    return 0


def key_transposer(itemsize: int) -> Callable[..., int]:
    """Lay `count` squares of keys out as float32 values."""

    def transpose_keys(keys: Floats, count: int, out: Floats) -> int:
        for first in range(0, count * SQUARE, SQUARE):
            if itemsize == 4:
                transpose_square(keys + first, out + first)
            else:
                for at in range(first, first + SQUARE, LANES):
                    store(out + at, _load_row(keys, at, itemsize))
                transpose_square(out + first, out + first)
        return 0

    return transpose_keys
