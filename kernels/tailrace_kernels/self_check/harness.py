"""What every case uses: random inputs, the reference, and the rule for agreeing with it."""

import dataclasses
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from tailrace_kernels.interface import Kernels
from tailrace_kernels.reference.backend import ReferenceKernels

_Fields = TypeVar("_Fields")

# An error is the length of a row's difference over the row's length. One rounding makes that about 0.2% in
# bfloat16, and never more than 0.4%. A kernel rounds up to three times, and cuBLAS may also round each of its
# partial sums. float32 gets float16's limit, because TF32 has the same precision.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.01}


class MismatchError(Exception):
    pass


class Harness:
    """The reference runs on the CPU in float32, so it takes no GPU memory and shares no fault with a GPU.

    Each case gets a new harness, and so the same inputs at every start.
    """

    def __init__(self, kernels: Kernels, max_tokens: int, max_seqs: int, batch_invariant: bool) -> None:
        self.kernels, self.reference = kernels, ReferenceKernels(torch.device("cpu"), torch.float32)
        self.max_tokens, self.max_seqs, self.batch_invariant = max_tokens, max_seqs, batch_invariant
        self.tolerance = _TOLERANCES[kernels.dtype]
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Tensor:
        """Float32 values on the CPU that the back end's type holds exactly."""
        return (torch.randn(shape, generator=self.generator) * spread + mean).to(self.kernels.dtype).float()

    def rotary_table(self, positions: int, size: int) -> Tensor:
        """The cosines and sines of random angles."""
        angles = torch.rand(positions, size // 2, generator=self.generator) * 2 * torch.pi
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def activations(self, values: Tensor) -> Tensor:
        """A copy for the back end, in its type."""
        return values.to(self.kernels.device, self.kernels.dtype, copy=True)

    def on_device(self, batch: _Fields) -> _Fields:
        """A dataclass with its tensors on the back end's device."""
        assert dataclasses.is_dataclass(batch)
        assert not isinstance(batch, type)
        values = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        moved = {name: v.to(self.kernels.device) for name, v in values.items() if isinstance(v, Tensor)}
        return dataclasses.replace(batch, **moved)

    def expect_close(
        self, what: str, found: Tensor, expected: Tensor, tolerance: float | None = None, floor: float = 0.0
    ) -> None:
        """Compare row by row. A row that is shorter than `floor` may be off by as much as one that long."""
        if found.shape != expected.shape:
            raise MismatchError(f"{what} has shape {list(found.shape)}, not {list(expected.shape)}")
        tolerance = self.tolerance if tolerance is None else tolerance
        wanted = expected.double().flatten(1)
        differences = (found.cpu().double().flatten(1) - wanted).norm(dim=1)
        errors = differences / wanted.norm(dim=1).clamp(min=max(floor, 1e-30))
        if not (errors <= tolerance).all():  # A NaN fails this too.
            row = int(errors.argmax())
            raise MismatchError(
                f"{what} is off by {float(errors[row]):.1%} in row {row}, and the limit is {tolerance:.1%}"
            )

    def expect_equal(self, what: str, found: Tensor, expected: Tensor) -> None:
        if found.shape != expected.shape:
            raise MismatchError(f"{what} has shape {list(found.shape)}, not {list(expected.shape)}")
        if wrong := (found.cpu() != expected).nonzero()[:1].tolist():
            place = tuple(wrong[0])
            raise MismatchError(
                f"{what} has {found[place].item()} at {wrong[0]}, not {expected[place].item()}"
            )

    def expect_invariant(self, how: str, first: Tensor, second: Tensor) -> None:
        """Compare the back end's results for the same rows in two different batches."""
        if self.batch_invariant and not torch.equal(first, second):
            raise MismatchError(f"a row's bits differ {how}, so --deterministic would not hold")


class Case(Protocol):
    """One operation in one shape. A case is hashable, and its `str` names both."""

    def run(self, harness: Harness) -> None:
        """Raise `MismatchError` if the back end disagrees with the reference."""
