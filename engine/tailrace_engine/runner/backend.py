"""From options to a device, and the kernels that run on it."""

import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.runner.device_choice import open_device
from tailrace_kernels import load_kernels
from tailrace_kernels.interface import Kernels
from tailrace_kernels.triton.toolchain import check_c_toolchain


def start_kernels(checkpoint: Checkpoint, config: EngineConfig) -> Kernels:
    device = open_device(config.device)
    dtype = _usual_dtype(checkpoint, device) if config.dtype == "auto" else getattr(torch, config.dtype)
    try:
        kernels = load_kernels(
            config.kernels,
            device,
            dtype,
            config.threads,
            config.quantization,
            deterministic=config.deterministic,
            fp8_kv=config.kv_cache_dtype == "fp8",
            float16_kv=config.kv_cache_dtype == "float16",
        )
        if kernels.name == "triton" and device.type == "cuda":
            check_c_toolchain()
    except ValueError as error:
        raise TailraceError(str(error)) from error
    return kernels


def _usual_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    settings = checkpoint.read_json("config.json")
    stored = settings.get("dtype") or settings.get("torch_dtype")
    overflows = checkpoint.model_type in ("t5", "mt5")
    return torch.float16 if stored == "float16" and not overflows else torch.bfloat16
