"""Logit options, sampling and logprobs in plain torch. This module defines what every back end computes.

A token is sampled by Gumbel-max: of the tokens that the filters keep, it is the one with the largest
`logit / temperature + noise`. The noise is a hash of (seed, position, token), so there is no generator state,
and a small change in the logits changes the token only about as often as it changes the distribution.
"""

import torch
from torch import Tensor

from tailrace_kernels.interface import NO_TOKEN, SamplingBatch, TopLogprobs
from tailrace_kernels.logit_options import ABSENT, LogitOptions, mask_words

# SplitMix64 turns a seed and a position into a row's 64-bit key. Its constants are signed here.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
KEY_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
# Chris Wellons' triple32 hashes a token with that key. Vector units multiply 32 bits much faster than 64.
TOKEN_MULTIPLIERS = 0xED5AD4BB, 0xAC4C1B51, 0x31848BAB

LARGEST_UNIFORM = 1 - 2.0**-24
LOWEST_NOISE = -3.0
"""Every token's noise is above this, and below 23."""
LOWEST_TEMPERATURE = 1e-30
"""A lower temperature, unless it is 0, counts as this one, because a subnormal may be flushed to zero."""
FLOAT32_MAX = torch.finfo(torch.float32).max
"""A penalty can make a logit infinite, which then counts as this value."""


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
    """Each row's int64 key: output number `position` of a SplitMix64 stream that starts at the mixed seed."""
    return _mix(_mix(seeds) + (positions.long() + 1) * GOLDEN_GAMMA)


def top_logprobs(logits: Tensor, chosen: Tensor, k: int) -> TopLogprobs:
    """See `Kernels.top_logprobs`. A row whose `chosen` is `NO_TOKEN` reports token 0."""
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


def process_logits(logits: Tensor, options: LogitOptions) -> None:
    """See `Kernels.process_logits`."""
    for fields in options.rows:
        row, lists = logits[fields["logits_row"]], options.lists
        sequence = options.token_ids[fields["row"], fields["prompt_start"] : fields["length"]].long()
        output = sequence[fields["output_start"] - fields["prompt_start"] :]
        if fields["mask"] != ABSENT:
            _apply_mask(row, torch.tensor(options.masks[fields["mask"]], device=row.device))
        if fields["allowed"] != ABSENT:
            _apply_mask(row, lists[fields["allowed"] :][: mask_words(len(row))])
        if count := fields["banned_count"]:
            _ban_sequences(
                row, lists[fields["banned"] :][: fields["banned_length"] * count].view(-1, count), output
            )
        if count := fields["stops_count"]:
            others = row.index_fill(0, lists[fields["stops"] :][:count].long(), -torch.inf)
            row.copy_(torch.where(others.max() > -torch.inf, others, row))
        if count := fields["biases_count"]:
            biased, amounts = lists[fields["biases"] :][: 2 * count].chunk(2)
            row.index_add_(0, biased, amounts.view(torch.float32))

        seen, repetition = row[sequence], float(fields["repetition"])
        row[sequence] = torch.where(seen > 0, seen / torch.full_like(seen, repetition), seen * repetition)
        counts = torch.zeros_like(row).index_add_(0, output, torch.ones_like(output, dtype=row.dtype))
        row[output] = row[output] - counts[output] * float(fields["frequency"]) - float(fields["presence"])


def _apply_mask(row: Tensor, words: Tensor) -> None:
    tokens = torch.arange(len(row), device=row.device)
    row.masked_fill_((words[tokens // 32] >> tokens % 32) & 1 == 0, -torch.inf)


def _ban_sequences(row: Tensor, sequences: Tensor, output: Tensor) -> None:
    starts, last_tokens = sequences[:-1], sequences[-1]
    tail = torch.nn.functional.pad(output, (len(starts), 0), value=ABSENT)[len(output) :, None]
    matches = ((starts == tail) | (starts == ABSENT)).all(dim=0)
    row.masked_fill_(torch.zeros_like(row).index_add_(0, last_tokens, matches.to(row.dtype)) > 0, -torch.inf)
