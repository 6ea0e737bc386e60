"""Sampling and log-probabilities in plain torch. This module defines the sampler of every back end.

A token is sampled by Gumbel-max: of the tokens that the filters keep, it is the one with the largest
`logit / temperature + noise`. The noise is a hash of (seed, position, token), so there is no generator state,
and a small change in the logits changes the token only about as often as it changes the distribution.
"""

import torch
from torch import Tensor

from tailrace_kernels.interface import NO_TOKEN, SamplingBatch, TopLogprobs

# SplitMix64 turns a seed and a position into a row's 64-bit key. Its constants are signed here.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
KEY_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
# Chris Wellons' triple32 hashes a token with that key. Vector units multiply 32 bits much faster than 64.
TOKEN_MULTIPLIERS = 0xED5AD4BB, 0xAC4C1B51, 0x31848BAB

LARGEST_UNIFORM = 1 - 2.0**-24
LOWEST_NOISE = -3.0
"""No token's noise is as low as this, and none is above 23."""
LOWEST_TEMPERATURE = 1e-30
"""A lower temperature, unless it is 0, counts as this one, because a subnormal may be flushed to zero."""
FLOAT32_MAX = torch.finfo(torch.float32).max
"""An infinite logit, which a penalty can make, counts as this."""


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """See `Kernels.sample`."""
    largest, tokens = logits.max(dim=1)
    if not batch.all_greedy:
        noise = gumbel_noise(batch.seeds, batch.positions, logits.shape[1])
        sampled = (filtered_logits(logits, batch) + noise).argmax(dim=1)
        tokens = torch.where(batch.temperatures > 0, sampled, tokens)
    return torch.where(largest > -torch.inf, tokens, NO_TOKEN).int()


def filtered_logits(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """`(logit - largest) / temperature` in float64, and -inf for the tokens that a filter drops."""
    vocabulary, temperatures = logits.shape[1], batch.temperatures.clamp(min=LOWEST_TEMPERATURE)[:, None]
    logits = logits.clamp(max=FLOAT32_MAX)
    ordered, order = logits.sort(dim=1, descending=True)
    largest = ordered[:, :1]

    top_k = torch.where(batch.top_k > 0, batch.top_k.clamp(max=vocabulary), vocabulary).long()
    floor = ordered.gather(1, top_k[:, None] - 1).maximum(largest + temperatures * batch.min_p[:, None].log())
    scaled = ((logits.double() - largest) / temperatures).masked_fill(logits < floor, -torch.inf)

    cumulative = scaled.exp().gather(1, order).cumsum(dim=1)
    wanted = batch.top_p[:, None] * cumulative[:, -1:]
    last_needed = torch.searchsorted(cumulative, wanted).clamp(max=vocabulary - 1)
    return scaled.masked_fill(logits < ordered.gather(1, last_needed), -torch.inf)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """float64 `[rows, vocabulary]`. The smallest uniforms, which float32 holds best, give the most noise."""
    keys, low_half = noise_keys(seeds, positions)[:, None], 2**32 - 1
    bits = (torch.arange(vocabulary, device=seeds.device) + keys) & low_half
    bits = ((bits ^ (bits >> 17)) * TOKEN_MULTIPLIERS[0] + (keys >> 32)) & low_half
    bits = ((bits ^ (bits >> 11)) * TOKEN_MULTIPLIERS[1]) & low_half
    bits = ((bits ^ (bits >> 15)) * TOKEN_MULTIPLIERS[2]) & low_half
    uniforms = (((bits ^ (bits >> 14)).float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    return -(-(-uniforms.double()).log1p()).log()


def noise_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """int64: output number `position` of a SplitMix64 stream that starts at the mixed seed."""
    return _mix(_mix(seeds) + (positions.long() + 1) * GOLDEN_GAMMA)


def top_logprobs(logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
    """See `Kernels.top_logprobs`. A row whose `chosen` is `NO_TOKEN` gives token 0 and harms no other."""
    keys = ranking_keys(logits)
    chosen_column = chosen.long().clamp(min=0)[:, None]
    token_ids = torch.cat([chosen_column, keys.topk(k, dim=1).indices], dim=1)
    ranks = (keys >= keys.gather(1, chosen_column)).sum(dim=1)
    return TopLogprobs(token_ids.int(), logits.log_softmax(dim=1).gather(1, token_ids), ranks.int())


def ranking_keys(logits: Tensor) -> Tensor:
    """Distinct int64 keys that rise with the logit and, among equal logits, fall with the token ID."""
    bits = logits.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    rising = torch.where(bits < 0, -magnitude, magnitude).long()
    return rising * 2**32 - torch.arange(logits.shape[1], device=logits.device)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * KEY_MULTIPLIERS[0]
    bits = (bits ^ _shift_right(bits, 27)) * KEY_MULTIPLIERS[1]
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """The unsigned shift, which torch lacks for int64."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
