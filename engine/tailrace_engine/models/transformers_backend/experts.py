"""Our expert kernels, as an implementation that the experts of transformers' models can select."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

from tailrace_engine.models.transformers_backend.quantized import QuantizedTensor
from tailrace_kernels.interface import Kernels
from tailrace_kernels.interface.experts import Choice, ClampedSwiglu, Expert, ExpertActivation
from tailrace_kernels.quantization import stack_widened

_IMPLEMENTATION = "tailrace"
_ACTIVATIONS: dict[ExpertActivation, Any] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def holds_experts(module: nn.Module) -> bool:
    """Whether the module uses transformers' `ExpertsInterface`, and so declares its arithmetic."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def pack_experts(module: Any, kernels: Kernels) -> bool:
    """Switch the module to our kernels if they compute what it does. It then needs no parameters."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    names = {f"{name}{end}" for name in (up_name, "down_proj") for end in ("", "_bias" * module.has_bias)}
    if module.has_post_expert_norm or module.state_dict().keys() != names:
        return False
    if (activation := _probe_activation(module)) is None:
        return False

    def outputs(name: str, number: int, is_halved: bool) -> list[Any]:
        """One expert's matrix or bias, or its gate's and its up projection's."""
        stack = getattr(module, name).detach()
        is_transposed = module.is_transposed and stack.ndim == 3
        if isinstance(stack, QuantizedTensor) and not is_transposed:
            rows = torch.arange(stack.shape[1])
            return [stack.rows(number, each) for each in (_halves(module, rows) if is_halved else [rows])]
        whole = stack_widened(stack.parts[number]) if isinstance(stack, QuantizedTensor) else stack[number]
        whole = whole.T if is_transposed else whole
        return [each.contiguous() for each in (_halves(module, whole) if is_halved else [whole])]

    def parts(suffix: str, number: int) -> tuple[Any, Any, Any]:
        *gate, up = outputs(up_name + suffix, number, module.has_gate)
        return gate[0] if gate else None, up, outputs(f"down_proj{suffix}", number, False)[0]

    def read(number: int) -> Expert:
        return Expert(*parts("", number), parts("_bias", number) if module.has_bias else None)

    packed = kernels.experts.pack(len(module.down_proj), read, activation)
    module.apply_packed = partial(_apply, kernels, packed)
    module.config = copy.deepcopy(module.config)  # Another layer may keep transformers' implementation.
    module.config._experts_implementation = _IMPLEMENTATION
    return True


def _halves(module: Any, outputs: Tensor) -> tuple[Tensor, ...]:
    """The gate and the up projection's parts of the first dimension."""
    return outputs.chunk(2) if module.is_concatenated else (outputs[::2], outputs[1::2])


def _probe_activation(module: Any) -> ExpertActivation | None:
    """The activation that agrees with the module's, on inputs large enough to meet any clamp."""
    x = torch.randn(4, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x = (x * torch.tensor([[0.1], [2], [30], [1e4]])).T
    if module.has_gate:
        found, (gate, up) = module._apply_gate(x.T.clone()).T, _halves(module, x)
    else:
        found, gate, up = module.act_fn(x.clone()), x, torch.ones_like(x)
    candidates = {name: function(gate) * up for name, function in _ACTIVATIONS.items()}
    alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", None))
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", None))
    if module.has_gate and isinstance(alpha, float | int) and isinstance(limit, float | int):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        candidates[ClampedSwiglu(float(alpha), float(limit))] = gate * (alpha * gate).sigmoid() * (up + 1)
    agreeing = (name for name, each in candidates.items() if torch.allclose(found.double(), each, 1e-5, 1e-6))
    return next(agreeing, None)


def _apply(kernels: Kernels, packed: Any, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    choice = Choice(experts.int().contiguous(), weights.float().contiguous())
    return kernels.experts.apply(x.to(kernels.dtype).contiguous(), packed, choice).to(x.dtype)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    out: Tensor = module.apply_packed(hidden_states, top_k_index, top_k_weights)
    return out


ExpertsInterface.register(_IMPLEMENTATION, _forward)
