"""Qwen3: Llama with an RMS norm on each query head and key head, and Qwen2's windows."""

from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models.llama import Llama, LlamaConfig, LlamaLayer
from tailrace_engine.models.qwen2 import QwenConfig
from tailrace_kernels.interface import HeadNorms


class Qwen3Config(QwenConfig, frozen=True, kw_only=True):
    head_dim: Count | None = 128


class Qwen3Layer(LlamaLayer):
    def head_norms(self, loader: Loader, config: LlamaConfig) -> HeadNorms:
        query, key = (loader.parameter(f"{name}.weight", config.heads.size) for name in ("q_norm", "k_norm"))
        return HeadNorms(query, key, config.rms_norm_eps)


class Qwen3(Llama):
    config_class, layer_class = Qwen3Config, Qwen3Layer
