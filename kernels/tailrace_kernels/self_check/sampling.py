"""Checks of the operations on logits."""

from dataclasses import dataclass

import torch

from tailrace_kernels.interface import SamplingBatch
from tailrace_kernels.self_check.bench import Bench, MismatchError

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

    def run(self, bench: Bench) -> None:
        """Likely tokens are far enough apart that rounding cannot move one across a filter's edge.

        Two may still be almost tied once their noise is added. That befalls fewer than one row in a thousand,
        so one row may have another of the likely tokens, and two may not.
        """
        settings = [_GREEDY, *_FILTERS, *_FILTERS, *_FILTERS[2:5]]
        rows, likely = len(settings), min(_LIKELY_TOKENS, self.vocabulary)
        logits = torch.randn(rows, self.vocabulary, generator=bench.generator) - 40
        places = torch.linspace(0, self.vocabulary - 1, likely, dtype=torch.float64).round().long()
        for row in logits:
            row[places] = torch.randperm(likely, generator=bench.generator) * -0.1
        logits[0, -1] = 0  # The greedy row has a tie, which the lower ID must win.
        on_device = logits.to(bench.kernels.device, copy=True)

        for all_greedy in True, False:
            temperatures, min_p, top_k, top_p = torch.tensor([_GREEDY] * rows if all_greedy else settings).T
            batch = SamplingBatch(
                temperatures=temperatures.contiguous(),
                min_p=min_p.contiguous(),
                top_k=top_k.int().contiguous(),
                top_p=top_p.contiguous(),
                seeds=torch.randint(-(2**62), 2**62, (rows,), generator=bench.generator),
                positions=torch.randint(2**17, (rows,), generator=bench.generator, dtype=torch.int32),
                all_greedy=all_greedy,
            )
            found = bench.kernels.sample(on_device, bench.on_device(batch)).cpu()
            expected = bench.reference.sample(logits, batch)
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

    def run(self, bench: Bench) -> None:
        """Both sides have the same float32 logits, so even ties must fall the same way."""
        logits = bench.normal(3, self.vocabulary, spread=3)
        chosen = torch.tensor([0, self.vocabulary - 1, int(logits[2].argmax())], dtype=torch.int32)
        device = bench.kernels.device
        found = bench.kernels.top_logprobs(logits.to(device), chosen.to(device), self.k)
        expected = bench.reference.top_logprobs(logits, chosen, self.k)
        bench.expect_equal("the list of tokens", found.token_ids, expected.token_ids)
        bench.expect_equal("the list of ranks", found.ranks, expected.ranks)
        bench.expect_close("the list of logprobs", found.logprobs, expected.logprobs, 1e-3, floor=1.0)
