"""Sorts a step's pairs by expert. A pair is a token with one of its experts: `token * top_k + place`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_CHUNK = tl.constexpr(2048)


class SortedPairs(NamedTuple):
    order: Tensor  # int32 [pairs]
    starts: Tensor  # int32 [experts], the place in `order` of each one's first pair
    counts: Tensor  # int32 [experts]


def sort_pairs(chosen: Tensor, experts: int) -> SortedPairs:
    pairs = SortedPairs(
        chosen.new_empty(chosen.numel()), chosen.new_empty(experts), chosen.new_empty(experts)
    )
    _sort_pairs_kernel[(experts,)](
        chosen.contiguous(), *pairs, chosen.numel(), num_warps=8, enable_fp_fusion=True
    )
    return pairs


@triton.jit(do_not_specialize=["pair_count"], do_not_specialize_on_alignment=["chosen"])
def _sort_pairs_kernel(
    chosen: tl.tensor, order: tl.tensor, starts: tl.tensor, counts: tl.tensor, pair_count: tl.tensor
) -> None:
    """Each program finds and places the pairs of one expert, so none waits for another."""
    expert, lanes = tl.program_id(0), tl.arange(0, _CHUNK)
    earlier, own = tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32)
    for first in range(0, pair_count, _CHUNK):
        found = tl.load(chosen + first + lanes, mask=first + lanes < pair_count, other=expert + 1)
        earlier += (found < expert).to(tl.int32)
        own += (found == expert).to(tl.int32)
    start, count = tl.sum(earlier), tl.sum(own)
    tl.store(starts + expert, start)
    tl.store(counts + expert, count)
    if count > 0:
        for first in range(0, pair_count, _CHUNK):
            is_own = tl.load(chosen + first + lanes, mask=first + lanes < pair_count, other=-1) == expert
            tl.store(order + start + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + lanes, mask=is_own)
            start += tl.sum(is_own.to(tl.int32))
