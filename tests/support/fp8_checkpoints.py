"""Writes a checkpoint again as FP8, in the compressed-tensors format."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.support.fp8 import E4M3, round_inputs

FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "observer": "minmax"}
SCHEMES = {  # weights, inputs, and the rows and columns that share a weight's scale
    "static": ({"strategy": "tensor"}, {"strategy": "tensor"}, None),
    "dynamic": ({"strategy": "channel"}, {"strategy": "token", "dynamic": True}, (1, 1000)),
    "block": (
        {"strategy": "block", "block_structure": [48, 128]},
        {"strategy": "group", "group_size": 128, "dynamic": True},
        (48, 128),
    ),
    "weights only": ({"strategy": "group", "group_size": 32}, None, (1, 32)),
}
IGNORED = ["lm_head", r"re:.*\.0\.self_attn\.k_proj$"]  # k_proj is one part of the fused QKV matrix.


def group_of(scheme, targets):
    weights, inputs, _ = SCHEMES[scheme]
    return {"targets": targets, "weights": FP8 | weights, "input_activations": inputs and FP8 | inputs}


def quantize(weight, block):
    """Return the FP8 values, their scales, and the dequantized weight."""
    height, width = block or weight.shape
    scales = functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
    scales = scales.bfloat16()
    each = torch.kron(scales.float(), torch.ones(height, width))[: len(weight), : weight.shape[1]]
    values = (weight / each).clamp(-448, 448).to(E4M3)
    return values, scales if block else scales[0], values.float() * each


def save_fp8(source, folder, scheme, mlp_scheme=None, *, round_to_fp8=False):
    """Write the FP8 checkpoint, and return transformers' model with the dequantized weights."""
    shutil.copytree(source, folder)
    model, tensors = AutoModelForCausalLM.from_pretrained(source), load_file(folder / "model.safetensors")
    for number, (name, module) in enumerate(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and not name.endswith(("lm_head", ".0.self_attn.k_proj")):
            own = mlp_scheme if mlp_scheme and ".mlp." in name else scheme
            stored = quantize(module.weight.data, SCHEMES[own][2])
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"], module.weight.data = stored
            group, fixed = 128 if own == "block" else module.in_features, None
            if own == "static":
                fixed = tensors[f"{name}.input_scale"] = torch.tensor([0.01 + number / 1000])
            if round_to_fp8:
                module.register_forward_pre_hook(lambda _, x, g=group, s=fixed: round_inputs(x[0], g, s))
    save_file(tensors, folder / "model.safetensors")
    groups = {"group_0": group_of(scheme, ["Linear"])}
    if mlp_scheme:
        groups["group_1"] = group_of(mlp_scheme, ["re:.*mlp"])
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": IGNORED}
    quantization |= {"config_groups": groups, "kv_cache_scheme": None, "sparsity_config": {}}
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": quantization}))
    return model.requires_grad_(False)
