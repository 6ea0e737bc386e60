"""FP8 matrices, and their product as the format defines it."""

import torch

from tailrace_kernels.quantization import Fp8Matrix

E4M3 = torch.float8_e4m3fn


def random_fp8_matrix(outputs, inputs, group, input_scale=None):
    """Inputs are quantized in the same groups as the weights. Unit normal inputs give results of about 1."""
    scales = (0.5 + torch.rand(outputs, -(-inputs // group))) / (50 * inputs**0.5)
    return Fp8Matrix((50 * torch.randn(outputs, inputs)).to(E4M3), scales, group, group, input_scale)


def round_inputs(x, group, fixed_scale=None):
    parts = []
    for part in x.float().split(group, dim=-1):
        scale = fixed_scale or (part.abs().amax(dim=-1, keepdim=True) / 448).clamp(min=1e-30)
        parts.append((part / scale).clamp(-448, 448).to(E4M3).float() * scale)
    return torch.cat(parts, dim=-1)


def rounded_product(x, matrix):
    """The product of `x`, rounded to FP8, with the matrix, computed in float64."""
    scales = matrix.scales.to(x.device)[:, torch.arange(x.shape[1], device=x.device) // matrix.group]
    weight = matrix.values.to(x.device).double() * scales
    return round_inputs(x.cpu(), matrix.input_group, matrix.input_scale).to(weight) @ weight.T
