"""Random recurrent layers, with their inputs and states, for testing `RecurrentKernels`."""

import itertools
import math
from dataclasses import dataclass, replace

import torch

from tailrace_kernels.interface.recurrent import (
    NO_STATE,
    Convolution,
    GatedDeltaRule,
    SelectiveScan,
    StateBatch,
)

MARGIN = 3  # the columns on each side of an input or of the states, which belong to something else


@dataclass(frozen=True)
class RecurrentCase:
    """A token's inputs are one row, of which the operation's arguments are slices with these `widths`."""

    operation: str
    layer: tuple
    widths: tuple[int, ...]
    floats: int

    def __str__(self):
        return "-".join([self.operation, *map(str, self.widths)])

    def inputs(self, tokens, seed=0):
        """Values that float16 holds exactly."""
        return _normal(seed, tokens, sum(self.widths)).half().float()

    def with_layer(self, **fields):
        return replace(self, layer=self.layer._replace(**fields))

    def empty_states(self, kernels, slots):
        """Its `_base` has the margins too."""
        return torch.full((slots, self.floats + 2 * MARGIN), math.nan, device=kernels.device)[
            :, MARGIN:-MARGIN
        ]

    def call(self, kernels, rows, states, batch):
        """For `rows` that are already in the back end's device and type."""
        layer = self.layer._make(x.to(kernels.device) if torch.is_tensor(x) else x for x in self.layer)
        return getattr(kernels.recurrent, self.operation)(*rows.split(self.widths, 1), layer, states, batch)

    def step(self, kernels, states, *sequences):
        """Each sequence is its inputs, its source and `{index of a token: target}`. Returns their results."""
        lengths = [len(inputs) for inputs, _, _ in sequences]
        batch = state_batch(kernels, *((len(inputs), *slots) for inputs, *slots in sequences))
        rows = torch.cat([inputs for inputs, _, _ in sequences])
        rows = torch.nn.functional.pad(rows, (MARGIN, MARGIN), value=math.nan).to(
            kernels.device, kernels.dtype
        )
        return self.call(kernels, rows[:, MARGIN:-MARGIN], states, batch).cpu().split(lengths)

    def whole(self, kernels, inputs):
        """The results of one sequence in one step, with no state before or after it."""
        return self.step(kernels, self.empty_states(kernels, 1), (inputs, NO_STATE, {}))[0]


def state_batch(kernels, *sequences):
    """Each sequence is its length, its source and `{index of a token: target}`."""
    starts = [0, *itertools.accumulate(length for length, _, _ in sequences)]
    targets = [stores.get(index, NO_STATE) for length, _, stores in sequences for index in range(length)]
    fields = starts, [source for _, source, _ in sequences], targets
    return StateBatch(*(torch.tensor(field, dtype=torch.int32, device=kernels.device) for field in fields))


def convolution(taps, channels, bias=True, silu=True):
    layer = Convolution(_normal(1, taps, channels), _normal(2, channels) if bias else None, silu)
    return RecurrentCase("convolve", layer, (channels,), (taps - 1) * channels)


def delta_rule(key_heads, heads, key_size, value_size):
    layer = GatedDeltaRule(_decay_rates(heads), _normal(2, heads), key_heads, key_size, value_size)
    widths = 2 * key_heads * key_size + heads * value_size, heads, heads
    return RecurrentCase("gated_delta", layer, widths, heads * key_size * value_size)


def selective_scan(groups, heads, state_size, head_size, dt_limits=(0.0, math.inf)):
    vectors = _decay_rates(heads), _normal(2, heads), _normal(3, heads)
    layer = SelectiveScan(*vectors, groups, head_size, state_size, dt_limits)
    widths = heads * head_size + 2 * groups * state_size, heads
    return RecurrentCase("selective_scan", layer, widths, heads * head_size * state_size)


def _decay_rates(heads):
    """The first head remembers for hundreds of tokens, and the last for one or two."""
    return -torch.logspace(-2, 0, heads)


def _normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
