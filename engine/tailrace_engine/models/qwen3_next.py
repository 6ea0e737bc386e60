"""Qwen3-Next: Qwen3.5's mixture of experts, with each delta net's projections interleaved by key head."""

from tailrace_engine.checkpoint.model_config import Count, CountOrZero
from tailrace_engine.models.qwen3_5 import Qwen3_5Moe, Qwen3_5MoeConfig


class Qwen3NextConfig(Qwen3_5MoeConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_experts: CountOrZero = 512
    num_experts_per_tok: Count = 10


class Qwen3Next(Qwen3_5Moe):
    config_class, interleaved = Qwen3NextConfig, True
