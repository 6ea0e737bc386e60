"""Writes a checkpoint again in each quantized format, with random codes, beside its weights in float32.

The writers share no code with the readers. Each packs its codes one by one, as its format defines them.
"""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from tests.support.fp8 import E4M3
from tests.support.models import edit_config, edit_weights

SPREAD = 0.1  # of the weights
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _words(codes, bits, order=None):
    """Pack the last dimension into int32, from the low bits up. Place `n` of a word holds code `order[n]`."""
    count = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(codes[..., at] * 2 ** (bits * place) for place, at in enumerate(order or range(count))).int()


def _integers(shape, bits, group, symmetric, ordered=False, dtype=torch.float16):
    """Unsigned codes, scales of both signs, zero points, each input's group, and the weights."""
    (outputs, inputs), top = shape, 2**bits
    groups = torch.arange(inputs) // (inputs if group == -1 else group)
    blocks = outputs, int(groups[-1]) + 1
    groups = groups[torch.randperm(inputs)] if ordered else groups
    signs = 2 * torch.randint(2, blocks) - 1
    codes, scales = torch.randint(top, shape), (signs * (torch.rand(blocks) + 2) * SPREAD / top).to(dtype)
    zeros = torch.full(blocks, top // 2) if symmetric else torch.randint(top, blocks)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(shape, bits=4, group=32, symmetric=True, ordered=False, v2=False):
    codes, scales, zeros, groups, wide = _integers(shape, bits, group, symmetric, ordered)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - (0 if v2 else 1), bits)}
    return tensors | {"scales": scales.T, "g_idx": groups}, wide


def awq(shape, group=32):
    codes, scales, zeros, _, wide = _integers(shape, 4, group, symmetric=False)
    qweight, qzeros = (_words(each.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, wide


def packed_integers(shape, bits=4, group=32, symmetric=True, ordered=False):
    codes, scales, zeros, groups, wide = _integers(shape, bits, group, symmetric, ordered, torch.bfloat16)
    tensors = {
        "weight_packed": _words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    tensors |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": groups} if ordered else {}), wide


def plain_integers(shape, bits=8, group=-1, symmetric=True):
    codes, scales, zeros, _, wide = _integers(shape, bits, group, symmetric, dtype=torch.float32)
    codes, zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
    tensors = {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}
    return tensors | ({} if symmetric else {"weight_zero_point": zeros}), wide


def _floats(shape, scales, group):
    """E2M1 codes in pairs, and the weights."""
    codes = torch.randint(16, shape)
    wide = (
        _MAGNITUDES[codes % 8] * (-1) ** (codes // 8) * scales.repeat_interleave(group, dim=1)[:, : shape[1]]
    )
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), wide


def mxfp4(shape):
    exponents = torch.randint(-7, -4, (shape[0], -(-shape[1] // 32)))
    codes, wide = _floats(shape, 2.0**exponents, 32)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, wide


def nvfp4(shape, modelopt=False):
    scales = (torch.rand(shape[0], -(-shape[1] // 16)) * 400 + 40).to(E4M3)
    (codes, wide), factor = _floats(shape, scales.float(), 16), SPREAD / (600 + 300 * torch.rand(()))
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
        tensors["input_global_scale"] = torch.tensor([100.0])
    return tensors | {"weight_scale": scales}, wide * factor


def fp8(shape, block=None, name="weight_scale", static=False, exponents=False):
    height, width = block or shape
    scales = (torch.rand(-(-shape[0] // height), -(-shape[1] // width)) + 0.5) * SPREAD / 64
    scales = scales.to(torch.float8_e8m0fnu) if exponents else scales
    values = (64 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    wide = values.float() * torch.kron(scales.float(), torch.ones(height, width))[: shape[0], : shape[1]]
    tensors = {"weight": values, name: scales if block else scales[0, 0]}
    return tensors | ({"input_scale": torch.tensor(0.02)} if static else {}), wide


class Format(NamedTuple):
    config: dict
    write: Callable
    write_down: Callable | None = None  # for the modules named `down_proj`, if they differ


def _gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False} | settings


def _compressed(format, inputs=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def _auto_round(packing, **settings):
    return {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32} | settings


_BY_ROW = {"strategy": "channel", "group_size": None}
_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [48, 32],
}
_EIGHT_BITS = {"bits": 8, "group_size": 64}
FORMATS = {
    "gptq ordered": Format(_gptq(sym=False, desc_act=True), partial(gptq, symmetric=False, ordered=True)),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "nvfp4": Format(
        _compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16), nvfp4
    ),
    "fp8 blocks": Format(_BLOCKS, partial(fp8, block=(48, 32), name="weight_scale_inv")),
    "gptq": Format(_gptq(group_size=128), partial(gptq, group=128)),
    "gptq v2": Format(_gptq(sym=False, checkpoint_format="gptq_v2"), partial(gptq, symmetric=False, v2=True)),
    "gptq 8 bits by row": Format(
        _gptq(bits=8, group_size=-1, sym=False), partial(gptq, bits=8, group=-1, symmetric=False)
    ),
    "gptq dynamic": Format(
        _gptq(dynamic={"-:.*never": {}, r"+:.*\.down_proj": _EIGHT_BITS}),
        gptq,
        partial(gptq, bits=8, group=64),
    ),
    "auto-round": Format(
        _auto_round("auto_round:auto_gptq", extra_config={".*down_proj": _EIGHT_BITS}),
        gptq,
        partial(gptq, bits=8, group=64),
    ),
    "auto-round exact zeros": Format(
        _auto_round("auto_round", sym=False), partial(gptq, symmetric=False, v2=True)
    ),
    "auto-round awq": Format(_auto_round("auto_round:auto_awq"), awq),
    "auto-round mxfp4": Format(_auto_round("auto_round:llm_compressor", data_type="mx_fp"), mxfp4),
    "w4a16": Format(_compressed("pack-quantized"), packed_integers),
    "w4a16 ordered": Format(
        _compressed("pack-quantized", symmetric=False, actorder="group"),
        partial(packed_integers, symmetric=False, ordered=True),
    ),
    "w8a16": Format(
        _compressed("pack-quantized", num_bits=8, symmetric=False, **_BY_ROW),
        partial(packed_integers, bits=8, group=-1, symmetric=False),
    ),
    "w8a8": Format(
        _compressed("int-quantized", {"strategy": "tensor"}, num_bits=8, **_BY_ROW), plain_integers
    ),
    "w4a8": Format(
        _compressed("int-quantized", {"strategy": "tensor"}, symmetric=False),
        partial(plain_integers, bits=4, group=32, symmetric=False),
    ),
    "mxfp4": Format(_compressed("mxfp4-pack-quantized", type="float"), mxfp4),
    "modelopt nvfp4": Format(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)
    ),
    "modelopt fp8": Format({"quant_algo": "FP8"}, partial(fp8, static=True)),
    "fp8 ue8m0": Format(
        _BLOCKS | {"scale_fmt": "ue8m0"},
        partial(fp8, block=(48, 32), name="weight_scale_inv", exponents=True),
    ),
    "fp8 static": Format({"quant_method": "fp8", "activation_scheme": "static"}, partial(fp8, static=True)),
    "fp8 dynamic": Format({"quant_method": "fp8", "activation_scheme": "dynamic"}, fp8),
}


def _is_quantized(name, weight):
    """Routers and embeddings stay plain, and so does one part of a fused matrix."""
    is_kept = name.endswith(("gate.weight", "router.weight", ".0.self_attn.k_proj.weight"))
    is_linear = (
        weight.ndim == 2 and name.endswith(".weight") and not any(e in name for e in ("embed", "wte", "wpe"))
    )
    return is_linear and not is_kept and not any(size % 8 for size in weight.shape)


def _save(source, root, config, stored, plain):
    folder, widened = (shutil.copytree(source, root / name) for name in ("quantized", "widened"))
    edit_weights(folder, {name: None if t is None else t.contiguous() for name, t in stored.items()})
    edit_weights(widened, {name: tensor.contiguous() for name, tensor in plain.items()})
    edit_config(folder, quantization_config=config)
    return folder, widened


def save_quantized(source, root, name, transposed=False):
    """Return the folders of the quantized checkpoint and of its widened twin.

    A stack of experts is quantized too in the formats that keep a weight's name.
    """
    torch.manual_seed(0)
    config, write, write_down = FORMATS[name]
    stored, plain = {}, {}
    for tensor, weight in load_file(source / "model.safetensors").items():
        if _is_quantized(tensor, weight):
            own = write_down if write_down and ".down_proj" in tensor else write
            parts, wide = own((weight.T if transposed else weight).shape)
            stored |= {tensor: None} | {tensor.removesuffix("weight") + part: t for part, t in parts.items()}
            plain[tensor] = wide.T if transposed else wide
        elif weight.ndim == 3 and tensor.endswith("_proj") and name.startswith("fp8"):
            parts, wide = zip(*(write(matrix.shape) for matrix in weight), strict=True)
            stored |= {
                tensor + part.removeprefix("weight"): torch.stack([p[part] for p in parts])
                for part in parts[0]
            }
            plain[tensor] = torch.stack(wide)
    return _save(source, root, config, stored, plain)


def save_gpt_oss_blocks(source, root):
    """As gpt-oss is published: only its experts are quantized, and they are not transposed."""
    torch.manual_seed(0)
    stored, plain = {}, {}
    for tensor, stack in load_file(source / "model.safetensors").items():
        if stack.ndim == 3:
            parts, wide = zip(*(mxfp4(matrix.T.shape) for matrix in stack), strict=True)
            codes, scales = (
                torch.stack([p[part] for p in parts]) for part in ("weight_packed", "weight_scale")
            )
            stored |= {
                tensor: None,
                f"{tensor}_blocks": codes.unflatten(2, (-1, 16)),
                f"{tensor}_scales": scales,
            }
            plain[tensor] = torch.stack(wide).mT
    return _save(
        source, root, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, stored, plain
    )
