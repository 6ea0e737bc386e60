"""Recurrent layers in the most obvious torch, one token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.interface.recurrent import (
    L2_EPSILON,
    NO_STATE,
    Convolution,
    GatedDeltaRule,
    RecurrentKernels,
    SelectiveScan,
    StateBatch,
)


class ReferenceRecurrent(RecurrentKernels):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, layers: int, slots: int, floats: int) -> Tensor:
        return torch.empty(layers, slots, floats, device=self._device, dtype=torch.float32)

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, batch: StateBatch) -> Tensor:
        def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([state.view(-1, x.shape[1]), x[token, None].float()])
            y = (inputs * layer.weight).sum(dim=0) + (0 if layer.bias is None else layer.bias)
            return functional.silu(y) if layer.silu else y, inputs[1:]

        return _scan(step, states, batch, x.new_empty(x.shape))

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, layer: GatedDeltaRule, states: Tensor, batch: StateBatch
    ) -> Tensor:
        heads, key_width = a.shape[1], layer.key_heads * layer.key_size
        *queries_and_keys, values = qkv.float().tensor_split([key_width, 2 * key_width], dim=1)
        queries, keys = (
            _unit_length(_for_each_head(part, layer.key_size, heads)) for part in queries_and_keys
        )
        values = torch.unflatten(values, 1, (heads, 1, layer.value_size))
        decays = torch.exp(layer.decay_rates * functional.softplus(a.float() + layer.dt_bias))
        strengths = b.float().sigmoid()

        def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state.view(heads, layer.key_size, layer.value_size) * decays[token, :, None, None]
            correction = (values[token] - keys[token] @ state) * strengths[token, :, None, None]
            state = state + keys[token].mT * correction
            return queries[token] @ state * layer.key_size**-0.5, state

        return _scan(step, states, batch, qkv.new_empty(len(qkv), heads * layer.value_size))

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, layer: SelectiveScan, states: Tensor, batch: StateBatch
    ) -> Tensor:
        heads, width = dt.shape[1], dt.shape[1] * layer.head_size
        x, *b_and_c = xbc.float().tensor_split([width, width + layer.groups * layer.state_size], dim=1)
        b, c = (_for_each_head(part, layer.state_size, heads) for part in b_and_c)
        x = torch.unflatten(x, 1, (heads, 1, layer.head_size))
        steps = functional.softplus(dt.float() + layer.dt_bias).clamp(*layer.dt_limits)[..., None, None]

        def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
            decay = torch.exp(layer.decay_rates[:, None, None] * steps[token])
            state = state.view(heads, layer.state_size, layer.head_size) * decay
            state = state + b[token].mT * (steps[token] * x[token])
            return c[token] @ state + layer.skip[:, None, None] * x[token], state

        return _scan(step, states, batch, xbc.new_empty(len(xbc), width))


def _for_each_head(shared: Tensor, size: int, heads: int) -> Tensor:
    """`[tokens, groups * size]` as `[tokens, heads, 1, size]`."""
    groups = shared.shape[1] // size
    return torch.unflatten(shared, 1, (groups, 1, size)).repeat_interleave(heads // groups, dim=1)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPSILON)


def _scan(
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]], states: Tensor, batch: StateBatch, out: Tensor
) -> Tensor:
    """`step` maps a token's index and the flat state before it to the token's output and the next state."""
    starts, sources, targets = (each.tolist() for each in batch)
    for start, end, source in zip(starts, starts[1:], sources, strict=False):
        state = states.new_zeros(states.shape[1]) if source == NO_STATE else states[source]
        for token in range(start, end):
            out[token], state = (each.flatten() for each in step(token, state))
            if targets[token] != NO_STATE:
                states[targets[token]] = state
    return out
