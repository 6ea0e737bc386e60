"""Checks of what a request may add to a step: LoRA terms, and changes to its logits."""

from dataclasses import dataclass

import numpy as np
import torch

from tailrace_kernels.logit_options import ABSENT, ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.lora import LoraGroup, LoraLimits
from tailrace_kernels.self_check.bench import Bench

SEQUENCE_LENGTH = 2500
"""Enough for a token to occur in several of a kernel's tiles."""

_TOKENS, _RANKS = 24, (3, 20)  # The second adapter has more than a tile of each.
_LISTED = 8  # tokens in each list of options


@dataclass(frozen=True)
class LoraProduct:
    inputs: int
    columns: tuple[int, ...]

    def __str__(self) -> str:
        return f"lora ({self.inputs} inputs, terms of {', '.join(map(str, self.columns))} columns)"

    def run(self, bench: Bench) -> None:
        """The first token has no adapter, the next three have one, and the others have another."""
        groups = [
            self._group(bench, *pair)
            for pair in zip(_RANKS, np.split(np.arange(1, _TOKENS), [3]), strict=True)
        ]
        limits = LoraLimits((self.inputs,), (self.columns,), len(groups), max(_RANKS), _TOKENS)
        x, expected = bench.normal(_TOKENS, self.inputs), bench.normal(_TOKENS, sum(self.columns))
        found, ours, theirs = (
            bench.activations(expected),
            bench.kernels.lora(limits),
            bench.reference.lora(limits),
        )
        on_device = [group._replace(values=bench.activations(group.values)) for group in groups]
        ours.assign(on_device)
        ours.add(found, bench.activations(x), 0)
        theirs.assign(groups)
        theirs.add(expected, x, 0)
        bench.expect_close("the result", found, expected)

    def _group(self, bench: Bench, rank: int, tokens: np.ndarray) -> LoraGroup:
        terms, pieces = np.zeros((1, len(self.columns), 4), np.int64), list[torch.Tensor]()
        for place, count in enumerate(self.columns):
            terms[0, place] = sum(map(len, pieces)), rank, sum(self.columns[:place]), count
            pieces.append(bench.normal(rank * self.inputs, spread=self.inputs**-0.5))
            pieces.append(bench.normal(rank * count, spread=rank**-0.5))
        return LoraGroup(torch.cat(pieces), terms, tokens)


@dataclass(frozen=True)
class ProcessLogits:
    vocabulary: int

    def __str__(self) -> str:
        return f"process_logits (vocabulary of {self.vocabulary})"

    def run(self, bench: Bench) -> None:
        """The first row has every option, the second none, and the third only penalties."""
        random, words = np.random.default_rng(0), mask_words(self.vocabulary)
        common = random.permutation(self.vocabulary)[: 4 * _LISTED]  # so that the options meet
        token_ids, listed = random.choice(common, (2, SEQUENCE_LENGTH)), min(_LISTED, len(common))
        masks = np.bitwise_or.reduce(random.integers(-(2**31), 2**31, (3, 2, words)).astype(np.int32))
        amounts = random.normal(size=listed).astype(np.float32).view(np.int32)
        banned = [random.choice([ABSENT, *token_ids[1, -2:]], listed), common[:listed]]
        endings, biased = (random.permutation(common)[:listed] for _ in range(2))
        lists = np.concatenate([masks[0], *banned, endings, biased, amounts])

        rows = np.zeros(2, ROW_OPTIONS)
        rows["place"], rows["row"], rows["mask"], rows["allowed"] = [0, 2], [1, 0], [1, ABSENT], [0, ABSENT]
        rows["output"], rows["length"] = [5, SEQUENCE_LENGTH - 9], SEQUENCE_LENGTH
        rows["banned"], rows["endings"], rows["biases"] = words, words + 2 * listed, words + 3 * listed
        rows["banned_length"], rows["repetition"], rows["frequency"], rows["presence"] = 2, 1.3, 0.01, 0.4
        for name in "banned_count", "endings_count", "biases_count":
            rows[name] = listed, 0
        options = LogitOptions(
            rows, masks, *(torch.tensor(each, dtype=torch.int32) for each in (token_ids, lists))
        )

        expected = bench.normal(3, self.vocabulary, spread=3)
        found = expected.to(bench.kernels.device, copy=True)
        bench.kernels.process_logits(found, bench.on_device(options))
        bench.reference.process_logits(expected, options)
        bench.expect_equal("the map of banned tokens", found.isinf(), expected.isinf())
        bench.expect_close("the logits", found.nan_to_num(neginf=0.0), expected.nan_to_num(neginf=0.0), 1e-5)
