"""The device's part of beam search: each beam's likeliest allowed tokens, with the model's own logprobs."""

from math import inf

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.messages import SamplingParams, TokenLogprobs
from tailrace_kernels.interface import Kernels, TopLogprobs
from tailrace_kernels.reference.sampling import ranking_keys
from tailrace_kernels.staging import download

_ROWS_RANKED_AT_ONCE = 8  # This bounds the memory that ranking takes.


class BeamCandidates:
    """For each beam of a request, enough tokens to fill all beams even if every stop token is among them.

    `masked` are the logits with -inf for the tokens that are ruled out, if any are, and `best` is each row's
    likeliest allowed token. The work is a few passes over each row, however wide the search.
    """

    def __init__(
        self, kernels: Kernels, params: SamplingParams, raw: Tensor, masked: Tensor | None, best: Tensor
    ) -> None:
        self._width, self._stop_tokens = params.beam_width, params.eos_token_ids | params.stop_token_ids
        self._k, self._ranks = params.logprobs or 0, None
        count = min(raw.shape[1], self._width + len(self._stop_tokens))
        if masked is None:
            top = kernels.top_logprobs(raw, best, max(count, self._k))
            self._allowed = self._raw = TopLogprobs(*map(download, top))
            return
        allowed = kernels.top_logprobs(masked, best, count)
        if params.repetition_penalty != 1:  # The penalty has chosen the tokens, and `BeamSearch` scores them.
            values = raw.gather(1, allowed.token_ids.long()).masked_fill_(allowed.logprobs == -inf, -inf)
            allowed = allowed._replace(logprobs=values)
        self._allowed = TopLogprobs(*map(download, allowed))
        self._raw = TopLogprobs(*map(download, kernels.top_logprobs(raw, best, self._k)))
        if params.logprobs is not None:
            parts = (torch.split(each, _ROWS_RANKED_AT_ONCE) for each in (raw, allowed.token_ids[:, 1:]))
            self._ranks = download(torch.cat(list(map(_ranks_of, *parts))))

    def read(self) -> list[list[TokenLogprobs]]:
        """The candidates of each beam. The device must have run the step."""
        return [self._read_beam(row) for row in range(len(self._allowed.token_ids))]

    def _read_beam(self, row: int) -> list[TokenLogprobs]:
        allowed, raw = self._allowed.logprobs[row].numpy(), self._raw.logprobs[row].numpy()
        top_ids, top_values = self._raw.token_ids[row, 1:][: self._k].tolist(), raw[1:][: self._k].tolist()
        listed = dict(zip(top_ids, top_values, strict=True))
        with np.errstate(invalid="ignore"):  # A row with no allowed token gives NaN, and so no candidate.
            values = allowed[1:] + (raw[0] - allowed[0])  # A mask shifts all of a row's logprobs alike.
        ranks = range(1, 1 + len(values)) if self._ranks is None else self._ranks[row].tolist()
        candidates, continuing = [], 0
        for token, value, rank in zip(
            self._allowed.token_ids[row, 1:].tolist(), values.tolist(), ranks, strict=True
        ):
            if continuing == self._width or not value > -inf:
                break
            continuing += token not in self._stop_tokens
            candidates.append(TokenLogprobs([token, *top_ids], [listed.get(token, value), *top_values], rank))
        return candidates


def _ranks_of(logits: Tensor, token_ids: Tensor) -> Tensor:
    """The rank from 1 of each of `[rows, count]` tokens, by counting the logits that fall between them."""
    keys = -ranking_keys(logits)
    ordered, order = keys.gather(1, token_ids.long()).sort(dim=1)
    counts = keys.new_zeros(len(keys), 1 + ordered.shape[1])
    counts.scatter_add_(1, torch.searchsorted(ordered, keys), torch.ones_like(keys))
    return torch.empty_like(order).scatter_(1, order, counts[:, :-1].cumsum(dim=1))
