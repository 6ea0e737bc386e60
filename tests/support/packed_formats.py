"""Makers of random quantized matrices, by the name of their format."""

import torch

from tailrace_kernels.quantization import Fp8Matrix, GroupedMatrix


def random_bytes(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.uint8)


def random_values(*shape):
    """Whole numbers, scaled, so that every process makes the same ones."""
    return torch.randint(-999, 999, shape) / 997


def grouped(code, group, scale_type, *, zeros=False, row_scales=False, order=False):
    def make(outputs, inputs):
        size, limit = group or inputs, 256 if code == "uint8" else 16
        groups = outputs, -(-inputs // size)
        return GroupedMatrix(
            code,
            random_bytes(256, outputs, inputs if code == "uint8" else inputs // 2),
            size,
            (random_values(*groups) / (2 * limit)).to(scale_type),
            random_bytes(limit, *groups) if zeros else None,
            random_values(outputs) if row_scales else None,
            torch.randperm(inputs).int() if order else None,
        )

    return make


def fp8(group):
    def make(outputs, inputs):
        codes, size = (
            random_bytes(127, outputs, inputs) + 128 * random_bytes(2, outputs, inputs),
            group or inputs,
        )
        scales = random_values(outputs, -(-inputs // size)) / 400
        return Fp8Matrix(codes.view(torch.float8_e4m3fn), scales, size, None, None)

    return make


FORMATS = {
    "awq": grouped("uint4", 128, torch.float16, zeros=True),
    "nvfp4": grouped("e2m1", 16, torch.bfloat16, row_scales=True),
    "fp8-by-block": fp8(128),
    "activation-order": grouped("uint4", 32, torch.float16, order=True),
    "fp8-by-row": fp8(None),
    "fp8-odd-groups": fp8(25),
    "4-bit-odd-groups": grouped("uint4", 7, torch.float32, zeros=True),
    "8-bit-by-row": grouped("uint8", None, torch.bfloat16),
    "8-bit-activation-order": grouped("uint8", 64, torch.float16, zeros=True, order=True),
}
