"""Compares a back end with plain torch, in the shapes and types that one model uses.

A `Recorder` notes a `Case` for each distinct call that a model makes, and `find_faults` runs the cases on
random inputs. To check another operation, write a `Case`. Then note it in `Recorder._case_for` if a model's
forward pass calls the operation, or else add it to the cases that `find_faults` is given.
"""

from collections.abc import Iterable

from tailrace_kernels.interface import Kernels
from tailrace_kernels.self_check.harness import Case, Harness, MismatchError
from tailrace_kernels.self_check.linear import LoraProduct
from tailrace_kernels.self_check.recorder import Recorder
from tailrace_kernels.self_check.sampling import ProcessLogits, Sample, TopLogprobs

__all__ = ["Case", "LoraProduct", "ProcessLogits", "Recorder", "Sample", "TopLogprobs", "find_faults"]


def find_faults(
    kernels: Kernels, cases: Iterable[Case], *, max_tokens: int, max_seqs: int, batch_invariant: bool
) -> list[str]:
    """A sentence for each case that fails. The limits are those of a step."""
    faults = []
    for case in cases:
        try:
            case.run(Harness(kernels, max_tokens, max_seqs, batch_invariant))
        except MismatchError as error:
            faults.append(f"{case}: {error}")
    return faults
