"""Chooses each token's experts from its router logits."""

import math
from typing import NamedTuple

import numpy as np

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s, is_null
from tailrace_kernels.cpu.rowwise import ROWS_PER_TASK
from tailrace_kernels.cpu.vectors import (
    LANES,
    any_lane,
    exp_of_nonpositive,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    sigmoid,
    splat,
    store,
    where,
)

SCRATCH_ROWS = 3  # scores, ranks and the groups' ranks


class RouteJob(NamedTuple):
    logits: Floats
    stride: int
    tokens: int
    experts: int
    top_k: int
    logit_bias: Floats  # or null
    softmax: int
    choice_bias: Floats  # or null
    groups: int
    top_groups: int
    renormalize: int
    epsilon: float
    scales: Floats  # or null
    chosen: Int32s
    weights: Floats
    scratch: Floats  # [threads, SCRATCH_ROWS, padded]
    padded: int


@inlined
def _largest(values: Floats, count: int) -> float:
    """The largest value that is not NaN, or minus infinity."""
    best = splat(-math.inf)
    for at in range(0, count, LANES):
        best = maximum(load_some(values + at, count - at, -math.inf), best)
    largest: float = lane_max(best)
    return largest


@inlined
def _take_best(ranks: Floats, count: int) -> int:
    """The first index of the largest rank. NaN marks a rank as taken, and one must be left."""
    best, at = _largest(ranks, count), 0
    while not any_lane(load_some(ranks + at, count - at, math.nan) >= best):
        at += LANES
    while ranks[at] != best:
        at += 1
    ranks[at] = math.nan
    return at


@inlined
def _score(job: RouteJob, logits: Floats, scores: Floats) -> None:
    for at in range(0, job.experts, LANES):
        values = load_some(logits + at, job.experts - at, -math.inf)
        if not is_null(job.logit_bias):
            values = values + load_some(job.logit_bias + at, job.experts - at, 0.0)
        store(scores + at, values if job.softmax else sigmoid(values))
    if job.softmax:
        largest, totals = _largest(scores, job.experts), splat(0.0)
        for at in range(0, job.experts, LANES):
            values = exp_of_nonpositive(load(scores + at) - largest)
            store(scores + at, values)
            totals = totals + values
        total = lane_sum(totals)
        for at in range(0, job.experts, LANES):
            store(scores + at, load(scores + at) / total)


@inlined
def _drop_groups(job: RouteJob, ranks: Floats, group_ranks: Floats) -> None:
    size = job.experts // job.groups
    for group in range(job.groups):
        best = second = np.float32(-math.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        group_ranks[group] = math.inf if math.isnan(best + second) else best + second
    for _ in range(job.top_groups):
        _take_best(group_ranks, job.groups)
    for group in range(job.groups):
        if not math.isnan(group_ranks[group]):
            for expert in range(group * size, (group + 1) * size):
                ranks[expert] = -math.inf


def route(address: int, task: int, thread: int) -> int:
    job = read_job(address, RouteJob)
    scores = job.scratch + thread * SCRATCH_ROWS * job.padded
    ranks = scores + job.padded
    for token in range(task * ROWS_PER_TASK, min(job.tokens, (task + 1) * ROWS_PER_TASK)):
        _score(job, job.logits + token * job.stride, scores)
        for at in range(0, job.experts, LANES):
            values = load(scores + at)
            if not is_null(job.choice_bias):
                values = values + load_some(job.choice_bias + at, job.experts - at, 0.0)
            # A NaN ranks first, so that it reaches the token's result and is not hidden.
            store(ranks + at, where(values >= -math.inf, values, math.inf))
        if job.top_groups < job.groups:
            _drop_groups(job, ranks, ranks + job.padded)

        chosen, weights, total = job.chosen + token * job.top_k, job.weights + token * job.top_k, job.epsilon
        for place in range(job.top_k):
            chosen[place] = _take_best(ranks, job.experts)
            total += scores[chosen[place]]
        for place in range(job.top_k):
            weight = scores[chosen[place]] / (total if job.renormalize else 1.0)
            weights[place] = weight if is_null(job.scales) else weight * job.scales[chosen[place]]
    return 0
