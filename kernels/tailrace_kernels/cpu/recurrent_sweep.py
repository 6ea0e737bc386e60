"""The inner loops of the scans: sweeps down the rows of one panel of a state, or of two side by side.

A panel is `[key_size, 16]`, or narrower at the end of a head. A `width` of `STRIP` means two whole panels,
one after the other. Any other is that of a single panel, and the second half of each `Pair` is then dead
code. Even and odd rows have separate sums, to hide the latency of FMA, whatever the width.
"""

from typing import Any, TypeAlias

from tailrace_kernels.cpu.compiler import inlined
from tailrace_kernels.cpu.pointers import Floats, prefetch
from tailrace_kernels.cpu.vectors import LANES, Vector, fma, load, load_some, splat, store, store_some

STRIP = 2 * LANES
ROWS_UNROLLED = 4

Pair: TypeAlias = tuple[Vector, Vector]
Sums: TypeAlias = tuple[Pair, Pair]  # the sum that the next row joins, and the other


@inlined
def load_pair(pointer: Floats, gap: int, width: int) -> Pair:
    return load_some(pointer, width, 0.0), load(pointer + gap) if width > LANES else splat(0.0)


@inlined
def store_pair(pointer: Floats, gap: int, width: int, pair: Pair) -> None:
    store_some(pointer, width, pair[0])
    if width > LANES:
        store(pointer + gap, pair[1])


@inlined
def scale_pair(pair: Pair, factor: Any) -> Pair:
    return pair[0] * factor, pair[1] * factor


@inlined
def fma_pair(pair: Pair, factor: Any, addend: Pair) -> Pair:
    return fma(pair[0], factor, addend[0]), fma(pair[1], factor, addend[1])


@inlined
def _no_sums() -> Sums:
    zeros = splat(0.0), splat(0.0)
    return zeros, zeros


@inlined
def _add_row(sums: Sums, row: Pair, factor: Any) -> Sums:
    return sums[1], fma_pair(row, factor, sums[0])


@inlined
def _total(sums: Sums) -> Pair:
    return sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]


@inlined
def _prefetch_lines(ahead: Floats, lines: int) -> Floats:
    """Prefetch up to eight cache lines. The result is where they end."""
    if lines:
        for line in range(2 * ROWS_UNROLLED):  # LLVM unrolls this loop only because its count is constant.
            if line < lines:
                prefetch(ahead + line * LANES)
    return ahead + lines * LANES


@inlined
def recall(state: Floats, rows: int, width: int, key: Floats, ahead: Floats) -> Pair:
    """`key @ state`, with the bits that `update` gives it. Half as many floats at `ahead` are prefetched."""
    sums, stride, gap = _no_sums(), min(width, LANES), rows * LANES
    for _ in range(rows // ROWS_UNROLLED):
        ahead = _prefetch_lines(ahead, ROWS_UNROLLED * width // STRIP)
        for row in range(ROWS_UNROLLED):
            sums = _add_row(sums, load_pair(state + row * stride, gap, width), key[row])
        state, key = state + ROWS_UNROLLED * stride, key + ROWS_UNROLLED
    for row in range(rows % ROWS_UNROLLED):
        sums = _add_row(sums, load_pair(state + row * stride, gap, width), key[row])
    return _total(sums)


@inlined
def _update_row(
    before: Floats, after: Floats, gap: int, width: int, decay: Any, key: Any, change: Pair
) -> Pair:
    row = fma_pair(change, key, scale_pair(load_pair(before, gap, width), decay))
    store_pair(after, gap, width, row)
    return row


@inlined
def update(
    before: Floats,
    after: Floats,
    rows: int,
    width: int,
    decay: Any,
    change: Pair,
    vectors: tuple[Floats, Floats, Floats],
    ahead: Floats,
    floats_ahead: int,
) -> tuple[Pair, Pair]:
    """Write `after = decay * before + outer(key, change)`, and return `query @ after` and `next_key @ after`.

    `vectors` holds the key, the query and the next key. Each row prefetches `floats_ahead` more at `ahead`.
    """
    (key, query, next_key), outputs, recalled = vectors, _no_sums(), _no_sums()
    stride, gap = min(width, LANES), rows * LANES
    for _ in range(rows // ROWS_UNROLLED):
        ahead = _prefetch_lines(ahead, ROWS_UNROLLED * floats_ahead // LANES)
        for row in range(ROWS_UNROLLED):
            new = _update_row(
                before + row * stride, after + row * stride, gap, width, decay, key[row], change
            )
            outputs, recalled = _add_row(outputs, new, query[row]), _add_row(recalled, new, next_key[row])
        before, after = before + ROWS_UNROLLED * stride, after + ROWS_UNROLLED * stride
        key, query, next_key = key + ROWS_UNROLLED, query + ROWS_UNROLLED, next_key + ROWS_UNROLLED
    for row in range(rows % ROWS_UNROLLED):
        new = _update_row(before + row * stride, after + row * stride, gap, width, decay, key[row], change)
        outputs, recalled = _add_row(outputs, new, query[row]), _add_row(recalled, new, next_key[row])
    return _total(outputs), _total(recalled)
