"""Sampling and top logprobs, with one task for each row and no sort of the vocabulary."""

import math
from typing import NamedTuple

import numpy as np

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.noise import gumbel, gumbel_bounds, noise_key
from tailrace_kernels.cpu.pointers import Floats, Int32s, Int64s
from tailrace_kernels.cpu.vectors import (
    LANES,
    any_lane,
    exp_of_nonpositive,
    fma,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    splat,
    store,
    where,
)
from tailrace_kernels.interface import NO_TOKEN
from tailrace_kernels.reference.sampling import FLOAT32_MAX, LOWEST_NOISE, LOWEST_TEMPERATURE

RUN = 16 * LANES  # This many weights are summed in float32, and those sums in float64.
GROUP = 4 * LANES  # This many logits are skipped together if all are below a floor.
SCRATCH_ROWS = 2  # for each thread, each padded to whole runs


@inlined
def _copy_and_measure(logits: Floats, vocabulary: int, copy: Floats, padded: int) -> tuple[float, float]:
    """Copy a row, padded with -inf. Returns its range above -inf, or NaNs if it has a NaN or only -inf."""
    largest, negated_lowest, nans = splat(-math.inf), splat(-math.inf), splat(0.0)
    for at in range(0, padded, LANES):
        values = load_some(logits + at, vocabulary - at, -math.inf)
        store(copy + at, values)
        largest = maximum(values, largest)
        negated_lowest = maximum(where(values > -math.inf, values * -1.0, -math.inf), negated_lowest)
        nans = where(values >= -math.inf, nans, 1.0)
    if lane_max(nans) > 0 or lane_max(negated_lowest) == -math.inf:
        return math.nan, math.nan
    return np.float64(lane_max(largest)), -np.float64(lane_max(negated_lowest))


@inlined
def _any_at_least(logits: Floats, floor: float) -> bool:
    """Whether any logit of a group reaches `floor`. A branch for each vector would often be mispredicted."""
    first = maximum(load(logits), load(logits + LANES))
    return bool(
        any_lane(maximum(first, maximum(load(logits + 2 * LANES), load(logits + 3 * LANES))) >= floor)
    )


@inlined
def _weight_at_least(logits: Floats, padded: int, floor: float, largest: float, scale: float) -> float:
    """The probability of the logits that are `floor` or more, scaled so that the largest has 1."""
    weight = 0.0
    for start in range(0, padded, RUN):
        run = splat(0.0)
        for group in range(start, start + RUN, GROUP):
            if _any_at_least(logits + group, floor):
                for at in range(0, GROUP, LANES):
                    values = load(logits + (group + at))
                    run = run + where(values >= floor, exp_of_nonpositive((values - largest) * scale), 0.0)
        weight += lane_sum(run)
    return weight


@inlined
def _count_at_least(logits: Floats, length: int, floor: float) -> int:
    counts = splat(0.0)  # exact below 2**24
    for at in range(0, length, LANES):
        counts = counts + where(load(logits + at) >= floor, 1.0, 0.0)
    return int(lane_sum(counts))


@inlined
def _count_above(logits: Floats, padded: int, floor: float) -> int:
    counts = splat(0.0)
    for at in range(0, padded, LANES):
        counts = counts + where(load(logits + at) > floor, 1.0, 0.0)
    return int(lane_sum(counts))


@inlined
def _keep_between(logits: Floats, length: int, low: float, high: float, target: Floats) -> int:
    """Gather the logits in `[low, high)`, pad them to whole vectors, and return the padded length."""
    kept = 0
    for start in range(0, length, LANES):
        values = load(logits + start)
        if any_lane(where(values < high, values, -math.inf) >= low):
            for at in range(start, start + LANES):
                value = target[kept] = logits[at]
                kept += (value >= low) & (value < high)
    while kept % LANES:
        target[kept] = -math.inf
        kept += 1
    return kept


@inlined
def _kth_largest(logits: Floats, padded: int, low: float, high: float, k: int, spare: Floats) -> float:
    """The `k`-th largest logit, clamped to `[low, high]`.

    The search bisects on the value, and drops the logits outside the interval whenever that is most of them.
    """
    from_high = _count_at_least(logits, padded, high)
    if from_high >= k:
        return high
    length, from_low, top = padded, padded, high
    while True:
        near, far = top - high + 1 + abs(top), top - low
        # A mask may have put -1e30 among the logits, so first halve the distance's exponent.
        middle = top - math.sqrt(near * far) if far > 64 * near else (low + high) / 2
        middle = np.float64(np.float32(middle))
        if not low < middle < high:
            return low
        count = _count_at_least(logits, length, middle)
        if count >= k:
            low, from_low = middle, count
        else:
            high, from_high = middle, count
        if length > RUN and 32 * (from_low - from_high) < length:
            logits, length = spare, _keep_between(logits, length, low, high, spare)
            k, from_low, from_high = k - from_high, from_low - from_high, 0


@inlined
def _gumbel_max(
    logits: Floats, padded: int, floor: float, largest: float, scale: float, key: np.uint64, spare: Floats
) -> int:
    """The token with the highest noisy score, of those whose logits are `floor` or more.

    A bound on the noise rules out nearly every token, so only a few dozen need their logarithms.
    """
    token, best = 0, LOWEST_NOISE  # The largest logit always scores more than this.
    for start in range(0, padded, GROUP):
        if not _any_at_least(logits + start, floor):
            continue
        highest = splat(-math.inf)
        for at in range(0, GROUP, LANES):
            values = load(logits + (start + at))
            bounds = fma(values - largest, scale, gumbel_bounds(key, start + at))
            bounds = where(values >= floor, bounds, -math.inf)
            store(spare + at, bounds)
            highest = maximum(bounds, highest)
        if any_lane(highest > best):
            for at in range(start, start + GROUP):
                if spare[at - start] > best:
                    score = (logits[at] - largest) * scale + gumbel(key, at)
                    if score > best:
                        token, best = at, score
    return token


@inlined
def _first_at_least(logits: Floats, start: int, padded: int, floor: float) -> int:
    """The first index from `start` whose logit is `floor` or more, or else `padded`."""
    while start < padded and not logits[start] >= floor:
        start += 1
        while start % LANES == 0 and start < padded and not any_lane(load(logits + start) >= floor):
            start += LANES
    return start


class SampleJob(NamedTuple):
    logits: Floats
    vocabulary: int
    padded: int
    scratch: Floats
    temperatures: Floats
    min_p: Floats
    top_k: Int32s
    top_p: Floats
    seeds: Int64s
    positions: Int32s
    out: Int32s


def sample(address: int, row: int, thread: int) -> int:
    job = read_job(address, SampleJob)
    padded = job.padded
    logits = job.scratch + thread * SCRATCH_ROWS * padded
    spare = logits + padded
    largest, floor = _copy_and_measure(job.logits + row * job.vocabulary, job.vocabulary, logits, padded)
    if math.isnan(largest):
        job.out[row] = NO_TOKEN
        return 0
    if not job.temperatures[row] > 0:
        job.out[row] = _first_at_least(logits, 0, padded, largest)
        return 0
    if largest > FLOAT32_MAX:
        largest = FLOAT32_MAX
        for at in range(padded):
            logits[at] = min(logits[at], FLOAT32_MAX)
    temperature = max(np.float64(job.temperatures[row]), LOWEST_TEMPERATURE)
    scale = 1 / temperature
    if job.min_p[row] > 0:
        floor = max(floor, np.float64(np.float32(largest + temperature * math.log(min(job.min_p[row], 1)))))
    if 0 < job.top_k[row] < job.vocabulary:
        floor = _kth_largest(logits, padded, floor, largest, job.top_k[row], spare)

    key, top_p = noise_key(job.seeds[row], job.positions[row]), job.top_p[row]
    wanted = top_p * _weight_at_least(logits, padded, floor, largest, scale) if top_p < 1 else math.inf
    while True:
        # Top-p by rejection: the winner stands if the likelier tokens weigh less than `wanted`. Otherwise
        # top-p keeps only likelier tokens, so the next round samples among those.
        token = job.out[row] = _gumbel_max(logits, padded, floor, largest, scale, key, spare)
        if not top_p < 1 or logits[token] == largest:
            break
        floor = np.float64(np.nextafter(logits[token], np.float32(math.inf)))
        if _weight_at_least(logits, padded, floor, largest, scale) < wanted:
            break
    return 0


class LogprobsJob(NamedTuple):
    logits: Floats
    vocabulary: int
    padded: int
    scratch: Floats
    chosen: Int32s
    k: int
    token_ids: Int32s  # [rows, 1 + k]: the likeliest are left in order of ID, for the caller to sort
    top_logits: Floats  # [rows, 1 + k]
    logprobs: Floats  # [rows, 1 + k]
    ranks: Int32s


def top_logprobs(address: int, row: int, thread: int) -> int:
    job = read_job(address, LogprobsJob)
    padded, chosen = job.padded, min(max(job.chosen[row], 0), job.vocabulary - 1)
    logits = job.scratch + thread * SCRATCH_ROWS * padded
    spare = logits + padded
    largest, lowest = _copy_and_measure(job.logits + row * job.vocabulary, job.vocabulary, logits, padded)
    total = _weight_at_least(logits, padded, lowest, largest, 1.0)

    token_ids = job.token_ids + row * (1 + job.k)
    token_ids[0] = chosen
    for column in range(job.k):
        token_ids[1 + column] = column  # A row with a NaN keeps these valid IDs.
    if job.k and not math.isnan(largest):
        floor = -math.inf
        if job.k <= _count_at_least(logits, padded, lowest):
            floor = _kth_largest(logits, padded, lowest, min(largest, FLOAT32_MAX), job.k, spare)
        ties = job.k - _count_above(logits, padded, floor)
        found, token = 0, -1
        while found < job.k:
            token = _first_at_least(logits, token + 1, padded, floor)
            if logits[token] > floor or ties > 0:
                ties -= logits[token] == floor
                found += 1
                token_ids[found] = token
    for cell in range(row * (1 + job.k), (row + 1) * (1 + job.k)):
        job.top_logits[cell] = logits[job.token_ids[cell]]
        job.logprobs[cell] = job.top_logits[cell] - largest - math.log(total)

    rank = 1 + _count_above(logits, padded, np.float64(logits[chosen]))
    for token in range(chosen):
        rank += logits[token] == logits[chosen]
    job.ranks[row] = rank
    return 0
