"""Mixtures of experts in the most obvious torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.experts import (
    Choice,
    ClampedSwiglu,
    Expert,
    ExpertActivation,
    ExpertKernels,
    Routing,
    read_alike,
)


class _Experts(NamedTuple):
    layers: list[list[tuple[Tensor, Tensor | None]]]  # each expert's weights and biases, with `down` last
    activation: ExpertActivation


class ReferenceExperts(ExpertKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def route(self, logits: Tensor, routing: Routing) -> Choice:
        routing.check(logits.shape[1])
        logits = logits if routing.logit_bias is None else logits + routing.logit_bias
        scores = logits.softmax(dim=1) if routing.scoring == "softmax" else logits.sigmoid()
        ranked = scores if routing.choice_bias is None else scores + routing.choice_bias
        if routing.top_groups < routing.groups:
            grouped = torch.unflatten(ranked, 1, (routing.groups, -1))
            dropped = _best_first(grouped.topk(2).values.sum(dim=2))[:, routing.top_groups :]
            ranked = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
        experts = _best_first(ranked.flatten(1))[:, : routing.top_k]
        weights = scores.gather(1, experts)
        if routing.renormalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + routing.epsilon)
        return Choice(experts.int(), weights if routing.scales is None else weights * routing.scales[experts])

    def pack(self, count: int, read: Callable[[int], Expert], activation: ExpertActivation) -> _Experts:
        kernels, layers = self._kernels, []
        for *matrices, biases in read_alike(count, read, activation):
            moved = [bias.to(kernels.device, kernels.dtype) for bias in biases] if biases else [None] * 3
            layers.append(
                [(kernels.pack(m), b) for m, b in zip(matrices, moved, strict=True) if m is not None]
            )
        return _Experts(layers, activation)

    def apply(self, x: Tensor, experts: _Experts, choice: Choice) -> Tensor:
        outputs = x.new_zeros(*choice.experts.shape, x.shape[1])
        for expert in torch.unique(choice.experts).tolist():
            tokens, places = (choice.experts == expert).nonzero().unbind(dim=1)
            *first, down = experts.layers[expert]
            inner = self.activate(
                experts.activation, *(functional.linear(x[tokens], *each) for each in first)
            )
            outputs[tokens, places] = functional.linear(inner, *down)
        return (outputs.float() * choice.weights[..., None]).sum(dim=1).to(x.dtype)

    def activate(self, kind: ExpertActivation, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if not isinstance(kind, ClampedSwiglu):
            return self._kernels.activate(gate, kind, up)
        assert up is not None
        clamped, factor = gate.float().clamp(max=kind.limit), up.float().clamp(-kind.limit, kind.limit) + 1
        return (clamped * torch.sigmoid(kind.alpha * clamped) * factor).to(gate.dtype)


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)
