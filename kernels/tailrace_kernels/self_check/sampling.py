"""Checks of the operations on logits."""

from dataclasses import dataclass

import numpy as np
import torch

from tailrace_kernels.interface import SamplingBatch
from tailrace_kernels.logit_options import ABSENT, ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.self_check.harness import Harness, MismatchError

SEQUENCE_LENGTH = 2500  # A token then occurs in several of a kernel's tiles.
_LISTED = 8  # tokens in each list of logit options
_LIKELY_TOKENS = 64
_FILTERS = (  # temperature, min_p, top_k and top_p. Each filter alone keeps two tokens, so its loss shows.
    (1.0, 0.0, 0, 1.0),
    (0.4, 0.0, 0, 1.0),
    (1.0, 0.85, 0, 1.0),
    (1.0, 0.0, 2, 1.0),
    (1.0, 0.0, 0, 0.15),
    (1.5, 0.05, 20, 0.8),
)
_GREEDY = (0.0, 0.0, 0, 1.0)


@dataclass(frozen=True)
class Sample:
    vocabulary: int

    def __str__(self) -> str:
        return f"sample (vocabulary of {self.vocabulary})"

    def run(self, harness: Harness) -> None:
        """Likely tokens are far enough apart that rounding cannot move one across a filter's edge.

        Two may still be almost tied once their noise is added. That happens in under one row in a thousand,
        so the check lets one row, but not two, have another of the likely tokens.
        """
        settings = [_GREEDY, *_FILTERS, *_FILTERS, *_FILTERS[2:5]]
        rows, likely = len(settings), min(_LIKELY_TOKENS, self.vocabulary)
        logits = torch.randn(rows, self.vocabulary, generator=harness.generator) - 40
        places = torch.linspace(0, self.vocabulary - 1, likely, dtype=torch.float64).round().long()
        for row in logits:
            row[places] = torch.randperm(likely, generator=harness.generator) * -0.1
        logits[0, -1] = 0  # The greedy row has a tie, which the lower ID must win.
        on_device = logits.to(harness.kernels.device, copy=True)

        for all_greedy in True, False:
            temperatures, min_p, top_k, top_p = torch.tensor([_GREEDY] * rows if all_greedy else settings).T
            batch = SamplingBatch(
                temperatures=temperatures.contiguous(),
                min_p=min_p.contiguous(),
                top_k=top_k.int().contiguous(),
                top_p=top_p.contiguous(),
                seeds=torch.randint(-(2**62), 2**62, (rows,), generator=harness.generator),
                positions=torch.randint(2**17, (rows,), generator=harness.generator, dtype=torch.int32),
                all_greedy=all_greedy,
            )
            found = harness.kernels.sample(on_device, harness.on_device(batch)).cpu()
            expected = harness.reference.sample(logits, batch)
            wrong = found != expected
            could_be_a_tie = (temperatures > 0) & torch.isin(found.long(), places)
            if wrong.sum() > 1 or (wrong & ~could_be_a_tie).any():
                first = int(wrong.int().argmax())
                raise MismatchError(
                    f"{int(wrong.sum())} of {rows} tokens are wrong, such as {int(found[first])} for "
                    f"{int(expected[first])} at temperature {float(temperatures[first]):g}"
                )


@dataclass(frozen=True)
class TopLogprobs:
    vocabulary: int
    k: int

    def __str__(self) -> str:
        return f"top_logprobs ({self.k} of {self.vocabulary})"

    def run(self, harness: Harness) -> None:
        """Both sides have the same float32 logits, so even ties must fall the same way."""
        logits = harness.normal(3, self.vocabulary, spread=3)
        chosen = torch.tensor([0, self.vocabulary - 1, int(logits[2].argmax())], dtype=torch.int32)
        device = harness.kernels.device
        found = harness.kernels.top_logprobs(logits.to(device), chosen.to(device), self.k)
        expected = harness.reference.top_logprobs(logits, chosen, self.k)
        harness.expect_equal("the list of tokens", found.token_ids, expected.token_ids)
        harness.expect_equal("the list of ranks", found.ranks, expected.ranks)
        harness.expect_close("the list of logprobs", found.logprobs, expected.logprobs, 1e-3, floor=1.0)


@dataclass(frozen=True)
class ProcessLogits:
    vocabulary: int

    def __str__(self) -> str:
        return f"process_logits (vocabulary of {self.vocabulary})"

    def run(self, harness: Harness) -> None:
        """The first row has every option, the second none, and the third only penalties."""
        random, words = np.random.default_rng(0), mask_words(self.vocabulary)
        common = random.permutation(self.vocabulary)[: 4 * _LISTED]  # The options overlap on these.
        token_ids, listed = random.choice(common, (2, SEQUENCE_LENGTH)), min(_LISTED, len(common))
        masks = np.bitwise_or.reduce(random.integers(-(2**31), 2**31, (3, 2, words)).astype(np.int32))
        amounts = random.normal(size=listed).astype(np.float32).view(np.int32)
        banned = [random.choice([ABSENT, *token_ids[1, -2:]], listed), common[:listed]]
        stops, biased = (random.permutation(common)[:listed] for _ in range(2))
        lists = np.concatenate([masks[0], *banned, stops, biased, amounts])

        rows = np.zeros(2, ROW_OPTIONS)
        rows["logits_row"], rows["row"], rows["mask"], rows["allowed"] = (
            [0, 2],
            [1, 0],
            [1, ABSENT],
            [0, ABSENT],
        )
        rows["output_start"], rows["length"] = [5, SEQUENCE_LENGTH - 9], SEQUENCE_LENGTH
        rows["banned"], rows["stops"], rows["biases"] = words, words + 2 * listed, words + 3 * listed
        rows["banned_length"], rows["repetition"], rows["frequency"], rows["presence"] = 2, 1.3, 0.01, 0.4
        for name in "banned_count", "stops_count", "biases_count":
            rows[name] = listed, 0
        options = LogitOptions(
            rows, masks, *(torch.tensor(each, dtype=torch.int32) for each in (token_ids, lists))
        )

        expected = harness.normal(3, self.vocabulary, spread=3)
        found = expected.to(harness.kernels.device, copy=True)
        harness.kernels.process_logits(found, harness.on_device(options))
        harness.reference.process_logits(expected, options)
        harness.expect_equal("the map of banned tokens", found.isinf(), expected.isinf())
        harness.expect_close(
            "the logits", found.nan_to_num(neginf=0.0), expected.nan_to_num(neginf=0.0), 1e-5
        )
