"""Our norm kernels, in place of the norms of transformers' models that a probe finds to be the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.interface import Kernels, LayerNorm

_EPSILON_NAMES = "variance_epsilon", "eps", "epsilon"


def use_norm_kernels(model: Any, kernels: Kernels) -> None:
    """The model's parameters must still be on the host."""
    for module in model.modules():
        if "Norm" in type(module).__name__ and (norm := _matching_kernel(module, kernels)):
            module.forward = partial(_normalize, norm, len(module.weight), kernels.dtype, module.forward)


def _matching_kernel(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """Each family has a class of its own, and some scale by one plus the weight, or work in groups."""
    own = module.state_dict()
    epsilon = next((getattr(module, name) for name in _EPSILON_NAMES if hasattr(module, name)), None)
    if own.keys() - {"bias"} != {"weight"} or not isinstance(epsilon, float):
        return None
    if any(each.ndim != 1 or each.dtype != kernels.dtype for each in own.values()):
        return None
    # The rows are off centre, and in one of them epsilon matters as much as the values.
    generator, size = torch.Generator().manual_seed(0), own["weight"].shape
    x = (torch.randn(1, 3, *size, generator=generator) + 1) * torch.tensor([[epsilon**0.5], [1], [100]])
    trial = {name: torch.randn(size, generator=generator) for name in own}
    try:
        found = torch.func.functional_call(module, trial, x.clone())
    except (TypeError, ValueError, RuntimeError, AttributeError):  # It takes other inputs than a norm's.
        return None

    def agrees(expected: Tensor) -> bool:
        return isinstance(found, Tensor) and found.shape == x.shape and found.allclose(expected, 1e-4, 1e-4)

    weight, bias = (own.get(name, torch.zeros_like(own["weight"])) for name in ("weight", "bias"))
    if agrees(functional.layer_norm(x, size, trial["weight"], trial.get("bias"), epsilon)):
        norm = LayerNorm(weight.to(kernels.device), bias.to(kernels.device), epsilon)
        return lambda rows: kernels.layer_norm(rows, norm)
    for offset in 0, 1:
        if agrees(functional.rms_norm(x, size, trial["weight"] + offset, epsilon)):
            weight = (weight.float() + 1 if offset else weight).to(kernels.device)
            return lambda rows: kernels.rms_norm(rows, weight, epsilon)
    return None


def _normalize(
    norm: Callable[[Tensor], Tensor],
    size: int,
    dtype: torch.dtype,
    own_forward: Callable[..., Tensor],
    *inputs: Tensor,
    **named: Any,
) -> Tensor:
    """A call that is unlike the probe's, such as one with a gate, goes to the module's own code."""
    if named or len(inputs) != 1 or (inputs[0].shape[-1], inputs[0].dtype) != (size, dtype):
        return own_forward(*inputs, **named)
    return norm(inputs[0].reshape(-1, size).contiguous()).view(inputs[0].shape)
