"""NVIDIA ModelOpt's NVFP4 and FP8 exports."""

from typing import Any

import msgspec
import torch

from tailrace_engine.checkpoint.quantization.fp4 import Nvfp4
from tailrace_engine.checkpoint.quantization.fp8 import ALL, Fp8
from tailrace_engine.checkpoint.quantization.scheme import Quantization, Scheme, StoredWeight

_FP4_ALGORITHMS = {"NVFP4", "W4A16_NVFP4"}
_FP8_SCHEMES = {
    "FP8": Fp8((ALL, ALL), ALL, has_input_scale=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8((1, ALL), ALL, has_input_scale=False),
}


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _Settings(_Layer):
    quantized_layers: dict[str, _Layer] = {}  # of a `MIXED_PRECISION` model
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: dict[str, Any] | str | None = None  # what config.json has in its place


def read_config(found: dict[str, Any]) -> Quantization:
    """`found` is hf_quant_config.json, or the flatter form of it in config.json."""
    settings = msgspec.convert(found.get("quantization", found), _Settings)
    layers = (
        list(settings.quantized_layers.values()) if settings.quant_algo == "MIXED_PRECISION" else [settings]
    )
    algorithms = {layer.quant_algo for layer in layers if layer.quant_algo}
    if others := algorithms - _FP4_ALGORITHMS - _FP8_SCHEMES.keys():
        raise ValueError(f"its quant_algo is {min(others)!r}")
    for layer in layers:
        if layer.quant_algo in _FP4_ALGORITHMS and layer.group_size not in (None, 16):
            raise ValueError(f"its NVFP4 weights have a group_size of {layer.group_size}")

    def scheme_of(weight: StoredWeight) -> Scheme | None:
        if weight.codes.dtype == torch.uint8:
            return Nvfp4(has_divisor=False) if algorithms & _FP4_ALGORITHMS else None
        own = settings.quantized_layers.get(weight.module, settings).quant_algo
        name = own if own in _FP8_SCHEMES else min(algorithms & _FP8_SCHEMES.keys(), default="")
        return _FP8_SCHEMES.get(name)

    kv_cache = settings.kv_cache_quant_algo or settings.kv_cache_scheme
    if isinstance(kv_cache, dict):
        kv_cache = "fp8" if (kv_cache.get("type"), kv_cache.get("num_bits")) == ("float", 8) else "other"
    return Quantization(scheme_of, (32,), kv_cache and kv_cache.lower())
