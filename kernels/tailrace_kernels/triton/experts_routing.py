"""Chooses each token's experts from its router logits, with one warp for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.interface.experts import Choice, Routing
from tailrace_kernels.triton.activation import sigmoid

_INFINITY = tl.constexpr(float("inf"))
_NO_INDEX = tl.constexpr(2**30)


def route(logits: Tensor, routing: Routing) -> Choice:
    (tokens, experts), top_k = logits.shape, routing.top_k
    routing.check(experts)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    choice = Choice(logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k))
    _route_kernel[(tokens,)](
        *(logits.contiguous(), routing.logit_bias, routing.choice_bias, routing.scales, *choice),
        float(routing.epsilon),
        TOP_K=top_k,
        SOFTMAX=routing.scoring == "softmax",
        RENORMALIZE=routing.renormalize,
        GROUPS=groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_SIZE=experts // groups,
        PADDED_K=triton.next_power_of_2(top_k),
        PADDED_GROUPS=triton.next_power_of_2(groups),
        PADDED_SIZE=triton.next_power_of_2(experts // groups),
        num_warps=1,
        enable_fp_fusion=False,
    )
    return choice


@triton.jit
def _nan_first(ranks: tl.tensor) -> tl.tensor:
    """A NaN ranks first, so that it reaches the token's result and is not hidden."""
    return tl.where(ranks >= -_INFINITY, ranks, _INFINITY)


@triton.jit
def _best(ranks: tl.tensor, indices: tl.tensor, free: tl.tensor) -> tl.tensor:
    largest = tl.max(tl.where(free, ranks, -_INFINITY))
    return tl.min(tl.where(free & (ranks == largest), indices, _NO_INDEX))


@triton.jit
def _route_kernel(
    logits: tl.tensor,
    logit_bias: tl.tensor | None,
    choice_bias: tl.tensor | None,
    scales: tl.tensor | None,
    chosen: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_SIZE)[None, :]
    experts, free = (
        groups[:, None] * GROUP_SIZE + members,
        (groups[:, None] < GROUPS) & (members < GROUP_SIZE),
    )
    scores = tl.load(logits + token * (GROUPS * GROUP_SIZE) + experts, mask=free, other=-_INFINITY)
    if logit_bias is not None:
        scores += tl.load(logit_bias + experts, mask=free, other=0.0)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(scores)
    ranks = scores
    if choice_bias is not None:
        ranks += tl.load(choice_bias + experts, mask=free, other=0.0)
    ranks = tl.where(free, _nan_first(ranks), -_INFINITY)

    if GROUPS > 1:
        largest = tl.max(ranks, axis=1)
        first = tl.min(tl.where(ranks == largest[:, None], members, _NO_INDEX), axis=1)
        second = tl.max(tl.where(members == first[:, None], -_INFINITY, ranks), axis=1)
        group_ranks, dropped = _nan_first(largest + second), groups < GROUPS
        for _ in range(TOP_GROUPS):
            dropped &= groups != _best(group_ranks, groups, dropped)
        free &= ~dropped[:, None]

    places = tl.arange(0, PADDED_K)
    picks, shares = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for place in range(TOP_K):
        pick = _best(ranks, experts, free)
        share = tl.sum(tl.where(free & (experts == pick), scores, 0.0))
        picks, shares = tl.where(places == place, pick, picks), tl.where(places == place, share, shares)
        free &= experts != pick
    if RENORMALIZE:
        shares /= tl.sum(shares) + epsilon
    if scales is not None:
        shares *= tl.load(scales + picks)
    tl.store(chosen + token * TOP_K + places, picks, mask=places < TOP_K)
    tl.store(weights + token * TOP_K + places, shares, mask=places < TOP_K)
