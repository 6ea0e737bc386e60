"""Random mixtures of experts, and their results in float64."""

import torch
from torch.nn import functional

from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Expert


def random_experts(count, hidden, inner, gated=True, biased=False, dtype=torch.float32):
    def matrix(outputs, inputs):
        return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)

    def expert():
        biases = tuple(torch.randn(size).to(dtype) for size in (inner, inner, hidden)) if biased else None
        return Expert(
            matrix(inner, hidden) if gated else None, matrix(inner, hidden), matrix(hidden, inner), biases
        )

    return [expert() for _ in range(count)]


def random_choice(tokens, count, top_k):
    """Later experts are likelier, so that some get many tokens and others few."""
    odds = torch.arange(1.0, count + 1).square().expand(tokens, count)
    return Choice(torch.multinomial(odds, top_k).int(), torch.rand(tokens, top_k))


def exact_mixture(x, experts, activation, choice):
    def project(expert, which, row):
        matrix = expert[which] if torch.is_tensor(expert[which]) else expert[which].widened()
        return matrix.double() @ row + (expert.biases[which] if expert.biases else 0)

    def run(expert, row):
        up = project(expert, 1, row)
        first, factor = (up, 1) if expert.gate is None else (project(expert, 0, row), up)
        match activation:
            case ClampedSwiglu(alpha, limit):
                gate = first.clamp(max=limit)
                inner = gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
            case "silu":
                inner = functional.silu(first) * factor
            case "gelu_tanh":
                inner = functional.gelu(first, approximate="tanh") * factor
            case "relu2":
                inner = first.relu().square() * factor
        return project(expert, 2, inner)

    return torch.stack(
        [
            sum(weight * run(experts[index], row) for index, weight in zip(*pairs, strict=True))
            for row, *pairs in zip(x.double(), choice.experts.tolist(), choice.weights.tolist(), strict=True)
        ]
    )
