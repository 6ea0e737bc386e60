"""Rules that go by a sequence's own tokens and length: n-grams that may not repeat, and forced tokens."""

from math import inf

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.messages import SamplingParams
from tailrace_kernels.staging import Int32s, upload


class SequenceRules:
    """A step's device operations do not grow with its rows, and none makes the host wait."""

    def __init__(self, token_ids: Tensor) -> None:
        self._token_ids = token_ids
        self.rows: dict[int, tuple[SamplingParams, int]] = {}  # each with its prompt's length

    def apply(self, logits: Tensor, rows: Int32s, lengths: Int32s) -> None:
        """The arguments are those of `Sampler.sample`. A forced token overrides every ban."""
        ngrams, forced = [], []
        for sample, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
            if row in self.rows:
                params, prompt_length = self.rows[row]
                if (token := params.forced_token(length - prompt_length)) is not None:
                    forced.append((sample, token))
                elif 0 < params.no_repeat_ngram_size <= length - params.blank_tokens:
                    ngrams.append((sample, row, params.blank_tokens, length, params.no_repeat_ngram_size))
        if ngrams:
            self._ban_repeats(logits, np.array(ngrams))
        if forced:
            samples, tokens = upload(np.array(forced).T.copy(), np.int64, logits.device).unbind()
            logits.index_fill_(0, samples, -inf)
            logits.view(-1).index_fill_(0, samples * logits.shape[1] + tokens, 0)

    def _ban_repeats(self, logits: Tensor, ngrams: np.ndarray) -> None:
        """Ban each token that has followed the sequence's last `size - 1` tokens before."""
        *_, longest, largest = ngrams.max(axis=0).tolist()
        samples, rows, starts, lengths, sizes = upload(ngrams.T.copy(), np.int64, logits.device)[:, :, None]
        tokens = self._token_ids[:, :longest].index_select(0, rows[:, 0])
        positions = torch.arange(longest, device=logits.device)
        repeats = (positions >= starts + sizes - 1) & (positions < lengths)
        for back in range(1, largest):
            recent = tokens.gather(1, (lengths - back).clamp(min=0))
            repeats[:, back:] &= (tokens[:, :-back] == recent) | (sizes <= back)
        # Adding zero or minus infinity is exact in any order, so a token may be listed many times.
        changes = logits.new_zeros(repeats.shape).masked_fill_(repeats, -inf)
        logits.view(-1).scatter_add_(0, (samples * logits.shape[1] + tokens).flatten(), changes.flatten())
