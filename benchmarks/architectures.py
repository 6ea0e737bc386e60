"""The widths and vocabularies of published models, cut to a few layers that include every kind they have."""

from typing import Any

_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_TIED = {"tie_word_embeddings": True}
_DELTA_NETS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN3_5_ROTARY = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}


def _decoder(model_type: str, vocabulary: int, hidden: int, layers: int | list[str], **more: Any) -> Any:
    settings = {"model_type": model_type, "vocab_size": vocabulary, "hidden_size": hidden} | more
    if isinstance(layers, int):
        return settings | {"num_hidden_layers": layers}
    return settings | {"num_hidden_layers": len(layers), "layer_types": layers}


def _heads(queries: int, kv: int, size: int | None = None) -> dict[str, int]:
    return {"num_attention_heads": queries, "num_key_value_heads": kv} | ({"head_dim": size} if size else {})


def _experts(count: int, top_k: int, inner: int, name: str = "num_experts") -> dict[str, int]:
    return {name: count, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}


# A setting that is left out has transformers' default.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "mixtral-8x7b": _decoder("mixtral", 32000, 4096, 1, intermediate_size=14336)
    | _heads(32, 8)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen1.5-moe-a2.7b": _decoder("qwen2_moe", 151936, 2048, 2, shared_expert_intermediate_size=5632)
    | _heads(16, 16)
    | _experts(60, 4, 1408),
    "qwen3-30b-a3b": _decoder("qwen3_moe", 151936, 2048, 4, norm_topk_prob=True, rope_theta=1e6)
    | _heads(32, 4, 128)
    | _experts(128, 8, 768),
    "qwen3.5-4b": _decoder("qwen3_5_text", 248320, 2560, [_LINEAR] * 3 + [_FULL], intermediate_size=9216)
    | _heads(16, 4, 256)
    | _DELTA_NETS
    | _TIED
    | {"rope_parameters": _QWEN3_5_ROTARY},
    "qwen3.5-35b-a3b": _decoder("qwen3_5_moe_text", 248320, 2048, [_LINEAR, _FULL])
    | _heads(16, 2, 256)
    | _DELTA_NETS
    | _experts(256, 8, 512)
    | {"shared_expert_intermediate_size": 512, "rope_parameters": _QWEN3_5_ROTARY},
    "qwen3-next-80b-a3b": _decoder("qwen3_next", 151936, 2048, [_LINEAR, _FULL], rope_theta=1e7)
    | _heads(16, 2, 256)
    | _DELTA_NETS
    | _experts(512, 10, 512)
    | {"shared_expert_intermediate_size": 512},
    "granite-4.0-h-tiny": _decoder("granitemoehybrid", 100352, 1536, [_LINEAR, _FULL, _LINEAR])
    | _heads(12, 4)
    | _TIED
    | {"mamba_n_heads": 48, "mamba_d_state": 128, "position_embedding_type": "nope"}
    | {"num_local_experts": 64, "num_experts_per_tok": 6}
    | {"intermediate_size": 512, "shared_intermediate_size": 1024}
    | {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 128, "residual_multiplier": 0.22}
    | {"logits_scaling": 6.0},
    "nemotron-3-nano-30b-a3b": {"model_type": "nemotron_h", "vocab_size": 131072, "hidden_size": 2688}
    | _heads(32, 2, 128)
    | _experts(128, 6, 1856, "n_routed_experts")
    | {"hybrid_override_pattern": "M*EM", "moe_shared_expert_intermediate_size": 3712}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
    | {"routed_scaling_factor": 2.5},
    "lfm2-1.2b": _decoder("lfm2", 65536, 2048, ["conv", _FULL, "conv"], intermediate_size=12288)
    | _heads(32, 8),
    "lfm2-8b-a1b": _decoder("lfm2_moe", 65536, 2048, ["conv", _FULL, "conv"], intermediate_size=7168)
    | _heads(32, 8)
    | _experts(32, 4, 1792)
    | {"num_dense_layers": 1},
    "gpt-oss-20b": _decoder("gpt_oss", 201088, 2880, [_SLIDING, _FULL], intermediate_size=2880)
    | _heads(64, 8, 64)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
    "deepseek-v3": _decoder("deepseek_v3", 129280, 7168, 2, intermediate_size=18432, first_k_dense_replace=1)
    | _heads(128, 128)
    | _experts(256, 8, 2048, "n_routed_experts")
    | {"n_group": 8, "topk_group": 4, "q_lora_rank": 1536, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "gemma-3-4b": _decoder("gemma3_text", 262208, 2560, [_SLIDING, _FULL], intermediate_size=10240)
    | _heads(8, 4, 256)
    | {"sliding_window": 1024, "query_pre_attn_scalar": 256},
    "gemma-4-e2b": _decoder("gemma4_text", 262144, 1536, [_SLIDING, _FULL] * 2, intermediate_size=6144)
    | _heads(8, 1, 256)
    | {"global_head_dim": 512, "sliding_window": 512, "final_logit_softcapping": 30.0}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
    "gemma-4-26b-a4b": _decoder("gemma4_text", 262144, 2816, [_SLIDING, _FULL], intermediate_size=2112)
    | _heads(16, 8, 256)
    | {"global_head_dim": 512, "sliding_window": 1024, "final_logit_softcapping": 30.0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
}
