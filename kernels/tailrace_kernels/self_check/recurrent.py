"""Checks of the convolution, the gated delta rule and the selective scan."""

import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.recurrent import NO_STATE, StateBatch
from tailrace_kernels.self_check.harness import Case, Harness
from tailrace_kernels.self_check.kv_cache import BlockMoves

_INPUTS = {"convolve": ("x",), "gated_delta": ("qkv", "a", "b"), "selective_scan": ("xbc", "dt")}
_ALIGNMENT = 16  # Builds differ with an address's remainder by at most this many values.
_SLOTS = 4
_PROMPT = 21  # tokens


class _Piece(NamedTuple):
    """A sequence in a step: a range of one prompt's tokens, and the slot for the state after some of them."""

    start: int
    end: int
    source: int
    targets: dict[int, int]


class _Columns(NamedTuple):
    """How a matrix lies in a wider one. A case keeps this, so that it runs the build that the model does."""

    width: int
    stride: int
    offset: int

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        return cls(matrix.shape[1], matrix.stride(0), int(matrix.storage_offset()) % _ALIGNMENT)

    def of_nan(self, rows: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        memory = torch.full((self.offset + rows * self.stride,), math.nan, device=device, dtype=dtype)
        return memory[self.offset :].view(rows, self.stride)[:, : self.width]


def case_for(name: str, call: SimpleNamespace, result: Any) -> Case | None:
    if name == "allocate":
        return BlockMoves(result.shape[2:], result.dtype)
    if name not in _INPUTS:
        return None
    layer = call.layer._make(field.shape if isinstance(field, Tensor) else field for field in call.layer)
    inputs = tuple(_Columns.of(getattr(call, argument)) for argument in _INPUTS[name])
    return Recurrence(name, layer, inputs, _Columns.of(call.states))


@dataclass(frozen=True)
class Recurrence:
    """A state's layout is the back end's own, so a state is judged by the results that follow from it."""

    operation: str
    layer: Any  # the operation's layer, with a shape in place of each tensor
    inputs: tuple[_Columns, ...]
    states: _Columns

    def __str__(self) -> str:
        return f"{self.operation} (width {self.inputs[0].width}, state of {self.states.width})"

    def run(self, harness: Harness) -> None:
        weights = {
            name: harness.normal(*field)
            for name, field in self.layer._asdict().items()
            if isinstance(field, torch.Size)
        }
        if "decay_rates" in weights:  # Slow decays let a state that is wrong show in later tokens.
            weights["decay_rates"] = -0.05 * weights["decay_rates"].exp()
        prompt = [harness.normal(_PROMPT, columns.width) for columns in self.inputs]

        def run_steps(kernels: Kernels, *steps: list[_Piece]) -> Tensor:
            layer = self.layer._replace(**{name: each.to(kernels.device) for name, each in weights.items()})
            states = self.states.of_nan(_SLOTS, kernels.device, torch.float32)
            return torch.cat([self._step(kernels, layer, prompt, states, pieces) for pieces in steps])

        whole = [_Piece(0, _PROMPT, NO_STATE, {})]
        found, expected = (run_steps(kernels, whole) for kernels in (harness.kernels, harness.reference))
        harness.expect_close("a prompt's result", found, expected)

        steps = (
            [
                _Piece(0, 1, NO_STATE, {0: 3}),
                _Piece(0, 0, NO_STATE, {}),
                _Piece(0, 6, NO_STATE, {1: 2, 5: 1}),
            ],
            [_Piece(6, _PROMPT, 1, {6: 1}), _Piece(2, 3, 2, {2: 2}), _Piece(1, 3, 3, {})],
            [_Piece(3, 4, 2, {3: 2}), _Piece(7, 8, 1, {7: 3})],
        )
        tokens, stepped = _tokens(*itertools.chain(*steps)), run_steps(harness.kernels, *steps)
        harness.expect_close("the result from a stored state", stepped, expected[tokens])
        harness.expect_invariant("when a prompt is cut into steps", stepped, found[tokens])

    def _step(
        self, kernels: Kernels, layer: Any, prompt: list[Tensor], states: Tensor, pieces: list[_Piece]
    ) -> Tensor:
        tokens = _tokens(*pieces)
        inputs = [
            columns.of_nan(len(tokens), kernels.device, kernels.dtype).copy_(values[tokens])
            for columns, values in zip(self.inputs, prompt, strict=True)
        ]
        fields = (
            [0, *itertools.accumulate(piece.end - piece.start for piece in pieces)],
            [piece.source for piece in pieces],
            [piece.targets.get(token, NO_STATE) for piece in pieces for token in _tokens(piece)],
        )
        batch = StateBatch(*(torch.tensor(each, dtype=torch.int32).to(kernels.device) for each in fields))
        result: Tensor = getattr(kernels.recurrent, self.operation)(*inputs, layer, states, batch)
        return result


def _tokens(*pieces: _Piece) -> list[int]:
    return [token for piece in pieces for token in range(piece.start, piece.end)]
